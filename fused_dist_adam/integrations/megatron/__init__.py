"""The optimizer for Megatron's training loop. See docs/megatron.md."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import ProcessGroup

try:
    from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
except ModuleNotFoundError as error:
    if error.name not in ("megatron", "megatron.core", "megatron.core.optimizer"):
        raise
    raise ModuleNotFoundError(
        "fused_dist_adam's Megatron plugin needs megatron-core: pip install 'fused_dist_adam[megatron]'",
        name=error.name,
    ) from None
from megatron.core import optimizer as megatron
from megatron.core.config_logger import has_config_logger_enabled, log_config_to_disk
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.fsdp_dtensor_checkpoint import get_global_unique_param_name

from ...comm.topology import Topology
from .checkpoint import LEGACY_CHECKPOINTS
from .local import LocalAdam
from .optimizer import Chain, ShardedAdam, Statistics
from .params_norm import without_fp32_copy
from .settings import adam_arguments, check_settings
from .shards import Shards, shard_counts

__all__ = ["enable", "get_megatron_optimizer"]


def get_megatron_optimizer(
    config: OptimizerConfig,
    model_chunks: Sequence[Any],
    config_overrides: dict[Any, Any] | None = None,
    use_gloo_process_groups: bool = True,
    pg_collection: Any = None,
    dump_param_to_param_group_map: str | None = None,
    param_group_process_group: ProcessGroup | None = None,
    *,
    distributed_size: int | None = None,
    low_bit: bool = False,
) -> MegatronOptimizer:
    """Megatron's function of this name, with a fused update and a choice of shard group. Every rank calls it.

    `distributed_size` consecutive ranks of the data-parallel group, with context parallelism, share one copy of the
    optimizer's state. The default is the whole group. `low_bit` stores that state as `AdamW8bit` does.
    """
    if not dist.is_initialized():
        raise RuntimeError("initialize torch.distributed and Megatron's parallel state before building the optimizer")
    world = Topology(dist.group.WORLD, None, dist.group.WORLD)
    # This check cannot raise on all ranks together, since those outside that group may never get here.
    if param_group_process_group is not None and param_group_process_group.size() != world.size:
        raise ValueError(
            f"param_group_process_group has {param_group_process_group.size()} of the {world.size} ranks, but all "
            "ranks of the job must build this optimizer together. Drop the argument, or use Megatron's own optimizer"
        )
    with world.raising_together():
        check_settings(config, model_chunks, distributed_size, low_bit)
        # Megatron's parallel state does not record `use_sharp`, so `enable()` and Bridge's config copy it here.
        counts = shard_counts(model_chunks[0], distributed_size, getattr(config, "use_sharp", False))
        overrides = megatron.get_standard_config_overrides(config) if config_overrides is None else config_overrides
        megatron.check_config_overrides_consistency(config, overrides)
        process_groups = ProcessGroupCollection.setup_process_groups_for_optimizer(
            pg_collection, model_chunks, use_gloo_process_groups
        )
    if has_config_logger_enabled(config):
        log_config_to_disk(config, {"config": config}, prefix=ShardedAdam.__name__)

    # Every rank gets the same groups, some of them empty.
    groups = sorted(megatron._get_param_groups(model_chunks, config, overrides), key=lambda g: g["is_expert_parallel"])
    if dump_param_to_param_group_map is not None:
        numbers = {get_global_unique_param_name(model_chunks, p): i for i, g in enumerate(groups) for p in g["params"]}
        dcp.save(numbers, checkpoint_id=dump_param_to_param_group_map)

    shards = Shards(model_chunks, counts, any(group["is_expert_parallel"] for group in groups))
    device = next(param for chunk in model_chunks for param in chunk.parameters()).device
    with world.raising_together():
        adam = LocalAdam(groups, shards.owned, device, low_bit, **adam_arguments(config))
    statistics = Statistics(shards.owned, device, process_groups, model_chunks[0], pg_collection)
    return Chain([ShardedAdam(adam, config, shards, statistics)])


def enable(*, distributed_size: int | None = None, low_bit: bool = False) -> None:
    """Make `megatron.training.pretrain()` use this optimizer. Call it on every rank, before `pretrain()`."""
    try:
        training: Any = importlib.import_module("megatron.training.training")
    except ModuleNotFoundError as error:
        if error.name != "megatron.training":
            raise
        raise ModuleNotFoundError(
            "enable() is for pretrain(), which this megatron-core does not ship. Put Megatron-LM on PYTHONPATH, "
            "or call get_megatron_optimizer in your own loop",
            name=error.name,
        ) from None

    def provide(config: OptimizerConfig, *args: Any, **kwargs: Any) -> MegatronOptimizer:
        if hasattr(training, "get_run_config"):  # from 0.21, pretrain() reads its config rather than the flags
            flags = training.get_run_config().checkpoint
            saves_optimizer, use_sharp = flags.save_optim, training.get_run_config().dist.use_sharp
        else:
            flags = training.get_args()
            saves_optimizer, use_sharp = not flags.no_save_optim, flags.use_sharp
        if flags.save and saves_optimizer and flags.ckpt_format != "torch_dist":
            raise ValueError(f"--ckpt-format {flags.ckpt_format}: {LEGACY_CHECKPOINTS}")
        # That is what we write. Unless its checkpoint says so, pretrain() refuses to resume at another TP or PP size.
        flags.dist_ckpt_optim_fully_reshardable = True
        vars(config)["use_sharp"] = use_sharp
        return get_megatron_optimizer(config, *args, **kwargs, distributed_size=distributed_size, low_bit=low_bit)

    def refuse_muon(*args: Any, **kwargs: Any) -> None:
        raise ValueError(f"--optimizer {training.get_args().optimizer} is not Adam; drop it, or the call of enable()")

    training.get_megatron_optimizer = provide
    training.calc_params_l2_norm = without_fp32_copy(training.calc_params_l2_norm)
    if hasattr(training, "get_megatron_muon_optimizer"):  # some versions choose it without asking the function above
        training.get_megatron_muon_optimizer = refuse_muon
