"""Which rank orthogonalizes which of Muon's matrices, and when. In integers only, so each rank finds the same answer.

The ranks of a shard group each *hold* parts of a matrix. For the length of one step, the matrix also has one *owner*,
which collects the parts, does the work, and sends them back. Owners take their matrices in *waves*, so that the buffers
stay small and one wave can travel while another is computed. Replicas hold equal parts, so they divide the work too.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .layout import BucketLayout

_SKEW = 2  # a rank holds at most this many times its even share of a full wave


class Part(NamedTuple):
    """Consecutive elements of a holder's tensor. In the matrix they are `runs` equal runs, `pitch` apart."""

    holder: int  # its rank in the shard group
    start: int  # in the holder's flat tensor
    numel: int
    offset: int  # in the flat matrix
    runs: int = 1
    pitch: int = 0


class Matrix(NamedTuple):
    rows: int
    columns: int
    rounds: int
    parts: Sequence[Part]

    @property
    def numel(self) -> int:
        return self.rows * self.columns

    @property
    def flops(self) -> int:
        """Each round has two products with the matrix, and one of two Gram matrices."""
        short, long = sorted((self.rows, self.columns))
        return self.rounds * 2 * short * short * (2 * long + short)


class Owner(NamedTuple):
    shard: int
    replica: int


Wave = dict[Owner, list[int]]  # each owner's matrices, as indices


def plan_waves(matrices: Sequence[Matrix], shards: int, replicas: int, capacity: int) -> list[Wave]:
    """An owner takes `capacity` elements a wave, or the largest matrix's if that is more.

    Matrices of equal cost go in the same wave, since a wave lasts as long as its busiest owner. The waves are then put
    in the order of their first matrix, so that the weights which are listed first can be gathered first.
    """
    capacity = max(capacity, *(matrix.numel for matrix in matrices))
    waves: list[Wave] = []
    loads: list[Counter[Owner | int]] = []  # for each wave, the elements that each owner takes and each holder holds
    latest: Counter[Owner] = Counter()
    for index, owner in _choose_owners(matrices, shards, replicas):
        held = _held(matrices[index])
        while True:
            if latest[owner] == len(waves):
                waves.append({})
                loads.append(Counter())
            load = loads[latest[owner]]
            holders_have_room = all(load[holder] + held[holder] <= _SKEW * replicas * capacity for holder in held)
            if holders_have_room and load[owner] + matrices[index].numel <= capacity:
                break
            latest[owner] += 1
        waves[latest[owner]].setdefault(owner, []).append(index)
        load[owner] += matrices[index].numel
        for holder, numel in held.items():
            load[holder] += numel
    return sorted(waves, key=lambda wave: min(map(min, wave.values())))


def _choose_owners(matrices: Sequence[Matrix], shards: int, replicas: int) -> Iterator[tuple[int, Owner]]:
    """The costliest matrices go first, to the least busy ranks. Among those, each goes where most of it already is."""
    busy = [(0, Owner(shard, replica)) for shard in range(shards) for replica in range(replicas)]
    by_cost = sorted(range(len(matrices)), key=lambda index: -matrices[index].flops)
    for flops, alike in itertools.groupby(by_cost, key=lambda index: matrices[index].flops):
        while turn := list(itertools.islice(alike, len(busy))):
            chosen: dict[int, list[Owner]] = {}  # by shard
            for _ in turn:
                work, owner = busy[0]
                heapq.heapreplace(busy, (work + max(flops, 1), owner))
                chosen.setdefault(owner.shard, []).append(owner)
            offers = [(-numel, index, shard) for index in turn for shard, numel in _held(matrices[index]).items()]
            owners: dict[int, Owner] = {}
            for _, index, shard in sorted(offers):
                if index not in owners and chosen.get(shard):
                    owners[index] = chosen[shard].pop()
            left = itertools.chain.from_iterable(chosen.values())
            yield from ((index, owners.get(index) or next(left)) for index in turn)


def _held(matrix: Matrix) -> Counter[int]:
    held: Counter[int] = Counter()
    for part in matrix.parts:
        held[part.holder] += part.numel
    return held


class InBucket:
    """How the ranks hold a parameter that lies in a bucket."""

    def __init__(self, layout: BucketLayout, row: int) -> None:
        member = next(member for member in layout.members if member.row == row)
        held = ((rank, layout.fragments(member, rank)) for rank in range(layout.shards))
        self._runs = sorted((each.stop, each.start, rank) for rank, fragments in held for each in fragments)

    def parts(self, start: int, stop: int) -> list[Part]:
        """Of the matrix that is this range of the flat parameter."""
        found = []
        for end, first, rank in self._runs[bisect.bisect_left(self._runs, (start + 1,)) :]:
            if first >= stop:
                break
            first = max(first, start)
            found.append(Part(rank, first, min(end, stop) - first, first - start))
        return found


class InChunks:
    """How the ranks hold a row-major parameter of which each has one chunk along a dimension, as under FSDP2."""

    def __init__(self, length: int, inner: int, shards: int) -> None:
        """That dimension has `length` entries, each of `inner` elements."""
        self._pitch = length * inner
        edges = [min(length, rank * -(-length // shards)) * inner for rank in range(shards + 1)]
        self._chunks = list(enumerate(itertools.pairwise(edges)))

    def parts(self, start: int, stop: int) -> list[Part]:
        """As `InBucket.parts`. The range is made of whole passes over the dimension, or lies within one."""
        passes, within = divmod(start, self._pitch)
        runs = max(1, (stop - start) // self._pitch)
        found = []
        for rank, (low, high) in self._chunks:
            first, last = max(low, within), min(high, within + stop - start)
            if first < last:
                local = passes * (high - low) + first - low
                found.append(Part(rank, local, runs * (last - first), first - within, runs, self._pitch))
        return found
