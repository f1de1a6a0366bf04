"""Copies between a device and pinned host memory, and the streams that order them. A CPU copies on the spot."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def runtime(device: torch.device) -> Any:
    """`torch.cuda`, or something with the same calls for a device that has no streams."""
    return torch.cuda if device.type == "cuda" else _NoStreams()


def start(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Queue copies on the current stream. Each pair is contiguous and of one dtype, or torch would make a temporary."""
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=True)


def keep_until_done(tensor: Tensor, stream: Any) -> None:
    """Once `tensor` is freed, its memory is not reused before `stream` has done all that was queued until then."""
    if tensor.device.type == "cuda":
        tensor.record_stream(stream)


class _NoStreams:
    """It is also its own stream and its own event."""

    def Stream(self, device: torch.device) -> _NoStreams:
        return self

    current_stream = Stream

    def stream(self, stream: object) -> AbstractContextManager[None]:
        return nullcontext()

    def record_event(self) -> _NoStreams:
        return self

    def wait_event(self, event: object) -> None:
        return

    def synchronize(self, device: torch.device | None = None) -> None:
        return

    def empty_cache(self) -> None:
        return
