"""`grad_mode="sharded"` under a DistributedDataParallel wrapper: the optimizer reduces in the wrapper's place.

Note [Taking over]
------------------
Whichever of the two is built second causes the takeover, so no forward runs with the wrapper's buckets. As under DDP, a
backward is reduced only if a forward outside the wrapper's `no_sync()` has announced it. The wrapper's parameters that
no sharded optimizer holds become companions (Note [Companions]) of the first one. When the last has gone, or has found
another optimizer stepping its parameters, the wrapper's next forward builds a real reducer again.

A DDP forward outside `no_sync()` marks each parameter of its wrapper as needing reduction. A backward clears only the
marks of those that it reached, so one forward can have several backward passes, and two wrappers separate ones. What
DDP would leave local is held back, and a step that finds such gradients raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, cast

from torch import Tensor, nn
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
    wants_sync: bool

    def follow_syncing(self) -> None: ...
    def review_companions(self) -> None: ...


class Takeover(Watcher):
    def __init__(self, domain: Domain, owner: Owner) -> None:
        self.is_waiting = False  # whether it would take a wrapper that is built now
        self._domain = domain
        self._owner = weakref.proxy(owner)
        self._stand_ins: list[StandIn] = []
        self._has_left_local = False  # the latest backward, and not because the script told the optimizer so

    @property
    def has_wrapper(self) -> bool:
        return bool(self._stand_ins)

    @property
    def expects_backward(self) -> bool:
        overrules = self._domain.options.shard_accumulation
        return any(each.expects_backward or (overrules and each.is_accumulating) for each in self._stand_ins)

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
        self._has_left_local = False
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

    def follow_wrapper(self) -> None:
        self._owner.follow_syncing()

    def before_backward(self) -> None:
        self._has_left_local = self.has_wrapper and self._owner.wants_sync and not self.expects_backward

    def partners(self) -> Iterable[Domain]:
        heirs = (heir for stand_in in self._stand_ins if stand_in.allows_unused for heir in stand_in.live_heirs())
        return [cast("Takeover", heir)._domain for heir in heirs]

    def after_backward(self, reached: Callable[[], Iterable[Tensor]]) -> None:
        for stand_in in self._stand_ins:
            stand_in.note_gradients(reached())

    def after_round(self, reached: Callable[[], Iterable[Tensor]]) -> None:
        self._has_left_local = False

    def before_implied_sync(self) -> None:
        if self._has_left_local:
            raise RuntimeError(
                "the last backward was under the wrapper's no_sync(), or did not follow a forward through the wrapper, "
                "so DistributedDataParallel would leave these gradients local. But each rank updates a part of every "
                "weight. Run that backward through the wrapper and outside no_sync(), or call optimizer.grad_sync() "
                "after it. To train on each rank apart, train a copy.deepcopy() of the wrapper's module"
            )

    def after_step(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.note_step()

    def review(self) -> None:
        self._owner.review_companions()

    def _concerns(self, wrapper: DistributedDataParallel) -> bool:
        return not self._domain.row_of.keys().isdisjoint(map(id, torch_private.ddp_parameters(wrapper)))

    def _check(self, wrapper: DistributedDataParallel) -> None:
        ddp.check_groups([wrapper], self._domain.ranks)
        _check(wrapper, self._domain.options.average_grad_sync)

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
        _check(wrapper, averages)


def _check(wrapper: DistributedDataParallel, averages: bool) -> None:
    if not averages:
        raise ValueError(ddp.SUM_UNDER_DDP)
    ddp_reducer.check(wrapper)
    describe_companions([param for param in torch_private.ddp_parameters(wrapper) if param.requires_grad])


def _on_new_wrapper(wrapper: DistributedDataParallel, module: nn.Module) -> None:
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
