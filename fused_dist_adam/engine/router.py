"""Chooses who reduces an optimizer's gradients: the optimizer, a DistributedDataParallel wrapper, or the script."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._platform import ddp_reducer, discovery, torch_private
from ..ddp import wrappers as ddp
from ..ddp.takeover import Takeover
from ..domain import Domain
from ..errors import logger
from ..gradients.base import Gradients
from ..gradients.plain import PlainGradients
from ..guards.training_loop import BackwardGuard, LocalEdits
from ..runtime.coordinator import Member, is_reduced, members
from ..runtime.gather import Gathers
from ..runtime.hooks import Hooks
from ..runtime.reducer import Reducer
from ..runtime.sharded import ShardedGradients
from ..runtime.whole import WholeGradients
from ..state.param_info import ParamInfo


class Router(Member):
    """DDP may wrap the model before or after the optimizer is built, so "auto" is decided at the first gradient."""

    def __init__(self, domain: Domain, gathers: Gathers, ranks: Sequence[int], user: object) -> None:
        is_distributed = domain.topology.is_distributed
        self._mode = domain.options.grad_mode if is_distributed else "external"
        super().__init__(domain, user, may_reduce=self._mode != "external")
        self._ranks = ranks
        self._gathers = gathers
        self._gather_hooks = Hooks()
        self._plain = PlainGradients(domain)
        self._only_on_request = False  # see `reduce_only_on_request`
        self.wants_sync = True  # false inside the script's no_sync()
        self.was_handed_back = False  # another optimizer has stepped these parameters, so the wrapper reduces again
        self.before_choosing: Callable[[], None] = lambda: None
        self.also_reduce: Sequence[Tensor] = getattr(user, "_also_reduce", ()) if is_distributed else ()
        self._takeover = Takeover(domain, ranks, self) if self._mode == "sharded" else None
        self.local_edits = LocalEdits(self)
        self.watchers += filter(None, [BackwardGuard(self), self.local_edits, self._takeover])

    @property
    def has_taken_over(self) -> bool:
        """Whether it reduces in place of a wrapper. See Note [Taking over]."""
        return self._takeover is not None and self._takeover.has_wrapper

    @property
    def may_inherit_gradients(self) -> bool:
        """Whether `.grad` may be from before the takeover. Reducing such a gradient again does no harm."""
        return self.has_taken_over and isinstance(self.chosen, Reducer) and not self.chosen.was_in_a_round

    @property
    def expects_overlap(self) -> bool:
        """Whether compiling the model as one graph would cost it that. Under a wrapper, Dynamo splits the graph."""
        return self.domain.options.overlap_grad_sync and not self._only_on_request and not self.has_taken_over

    def watch(self, infos: Sequence[ParamInfo]) -> None:
        super().watch(infos)
        if self._gathers.may_outlast_step and self.domain.topology.is_distributed:
            self._gather_hooks.after_accumulating(infos, self._gathers.note_gradient)
        if self._takeover is not None:
            self._takeover.start()
        self.review_companions()
        halves = [info for info in infos if info.has_fp16_gradient]
        plain = self._mode == "full" or not self.domain.topology.is_distributed
        if halves and plain and not self.domain.models.wrappers(info.param for info in halves):  # DDP needs fp16
            for info in halves:
                info.widen_gradient()

    def drop(self) -> None:
        self._takeover = None
        super().drop()

    def decide(self) -> Gradients:
        """The mode in use. Under "auto", a stand-in that has no gradients, until some rank may have one."""
        return self.chosen or (self.so_far() if self._mode == "auto" and not self.held_back else self.choose())

    def so_far(self) -> Gradients:
        """As `decide` under "auto", in any mode. Choosing fixes the layout, and the model may yet be converted."""
        if self.chosen is None and all(info.param.grad is None for info in self.domain.infos):
            return self._plain
        return self.choose()

    def choose(self) -> Gradients:
        """Decide now, as a collective call must, in which other ranks may have gradients that this one lacks."""
        if self.chosen is None:
            self.chosen = self._new_gradients()
            logger.info('gradients: grad_mode="%s", %s', self.chosen.mode, self._who_reduces(self.chosen))
        return self.chosen

    def reclaim(self) -> None:
        """Reduce the parameters again if a newer optimizer that took them over is gone."""
        if self.has_successors and (self.chosen is None or self.chosen.mode != "external"):
            self.check_successors()
            if not self.has_successors and self._takeover is not None:
                self._takeover.start()

    def review_companions(self) -> None:
        """Call this after any change to which parameters are reduced for other optimizers."""
        wrapped = [] if self._takeover is None else self._takeover.other_parameters()
        params = {id(param): param for param in (*self.also_reduce, *wrapped) if id(param) not in self.domain.row_of}
        self.set_companions([*params.values()])
        if params or self.has_taken_over:
            _hear_of_all_steps()

    def before_step_of(self, optimizer: Optimizer) -> None:
        """Another optimizer must find whole, averaged gradients. All ranks step it, so this may communicate."""
        user = self.user()
        if self.has_successors or optimizer is user or not (self.companion_params or self.has_taken_over):
            return
        theirs = {id(param) for group in optimizer.param_groups for param in group["params"]}
        if self.has_taken_over and not theirs.isdisjoint(self.domain.row_of) and not _holds(optimizer, user):
            self._hand_back()
        elif self.chosen is not None and not theirs.isdisjoint(map(id, self.companion_params)):
            self.chosen.sync()

    def apply_clip(self) -> None:
        """Put a local optimizer's recorded clip factor into the gradients, which outlive it."""
        self._plain.apply_clip()

    def note_zeroing(self) -> None:
        super().note_zeroing()
        self.local_edits.forget_own()

    def start_over(self) -> None:
        """The buckets have changed, while there were no gradients."""
        self.chosen = None

    @contextmanager
    def not_syncing(self) -> Iterator[None]:
        """The script's `no_sync()`."""
        previous, self.wants_sync = self.wants_sync, False
        self.follow_syncing()
        try:
            yield
        finally:
            self.wants_sync = previous
            self.follow_syncing()

    def reduce_only_on_request(self) -> None:
        """From now on backward reduces nothing, and the caller asks for that when it has added its own gradients."""
        self._only_on_request = True
        self.follow_syncing()

    def follow_syncing(self) -> None:
        takeover = self._takeover
        follows_wrapper = self.has_taken_over and not self.domain.options.shard_accumulation
        is_announced = takeover is None or not follows_wrapper or takeover.expects_backward
        self.syncing = self.wants_sync and is_announced and not self._only_on_request

    def on_superseded(self) -> None:
        super().on_superseded()
        if self._takeover is not None:
            self._takeover.stop()
            self.follow_syncing()

    @torch.no_grad()
    def _hand_back(self) -> None:
        """Make the gradients whole, and from now on leave them to the wrapper, as under "auto"."""
        assert self._takeover is not None
        gradients, infos = self.choose(), self.domain.infos
        gradients.sync(assigned=self.may_inherit_gradients)
        wholes = [gradients.whole(info.row) for info in infos]
        gradients.release()
        for info, whole in zip(infos, wholes, strict=True):
            info.param.grad = None
            if info.has_fp16_gradient:
                info.param.grad_dtype = info.dtype  # DDP needs gradients of the weights' own type
            if whole is not None:
                info.param.grad = info.as_gradient(info.flatten(whole).to(info.param.grad_dtype or info.dtype))
        self._takeover.stop()
        self.watchers.remove(self._takeover)
        self._takeover, self._mode, self.chosen = None, "auto", None
        self.follow_syncing()
        self.review_companions()
        self.was_handed_back = True

    def _new_gradients(self) -> Gradients:
        domain = self.domain
        if not domain.topology.is_distributed:
            return self._plain
        self.before_choosing()
        wrappers = [] if self._mode == "external" else domain.models.wrappers(info.param for info in domain.infos)
        if self._takeover is not None:  # one that is left has not come from DDP's constructor, but from a copy
            wrappers = [wrapper for wrapper in wrappers if ddp_reducer.stand_in_of(wrapper) is None]
        ddp.check_groups(wrappers, self._ranks)
        if wrappers and self._mode != "auto":
            raise RuntimeError(
                f'grad_mode="{self._mode}" reduces gradients that DistributedDataParallel reduces too; drop one of them'
            )
        if wrappers and not domain.options.average_grad_sync:
            raise RuntimeError(ddp.SUM_UNDER_DDP)
        if wrappers:
            ddp.check_covered(wrappers, self.also_reduce)
            return ddp.DdpGradients(domain, wrappers)
        if self._mode == "external":
            return self._plain
        self._check_listed_are_free()
        return (WholeGradients if self._mode == "full" else ShardedGradients)(domain, self)

    def _check_listed_are_free(self) -> None:
        def taken() -> list[int]:
            listed = (pair for pair in enumerate(self.also_reduce) if id(pair[1]) not in self.domain.row_of)
            return [index for index, param in listed if is_reduced(param, other_than=self)]

        for index in discovery.still_in_use(taken):
            raise RuntimeError(
                f"another optimizer of this package already reduces the gradient of also_reduce[{index}]; leave it out"
            )

    def _who_reduces(self, gradients: Gradients) -> str:
        if gradients.mode != "external":
            return "reduced by this optimizer"
        if isinstance(gradients, ddp.DdpGradients):
            return "reduced by the DistributedDataParallel wrapper"
        return "reduced by the script" if self.domain.topology.is_distributed else "read in place"


@functools.cache
def _hear_of_all_steps() -> None:
    """The hook stays, since the collector could otherwise remove it while torch is going through its hooks."""
    register_optimizer_step_pre_hook(_before_step)


@torch_private.never_compiled
def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for member in members():
        if isinstance(member, Router):
            member.before_step_of(optimizer)


def _holds(optimizer: Optimizer, ours: object) -> bool:
    """Whether it holds `ours`, as a class does that makes two optimizers look like one to a trainer."""
    for value in vars(optimizer).values():
        items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]
        if any(item is ours for item in items):
            return True
    return False
