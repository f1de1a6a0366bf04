"""Apex's way of taking a loss scale off the gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._platform import torch_private


@torch.no_grad()
def multiply_gradients(params: Iterable[Tensor], factor: Tensor | float) -> None:
    for param in params:
        if param.grad is not None:
            param.grad.mul_(factor.reshape(()) if isinstance(factor, Tensor) else factor)


def unscale_once(scaler: Any, optimizer: torch.optim.Optimizer) -> Tensor | None:
    """Have a `GradScaler` unscale the gradients, unless it has. Returns whether it found an overflow."""
    if not scaler.is_enabled():
        return None
    if torch_private.found_overflow(scaler, optimizer) is None:
        scaler.unscale_(optimizer)
    return torch_private.found_overflow(scaler, optimizer)
