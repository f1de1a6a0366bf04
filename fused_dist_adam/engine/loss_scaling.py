"""Makes a `GradScaler` decide alike on all ranks, when some gradients are each rank's own.

Those of parameters on DDP's ignore list are ordinary tensors, which may overflow on one rank. That rank would skip
`step()` alone, and leave the others waiting for its part of the update.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._platform import patches, torch_private
from ..runtime.coordinator import members

_Flags = dict[torch.device, Tensor]


@functools.cache
def share_overflows() -> None:
    patches.wrap(torch.amp.GradScaler, "_unscale_grads_", _unscale, "unscale_", "_check_inf_per_device")


@torch_private.never_compiled
def _unscale(run: Callable[[], _Flags], optimizer: Optimizer) -> _Flags:
    flags = run()
    groups = optimizer.param_groups  # which a framework's wrapper shares with the optimizer inside
    domain = next((each.domain for each in reversed(members()) if each.domain.groups is groups), None)
    if flags and domain is not None and not all(home.is_reduced for home in domain.homes):
        found = torch.stack([flag.to(domain.device) for flag in flags.values()]).amax(0, keepdim=True)
        domain.topology.all_reduce(found, dist.ReduceOp.MAX, "GradScaler's check for an overflow")
        for flag in flags.values():
            flag.copy_(found[0])
    return flags
