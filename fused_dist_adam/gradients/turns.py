"""Keeps apart the buckets of optimizers that a script has given the same process group.

Note [Taking turns]
-------------------
A group pairs collectives by their order. Each optimizer launches its own in one order on all ranks, but how those of
two interleave depends on a rank's path through the model. So in a backward that reaches an older optimizer on one of
its groups, the newer launches nothing until the end, where optimizers finish one after another, oldest first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor

from .._platform import torch_private
from ..comm.topology import Topology
from ..errors import Warnings

_turns: weakref.WeakSet[Turn] = weakref.WeakSet()


class Turn:
    def __init__(self, topology: Topology, position: int, reduced: Callable[[], Iterable[Tensor]]) -> None:
        """`reduced` is a method. It gives the parameters for which the optimizer may now launch buckets."""
        self._groups = {topology.shard_group, topology.replica_group, topology.whole_group} - {None}
        self._position = position
        self._reduced = weakref.WeakMethod(reduced)
        self._warnings = Warnings()
        _turns.add(self)

    def comes_later(self, is_reentrant: bool) -> bool:
        """Call it in backward. Ranks need not agree on the answer, since it changes no optimizer's own order."""
        older = (turn for turn in _turns if turn._position < self._position and turn._groups & self._groups)
        params = (param for turn in older if (reduced := turn._reduced()) for param in reduced() if param.requires_grad)
        if not any(is_reentrant or torch_private.will_get_gradients([param])[0] for param in params):
            return False
        self._warnings.once(
            "two optimizers were given the same process group, and one backward reaches both. So the newer one keeps "
            "its gradients whole until backward ends, and reduces them without overlap. Merge the two as parameter "
            "groups, or give each process groups of its own. To accept this, pass overlap_grad_sync=False to the newer"
        )
        return True
