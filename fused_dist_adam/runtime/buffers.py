"""Keeps a model's buffers equal to the first rank's, as DDP does.

Note [Broadcasting buffers]
---------------------------
DDP broadcasts before a forward, unless the one before ran under `no_grad` or `no_sync`. A rank that runs a forward
alone goes round the wrapper. Without a wrapper both calls look alike, so a forward counts as one through the wrapper if
all ranks run it. They find that out at a `Rendezvous`, and broadcast if all come.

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
from torch import Tensor, nn

from .._platform import module_calls, process_groups, torch_private
from .._platform.cuda import is_capturing
from ..comm.rendezvous import Patience, Rendezvous
from ..comm.waits import short_while
from ..domain import Domain
from ..errors import Problem, error_for
from .buffer_copies import LABEL, Copies
from .buffer_slots import Slot, Slots, buffers_in, parts_in, versions_of
from .coordinator import Member
from .readings import Checksum, Reading, Readings

_LONG_WHILE = 6  # short whiles
_TRAINING, _WITH_GRAD, _WITHOUT_GRAD = range(3)  # kinds of forward; the last is counted on for the model's mode


class _BeforeForward(NamedTuple):
    """What the ranks tell each other. Each learns the largest that any has."""

    kind: int
    minus_kind: int
    sizes: int  # a hash
    minus_sizes: int
    is_due: int  # see `Buffers._vote`
    needs_broadcast: int  # the copies will not do


class _AfterRound(NamedTuple):
    sizes: int
    minus_sizes: int
    rendezvous_count: int
    has_no_rendezvous: int
    is_in_eval: int  # the model, or one of its norm layers
    is_due: int  # before the next forward


class Buffers:
    """Those of one module. The optimizers that train it on the same ranks share this object."""

    def __init__(self, root: nn.Module, ranks: Collection[int]) -> None:
        self.root, self.ranks = weakref.ref(root), ranks
        self._members: list[weakref.ref[Member]] = []
        self._listed: Slots | None = None
        self._rendezvous: Rendezvous | None = None
        self._misses = collections.Counter[int]()  # rendezvous given up in a row, by the kind of forward
        self._owes_finish = False
        self._readings = Readings()
        self._at_start: tuple[Checksum, Checksum] | None = None  # until the first round
        self._copies = Copies()  # until the next forward
        self._steps_left = 0  # until copies that were put off are taken anyway
        self._round: object = None  # after which they were made
        self._last_was_syncing = True  # the latest forward with gradients was outside `no_sync`
        self._without_grad: set[bool] = set()  # `training`, in each forward since that one
        self._forwards = 0  # since the last round
        self._versions_read: object = None  # by the latest forward; a long evaluation needs only one reading
        self._has_seen_forward = False  # with gradients, since the last round
        self._trains_in_eval = self._any_rank_is_in_eval = False  # at the last round

    def serve(self, member: Member, find_own: Callable[[list[nn.Module]], Collection[int]], together: bool) -> None:
        """`find_own` gives the ids of the buffers to leave out. `together` makes it collective."""
        self._find_own, self._listed = find_own, None
        slots = self._slots()
        if member not in self._live_members():
            self._members.append(weakref.ref(member))
            self._last_was_syncing, self._without_grad, self._forwards = True, set(), 0
            self._copies, self._readings = Copies(), Readings()
            self._at_start = _checksums(slots, parts_in) if slots else None
            self._rendezvous = _connect(member.domain) if slots and together else None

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
        readings, self._readings, self._at_start = self._readings, Readings(), None
        self._round, self._last_was_syncing, self._has_seen_forward = round, True, False
        self._trains_in_eval, self._owes_finish = not root.training, False
        self._misses.clear()
        have_agreed = not domain.hosts.can_exchange or self._compare_notes(domain, slots, readings)
        self._copies.receive(domain.topology, buffers_in(slots.statistics), later=buffers_in(slots.always_read))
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
        is_in_eval = self._trains_in_eval or bool(slots.statistics_read_now())
        mine = _AfterRound(
            sizes, -sizes, count, self._rendezvous is None, is_in_eval, self._vote(not self._without_grad)
        )
        domain.hosts.maximum(numbers := np.array([*mine, *readings.tally(self._trains_in_eval)], np.int32), LABEL)
        facts, tally = _AfterRound(*numbers[: len(mine)].tolist()), numbers[len(mine) :].tolist()
        self._any_rank_is_in_eval, self._forwards = bool(facts.is_in_eval), 0
        self._without_grad = set() if facts.is_due % 2 else {False, True}
        if self._rendezvous is None or facts.has_no_rendezvous:
            self._rendezvous = _connect(domain)
        else:
            self._rendezvous.catch_up(facts.rendezvous_count)
        _check_sizes(facts)
        return readings.agree(domain.hosts, tally, self._trains_in_eval, LABEL)

    def _before_forward(self, root: nn.Module) -> None:
        member = next((each for each in reversed(self._live_members()) if each.is_active), None)
        if member is None or torch_private.in_backward() or (slots := self._slots()) is None:
            return
        has_grad, is_training, without_grad = torch.is_grad_enabled(), root.training, self._without_grad
        is_due = self._last_was_syncing and not without_grad
        # The others are asked even if it is not due here: this rank may have run those without gradients alone.
        asks = self._last_was_syncing and (has_grad or is_training not in without_grad)
        if slots.always_read or self._any_rank_is_in_eval or slots.statistics_read_now():
            with torch.no_grad():
                shared = self._share(member.domain, slots, has_grad, is_training, is_due) if asks else (False, False)
                versions = versions_of(buffers_in(slots.all))
                if asks or (not has_grad and (is_training or versions != self._versions_read)):
                    self._readings.all.append(Reading(_checksums(slots, parts_in), has_grad, is_training, *shared))
                self._versions_read = versions
        if has_grad:
            self._last_was_syncing, self._has_seen_forward = member.syncing, True
        self._without_grad, self._steps_left = set() if has_grad else without_grad | {is_training}, 0
        self._forwards += 1
        self._copies.drop()

    def _share(
        self, domain: Domain, slots: Slots, has_grad: bool, is_training: bool, is_due: bool
    ) -> tuple[bool, bool]:
        """Give the buffers the first rank's values if that is due. Returns that, and whether it took a broadcast."""
        kind = _WITHOUT_GRAD + is_training
        if has_grad:
            kind = _TRAINING if is_training or self._trains_in_eval else _WITH_GRAD
        # A broadcast would queue behind the gathers that this forward is to overlap.
        do_copies_do = domain.options.gathers_overlap_forward and not is_capturing(domain.device)
        do_copies_do = do_copies_do and self._copies.look_current(buffers_in(slots.all))
        sizes, vote = _hash_sizes(slots), self._vote(is_due)
        facts = self._meet(domain, slots, _BeforeForward(kind, -kind, sizes, -sizes, vote, not do_copies_do))
        is_due = is_due if facts is None else bool(facts.is_due % 2)
        is_broadcast = facts is not None and is_due and bool(facts.needs_broadcast)
        if is_broadcast:
            self._copies.receive(domain.topology, buffers_in(slots.all))
        elif is_due and not is_capturing(domain.device):
            self._copies.take(buffers_in(slots.always_read))
        return is_due, is_broadcast

    def _vote(self, is_due: bool) -> int:
        """The lowest bit of the largest vote decides. It comes from a rank that has run no forward alone."""
        return is_due - 2 * min(self._forwards, 2**29)

    def _meet(self, domain: Domain, slots: Slots, mine: _BeforeForward) -> _BeforeForward | None:
        """None unless all ranks have come with the same kind of forward. One that trains outwaits other kinds."""
        if self._rendezvous is None:
            return None
        patience, self._owes_finish = Patience(self._limits(domain, slots, mine.kind)), True
        while True:
            have_all_come, numbers = self._rendezvous.attend(mine, patience)
            facts = _BeforeForward(*numbers)
            is_alike = facts.kind == -facts.minus_kind
            if have_all_come and is_alike:
                self._misses.clear()
                _check_sizes(facts)
                return facts
            if is_alike or mine.kind != _TRAINING or patience.has_run_out:
                self._misses[mine.kind] += patience.has_run_out
                return None

    def _limits(self, domain: Domain, slots: Slots, kind: int) -> Iterator[float]:
        """A wait is long where a broadcast may well matter, and short where a rank is likely to be alone."""
        groups, is_first = domain.topology.groups, domain.topology.rank == 0
        longest = process_groups.timeout_of(groups[0]).total_seconds() / 4 * 0.5 ** self._misses[kind]
        short = short_while(groups) * 0.5 ** self._misses[kind]
        long = min(_LONG_WHILE * short, longest)
        if kind == _TRAINING:
            yield short if is_first else long
        else:
            yield short / 100 if is_first else short
        if is_capturing(domain.device) or self._have_changed(slots):
            # A rank seldom leaves the others in the middle of a step, or for a forward like theirs once they train.
            is_surely_common = self._has_seen_forward or (kind == _TRAINING and not self._at_start)
            yield longest if is_surely_common else long if kind == _TRAINING else short

    def _have_changed(self, slots: Slots) -> bool:
        """Whether they differ from what this rank has last read or received. It waits for a GPU."""

        now = _checksums(slots, parts_in)
        if self._readings.all:
            pairs = zip(now, self._readings.all[-1].checksums, strict=True)
            return any(each.value not in (None, before.value) for each, before in pairs)
        received = self._at_start or _checksums(slots, lambda some: self._copies.values_of(buffers_in(some)))
        return any(map(Checksum.is_edit_of, now, received))

    def _take_unless_in_use(self, slots: Slots) -> None:
        """A buffer is in use if a graph has saved it, or a view of it."""
        buffers = buffers_in(slots.always_read)
        free = [*itertools.filterfalse(torch_private.is_entangled, buffers)] if self._steps_left else buffers
        self._copies.take(free)
        self._steps_left *= len(free) < len(buffers)


def _connect(domain: Domain) -> Rendezvous:
    return Rendezvous(domain.topology, len(_BeforeForward._fields), LABEL)


def _checksums(slots: Slots, parts_of: Callable[[Iterable[Slot]], list[Tensor]]) -> tuple[Checksum, Checksum]:
    return Checksum(parts_of(slots.always_read)), Checksum(parts_of(slots.statistics_read_now()))


def _hash_sizes(slots: Slots) -> int:
    return hash(tuple((part.itemsize, *part.shape) for part in parts_in(slots.all))) % 2**30


def _check_sizes(facts: _BeforeForward | _AfterRound) -> None:
    if facts.sizes != -facts.minus_sizes:
        raise error_for(Problem.UNEVEN_BUFFERS.code(), ())
