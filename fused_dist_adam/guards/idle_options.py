"""Warns of options that had no effect on a step. The constructor cannot tell: a wrapper or `attach()` may follow."""

from __future__ import annotations

from .._platform.cuda import is_asynchronous
from ..domain import Domain
from ..errors import Warnings


def warn_of_idle_options(
    domain: Domain, warnings: Warnings, has_taken_over: bool, was_handed_back: bool, is_attached: bool
) -> None:
    """The first two flags are about a DDP wrapper's reduction; see Note [Taking over]."""
    options, is_distributed = domain.options, domain.topology.is_distributed
    if was_handed_back:
        warnings.once(
            'grad_mode="sharded" has ended, since another optimizer has stepped the same parameters and needs '
            "whole gradients. DistributedDataParallel reduces them again; build a new optimizer to shard them"
        )
    elif options.shard_accumulation and is_distributed and not has_taken_over:
        warnings.once(
            "shard_accumulation=True has no effect without a DistributedDataParallel wrapper; to reduce each "
            "microbatch, leave out optimizer.no_sync()"
        )
    if domain.state.memory.on_host and not options.offload_state:
        warnings.once(
            "step() was called after offload(), so it copies the state to the device and back, which is right but "
            "slow. Call reload() first, or pass offload_state=True if the state is meant to stay on the host"
        )
    elif domain.state.memory.on_host and not is_asynchronous(domain.device):
        warnings.once(
            f"offload_state=True saves no memory for parameters on {domain.device}, and costs two copies of "
            "the state in each step. It is for parameters on a GPU"
        )
    if options.overlap_param_sync and is_distributed:
        if options.capturable:
            warnings.once("overlap_param_sync=True has no effect with capturable=True: a gather cannot outlast a graph")
        elif not is_attached:
            warnings.once("overlap_param_sync=True has no effect until you pass model= or call attach(model)")
