"""What torch shows of a process group only through private calls: its store, its options, and how it is split."""

from __future__ import annotations

import socket
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import ProcessGroup

from . import torch_private

_DEFAULT_TIMEOUT = timedelta(minutes=10)  # as NCCL's
_INHERITED_OPTIONS = ("is_high_priority_stream", "config", "lazy_init", "encryption_psk", "_timeout")


def job_store(group: ProcessGroup) -> dist.Store:
    """The store that all groups of the job share, without this group's prefix."""
    store = group.get_group_store() or torch_private.store_of(group)  # a group that is written in Python has none
    return getattr(store, "_underlying_non_prefix_store", store)


class StoreLink:
    """Tells whether a `TCPStore` still has its server. A call to the store would too, but logs a C++ stack trace."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def check(self, store: dist.Store) -> None:
        """Raise `OSError` if the server has gone. It keeps an idle connection, which the server closes as it ends."""
        if not isinstance(store, dist.TCPStore):
            return
        with suppress(BlockingIOError, TimeoutError):  # it is there and silent, or only busy
            if self._socket is None:
                self._socket = socket.create_connection((store.host, store.port), timeout=1)
                self._socket.setblocking(False)
                weakref.finalize(self, self._socket.close)
            if not self._socket.recv(1):
                raise ConnectionError("the store's server has closed the connection")


def live_groups() -> Collection[ProcessGroup]:
    """Torch's own table, from which `destroy_process_group` removes a group."""
    return dist.distributed_c10d._world.pg_map


def name_of(group: ProcessGroup) -> str:
    """Its members share it. Unlike `group.group_name`, it exists for a group that is written in Python."""
    return dist.distributed_c10d._world.pg_names.get(group, "")


def is_fake(group: ProcessGroup) -> bool:
    """Whether it has torch's backend for dry runs, whose other ranks do not exist."""
    return dist.distributed_c10d._world.pg_map.get(group, ("",))[0] == "fake"


def options_of(group: ProcessGroup) -> Any:
    """The backend's own object, whose `_timeout` shows later changes too. `None` if the backend has no options."""
    return next((backend.options for backend in _backends_with_options(group)), None)


def timeout_of(group: ProcessGroup) -> timedelta:
    return getattr(options_of(group), "_timeout", _DEFAULT_TIMEOUT)


def set_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    for backend in _backends_with_options(group):
        backend._set_default_timeout(timeout)


def inherited_options(parent: ProcessGroup) -> Any:
    """The `pg_options` that give a new group the stream priority and NCCL config of `parent`, or `None` without NCCL.

    Both of torch's NCCL backends take the same class. `new_group` writes the new group's ranks and name into the object
    that it gets, so each group needs a new one. A whole copy would also carry over what the parent was split from.
    """
    for theirs in (backend.options for backend in _backends_with_options(parent)):
        if hasattr(theirs, "is_high_priority_stream"):
            options = type(theirs)()
            for name in _INHERITED_OPTIONS:
                if hasattr(theirs, name):
                    setattr(options, name, getattr(theirs, name))  # `config` is a C struct, so this copies it
            return options
    return None


def splits_world_for(like: ProcessGroup) -> bool:
    """Whether torch makes a group like this one by splitting the world's communicator, in which all ranks take part.

    It does when the world is bound to a GPU: by `device_id=`, and from torch 2.15 by default.
    """
    world: Any = dist.group.WORLD
    return (
        world.bound_device_id is not None
        and "gloo" not in dist.get_backend_config(world)  # its splits race with each other, and then hang
        and world._get_backend(world.bound_device_id).supports_splitting
        and dist.get_backend(like) == dist.get_backend()
        and not getattr(inherited_options(like), "lazy_init", False)
    )


def seed_of_split_names() -> str:
    """`split_group` connects only ranks that agree on this. Older versions count the groups that each rank is in."""
    return dist.distributed_c10d._hash_ranks_to_str([])


def root_mesh(mesh: Any) -> Any:
    """The mesh that this one was sliced from."""
    return mesh._get_root_mesh()


def group_of_axes(mesh: Any, names: Sequence[str]) -> ProcessGroup:
    """One group for several axes of a mesh. All ranks of the job make it at the first call, and the mesh keeps it."""
    return cast(ProcessGroup, mesh[tuple(names)]._flatten().get_group())


def _backends_with_options(group: ProcessGroup) -> list[Any]:
    outer = map(group._get_backend, group._device_types)
    backends = [getattr(backend, "wrapped_pg", backend) for backend in outer]  # as under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return [backend for backend in backends if getattr(backend, "options", None) is not None]
