"""Keeps a model's buffers equal to the first rank's, as DDP does.

Note [Broadcasting buffers]
---------------------------
DDP broadcasts before a forward, unless the one before ran under `no_grad` or `no_sync`. A rank that runs a forward
alone goes round the wrapper. Without a wrapper both calls look alike, so a forward counts as one through the wrapper if
all ranks run it, between the same two of the script's own collectives. They find that out at a `Rendezvous`, and
broadcast if all come.

A rank that waits in vain goes on. It then takes the first rank's values as of the last round, which are right unless
that rank has changed them since. For this, each round ends with a broadcast into copies. The buffers themselves keep
their rank's values until the next forward, as under DDP, where a script may sum them over the ranks in between.

The next round checks that the ranks have read the same values wherever a broadcast was due (readings.py), and raises
otherwise. So the length of a wait decides only between DDP's result and an error.

Two kinds of buffer take their copies at once. One is the statistics of norm layers, which training does not read, so a
model that has no others needs no rendezvous to train. The other is all buffers of a model whose forward we do not see.
If a later backward has yet to read one of those, as that of a GAN's generator after the discriminator's, it is put off
at most until the optimizers have stepped.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._platform import module_calls, process_groups, torch_private
from .._platform.cuda import is_capturing
from ..comm import collectives
from ..comm.rendezvous import Patience, Rendezvous
from ..comm.waits import short_while
from ..domain import Domain
from ..errors import Problem, error_for
from .buffer_copies import LABEL, Copies
from .buffer_slots import Slot, Slots, buffers_in, parts_in, versions_of
from .coordinator import Member
from .readings import Checksum, Reading, Readings

_LONG_WHILE = 6  # short whiles
_MOST_READINGS = 1024  # bounds a script that runs forward for ever, and never backward
# Kinds of forward, in the order in which a step has them. `_TRAINING` also stands for the mode of the latest backward.
_EVALUATING, _EVALUATING_WITH_GRAD, _WITHOUT_GRAD, _TRAINING = range(_KINDS := 4)


class _Occasion(NamedTuple):
    """Forwards of two ranks can be one call of a wrapper only if they agree in this."""

    collectives: int  # the script's own on all ranks since the last round, such as barriers
    kind: int

    @property
    def number(self) -> int:
        return _KINDS * (self.collectives % 2**28) + self.kind


class _BeforeForward(NamedTuple):
    """What the ranks tell each other. Each learns the largest that any has."""

    occasion: int
    minus_occasion: int
    sizes: int  # a hash
    minus_sizes: int
    vote: int
    needs_broadcast: int  # the copies will not do


class _AfterRound(NamedTuple):
    sizes: int
    minus_sizes: int
    rendezvous_count: int
    has_no_rendezvous: int
    is_in_eval: int  # the model, or one of its norm layers
    vote: int  # for the next forward


class Buffers:
    """Those of one module. The optimizers that train it on the same ranks share this object."""

    def __init__(self, root: nn.Module, ranks: Collection[int]) -> None:
        self.root, self.ranks = weakref.ref(root), ranks
        self._members: list[weakref.ref[Member]] = []
        self._listed: Slots | None = None
        self._rendezvous: Rendezvous | None = None
        self._misses = collections.Counter[_Occasion]()  # rendezvous given up in a row
        self._owes_finish = False  # the next backward is to tell the ranks that are still in a forward
        self._readings: collections.deque[Reading] = collections.deque(maxlen=_MOST_READINGS)
        self._at_start: tuple[Checksum, Checksum] | None = None  # until the first round
        self._copies = Copies()  # until the next forward
        self._steps_left = 0  # until copies that were put off are taken anyway
        self._round: object = None  # after which they were made
        self._last_had_grad = True  # of the latest forward
        self._may_be_due = True  # false if all ranks know that DDP would skip the next broadcast
        self._asked_without_grad: set[_Occasion] = set()  # since the latest forward with gradients
        self._collectives_at_round = 0
        self._forwards = 0  # since the last round
        self._versions_noted: object = None
        self._has_seen_forward = False  # with gradients, since the last round
        self._trains_in_eval = self._any_rank_is_in_eval = False  # at the last round

    def serve(self, member: Member, find_own: Callable[[list[nn.Module]], Collection[int]], together: bool) -> None:
        """`find_own` gives the ids of the buffers to leave out. `together` makes it collective."""
        self._find_own, self._listed = find_own, None
        slots = self._slots()
        if member not in self._live_members():
            self._members.append(weakref.ref(member))
            self._may_be_due, self._last_had_grad, self._asked_without_grad, self._forwards = True, True, set(), 0
            self._copies.drop()
            self._readings.clear()
            self._at_start = _checksums(slots, parts_in) if slots else None
            self._rendezvous = _connect(member.domain) if slots and together else None
            self._collectives_at_round = _script_collectives()

    def outdate(self) -> None:
        """List them again before their next use. To look at the model now would wait for its gathers."""
        self._listed = None

    def before_backward(self) -> None:
        if self._owes_finish and self._rendezvous is not None:
            self._rendezvous.finish()
        self._owes_finish = False

    def after_round(self, member: Member) -> None:
        assert member.rounds is not None
        if self._listed is not None and self._listed.are_outdated:
            self._listed = None
        domain, root, round = member.domain, self.root(), (member.rounds.position, member.rounds.count)
        if root is None or (slots := self._slots()) is None or round == self._round:
            return
        module_calls.listen(root, self._before_forward)
        takes_all = not self._has_seen_forward or is_capturing(domain.device)  # a replay calls no Python
        self._trains_in_eval, self._owes_finish, self._at_start = not root.training, False, None
        readings = Readings([each._replace(occasion=self._to_compare(each.occasion)) for each in self._readings])
        self._readings.clear()
        self._round, self._may_be_due, self._has_seen_forward = round, True, False
        self._misses.clear()
        have_agreed = not domain.hosts.can_exchange or self._compare_notes(domain, slots, readings)
        self._copies.receive(domain.topology, buffers_in(slots.statistics), later=buffers_in(slots.always_read))
        self._collectives_at_round = _script_collectives()
        if takes_all:
            self._steps_left = self._steps_left or len(self._live_members())
            self._take_unless_in_use(slots)
        else:
            self._steps_left = 0
        if not have_agreed:
            raise error_for(Problem.UNSHARED_BUFFERS.code(), ())

    def after_step(self) -> None:
        if self._steps_left and self._listed is not None:
            self._steps_left -= 1
            self._take_unless_in_use(self._listed)

    def _live_members(self) -> list[Member]:
        return [member for reference in self._members if (member := reference()) is not None]

    def _slots(self) -> Slots | None:
        """None if there are no buffers."""
        if self._listed is None and (root := self.root()) is not None:
            self._listed = Slots(root, self._find_own([root]))
            if self._listed.all:
                module_calls.listen(root, self._before_forward)
        return self._listed if self._listed is not None and self._listed.all else None

    def _compare_notes(self, domain: Domain, slots: Slots, readings: Readings) -> bool:
        """Whether the forwards of this round have read what they should. It is collective."""
        sizes, count = _hash_sizes(slots), self._rendezvous.count if self._rendezvous else 0
        is_first, is_in_eval = domain.topology.rank == 0, self._trains_in_eval or bool(slots.statistics_read_now())
        mine = _AfterRound(sizes, -sizes, count, self._rendezvous is None, is_in_eval, self._vote())
        domain.hosts.maximum(numbers := np.array([*mine, *readings.tally(is_first)], np.int32), LABEL)
        facts, tally = _AfterRound(*numbers[: len(mine)].tolist()), numbers[len(mine) :].tolist()
        self._any_rank_is_in_eval, self._forwards = bool(facts.is_in_eval), 0
        self._may_be_due = self._last_had_grad = bool(facts.vote % 2)
        self._asked_without_grad.clear()
        if self._rendezvous is None or facts.has_no_rendezvous:
            self._rendezvous = _connect(domain)
        else:
            self._rendezvous.catch_up(facts.rendezvous_count)
        _check_sizes(facts)
        return readings.agree(domain.hosts, tally, is_first, LABEL)

    def _before_forward(self, root: nn.Module) -> None:
        member = next((each for each in reversed(self._live_members()) if each.is_active), None)
        if member is None or torch_private.in_backward() or (slots := self._slots()) is None or slots.are_lent:
            return
        has_grad, occasion = torch.is_grad_enabled(), self._occasion(root)
        if slots.always_read or self._any_rank_is_in_eval or slots.statistics_read_now():
            with torch.no_grad():
                # The others are asked even if nothing is due here: this rank may have run its last forwards alone.
                if self._may_be_due and (has_grad or occasion not in self._asked_without_grad):
                    self._share(member.domain, slots, occasion)
                elif occasion in self._asked_without_grad:
                    self._note(slots, occasion)
        if has_grad:
            self._may_be_due, self._has_seen_forward = member.syncing, True
            self._asked_without_grad.clear()
        self._last_had_grad, self._owes_finish, self._steps_left = has_grad, True, 0
        self._forwards += 1
        self._copies.drop()

    def _occasion(self, root: nn.Module) -> _Occasion:
        kind = _WITHOUT_GRAD if root.training else _EVALUATING
        if torch.is_grad_enabled():
            kind = _TRAINING if root.training or self._trains_in_eval else _EVALUATING_WITH_GRAD
        return _Occasion(_script_collectives() - self._collectives_at_round, kind)

    def _share(self, domain: Domain, slots: Slots, occasion: _Occasion) -> None:
        """Give the buffers the first rank's values, if that is due."""
        # A broadcast would queue behind the gathers that this forward is to overlap.
        do_copies_do = domain.options.gathers_overlap_forward and not is_capturing(domain.device)
        do_copies_do = do_copies_do and self._copies.look_current(buffers_in(slots.all))
        sizes, number = _hash_sizes(slots), occasion.number
        mine = _BeforeForward(number, -number, sizes, -sizes, self._vote(), not do_copies_do)
        facts = self._meet(domain, slots, occasion, mine)
        is_due = self._last_had_grad if facts is None else bool(facts.vote % 2)
        is_broadcast = facts is not None and is_due and bool(facts.needs_broadcast)
        if is_broadcast:
            self._copies.receive(domain.topology, buffers_in(slots.all))
        elif is_due and not is_capturing(domain.device):
            self._copies.take(buffers_in(slots.always_read))
        if occasion.kind in (_EVALUATING, _WITHOUT_GRAD):
            self._asked_without_grad.add(occasion)
            self._may_be_due = facts is None
        self._versions_noted = None
        self._note(slots, occasion, is_due, is_broadcast)

    def _note(self, slots: Slots, occasion: _Occasion, is_due: bool = False, was_broadcast: bool = False) -> None:
        """A long evaluation needs only one reading."""
        versions = versions_of(buffers_in(slots.all))
        if occasion.kind != _EVALUATING or versions != self._versions_noted:
            self._readings.append(Reading(occasion.number, _checksums(slots, parts_in), is_due, was_broadcast))
        self._versions_noted = versions

    def _to_compare(self, occasion: int) -> int:
        """All forwards that may have been trained on are compared, even where the ranks differed in their mode."""
        may_have_trained = (_TRAINING, _EVALUATING_WITH_GRAD) if self._trains_in_eval else (_TRAINING,)
        return _TRAINING if occasion % _KINDS in may_have_trained else occasion

    def _vote(self) -> int:
        """On whether a broadcast is due: the lowest bit of the largest. That rank has run nothing alone."""
        return self._last_had_grad - 2 * min(self._forwards, 2**29)

    def _meet(self, domain: Domain, slots: Slots, occasion: _Occasion, mine: _BeforeForward) -> _BeforeForward | None:
        """None unless all ranks have come on this occasion. Of two on different ones, the earlier is alone."""
        if self._rendezvous is None:
            return None
        patience = Patience(self._limits(domain, slots, occasion))
        while True:
            have_all_come, numbers = self._rendezvous.attend(mine, patience)
            facts = _BeforeForward(*numbers)
            is_alike = facts.occasion == -facts.minus_occasion
            if have_all_come and is_alike:
                self._misses.clear()
                _check_sizes(facts)
                return facts
            if is_alike or mine.occasion < facts.occasion or patience.has_run_out:
                self._misses[occasion] += patience.has_run_out
                return None

    def _limits(self, domain: Domain, slots: Slots, occasion: _Occasion) -> Iterator[float]:
        """A wait is long where a broadcast may well matter, and short where a rank is likely to be alone."""
        groups, is_first = domain.topology.groups, domain.topology.rank == 0
        longest = process_groups.timeout_of(groups[0]).total_seconds() / 4 * 0.5 ** self._misses[occasion]
        short = short_while(groups) * 0.5 ** self._misses[occasion]
        long = min(_LONG_WHILE * short, longest)
        if occasion.kind == _TRAINING:
            usual, if_changed = (short if is_first else long), (long if self._at_start else longest)
        else:
            is_brief = is_first and occasion.kind != _WITHOUT_GRAD
            usual, if_changed = (short / 100 if is_brief else short), (short if is_first else long)
        yield usual
        if is_capturing(domain.device) or self._have_changed(slots):
            # In the middle of a step, a rank leaves the others only to evaluate, unless it is merely ahead of them.
            is_ahead = self._misses[occasion._replace(kind=_TRAINING)]
            is_in_a_step = self._has_seen_forward and (occasion.kind >= _WITHOUT_GRAD or is_ahead)
            yield longest if is_in_a_step else if_changed

    def _have_changed(self, slots: Slots) -> bool:
        """Whether they differ from what this rank has last read or received. It waits for a GPU."""
        now = _checksums(slots, parts_in)
        if self._readings:
            before = self._readings[-1].checksums
        elif self._at_start:
            return any(map(Checksum.is_edit_of, now, self._at_start))
        else:
            before = _checksums(slots, lambda some: self._copies.values_of(buffers_in(some)))
        return any(each.value not in (None, earlier.value) for each, earlier in zip(now, before, strict=True))

    def _take_unless_in_use(self, slots: Slots) -> None:
        """A buffer is in use if a graph has saved it, or a view of it."""
        buffers = buffers_in(slots.always_read)
        free = [*itertools.filterfalse(torch_private.is_entangled, buffers)] if self._steps_left else buffers
        self._copies.take(free)
        self._steps_left *= len(free) < len(buffers)


def _connect(domain: Domain) -> Rendezvous:
    return Rendezvous(domain.topology, len(_BeforeForward._fields), LABEL)


def _script_collectives() -> int:
    return 0 if dist.group.WORLD is None else collectives.count_on(dist.group.WORLD)


def _checksums(slots: Slots, parts_of: Callable[[Iterable[Slot]], list[Tensor]]) -> tuple[Checksum, Checksum]:
    return Checksum(parts_of(slots.always_read)), Checksum(parts_of(slots.statistics_read_now()))


def _hash_sizes(slots: Slots) -> int:
    return hash(tuple((part.itemsize, *part.shape) for part in parts_in(slots.all))) % 2**30


def _check_sizes(facts: _BeforeForward | _AfterRound) -> None:
    if facts.sizes != -facts.minus_sizes:
        raise error_for(Problem.UNEVEN_BUFFERS.code(), ())
