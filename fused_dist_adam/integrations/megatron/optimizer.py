"""Megatron's optimizer interface."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig
from megatron.core.optimizer import optimizer as megatron
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor

from ...comm.topology import Topology
from .checkpoint import CheckpointedOptimizer
from .local import LocalAdam
from .shards import Owned, Shards

_RAW_GRADIENTS = (
    "this optimizer's gradients keep their loss scale and include duplicates, so their norm would be wrong. Call "
    "get_grad_norm(), and do not put the optimizer in a ChainedOptimizer with others"
)

_Outcome = tuple[bool, float | None, float | None]
_SEPARATE = getattr(megatron, "SEPARATE_GRAD_NORM_GROUPS", ())  # names of parameters that are clipped on their own


class ShardedAdam(CheckpointedOptimizer):
    """Gradients are only read: the loss scale and the clip factor are applied inside the update kernel."""

    is_stub_optimizer = False  # a rank with nothing to update still takes part in norms and checkpoints

    def __init__(self, adam: LocalAdam, config: OptimizerConfig, shards: Shards, statistics: Statistics) -> None:
        super().__init__(adam, config, shards, statistics.ranks)
        self.model_chunks = shards.chunks
        self.grad_stats_parallel_group = statistics.group
        self.grad_norms_by_group: dict[str, float] = {}
        self._statistics = statistics
        self._one = torch.ones(1, device=adam.device)
        self._inverse_scale = self._one
        self._norms: list[float] | None = None  # of the gradients that are prepared
        self._factors: list[float] = []
        for index, chunk in enumerate(shards.chunks):
            chunk.overlap_param_gather_with_optimizer_step = (
                config.overlap_param_gather_with_optimizer_step and not index
            )

    @torch.no_grad()
    def step(self) -> _Outcome:
        if self.prepare_grads():
            return False, None, None
        norm = self.clip_grad_norm(self.config.clip_grad)
        zeros = self.count_zeros() if self.config.log_num_zeros_in_grad else None
        if norm > getattr(self.config, "grad_norm_skip_threshold", math.inf):
            self._norms = None
            return False, norm, zeros
        return self.step_with_ready_grads(), norm, zeros

    def prepare_grads(self) -> bool:
        """Take the norms, which also show an overflow, and adjust the loss scale. Returns whether to skip the step."""
        self._shards.check()
        self._inverse_scale = self._one if self.grad_scaler is None else self.grad_scaler.inv_scale
        with self._timed("optimizer-clip-main-grad"):
            norms = self._take_norms(self._inverse_scale)
        overflow = self.grad_scaler is not None and not all(map(math.isfinite, norms))
        if self.grad_scaler is not None:
            self.grad_scaler.update(overflow)
        self._norms, self._factors = None if overflow else norms, [1.0] * len(norms)
        return overflow

    def get_grad_norm(self) -> float:
        if self._norms is None:
            return self._take_norms(self.get_loss_scale().reciprocal())[0]
        return self._norms[0] * self._factors[0]

    def clip_grad_norm(self, clip_grad: float) -> float:
        norms = [norm * factor for norm, factor in zip(self._prepared("clip_grad_norm"), self._factors, strict=True)]
        self.grad_norms_by_group = dict(zip(self._statistics.clip_names[1:], norms[1:], strict=True))
        if clip_grad > 0:
            self._factors = [f * min(1.0, clip_grad / (n + 1e-6)) for f, n in zip(self._factors, norms, strict=True)]
        return norms[0]

    def get_main_grads_for_grad_norm(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_RAW_GRADIENTS)

    get_grads_for_grad_norm = get_main_grads_for_grad_norm  # its name in later versions
    get_dsa_split_grad_norms = get_main_grads_for_grad_norm  # the inherited one would take the norms of such gradients

    def count_zeros(self) -> float:
        with self._timed("optimizer-count-zeros"):
            return self._statistics.zeros(self.optimizer.gradients())

    @torch.no_grad()
    def step_with_ready_grads(self) -> bool:
        self._prepared("step_with_ready_grads")
        self._norms = None
        with self._timed("optimizer-inner-step"):
            first = self.model_chunks[0]
            if first.overlap_param_gather_with_optimizer_step:
                self._update(range(1))
                first.start_param_sync(force_dispatch=True)
                self._update(range(1, len(self.model_chunks)))
            else:
                self._update(range(len(self.model_chunks)))
        self._steps += 1
        with self._timed("params-all-gather"):
            self._shards.after_update()
        return True

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The gradients belong to Megatron's DDP, whose `zero_grad_buffer` clears them."""
        self._norms = None

    def get_loss_scale(self) -> Tensor:
        return self._one if self.grad_scaler is None else self.grad_scaler.scale

    def offload_to_cpu(self) -> NoReturn:
        raise NotImplementedError("offload_to_cpu is not supported: the kernels keep the addresses of the state")

    def restore_from_cpu(self) -> NoReturn:
        raise NotImplementedError("restore_from_cpu is not supported: the state never leaves its device")

    def _take_norms(self, inverse_scale: Tensor) -> list[float]:
        return self._statistics.norms(self.optimizer.squared_norms() * inverse_scale.double().square())

    def _prepared(self, caller: str) -> list[float]:
        if self._norms is None:
            raise RuntimeError(f"{caller} needs a prepare_grads() that found no overflow; step() does all of it")
        return self._norms

    def _update(self, chunks: range) -> None:
        for clip, factor in enumerate(self._factors):
            parts = zip(self._shards.owned, self._statistics.clip_of, strict=True)
            self.optimizer.update(
                [of == clip and part.chunk in chunks for part, of in parts], self._inverse_scale * factor
            )

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        timer = None if self.config.timers is None else self.config.timers(name, log_level=1)
        if timer is not None:
            timer.start(barrier=self.config.barrier_with_L1_time)
        yield
        if timer is not None:
            timer.stop()


