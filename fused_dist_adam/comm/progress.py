"""What training notes about itself, and the words that say where a rank is. guards/stalls/ reads these notes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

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


class Stall(NamedTuple):
    place: str | None  # see `waiting`; `None` if this rank cannot tell whether it is waiting
    since: float


class Progress:
    """How far this rank has come with the optimizers on one set of groups, since the newest of them was built."""

    def __init__(self) -> None:
        self.position: Position = (0, 0)
        self.blocked: dict[object, Stall] = {}  # the waits that block a thread and were not over in a moment
        self.latest: Launch | None = None  # of the collectives whose wait does not block the host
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
