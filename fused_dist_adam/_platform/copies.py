"""Copies between a device and the host, the pinned memory that they use, and the streams that order them.

A GPU copies at full speed, and without blocking the host, only to and from pinned memory. A CPU copies on the spot, and
its "pinned" memory is ordinary memory.
"""

from __future__ import annotations

import mmap
import os
import sys
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from .cuda import download, is_asynchronous, selected

# Torch's allocator rounds a request up to a power of two, and never gives it back. That suits only small tensors.
_LARGE = 2**20  # bytes
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable
_STAGED_BYTES = 2**24  # in one pinned buffer
_IN_FLIGHT = 2  # the GPU fills one buffer while the host empties the other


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


def pinned_empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor on the host, for copies with `device`. It may be dropped while a copy is under way."""
    if device.type != "cuda":
        return torch.empty(numel, dtype=dtype, device="cpu")
    with selected(device):  # or pinning would create a context on the first GPU
        if numel * dtype.itemsize < _LARGE:
            return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=True)
        pages = _Pages(-1, numel * dtype.itemsize)
        tensor = torch.frombuffer(pages, dtype=dtype)  # its storage keeps `pages` alive
        pages.pin(tensor.data_ptr(), device)
        return tensor


def is_pinned(tensor: Tensor, device: torch.device) -> bool:
    """Whether `tensor` is as good as one from `pinned_empty`."""
    return tensor.device.type == "cpu" and (device.type != "cuda" or tensor.is_pinned())


class _Pages(mmap.mmap):
    """A shared mapping, so that forking a data loader's workers does not copy it."""

    _pinned: tuple[int, torch.device, int] | None = None  # the address, the GPU, and the process that pinned it

    def pin(self, address: int, device: torch.device) -> None:
        if code := int(torch.cuda.cudart().cudaHostRegister(address, len(self), _FOR_EVERY_GPU)):
            with suppress(RuntimeError):  # CUDA reports the error again after the next launch, whoever makes it
                torch.ones(1, device=device)
            raise RuntimeError(
                f"CUDA could not pin {len(self)} more bytes of host memory for the optimizer's state (error {code}). "
                "Give the job more host memory, or shard the state over more hosts"
            )
        self._pinned = address, device, os.getpid()

    def __del__(self) -> None:
        if self._pinned is not None and not sys.is_finalizing():
            address, device, process = self._pinned
            if process == os.getpid():  # a forked worker must not call CUDA
                with selected(device):
                    torch.cuda.synchronize(device)  # a copy may still be using the pages
                    torch.cuda.cudart().cudaHostUnregister(address)


class Downloads:
    """Copies of large tensors from a GPU to ordinary host memory.

    Torch never gives pinned memory back, so the results are not pinned themselves: they pass through small buffers.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, Tensor, torch.cuda.Event]] = deque()

    def copy(self, out: Tensor, source: Tensor) -> None:
        """Both are flat. `out` is complete after `finish`. Later work on the current stream may overwrite `source`."""
        if not is_asynchronous(source.device):
            out.copy_(source)
            return
        length = _STAGED_BYTES // source.itemsize
        for start in range(0, len(source), length):
            if len(self._pending) == _IN_FLIGHT:
                self._land_oldest()
            self._pending.append((out[start : start + length], *download(source[start : start + length])))

    def finish(self) -> None:
        while self._pending:
            self._land_oldest()

    def _land_oldest(self) -> None:
        out, pinned, arrived = self._pending.popleft()
        arrived.synchronize()
        out.copy_(pinned)
