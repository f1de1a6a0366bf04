"""Whether the state is that of a whole step, and whether the ranks can still talk.

Note [Interruptions]
--------------------
A signal or an exception can land between any two lines, on each rank at another point. So every call that changes the
state sets a mark before its first change and clears it after its last, and a checkpoint is refused while it is set.
Backward changes no state, so a checkpoint after an interrupted one is good. But the ranks are then at different points
in their collectives, and the checkpoint's own would pair up with the wrong ones. It therefore compares the ranks'
positions through the store, and if they differ it uses new connections (checkpoint/rest.py).
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import SharedError


class Integrity:
    def __init__(self) -> None:
        self.changing: str | None = None  # the call that is changing the state, or that was interrupted while it did
        self.is_exchanging = False  # the same for a call's collectives

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """For collectives outside training. The errors that all ranks raise together leave them in step."""
        was_broken, self.is_exchanging = self.is_exchanging, True
        try:
            yield
        except Exception as error:
            if type(error) in (RuntimeError, SharedError, ValueError, TypeError):
                self.is_exchanging = was_broken
            raise
        self.is_exchanging = was_broken
