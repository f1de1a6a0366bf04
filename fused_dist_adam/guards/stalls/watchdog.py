"""The thread that runs this process's watches. It never calls into CUDA, and holds no tensor."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ..._platform import process_groups, torch_private
from ...comm.notes import Stall, notes_on
from ...errors import logger
from .watch import Surroundings, Watch

_LONGEST_SLEEP = 0.5  # seconds
_LONGEST_INQUIRY = 5.0  # seconds, for a failed wait
_NOT_THE_SCRIPT = {"torch", "fused_dist_adam", *sys.stdlib_module_names}


class _Watched:
    """The optimizers on one set of groups. It refers to them and to the groups only weakly."""

    def __init__(self, first: ProcessGroup, ranks: Sequence[int], name: str) -> None:
        self.ranks = list(ranks)
        self.owners: list[weakref.ref[object]] = []
        self._groups = {weakref.ref(first): notes_on(first)}
        self._first = weakref.ref(first)
        self._live_groups = process_groups.live_groups()
        self._thread = threading.get_ident()
        self._lock = threading.RLock()  # a failed wait runs the watch too
        self._last_seen: str | None = None  # where the ranks were when the first exchange failed
        surroundings = Surroundings(self._store, self._timeout, self._launches, self._line_of_script)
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
        return process_groups.job_store(self.groups[0])

    def _timeout(self) -> float:
        return min(map(process_groups.timeout_of, self.groups)).total_seconds()

    def _launches(self) -> dict[str, tuple[int, str]]:
        return {notes.name: (notes.launches, notes.operation) for notes in self._groups.values()}

    def _line_of_script(self) -> str | None:
        frame: Any = sys._current_frames().get(self._thread)
        while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_SCRIPT:
            frame = frame.f_back
        return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _Watchdog:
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


def watch(owner: object, groups: Sequence[ProcessGroup], device: torch.device, ranks: Sequence[int], name: str) -> None:
    """Report stalls on `groups`, which carry tensors of `device`, for as long as `owner` lives.

    All `ranks` pass one `name`, new to the store. Owners that share a group share a watch.
    """
    if len(ranks) > 1 and torch_private.backend_for(groups[0], device) != "fake":  # whose peers do not exist
        _watchdog.add(owner, groups, ranks, name)


def _start_afresh() -> None:
    """A forked child has none of the threads, and is no rank."""
    global _watchdog
    for watched in _watchdog.watched:
        watched.close()
    _watchdog = _Watchdog()


atexit.register(lambda: _watchdog.stop())
with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(after_in_child=_start_afresh)
