"""Checks, before the first step, that the weights which the constructor made equal on the ranks still are.

A DDP script may load or initialize them after building its optimizer, and leave the broadcast to a wrapper that it
builds later. Without that wrapper, the first step would splice the ranks' different weights.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from torch import Tensor, nn

from .._platform.swaps import TensorRef
from ..comm.hosts import Hosts
from ..runtime.readings import sum_of


class FirstWeights:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        """All ranks pass the same, in one order."""
        self._weights = [*map(TensorRef, weights)]
        self._frozen_sums = [None if each.requires_grad else sum_of(each) for each in weights]

    def differ(self, hosts: Hosts, roots: Iterable[nn.Module], left_out: Collection[int]) -> bool:
        """It is collective, and waits for a GPU. `left_out` are ids.

        A forward may change weights by its rank's data, which DDP allows: those of an embedding with `max_norm`, or a
        frozen one such as a codebook. So a frozen weight counts only if some rank has left it unchanged.
        """
        modules = (module for root in roots for module in root.modules())
        renormed = {id(each) for module in modules if vars(module).get("max_norm") for each in module.parameters()}
        rows = np.full((len(self._weights), 3), -(2**30), np.int32)
        for row, reference, before in zip(rows, self._weights, self._frozen_sums, strict=True):
            if (weight := reference()) is not None and id(weight) not in left_out and id(weight) not in renormed:
                now = sum_of(weight)
                row[:] = now, -now, weight.requires_grad or before in (None, now)
        hosts.maximum(rows.reshape(-1), "the first weights")
        return bool(((rows[:, 0] > -rows[:, 1]) & (rows[:, 2] > 0)).any())
