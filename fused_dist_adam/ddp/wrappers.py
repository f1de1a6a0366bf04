"""Gradients that a DistributedDataParallel wrapper reduces."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._platform import torch_private
from .._platform.cuda import is_asynchronous
from ..comm.pending import note_foreign_wait
from ..domain import Domain
from ..errors import Problem
from ..gradients.base import Ready
from ..gradients.plain import PlainGradients
from ..runtime.hooks import Waiter, at_end_of_backward

SUM_UNDER_DDP = "average_grad_sync=False asks for a sum, but DistributedDataParallel averages; drop one"


def check_groups(wrappers: Sequence[DistributedDataParallel], ranks: Sequence[int]) -> None:
    for wrapper in wrappers:
        theirs = dist.get_process_group_ranks(wrapper.process_group)
        if sorted(theirs) != sorted(ranks):
            raise ValueError(
                f"DistributedDataParallel reduces these parameters over ranks {theirs}, but the optimizer shards them "
                f"over ranks {sorted(ranks)}. Pass the wrapper's group to the optimizer as process_group"
            )


def check_covered(wrappers: Sequence[DistributedDataParallel], listed: Sequence[Tensor]) -> None:
    """When wrappers reduce the gradients, they must also reduce those that `also_reduce` lists."""
    covered = {id(param) for ddp in wrappers for param in torch_private.ddp_reduced_parameters(ddp)} if listed else ()
    for index, param in enumerate(listed):
        if param.requires_grad and id(param) not in covered:
            raise RuntimeError(
                f"DistributedDataParallel reduces the gradients here, but not that of also_reduce[{index}]. Put that "
                'parameter into the wrapped model, or pass grad_mode="sharded"'
            )


class DdpGradients(PlainGradients):
    """Plain gradients, with a check that the wrappers have really reduced each of them."""

    def __init__(self, domain: Domain, wrappers: Sequence[DistributedDataParallel]) -> None:
        super().__init__(domain)
        self._watch(wrappers)
        self._waiter: Callable[[], Waiter | None] = lambda: None
        self._backwards = 0  # since the last step

    def on_gradient(self, row: int) -> None:
        if self._waiter() is None:
            at_end_of_backward(waiter := Waiter(self._before_ddp_waits, position=0))
            self._waiter = weakref.ref(waiter)
            self._backwards += 1

    def count_launches(self) -> tuple[int, int]:
        """On a GPU, DDP's all-reduces do not block the host, so a rank's next step would meet the others' last.

        Neither count is proof alone: ranks may accumulate over unequal numbers of passes, and gloo counts sends too.
        """
        if not is_asynchronous(self.domain.device):
            return 0, 0
        return self._backwards, sum(torch_private.collectives_launched(each.process_group) for each in self._wrappers)

    def after_step(self) -> None:
        super().after_step()
        self._backwards = 0

    def _before_ddp_waits(self, waiter: Waiter) -> None:
        """Record DDP's wait for its all-reduces, so that a report on a stall can name it.

        DDP waits in an end-of-backward callback of its own. Callbacks that are queued now run after that one.
        """
        topology = self.domain.topology
        torch_private.at_end_of_backward(note_foreign_wait("all-reduce", "DistributedDataParallel", topology.groups[0]))
        torch_private.at_end_of_backward(topology.count_backward)

    def collect(self) -> Ready:
        ready = super().collect()
        if self._uncovered(ready) is not None:  # the script may have wrapped the model again
            self._watch(self.domain.models.wrappers(info.param for info in self.domain.infos))
        row = self._uncovered(ready)
        if row is not None:
            return ready._replace(problem=Problem.UNREDUCED_BY_DDP.code(row))
        if any(map(torch_private.ddp_is_joining, self._wrappers)):
            # A rank that has already stopped would never join the exchange of problems.
            raise RuntimeError(Problem.JOINING.value)
        return ready

    def _watch(self, wrappers: Sequence[DistributedDataParallel]) -> None:
        self._wrappers = weakref.WeakSet(wrappers)
        self._count = len(wrappers)
        self._covered = {id(param) for ddp in wrappers for param in torch_private.ddp_reduced_parameters(ddp)}

    def _uncovered(self, ready: Ready) -> int | None:
        covered = self._covered if len(self._wrappers) == self._count else set()
        rows = (info.row for info in self.domain.infos if ready.has_grad[info.row] and id(info.param) not in covered)
        return next((row for row in rows if self.domain.infos[row].home.is_reduced), None)
