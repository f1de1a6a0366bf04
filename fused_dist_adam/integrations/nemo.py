"""NeMo's `distributed_fused_adam`. Importing this module registers it. See docs/nemo.md."""

from __future__ import annotations

import importlib.util
import itertools
import math
import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_leaves

from ..comm.groups import GroupArguments, copy_of_world, cut, group_of_one, new_shard_groups
from ..comm.poll import ask_whole_job
from ..models import Models
from ..optim.distributed import DistributedFusedAdam
from ..options import read_numbers

__all__ = ["MegatronDistributedFusedAdam", "create_distribute_within_nodes_pgs", "create_distributed_pgs"]

_NAME = "distributed_fused_adam"
_returned: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()  # by `create_distributed_pgs`


class MegatronDistributedFusedAdam(DistributedFusedAdam):
    """`DistributedFusedAdam` with NeMo's options.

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
        distributed_size, lock_timeout = read_numbers(distributed_size), read_numbers(lock_timeout)
        given = GroupArguments(**{name: options.get(name) for name in GroupArguments.__dataclass_fields__})
        megatron = _model_parallel_state() if not given.given or _are_ours(given) else None
        whole = None  # Megatron's data-parallel group, unless the script has passed groups
        if megatron is not None:
            self._model_parallel = megatron.get_model_parallel_group()
            whole = None if given.given else megatron.get_data_parallel_group(with_context_parallel=True)
        ranks = (given if whole is None else GroupArguments(whole)).participants()
        everyone = ranks if megatron is None else GroupArguments().participants()
        nodes = ranks.gather_objects(_this_node())
        with everyone.raising_together():
            _check_options(disable_distributed_parameters, distribute_within_nodes, lock_timeout)
            if _parallel_state() is not None and _are_ours(given):
                _check_data_parallel(given, _parallel_state())
            params = _as_lists(params)
            if not dist.is_initialized() and _is_before_fit(params):
                self._is_placeholder, distributed_size = True, None
            else:
                distributed_size = _size(
                    distributed_size, disable_distributed_parameters, distribute_within_nodes, nodes
                )
        if whole is not None and dist.is_initialized():
            new_shard_groups(whole, distributed_size)  # while all ranks of the job take part; the base class finds them
            options["process_group"] = whole
        super().__init__(params, distributed_size=distributed_size, **options)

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
        if vars(self).pop("_has_model_parallel", False) and (megatron := _model_parallel_state()) is not None:
            self._model_parallel = megatron.get_model_parallel_group()

    def _check_arguments(self) -> None:
        if _parallel_state() is not None:
            for param in self.parameters():
                if hasattr(param, "main_grad") or not getattr(param, "allreduce", True):
                    raise ValueError(
                        "the model has experts or is wrapped in Megatron's DDP, which reduces gradients in its own "
                        "way; use fused_dist_adam.integrations.megatron.get_megatron_optimizer"
                    )

    def _norm(self, rows: Sequence[int], norm_type: float, across: ProcessGroup | None) -> Tensor:
        across = self._model_parallel if across is None else across
        if across is not None and (megatron := _model_parallel_state()) is not None:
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
        implied = _ranks_per_node(nodes, "distribute_within_nodes=True", "pass distributed_size")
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


def create_distributed_pgs(*, distributed_size: int) -> dict[str, Any]:
    """Cut the data-parallel ranks into shard groups. Every rank of the job calls this, after Megatron's set-up if any.

    Calls with the same size return the same groups, which any number of optimizers may share.

    SHARP serves only the first NCCL communicator of a job, so NeMo's scripts create the groups early and run their
    first collective on one of them. This function therefore runs none, and the ranks agree through the store.

    Args:
        distributed_size: How many consecutive data-parallel ranks share one copy of the optimizer's state.

    Returns:
        This rank's `distributed_process_group` and `redundant_process_group`, and its place among the data-parallel
        ranks: `rank` of `world_size`, which is `device_id` of `devices` in shard group `node_id` of `nodes`.
    """
    whole = _data_parallel_group("create_distributed_pgs")
    is_valid = type(distributed_size) is int and distributed_size > 0
    for invalid in filter(None, ask_whole_job(None if is_valid else repr(distributed_size))):
        raise ValueError(f"distributed_size={invalid} must be a positive integer")
    parent = copy_of_world(ask_whole_job) if whole is dist.group.WORLD else whole
    shard, replica = cut(parent, distributed_size, ask_whole_job)
    alone = group_of_one(shard is None or replica is None, ask_whole_job)
    shard, replica = shard or alone, replica or alone
    assert shard is not None and replica is not None
    _returned.update((shard, replica))
    return {
        "world_size": whole.size(),
        "rank": whole.rank(),
        "devices": shard.size(),
        "nodes": replica.size(),
        "node_id": replica.rank(),
        "device_id": shard.rank(),
        "distributed_process_group": shard,
        "redundant_process_group": replica,
    }


def create_distribute_within_nodes_pgs() -> dict[str, Any]:
    """`create_distributed_pgs` with one shard group for the data-parallel ranks of each node."""
    whole = _data_parallel_group("create_distribute_within_nodes_pgs")
    first = dist.get_global_rank(whole, 0)  # names this rank's data-parallel group
    places = sorted(ask_whole_job([first, whole.rank(), _this_node()]))
    sizes = {
        name: _ranks_per_node(
            [tuple(node) for *_, node in members], "create_distribute_within_nodes_pgs()", "call create_distributed_pgs"
        )
        for name, members in itertools.groupby(places, lambda place: place[0])
    }
    return create_distributed_pgs(distributed_size=sizes[first])


def _are_ours(given: GroupArguments) -> bool:
    """Whether the shard and replica groups came from `create_distributed_pgs`."""
    return given.distributed_process_group in _returned and given.redundant_process_group in _returned


def _check_data_parallel(given: GroupArguments, megatron: Any) -> None:
    """Groups that were cut before Megatron's latest set-up may miss ranks, or join different parts of the model."""
    ranks = dist.get_process_group_ranks(megatron.get_data_parallel_group(with_context_parallel=True))
    shard, replica = map(dist.get_process_group_ranks, (given.distributed_process_group, given.redundant_process_group))
    if len(shard) * len(replica) != len(ranks) or not {*shard, *replica} <= set(ranks):
        raise ValueError(
            f"the groups {shard} and {replica} were not cut from Megatron's data-parallel ranks {ranks}; call "
            "create_distributed_pgs after initialize_model_parallel"
        )


