"""Every call that the kernels' host code makes to `torch.cuda`. All but `require` also accept the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from .._platform.cuda import is_capturing as is_capturing
from .._platform.cuda import selected as selected
from .._platform.torch_private import current_stream_id


def require(device: torch.device) -> None:
    if device.type != "cuda":
        raise RuntimeError(f"it needs tensors on a GPU, and these are on {device}")


def resolve(device: torch.device) -> torch.device:
    """Return `device` as its tensors report it: with an index for a GPU, without one for the CPU."""
    return torch.empty(0, device=device).device


def device_and_stream(device: torch.device) -> tuple[int, int]:
    return (device.index, current_stream_id(device)) if device.type == "cuda" else (0, 0)


def upload(table: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Start copying `table` to `device` without blocking. Return the copy, and the pinned buffer that it reads.

    The buffer is new each time, and torch's allocator does not hand it out again until the copy has run.
    """
    staging = table.pin_memory() if device.type == "cuda" else table
    return staging.to(device, non_blocking=True), staging
