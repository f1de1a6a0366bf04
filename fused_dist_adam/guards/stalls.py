"""Explains a hang: which rank is where, and what it waits for. It ends only a wait that can never be answered.

Note [Seeing a stall]
---------------------
On gloo a wait blocks the host, and one that is not over in a moment is noted in `Progress.blocked`. On a GPU a wait
only orders streams; the host runs on, and blocks in some later `.item()`. Asking the device is no use then: the query
can hang while another thread synchronizes, and torch makes it with the GIL held. So a rank that has launched nothing
for a long time calls the roll, and the ranks compare their counts of launches. One that is ahead of another is waiting
for it. If all that answer are level, the script is busy with something else, and nothing is logged.

Note [Roll call]
----------------
The ranks talk through the job's store. One key holds the number of the latest roll call, its leader, and in the end its
outcome. A rank that has waited too long tries to raise that number, and leads if it is the first. Every rank that sees
a new number answers the `Poll` of that number. The leader writes the summary once all have answered or its time is up.
"""

from __future__ import annotations

import atexit
import functools
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from .._platform import process_groups
from ..comm.notes import CAUSES, MEETINGS, Call, Progress, Stall, not_waiting, notes_on, waiting
from ..comm.poll import Poll
from ..errors import logger
from .whereabouts import Answer, Script, look_at_script, places_of, skipped_calls

_LONGEST_PATIENCE = 60.0  # seconds
_HURRIED_WINDOW = 2.0  # seconds by which a roll call may delay the backend's error
_LONGEST_SLEEP = 0.5  # seconds
_LONGEST_INQUIRY = 5.0  # seconds, for a failed wait


class Surroundings(NamedTuple):
    """What a watch asks when it needs it. It is not given the store itself, so as not to keep it alive."""

    store: Callable[[], Store]
    timeout: Callable[[], float]  # the groups' shortest, in seconds
    launches: Callable[[], dict[str, tuple[int, str]]]  # by the name of a group: their count, and the latest's kind
    script: Callable[[], Script]


@dataclass
class _Inquiry:
    """What has been done about one stall."""

    stall: Stall
    answered_at: float | None = None
    summary: str | None = None  # empty if no rank was waiting

    def wants_roll_call(self, now: float, patience: float) -> bool:
        """A wait in a meeting asks again and again, since a rank that has skipped it may get stuck only later."""
        if self.answered_at is None:
            return True
        return self.stall.call in MEETINGS and self.summary is not None and now - self.answered_at >= patience


