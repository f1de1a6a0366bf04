"""The planned round: the schedule's decisions, worked out once and then read from a list.

Note [The planned round]
------------------------
Most backward passes deliver the same gradients in the same order as the one before, and the schedule would make the
same decisions. So it is played once on that order, and the launches that follow each gradient are written down, with
the questions that it asked about which parameters backward will reach. While the answers and the gradients are the
expected ones, a hook only moves on by one entry. At the first surprise the schedule catches up with the gradients so
far, and takes over. The launches are the schedule's either way, so the ranks need not agree on who follows a plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .schedule import Schedule

Launches = Sequence[tuple[int, bool]]  # each a bucket, and whether its launch may wait for earlier reductions
Reaches = Callable[[list[int]], list[bool]]  # whether the running backward will give each of these rows a gradient

_NO_ROW = -1


class _Plan(NamedTuple):
    basis: object  # everything else that the schedule's decisions depended on
    questions: list[int]
    answers: list[bool]
    arrivals: list[int]
    steps: list[tuple[Launches, int]]  # for each gradient: the launches after it, and the row that comes next
    rest: list[int]
    late: set[int]


class Planner:
    """Leads a schedule through each round, by a plan where one fits."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._latest: _Plan | None = None
        self._plan: _Plan | None = None  # while it is being followed
        self._position = 0
        self._expected = _NO_ROW
        self._reaches: Reaches | None = None
        self._answers: dict[int, bool] = {}

    def begin(self, reaches: Reaches | None, may_plan: bool) -> None:
        """Call this after the schedule's `begin`. Without `reaches`, nothing is launched before backward ends."""
        schedule = self._schedule
        self._reaches, self._answers = reaches, {}
        self._plan, self._position, self._expected = None, 0, _NO_ROW
        if reaches is None or not may_plan or not schedule.last_arrivals:
            return
        basis = schedule.buckets, schedule.last_arrivals, schedule.counts_arrivals, schedule.never_wait
        if (plan := self._latest) is None or plan.basis != basis:
            plan = self._latest = _play(schedule, basis)
        answers = reaches(plan.questions)
        self._answers = dict(zip(plan.questions, answers, strict=True))
        if answers == plan.answers:
            self._plan, self._expected = plan, plan.arrivals[0]

    def arrive(self, row: int) -> Launches:
        """Note a gradient, and return the buckets to launch now."""
        if row == self._expected:
            launches, self._expected = self._plan.steps[self._position]  # type: ignore[union-attr]
            self._position += 1
            return launches
        self.leave_plan()
        is_news = self._schedule.arrive(row)
        return tuple(self._schedule.release(self._can_arrive)) if is_news and self._reaches is not None else ()

    def finish(self) -> tuple[list[int], bool]:
        """Returns the buckets that are left when backward ends, and whether the whole round went as planned."""
        schedule, plan = self._schedule, self._plan
        if plan is None or self._position < len(plan.steps):
            self.leave_plan()
            rest, was_planned = schedule.rest(), False
        else:
            schedule.rest()
            rest, was_planned, schedule.arrivals, schedule.late = plan.rest, True, plan.arrivals, set(plan.late)
        self._plan, self._expected, self._reaches = None, _NO_ROW, None
        return rest, was_planned

    def leave_plan(self) -> None:
        plan, self._plan, self._expected = self._plan, None, _NO_ROW
        for row in plan.arrivals[: self._position] if plan is not None else ():
            self.arrive(row)  # its launches have been made

    def _can_arrive(self, row: int) -> bool:
        if row not in self._answers:
            assert self._reaches is not None
            rows = [row] if self._answers else [row, *self._schedule.likely_questions()]  # cheaper in one go
            self._answers.update(zip(rows, self._reaches(rows), strict=True))
        return self._answers[row]


def _play(schedule: Schedule, basis: object) -> _Plan:
    arrivals, reached = schedule.last_arrivals, schedule.last_counts
    answers: dict[int, bool] = {}

    def can_arrive(row: int) -> bool:
        return answers.setdefault(row, row in reached)

    launches = [tuple(schedule.release(can_arrive)) if schedule.arrive(row) else () for row in arrivals]
    steps: list[tuple[Launches, int]] = list(zip(launches, [*arrivals[1:], _NO_ROW], strict=True))
    plan = _Plan(basis, list(answers), list(answers.values()), arrivals, steps, schedule.rest(), schedule.late)
    schedule.begin()
    return plan
