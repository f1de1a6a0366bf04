"""Host memory that a GPU can copy to and from while the host goes on. For a CPU it is ordinary memory."""

from __future__ import annotations

import mmap
import os
import sys
from contextlib import suppress

import torch
from torch import Tensor

from .cuda import selected

# Torch's allocator rounds a request up to a power of two, and never gives it back. That suits only small tensors.
_LARGE = 2**20  # bytes
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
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
    """Whether `tensor` is as good as one from `empty`."""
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
