"""The optimizer config for Megatron-Bridge. Only this module imports Bridge. See docs/megatron.md."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer import OptimizerConfig as CoreOptimizerConfig

try:
    from megatron.bridge.models.megatron_mimo.megatron_mimo_provider import MegatronMIMOProvider
    from megatron.bridge.training import config as bridge_config
    from megatron.bridge.training.config import ConfigContainer, OptimizerConfig
except ModuleNotFoundError as error:
    if error.name != "megatron.bridge":
        raise
    raise ModuleNotFoundError(
        "this module needs Megatron-Bridge: pip install 'fused_dist_adam[bridge]'", name=error.name
    ) from None
from megatron.training.config.instantiate_utils import target_allowlist

from . import get_megatron_optimizer
from .params_norm import without_fp32_copy

__all__ = ["FusedDistAdamConfig", "enable"]

_ENABLED = "_fused_dist_adam_enabled"  # marks a ConfigContainer that enable() was called on
_bridges_validate = ConfigContainer.validate
_bridges_deepcopy = ConfigContainer.__deepcopy__
_bridges_sync = bridge_config._validate_and_sync_distributed_optimizer_settings


@dataclasses.dataclass
class FusedDistAdamConfig(OptimizerConfig):
    """Bridge's `OptimizerConfig`, for which Bridge's set-up builds this package's optimizer.

    Args:
        distributed_size: How many consecutive data-parallel ranks share one copy of the state. The default is all.
        low_bit: Store the state as `AdamW8bit` does.
    """

    distributed_size: int | None = None
    low_bit: bool = False

    def provide(self, model_chunks: Sequence[Any], **arguments: Any) -> MegatronOptimizer:
        """Bridge calls this on every rank, with the arguments of Megatron's `get_megatron_optimizer`."""
        optimizer = get_megatron_optimizer(
            self, model_chunks, **arguments, distributed_size=self.distributed_size, low_bit=self.low_bit
        )
        loop: Any = importlib.import_module("megatron.bridge.training.train")
        loop.calc_params_l2_norm = without_fp32_copy(loop.calc_params_l2_norm)
        return optimizer


def enable(config: ConfigContainer, *, distributed_size: int | None = None, low_bit: bool = False) -> None:
    """Make a recipe use this optimizer, with the recipe's own settings. Call it before applying overrides.

    Args:
        config: What Bridge's `pretrain()` or `finetune()` will get. Its `optimizer` becomes a `FusedDistAdamConfig`,
            and its checkpoints are marked as fully reshardable.
        distributed_size: As in `FusedDistAdamConfig`.
        low_bit: As in `FusedDistAdamConfig`.
    """
    if not isinstance(config, ConfigContainer):
        raise TypeError(f"config is a {type(config).__name__}; pass the recipe's whole ConfigContainer")
    old = config.optimizer
    if isinstance(old, FusedDistAdamConfig):
        raise ValueError("config.optimizer is a FusedDistAdamConfig already; set its fields rather than call enable()")
    if type(old) not in (OptimizerConfig, CoreOptimizerConfig):
        raise TypeError(
            f"config.optimizer is a {type(old).__name__}, whose own fields and methods would be lost; derive your "
            "class from FusedDistAdamConfig rather than call enable()"
        )
    _check_recipe(config)
    config.optimizer = FusedDistAdamConfig(distributed_size=distributed_size, low_bit=low_bit)
    vars(config.optimizer).update(vars(old))
    # That is what we write. Unless its checkpoint says so, Bridge refuses to resume at another TP or PP size.
    config.checkpoint.dist_ckpt_optim_fully_reshardable = True
    vars(config)[_ENABLED] = True


def _validate(config: ConfigContainer) -> None:
    _check_final(config)
    _bridges_validate(config)


def _sync(config: ConfigContainer) -> None:
    """MegatronMIMO's entry point skips `validate`, but calls this."""
    _check_final(config)
    _bridges_sync(config)


def _deepcopy(config: ConfigContainer, memo: dict[int, Any]) -> ConfigContainer:
    """Bridge copies only the fields."""
    copy = _bridges_deepcopy(config, memo)
    if _ENABLED in vars(config):
        vars(copy)[_ENABLED] = True
    return copy


def _check_final(config: ConfigContainer) -> None:
    """It runs after all overrides. `provide` comes later, but sees only the optimizer's settings."""
    if isinstance(config.optimizer, FusedDistAdamConfig):
        _check_recipe(config)
        config.optimizer.use_sharp = config.dist.use_sharp
    elif _ENABLED in vars(config):
        raise TypeError(
            f"config.optimizer was replaced by a plain {type(config.optimizer).__name__} after enable(), so Bridge "
            "would build Megatron's optimizer. Call enable() after that assignment, or drop optimizer._target_ in YAML"
        )


def _check_recipe(config: ConfigContainer) -> None:
    if isinstance(config.model, MegatronMIMOProvider):
        raise TypeError(
            "config.model is a MegatronMIMOProvider, for which Bridge always builds Megatron's optimizer; drop the "
            "call of enable(), and use Bridge's own OptimizerConfig"
        )
    if config.checkpoint.save_optim and config.checkpoint.ckpt_format != "torch_dist":
        raise ValueError(
            f"checkpoint.ckpt_format={config.checkpoint.ckpt_format!r} cannot hold the sharded state; use 'torch_dist'"
        )


ConfigContainer.validate = _validate
ConfigContainer.__deepcopy__ = _deepcopy
bridge_config._validate_and_sync_distributed_optimizer_settings = _sync
# Bridge rebuilds a saved config only from classes on this list.
target_allowlist.add_exact(f"{__name__}.{FusedDistAdamConfig.__qualname__}")
