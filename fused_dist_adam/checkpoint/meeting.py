"""Ranks check in through their group's store before a collective, so that a call on one rank alone can give up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
from torch.distributed import ProcessGroup, Store

from .._platform import torch_private
from ..comm import collectives
from ..comm.poll import Poll, wait_for_count
from ..comm.topology import Topology
from ..errors import RESTART, warn_caller

_T = TypeVar("_T")
WARN_AFTER = timedelta(seconds=30)
_SLOW = 1.0  # seconds
_SAVING_ALONE = (
    ". To save from one rank, first call optimizer.consolidate_state_dict() on all; under Hugging Face's Trainer, use "
    "fused_dist_adam.integrations.huggingface. To log the lr, read optimizer.param_groups, which needs no other rank"
)


class Standing(NamedTuple):
    """Where a rank was when it came to a meeting. See Note [Interruptions] in engine/integrity.py."""

    steps: int
    rounds: int
    changing: str | None  # the call that was interrupted while it changed the state
    is_at_rest: bool  # it has run the same collectives as the others, and owes none
    can_recover: bool  # it knows which it owes
    may_be_ahead: bool = False  # the script's own collectives, or DDP's, may have been cut short on some ranks


class Met(NamedTuple):
    standings: set[Standing]  # of all ranks
    names: list[str]  # of this meeting in each group's store


def meet(
    groups: Sequence[tuple[ProcessGroup, str]],
    method: str,
    timeout: timedelta,
    standing: Callable[[], Standing],
    when_slow: Callable[[], None],
) -> Met:
    """Return once every rank of the groups has called `method`. After a timeout the groups are as they were.

    Each group comes with a name for this job's keys, since a restarted job may find the counts of the one that died.
    """
    advice = "Each rank holds a part of the state, so all must call it" + _SAVING_ALONE * (method == "state_dict")
    warned = False

    def while_waiting(seconds: float) -> None:
        nonlocal warned
        if seconds >= _SLOW:
            when_slow()
        if not warned and seconds >= WARN_AFTER.total_seconds():
            warned = True
            warn_caller(f"optimizer.{method}() is still waiting for other ranks. {advice}")

    standings: set[Standing] = set()
    names = []
    for group, name in groups:
        store, size, key = _store_of(group, method), group.size(), f"fused_dist_adam/{name}/{method}"
        count = store.add(key, 1)
        complete = -(-count // size) * size  # the count runs on from one meeting to the next
        try:
            count = wait_for_count(store, key, complete, timeout, while_waiting)
        finally:
            if count < complete:
                count = _withdraw(store, key, complete)
        if count < complete:
            raise RuntimeError(
                f"{complete - count} of {size} ranks did not call optimizer.{method}() within "
                f"checkpoint_timeout={timeout}. {advice}"
            )
        names.append(f"{name}/{method}/{complete}")
        standings = _pool(standings or {standing()}, group, Poll(store, names[-1], size), max(timeout, WARN_AFTER))
    return Met(standings or {standing()}, names)


def distinct(value: _T, groups: Sequence[ProcessGroup], device: torch.device) -> list[_T]:
    """The different values that the ranks of `groups` have passed."""
    values = [value]
    for group in groups:
        parts, values = Topology(group, None, group, device).gather_objects(values), []
        for other in (other for part in parts for other in part):
            if other not in values:
                values.append(other)
    return values


def _store_of(group: ProcessGroup, method: str) -> Store:
    try:
        return torch_private.store_of(group)
    except KeyError:
        raise RuntimeError(
            f"optimizer.{method}() needs the other ranks' parts of the state, but its process group has been "
            "destroyed. Call it before torch.distributed.destroy_process_group()"
        ) from None


def _pool(known: set[Standing], group: ProcessGroup, poll: Poll, timeout: timedelta) -> set[Standing]:
    """What all ranks of the group know."""
    if (answers := poll.hold([collectives.count_on(group), sorted(known, key=repr)], timeout)) is None:
        raise RuntimeError(f"a rank was interrupted at the start of a checkpoint call. {RESTART}")
    launched, lists = zip(*answers, strict=True)
    known = {Standing(*fields) for each in lists for fields in each}
    return known if len(set(launched)) == 1 else {each._replace(may_be_ahead=True) for each in known}


def _withdraw(store: Store, key: str, complete: int) -> int:
    """Take this rank off the count, unless the last one has just arrived. Returns the count before that."""
    count = store.add(key, -1) + 1
    return store.add(key, 1) if count >= complete else count
