"""Keeps count of when a step had to leave the steady path.

Note [The steady path]
----------------------
Almost every step is like the one before. So the checks that go tensor by tensor in Python, the *general path*, run only
when something may have changed. Once they have passed, they *bind* a guard: one cheap test, mostly a single call into
torch's C++, that passes only if they would pass again with the same outcome. While it does, the *steady path* skips
them. A guard that fails leads back to the general path, and never to another result or to an error of its own.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from torch import Tensor

from ._platform import torch_private
from .errors import logger

Guard = Callable[..., bool]


def unbound(*tensors: object) -> bool:
    """The guard that always fails."""
    return False


class SteadyPath:
    enabled = True  # tests turn this off, to compare the two paths bitwise

    def __init__(self) -> None:
        self._reasons: dict[str, None] = {}
        self._was_reached = False

    def layout_guard(self, tensors: Sequence[Tensor]) -> Guard:
        """Passes for arguments that have the types, devices, shapes and strides of `tensors`."""
        return torch_private.layout_check(list(tensors)) if self.enabled else unbound

    def left_for(self, reason: str) -> None:
        self._reasons[reason] = None

    def end_step(self, step: int) -> None:
        if self._reasons:
            logger.debug("step %d took the general path for %s", step, ", ".join(self._reasons))
            self._reasons.clear()
        else:
            logger.log(logging.DEBUG if self._was_reached else logging.INFO, "step %d took the steady path", step)
            self._was_reached = True
