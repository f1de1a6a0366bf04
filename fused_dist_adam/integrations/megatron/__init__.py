"""The optimizer for Megatron's training loop. See docs/megatron.md."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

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

from .build import build_optimizer
from .optimizer import LEGACY_CHECKPOINTS
from .params_norm import without_fp32_copy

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
    return build_optimizer(
        config,
        model_chunks,
        config_overrides,
        use_gloo_process_groups,
        pg_collection,
        dump_param_to_param_group_map,
        param_group_process_group,
        distributed_size,
        low_bit,
    )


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
