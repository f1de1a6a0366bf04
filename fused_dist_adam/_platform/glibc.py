"""Makes glibc's allocator reuse the memory of gradients that have been reduced. It changes no result.

An aligned allocation needs a hole slightly larger than itself, and leaves the rest as a sliver, which goes into a
per-thread cache and so still counts as used. A freed gradient thus lies between two slivers, in a hole too small for
the next gradient of its shape, and backward would keep most of the memory that sharding saves.

glibc also returns the free end of its heap to the system after each backward, only to fault it in again in the next.
One small block that we hold at that end prevents this. None of glibc's settings is changed.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import mmap
import sys
from collections.abc import Callable

import torch
from torch import Tensor

_GRADIENT_ARRIVED, _RELEASE_HOLES = range(2)  # `Request` in csrc/heap.h
_LARGE = 2**20  # bytes
SMALL_GRADIENT = 2**16  # bytes
SMALL_MODEL = 2**23  # bytes of gradients; below this there is no memory worth the time


def settle(gradient: Tensor) -> Tensor:
    """Return the tensor to hold until the gradient's bucket is full.

    A small gradient's bookkeeping may sit in a large one's sliver, and be held until backward ends, so it is copied.
    """
    _request()(_GRADIENT_ARRIVED)
    return gradient.clone() if gradient.nbytes < SMALL_GRADIENT else gradient


def lasting_zeros(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate during backward something that outlives it. In the heap it would split the gradients' holes for good."""
    if device.type != "cpu" or numel * dtype.itemsize < _LARGE:
        return torch.zeros(numel, dtype=dtype, device=device)
    memory = mmap.mmap(-1, numel * dtype.itemsize, access=mmap.ACCESS_COPY)
    return on_huge_pages(torch.frombuffer(memory, dtype=dtype))


def on_huge_pages(unwritten: Tensor) -> Tensor:
    """Ask Linux for them, since a CPU streams through such memory faster. Adjacent tensors can share one."""
    if unwritten.device.type == "cpu" and unwritten.nbytes >= _LARGE and sys.platform == "linux":
        ahead = unwritten.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(unwritten.data_ptr() - ahead), ctypes.c_size_t(unwritten.nbytes + ahead)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return unwritten


def prepare(device: torch.device) -> None:
    """Call this after the weights have moved into buckets. It returns their old storage to the system."""
    if device.type == "cpu":
        _request()(_RELEASE_HOLES)


@functools.cache
def _request() -> Callable[[int], None]:
    try:
        return importlib.import_module("fused_dist_adam.kernels._cpu").heap
    except (ImportError, AttributeError):  # the choice of backend reports a missing or stale extension
        return lambda request: None
