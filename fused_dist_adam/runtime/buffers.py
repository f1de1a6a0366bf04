"""Keeps a model's buffers equal to the first rank's, as DDP does.

Note [Broadcasting buffers]
---------------------------
DDP broadcasts them before most forwards. So do we, if all ranks come to that forward (pairing.py).

A rank that waits for them in vain goes on. It then takes the first rank's values as of the last round, which are right
unless that rank has changed them since. For this, each round ends with a broadcast into copies. The buffers themselves
keep their rank's values until the next forward, as under DDP, where a script may sum them over the ranks in between.

The next round checks that the ranks have read the same values wherever a broadcast was due (readings.py), and raises
otherwise. So for the training, the length of a wait decides only between DDP's result and an error.

Two kinds of buffer take their copies at once. One is the statistics of norm layers, which training does not read, so a
model that has no others trains without waiting. The other is all buffers of a model whose forward we do not see. If a
later backward has yet to read one of those, as that of a GAN's generator after the discriminator's, it is put off at
most until the optimizers have stepped.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .._platform import module_calls, torch_private
from .._platform.cuda import is_capturing
from ..domain import Domain
from ..errors import Problem, error_for
from .buffer_copies import LABEL, Copies
from .buffer_slots import Slot, Slots, buffers_in, parts_in, versions_of
from .coordinator import Member
from .pairing import Kind, Occasion, Pairing
from .readings import Checksum, Reading, Readings

_MOST_READINGS = 1024  # bounds a script that runs forward for ever, and never backward


class Buffers:
    """Those of one module. The optimizers that train it on the same ranks share this object."""

    def __init__(self, root: nn.Module, ranks: Collection[int]) -> None:
        self.root, self.ranks = weakref.ref(root), ranks
        self._members: list[weakref.ref[Member]] = []
        self._listed: Slots | None = None
        self._readings: deque[tuple[Occasion, Reading]] = deque(maxlen=_MOST_READINGS)  # since the last round
        self._versions_read: object = None  # by the latest of those
        self._at_start: tuple[Checksum, Checksum] | None = None  # until the first round
        self._copies = Copies()  # until the next forward
        self._round: object = None  # after which they were made
        self._steps_left = 0  # until copies that were put off are taken anyway
        self._any_rank_is_in_eval = False  # its model, or one of the norm layers, at the last round

    def serve(self, member: Member, find_own: Callable[[list[nn.Module]], Collection[int]], together: bool) -> bool:
        """`find_own` gives the ids of the buffers to leave out. `together` makes it collective.

        Returns False if there are none. As under DDP, later ones then stay local: one rank alone might add them.
        """
        self._find_own, self._listed = find_own, None
        if (slots := self._slots()) is None or not buffers_in(slots.all):
            return False
        if member not in self._live_members():
            self._pairing = Pairing(member.domain, width=3, together=together)
            self._members.append(weakref.ref(member))
            self._at_start = _checksums(slots, parts_in)
            self._copies.drop()
            self._readings.clear()
        self._listen()
        return True

    def outdate(self) -> None:
        """List them again before their next use. To look at the model now would wait for its gathers."""
        self._listed = None

    def before_backward(self) -> None:
        self._pairing.before_backward()

    def after_round(self, member: Member) -> None:
        assert member.rounds is not None
        if self._listed is not None and self._listed.are_outdated:
            self._listed = None
        domain, root, round = member.domain, self.root(), (member.rounds.position, member.rounds.count)
        if root is None or (slots := self._slots()) is None or round == self._round:
            return
        self._listen()
        takes_all = not self._pairing.has_seen_grad or is_capturing(domain.device)  # a replay calls no Python
        self._round, self._at_start = round, None
        have_agreed = self._compare_notes(domain, slots, root.training)
        self._copies.receive(domain.topology, buffers_in(slots.statistics), later=buffers_in(slots.always_read))
        self._steps_left = (self._steps_left or len(self._live_members())) if takes_all else 0
        if takes_all:
            self._take_unless_in_use(slots)
        if not have_agreed:
            raise error_for(Problem.UNSHARED_BUFFERS.code(), ())

    def after_step(self) -> None:
        if self._steps_left and self._listed is not None:
            self._steps_left -= 1
            self._take_unless_in_use(self._listed)

    def _live_members(self) -> list[Member]:
        return [member for reference in self._members if (member := reference()) is not None]

    def _slots(self) -> Slots | None:
        """None if the model is gone."""
        if self._listed is None and (root := self.root()) is not None:
            self._listed = Slots(root, self._find_own([root]))
        return self._listed

    def _listen(self) -> None:
        """The widest group goes first, so that a narrower one, as of experts, passes its values on."""
        if (root := self.root()) is not None:
            module_calls.listen(root, self._before_forward, order=-len(self.ranks))

    def _compare_notes(self, domain: Domain, slots: Slots, is_training: bool) -> bool:
        """Whether the forwards of this round have read what they should. It is collective."""
        pairing, is_first = self._pairing, domain.topology.rank == 0
        readings = Readings([(occasion.to_compare(is_training), reading) for occasion, reading in self._readings])
        self._readings.clear()
        if not domain.hosts.can_exchange:
            pairing.after_round(None, is_training)
            return True
        is_in_eval = not is_training or bool(slots.statistics_read_now())
        tallies = _sizes(slots), [is_in_eval], pairing.tally(), readings.tally(is_first)
        domain.hosts.maximum(numbers := np.array([*itertools.chain(*tallies)], np.int32), LABEL)
        largest = iter(numbers.tolist())
        sizes, in_eval, of_pairing, of_readings = ([*itertools.islice(largest, len(each))] for each in tallies)
        self._any_rank_is_in_eval = any(in_eval)
        pairing.after_round(of_pairing, is_training)
        _check_sizes(sizes)
        return readings.agree(domain.hosts, of_readings, is_first, LABEL)

    def _before_forward(self, root: nn.Module) -> None:
        member = next((each for each in reversed(self._live_members()) if each.is_active), None)
        if member is None or torch_private.in_backward() or (slots := self._slots()) is None or slots.are_lent:
            return
        occasion = self._pairing.occasion(root.training)
        if reads := bool(slots.always_read or self._any_rank_is_in_eval or slots.statistics_read_now()):
            with torch.no_grad():
                if self._pairing.must_ask(occasion):
                    self._note(slots, occasion, *self._share(member.domain, slots, occasion))
                elif self._pairing.has_asked(occasion) and self._may_read_anew(slots, occasion):
                    self._note(slots, occasion, is_due=False, was_broadcast=False)
        self._pairing.count(occasion, member.syncing, reads)
        self._copies.drop()
        self._steps_left = 0

    def _share(self, domain: Domain, slots: Slots, occasion: Occasion) -> tuple[bool, bool]:
        """Give the buffers the first rank's values if that is due. Returns that, and whether it took a broadcast."""
        is_captured, buffers = is_capturing(domain.device), buffers_in(slots.all)
        # A broadcast would queue behind the gathers that this forward is to overlap.
        do_copies_do = domain.options.gathers_overlap_forward and not is_captured and self._copies.look_current(buffers)
        mine = [not do_copies_do, *_sizes(slots)]
        is_due, largest = self._pairing.ask(occasion, mine, lambda: is_captured or self._have_changed(slots))
        if largest is not None:
            _check_sizes(largest[1:])
        is_broadcast = is_due and largest is not None and bool(largest[0])
        if is_broadcast:
            self._copies.receive(domain.topology, buffers)
        elif is_due and not is_captured:
            self._copies.take(buffers_in(slots.always_read))
        return is_due, is_broadcast

    def _note(self, slots: Slots, occasion: Occasion, is_due: bool, was_broadcast: bool) -> None:
        self._readings.append((occasion, Reading(_checksums(slots, parts_in), is_due, was_broadcast)))
        self._versions_read = versions_of(buffers_in(slots.all))

    def _may_read_anew(self, slots: Slots, occasion: Occasion) -> bool:
        """A long evaluation needs only one reading."""
        return occasion.kind is not Kind.EVALUATING or versions_of(buffers_in(slots.all)) != self._versions_read

    def _have_changed(self, slots: Slots) -> bool:
        """Whether they differ from what this rank has last read or received. It waits for a GPU."""
        now = _checksums(slots, parts_in)
        if self._readings:
            before = self._readings[-1][1].checksums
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


def _checksums(slots: Slots, parts_of: Callable[[Iterable[Slot]], list[Tensor]]) -> tuple[Checksum, Checksum]:
    return Checksum(parts_of(slots.always_read)), Checksum(parts_of(slots.statistics_read_now()))


def _sizes(slots: Slots) -> list[int]:
    """A hash and its negative, so that one maximum over the ranks gives both extremes."""
    sizes = hash(tuple((part.itemsize, *part.shape) for part in parts_in(slots.all))) % 2**30
    return [sizes, -sizes]


def _check_sizes(largest: Sequence[int]) -> None:
    if sum(largest):
        raise error_for(Problem.UNEVEN_BUFFERS.code(), ())
