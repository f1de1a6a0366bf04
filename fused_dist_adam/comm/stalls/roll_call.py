"""How stalled ranks learn where the others are, without a collective.

Note [Roll call]
----------------
The ranks talk through the job's key-value store. Roll calls are numbered, and each has three keys:

1. `callers`: a rank that has waited too long adds one to it. The first to do so *leads* this roll call.
2. `answers`: every rank that notices the first key appends one line to this one.
3. `summary`: the leader writes it once all have answered or its time is up. The other waiting ranks read it.

So a rank makes a few calls to the store whatever the size of the job, and none of them blocks on a missing key.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from torch.distributed import Store

from . import report


class RollCall:
    """One rank's side of the roll calls among `ranks`. It is handed the store each time, so as not to keep it alive."""

    def __init__(self, name: str, rank: int, ranks: Sequence[int]) -> None:
        self._name = name
        self._rank = rank
        self._ranks = ranks
        self._number = 0  # of the latest that this rank knows of
        self.leads = False

    def answer_if_called(self, store: Store, place: Callable[[], str]) -> bool:
        """Returns whether a new roll call was under way. If none was, this costs one call to the store."""
        known = self._number
        while store.check([self._key("callers", ahead=1)]):
            self._number, self.leads = self._number + 1, False
        if self._number == known or store.check([self._key("summary")]):
            return False
        self._answer(store, place())
        return True

    def call(self, store: Store, place: str) -> None:
        """Start the next roll call, or join it if another rank just has."""
        self._number += 1
        self.leads = store.add(self._key("callers"), 1) == 1
        self._answer(store, place)

    def read_summary(self, store: Store) -> str | None:
        return store.get(self._key("summary")).decode() if store.check([self._key("summary")]) else None

    def write_summary(self, store: Store, seconds: float, time_is_up: bool) -> str | None:
        """For the leader, `seconds` after its call. Returns None while more answers may come."""
        answers = dict(map(json.loads, store.get(self._key("answers")).splitlines()))
        if len(answers) < len(self._ranks) and not time_is_up:
            return None
        summary = report.summary(answers, self._ranks, seconds)
        store.set(self._key("summary"), summary)
        store.set(self._key("answers"), "")  # a job may have a roll call at every evaluation
        return summary

    def _answer(self, store: Store, place: str) -> None:
        store.append(self._key("answers"), json.dumps([self._rank, place]) + "\n")  # type: ignore[attr-defined]

    def _key(self, kind: str, ahead: int = 0) -> str:
        return f"fused_dist_adam/roll call/{self._name}/{self._number + ahead}/{kind}"
