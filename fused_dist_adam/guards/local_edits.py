"""Notices a script that edits ordinary `.grad` tensors while `no_sync` still holds them back.

A step reduces what is held back. A clip or an overflow check just before it has then seen one rank's values, and not
their average. A script that means that says so, by calling `grad_sync()` after its edit.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from ..errors import Warnings
from ..gradients.aliases import is_slice
from ..gradients.ending import Waiter, at_end_of_backward
from ..runtime.coordinator import Member, Watcher
from ..runtime.whole import WholeGradients
from ..state.param_info import ParamInfo


class LocalEdits(Watcher):
    def __init__(self, member: Member) -> None:
        self.were_unscaled = False  # by a `GradScaler`, which leaves no trace in a tensor's version
        self._member = weakref.proxy(member)
        self._left: dict[ParamInfo, tuple[weakref.ref[Tensor], int]] = {}  # what backward left in `.grad`
        self._warnings = Warnings()

    def before_backward(self) -> None:
        self._left, self.were_unscaled = {}, False
        if not self._member.syncing:
            at_end_of_backward(Waiter(self._note_gradients, position=0))

    def forget_own(self) -> None:
        """The optimizer zeroes its own gradients, and not those of its companions."""
        own = self._member.domain.row_of
        self._left = {info: left for info, left in self._left.items() if id(info.param) not in own}

    def before_implied_sync(self) -> None:
        for info, (reference, version) in self._left.items():
            grad = info.param.grad
            if grad is not None and (self.were_unscaled or grad is not reference() or grad._version != version):
                self._warnings.once(
                    f"the gradient of {info.label} was edited after a backward under no_sync(), so before it was "
                    "averaged: a clip or a GradScaler has seen only this rank's values. Run the last backward outside "
                    "no_sync(), or call optimizer.grad_sync() before the edit. If a local edit is meant, call it after",
                    key="edited",
                )
                break

    def _note_gradients(self, waiter: Waiter) -> None:
        for reducer in self._member.reducers():
            for info in reducer.domain.infos if isinstance(reducer, WholeGradients) else ():
                if (grad := info.param.grad) is not None and not grad.is_inference() and not is_slice(grad):
                    self._left[info] = weakref.ref(grad), grad._version
