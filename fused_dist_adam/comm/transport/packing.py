"""Where the gradients of one message lie in it, and copying them there.

Padding between gradients is never read, so it may hold anything.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Grads = Sequence[Tensor | None]  # one for each region, with its shape and strides; None stands for zeros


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
