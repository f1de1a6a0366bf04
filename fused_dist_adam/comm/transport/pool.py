"""Scratch buffers for messages in flight."""

from __future__ import annotations

import bisect
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..._platform.cuda import is_capturing
from .packing import Contents

_size = attrgetter("nbytes")


class Buffer:
    """Raw memory. It keeps the views that were asked of it, since making one costs the host as much as a launch."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.memory = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        self.nbytes = nbytes
        self._views: dict[tuple[object, torch.dtype], Any] = {}

    def flat(self, numel: int, dtype: torch.dtype) -> Tensor:
        if (view := self._views.get((numel, dtype))) is None:
            view = self._views[numel, dtype] = self.memory[: numel * dtype.itemsize].view(dtype)
        return view

    def for_message(self, contents: Contents, dtype: torch.dtype, room: int) -> tuple[list[Tensor], Tensor, Tensor]:
        """A view for each gradient, in its shape; the whole message; and `room` further elements behind it."""
        if (views := self._views.get((contents, dtype))) is None:
            message, behind = self.flat(contents.numel + room, dtype).split([contents.numel, room])
            views = self._views[contents, dtype] = contents.views(message), message, behind
        return views


class Pool:
    """Buffers that are kept for reuse. It grows only to the number that are in flight at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[Buffer] = []  # by size
        self._captured: set[Buffer] = set()  # a CUDA graph writes these at every replay, even once outgrown
        self.nbytes = 0

    @property
    def is_in_a_graph(self) -> bool:
        return bool(self._captured)

    def take(self, nbytes: int) -> Buffer:
        """Lend the smallest free buffer that is large enough. Failing that, a new one replaces the largest."""
        index = bisect.bisect_left(self._free, nbytes, key=_size)
        buffer = self._free.pop(index) if index < len(self._free) else self._replace_largest(nbytes)
        if is_capturing(self._device):
            self._captured.add(buffer)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        bisect.insort(self._free, buffer, key=_size)

    def release(self) -> None:
        """Free the buffers that are not lent."""
        self.nbytes -= sum(map(_size, self._free))
        self._free.clear()

    def _replace_largest(self, nbytes: int) -> Buffer:
        if self._free:
            self.nbytes -= self._free.pop().nbytes
        buffer = Buffer(nbytes, self._device)
        self.nbytes += nbytes
        return buffer
