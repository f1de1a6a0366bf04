"""Norms and counts of zeros over the whole model, in which every element counts once."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import optimizer as megatron
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor

from ...comm.topology import Topology
from .shards import Owned

_SEPARATE = getattr(megatron, "SEPARATE_GRAD_NORM_GROUPS", ())  # names of parameters that are clipped on their own


class Statistics:
    def __init__(
        self, owned: Sequence[Owned], device: torch.device, groups: Mapping[str, Any], chunk: Any, pg_collection: Any
    ) -> None:
        # Megatron's own instances each have such a group. Ours share one, and only the first counts.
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