def _parallel_state() -> Any:
    """Megatron's parallel state, if it is initialized."""
    module = sys.modules.get("megatron.core.parallel_state")  # slow to import, and loaded if it is in use
    return module if module is not None and module.is_initialized() else None


def _model_parallel_state() -> Any:
    """Megatron's parallel state, if its data-parallel group is smaller than the job."""
    state = _parallel_state()
    return state if state is not None and state.get_model_parallel_group().size() > 1 else None


def _this_node() -> tuple[object, ...]:
    """This rank's host. Launchers that share one, as containers on its network do, count as a node each."""
    per_launcher = os.environ.get("LOCAL_WORLD_SIZE", "")
    launcher = None
    if dist.is_initialized() and per_launcher.isdigit() and int(per_launcher):
        launcher = dist.get_rank() // int(per_launcher)
    return socket.gethostname(), os.environ.get("GROUP_RANK"), launcher


def _ranks_per_node(nodes: Sequence[object], asker: str, fix: str) -> int:
    """`nodes` holds `_this_node()` of each data-parallel rank. `asker` and `fix` are for the error."""
    counts = [len(list(run)) for _, run in itertools.groupby(nodes)]
    if len(set(counts)) > 1 or len(counts) > len(set(nodes)):
        raise ValueError(
            f"{asker} needs equally many consecutive data-parallel ranks on each node, but they come in runs of "
            f"{counts} on {len(set(nodes))} nodes; {fix} instead"
        )
    return counts[0]


def _data_parallel_group(caller: str) -> ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError(f"{caller} needs the ranks; call torch.distributed.init_process_group first")
    if (megatron := _model_parallel_state()) is not None:
        group: ProcessGroup = megatron.get_data_parallel_group(with_context_parallel=True)
        return group
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _register() -> None:
    from nemo.core.config import OptimizerParams
    from nemo.core.optim import optimizers

    if _NAME in optimizers.AVAILABLE_OPTIMIZERS:  # NeMo's own, when Apex is installed
        optimizers.AVAILABLE_OPTIMIZERS[_NAME] = MegatronDistributedFusedAdam
    else:
        optimizers.register_optimizer(_NAME, MegatronDistributedFusedAdam, OptimizerParams)


if importlib.util.find_spec("nemo") is not None:
    _register()
