"""Small values and stream order on a GPU, without blocking the host. All but `download` also accept the CPU."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import torch_private


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_asynchronous(device: torch.device) -> bool:
    """Whether reading a tensor's value makes the host wait."""
    return device.type == "cuda"


def has_room(device: torch.device, nbytes: int) -> bool:
    """Whether a GPU has this much that is free, or that torch's allocator holds unused. A CPU is taken to have it."""
    if device.type != "cuda":
        return True
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused >= nbytes


def selected(device: torch.device | None) -> AbstractContextManager[object]:
    """Make a GPU the current one, which is where launches go. A script need not have called `set_device`."""
    return torch.cuda.device(device) if device is not None and device.type == "cuda" else nullcontext()


def download(tensor: Tensor) -> tuple[Tensor, torch.cuda.Event]:
    """Start copying a GPU's tensor to the host. The copy is complete when the event is."""
    host = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    return host, torch.cuda.current_stream(tensor.device).record_event()


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy numbers to `device`. Torch's allocator keeps the pinned buffer from reuse until the copy has run."""
    if is_capturing(device):
        raise RuntimeError(
            "the step being captured differs from the one before it, in its hyperparameters or in the parameters that "
            "have gradients. Run the same step once before the capture, and use a tensor for an lr that changes"
        )
    host = torch.from_numpy(np.array(values)).to(dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Uploads:
    """Device copies of tuples that repeat from step to step. The copies must not be written."""

    def __init__(self, dtype: torch.dtype, device: torch.device, keep: int = 1) -> None:
        self._dtype = dtype
        self._device = device
        self._keep = keep
        self._recent: list[tuple[Hashable, Tensor]] = []
        self._captured: list[Tensor] = []  # a CUDA graph reads these at every replay

    def of(self, values: tuple[Any, ...]) -> Tensor:
        tensor = next((tensor for known, tensor in self._recent if known == values), None)
        if tensor is None:
            tensor = upload(values, self._dtype, self._device)
            self._recent = [(values, tensor), *self._recent][: self._keep]
        if is_capturing(self._device):
            self._captured.append(tensor)
        return tensor


class StreamOrder:
    """Autograd runs a hook on the stream of its forward operation, and one bucket mixes the work of several hooks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_gpu = device.type == "cuda"
        self._previous: torch.cuda.Stream | None = None
        self._previous_id: int | None = None
        self._mixed = False  # the hooks of this backward have run on several streams

    def follow(self) -> None:
        """Order the current stream after the one of the previous call."""
        if not self.is_gpu or (stream_id := torch_private.current_stream_id(self._device)) == self._previous_id:
            return
        stream = torch.cuda.current_stream(self._device)
        if self._previous is not None:
            stream.wait_stream(self._previous)
            self._mixed = True
        self._previous, self._previous_id = stream, stream_id

    def protect(self, tensors: Iterable[Tensor | None]) -> None:
        """Keep the allocator from reusing tensors of another stream while the current one reads them."""
        if self._mixed and self._previous is not None:
            for tensor in tensors:
                if tensor is not None:
                    tensor.record_stream(self._previous)

    def reset(self) -> None:
        self._previous, self._previous_id, self._mixed = None, None, False


class SharedWaits:
    """Waiting for a collective orders only the current stream, and a model may then read the result on another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: dict[torch.cuda.Stream, torch.cuda.Event] = {}

    def record(self) -> None:
        """The current stream has just waited."""
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            self._latest[stream] = stream.record_event()

    def follow(self) -> None:
        """Order the current stream after the waits of the others."""
        if self._latest and not is_capturing(self._device):  # a capture starts by synchronizing the device
            current = torch.cuda.current_stream(self._device)
            for stream, event in self._latest.items():
                if stream != current:
                    current.wait_event(event)

    def reset(self) -> None:
        self._latest.clear()
