"""What a rank answers in a roll call (see stalls.py), and what follows from the answers of all.

Note [A skipped step]
---------------------
DDP lets one rank skip `step()`, and its weights then drift from the others'. We cannot, since each rank updates a part
of every weight, so the others wait at the start of the step. A rank that is merely slow must not be stopped. But one
that waits in the next backward, or in a collective of the script that they have not launched, will never come. It
counts as proof once every rank is in one of those three places.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from .._platform import process_groups, torch_private
from ..comm.notes import Call, Position, summary

_NOT_THE_SCRIPT = {"torch", "fused_dist_adam", *sys.stdlib_module_names}


class Script(NamedTuple):
    """Where a rank's script is."""

    line: str | None
    collectives: dict[str, int]  # by the name of a group, the count of those launched
    may_wait_on: list[str]  # the names of the groups on which it may be waiting for one


class Answer(NamedTuple):
    """It travels as a JSON list."""

    rank: int
    position: Position
    blocked: str | None  # the place of a wait that blocks this rank
    call: Call | None  # in which that wait is, if it has been long
    latest: str | None  # its place if it proves to be ahead
    idle: str  # its place otherwise
    launches: dict[str, tuple[int, str]]
    collectives: dict[str, int]
    may_wait_on: list[str]


def look_at_script(thread: int) -> Script:
    """Unlike NCCL, gloo counts sends and receives, so its count proves nothing unless the thread is in a collective."""
    top = frame = sys._current_frames().get(thread)
    while frame is not None and _module_of(frame).partition(".")[0] in _NOT_THE_SCRIPT:
        frame = frame.f_back
    awaited = top and _awaited_in(top)
    groups = {process_groups.name_of(group): group for group in list(process_groups.live_groups())}
    return Script(
        None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}",
        {name: torch_private.collectives_launched(group) for name, group in groups.items()},
        [name for name, group in groups.items() if group is awaited or "nccl" in dist.get_backend_config(group)],
    )


def places_of(answers: Sequence[Answer], ranks: Sequence[int], seconds: float) -> str:
    """It is empty if no rank is waiting."""
    marks: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for answer in answers:
        for group, (count, operation) in answer.launches.items():
            marks[group].add((count, operation))
    places, is_stalled = {}, False
    for answer in answers:
        is_ahead = any(
            other[0] <= count and other != (count, operation)
            for group, (count, operation) in answer.launches.items()
            for other in marks[group]
        )
        places[answer.rank] = answer.blocked or (is_ahead and answer.latest) or answer.idle
        is_stalled = is_stalled or places[answer.rank] != answer.idle
    return summary(places, ranks, seconds) if is_stalled else ""


def was_step_skipped(answers: Sequence[Answer], ranks: Sequence[int]) -> bool:
    """See Note [A skipped step]."""
    stepping = [answer for answer in answers if answer.call == "step"]
    steps, backwards = min((answer.position for answer in stepping), default=(-1, 0))
    fewest: dict[str, int] = {}
    for name, count in (pair for answer in stepping for pair in answer.collectives.items()):
        fewest[name] = min(count, fewest.get(name, count))
    gone_on = [
        answer
        for answer in answers
        if answer.call != "step" and answer.position[0] == steps
        if (answer.call == "backward" and answer.position[1] >= backwards)
        or any(answer.collectives[name] > fewest[name] for name in answer.may_wait_on if name in fewest)
    ]
    return bool(gone_on) and len(stepping) + len(gone_on) == len(ranks)


def _awaited_in(frame: FrameType) -> object:
    """The group, if this is one of torch's collectives or DDP's forward. A miss only leaves a wait to its timeout."""
    if _module_of(frame) == "torch.nn.parallel.distributed":
        return getattr(frame.f_locals.get("self"), "process_group", None)
    if _module_of(frame) == "torch.distributed.distributed_c10d" and frame.f_code.co_name not in ("send", "recv"):
        return frame.f_locals.get("group")
    return None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
