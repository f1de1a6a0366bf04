"""Which optimizers take part in a round: step 1 of Note [A round] in round.py."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._platform import torch_private
from ..comm.waits import Deadline, Overdue, Wait
from ..errors import Problem, error_for
from .reducer import Lineup

if TYPE_CHECKING:
    from .coordinator import Member


class Roster:
    """The optimizers that share their rounds. See Note [One round for all] in coordinator.py."""

    def __init__(self, first: Member) -> None:
        self.members: list[Member | None] = [first]  # None is one that is gone here, and perhaps not on other ranks
        self._hosts = first.domain.hosts
        self._lineups: dict[tuple[int, ...], Lineup] = {}  # by the positions of their optimizers
        self._came_with: dict[int, set[int]] = {}  # the positions that the last backward reached, by the first of them

    def leave(self, member: Member) -> None:
        """The garbage collector may call this at any moment."""
        self.members = [None if each is member else each for each in self.members]
        self._lineups = {key: lineup for key, lineup in self._lineups.items() if member.position not in key}

    def foresee(self, first: Member, is_reentrant: bool) -> list[Member]:
        """Those that the running backward will reach on this rank, having reached `first`."""
        members = filter(None, self.members)
        return [each for each in members if each is first or self._will_reach(each, first, is_reentrant)]

    def note_reached(self, members: Sequence[Member]) -> None:
        """By a backward that has ended, in this order."""
        self._came_with[members[0].position] = {member.position for member in members}

    def line_up(
        self, wanted: Sequence[Member | None], reached: Sequence[Member], on_interruption: Callable[[], None]
    ) -> Generator[Wait, None, tuple[Lineup, list[Member]]]:
        """Begin a round for the optimizers that any rank has `wanted`. The others that it has `reached` hold back."""
        lineups = dict(self._lineups)  # see `leave`
        agreed = wanted if len(self.members) == 1 else (yield from self._agree(wanted, reached, on_interruption))
        included = [member for member in agreed if member is not None and member.reducers()]
        key = tuple(member.position for member in included)
        reducers = [reducer for member in included for reducer in member.reducers()]
        if key not in lineups or not lineups[key].is_of(reducers):
            lineups[key] = Lineup(reducers)
            if all(member in self.members for member in included):
                self._lineups[key] = lineups[key]
        lineups[key].begin()
        return lineups[key], included

    def _will_reach(self, member: Member, first: Member, is_reentrant: bool) -> bool:
        """Inside reentrant checkpoints it is a guess: as last time, or at first any optimizer that is still unused."""
        params = member.reduced_parameters()
        if any(torch_private.will_get_gradients(params)):
            return True
        if not is_reentrant or first.position in self._came_with:
            return is_reentrant and member.position in self._came_with[first.position]
        return member.chosen is None and any(param.requires_grad for param in params)

    def _agree(
        self, wanted: Sequence[Member | None], reached: Sequence[Member], on_interruption: Callable[[], None]
    ) -> Generator[Wait, None, list[Member]]:
        members = self.members
        flags = np.zeros((len(members), 4), np.int32)
        for row, each in zip(flags, members, strict=True):
            refuses = each in reached and each not in wanted
            row[:] = (1, 0, 0, 0) if each is None else (0, each in wanted, refuses, each.held_back or refuses)
        exchanged = self._hosts.maximum_later(flags.reshape(-1), "the start of backward")

        def wait(deadline: Deadline | None = None, /) -> None:
            try:
                exchanged(deadline)
            except BaseException as error:
                if type(error) is not Overdue:
                    on_interruption()
                raise

        yield wait
        is_gone, is_wanted, is_refused, is_held_back = flags.T.astype(bool)
        self.members = list(itertools.compress(self.members, ~is_gone))
        if (is_wanted & is_refused & ~is_gone).any():
            raise error_for(Problem.UNEVEN_SYNCING.code(), ())
        for member in filter(None, itertools.compress(members, is_held_back)):
            member.held_back = True
        return list(filter(None, itertools.compress(members, is_wanted & ~is_gone)))
