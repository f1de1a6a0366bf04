"""Warnings that point at the user's own line."""

from __future__ import annotations

import inspect
import warnings

_LIBRARIES = ("fused_dist_adam", "torch", "contextlib")


def warn_caller(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