class Chain(ChainedOptimizer):
    """Scripts expect a `ChainedOptimizer`. Its own methods would scale the gradients in a further pass."""

    def step(self) -> _Outcome:
        return self._only.step()

    def step_with_ready_grads(self) -> bool:
        return self._only.step_with_ready_grads()

    def clip_grad_norm(self, clip_grad: float) -> float:
        return self._only.clip_grad_norm(clip_grad)

    def get_main_grads_for_grad_norm(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_RAW_GRADIENTS)

    get_grads_for_grad_norm = get_main_grads_for_grad_norm

    def count_zeros(self) -> float:
        return self._only.count_zeros()

    def reload_model_params(self, state_dict: Mapping[str, Any] | None = None) -> None:
        self._only.reload_model_params(state_dict)

    @property
    def grad_norms_by_group(self) -> dict[str, float]:
        return self._only.grad_norms_by_group

    @property
    def _only(self) -> ShardedAdam:
        only: ShardedAdam = self.chained_optimizers[0]
        return only


class Statistics:
    """Norms and counts of zeros over the whole model, in which every element counts once."""

    def __init__(
        self, owned: Sequence[Owned], device: torch.device, groups: Mapping[str, Any], chunk: Any, pg_collection: Any
    ) -> None:
        # Each of Megatron's own optimizer instances has its own such group, so every replica counts its fragments. The
        # replicas that `distributed_size` makes are all in one group, so only the first of them counts.
        self.group = groups["intra_dist_opt_group"]
        self.ranks = Topology(whole_group=self.group)
        if self.group is None:
            self.ranks = Topology(groups["dp_cp_group"], groups["mp_group"])
        every_replica_counts = chunk.ddp_config.num_distributed_optimizer_instances > 1
        tensor_groups = _tensor_groups(chunk, pg_collection)
        self._counted = [
            (every_replica_counts or part.replica == 0)
            and param_is_not_shared(part.param)
            and param_is_not_tensor_parallel_duplicate(part.param, **tensor_groups)
            for part in owned
        ]
        names = [(_SEPARATE and getattr(part.param, "grad_norm_group", None)) or "" for part in owned]
        self.clip_names: list[str] = sorted({""}.union(*self.ranks.gather_objects(set(names))))  # "" is all the rest
        self.clip_of = [self.clip_names.index(name) for name in names]
        mask = [
            [counted and clip == index for counted, clip in zip(self._counted, self.clip_of, strict=True)]
            for index in range(len(self.clip_names))
        ]
        self._mask = torch.tensor(mask, dtype=torch.float64, device=device)

    def norms(self, squares: Tensor) -> list[float]:
        """One norm for each of `clip_names`. Zero times inf is NaN, so an overflow in a duplicate shows as well."""
        totals = (self._mask * squares).sum(dim=1).float()
        self.ranks.all_reduce(totals, torch.distributed.ReduceOp.SUM, "the norm of the gradients")
        return [total**0.5 for total in totals.tolist()]

    def zeros(self, grads: Sequence[Tensor]) -> float:
        total = torch.zeros((), dtype=torch.int64, device=self._mask.device)
        for grad, counted in zip(grads, self._counted, strict=True):
            if counted:
                total += grad.numel() - torch.count_nonzero(grad)
        total = total.float()
        self.ranks.all_reduce(total, torch.distributed.ReduceOp.SUM, "the count of zeros")
        return total.item()


def _tensor_groups(chunk: Any, pg_collection: Any) -> dict[str, Any]:
    groups = {"tp_group": chunk.tp_group}
    if "expert_tp_group" in inspect.signature(param_is_not_tensor_parallel_duplicate).parameters:
        groups["expert_tp_group"] = (
            parallel_state.get_expert_tensor_parallel_group(check_initialized=False)
            if pg_collection is None
            else getattr(pg_collection, "expt_tp", None)
        )
    return groups
