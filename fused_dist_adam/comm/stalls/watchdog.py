"""The thread that runs this process's watches, and the table that leads from a process group to its optimizer's."""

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
from ..._platform.cuda import selected
from ...errors import logger
from .progress import Progress, Stall
from .roll_call import RollCall
from .watch import Watch

BLOCKING_BACKENDS = {"gloo"}  # on a CPU; see Note [Waiting for gloo] in comm/interruptible.py
WATCHED_BACKENDS = {"gloo", "nccl"}  # their works can be queried from another thread
_LONGEST_SLEEP = 0.5  # seconds; also how long a completed work keeps its tensors
_LONGEST_INQUIRY = 5.0  # seconds, for a failed wait
_DEFAULT_TIMEOUT = 600.0  # seconds, as NCCL's
_NOT_THE_SCRIPT = {"torch", "fused_dist_adam", *sys.stdlib_module_names}

progress_of: dict[int, Progress] = {}  # by the id of a group; it is the newest optimizer's if several share the group


class _Watched:
    """One optimizer. It refers to the optimizer and to its groups only weakly."""

    def __init__(
        self, owner: object, groups: Sequence[ProcessGroup], device: torch.device, ranks: Sequence[int], name: str
    ) -> None:
        self._owner = weakref.ref(owner)
        self._groups = references = [weakref.ref(group) for group in groups]
        self._live_groups = process_groups.live_groups()
        self._device = device
        self.group_ids = [id(group) for group in groups]
        self.lock = threading.RLock()  # a failed wait runs the watch too
        timeout = min(filter(None, map(torch_private.group_timeout, groups)), default=None)
        thread, rank = threading.get_ident(), dist.get_rank()

        def store() -> dist.Store:
            group = references[0]()
            assert group is not None
            return process_groups.job_store(group)

        self.watch = Watch(
            Progress(device.type != "cpu" or torch_private.backend_for(groups[0], device) not in BLOCKING_BACKENDS),
            RollCall(name, rank, ranks),
            rank,
            _DEFAULT_TIMEOUT if timeout is None else timeout.total_seconds(),
            store,
            lambda: _line_of_script(thread),
        )

    def is_alive(self) -> bool:
        return self._owner() is not None and all(group() in self._live_groups for group in self._groups)

    def tick(self) -> None:
        with self.lock:
            stall = self._oldest_launched() or self.watch.progress.oldest_blocked()
            self.watch.tick(time.monotonic(), stall)

    def _oldest_launched(self) -> Stall | None:
        progress = self.watch.progress
        if not progress.launched:
            return None
        with selected(self._device):
            if self._device.type != "cuda" or process_groups.spare_other_threads_captures():
                return progress.oldest_launched()
        progress.tracks_launches = False
        progress.launched.clear()
        return None


class _Watchdog:
    def __init__(self) -> None:
        self.watched: list[_Watched] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_stopping = False

    def add(self, watched: _Watched) -> None:
        with self._lock:
            self.watched = [*self.watched, watched]
            self._publish()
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
                self.watched = [watched for watched in self.watched if watched.is_alive()]
                self._publish()
                if not self.watched:
                    self._thread = None
                    return
            self._wake.wait(self._tick_all())
            self._wake.clear()

    def _tick_all(self) -> float:
        """Returns how long to sleep."""
        for watched in self.watched:
            try:
                watched.tick()
            except Exception:  # as after a fault on the device, which training itself will raise
                watched.watch.progress.launched.clear()
                logger.debug("could not look for a stall", exc_info=True)
        return min(_LONGEST_SLEEP, *(watched.watch.interval / 2 for watched in self.watched))

    def _publish(self) -> None:
        table = {key: watched.watch.progress for watched in self.watched for key in watched.group_ids}
        progress_of.update(table)
        for key in progress_of.keys() - table.keys():
            del progress_of[key]


_watchdog = _Watchdog()


def watch(owner: object, groups: Sequence[ProcessGroup], device: torch.device, ranks: Sequence[int], name: str) -> None:
    """Report stalls on `groups` for as long as `owner` lives. All `ranks` pass one `name`, new to the store."""
    if len(ranks) > 1 and all(torch_private.backend_for(group, device) in WATCHED_BACKENDS for group in groups):
        _watchdog.add(_Watched(owner, groups, device, ranks, name))


def inquire(progress: Progress, stall: Stall) -> str | None:
    """Where the ranks are, for a wait that has failed. If no roll call has said so yet, this holds a short one."""
    watched = next((each for each in _watchdog.watched if each.watch.progress is progress), None)
    deadline = time.monotonic() + _LONGEST_INQUIRY
    if watched is None or not watched.lock.acquire(timeout=_LONGEST_INQUIRY):
        return None
    try:
        while (summary := watched.watch.tick(time.monotonic(), stall, hurry=True)) is None:
            if time.monotonic() > deadline:
                break
            time.sleep(min(_LONGEST_SLEEP, watched.watch.interval))
        return summary
    finally:
        watched.lock.release()


def _line_of_script(thread: int) -> str | None:
    frame: Any = sys._current_frames().get(thread)
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_SCRIPT:
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _start_afresh() -> None:
    """A forked child has none of the threads, and is no rank."""
    global _watchdog
    _inherited.append(_watchdog)  # freeing its works would call into CUDA, which a child must not
    _watchdog = _Watchdog()
    progress_of.clear()


_inherited: list[_Watchdog] = []
atexit.register(lambda: _watchdog.stop())
with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(after_in_child=_start_afresh)
