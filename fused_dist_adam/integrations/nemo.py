"""NeMo's `distributed_fused_adam`. Importing this module registers it. See docs/nemo.md."""

from __future__ import annotations

import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_leaves

from ..comm.groups import GroupArguments
from ..models import Models
from ..optim.distributed import DistributedFusedAdam
from ._nemo_groups import (
    are_ours,
    check_data_parallel,
    create_distribute_within_nodes_pgs,
    create_distributed_pgs,
    default_group,
    model_parallel_state,
    parallel_state,
    ranks_per_node,
    this_node,
)

__all__ = ["MegatronDistributedFusedAdam", "create_distribute_within_nodes_pgs", "create_distributed_pgs"]

_NAME = "distributed_fused_adam"
_DTYPE_OPTIONS = ("dtype", "grad_sync_dtype", "param_sync_dtype")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64", "byte": "uint8"}


class MegatronDistributedFusedAdam(DistributedFusedAdam):
    """`DistributedFusedAdam` with NeMo's options, and with values as they come from YAML.

    If Megatron's parallel state is initialized, and no groups are passed or those of `create_distributed_pgs`, every
    rank of the job must build it.
    """

    _model_parallel: ProcessGroup | None = None
    _is_placeholder = False

    def __init__(
        self,
        params: ParamsT,
        disable_distributed_parameters: bool = False,
        distribute_within_nodes: bool = False,
        distributed_size: int | None = None,
        lock_timeout: float | None = None,
        **options: Any,
    ) -> None:
        given = GroupArguments(**{name: options.get(name) for name in GroupArguments.__dataclass_fields__})
        megatron = model_parallel_state() if not given.given or are_ours(given) else None
        if megatron is not None:
            self._model_parallel = megatron.get_model_parallel_group()
        if megatron is not None and not given.given:
            ranks = GroupArguments(megatron.get_data_parallel_group(with_context_parallel=True)).participants()
        else:
            ranks = given.participants()
        everyone = ranks if megatron is None else GroupArguments().participants()
        nodes = ranks.gather_objects(this_node())
        with everyone.raising_together():
            _check_options(disable_distributed_parameters, distribute_within_nodes, lock_timeout)
            if parallel_state() is not None and are_ours(given):
                check_data_parallel(given, parallel_state())
            options = _from_yaml(options)
            params = _as_lists(params)
            if not dist.is_initialized() and _is_before_fit(params):
                self._is_placeholder, distributed_size = True, None
            else:
                distributed_size = _size(
                    distributed_size, disable_distributed_parameters, distribute_within_nodes, nodes
                )
        if not given.given:
            options["process_group"] = default_group(distributed_size)
        super().__init__(params, distributed_size=distributed_size, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group.update({key: _plain(value) for key, value in param_group.items() if key != "params"})
        super().add_param_group(param_group)

    def clip_grad_norm(
        self,
        max_norm: float,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        if parameters is not None and across is None and self._model_parallel is not None:
            raise ValueError(
                "under model parallelism, clipping some parameters could leave the copies of one weight with different "
                "gradients. Drop the argument: the norm already counts each weight once"
            )
        return super().clip_grad_norm(max_norm, parameters, norm_type, across=across)

    def step(self, closure: Callable[[], Any] | None = None, **apex: Any) -> Any:
        if self._is_placeholder:
            raise RuntimeError(
                "this optimizer was built by setup_optimization() before the ranks had started, so it is not sharded. "
                "Use the one that trainer.fit() builds, or call setup_optimization() again in configure_optimizers()"
            )
        return super().step(closure, **apex)

    def __getstate__(self) -> dict[str, Any]:
        ours = {"_is_placeholder": self._is_placeholder, "_has_model_parallel": self._model_parallel is not None}
        return super().__getstate__() | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A process group cannot be pickled, so the copy asks Megatron for it again.
        if vars(self).pop("_has_model_parallel", False) and (megatron := model_parallel_state()) is not None:
            self._model_parallel = megatron.get_model_parallel_group()

    def _check_arguments(self) -> None:
        if parallel_state() is not None:
            for param in self.parameters():
                if hasattr(param, "main_grad") or not getattr(param, "allreduce", True):
                    raise ValueError(
                        "the model has experts or is wrapped in Megatron's DDP, which reduces gradients in its own "
                        "way; use fused_dist_adam.integrations.megatron.get_megatron_optimizer"
                    )

    def _norm(self, rows: Sequence[int], norm_type: float, across: ProcessGroup | None) -> Tensor:
        across = self._model_parallel if across is None else across
        if across is not None and (megatron := model_parallel_state()) is not None:
            from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate as is_original

            infos = self._engine.infos
            if _includes(across, megatron.get_tensor_model_parallel_group()):
                rows = [row for row in rows if is_original(infos[row].param)]
            if _includes(across, megatron.get_pipeline_model_parallel_group()):
                rows = [row for row in rows if not getattr(infos[row].param, "shared", False)]
        return super()._norm(rows, norm_type, across)


def _includes(group: ProcessGroup, other: ProcessGroup) -> bool:
    return set(dist.get_process_group_ranks(other)) <= set(dist.get_process_group_ranks(group))


def _size(size: int | None, undistributed: bool, within_nodes: bool, nodes: Sequence[object]) -> int | None:
    """`nodes` has an entry for each data-parallel rank."""
    implied, reason = size, ""
    if undistributed:
        implied, reason = 1, "disable_distributed_parameters=True, which means a size of 1"
    if within_nodes:
        if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError("distribute_within_nodes=True counts the ranks; call init_process_group() first")
        implied = ranks_per_node(nodes, "distribute_within_nodes=True", "pass distributed_size")
        reason = f"distribute_within_nodes=True: a node has {implied} data-parallel ranks"
    if size not in (None, implied):
        raise ValueError(f"distributed_size={size!r} contradicts {reason}; drop one of the two")
    return implied


def _check_options(undistributed: object, within_nodes: object, lock_timeout: object) -> None:
    for name, value in (("disable_distributed_parameters", undistributed), ("distribute_within_nodes", within_nodes)):
        if not isinstance(value, bool):
            raise ValueError(f"{name}={value!r} must be true or false; pass lr and the other options by keyword")
    if undistributed and within_nodes:
        raise ValueError("disable_distributed_parameters contradicts distribute_within_nodes; drop one of the two")
    # NeMo's hooks wait this long for a lock. Ours take none, so any limit is kept.
    if lock_timeout is not None and not (isinstance(lock_timeout, Real) and 0 <= float(lock_timeout) <= math.inf):
        raise ValueError(f"lock_timeout={lock_timeout!r} must be a number of seconds")


def _from_yaml(options: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {name: _plain(value) for name, value in options.items()}
    for name in _DTYPE_OPTIONS:
        if isinstance(text := parsed.get(name), str):
            bare = text.strip().lower().removeprefix("torch.")
            parsed[name] = getattr(torch, _DTYPE_ALIASES.get(bare, bare), None)
            if not isinstance(parsed[name], torch.dtype):
                raise ValueError(f"{name}={text!r} is not a dtype; use fp32, bf16 or fp16")
    if type(seconds := parsed.get("checkpoint_timeout")) in (int, float):
        parsed["checkpoint_timeout"] = timedelta(seconds=seconds)  # type: ignore[arg-type]
    return parsed


def _plain(value: Any) -> Any:
    """OmegaConf's lists would end up in checkpoints, which then no longer load with `weights_only`."""
    return tuple(value) if type(value).__name__ == "ListConfig" else value


def _as_lists(params: Any) -> Any:
    """The same parameters or groups, without iterators, so that they can be read twice."""
    if isinstance(params, Iterator):
        params = list(params)
    for group in params if isinstance(params, list | tuple) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return params


def _is_before_fit(params: Any) -> bool:
    """Whether these parameters belong to a `ModelPT` whose trainer has several ranks, which have yet to start.

    NeMo's fine-tuning scripts build an optimizer then, to store the config. `trainer.fit()` builds the one that it
    uses. NeMo does not pass the model to an optimizer, so it has to be searched for.
    """
    if (nemo := sys.modules.get("nemo.core")) is None:
        return False
    modules = (module for root in Models().roots(tree_leaves(params)) for module in root.modules())
    trainers = (module._trainer for module in modules if isinstance(module, nemo.ModelPT))
    return any(trainer is not None and trainer.world_size > 1 for trainer in trainers)


def _register() -> None:
    from nemo.core.config import OptimizerParams
    from nemo.core.optim import optimizers

    if _NAME in optimizers.AVAILABLE_OPTIMIZERS:  # NeMo's own, when Apex is installed
        optimizers.AVAILABLE_OPTIMIZERS[_NAME] = MegatronDistributedFusedAdam
    else:
        optimizers.register_optimizer(_NAME, MegatronDistributedFusedAdam, OptimizerParams)


if importlib.util.find_spec("nemo") is not None:
    _register()
