"""Memory that the ranks on one Linux host can all map.

A segment is an anonymous file (`memfd_create`). It has no name in any directory, so the kernel frees it with the last
process that holds it, however that process ends, and the size of `/dev/shm` does not limit it. A peer opens it through
the owner's `/proc/PID/fd`, which the kernel allows only to the same user. Pages cost nothing until they are written.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..topology import Topology

_CLOSE_ON_EXEC = 1


class Unshareable(Exception):
    """Raised on all ranks alike, with the reason."""


class _Address(NamedTuple):
    host: tuple[str, str]
    path: str
    name: str


def this_host() -> tuple[str, str]:
    """Containers on one machine count as separate hosts, as they do for the network."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")
    except OSError:  # not Linux
        return socket.gethostname(), ""


def share(ranks: Topology, nbytes: int) -> dict[int, Tensor]:
    """Give each rank a segment, and return those of all the ranks on this host as bytes. It is collective."""
    with ExitStack() as cleanup:
        offer: _Address | str
        try:
            offer = _create(nbytes, cleanup)
        except OSError as error:
            offer = f"its rank {ranks.rank} could not create a segment ({error})"
        offers = ranks.gather_objects(offer)
        addresses = [other for other in offers if isinstance(other, _Address)]
        if len(addresses) < len(offers):
            raise Unshareable(next(other for other in offers if isinstance(other, str)))
        if len({address.host for address in addresses}) == len(addresses):
            raise Unshareable("no two of its ranks are on one host")

        host = addresses[ranks.rank].host
        segments, failure = {}, None
        try:
            segments = {rank: _map(other, nbytes) for rank, other in enumerate(addresses) if other.host == host}
        except OSError as error:
            failure = f"its rank {ranks.rank} could not map a segment ({error})"
        failure = next(filter(None, ranks.gather_objects(failure)), None)  # also keeps our file open for the peers
        if failure:
            raise Unshareable(failure)
        return segments


def _create(nbytes: int, cleanup: ExitStack) -> _Address:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)  # many Python builds lack os.memfd_create
    if create is None:
        raise OSError("the C library has no memfd_create")
    name = f"fused_dist_adam-{secrets.token_hex(16)}"
    descriptor = create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    cleanup.callback(os.close, descriptor)
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, nbytes)
    return _Address(this_host(), f"/proc/{os.getpid()}/fd/{descriptor}", name)


def _map(address: _Address, nbytes: int) -> Tensor:
    if address.name not in os.readlink(address.path):  # in another PID namespace the number means another process
        raise OSError(f"{address.path} is not the peer's segment")
    with open(address.path, "r+b", buffering=0) as file:
        mapping = mmap.mmap(file.fileno(), nbytes)
    mapping.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill in every unused page
    return torch.frombuffer(mapping, dtype=torch.uint8)
