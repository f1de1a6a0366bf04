"""When one rank calls the roll, answers one, or writes to the log. See Note [Roll call] in roll_call.py."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch.distributed import Store

from ...errors import logger
from . import report
from .progress import Progress, Stall
from .roll_call import RollCall

_LONGEST_PATIENCE = 60.0  # seconds
_HURRIED_WINDOW = 2.0  # seconds by which a roll call may delay the backend's error


@dataclass
class _Inquiry:
    """What has been done about one stall."""

    stall: Stall
    answered_at: float | None = None
    summary: str | None = None


class Watch:
    """A report is due after the patience, and takes half as long again: under half of the group's timeout in all."""

    def __init__(
        self,
        progress: Progress,
        roll_call: RollCall,
        rank: int,
        timeout: float,
        store: Callable[[], Store],
        line_of_script: Callable[[], str | None],
    ) -> None:
        self.progress = progress
        self._roll_call = roll_call
        self._rank = rank
        self._store = store
        self._line_of_script = line_of_script
        self._patience = min(timeout / 4, _LONGEST_PATIENCE)
        self.interval = self._patience / 8  # between two looks at the store
        self._position = progress.position
        self._moved_at: float | None = None
        self._looked_at = float("-inf")
        self._called_at: float | None = None  # while this rank leads a roll call that has no summary yet
        self._inquiry: _Inquiry | None = None
        self._has_store = True

    def tick(self, now: float, stall: Stall | None, hurry: bool = False) -> str | None:
        """Do what is due, and return the summary for this stall once there is one. `hurry` is for a failed wait."""
        if self._moved_at is None or self._position != self.progress.position:
            self._position, self._moved_at = self.progress.position, now
        if stall is None or self._inquiry is None or self._inquiry.stall != stall:
            self._inquiry = None if stall is None else _Inquiry(stall)
        inquiry = self._inquiry
        quiet_since = self._moved_at if stall is None else min(self._moved_at, stall.since)
        is_healthy = now - quiet_since < self._patience / 2 and self._called_at is None
        if hurry or not (is_healthy or now - self._looked_at < self.interval):
            self._looked_at = now
            is_due = inquiry is not None and (hurry or now - inquiry.stall.since >= self._patience)
            window = min(self._patience / 2, _HURRIED_WINDOW) if hurry else self._patience / 2
            if self._has_store:
                try:
                    self._confer(self._store(), now, is_due, window)
                except Exception:  # its server has gone, perhaps with the rank that the others wait for
                    self._has_store, self._called_at = False, None
            if is_due and inquiry is not None and inquiry.summary is None:
                self._speak_if_alone(inquiry, now, window)
        return None if inquiry is None else inquiry.summary

    def _confer(self, store: Store, now: float, is_due: bool, window: float) -> None:
        inquiry, roll_call = self._inquiry, self._roll_call
        if inquiry is not None and inquiry.answered_at is not None and inquiry.summary is None and not roll_call.leads:
            inquiry.summary = roll_call.read_summary(store)
        if self._called_at is not None:
            self._lead(store, now, now - self._called_at, window)
        elif roll_call.answer_if_called(store, self._place):
            if inquiry is not None:
                inquiry.answered_at = now
        elif is_due and inquiry is not None and inquiry.answered_at is None:
            roll_call.call(store, inquiry.stall.place)
            inquiry.answered_at, self._called_at = now, now if roll_call.leads else None

    def _lead(self, store: Store, now: float, seconds: float, window: float) -> None:
        if (summary := self._roll_call.write_summary(store, seconds, time_is_up=seconds >= window)) is None:
            return
        self._called_at = None
        if (inquiry := self._inquiry) is not None and inquiry.answered_at is not None:  # else the stall has passed
            inquiry.summary = summary
            logger.warning(report.warning(now - inquiry.stall.since, summary))

    def _speak_if_alone(self, inquiry: _Inquiry, now: float, window: float) -> None:
        """Without a store, or when the leader has died, each waiting rank reports on itself."""
        if not self._has_store or (inquiry.answered_at is not None and now - inquiry.answered_at >= 2 * window):
            why = "no summary came" if self._has_store else "the job's store is gone; rank 0 usually hosts it"
            inquiry.summary = f"  rank {self._rank}: {inquiry.stall.place}\n  the others: unknown, since {why}"
            logger.warning(report.warning(now - inquiry.stall.since, inquiry.summary))

    def _place(self) -> str:
        if self._inquiry is not None:
            return self._inquiry.stall.place
        return report.not_waiting(self.progress.position, self._line_of_script())
