"""Copies of large tensors from a GPU to ordinary host memory."""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor

from .cuda import download, is_asynchronous

_STAGED_BYTES = 2**24  # in one pinned buffer
_IN_FLIGHT = 2  # the GPU fills one buffer while the host empties the other


class Downloads:
    """A GPU copies at full speed, and without blocking the host, only into pinned memory.

    Torch never gives pinned memory back, so the results are not pinned themselves: they pass through small buffers.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, Tensor, torch.cuda.Event]] = deque()

    def copy(self, out: Tensor, source: Tensor) -> None:
        """Both are flat. `out` is complete after `finish`. Later work on the current stream may overwrite `source`."""
        if not is_asynchronous(source.device):
            out.copy_(source)
            return
        length = _STAGED_BYTES // source.itemsize
        for start in range(0, len(source), length):
            if len(self._pending) == _IN_FLIGHT:
                self._land_oldest()
            self._pending.append((out[start : start + length], *download(source[start : start + length])))

    def finish(self) -> None:
        while self._pending:
            self._land_oldest()

    def _land_oldest(self) -> None:
        out, pinned, arrived = self._pending.popleft()
        arrived.synchronize()
        out.copy_(pinned)
