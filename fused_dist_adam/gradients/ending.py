"""Callbacks for the end of the outermost backward pass."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from .._platform import torch_private

_positions = itertools.count()


def next_position() -> int:
    """Ranks build their optimizers in one order, so these numbers sort them alike everywhere."""
    return next(_positions)


@dataclass(eq=False)
class Waiter:
    """Only autograd holds it, so it dies without being called when backward raises."""

    callback: Callable[[Waiter], None]
    position: int  # callbacks communicate, so those of several optimizers must run in one order on all ranks
    was_nested: bool = False  # it was registered in a backward inside backward, as reentrant checkpoints run


class _Ending:
    def __init__(self) -> None:
        self.waiters: list[Waiter] = []

    def __call__(self) -> None:
        node = torch_private.current_node()
        if node is not None:  # only an inner backward has ended, which this node of the outer one started
            node.register_hook(self._move_outward)
            return
        errors = []
        for waiter in sorted(self._take(), key=lambda waiter: waiter.position):
            try:
                waiter.callback(waiter)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _move_outward(self, *gradients: object) -> None:
        for waiter in self._take():
            waiter.was_nested = True
            at_end_of_backward(waiter)

    def _take(self) -> list[Waiter]:
        waiters, self.waiters = self.waiters, []
        return waiters


_endings: weakref.WeakValueDictionary[int, _Ending] = weakref.WeakValueDictionary()


def at_end_of_backward(waiter: Waiter) -> None:
    backward = torch_private.backward_id()
    ending = _endings.get(backward)
    if ending is None:
        ending = _endings[backward] = _Ending()
        torch_private.at_end_of_backward(ending)
    ending.waiters.append(waiter)
