"""ZeRO-1: gradients are all-reduced during backward, and stay ordinary tensors that a script may edit."""

from __future__ import annotations

from .._platform import torch_private
from ..domain import Domain
from ..errors import Problem
from ..gradients.base import Ready
from ..gradients.plain import PlainGradients
from ..gradients.status import RoundStatus
from .all_reduce import AllReducer
from .round import Rounds


class FullGradients(PlainGradients):
    mode = "full"

    def __init__(self, domain: Domain, position: int) -> None:
        super().__init__(domain)
        self._status = RoundStatus()
        self._reducer = AllReducer(domain, self.recorded_clip, self._status)
        self.rounds = self._rounds = Rounds(domain, self._reducer, self._status, position)
        self.extend()

    def extend(self) -> None:
        self._reducer.extend()
        self._rounds.forget_graph()

    def before_gradient(self, row: int) -> None:
        """Autograd has computed a gradient, which it may be about to add to `.grad`."""
        if torch_private.will_accumulate(self.domain.infos[row].param):
            self._rounds.recover()
            self._reducer.before_accumulating(row, self.syncing)

    def on_gradient(self, row: int) -> None:
        self._rounds.enter(self.syncing)
        self._reducer.after_accumulating(row)
        if not self.syncing:
            self._rounds.held.note(self.domain.infos[row])
        self._rounds.arrived(row)

    def sync(self, assigned: bool = False) -> None:
        self._rounds.sync(assigned)

    def collect(self) -> Ready:
        ready = super().collect()
        local = next(filter(self._reducer.may_differ, range(len(self.domain.infos))), None)
        assigned = 0 if local is None else Problem.ASSIGNED.code(local)
        return ready._replace(problem=self._status.take_problem() or ready.problem or assigned)

    def after_step(self) -> None:
        super().after_step()
        self._reducer.accept_edits()

    def before_zeroing(self) -> None:
        super().before_zeroing()
        self._rounds.recover()
        if self._rounds.held_back:
            self._reducer.note_zeroing_of_unsent()
        self._rounds.note_zeroing()

    def after_zeroing(self) -> None:
        self._reducer.accept_edits()