class Watch:
    """Decides when one rank calls the roll, answers one, or writes to the log.

    A report is due after `patience`, and takes half as long again: under half of the group's timeout in all.
    """

    def __init__(self, name: str, rank: int, ranks: Sequence[int], surroundings: Surroundings) -> None:
        self.progress = Progress()
        self._name = f"roll call/{name}"
        self._rank = rank
        self._ranks = ranks
        self._ask = surroundings
        self._activity: object = None
        self._moved_at = self._looked_at = float("-inf")
        self._number = 0  # of the latest roll call that this rank knows of
        self._called_at: float | None = None  # while this rank leads that roll call, and it has no summary yet
        self._inquiry: _Inquiry | None = None
        self._has_store = True

    @property
    def patience(self) -> float:
        return min(self._ask.timeout() / 4, _LONGEST_PATIENCE)

    def tick(self, now: float, stall: Stall | None, hurry: bool = False) -> str | None:
        """Do what is due, and return the summary for this stall once there is one. `hurry` is for a failed wait."""
        progress, patience = self.progress, self.patience
        if self._activity != (activity := (progress.position, self._ask.launches())):
            self._activity, self._moved_at = activity, now
        if stall is None and progress.latest is not None:
            stall = Stall(None, self._moved_at)
        if stall is None or self._inquiry is None or self._inquiry.stall != stall:
            self._inquiry = None if stall is None else _Inquiry(stall)
        inquiry = self._inquiry
        quiet_since = self._moved_at if stall is None else min(self._moved_at, stall.since)
        is_healthy = now - quiet_since < patience / 2 and self._called_at is None
        if hurry or not (is_healthy or now - self._looked_at < patience / 8):
            self._looked_at = now
            is_due = inquiry is not None and (hurry or now - inquiry.stall.since >= patience)
            window = min(patience / 2, _HURRIED_WINDOW) if hurry else patience / 2
            if self._has_store:
                try:
                    self._confer(self._ask.store(), now, is_due, window)
                except Exception:  # its server has gone, perhaps with the rank that the others wait for
                    self._has_store, self._called_at = False, None
            if is_due and inquiry is not None and inquiry.summary is None and inquiry.stall.place:
                self._speak_if_alone(inquiry, now, window)
        return None if inquiry is None else inquiry.summary

    def _confer(self, store: Store, now: float, is_due: bool, window: float) -> None:
        inquiry, key = self._inquiry, f"fused_dist_adam/{self._name}"
        if self._called_at is not None:
            self._lead(store, key, now, now - self._called_at, window)
            return
        state = store.compare_set(key, "", json.dumps([0, None, []])).decode()  # reads it, or else creates it
        number, _, outcome = json.loads(state)
        if number > self._number and outcome is not None:  # that one is over
            self._number = number
            if inquiry is not None and inquiry.summary is None:
                inquiry.answered_at = None
        if number == self._number and is_due and inquiry is not None and inquiry.wants_roll_call(now, self.patience):
            call = json.dumps([number + 1, self._rank, None])
            number, leader, outcome = json.loads(store.compare_set(key, state, call))
            if leader == self._rank:
                self._called_at = now
                self._poll(store, number - 1).delete()  # answers that came after its summary
        if number > self._number:
            self._number = number
            self._poll(store, number).answer(self._answer(now))
            if inquiry is not None:
                inquiry.answered_at = now
        elif inquiry is not None and inquiry.answered_at is not None and outcome:
            self._conclude(inquiry, *outcome)

    def _lead(self, store: Store, key: str, now: float, seconds: float, window: float) -> None:
        poll = self._poll(store, self._number)
        if len(answers := [Answer(*each) for each in poll.answers()]) < len(self._ranks) and seconds < window:
            return
        places, is_short = places_of(answers, self._ranks, seconds), len(answers) < len(self._ranks)
        outcome = places, [] if is_short else skipped_calls(answers), is_short
        call = [self._number, self._rank]
        store.compare_set(key, json.dumps([*call, None]), json.dumps([*call, outcome]))
        poll.delete()
        self._called_at = None
        if (inquiry := self._inquiry) is not None and inquiry.answered_at is not None:  # else the stall has passed
            is_news = inquiry.summary is None
            self._conclude(inquiry, *outcome)
            if is_news and self.progress.deadlock is None:
                _report(inquiry, now, places)

    def _conclude(self, inquiry: _Inquiry, places: str, skipped: Sequence[Call], is_short: bool) -> None:
        inquiry.summary, self.progress.missed_roll_call = places, is_short
        calls = " or ".join("a step()" if call == "step" else "a checkpoint call" for call in skipped)
        message = f"some ranks have gone on without {calls} in which the others wait for them:\n{places}\n"
        message += ". ".join(MEETINGS[call] for call in skipped)
        self.progress.deadlock = (inquiry.stall, message) if skipped and inquiry.stall.place else None

    def _speak_if_alone(self, inquiry: _Inquiry, now: float, window: float) -> None:
        """Without a store, or when the leader has died, each blocked rank reports on itself."""
        if not self._has_store or (inquiry.answered_at is not None and now - inquiry.answered_at >= 2 * window):
            why = "no summary came" if self._has_store else "the job's store is gone; rank 0 usually hosts it"
            _report(inquiry, now, f"  rank {self._rank}: {inquiry.stall.place}\n  the others: unknown, since {why}")

    def _poll(self, store: Store, number: int) -> Poll:
        return Poll(store, f"{self._name}/{number}", len(self._ranks))

    def _answer(self, now: float) -> Answer:
        position, latest, script = self.progress.position, self.progress.latest, self._ask.script()
        stall = Stall(None, now) if self._inquiry is None else self._inquiry.stall
        call = stall.call if now - stall.since >= self.patience / 2 else None
        places = latest and waiting(*latest), not_waiting(position, script.line)
        launches = self._ask.launches()
        return Answer(
            self._rank, position, stall.place, call, *places, launches, script.collectives, script.may_wait_on
        )


def _report(inquiry: _Inquiry, now: float, places: str) -> None:
    inquiry.summary = places
    if places:
        logger.warning(
            f"fused_dist_adam has waited {now - inquiry.stall.since:.0f} s for other ranks, and goes on waiting:\n"
            f"{places}\nIf a rank is only slow, as when it evaluates or saves, ignore this. Otherwise the ranks are "
            f"out of step. {CAUSES}"
        )


