"""Asynchronous reduce-scatter and all-gather within a shard group, and the lifetimes of their buffers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import _compat
from .base import Piece, Transport, Wait, done, pack
from .direct import DirectTransport
from .native import NativeTransport

__all__ = ["Piece", "Transport", "Wait", "done", "open_transport", "pack"]


class _Alone(Transport):
    """A shard group of one rank."""

    name = "none"

    def reduce(self, pieces: Sequence[Piece], wire: torch.dtype, shard: Tensor) -> Wait:
        pack(pieces, 0, shard)
        return done

    def gather(self, bucket: Tensor) -> Wait:
        return done


def open_transport(group: ProcessGroup | None, device: torch.device) -> Transport:
    """Choose the transport for a shard group. It is collective."""
    if group is None:
        return _Alone(device)
    if _compat.backend_for(group, device) == "gloo":
        return DirectTransport(group, device)
    return NativeTransport(group, device)
