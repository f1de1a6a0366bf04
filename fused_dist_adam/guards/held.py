"""Notices a script that edits ordinary `.grad` tensors while `no_sync` still holds them back.

A step reduces what is held back. A clip or an overflow check just before it has then seen one rank's values, and not
their average. A script that means that says so, by calling `grad_sync()` after its edit.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from .._platform import discovery
from ..errors import Warnings
from ..gradients.aliases import is_slice
from ..state.param_info import ParamInfo


class HeldGradients:
    def __init__(self) -> None:
        self._left: dict[int, tuple[ParamInfo, weakref.ref[Tensor], int]] = {}  # by row: what backward left in `.grad`
        self._warnings = Warnings()

    def note(self, info: ParamInfo) -> None:
        grad = info.param.grad
        if grad is not None and not grad.is_inference() and not is_slice(grad):
            self._left[info.row] = info, weakref.ref(grad), grad._version

    def clear(self) -> None:
        self._left.clear()

    def forget_rows_before(self, first_kept: int) -> None:
        self._left = {row: left for row, left in self._left.items() if row >= first_kept}

    def warn_of_edits(self) -> None:
        was_unscaled = bool(self._left) and discovery.is_inside_grad_scaler()
        for info, reference, version in self._left.values():
            grad = info.param.grad
            if grad is not None and (was_unscaled or grad is not reference() or grad._version != version):
                self._warnings.once(
                    f"the gradient of {info.label} was edited after a backward under no_sync(), so before it was "
                    "averaged: a clip or a GradScaler has seen only this rank's values. Run the last backward outside "
                    "no_sync(), or call optimizer.grad_sync() before the edit. If a local edit is meant, call it after",
                    key="edited",
                )
                break
