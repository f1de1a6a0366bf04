"""Makes a `GradScaler` decide alike on all ranks, when some of the gradients that it checks are each rank's own.

Those of parameters on DDP's ignore list are, and those of experts in another optimizer that a script has combined with
ours. They may overflow on one rank, which would skip `step()` alone, and leave the others waiting for its update.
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
    """`optimizer` may be any, or a wrapper around several, which shows the lists of parameters that they have."""
    flags = run()
    lengths = {id(group["params"]): len(group["params"]) for group in optimizer.param_groups}
    domains = [each.domain for each in members() if any(id(group["params"]) in lengths for group in each.domain.groups)]
    widest = max(reversed(domains), key=lambda domain: len(domain.ranks), default=None)
    if not flags or widest is None or not widest.topology.is_distributed:
        return flags
    if sum(lengths.values()) > sum(info.home.is_reduced for info in widest.infos):
        found = torch.stack([flag.to(widest.device) for flag in flags.values()]).amax(0, keepdim=True)
        widest.topology.all_reduce(found, dist.ReduceOp.MAX, "GradScaler's check for an overflow")
        for flag in flags.values():
            flag.copy_(found[0])
    return flags
