"""What we keep about each process group that we use, so that a launch needs only one look-up.

That includes how far training has come, and the words that say where a rank is. guards/stalls.py reports a hang with
them.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch.distributed import ProcessGroup

from .._platform import process_groups, torch_private

START_OF_STEP = "the start of step()"
CAUSES = (
    "Every rank must make the same calls in the same order. The usual causes: a rank skipped backward() or step(), as "
    "on a NaN in its own loss (all-reduce that decision); the ranks have different numbers of batches (pad or drop the "
    "last ones); a rank left its loop early, raised or exited (read its log); or one rank alone called a collective "
    "method"
)
_MOST_LINES = 12
_MOST_RANGES = 16

Position = tuple[int, int]  # the steps and the backward passes that a rank has completed
Launch = tuple[Position, bool, str, str]  # the arguments of `waiting`
Call = Literal["step", "checkpoint", "backward"]

# The calls at whose start the ranks wait for each other, each with what to do if some never come.
MEETINGS: dict[Call, str] = {
    "step": (
        "Each rank updates a part of every weight, so all must skip a step, or none. All-reduce the decision, or base "
        "it on the value of clip_grad_norm_, which all ranks share. If none skips a step, give all ranks the same "
        "number of backward passes outside no_sync()"
    ),
    "checkpoint": (
        "Each rank holds a part of the state, so all must make each checkpoint call. To save from one rank, first call "
        "optimizer.consolidate_state_dict() on all, and again after any step or edit of the state; under Hugging "
        "Face's Trainer, use fused_dist_adam.integrations.huggingface. To log the lr, read optimizer.param_groups, "
        "which needs no other rank"
    ),
}


class Stall(NamedTuple):
    place: str | None  # see `waiting`; `None` if this rank cannot tell whether it is waiting
    since: float
    call: Call | None = None  # for one of `MEETINGS`, only in the wait at its start


class Progress:
    """How far this rank has come with the optimizers on one set of groups, since the newest of them was built."""

    def __init__(self) -> None:
        self.position: Position = (0, 0)
        self.blocked: dict[object, Stall] = {}  # the waits that block a thread and were not over in a moment
        self.latest: Launch | None = None  # of the collectives whose wait does not block the host
        self.deadlock: tuple[Stall, str] | None = None  # a wait that can never end, and the message for its error
        self.missed_roll_call = False  # some rank has; whoever looks into that clears it
        self.locate_ranks: Callable[[Stall], str | None] = lambda stall: None  # for the error of a failed wait

    def count_step(self) -> None:
        self.position = self.position[0] + 1, self.position[1]

    def count_backward(self) -> None:
        self.position = self.position[0], self.position[1] + 1


def waiting(position: Position, in_backward: bool, operation: str, label: str) -> str:
    steps, backwards = position
    if label == START_OF_STEP:
        where = f"at step {steps + 1}, after {_backwards(backwards)}"
    elif in_backward:
        where = f"in backward {backwards + 1}, after {_steps(steps)}"
    else:
        where = f"after {_steps(steps)} and {_backwards(backwards)}"
    return f"{where}, waiting for {label} ({operation})"


def not_waiting(position: Position, line_of_script: str | None) -> str:
    where = f"after {_steps(position[0])} and {_backwards(position[1])}, not waiting in the optimizer"
    return f"{where}, but at {line_of_script}" if line_of_script else where


def summary(answers: Mapping[int, str], ranks: Sequence[int], seconds: float) -> str:
    """One line for each place. The rarest come first, since the cause is usually among them."""
    places: dict[str, list[int]] = {}
    for rank in sorted(answers):
        places.setdefault(answers[rank], []).append(rank)
    by_size = sorted(places.items(), key=lambda place: len(place[1]))
    if len(by_size) > _MOST_LINES:
        others = [rank for _, members in by_size[_MOST_LINES - 2 : -1] for rank in members]
        by_size[_MOST_LINES - 2 : -1] = [("in other places", others)]
    if silent := set(ranks) - set(answers):
        by_size.insert(0, (f"no answer within {seconds:.2g} s; exited, stopped or too busy", list(silent)))
    return "\n".join(f"  {name_ranks(members)}: {place}" for place, members in by_size)


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    names = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES])
    if rest := sum(map(len, runs[_MOST_RANGES:])):
        names += f" and {rest} more"
    return f"rank {names}" if len(ordered) == 1 else f"ranks {names}"


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def _backwards(count: int) -> str:
    return f"{count} backward pass{'es' * (count != 1)}"


class SharedTimeout:
    """The timeout of a script's group, which the groups that we have made from it follow."""

    def __init__(self, source: ProcessGroup) -> None:
        self.options = process_groups.options_of(source)
        self.value = self.options._timeout
        self.followers: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()

    def spread(self) -> None:
        value = self.options._timeout
        for group in self.followers:
            process_groups.set_timeout(group, value)
        self.value = value


class Notes:
    def __init__(self, group: ProcessGroup) -> None:
        self.blocks_host = torch_private.backend_for(group, torch.device("cpu")) == "gloo"  # for a CPU tensor
        self.name = process_groups.name_of(group)
        self.parent: Notes | None = None  # of the group that we made this one from
        self.timeout: SharedTimeout | None = None
        self.progress: Progress | None = None  # while a watch for stalls covers the group
        self.launches = 0  # of collectives whose wait does not block the host
        self.operation = ""  # the latest of those
        self.messages = 0  # sends and receives
        self.has_failed = False
        self.ticket = self.attempt = 0  # see Note [Keys of an earlier attempt] in poll.py


_notes: dict[int, Notes] = {}  # by the id of a group


def notes_on(group: ProcessGroup) -> Notes:
    """Every launch calls this first, so it also passes on a timeout that the script has changed."""
    try:
        notes = _notes[id(group)]
    except KeyError:
        weakref.finalize(group, _notes.pop, id(group), None).atexit = False
        notes = _notes.setdefault(id(group), Notes(group))
    if (timeout := notes.timeout) is not None and timeout.options._timeout != timeout.value:
        timeout.spread()
    return notes


def progress_on(group: ProcessGroup) -> Progress | None:
    """Where to note a wait on `group`, if a watch for stalls covers it or its parent."""
    notes = notes_on(group)
    return notes.progress or (notes.parent.progress if notes.parent else None)


def follow(group: ProcessGroup, parent: ProcessGroup) -> None:
    """Call this once, after making `group` for some or all ranks of `parent`. Torch need not know the new group.

    From then on it has the timeout of `parent`, also one that the script sets later, and a long wait on it is reported
    like one on `parent`.
    """
    notes = notes_on(group)
    notes.parent = theirs = notes_on(parent)
    if process_groups.options_of(parent) is not None:
        notes.timeout = theirs.timeout = theirs.timeout or SharedTimeout(parent)
        theirs.timeout.followers.add(group)
    process_groups.set_timeout(group, process_groups.timeout_of(parent))
