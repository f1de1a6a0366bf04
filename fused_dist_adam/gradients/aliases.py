"""Gradients whose memory is not theirs alone.

Note [Aliased gradients]
------------------------
Autograd may leave in `.grad` the very memory of another gradient, as it does for `x + bias[None]` with one sample, and
a later hook or `autograd.Function` may edit that one in place. DistributedDataParallel copies a gradient at once. We
read it only when its bucket is full, and so either copy it too, or note its version and check that after reading.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ..domain import Domain
from ..errors import Problem

Watched = tuple[int, Tensor, int]  # a row, its gradient, and the gradient's version on arrival


def is_slice(grad: Tensor) -> bool:
    """A part of a larger tensor cannot be watched, since all parts share one version counter."""
    return type(grad) is Tensor and grad.layout == torch.strided and grad.nbytes < grad.untyped_storage().nbytes()


def watch(row: int, grad: Tensor) -> Watched | None:
    return None if grad.is_inference() else (row, grad, grad._version)


def report_edits(watched: Iterable[Watched | None], domain: Domain) -> None:
    for row, grad, version in filter(None, watched):
        if grad._version != version:
            domain.report(Problem.OVERWRITTEN, row)
