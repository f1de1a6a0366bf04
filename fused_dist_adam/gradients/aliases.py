"""Autograd may leave in `.grad` the very memory of another gradient, as it does for `x + bias[None]` with one sample.

DistributedDataParallel copies a gradient at once. We read it later, and so have to notice an edit in between.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..comm.agreement import Problem
from ..storage.param_info import ParamInfo
from .rounds import Rounds


def is_slice(grad: Tensor) -> bool:
    """A part of a larger tensor cannot be watched, since all parts share one version counter."""
    return type(grad) is Tensor and grad.layout == torch.strided and grad.nbytes < grad.untyped_storage().nbytes()


class Watch:
    """Reports a gradient that is edited in place between `begin` and `end`. It holds the gradient that long."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._held: dict[ParamInfo, tuple[Tensor, int]] = {}

    def begin(self, info: ParamInfo, grad: Tensor) -> None:
        if not grad.is_inference():
            self._held[info] = grad, grad._version

    def end(self, *infos: ParamInfo) -> None:
        for info in infos:
            grad, version = self._held.pop(info, (None, 0))
            if grad is not None and grad._version != version:
                self._rounds.report(Problem.OVERWRITTEN, info)

    def clear(self) -> None:
        self._held.clear()
