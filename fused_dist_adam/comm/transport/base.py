"""What a transport does within one shard group, and the helpers that all of them use."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._platform.cuda import is_capturing

Wait = Callable[[], None]  # completes an operation; called exactly once


class Piece(NamedTuple):
    """One parameter's gradient within a bucket."""

    offset: int
    numel: int
    values: Tensor | None  # flat; None stands for zeros


class Transport(abc.ABC):
    """All ranks start the same operations in the same order. Reductions are waited for in that order, gathers in any.

    Padding between pieces is never read, so it may hold anything.
    """

    name: str
    reads_late = False  # whether a reduction reads its pieces in its wait too

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = Pool(device)

    def new_weights(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Allocate a block of weights, whose buckets are later passed to `gather`."""
        return torch.zeros(numel, dtype=dtype, device=self.device)

    @abc.abstractmethod
    def reduce(self, pieces: Sequence[Piece], wire: torch.dtype, shard: Tensor) -> Wait:
        """Start summing a bucket over the group, into this rank's `shard`."""

    @abc.abstractmethod
    def gather(self, bucket: Tensor) -> Wait:
        """Start filling the other ranks' shards of `bucket` from theirs."""

    def buffer_bytes(self) -> int:
        return self.pool.nbytes


class Pool:
    """Scratch buffers that are kept for reuse. It grows only to the number that are in flight at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[Tensor] = []
        self._lent: dict[int, Tensor] = {}
        self._captured: dict[int, Tensor] = {}  # a CUDA graph writes these at every replay, even once outgrown

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in (*self._free, *self._lent.values()))

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        self._free.sort(key=len)
        fitting = next((index for index, buffer in enumerate(self._free) if len(buffer) >= nbytes), None)
        if fitting is None:
            del self._free[-1:]  # outgrown
            buffer = torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
        else:
            buffer = self._free.pop(fitting)
        self._lent[buffer.data_ptr()] = buffer
        if is_capturing(self._device):
            self._captured[buffer.data_ptr()] = buffer
        return buffer[:nbytes].view(dtype)

    def give_back(self, tensor: Tensor) -> None:
        self._free.append(self._lent.pop(tensor.data_ptr()))


def within(pieces: Sequence[Piece], start: int, numel: int) -> Iterator[tuple[slice, Tensor | None]]:
    """The parts of the pieces that lie in a range of the bucket, each with its place in that range."""
    for offset, length, values in pieces:
        first, last = max(offset, start), min(offset + length, start + numel)
        if first < last:
            part = values if values is None or last - first == length else values[first - offset : last - offset]
            yield slice(first - start, last - start), part


def pack(pieces: Sequence[Piece], start: int, target: Tensor) -> None:
    """Fill `target` with the elements of the bucket from `start` on."""
    targets, sources, missing = [], [], []
    for where, values in within(pieces, start, target.numel()):
        if values is None:
            missing.append(target[where])
        else:
            targets.append(target[where])
            sources.append(values)
    if len({(source.dtype, source.device) for source in sources}) == 1:
        torch._foreach_copy_(targets, sources)
    else:
        for part, source in zip(targets, sources, strict=True):
            part.copy_(source)
    if missing:
        torch._foreach_zero_(missing)


def done() -> None:
    """The `Wait` of an operation that needs none."""
