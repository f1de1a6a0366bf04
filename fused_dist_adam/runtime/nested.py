"""One norm over two optimizers, where the second trains experts on fewer ranks than the first.

That optimizer knows nothing of the other experts. But a script that takes one norm of both optimizers' gradients, as
`clip_grad_norm_` does, needs the same number on all ranks of the first. So this one use of a handle communicates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..domain import Domain
from ..gradients.norms import combine
from .coordinator import members

_LABEL = "the norm over two optimizers"


def join_norms(wide: Domain, tensors: Sequence[Tensor], norms: dict[int, Tensor], ord: float) -> bool:
    """Extend the `norms` of such gradients, by position in `tensors`, to all ranks. Returns whether there are any."""
    ranks = set(wide.ranks)
    nested = [each for each in members() if each.domain.ranks_were_given and set(each.domain.ranks) < ranks]
    infos = [(info, len(each.domain.ranks)) for each in nested if each.superseded is None for info in each.domain.infos]
    rows = {id(info.param.grad): row for row, (info, _) in enumerate(infos) if info.param.grad is not None}
    if not (found := {position: rows[id(tensor)] for position, tensor in enumerate(tensors) if id(tensor) in rows}):
        return False
    counts = np.array([len(infos), -len(infos)], np.int32)
    wide.hosts.maximum(counts, _LABEL)
    if counts.sum():
        raise RuntimeError(
            "this norm covers optimizers on fewer ranks, which have different numbers of parameters, so it cannot be "
            "the same on all ranks. Take the norm of each optimizer's gradients apart"
        )
    zero = torch.zeros((), dtype=torch.float64, device=wide.device)
    values = [zero] * len(infos)
    for position, row in found.items():
        values[row] = norms[position].to(zero)
    own = torch.stack(values)
    statistics = torch.stack([own.square() / own.new_tensor([copies for _, copies in infos]), own])
    combine(statistics, wide.topology.groups)
    joined = (statistics[1] if ord == math.inf else statistics[0].sqrt()).unbind()
    norms.update({position: joined[row].to(norms[position]) for position, row in found.items()})
    return True
