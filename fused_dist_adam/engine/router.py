"""Chooses who reduces an optimizer's gradients: the optimizer, a DistributedDataParallel wrapper, or the script."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._platform import ddp_reducer, discovery, torch_private
from ..ddp import wrappers as ddp
from ..ddp.takeover import Takeover
from ..domain import Domain
from ..errors import Problem, logger
from ..gradients.base import Gradients
from ..gradients.plain import PlainGradients
from ..guards.training_loop import BackwardGuard, LocalEdits
from ..models import tensors_of
from ..runtime.coordinator import Member, members
from ..runtime.gather import Gathers
from ..runtime.hooks import Hooks
from ..runtime.reducer import Reducer
from ..runtime.sharded import ShardedGradients
from ..runtime.whole import WholeGradients
from ..state.param_info import ParamInfo
from . import equalize, holders, rest_of_model
from .homes import give_homes
from .loss_scaling import share_overflows
from .rest_of_model import RestOfModel, Survey


class Router(Member):
    """DDP may wrap the model before or after the optimizer is built, so "auto" is decided at the first gradient."""

    def __init__(self, domain: Domain, gathers: Gathers, user: object) -> None:
        is_distributed = domain.topology.is_distributed
        self._mode = domain.options.grad_mode if is_distributed else "external"
        super().__init__(domain, user, may_reduce=self._mode != "external")
        self._gathers = gathers
        self._gather_hooks = Hooks()
        self._plain = PlainGradients(domain)
        self._only_on_request = False  # see `reduce_only_on_request`
        self.wants_sync = True  # false inside the script's no_sync()
        self.was_handed_back = False  # another optimizer has stepped these parameters, so the wrapper reduces again
        self.before_choosing: Callable[[], None] = lambda: None
        listed = getattr(user, "_also_reduce", ())
        self.also_reduce: Sequence[Tensor] = listed or () if is_distributed else ()
        self._rest = RestOfModel(self, has_list=listed is not None)
        self._has_adopted = False  # since the last step, a companion has become its own, perhaps with a gradient
        self._takeover = Takeover(domain, self) if self._mode == "sharded" else None
        self.local_edits = LocalEdits(self)
        self.watchers += filter(None, [self._takeover, BackwardGuard(self), self.local_edits, self._rest])

    @property
    def has_taken_over(self) -> bool:
        """Whether it reduces in place of a wrapper. See Note [Taking over]."""
        return self._takeover is not None and self._takeover.has_wrapper

    @property
    def may_inherit_gradients(self) -> bool:
        """Whether `.grad` may have been averaged before we took it on. Averaging it again does no harm."""
        is_new = self.has_taken_over and isinstance(self.chosen, Reducer) and not self.chosen.was_in_a_round
        return is_new or self._has_adopted

    @property
    def expects_overlap(self) -> bool:
        """Whether compiling the model as one graph would cost it that. Under a wrapper, Dynamo splits the graph."""
        return self.domain.options.overlap_grad_sync and not self._only_on_request and not self.has_taken_over

    def survey_model(self, infos: Sequence[ParamInfo]) -> Survey | None:
        """What there is to do in a wrapper's place, once it has these parameters too. It is collective."""
        params = [info.param for info in (*self.domain.infos, *infos)]
        if not self.may_reduce or self.domain.models.wrappers(params):
            return None
        return self._rest.survey(params, together=True)

    def admit(self, infos: Sequence[ParamInfo], survey: Survey | None) -> None:
        """Take on parameters that the domain has been extended by. It is collective."""
        domain = self.domain
        companions = set(map(id, self.companion_params)) - self.given_up.keys()
        self._has_adopted |= any(id(info.param) in companions and not info.is_slice for info in infos)
        if self._mode == "auto" and any(home.is_reduced for home in domain.other_homes.values()):
            # A wrapper cannot reduce experts, and its plain gradients would give each rank another norm.
            self._mode, self._takeover = "sharded", Takeover(domain, self)
            self.chosen = self.chosen if isinstance(self.chosen, Reducer) else None
            self.watchers.insert(0, self._takeover)
        if domain.topology.is_distributed:
            ddp_reducer.report_new_wrappers(_on_new_wrapper)
            share_overflows()
        if survey is not None:
            self._rest.start(survey, may_be_taken_back=True)
        self.watch(infos)
        if self.may_reduce or domain.ranks_were_given:
            taken = {*domain.row_of, *map(id, self.companion_params)}
            for other in _routers():
                if other is not self:
                    other.give_up(taken, self)

    def give_up(self, taken: set[int], newer: Router) -> None:
        """Leave these companions to another optimizer. A listed one is given up only if that one reduces it too."""
        listed = self.also_reduce if newer.may_reduce and newer.domain.ranks == self.domain.ranks else ()
        if self.may_reduce:
            for param in (*self._rest.companions, *listed):
                if id(param) in taken:
                    self.given_up[id(param)] = newer.position
            self._rest.review_buffers()

    def insisted_parameters(self) -> list[Tensor]:
        found = set(map(id, self._rest.companions))
        return [param for param in self.reduced_parameters() if id(param) not in found]

    def meet_wrapper(self, wrapper: DistributedDataParallel, module: nn.Module) -> None:
        """All ranks are building it, and it has not yet broadcast."""
        domain, wrapped = self.domain, set(map(id, module.parameters()))
        holders.check_left_alone(wrapper, (info for info in domain.infos if info.is_slice))
        if wrapped.isdisjoint(domain.row_of):
            self.given_up |= {id(param): self.position for param in self._rest.companions if id(param) in wrapped}
            return
        if ignored := self._newly_ignored([module]):
            if self.chosen is not None or not domain.state.is_blank():
                raise RuntimeError(
                    f"DistributedDataParallel ignores {ignored[0].label}, but the optimizer has already sharded its "
                    "state as that of a shared parameter. Set the ignore list before building the optimizer"
                )
            placed = domain.unplace(ignored)
            give_homes(domain, ignored, [holders.IGNORED] * len(ignored))
            domain.review_homes()
            domain.place(placed)
            self.hook(domain.infos, afresh=True)
        self._rest.stop()
        self.review_companions()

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

    def sync_for_step(self, gradients: Gradients) -> None:
        self._rest.check_first_weights()
        if self.may_inherit_gradients:
            self.before_implied_sync()
        gradients.sync(assigned=self.may_inherit_gradients)

    def after_step(self) -> None:
        self._has_adopted = False
        for watcher in self.watchers:
            watcher.after_step()

    def reclaim(self) -> None:
        """Reduce the parameters again if a newer optimizer that took them over is gone."""
        if self.has_successors and (self.chosen is None or self.chosen.mode != "external"):
            self.check_successors()
            if not self.has_successors and self._takeover is not None:
                self._takeover.start()

    def review_companions(self) -> None:
        """Call this after any change to which parameters are reduced for other optimizers."""
        wrapped = [] if self._takeover is None else self._takeover.other_parameters()
        others = (*self.also_reduce, *wrapped, *self._rest.companions)
        self.set_companions([*{id(param): param for param in others if id(param) not in self.domain.row_of}.values()])
        if self.may_reduce:
            _hear_of_all_steps()

    def before_step_of(self, optimizer: Optimizer) -> None:
        """Another optimizer must find whole, averaged gradients. All ranks step it, so this may communicate."""
        user = self.user()
        if self.has_successors or optimizer is user or not (self.companion_params or self.has_taken_over):
            return
        if self.has_lost_its_ranks:
            return
        theirs = {id(param) for group in optimizer.param_groups for param in group["params"]}
        if self.has_taken_over and not theirs.isdisjoint(self.domain.row_of) and not _holds(optimizer, user):
            self._hand_back()
        elif self.chosen is not None and not theirs.difference(self.given_up).isdisjoint(
            map(id, self.companion_params)
        ):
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
        is_announced = self._takeover is None or not self.has_taken_over or self._takeover.expects_backward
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
        if any(home.is_reduced for home in self.domain.other_homes.values()):
            raise RuntimeError(
                "another optimizer is about to step this one's parameters, but DistributedDataParallel cannot take "
                "back the reduction of experts. Give each parameter to only one optimizer"
            )
        self.sync_for_step(gradients)
        infos = [info for info in infos if info.home.is_reduced]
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
        self._check_holders()
        wrappers = [] if self._mode == "external" else domain.models.wrappers(info.param for info in domain.infos)
        if self._takeover is not None:  # one that is left has not come from DDP's constructor, but from a copy
            wrappers = [wrapper for wrapper in wrappers if ddp_reducer.stand_in_of(wrapper) is None]
        ddp.check_groups(wrappers, domain.ranks)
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
        if not self.has_taken_over:
            if not self._rest.was_surveyed:  # the script has dropped its wrapper
                self._rest.start(self._rest.survey([info.param for info in domain.infos], together=False), None)
                self.review_companions()
            self._rest.begin_training()
        return (WholeGradients if self._mode == "full" else ShardedGradients)(domain, self)

    def _check_holders(self) -> None:
        """The script may have said more about its parameters since the constructor. Call it before the first round."""
        domain, params = self.domain, [info.param for info in self.domain.infos]
        roots = domain.models.roots(params)
        has_lost = equalize.has_overwritten() and equalize.take_back(roots, params)
        if self._newly_ignored(roots):
            raise RuntimeError(Problem.MARKED_LATE.value)
        if has_lost:  # the first rank has lost nothing, and has yet to hear of it
            domain.report(Problem.MARKED_LATE, 0)
        may_have_lost = equalize.has_overwritten() and domain.models.wrappers(params)
        if may_have_lost and any(map(equalize.is_overwritten, rest_of_model.unshared_tensors(roots))):
            domain.report(Problem.WRAPPED_LATE, 0)
        in_groups = {key for each in members() for key in each.domain.row_of}
        if equalize.has_overwritten() and equalize.take_back_from_experts(roots, in_groups):
            domain.report(Problem.FROZEN_EXPERT, 0)
        if not domain.ranks_were_given:
            holders.check_data_parallel([info for info in domain.infos if info.home is domain.home], domain.models)
        equalize.make_final(itertools.chain(params, self.also_reduce, tensors_of(roots)))
        self._rest.review_buffers()

    def _newly_ignored(self, roots: Sequence[nn.Module]) -> list[ParamInfo]:
        ignored = holders.left_local(roots, self.domain.groups, self.domain.ranks_were_given)
        return [
            info for info in self.domain.infos if id(info.param) in ignored and holders.is_unmarked(info, self.domain)
        ]

    def _check_listed_are_free(self) -> None:
        def taken() -> list[int]:
            theirs = {id(param) for other in members() if other is not self for param in other.reduced_parameters()}
            theirs -= self.domain.row_of.keys() | self.given_up.keys()
            return [index for index, param in enumerate(self.also_reduce) if id(param) in theirs]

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
    for router in _routers():
        router.before_step_of(optimizer)
    if not hasattr(optimizer, "_lifecycle"):
        rest_of_model.check_is_averaged(optimizer, (p for group in optimizer.param_groups for p in group["params"]))


def _on_new_wrapper(wrapper: DistributedDataParallel, module: nn.Module) -> None:
    if equalize.has_overwritten():
        equalize.take_back([module])
    wrapped = set(map(id, module.parameters()))

    def concerned() -> list[Router]:
        routers = (each for each in _routers() if each.domain.topology.is_distributed and each.is_active)
        return [each for each in routers if wrapped & {*each.domain.row_of, *map(id, each.companion_params)}]

    for router in discovery.still_in_use(concerned):
        router.meet_wrapper(wrapper, module)


def _routers() -> list[Router]:
    return [member for member in members() if isinstance(member, Router)]


def _holds(optimizer: Optimizer, ours: object) -> bool:
    """Whether it holds `ours`, as a class does that makes two optimizers look like one to a trainer."""
    for value in vars(optimizer).values():
        items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]
        if any(item is ours for item in items):
            return True
    return False
