"""The first rank's values of a model's buffers, which another rank has received and can take later."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..comm.broadcast import first_ranks_values, join, plain_parts, split, widest_first
from ..comm.topology import Topology
from .buffer_slots import versions_of

LABEL = "the first rank's buffers"


class Copies:
    """Those of a set of buffers. They lie in one tensor of bytes, so that to take them all costs a few launches."""

    def __init__(self, buffers: Sequence[Tensor] = (), topology: Topology | None = None) -> None:
        """It is collective, and leaves the buffers as they are."""
        self._buffers, self._versions = buffers, versions_of(buffers)  # held, so that their ids stay theirs
        self._parts_by_buffer = {id(each): plain_parts(each) for each in buffers}
        self._parts = widest_first(part for parts in self._parts_by_buffer.values() for part in parts)
        self._theirs: Tensor | None = None
        self._own: Tensor | None = None  # what the buffers hold now, except on the first rank
        if self._parts and topology is not None:
            self._theirs = join(self._parts, topology.device)
            self._own = self._theirs.clone() if topology.rank else None
            topology.broadcast(self._theirs, LABEL)

    def take(self, buffers: Iterable[Tensor], even_if_changed: bool = False) -> None:
        """Give the set the first rank's values, unless this rank has changed any of it. The device compares them."""
        if self._own is None or self._theirs is None or not _fit(parts := _parts_of(buffers), self._parts):
            return
        values = self._theirs
        if not even_if_changed:
            now = join(parts, values.device)
            values = torch.where((now == self._own).all(), values, now)
        _write(parts, split(values, parts))

    def values_of(self, buffers: Iterable[Tensor]) -> list[Tensor]:
        """The plain parts, of those that have a copy."""
        copies = [] if self._theirs is None else split(self._theirs, self._parts)
        theirs = dict(zip(map(id, self._parts), copies, strict=True))
        return [theirs[id(part)] for each in buffers for part in self._parts_by_buffer.get(id(each), ())]

    def differ_from(self, buffers: Sequence[Tensor], device: torch.device) -> Tensor:
        """Whether any of these has other values than its copy."""
        if self._own is None or not (theirs := self.values_of(buffers)):
            return torch.zeros((), dtype=torch.bool, device=device)
        own = [part for each in buffers for part in self._parts_by_buffer[id(each)]]
        return (join(own, device) != join(theirs, device)).any()

    def look_current(self, buffers: Iterable[Tensor]) -> bool:
        """Whether these are the buffers that have copies, and no change since then shows in their versions."""
        return versions_of(buffers) == self._versions


def broadcast(topology: Topology, buffers: Iterable[Tensor]) -> None:
    """Give these the first rank's values, and keep no copies. It is collective."""
    for batch in first_ranks_values(topology, _parts_of(buffers), LABEL):
        if topology.rank:
            _write([part for part, _ in batch], [values for _, values in batch])


def _parts_of(buffers: Iterable[Tensor]) -> list[Tensor]:
    return widest_first(part for each in {id(each): each for each in buffers}.values() for part in plain_parts(each))


def _fit(parts: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return [(part.shape, part.dtype) for part in parts] == [(part.shape, part.dtype) for part in others]


def _write(parts: list[Tensor], values: list[Tensor]) -> None:
    with torch.inference_mode():  # which may write to any tensor
        torch._foreach_copy_(parts, values)
