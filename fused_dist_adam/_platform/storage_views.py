"""Storages: one for a part of a tensor, who else uses one, and its moves to other processes."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import to_dlpack

from .patches import wrap

CAN_GIVE_COPY = hasattr(UntypedStorage, "_swap_data_ptr_")  # torch 2.11 cannot


def with_own_storage(view: Tensor) -> Tensor:
    """The memory of a flat view, under a storage that covers just that.

    With a plain view, torch.save would write the whole allocation, and safetensors would refuse the model.
    """
    # Without the capsule, from_dlpack refuses a tensor that is not on the current GPU.
    part = torch.from_dlpack(to_dlpack(view))
    start = int(view.storage_offset()) * view.itemsize
    # torch.multiprocessing calls this method on the storage's Python object, which lives as long as the storage does.
    share = functools.partial(_share_part, view.untyped_storage(), start, view.nbytes)
    vars(part.untyped_storage())["_share_cuda_"] = share
    return part


def _share_part(whole: UntypedStorage, start: int, nbytes: int) -> tuple[Any, ...]:
    """Torch's allocator shares only addresses that it has handed out. The receiver can map any range behind one."""
    device, handle, _, offset, *counter_and_event = whole._share_cuda_()
    return device, handle, nbytes, offset + start, *counter_and_event


def is_in_another_process(storage: UntypedStorage) -> bool:
    """Whether another process may map this memory. For a GPU's, torch's `is_shared()` is always true."""
    return (storage.device.type == "cpu" and storage.is_shared()) or "_was_sent" in vars(storage)


def borrowed(storages: Iterable[UntypedStorage]) -> list[UntypedStorage]:
    """Those on a CPU whose memory may have an owner outside torch, such as the array of `torch.from_numpy`.

    All that torch tells is that they cannot be resized. Nor can those of a checkpoint that is mapped privately, as
    safetensors does it, but nobody else sees writes to these.
    """
    found = [each for each in storages if each.device.type == "cpu" and not each.resizable()]
    found = [each for each in found if "_share_cuda_" not in vars(each)]  # not from `with_own_storage`
    if new := [each for each in found if "_is_mapped" not in vars(each)]:  # each step asks about a mirrored weight
        mappings = _private_file_mappings()
        for each in new:
            address = each.data_ptr()
            vars(each)["_is_mapped"] = any(address in mapping for mapping in mappings)
    return [each for each in found if not vars(each)["_is_mapped"]]


def is_foreign(tensor: Tensor) -> bool:
    """Like `borrowed`, without the false alarm for `torch.load`. It must not be asked of memory that kernels write."""
    if not borrowed([tensor.untyped_storage()]):
        return False
    try:
        torch._lazy_clone(tensor)  # which copies on write, and so takes only memory that torch alone owns
    except RuntimeError:
        return True
    return False


def _private_file_mappings() -> list[range]:
    mappings = []
    with contextlib.suppress(OSError):  # Linux only
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, access, _, _, inode, *_ = line.split()
            if access == b"rw-p" and inode != b"0":
                mappings.append(range(*(int(address, 16) for address in span.split(b"-"))))
    return mappings


def _start_noting_cuda_ipc() -> None:
    share = UntypedStorage._share_cuda_

    @functools.wraps(share)
    def noted(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        vars(storage)["_was_sent"] = True
        return share(storage, *args, **kwargs)

    UntypedStorage._share_cuda_ = noted  # type: ignore[method-assign,assignment]


_moving = threading.RLock()


def staying_put() -> threading.RLock:
    """Hold this to read a tensor that another thread may be putting into a queue, which frees its old memory."""
    _lock_moves_to_shared_memory()
    return _moving


@functools.cache
def _lock_moves_to_shared_memory() -> None:
    def locked(run: Callable[[], Any]) -> Any:
        with _moving:
            return run()

    for name in ("share_memory_", "_share_fd_cpu_", "_share_filename_cpu_"):
        wrap(UntypedStorage, name, locked)
    os.register_at_fork(after_in_child=_moving._at_fork_reinit)  # type: ignore[attr-defined]


def give_private_copy(storage: UntypedStorage) -> None:
    """Move all tensors on `storage` to a copy of its memory. It needs `CAN_GIVE_COPY`."""
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
    vars(storage).pop("_share_cuda_", None)


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage reaches its last element. After `untyped_storage().resize_(0)` it does not."""
    if not tensor.numel():
        return True
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + span) * tensor.itemsize


_start_noting_cuda_ipc()
