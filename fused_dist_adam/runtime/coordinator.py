"""The process's one list of optimizers, and the way from autograd's hooks to the round.

Note [One round for all]
------------------------
A backward may reach the parameters of several optimizers, in an order that differs between the ranks, and one rank may
skip all of an optimizer's parameters. So all optimizers on the same process groups share one `Rounds`: one schedule,
one queue of launches and one exchange. By default, that is all of them.

Optimizers on different groups cannot, and neither can one with `static_graph`, which has no exchanges. NCCL may
deadlock unless all ranks launch in one order, even across process groups. So those take turns: in a backward that also
reaches an older optimizer, the newer launches nothing until the end, where the rounds finish oldest first.

Ranks collect garbage at different times. So an optimizer leaves on all ranks as soon as one rank has lost it.
"""

from __future__ import annotations

import abc
import gc
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from .._platform import process_groups, torch_private
from .._platform.torch_private import backward_id
from ..comm.hosts import GRAD_SYNC
from ..comm.pending import blocks_host
from ..domain import Domain
from ..errors import Problem, Warnings, logger
from ..gradients.base import Gradients
from ..state.param_info import ParamInfo
from .hooks import Hooks, next_position
from .reducer import Reducer
from .round import Phase, Rounds
from .script_collectives import ScriptCollectives
from .whole import WholeGradients, describe_companions

_TAKING_TURNS = (
    "one backward reaches two optimizers that cannot share their launches, since their groups differ or one has "
    "static_graph or capturable. So the newer one keeps its gradients whole until backward ends, and reduces them "
    "without overlap. Build the larger one first. To accept this, pass overlap_grad_sync=False to the newer"
)

_members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()  # by position


class Watcher:
    """How code outside the core hears of what happens in it."""

    communicates = False  # after a round, which it must then do even if its optimizer has just been collected

    def before_backward(self) -> None:
        """A backward pass, or one inside it, has brought the first gradient that this optimizer is to reduce."""

    def partners(self) -> Iterable[Domain]:
        """Those of other optimizers whose held-back gradients a backward reduces even if it reaches only this one."""
        return ()

    def after_backward(self, reached: Callable[[], Iterable[Tensor]]) -> None:
        """A backward has been reduced, which gave gradients to these parameters on some rank."""

    def after_round(self, reached: Callable[[], Iterable[Tensor]]) -> None:
        """The gradients of these have been reduced, in a backward or on request. All ranks are here."""

    def before_implied_sync(self) -> None:
        """Gradients that `no_sync` held back are about to be reduced, and the script has not called `grad_sync()`."""

    def after_step(self) -> None:
        return


