"""`grad_mode="sharded"` under a DistributedDataParallel wrapper: the optimizer reduces in the wrapper's place.

Note [Taking over]
------------------
Whichever of the two is built second causes the takeover, so no forward runs with the wrapper's buckets. As under DDP, a
backward is reduced only if a forward outside the wrapper's `no_sync()` has announced it. The wrapper's parameters that
no sharded optimizer holds become companions (Note [Companions]) of the first one. When the last has gone, or has found
another optimizer stepping its parameters, the wrapper's next forward builds a real reducer again.

A DDP forward outside `no_sync()` marks its wrapper as needing reduction. A backward clears only the marks of the
wrappers that it reached, so two wrappers can run separate backward passes. A forward under `no_sync()` clears the rest.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, cast

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._platform import ddp_reducer, discovery, torch_private
from .._platform.ddp_reducer import StandIn
from ..domain import Domain
from ..errors import logger
from ..models import Models
from ..runtime.coordinator import Watcher, members
from ..runtime.whole import describe_companions
from . import wrappers as ddp


class Owner(Protocol):
    def follow_syncing(self) -> None: ...
    def review_companions(self) -> None: ...


class Takeover(Watcher):
    def __init__(self, domain: Domain, ranks: Sequence[int], owner: Owner) -> None:
        self.is_waiting = False  # whether it would take a wrapper that is built now
        self._domain = domain
        self._ranks = ranks
        self._owner = weakref.proxy(owner)
        self._stand_ins: list[StandIn] = []
        self._announced: set[StandIn] = set()  # since the last backward that was reduced
        self._left_open: set[StandIn] = set()  # announced before that one, which did not reach them

    @property
    def has_wrapper(self) -> bool:
        return bool(self._stand_ins)

    @property
    def expects_backward(self) -> bool:
        return bool(self._announced or self._left_open)

    def start(self) -> None:
        """Take the wrappers that exist, and from now on each new one."""
        for wrapper in self._domain.models.wrappers(info.param for info in self._domain.infos):
            self._check(wrapper)
            self._inherit(ddp_reducer.replace_reducer(wrapper))
        ddp_reducer.report_new_wrappers(_on_new_wrapper)
        self.is_waiting = True

    def stop(self) -> None:
        self.is_waiting = False
        stand_ins, self._stand_ins = self._stand_ins, []
        self._announced, self._left_open = set(), set()
        for stand_in in stand_ins:
            stand_in.heirs = [reference for reference in stand_in.heirs if reference() is not self]
            for heir in stand_in.live_heirs():
                heir.review()

    def other_parameters(self) -> list[Tensor]:
        """Those of the wrappers that no sharded optimizer holds, if it falls to this one to reduce them."""
        others: list[Tensor] = []
        for stand_in in self._stand_ins:
            heirs = cast("list[Takeover]", stand_in.live_heirs())
            if heirs[0] is self:
                sharded = {key for heir in heirs for key in heir._domain.row_of}
                others += [param for param in stand_in.reduced_parameters if id(param) not in sharded]
        return others

    def expect_backward(self, stand_in: StandIn) -> None:
        self._announced.add(stand_in)
        self._owner.follow_syncing()

    def expect_accumulation(self) -> None:
        self._left_open = set()
        self._owner.follow_syncing()

    def after_backward(self, reached: Callable[[], Iterable[Tensor]]) -> None:
        expected, self._announced = self._announced | self._left_open, set()
        self._left_open = {each for each in expected if each.parameter_ids.isdisjoint(map(id, reached()))}
        self._owner.follow_syncing()

    def review(self) -> None:
        self._owner.review_companions()

    def _concerns(self, wrapper: DistributedDataParallel) -> bool:
        return not self._domain.row_of.keys().isdisjoint(map(id, torch_private.ddp_parameters(wrapper)))

    def _check(self, wrapper: DistributedDataParallel) -> None:
        ddp.check_groups([wrapper], self._ranks)
        _check(wrapper, [info.param for info in self._domain.infos], self._domain.options.average_grad_sync)

    def _inherit(self, stand_in: StandIn) -> None:
        if stand_in not in self._stand_ins:
            self._stand_ins.append(stand_in)
            stand_in.heirs.append(weakref.ref(self))
            logger.info("wrapper: this optimizer reduces in place of DistributedDataParallel, which has no buckets")
        for heir in stand_in.live_heirs():
            heir.review()
        self._owner.follow_syncing()


def check_takeover_of(models: Models, ours: Sequence[Tensor], averages: bool) -> None:
    """For the optimizer's constructor, before it has changed anything."""
    for wrapper in models.wrappers(ours):
        _check(wrapper, ours, averages)


def _check(wrapper: DistributedDataParallel, ours: Sequence[Tensor], averages: bool) -> None:
    if not averages:
        raise ValueError(ddp.SUM_UNDER_DDP)
    ddp_reducer.check(wrapper, ours)
    describe_companions([param for param in torch_private.ddp_parameters(wrapper) if param.requires_grad])


def _on_new_wrapper(wrapper: DistributedDataParallel) -> None:
    def waiting() -> list[Takeover]:
        takeovers = (each for member in members() for each in member.watchers if isinstance(each, Takeover))
        return [each for each in takeovers if each.is_waiting and each._concerns(wrapper)]

    def heirs() -> list[Takeover]:
        found = waiting()
        for each in found:
            each._check(wrapper)
        return found

    def take(install: Callable[[], StandIn]) -> bool:
        found = heirs()
        for each in found:
            each._inherit(install())
        return bool(found)

    # An optimizer that the script has dropped may linger in a reference cycle, and for longer on some ranks.
    if discovery.still_in_use(lambda: [None for _ in waiting()]) and heirs():
        ddp_reducer.instead_of_reducer(wrapper, take)
