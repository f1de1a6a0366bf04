"""Notices a script that edits ordinary `.grad` tensors while `no_sync` still holds them back.

A step reduces what is held back. A clip or an overflow check just before it has then seen one rank's values, and not
their average. A script that means that says so, by calling `grad_sync()` after its edit.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .._platform.cuda import is_capturing
from ..errors import Warnings
from ..gradients.aliases import is_slice
from ..runtime.coordinator import Member, Watcher
from ..runtime.hooks import Waiter, at_end_of_backward
from ..runtime.whole import WholeGradients
from ..state.param_info import ParamInfo

# A `GradScaler` unscales without changing a tensor's version, so a few values are compared too. That makes the host
# wait for a GPU, and so is done only in the first steps.
_STEPS_WITH_VALUES = 8


class _Left(NamedTuple):
    """What backward left in `.grad`."""

    grad: weakref.ref[Tensor]
    version: int
    norm: Tensor | None


class LocalEdits(Watcher):
    def __init__(self, member: Member) -> None:
        self._member = weakref.proxy(member)
        self._left: dict[ParamInfo, _Left] = {}
        self._steps = 0
        self._warnings = Warnings()

    def before_backward(self) -> None:
        self._left = {}
        if not self._member.syncing:
            at_end_of_backward(Waiter(self._note_gradients, position=0))

    def forget_own(self) -> None:
        """The optimizer zeroes its own gradients, and not those of its companions."""
        own = self._member.domain.row_of
        self._left = {info: left for info, left in self._left.items() if id(info.param) not in own}

    def before_implied_sync(self) -> None:
        self._steps += 1
        for info, left in self._left.items():
            if (grad := info.param.grad) is not None and _was_edited(grad, left):
                self._warnings.once(
                    f"the gradient of {info.label} was edited after a backward under no_sync(), so before it was "
                    "averaged: a clip or a GradScaler has seen only this rank's values. Run the last backward outside "
                    "no_sync(), or call optimizer.grad_sync() before the edit. If a local edit is meant, call it after",
                    key="edited",
                )
                break

    def _note_gradients(self, waiter: Waiter) -> None:
        for reducer in (each for each in self._member.reducers() if isinstance(each, WholeGradients)):
            grads = {info: grad for info in reducer.domain.infos if (grad := info.param.grad) is not None}
            for info, grad in grads.items():
                if not grad.is_inference() and not is_slice(grad):
                    self._left[info] = _Left(weakref.ref(grad), grad._version, None)
            plain = [info for info, grad in grads.items() if info in self._left and _is_plain(grad)]
            if plain and self._steps < _STEPS_WITH_VALUES and not is_capturing(reducer.domain.device):
                smallest = min(plain, key=lambda info: info.numel)
                self._left[smallest] = self._left[smallest]._replace(norm=_norm(grads[smallest]))


def _was_edited(grad: Tensor, left: _Left) -> bool:
    if grad is not left.grad() or grad._version != left.version:
        return True
    return left.norm is not None and not torch.equal(_norm(grad), left.norm)


def _is_plain(grad: Tensor) -> bool:
    return type(grad) is Tensor and grad.layout == torch.strided


def _norm(grad: Tensor) -> Tensor:
    return torch.linalg.vector_norm(grad.detach(), 1).nan_to_num()
