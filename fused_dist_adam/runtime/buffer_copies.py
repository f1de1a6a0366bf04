"""The first rank's values of a model's buffers, which another rank has received and can take later."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.broadcast import as_bytes, first_ranks_values, plain_parts
from ..comm.topology import Topology
from .buffer_slots import versions_of

LABEL = "the first rank's buffers"


class _Copy(NamedTuple):
    buffer: Tensor
    theirs: list[Tensor]  # one for each of the buffer's plain parts
    own: Sequence[Tensor]  # the bytes that those held, if it may be taken later


class Copies:
    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}  # by the id of the buffer
        self._versions: set[tuple[int, int]] = set()

    def receive(self, topology: Topology, at_once: Sequence[Tensor], later: Sequence[Tensor]) -> None:
        """Give some buffers the first rank's values, and keep those for all. It is collective."""
        buffers = {id(each): each for each in (*at_once, *later)}
        parts = {key: plain_parts(each) for key, each in buffers.items()}
        batches = first_ranks_values(topology, [part for each in parts.values() for part in each], LABEL)
        theirs = {id(part): values for batch in batches for part, values in batch}
        own: dict[int, Tensor] = {}
        if topology.rank:
            _write([(part, theirs[id(part)]) for each in at_once for part in parts[id(each)]])
            if kept := [part for each in later for part in parts[id(each)]]:
                joined = torch.cat([as_bytes(part).to(topology.device) for part in kept])
                own = dict(zip(map(id, kept), joined.split([part.nbytes for part in kept]), strict=True))
        self._versions = set(versions_of(buffers.values()))
        self._copies = {
            key: _Copy(each, [theirs[id(p)] for p in parts[key]], [own[id(p)] for p in parts[key] if id(p) in own])
            for key, each in buffers.items()
        }

    def take(self, buffers: Iterable[Tensor]) -> None:
        """Give these the first rank's values, unless this rank has changed them since. The device compares them."""
        pairs = []
        for copy in self._of(buffers):
            for part, theirs, own in zip(plain_parts(copy.buffer), copy.theirs, copy.own, strict=False):
                if _fits(part, theirs):
                    now = as_bytes(part).to(own.device)
                    chosen = torch.where((now == own).all(), as_bytes(theirs), now)
                    pairs.append((part, chosen.view(part.dtype).view(part.shape)))
            self._copies[id(copy.buffer)] = copy._replace(own=())
        _write(pairs)

    def overwrite(self, buffers: Iterable[Tensor]) -> None:
        """As `take`, whatever this rank has done to them since."""
        copies = self._of(buffers)
        pairs = (pair for copy in copies for pair in zip(plain_parts(copy.buffer), copy.theirs, strict=False))
        _write([pair for pair in pairs if _fits(*pair)])

    def values_of(self, buffers: Iterable[Tensor]) -> list[Tensor]:
        """The plain parts, of those that have a copy."""
        return [part for copy in self._of(buffers) for part in copy.theirs]

    def look_current(self, buffers: Iterable[Tensor]) -> bool:
        """Whether these are the buffers that have copies, and no change since then shows in their versions."""
        return set(versions_of(buffers)) == self._versions

    def drop(self) -> None:
        self._copies, self._versions = {}, set()

    def _of(self, buffers: Iterable[Tensor]) -> list[_Copy]:
        return [self._copies[id(each)] for each in buffers if id(each) in self._copies]


def broadcast(topology: Topology, buffers: Iterable[Tensor]) -> None:
    """Give these the first rank's values, and keep no copies. It is collective."""
    parts = [part for each in {id(each): each for each in buffers}.values() for part in plain_parts(each)]
    for batch in first_ranks_values(topology, parts, LABEL):
        _write(batch if topology.rank else ())


def _fits(part: Tensor, theirs: Tensor) -> bool:
    return (part.shape, part.dtype) == (theirs.shape, theirs.dtype)


def _write(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        with torch.inference_mode():  # which may write to any tensor
            torch._foreach_copy_([part for part, _ in pairs], [values for _, values in pairs])
