"""Asynchronous reduce-scatter and all-gather within a shard group, and the lifetimes of their buffers."""

from __future__ import annotations

import os

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._platform import torch_private
from ..topology import Topology
from ..waits import Wait, done
from .base import Buffer, Contents, Grads, Region, Then, Transport, fill
from .direct import DirectTransport
from .native import NativeTransport
from .shared import SharedTransport, Unshareable, share, this_host

__all__ = ["Buffer", "Contents", "Grads", "Region", "Transport", "fill", "open_transport"]

_VARIABLE = "FUSED_DIST_ADAM_TRANSPORT"
_CHOICES = ("auto", "shared", "gloo", "native")


class _Alone(Transport):
    """A shard group of one rank."""

    name = "none"

    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor, then: Then = done) -> Wait:
        contents.pack(grads, 0, shard)
        then()
        return done

    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        return done


def open_transport(group: ProcessGroup | None, device: torch.device, everyone: Topology | None = None) -> Transport:
    """Choose the transport for a shard group. It is collective over `everyone`, by default the group itself."""
    members = Topology(group, None, group, device)
    everyone = everyone or members
    choice = _agreed_choice(everyone)
    transport = _Alone(device) if group is None else _open(choice, group, members, device, everyone.replicas > 1)
    if choice != "auto":  # only a forced choice can fail, and it may do so in one shard group alone
        for obstacle in everyone.gather_objects(transport if isinstance(transport, str) else None):
            if obstacle:
                raise RuntimeError(f"{_VARIABLE}={choice} cannot serve a shard group: {obstacle}. Unset it")
    assert isinstance(transport, Transport)
    return transport


def _agreed_choice(everyone: Topology) -> str:
    choices = everyone.gather_objects(os.environ.get(_VARIABLE) or "auto")
    for choice in choices:
        if choice not in _CHOICES:
            raise ValueError(f"{_VARIABLE}={choice!r} is not supported; use one of {list(_CHOICES)}")
    if len(set(choices)) > 1:
        raise ValueError(f"{_VARIABLE} differs between the ranks, {sorted(set(choices))}; set the same on all")
    return choices[0]


def _open(
    choice: str, group: ProcessGroup, members: Topology, device: torch.device, has_replicas: bool
) -> Transport | str:
    """Return the transport, or why the chosen one is impossible."""
    backend = torch_private.backend_for(group, device)
    if choice == "native" or (choice == "auto" and backend != "gloo"):
        return NativeTransport(group, device, has_replicas, len(set(members.gather_objects(this_host()))) == 1)
    if backend != "gloo":
        return f"it carries {device.type} tensors over {backend}, not gloo"
    if choice != "gloo":
        try:
            if device.type != "cpu":
                raise Unshareable(f"its parameters are on {device.type}, not the CPU")
            with torch.inference_mode(False):  # the trays are written to long after this call
                return SharedTransport(group, device, share(members))
        except Unshareable as reason:
            if choice == "shared":
                return str(reason)
    return DirectTransport(group, device)
