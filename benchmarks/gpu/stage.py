"""What a stage is given, and what it gives back."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Machine:
    cards: int  # a rehearsal pretends to have as many as any stage needs
    free_gb: float  # on the card that has least
    backends: tuple[str, ...]  # the kernel backends to run
    rehearsal: bool = False  # the CPU stands in for the cards, and gloo for NCCL
    tiny: bool = False  # the benchmarks run at sizes whose figures mean nothing

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    @property
    def ranks(self) -> int:
        """One for each card. Two are enough for a rehearsal."""
        return 2 if self.rehearsal else self.cards


@dataclass(frozen=True)
class Target:
    claim: str  # the figure, and what it should be
    met: bool


@dataclass(frozen=True)
class Findings:
    summary: str = ""
    tables: list[str] = field(default_factory=list)  # in Markdown
    targets: list[Target] = field(default_factory=list)


class CannotRun(Exception):
    """Raised by a stage that finds the machine unfit for it. The message says why."""


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[[Machine], Findings]  # raises if a check fails; another process must be able to import it
    seconds: float  # after which it is killed
    cards: int = 1  # the fewest that it needs
    gigabytes: float = 4  # free memory that it needs on each
    backend: str | None = None  # the one that it is about, if any


class Verdict(enum.StrEnum):
    PASSED = "passed"
    MISSED = "MISSED a target"  # the results were right, but slow
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Result:
    stage: str
    verdict: Verdict
    findings: Findings
    seconds: float = 0
