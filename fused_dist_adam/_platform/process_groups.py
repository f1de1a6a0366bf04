"""The private calls that watching a process group from another thread needs."""

from __future__ import annotations

import ctypes
from collections.abc import Container

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from . import torch_private

_THREAD_LOCAL_CAPTURE = 1  # the same number in CUDA and in HIP


def job_store(group: ProcessGroup) -> dist.Store:
    """The store that all groups of the job share, without this group's prefix."""
    store = group.get_group_store() or torch_private.store_of(group)  # a group that is written in Python has none
    return getattr(store, "_underlying_non_prefix_store", store)


def live_groups() -> Container[ProcessGroup]:
    """Torch's own table, from which `destroy_process_group` removes a group."""
    return dist.distributed_c10d._world.pg_map


def spare_other_threads_captures() -> bool:
    """Let this thread query GPU events without ruining another thread's CUDA graph capture, as NCCL's watchdog does.

    Returns whether it now can.
    """
    library, prefix = ("libamdhip64.so", "hip") if torch.version.hip else ("libcuda.so.1", "cu")
    try:
        exchange = getattr(ctypes.CDLL(library), f"{prefix}ThreadExchangeStreamCaptureMode")
    except (OSError, AttributeError):
        return False
    return bool(exchange(ctypes.byref(ctypes.c_int(_THREAD_LOCAL_CAPTURE))) == 0)
