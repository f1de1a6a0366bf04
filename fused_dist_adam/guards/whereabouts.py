"""What a rank answers in a roll call (see stalls.py), and what follows from the answers of all.

Note [A skipped call]
---------------------
DDP lets one rank skip `step()`, or call `state_dict()` alone. We cannot, since each rank holds a part of the state, so
the ranks meet at the start of those calls. A rank that is merely slow must not be stopped. But one will never come if
it waits in the other call, in the next backward, or in a collective that those who wait have not launched. It counts as
proof once every rank is in one of those places.
"""

from __future__ import annotations

import dis
import sys
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from .._platform import process_groups, torch_private
from ..comm.notes import MEETINGS, Call, Position, summary

_NOT_THE_SCRIPT = {"torch", "fused_dist_adam", *sys.stdlib_module_names}
_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed._functional", "torch.nn.parallel")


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
    """Gloo counts sends and receives too, and lets a rank launch early. So there the thread has to be seen waiting.

    On NCCL, a rank that has launched more than one in a meeting has broken the order that all ranks must keep.
    """
    frame, is_waiting = sys._current_frames().get(thread), False
    while frame is not None and (module := str(frame.f_globals.get("__name__"))).partition(".")[0] in _NOT_THE_SCRIPT:
        frame, is_waiting = frame.f_back, is_waiting or module.startswith(_WAITING_MODULES)
    busy = torch_private.busy_gloo_groups(thread) if is_waiting or _is_calling_wait(frame) else ()
    groups = {process_groups.name_of(group): group for group in list(process_groups.live_groups())}
    return Script(
        None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}",
        {name: torch_private.collectives_launched(group) for name, group in groups.items()},
        [name for name, group in groups.items() if name in busy or "nccl" in dist.get_backend_config(group)],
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


def skipped_calls(answers: Sequence[Answer]) -> list[Call]:
    """Given the answers of all ranks. See Note [A skipped call]."""
    return [call for call in MEETINGS if _was_skipped(call, answers)]


def _was_skipped(call: Call, answers: Sequence[Answer]) -> bool:
    there, others = [each for each in answers if each.call == call], [each for each in answers if each.call != call]
    if not (there and others):
        return False
    steps, backwards = min(answer.position for answer in there)
    fewest: dict[str, int] = {}
    for name, count in (pair for answer in there for pair in answer.collectives.items()):
        fewest[name] = min(count, fewest.get(name, count))

    def is_stuck(answer: Answer) -> bool:
        is_ahead = any(answer.collectives[name] > fewest[name] for name in answer.may_wait_on if name in fewest)
        return is_ahead or answer.call in MEETINGS or (answer.call == "backward" and answer.position[1] >= backwards)

    return all(answer.position[0] == steps and is_stuck(answer) for answer in others)


def _is_calling_wait(frame: FrameType | None) -> bool:
    """`Work.wait()` has no frame of its own. A miss only leaves a wait to its timeout."""
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti] if frame else []
    return [each.argval for each in done if each.opname.startswith("LOAD_")][-1:] == ["wait"]