class Member(abc.ABC):
    """One optimizer, as the coordinator knows it."""

    def __init__(self, domain: Domain, user: object, may_reduce: bool) -> None:
        self.domain = domain
        self.position = next_position()
        self.user = weakref.ref(user)
        self.may_reduce = may_reduce
        self.chosen: Gradients | None = None
        self.rounds: Rounds | None = None
        self.was_interrupted: Callable[[], bool] = lambda: False  # in a step or a checkpoint call
        self.watchers: list[Watcher] = []
        self.syncing = True  # whether a backward is to be reduced now
        self.held_back = False  # whether one has not been, since the last round
        self.model_communicates = False
        self.companion_params: list[Tensor] = []  # see Note [Companions] in whole.py
        self.given_up: dict[int, int] = {}  # by a companion's id, the position of a newer optimizer that has taken it
        self._companions: WholeGradients | None = None
        self._hooks, self._companion_hooks = Hooks(), Hooks()
        self._backward: int | None = None  # the latest that has brought a gradient
        self._receiver: Gradients | None = None  # of that one's gradients
        self._may_be_reentrant: bool | None = None
        self._successors: list[tuple[int, int]] = []  # the position of a newer optimizer, and a row that it took
        self._has_new_successor = False
        self._warnings = Warnings()
        _members[self.position] = self

    @abc.abstractmethod
    def choose(self) -> Gradients:
        """Choose who reduces the gradients, if that is still open."""

    @property
    def is_active(self) -> bool:
        """False once it is gone or replaced, or once the script has destroyed its process groups."""
        return self.position in _members and self.superseded is None and not self.has_lost_its_ranks

    @property
    def has_lost_its_ranks(self) -> bool:
        return not all(group in process_groups.live_groups() for group in self.domain.topology.groups)

    def on_superseded(self) -> None:
        """A newer optimizer has claimed one of the parameters."""
        if self.chosen is not None:
            self.chosen.release()

    def watch(self, infos: Sequence[ParamInfo]) -> None:
        """Hook parameters that have been added. It is collective."""
        if self.may_reduce:
            self._claim(infos)
            self.rounds = self.rounds or self._join()
        self.hook(infos)
        if self.chosen is not None:
            self.chosen.extend()

    def hook(self, infos: Sequence[ParamInfo], afresh: bool = False) -> None:
        self._hooks, reduced = Hooks() if afresh else self._hooks, [info for info in infos if info.home.is_reduced]
        if self.domain.options.grad_mode == "full" and self.may_reduce:
            self._hooks.before_accumulating(reduced, self._before_gradient)
        if self.domain.topology.is_distributed:
            self._hooks.after_accumulating(reduced, self._on_gradient)

    def set_companions(self, params: list[Tensor]) -> None:
        """Reduce these for other optimizers. All ranks call it between the same two rounds."""
        if list(map(id, params)) != list(map(id, self.companion_params)):
            infos, hooks = describe_companions(params), Hooks()
            hooks.before_accumulating(infos, self._before_companion_gradient)
            hooks.after_accumulating(infos, self._on_companion_gradient)
            self.companion_params, self._companions, self._companion_hooks = params, None, hooks

    def drop(self) -> None:
        """The optimizer is gone. The garbage collector may call this at any moment, and on one rank alone."""
        _members.pop(self.position, None)
        self._hooks, self._companion_hooks = Hooks(), Hooks()
        self.watchers = [each for each in self.watchers if each.communicates]
        if self.rounds is not None:
            self.rounds.leave(self)

    # Backward

    def enter_backward(self) -> None:
        """Call this before storing a gradient from autograd."""
        if backward_id() == self._backward:
            return
        receiver = self.choose() if self.is_active else None
        if isinstance(receiver, Reducer):
            for watcher in self.watchers:
                watcher.before_backward()
            receiver.rounds.enter(self)
        self._backward, self._receiver = backward_id() if torch_private.in_backward() else None, receiver

    def _on_gradient(self, row: int) -> None:
        if backward_id() != self._backward:
            self.enter_backward()
        if self._receiver is not None:
            self._receiver.on_gradient(row)

    def _before_gradient(self, row: int) -> None:
        if self.is_active and isinstance(gradients := self.choose(), WholeGradients):
            gradients.before_gradient(row)

    def _on_companion_gradient(self, row: int) -> None:
        if id((params := self.companion_params)[row]) not in self.given_up:
            self.enter_backward()
            if isinstance(self._receiver, Reducer) and params is self.companion_params:
                (self._companions or self.reducers()[1]).on_gradient(row)

    def _before_companion_gradient(self, row: int) -> None:
        if id(self.companion_params[row]) in self.given_up:
            return
        if self._companions is None and torch_private.will_accumulate(self.companion_params[row]):
            self.reducers()
        if self._companions is not None and self.is_active:
            self._companions.before_gradient(row)

    def sync(self, assigned: bool) -> None:
        """Reduce what `no_sync` held back, and with `assigned`, tensors that were put in `.grad`. It is collective."""
        rounds, wanted = self.rounds, self.held_back
        assert rounds is not None
        rounds.recover()
        if assigned:
            wanted = wanted or self._has_local()
            if not self.domain.options.is_static:  # some ranks may have assigned nothing
                wanted = bool(self.domain.hosts.check_in([wanted], GRAD_SYNC)[0])
        else:
            self.before_implied_sync()
        if wanted and rounds.phase is Phase.IDLE and self.reducers():
            rounds.reduce_now([self])

    def before_implied_sync(self) -> None:
        if self.held_back and self._has_local():
            for watcher in self.watchers:
                watcher.before_implied_sync()

    def _has_local(self) -> bool:
        return any(each.has_local(info.row) for each in self.reducers() for info in each.domain.infos)

    def note_zeroing(self) -> None:
        """The optimizer drops its own gradients. Those of the companions stay, and still have to be reduced."""
        self.held_back = self.held_back and bool(self.companion_params)

    def take_problem(self) -> int:
        """What has been found wrong since the last exchange."""
        theirs = 0 if self._companions is None else self._companions.domain.take_problem()
        problem = self.domain.take_problem() or Problem.shifted(theirs, len(self.domain.infos))
        if self.superseded is not None and isinstance(self.chosen, Reducer):
            return Problem.SUPERSEDED.code(self.superseded)
        return problem

    # For the round

    def reducers(self) -> list[Reducer]:
        """One for the optimizer's own domain, and one for that of its companions."""
        if not self.is_active or not isinstance(own := self.choose(), Reducer):
            return []
        # Only now, since the model may have been converted.
        if self.companion_params and self._companions is None:
            self._companions = WholeGradients(self.domain.beside(describe_companions(self.companion_params)), self)
        return [own] if self._companions is None else [own, self._companions]

    def reduced_parameters(self) -> list[Tensor]:
        """Those whose gradients it reduces, or may turn out to."""
        if not (self.may_reduce and self.is_active and (self.chosen is None or isinstance(self.chosen, Reducer))):
            return []
        companions = (param for param in self.companion_params if id(param) not in self.given_up)
        return [*(info.param for info in self.domain.infos if info.home.is_reduced), *companions]

    def insisted_parameters(self) -> list[Tensor]:
        """Those of them that it does not leave to a newer optimizer that has merely found them in its model."""
        return self.reduced_parameters()

    def may_be_reentrant(self) -> bool:
        """Call it in backward."""
        if self._may_be_reentrant is None:
            self._may_be_reentrant = self.domain.models.may_be_reentrant()
        return self._may_be_reentrant

    def note_foreign_collectives(self) -> None:
        """See Note [Running ahead] in plan/schedule.py."""
        if not self.model_communicates:
            self.model_communicates = True
            logger.info("backward: the model has collectives of its own, so no rank waits for a bucket before the end")

    def must_wait_its_turn(self, is_reentrant: bool) -> bool:
        """Call it in backward. Ranks need not agree on the answer, since it changes no round's own order."""
        assert self.rounds is not None
        for other in members():
            is_older = other.rounds is not None and other.rounds.position < self.rounds.position
            if not (is_older and other.syncing and self._can_cross(other)):
                continue
            params = other.reduced_parameters()
            if params and (is_reentrant or any(torch_private.will_get_gradients(params))):
                if self.domain.options.overlap_grad_sync:
                    self._warnings.once(_TAKING_TURNS)
                return True
        return False

    def _can_cross(self, other: Member) -> bool:
        """Gloo minds the order of launches only within each group."""
        ours, theirs = (each.domain.topology.all_groups for each in (self, other))
        is_gloo = "cpu" in (self.domain.device.type, other.domain.device.type) and all(map(blocks_host, ours))
        return not is_gloo or not set(ours).isdisjoint(theirs)

    def _join(self) -> Rounds:
        """Join the round of the optimizers on these groups that every rank still has, or start one."""
        if any(map(self._can_join, members())):
            gc.collect()
        mine = {
            (each.domain.name, each.rounds.count): each for each in members() if each.rounds and self._can_join(each)
        }
        peers = [mine[key] for key in set.intersection(*self.domain.topology.gather_objects(set(mine)))]
        if not peers:
            return Rounds(self, ScriptCollectives(self.domain.ranks, _members))
        rounds = max(peers, key=lambda each: each.position).rounds
        assert rounds is not None
        rounds.recover()
        rounds.roster.members = [*(member for member in rounds.members if member in peers), self]
        return rounds

    def _can_join(self, other: Member) -> bool:
        """Autograd has a thread for each device, so a round serves only one."""
        ours, theirs, rounds = self.domain, other.domain, other.rounds
        is_alike = (ours.device, ours.topology.groups) == (theirs.device, theirs.topology.groups)
        if rounds is None or not is_alike or ours.options.is_static or theirs.options.is_static:
            return False
        return rounds.can_recover and not any(each.was_interrupted() for each in rounds.members if each)

    # Two optimizers for one parameter. Only one can reduce its gradient, and a script usually drops the older.

    @property
    def superseded(self) -> int | None:
        """A row that a newer optimizer has claimed. It is cached, since ranks collect garbage at different times."""
        if self._has_new_successor:
            self.check_successors()
        return self._successors[0][1] if self._successors else None

    @property
    def has_successors(self) -> bool:
        """As `superseded`, without a look at whether they are still alive."""
        return bool(self._successors)

    def check_successors(self) -> None:
        """Take the parameters back if the newer optimizers are gone, as after a search for the learning rate."""
        self._has_new_successor = False
        if any(position in _members for position, _ in self._successors):
            gc.collect()
        self._successors = [pair for pair in self._successors if pair[0] in _members]
        if not self._successors:
            self.given_up = {key: position for key, position in self.given_up.items() if position in _members}

    def _claim(self, infos: Sequence[ParamInfo]) -> None:
        for other in claimants([info.param for info in infos]):
            if other is not self:
                rows = other.domain.row_of
                other._successors.append((self.position, max(rows.get(id(info.param), 0) for info in infos)))
                other._has_new_successor = True
                other.on_superseded()


def members() -> list[Member]:
    """The live optimizers, oldest first, which is one order on all ranks."""
    return [member for _, member in sorted(_members.items())]


def claimants(params: Sequence[Tensor]) -> list[Member]:
    """The optimizers that may reduce the gradient of any of these as their own."""
    ids = set(map(id, params))
    return [member for member in members() if member.may_reduce and not ids.isdisjoint(member.domain.row_of)]


def previous_users(infos: Sequence[ParamInfo]) -> list[Any]:
    """The optimizers that a new one for these parameters takes over from."""
    return [member.user() for member in claimants([info.param for info in infos])]
