"""The words in which a stall is reported."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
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


class Position(NamedTuple):
    """How many of each this rank has completed since its optimizer was built."""

    steps: int = 0
    backwards: int = 0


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
    where = f"after {_steps(position.steps)} and {_backwards(position.backwards)}, not waiting in the optimizer"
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


def warning(seconds: float, places: str) -> str:
    return (
        f"fused_dist_adam has waited {seconds:.0f} s for other ranks, and goes on waiting:\n{places}\n"
        f"If a rank is only slow, as when it evaluates or saves, ignore this. Otherwise the ranks are out of step. "
        f"{CAUSES}"
    )


def failure(own: str, places: str | None, backend_text: str) -> str:
    others = f" The ranks were last seen here:\n{places}\n" if places else " "
    return (
        f"an exchange with the other ranks failed while this rank was {own}. They are out of step, or one is gone."
        f"{others}{CAUSES}. If a rank is only slow, raise the process group's timeout. The backend said: {backend_text}"
    )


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
