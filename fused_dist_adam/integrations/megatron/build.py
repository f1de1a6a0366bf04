"""From Megatron's arguments to the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from megatron.core import optimizer as megatron
from megatron.core.config_logger import has_config_logger_enabled, log_config_to_disk
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.fsdp_dtensor_checkpoint import get_global_unique_param_name
from torch.distributed import checkpoint

from ...comm.topology import Topology
from .checkpoint import Checkpoints
from .local import LocalAdam
from .optimizer import Chain, ShardedAdam
from .settings import adam_arguments, check_settings
from .shards import Shards, cut_groups, shard_counts
from .statistics import Statistics


def build_optimizer(
    config: megatron.OptimizerConfig,
    chunks: Sequence[Any],
    overrides: dict[Any, Any] | None,
    use_gloo_process_groups: bool,
    pg_collection: Any,
    group_map_path: str | None,
    param_group_ranks: dist.ProcessGroup | None,
    distributed_size: int | None,
    low_bit: bool,
) -> megatron.MegatronOptimizer:
    if not dist.is_initialized():
        raise RuntimeError("initialize torch.distributed and Megatron's parallel state before building the optimizer")
    world = Topology(dist.group.WORLD, None, dist.group.WORLD)
    # Not with the checks below: the ranks outside that group may never get here.
    if param_group_ranks is not None and param_group_ranks.size() != world.size:
        raise ValueError(
            f"param_group_process_group has {param_group_ranks.size()} of the {world.size} ranks, but all ranks of "
            "the job must build this optimizer together. Drop the argument, or use Megatron's own optimizer"
        )
    with world.raising_together():
        check_settings(config, chunks, distributed_size, low_bit)
        # Megatron's parallel state does not record `use_sharp`, so `enable()` and Bridge's config copy it here.
        counts = shard_counts(chunks[0], distributed_size, getattr(config, "use_sharp", False))
        overrides = megatron.get_standard_config_overrides(config) if overrides is None else overrides
        megatron.check_config_overrides_consistency(config, overrides)
        process_groups = ProcessGroupCollection.setup_process_groups_for_optimizer(
            pg_collection, chunks, use_gloo_process_groups
        )
    if has_config_logger_enabled(config):
        log_config_to_disk(config, {"config": config}, prefix=ShardedAdam.__name__)

    # Every rank gets the same groups, some of them empty.
    groups = sorted(megatron._get_param_groups(chunks, config, overrides), key=lambda g: g["is_expert_parallel"])
    with_experts = any(group["is_expert_parallel"] for group in groups)
    if group_map_path is not None:
        numbers = {get_global_unique_param_name(chunks, p): i for i, g in enumerate(groups) for p in g["params"]}
        checkpoint.save(numbers, checkpoint_id=group_map_path)

    grids = cut_groups(chunks[0], counts, with_experts)
    shards = Shards(chunks, grids, config.use_distributed_optimizer)
    device = next(param for chunk in chunks for param in chunk.parameters()).device
    with world.raising_together():
        adam = LocalAdam(groups, shards.owned, device, low_bit, **adam_arguments(config))
    statistics = Statistics(shards.owned, device, process_groups, chunks[0], pg_collection)
    checkpoints = Checkpoints(adam, shards, config.overlap_param_gather_with_optimizer_step, with_experts)
    return Chain([ShardedAdam(adam, config, shards, statistics, checkpoints)])