class _Watched:
    """The optimizers on one set of groups. It refers to them and to the groups only weakly."""

    def __init__(self, first: ProcessGroup, ranks: Sequence[int], name: str) -> None:
        self.ranks = list(ranks)
        self.owners: list[weakref.ref[object]] = []
        self._groups = {weakref.ref(first): notes_on(first)}
        self._first = weakref.ref(first)
        self._live_groups = process_groups.live_groups()
        self._link = process_groups.StoreLink()
        self._lock = threading.RLock()  # a failed wait runs the watch too
        self._last_seen: str | None = None  # where the ranks were when the first exchange failed
        script = functools.partial(look_at_script, threading.get_ident())
        surroundings = Surroundings(self._store, self._timeout, self._launches, script)
        self.watch = Watch(name, dist.get_rank(), ranks, surroundings)
        self.watch.progress.locate_ranks = self._locate_ranks

    @property
    def groups(self) -> list[ProcessGroup]:
        return [group for reference in self._groups if (group := reference()) is not None]

    def add(self, owners: Sequence[weakref.ref[object]], groups: Sequence[ProcessGroup]) -> None:
        self.owners = [owner for owner in (*self.owners, *owners) if owner() is not None]
        self._groups = {weakref.ref(group): notes_on(group) for group in (*self.groups, *groups)}
        for notes in self._groups.values():
            notes.progress = self.watch.progress

    def is_alive(self) -> bool:
        return any(owner() is not None for owner in self.owners) and self._first() in self._live_groups

    def close(self) -> None:
        for notes in self._groups.values():
            if notes.progress is self.watch.progress:
                notes.progress = None

    def tick(self, failed: Stall | None = None) -> str | None:
        with self._lock:
            oldest = next(iter(self.watch.progress.blocked.copy().values()), failed)
            return self.watch.tick(time.monotonic(), oldest, hurry=failed is not None)

    def _locate_ranks(self, stall: Stall) -> str | None:
        """If no roll call has said so yet, this holds a short one. A broken group fails at each use; one is enough."""
        deadline = time.monotonic() + _LONGEST_INQUIRY
        if self._last_seen is None and self._lock.acquire(timeout=_LONGEST_INQUIRY):
            try:
                while (places := self.tick(stall)) is None and time.monotonic() < deadline:
                    time.sleep(min(_LONGEST_SLEEP, self.watch.patience / 8))
                self._last_seen = places or ""
            finally:
                self._lock.release()
        return self._last_seen

    def _store(self) -> dist.Store:
        store = process_groups.job_store(self.groups[0])
        self._link.check(store)  # rank 0 may host it, and have finished its work
        return store

    def _timeout(self) -> float:
        return min(map(process_groups.timeout_of, self.groups)).total_seconds()

    def _launches(self) -> dict[str, tuple[int, str]]:
        return {notes.name: (notes.launches, notes.operation) for notes in self._groups.values()}


class _Watchdog:
    """The thread that runs this process's watches. It never calls into CUDA, and holds no tensor."""

    def __init__(self) -> None:
        self.watched: list[_Watched] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_stopping = False

    def add(self, owner: object, groups: Sequence[ProcessGroup], ranks: Sequence[int], name: str) -> None:
        with self._lock:
            # Ranks collect dead optimizers at different times, so they agree only on a watch that starts afresh.
            watched = _Watched(groups[0], ranks, name)
            watched.add([weakref.ref(owner)], groups)
            for older in self.watched:
                if older.ranks == watched.ranks and set(older.groups) & set(groups):
                    watched.add(older.owners, older.groups)
                    self.watched = [each for each in self.watched if each is not older]
            self.watched = [*self.watched, watched]
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="fused_dist_adam watchdog", daemon=True)
                self._thread.start()
        self._wake.set()  # the new one may need shorter sleeps

    def stop(self) -> None:
        """A thread that returns from torch while the interpreter shuts down aborts the process."""
        self._is_stopping = True
        self._wake.set()
        if (thread := self._thread) is not None:
            thread.join(_LONGEST_INQUIRY)

    def _run(self) -> None:
        while not self._is_stopping:
            with self._lock:
                for watched in [each for each in self.watched if not each.is_alive()]:
                    watched.close()
                    self.watched = [each for each in self.watched if each is not watched]
                if not self.watched:
                    self._thread = None
                    return
            pause = _LONGEST_SLEEP
            for watched in self.watched:
                try:
                    watched.tick()
                    pause = min(pause, watched.watch.patience / 16)
                except Exception:  # as when its groups have just been destroyed
                    logger.debug("could not look for a stall", exc_info=True)
            self._wake.wait(pause)
            self._wake.clear()


_watchdog = _Watchdog()


def watch(owner: object, groups: Sequence[ProcessGroup], ranks: Sequence[int], name: str) -> None:
    """Report stalls on `groups` for as long as `owner` lives.

    All `ranks` pass one `name`, new to the store. Owners that share a group share a watch.
    """
    if len(ranks) > 1 and not process_groups.is_fake(groups[0]):
        _watchdog.add(owner, groups, ranks, name)


def _start_afresh() -> None:
    """A forked child has none of the threads, and is no rank."""
    global _watchdog
    for watched in _watchdog.watched:
        watched.close()
    _watchdog = _Watchdog()


atexit.register(lambda: _watchdog.stop())
os.register_at_fork(after_in_child=_start_afresh)
