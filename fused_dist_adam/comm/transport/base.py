"""What a transport does within one shard group, where the gradients lie in its messages, and its scratch buffers.

Padding between gradients is never read, so it may hold anything.
"""

from __future__ import annotations

import abc
import bisect
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._platform import glibc
from ..._platform.cuda import is_capturing
from ...kernels.torch_backend import TorchBackend
from ..sequencer import Sequencer
from ..waits import Wait, done

Grads = Sequence[Tensor | None]  # one for each region, with its shape and strides; None stands for zeros
Then = Callable[[], None]  # see `Transport.reduce`

_size = attrgetter("nbytes")


class Region(NamedTuple):
    """The place of one gradient. Its elements lie in the order of its memory."""

    offset: int
    numel: int
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def flat(cls, offset: int, numel: int) -> Region:
        return cls(offset, numel, (numel,), (1,))


class Contents:
    """The regions of a message of `numel` elements, by rising offset. `label` names it in logs."""

    def __init__(self, regions: Sequence[Region], numel: int, label: str) -> None:
        self.regions = regions
        self.numel = numel
        self.label = label
        self._ends = [region.offset + region.numel for region in regions]

    def views(self, message: Tensor) -> list[Tensor]:
        return [message[offset:].as_strided(shape, strides) for offset, _, shape, strides in self.regions]

    def within(self, grads: Grads, start: int, numel: int) -> Iterator[tuple[slice, Tensor | None]]:
        """What lies of each gradient in a range of the message: its place in that range, and its elements, flat."""
        for index in range(bisect.bisect_right(self._ends, start), len(self.regions)):
            offset, grad = self.regions[index].offset, grads[index]
            if offset >= start + numel:
                return
            first, last = max(offset, start), min(self._ends[index], start + numel)
            if first < last:
                if grad is not None:
                    grad = grad.as_strided((last - first,), (1,), int(grad.storage_offset()) + first - offset)
                yield slice(first - start, last - start), grad

    def pack(self, grads: Grads, start: int, target: Tensor) -> None:
        """Fill `target` with the elements of the message from `start` on."""
        parts = list(self.within(grads, start, target.numel()))
        fill([target[where] for where, _ in parts], [values for _, values in parts])


def fill(targets: list[Tensor], sources: Grads) -> None:
    """Copy tensors in one multi-tensor launch for each dtype among the sources, and another for the zeros."""
    dtypes = {None if source is None else source.dtype for source in sources}
    if len(dtypes) == 1 and None not in dtypes:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]
        return
    if missing := [target for target, source in zip(targets, sources, strict=True) if source is None]:
        torch._foreach_zero_(missing)
    for dtype in dtypes - {None}:
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[1] is not None and pair[1].dtype == dtype]
        into, values = map(list, zip(*pairs, strict=True))
        torch._foreach_copy_(into, values)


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


class Transport(abc.ABC):
    """All ranks start the same operations in one order. Reductions are waited for in that order, gathers in any."""

    name: str
    reads_late = False  # whether a reduction reads its gradients in its wait too
    is_background = True  # whether data moves while this thread does other work
    sums_at_owner = False  # whether 16-bit gradients can travel as they are, and still be summed in the shard's dtype
    sends_in_place = False  # whether a gradient that fills a message can be sent from where it lies
    spreads_launches = False  # see Note [Backlog] in plan/schedule.py
    sequencer: Sequencer | None = None  # if the backend needs Note [One order across groups]

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = Pool(device)
        self.prepare_sum = TorchBackend().prepare_sum  # the owner may put that of its kernels here

    def new_weights(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Allocate a bucket of weights, whose messages are later passed to `gather`."""
        return glibc.on_huge_pages(torch.empty(numel, dtype=dtype, device=self.device)).zero_()

    @abc.abstractmethod
    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor, then: Then = done) -> Wait:
        """Start summing a message of gradients over the group, into this rank's `shard`. They travel as `wire`.

        `then` is called once the sum is there, at the latest by the wait. It may launch on another group.
        """

    def reduce_in_place(self, message: Tensor, shard: Tensor, label: str, then: Then) -> Wait:
        """As `reduce`, if `sends_in_place`. The caller leaves the flat `message` alone until the wait has returned."""
        raise NotImplementedError

    @abc.abstractmethod
    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        """Start filling the other ranks' shards of `whole` from theirs. `own` is a view of this rank's."""

    def gather_many(self, wholes: list[Tensor], owns: list[Tensor], label: str) -> list[Wait]:
        """As `gather`, for messages of one dtype that are not needed before they have all arrived."""
        return [self.gather(whole, own, label) for whole, own in zip(wholes, owns, strict=True)]

    def buffer_bytes(self) -> int:
        return self.pool.nbytes

    def release_buffers(self) -> None:
        """Free those that no operation is using. It does not communicate."""
        self.pool.release()
