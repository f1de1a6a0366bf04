"""Where a round stands, and what it has found wrong."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ..errors import Problem


class Phase(enum.Enum):
    """See Note [A round] in rounds.py."""

    IDLE = enum.auto()
    OPEN = enum.auto()  # a backward is running, and buckets are launched as they fill
    CLOSING = enum.auto()  # the remaining buckets are launched, and the ranks compare notes
    FAILED = enum.auto()  # backward raised; the other ranks still wait for this rank's remaining collectives
    ABANDONING = enum.auto()  # those are being run, with zeros
    BROKEN = enum.auto()  # our own code was interrupted, and nobody knows which collectives have run


_NEXT = {
    Phase.IDLE: {Phase.OPEN, Phase.CLOSING, Phase.FAILED},  # without a backward: grad_sync(), and catching up
    Phase.OPEN: {Phase.CLOSING, Phase.FAILED, Phase.BROKEN},
    Phase.CLOSING: {Phase.IDLE, Phase.FAILED, Phase.BROKEN},
    Phase.FAILED: {Phase.ABANDONING},
    Phase.ABANDONING: {Phase.IDLE, Phase.FAILED, Phase.BROKEN},
    Phase.BROKEN: set(),
}


class RoundStatus:
    def __init__(self) -> None:
        self.phase = Phase.IDLE
        self.count = 0  # rounds begun
        self.has_failed = False  # whether results that are still in flight belong to a backward that raised
        self._problem = 0

    def enter(self, phase: Phase) -> None:
        assert phase in _NEXT[self.phase], f"a round cannot go from {self.phase} to {phase}"
        count, has_failed = self.count + (self.phase is Phase.IDLE), phase in (Phase.FAILED, Phase.ABANDONING)
        self.phase, self.count, self.has_failed = phase, count, has_failed  # no signal lands between these

    def report(self, problem: Problem, row: int) -> None:
        """All ranks will raise it at the end of the round, or under `static_graph` in the next step."""
        self._problem = self._problem or problem.code(row)

    def take_problem(self) -> int:
        problem, self._problem = self._problem, 0
        return problem


@dataclass
class Sent:
    """What this rank has put into the buckets of a round."""

    used: set[int] = field(default_factory=set)  # rows for which it had a gradient
    kept: set[int] = field(default_factory=set)  # rows whose sum from an earlier round is added to
    last: object = None  # the latest bucket that has been queued
    wide: set[int] = field(default_factory=set)  # rows whose gradient does not fit the narrow wire
    held_over: set[int] = field(default_factory=set)  # those of them that were left out for that reason
