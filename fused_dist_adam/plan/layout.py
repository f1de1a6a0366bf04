"""Where every element lives, in integers only.

A *bucket* is one allocation of weights, whose gradients are reduced together. It usually holds several parameters, and
travels as one *message*. A parameter far larger than a bucket's capacity gets one to itself, in several messages. Each
message is cut into equal *shards*, one for each rank of the shard group, and a *fragment* is what a shard holds of one
parameter. Parameters lie in their own memory order.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ALIGNMENT = 64  # elements; keeps every fragment on a 128-byte boundary
_SPLIT_FROM = 2  # a parameter of more than this many capacities is split
_FEW_GROUPS = 4  # up to this many small parameter groups keep buckets of their own


class Item(NamedTuple):
    """A parameter to place. Only items with equal keys share a bucket, of about `capacity` elements."""

    row: int
    numel: int
    key: Hashable
    capacity: int
    group: int = 0  # its index in `param_groups`
    unused: int = 0  # of `numel`, on this rank. Other ranks have a larger slice there


class Member(NamedTuple):
    row: int
    offset: int  # in the bucket
    numel: int


class Fragment(NamedTuple):
    message: int  # counted within the bucket
    start: int  # in the parameter
    stop: int
    offset: int  # in this rank's shards of the bucket, laid end to end

    @property
    def numel(self) -> int:
        return self.stop - self.start


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class BucketLayout:
    members: tuple[Member, ...]
    messages: int
    shards: int
    shard_numel: int

    @property
    def message_numel(self) -> int:
        return self.shards * self.shard_numel

    @property
    def numel(self) -> int:
        return self.messages * self.message_numel

    def fragments(self, member: Member, rank: int) -> list[Fragment]:
        """The parts of `member` that `rank` owns. Their offsets follow one another without gaps."""
        found = []
        for message in range(self.messages):
            shard_start = message * self.message_numel + rank * self.shard_numel
            start = max(shard_start, member.offset)
            stop = min(shard_start + self.shard_numel, member.offset + member.numel)
            if start < stop:
                offset = message * self.shard_numel + start - shard_start
                found.append(Fragment(message, start - member.offset, stop - member.offset, offset))
        return found


def plan_buckets(items: Sequence[Item], shards: int) -> list[BucketLayout]:
    """Place `items`, and return the buckets in the order in which backward is likely to fill them.

    That is reverse parameter order, within each key and parameter group. The largest of these families leads: a small
    one, such as the biases of the whole model, is complete only when backward ends, and would hold back every bucket
    behind it. Many small groups, as with layer-wise decay, would each cost two collectives, so they share buckets.
    """
    sizes: Counter[tuple[Hashable, int]] = Counter()
    for item in items:
        sizes[item.key, item.group] += item.numel
    small = {(item.key, item.group) for item in items if sizes[item.key, item.group] < item.capacity}
    sharing = small if len({group for _, group in small}) > _FEW_GROUPS else set()
    families: dict[Hashable, list[Item]] = {}
    for item in reversed(items):
        families.setdefault((item.key, None if (item.key, item.group) in sharing else item.group), []).append(item)
    ordered = sorted(families.values(), key=lambda family: -sum(item.numel for item in family))
    return [bucket for family in ordered for bucket in _fill(family, shards)]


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


def _fill(items: Sequence[Item], shards: int) -> Iterator[BucketLayout]:
    members: list[Member] = []
    used = 0
    for item in items:
        capacity = _round_up(max(item.capacity, 1), shards * ALIGNMENT)
        if members and used + item.numel > capacity:
            yield _bucket(members, used, 1, shards)
            members, used = [], 0
        if item.numel > _SPLIT_FROM * capacity:
            yield _bucket(
                [Member(item.row, 0, item.numel - item.unused)], item.numel, -(-item.numel // capacity), shards
            )
        else:
            members.append(Member(item.row, used, item.numel - item.unused))
            used += _round_up(item.numel, ALIGNMENT)
    if members:
        yield _bucket(members, used, 1, shards)


def _bucket(members: Sequence[Member], numel: int, messages: int, shards: int) -> BucketLayout:
    shard_numel = _round_up(max(1, -(-numel // (messages * shards))), ALIGNMENT)
    return BucketLayout(tuple(members), messages, shards, shard_numel)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
