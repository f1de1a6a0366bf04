"""Makes Python's signal handlers wait until a change of the state is complete.

Python runs a handler between any two lines of the main thread. One that saves a checkpoint, as Lightning's does under
SLURM, or that raises, as Ctrl-C's does, would find half a step. Blocking the signal does not help, since the kernel
then gives it to another thread, and Python runs the handler all the same. So the handlers are replaced for that time.

A hang must stay interruptible. The handlers therefore run at once when a signal comes a second time, and in a wait for
other ranks once they have been held back for long enough.
"""

from __future__ import annotations

import _signal  # the wrappers in `signal` take ten times as long as these calls
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

# Those by which people and schedulers ask a job to stop or to save.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_HELD = tuple(signal.Signals[name].value for name in _NAMES)
_Action = ctypes.c_char * 256  # room for a `struct sigaction`
_sigaction = ctypes.PyDLL(None).sigaction


class HeldSignals:
    """A context at whose end the handlers of the signals that came inside it run. Only the main thread has any."""

    latest: HeldSignals | None = None

    def __init__(self, patience: Callable[[], float] = lambda: 0.0) -> None:
        """`patience` says for how many seconds a handler may now be held back by a wait for other ranks."""
        self._patience = patience
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._arrived: dict[int, float] = {}
        self._is_holding = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            HeldSignals.latest, self._is_holding = self, True
            self._handlers = {number: handler for number in _HELD if callable(handler := _signal.getsignal(number))}
            for number in self._handlers:
                _replace_handler(number, self._on_signal)

    def __exit__(self, *error: object) -> None:
        if not self._is_holding:
            return
        HeldSignals.latest, self._is_holding = None, False
        for number, handler in self._handlers.items():
            _replace_handler(number, handler)
        if self._arrived:
            with ExitStack() as calls:  # if one handler raises, the others still run
                for number in reversed(self._arrived):
                    calls.callback(self._handlers[number], number, sys._getframe(1))

    @classmethod
    def release_if_overdue(cls) -> None:
        """Call this again and again in a wait for other ranks."""
        held = cls.latest if threading.current_thread() is threading.main_thread() else None
        if held and held._arrived and time.monotonic() - min(held._arrived.values()) >= held._patience():
            held.__exit__()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_holding and number not in self._arrived:
            self._arrived[number] = time.monotonic()
            return
        self.__exit__()
        self._handlers[number](number, frame)


def _replace_handler(number: int, handler: Callable[..., Any]) -> None:
    """Python's call also resets the system's handler, where `faulthandler` or a C++ library may have put its own."""
    action = _Action()
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)
