"""Tells which forwards of a model stand for calls of a DDP wrapper, and whether that would broadcast buffers first.

DDP does, unless the forward before ran under `no_grad` or `no_sync`. A rank that runs a forward alone goes round the
wrapper. Without a wrapper both calls look alike, so a forward counts as one through the wrapper if all ranks run it on
the same `Occasion`. They find that out at a `Rendezvous`.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._platform import process_groups
from ..comm import collectives
from ..comm.rendezvous import Patience, Rendezvous
from ..comm.waits import short_while
from ..domain import Domain
from .buffer_copies import LABEL

_LONG_WHILE = 6  # short whiles
_OWN_NUMBERS = 3  # at the start of each exchange before a forward


class Kind(enum.IntEnum):
    """Of a forward, in the order in which they lead up to a backward."""

    EVALUATING = 0
    EVALUATING_WITH_GRAD = 1
    WITHOUT_GRAD = 2  # in training mode, as a teacher's is
    TRAINING = 3  # or with gradients in the mode of the latest backward


class Occasion(NamedTuple):
    collectives: int  # the script's own on all ranks since the last round, such as barriers
    kind: Kind

    @property
    def number(self) -> int:
        return len(Kind) * (self.collectives % 2**28) + self.kind

    @property
    def has_grad(self) -> bool:
        return self.kind in (Kind.EVALUATING_WITH_GRAD, Kind.TRAINING)

    def to_compare(self, is_training_now: bool) -> int:
        """At the end of a round, all forwards that may have been trained on get one number."""
        may_have_trained = self.kind is Kind.TRAINING or (self.has_grad and not is_training_now)
        return Kind.TRAINING if may_have_trained else self.number


class Answer(NamedTuple):
    have_all_come: bool
    is_due: bool  # a broadcast
    numbers: Sequence[int]  # the largest among the ranks that this one has heard on its occasion


class Pairing:
    def __init__(self, domain: Domain, width: int, together: bool) -> None:
        """`ask` takes `width` numbers. `together` makes it collective; otherwise the next round connects."""
        self.has_seen_grad = False  # in a forward since the last round
        self.is_due_here = True  # this rank's latest forward had gradients
        self._trains_in_eval = False  # in the last round
        self._topology, self._width = domain.topology, _OWN_NUMBERS + width
        self._given_groups = domain.topology.groups if domain.ranks_were_given else []
        self._rendezvous = Rendezvous(self._topology, self._width, LABEL) if together else None
        self._has_had_a_round = False
        self._collectives_at_round = self._collectives()
        self._forwards = 0  # since the last round
        self._misses = Counter[Occasion]()  # rendezvous given up in a row
        self._owes_finish = False  # the next backward is to tell the ranks that are still in a forward
        self._may_be_due = True  # false if all ranks know that DDP would skip the next broadcast
        self._asked: set[Occasion] = set()  # without gradients, since the latest forward with them

    # Forward

    def occasion(self, is_training: bool) -> Occasion:
        kind = Kind.WITHOUT_GRAD if is_training else Kind.EVALUATING
        if torch.is_grad_enabled():
            kind = Kind.TRAINING if is_training or self._trains_in_eval else Kind.EVALUATING_WITH_GRAD
        return Occasion(self._collectives() - self._collectives_at_round, kind)

    def has_asked(self, occasion: Occasion) -> bool:
        return occasion in self._asked

    def must_ask(self, occasion: Occasion) -> bool:
        """Also if no broadcast is due on this rank, which may have run its last forwards alone."""
        return self._may_be_due and occasion not in self._asked

    def ask(
        self,
        occasion: Occasion,
        numbers: Sequence[int],
        have_changed: Callable[[], bool],
        parting: Callable[[], Sequence[int]],
    ) -> Answer:
        """For `parting`, see `Rendezvous.attend`."""
        mine = [occasion.number, -occasion.number, self._vote(), *numbers]
        have_all_come, largest = self._meet(mine, Patience(self._limits(occasion, have_changed)), parting, occasion)
        if not occasion.has_grad:
            self._asked.add(occasion)
            self._may_be_due = not have_all_come
        is_due = bool(largest[2] % 2) if have_all_come else self.is_due_here
        return Answer(have_all_come, is_due, largest[_OWN_NUMBERS:])

    def count(self, occasion: Occasion, is_syncing: bool, reads_buffers: bool) -> None:
        """Call this last for each forward."""
        if occasion.has_grad:
            self._may_be_due, self.has_seen_grad = is_syncing, True
            self._asked.clear()
        self.is_due_here = occasion.has_grad
        self._owes_finish |= reads_buffers
        self._forwards += 1
        if self._given_groups:  # on which our own broadcast has counted
            self._collectives_at_round = self._collectives() - occasion.collectives

    # Backward

    def before_backward(self) -> None:
        if self._owes_finish and self._rendezvous is not None:
            self._rendezvous.finish()
        self._owes_finish = False

    def tally(self) -> list[int]:
        """What the ranks need to know of each other at the end of a round."""
        return [self._rendezvous is None, self._rendezvous.count if self._rendezvous else 0, self._vote()]

    def after_round(self, largest: Sequence[int] | None, is_training: bool, is_empty: Callable[[], bool]) -> None:
        """It is collective, and takes the `largest` of all ranks' tallies, if they could exchange them.

        A round that `is_empty`, since the script has dropped what `no_sync` held back, stands for no backward of DDP's.
        """
        if largest is not None and (largest[0] or self._rendezvous is None):
            self._rendezvous = Rendezvous(self._topology, self._width, LABEL)
        elif largest is not None and self._rendezvous is not None:
            self._rendezvous.catch_up(largest[1])
        self.is_due_here = largest is None or bool(largest[2] % 2)
        self._may_be_due = self.is_due_here and (self._may_be_due or not is_empty())
        self._trains_in_eval, self.has_seen_grad, self._has_had_a_round = not is_training, False, True
        self._collectives_at_round, self._forwards, self._owes_finish = self._collectives(), 0, False
        self._misses.clear()
        self._asked.clear()

    def _vote(self) -> int:
        """On whether a broadcast is due: the lowest bit of the largest. That rank has run nothing alone."""
        return self.is_due_here - 2 * min(self._forwards, 2**29)

    def _meet(
        self, mine: list[int], patience: Patience, parting: Callable[[], Sequence[int]], occasion: Occasion
    ) -> tuple[bool, Sequence[int]]:
        """Of two ranks on different occasions, the earlier is alone, and the later goes on waiting."""
        while self._rendezvous is not None and not patience.has_run_out:
            have_all_come, largest = self._rendezvous.attend(mine, patience, parting)
            self._misses[occasion] += patience.has_run_out
            if have_all_come and largest[:2] == mine[:2]:
                self._misses.clear()
            if largest[:2] == mine[:2]:
                return have_all_come, largest
            if largest[0] > occasion.number:
                break
        return False, mine

    def _limits(self, occasion: Occasion, have_changed: Callable[[], bool]) -> Iterator[float]:
        """A wait is long where a broadcast may well matter, and short where a rank is likely to be alone."""
        groups, is_first, share = self._topology.groups, self._topology.rank == 0, 0.5 ** self._misses[occasion]
        short, longest = share * short_while(groups), share * process_groups.timeout_of(groups[0]).total_seconds() / 4
        long = min(_LONG_WHILE * short, longest)
        if occasion.kind is Kind.TRAINING:
            usual, if_changed = (short if is_first else long), (longest if self._has_had_a_round else long)
        else:
            do_copies_do = is_first and self._has_had_a_round and occasion.kind < Kind.WITHOUT_GRAD
            usual, if_changed = (short / 100 if do_copies_do else short), long
        yield usual
        if have_changed():
            # In the middle of a step, a rank leaves the others only to evaluate, unless it is merely ahead of them.
            is_ahead = self._misses[occasion._replace(kind=Kind.TRAINING)]
            yield longest if self.has_seen_grad and (occasion.kind >= Kind.WITHOUT_GRAD or is_ahead) else if_changed

    def _collectives(self) -> int:
        return sum(map(collectives.count_on, filter(None, {dist.group.WORLD, *self._given_groups})))
