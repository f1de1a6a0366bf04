"""Where every element lives, in integers only.

A *block* is one allocation of weights. It is either one bucket that holds whole parameters, or one parameter far larger
than a bucket, spread over several. Each bucket is cut into equal *shards*, one for each rank of the shard group, and a
*fragment* is a parameter's part of a shard. Parameters lie in their own memory order.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ALIGNMENT = 64  # elements; keeps every fragment on a 128-byte boundary
_SPLIT_FROM = 2  # a parameter of more than this many buckets is split


class Item(NamedTuple):
    """A parameter to place. Only items with equal keys share a bucket, of about `capacity` elements."""

    row: int
    numel: int
    key: Hashable
    capacity: int


class Member(NamedTuple):
    row: int
    offset: int  # in the block
    numel: int


class Fragment(NamedTuple):
    bucket: int  # counted within the block
    start: int  # in the parameter
    stop: int
    offset: int  # in this rank's shards of the block, laid end to end

    @property
    def numel(self) -> int:
        return self.stop - self.start


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class BlockLayout:
    members: tuple[Member, ...]
    buckets: int
    shards: int
    shard_numel: int

    @property
    def bucket_numel(self) -> int:
        return self.shards * self.shard_numel

    @property
    def numel(self) -> int:
        return self.buckets * self.bucket_numel

    def fragments(self, member: Member, rank: int) -> list[Fragment]:
        """The parts of `member` that `rank` owns. Their offsets follow one another without gaps."""
        found = []
        for bucket in range(self.buckets):
            shard_start = bucket * self.bucket_numel + rank * self.shard_numel
            start = max(shard_start, member.offset)
            stop = min(shard_start + self.shard_numel, member.offset + member.numel)
            if start < stop:
                offset = bucket * self.shard_numel + start - shard_start
                found.append(Fragment(bucket, start - member.offset, stop - member.offset, offset))
        return found


def plan_blocks(items: Sequence[Item], shards: int) -> list[BlockLayout]:
    """Place `items`, and return the blocks in the order in which backward is likely to fill them.

    That is reverse parameter order, within each key. The largest key leads: a small one, such as the biases of the
    whole model, is complete only when backward ends, and would hold back every block behind it.
    """
    families: dict[Hashable, list[Item]] = {}
    for item in reversed(items):
        families.setdefault(item.key, []).append(item)
    ordered = sorted(families.values(), key=lambda family: -sum(item.numel for item in family))
    return [block for family in ordered for block in _fill(family, shards)]


def boxes(shape: Sequence[int], start: int, stop: int) -> list[Box]:
    """Cover the row-major range `start:stop` of `shape`, in order, with at most `2 * len(shape) - 1` boxes."""
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    inner = math.prod(shape[1:])

    def within(row: int, first: int, last: int) -> list[Box]:
        return [Box((row, *box.offsets), (1, *box.sizes)) for box in boxes(shape[1:], first, last)]

    first_whole, last_whole = -(-start // inner), stop // inner
    if first_whole > last_whole:
        return within(last_whole, start % inner, stop % inner)
    head = within(first_whole - 1, start % inner, inner) if start % inner else []
    body = [Box((first_whole, *[0] * len(shape[1:])), (last_whole - first_whole, *shape[1:]))]
    return head + (body if last_whole > first_whole else []) + within(last_whole, 0, stop % inner)


def _fill(items: Sequence[Item], shards: int) -> Iterator[BlockLayout]:
    members: list[Member] = []
    used = 0
    for item in items:
        capacity = _round_up(max(item.capacity, 1), shards * ALIGNMENT)
        if members and used + item.numel > capacity:
            yield _block(members, used, 1, shards)
            members, used = [], 0
        if item.numel > _SPLIT_FROM * capacity:
            yield _block([Member(item.row, 0, item.numel)], item.numel, -(-item.numel // capacity), shards)
        else:
            members.append(Member(item.row, used, item.numel))
            used += _round_up(item.numel, ALIGNMENT)
    if members:
        yield _block(members, used, 1, shards)


def _block(members: Sequence[Member], numel: int, buckets: int, shards: int) -> BlockLayout:
    shard_numel = _round_up(max(1, -(-numel // (buckets * shards))), ALIGNMENT)
    return BlockLayout(tuple(members), buckets, shards, shard_numel)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
