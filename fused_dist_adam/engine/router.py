"""Chooses who reduces the gradients, and leads autograd's hooks there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._platform import ddp_reducer, discovery, torch_private
from ..ddp import wrappers as ddp
from ..ddp.takeover import Takeover
from ..domain import Domain
from ..errors import Problem, logger, warn_caller
from ..gradients import other_steps
from ..gradients.base import Gradients
from ..gradients.ending import next_position
from ..gradients.plain import PlainGradients
from ..gradients.turns import Turn
from ..guards.compiled import WholeGraphNotice
from ..runtime import companions
from ..runtime.gather import Gathers
from ..runtime.hooks import Hooks, is_claimed, weak_call
from ..runtime.sharded import ShardedGradients
from ..runtime.whole import FullGradients
from ..state.param_info import ParamInfo

_routers: weakref.WeakSet[Router] = weakref.WeakSet()  # those that have companions


class Router:
    """DDP may wrap the model before or after the optimizer is built, so "auto" is decided at the first gradient."""

    def __init__(self, domain: Domain, gathers: Gathers, ranks: Sequence[int], user: object) -> None:
        self._domain = domain
        self._gathers = gathers
        self._ranks = ranks
        self._position = next_position()
        self._problem = 0
        self._mode = domain.options.grad_mode if domain.topology.is_distributed else "external"
        self._plain = PlainGradients(domain)
        self._hooks = Hooks()
        self._hooks.user = weakref.ref(user)
        self._holds_back = False
        self.wants_sync = True  # false inside the script's no_sync()
        self.was_handed_back = False  # another optimizer has stepped these parameters, so the wrapper reduces again
        self._warned = False
        self._whole_graph = WholeGraphNotice(domain)
        self.before_choosing: Callable[[], None] = lambda: None
        self.chosen: Gradients | None = None
        self._hooks.on_superseded = weak_call(self._on_superseded)
        is_distributed = domain.topology.is_distributed
        self.also_reduce: Sequence[Tensor] = getattr(user, "_also_reduce", ()) if is_distributed else ()
        self._companions: list[Tensor] = []  # see Note [Companions]
        self._companion_hooks = Hooks()
        self._turn = Turn(domain.topology, self._position, self._reduced_now)
        self._takeover = Takeover(domain, ranks, self._position, self) if self._mode == "sharded" else None

    @property
    def has_taken_over(self) -> bool:
        """Whether it reduces in place of a wrapper. See Note [Taking over]."""
        return self._takeover is not None and self._takeover.has_wrapper

    @property
    def may_inherit_gradients(self) -> bool:
        """Whether `.grad` may be from before the takeover. Reducing such a gradient again does no harm."""
        rounds = None if self.chosen is None else self.chosen.rounds
        return self.has_taken_over and rounds is not None and not rounds.count

    def watch(self, infos: Sequence[ParamInfo]) -> None:
        """Hook parameters that have been added."""
        if self._mode != "external":
            self._hooks.claim(infos)
        if self._mode == "full":
            self._hooks.before_accumulating(infos, self._before_gradient)
        if self._domain.topology.is_distributed:
            self._hooks.after_accumulating(infos, self._on_gradient)
        if self.chosen is not None:
            self.chosen.extend()
        if self._takeover is not None:
            self._takeover.start()
        self.review_companions()
        halves = [info for info in infos if info.has_fp16_gradient]
        plain = self._mode == "full" or not self._domain.topology.is_distributed
        if halves and plain and not self._domain.models.wrappers(info.param for info in halves):  # DDP needs fp16
            for info in halves:
                info.widen_gradient()

    def decide(self) -> Gradients:
        """The mode in use. Under "auto", a stand-in that has no gradients, until there is one."""
        return self.chosen or (self.so_far() if self._mode == "auto" else self.settle())

    def so_far(self) -> Gradients:
        """As `decide` under "auto", in any mode. Choosing fixes the layout, and the model may yet be converted."""
        if self.chosen is None and all(info.param.grad is None for info in self._domain.infos):
            return self._plain
        return self.settle()

    def settle(self) -> Gradients:
        """Decide now, for a collective call in which other ranks may have gradients that this one lacks."""
        if self.chosen is None:
            self.chosen = self._choose()
            if self.chosen.rounds is not None:
                self.chosen.rounds.set_companions(self._companions)
                self.chosen.rounds.after_backward = weak_call(self._after_backward)
                self.chosen.rounds.turn = self._turn
            self.follow_syncing()
            logger.info('gradients: grad_mode="%s", %s', self.chosen.mode, self._who_reduces(self.chosen))
        return self.chosen

    def reclaim(self) -> None:
        """Reduce the parameters again if a newer optimizer that took them over is gone."""
        if self.chosen is None or self.chosen.mode != "external":
            was_superseded = self._hooks.has_successors
            self._hooks.check_successors()
            if was_superseded and not self._hooks.has_successors and self._takeover is not None:
                self._takeover.start()

    def review_companions(self) -> None:
        """Hook the parameters that are reduced for other optimizers, after any change to which those are."""
        domain = self._domain
        wrapped = [] if self._takeover is None else self._takeover.other_parameters()
        params = {id(param): param for param in (*self.also_reduce, *wrapped) if id(param) not in domain.row_of}
        if not params and not self._companions and not self.has_taken_over:
            return
        infos = companions.describe([*params.values()], len(domain.infos))
        self._companions, self._companion_hooks = [*params.values()], Hooks()
        self._companion_hooks.after_accumulating(infos, self._on_companion_gradient)
        if self.chosen is not None and self.chosen.rounds is not None:
            self.chosen.rounds.set_companions(self._companions)
        other_steps.listen(self, self._position)
        _routers.add(self)

    def before_step_of(self, optimizer: Optimizer) -> None:
        """Another optimizer must find whole, averaged gradients. All ranks step it, so this may communicate."""
        gradients, user = self.chosen, self._hooks.user()
        if self._hooks.has_successors or optimizer is user:
            return
        theirs = {id(param) for group in optimizer.param_groups for param in group["params"]}
        takes_ours = self.has_taken_over and not theirs.isdisjoint(self._domain.row_of)
        if takes_ours and not other_steps.holds(optimizer, user):
            self._hand_back()
        elif gradients is not None and not theirs.isdisjoint(map(id, self._companions)):
            gradients.sync()

    def apply_clip(self) -> None:
        """Put a local optimizer's recorded clip factor into the gradients, which outlive it."""
        self._plain.recorded_clip.apply_now()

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

    def always_hold_back(self) -> None:
        """From now on backward reduces nothing, and the caller asks for that when it has added its own gradients."""
        self._holds_back = True
        self.follow_syncing()

    def take_problem(self) -> int:
        problem, self._problem = self._problem or self._gathers.take_problem(), 0
        if self._hooks.superseded is not None and self.chosen is not None and self.chosen.mode != "external":
            return Problem.SUPERSEDED.code(self._hooks.superseded)
        return problem

    def follow_syncing(self) -> None:
        if self.chosen is not None:
            self.chosen.syncing = self.wants_sync and not self._holds_back and not self._wrapper_holds_back()

    def _reduced_now(self) -> list[Tensor]:
        """See Note [Taking turns]."""
        mode = self._mode if self.chosen is None else self.chosen.mode
        if mode == "external" or not self.wants_sync or self._hooks.superseded is not None:
            return []
        return [*(info.param for info in self._domain.infos), *self._companions]

    def _wrapper_holds_back(self) -> bool:
        takeover = self._takeover
        if takeover is None or not takeover.has_wrapper or self._domain.options.shard_accumulation:
            return False
        return not takeover.expects_backward

    def _after_backward(self) -> None:
        if self._takeover is not None and self.chosen is not None and self.chosen.rounds is not None:
            self._takeover.end_backward(self.chosen.rounds.reached)

    def _on_superseded(self) -> None:
        if self.chosen is not None:
            self.chosen.release()
        if self._takeover is not None:
            self._takeover.stop()
            self.follow_syncing()

    @torch.no_grad()
    def _hand_back(self) -> None:
        """Make the gradients whole, and from now on leave them to the wrapper, as under "auto"."""
        assert self._takeover is not None
        gradients, infos = self.settle(), self._domain.infos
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
        self._takeover, self._mode, self.chosen = None, "auto", None
        self.review_companions()
        self.was_handed_back = True

    def _choose(self) -> Gradients:
        domain = self._domain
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
        return (FullGradients if self._mode == "full" else ShardedGradients)(domain, self._position)

    def _check_listed_are_free(self) -> None:
        def taken() -> list[int]:
            listed = (pair for pair in enumerate(self.also_reduce) if id(pair[1]) not in self._domain.row_of)
            return [index for index, param in listed if is_claimed(param) or is_companion(param, self)]

        for index in discovery.still_in_use(taken):
            raise RuntimeError(
                f"another optimizer of this package already reduces the gradient of also_reduce[{index}]; leave it out"
            )

    def _who_reduces(self, gradients: Gradients) -> str:
        if gradients.mode != "external":
            return "reduced by this optimizer"
        if isinstance(gradients, ddp.DdpGradients):
            return "reduced by the DistributedDataParallel wrapper"
        return "reduced by the script" if self._domain.topology.is_distributed else "read in place"

    def _before_gradient(self, row: int) -> None:
        if self._hooks.superseded is None and isinstance(gradients := self.decide(), FullGradients):
            gradients.before_gradient(row)

    def _on_gradient(self, row: int) -> None:
        if self._gathers.pending and self._gathers.is_stale(row):
            self._problem = Problem.STALE_WEIGHTS.code(row)
        if self.chosen is not None and self.chosen.on_usual_gradient(row):
            return
        if self._hooks.superseded is None:
            gradients = self.chosen or self.decide()
            if gradients.mode != "external":
                self._check_backward()
            gradients.on_gradient(row)

    def _on_companion_gradient(self, row: int) -> None:
        if self._hooks.superseded is None:
            gradients = self.chosen or self.settle()
            if (rounds := gradients.rounds) is not None:
                if torch_private.backward_id() != rounds.backward:
                    self._check_backward()
                rounds.companion_arrived(row, gradients.syncing)

    def _check_backward(self) -> None:
        if torch_private.in_compiled_autograd():
            raise RuntimeError(
                "compiled autograd hides the end of backward, where gradients are reduced; turn off "
                "torch._dynamo.config.compiled_autograd"
            )
        if torch.is_grad_enabled() and not self._warned:
            self._warned = True
            warn_caller(
                "backward(create_graph=True) leaves reduced gradients without a graph; to differentiate through "
                "gradients, take them from torch.autograd.grad"
            )
        if not self._holds_back and not self.has_taken_over:  # under a wrapper, Dynamo splits the graph
            self._whole_graph.check()


def is_companion(param: Tensor, other_than: Router | None = None) -> bool:
    """Whether an optimizer reduces this parameter's gradient for another one."""
    routers = (router for router in _routers if router is not other_than and not router._hooks.has_successors)
    return any(param is companion for router in routers for companion in router._companions)
