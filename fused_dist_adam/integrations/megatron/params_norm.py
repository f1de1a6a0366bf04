"""`--log-params-norm` without an fp32 copy of the model.

Megatron takes the norm over each parameter's `main_param`, its fp32 master weight, and converts a bf16 parameter that
has none. Ours have none, since a master is not stored whole. But a norm of norms is the norm of all elements. So during
the call, `main_param` holds just the norm of this rank's fragments, and Megatron still decides what is a duplicate and
over which groups to sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .shards import shards_of


def without_fp32_copy(calc_params_l2_norm: Callable[..., float]) -> Callable[..., float]:
    if hasattr(calc_params_l2_norm, "lends_norms"):  # wrapped before
        return calc_params_l2_norm

    @functools.wraps(calc_params_l2_norm)
    def calculate(model: Any, *args: Any, **kwargs: Any) -> float:
        lent = _lend_norms(model if isinstance(model, list) else [model])
        try:
            return calc_params_l2_norm(model, *args, **kwargs)
        finally:
            for param in lent:  # other parts of Megatron would take them for the master weights
                del param.main_param, param.main_param_sharded

    vars(calculate)["lends_norms"] = True
    return calculate


@torch.no_grad()
def _lend_norms(chunks: Sequence[Any]) -> list[Any]:
    """Returns the parameters that were given a `main_param`."""
    if (shards := shards_of(chunks[0])) is None:
        return []
    # With overlap_param_gather, only a rank's own fragments are up to date: the next forward gathers the rest.
    counted: dict[Tensor, list[Tensor]] = {}
    for part in shards.owned:
        if part.replica == 0:
            counted.setdefault(part.param, []).append(part.weight)
    params = dict.fromkeys(param for chunk in chunks for param in chunk.parameters())
    lent = [param for param in params if not hasattr(param, "main_param")]
    for param in lent:
        param.main_param_sharded = param in shards.names  # a frozen parameter is whole on every rank
        weights = counted.get(param, []) if param.main_param_sharded else [param]
        param.main_param = _norm(weights) if weights else None
    return lent


def _norm(weights: Sequence[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(weight, dtype=torch.float32) for weight in weights]
    return torch.linalg.vector_norm(torch.stack(norms), dim=0, keepdim=True)
