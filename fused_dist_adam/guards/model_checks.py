"""Mistakes that only the model reveals."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .._platform.cuda import is_asynchronous, is_capturing
from ..comm import mesh
from ..comm.topology import Topology
from ..domain import Domain
from ..errors import Problem, Warnings
from ..gradients.base import Gradients, Ready
from ..models import Models
from ..runtime.coordinator import members
from ..state.param_info import ParamInfo

_TOLERANCE = 1e-2  # of a squared norm


def check_order(everyone: Topology, models: Models, infos: Sequence[ParamInfo]) -> None:
    """Parameters pair up by position, and shapes alone do not tell two layers apart. It is collective."""
    params = [info.param for info in infos]
    wrappers = models.wrappers(params)
    named = (
        pair for model in wrappers or models.roots(params) for pair in model.named_parameters(type(model).__name__)
    )
    name_of = {id(param): name for name, param in sorted(named, key=lambda pair: pair[0])}
    names = [info.name or name_of.get(id(info.param), "") for info in infos]
    first = everyone.broadcast_object(names)
    with everyone.raising_together():
        if names != first and (wrappers or sorted(names) == sorted(first)):
            ours, theirs = next(pair for pair in zip(names, first, strict=True) if pair[0] != pair[1])
            raise ValueError(
                f"the optimizer got {ours!r} where the first rank's got {theirs!r}. Pass the same parameters in the "
                "same order on all ranks; a set has a different order in each process"
            )


def warn_of_recurrent_layers(models: Models, infos: Sequence[ParamInfo], warnings: Warnings) -> None:
    ours = {id(info.param): info.param for info in infos if is_asynchronous(info.device) and info.param.requires_grad}
    modules = (module for root in models.roots(ours.values()) for module in root.modules()) if ours else ()
    if any(id(param) in ours for rnn in modules if isinstance(rnn, nn.RNNBase) for param in rnn.parameters()):
        warnings.once(
            "cuDNN wants the weights of an RNN, LSTM or GRU in one block, but this optimizer keeps them in its "
            "buckets. Results are right, but each forward copies them, and flatten_parameters() only adds a copy back "
            "in step(). To avoid that, give those weights to a torch.optim optimizer"
        )


def look_for_replaced(domain: Domain, ready: Ready) -> int:
    """Return a problem's code if a parameter has no gradient because the model no longer uses it."""
    if all(ready.has_grad) or domain.is_presharded:
        return 0
    trained = {key for member in members() for key in member.domain.row_of}
    row = domain.models.find_replaced([info.param for info in domain.infos], trained)
    return 0 if row is None or ready.has_grad[row] else Problem.REPLACED.code(row)


def compare_across_tensor_parallel(domain: Domain, gradients: Gradients) -> int:
    """Return a problem's code if the ranks that split the DTensors have different gradients for a plain parameter.

    Nothing averages over such an axis. The host waits for its GPU here, so this is for the first steps only.
    """
    split = [info for info in domain.infos if info.is_dtensor and not info.is_slice]
    groups = dict.fromkeys(group for info in split for group in mesh.split_groups(info.param))
    rows = [info.row for info in domain.infos if not info.is_dtensor and not info.is_slice]
    if not (groups and rows) or domain.is_presharded or is_capturing(domain.device):
        return 0
    low = high = gradients.statistics(rows)[0].cpu()
    for group in groups:
        lows, highs = zip(*Topology(group, None, group, domain.device).gather_objects((low, high)), strict=True)
        low, high = torch.stack(lows).amin(0), torch.stack(highs).amax(0)
    unequal = high - low > _TOLERANCE * (high + _TOLERANCE * high.max())  # a tiny gradient is mostly rounding
    return Problem.UNEQUAL_ACROSS.code(rows[int(unequal.nonzero()[0])]) if unequal.any() else 0
