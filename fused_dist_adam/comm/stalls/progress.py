"""What training notes about itself, at the cost of a few writes, for the watchdog's thread to read."""

from __future__ import annotations

import time
from typing import NamedTuple

from torch.distributed import Work

from . import report
from .report import Position


class Stall(NamedTuple):
    place: str  # see `report.waiting`
    since: float


class Progress:
    """Of one optimizer on this rank.

    Note [Seeing a stall]
    ---------------------
    On a CPU a wait blocks the host, and one that is not over in a moment puts itself in `blocked`. On a GPU a wait only
    orders streams; the host runs on, and blocks in some later `.item()`. So there each launch is put in `launched`, and
    the stall is the oldest one that the device has not completed.
    """

    def __init__(self, tracks_launches: bool) -> None:
        self.position = Position()
        self.tracks_launches = tracks_launches
        self.blocked: dict[object, Stall] = {}
        # A work keeps its tensors alive. So a loop over temporary ones, which has one label, keeps only its latest.
        self.launched: dict[tuple[Position, bool, str, str], Work] = {}  # by the arguments of `report.waiting`
        self.last_seen: str | None = None  # where the ranks were when the first exchange failed
        self._oldest: tuple[Work, Stall] | None = None

    def count_step(self) -> None:
        self.position = Position(self.position.steps + 1, self.position.backwards)

    def count_backward(self) -> None:
        self.position = Position(self.position.steps, self.position.backwards + 1)

    def oldest_blocked(self) -> Stall | None:
        return next(iter(self.blocked.copy().values()), None)

    def oldest_launched(self) -> Stall | None:
        """It queries the device, and lets go of the works that are complete."""
        for key, work in self.launched.copy().items():
            if not work.is_completed():
                if self._oldest is None or self._oldest[0] is not work:
                    self._oldest = work, Stall(report.waiting(*key), time.monotonic())
                return self._oldest[1]
            if self.launched.get(key) is work:
                self.launched.pop(key, None)
        self._oldest = None
        return None
