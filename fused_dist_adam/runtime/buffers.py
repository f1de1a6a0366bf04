"""Keeps a model's buffers equal to the first rank's, as DDP does.

Note [Broadcasting buffers]
---------------------------
DDP broadcasts them before most forwards. So do we, if all ranks come to that forward (pairing.py).

A rank that waits for them in vain goes on. It then takes the first rank's values as of the last round, which are right
unless that rank has changed them since. For this, each round ends with a broadcast into copies. The buffers themselves
keep their rank's values until the next forward, as under DDP, where a script may sum them over the ranks in between.

The next round checks that the ranks have read the same values wherever a broadcast was due (readings.py), and raises
otherwise. No round may follow, as after a last evaluation. So a rank that comes late also compares its values with
those of the ranks that have gone on, and fails at exit. The length of a wait thus decides only between DDP's result and
an error.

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
from multiprocessing.util import Finalize

import numpy as np
import torch
from torch import Tensor, nn

from .._platform import module_calls, torch_private
from .._platform.cuda import is_capturing
from ..domain import Domain
from ..errors import Problem, call_at_exit, error_for, exit_with
from .buffer_copies import LABEL, Copies, broadcast
from .buffer_slots import Slot, Slots, buffers_in, parts_in, versions_of
from .coordinator import Member
from .pairing import Kind, Occasion, Pairing
from .readings import UNHEARD, Checksum, Reading, Readings, are_equal, extremes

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
        self._has_news = False  # see `_have_changed`
        self._at_exit: Finalize | None = None  # reports a forward that no round has checked
        self._any_rank_is_in_eval = False  # its model, or one of the norm layers, at the last round

    def serve(self, member: Member, find_own: Callable[[list[nn.Module]], Collection[int]], together: bool) -> bool:
        """`find_own` gives the ids of the buffers to leave out. `together` makes it collective.

        Returns False if there are none. As under DDP, later ones then stay local: one rank alone might add them.
        """
        self._find_own, self._listed = find_own, None
        if (slots := self._slots()) is None or not buffers_in(slots.all):
            return False
        if member not in self._live_members():
            self._pairing = Pairing(member.domain, width=3 + len(UNHEARD), together=together)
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
        self._round, self._at_start, self._has_news = round, None, False
        if self._at_exit is not None:
            self._at_exit.cancel()
            self._at_exit = None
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

        def go_on_alone() -> list[int]:
            """Returns the checksums of what this rank is going to read, which the ranks that come later hear."""
            if self._pairing.is_due_here and not is_captured:
                self._copies.take(buffers_in(slots.always_read))
                return extremes(_checksums(slots, parts_in))
            return UNHEARD

        mine = [not do_copies_do, *_sizes(slots), *UNHEARD]
        answer = self._pairing.ask(occasion, mine, lambda: is_captured or self._have_changed(slots), go_on_alone)
        needs_broadcast, sizes, theirs = answer.numbers[0], answer.numbers[1:3], answer.numbers[3:]
        if answer.have_all_come:
            _check_sizes(sizes)
        if is_broadcast := bool(answer.have_all_come and answer.is_due and needs_broadcast):
            broadcast(domain.topology, buffers)
            self._has_news = False
        elif answer.is_due and not is_captured:
            self._copies.take(buffers_in(slots.always_read))
            if theirs != UNHEARD:
                self._follow(domain, slots, theirs)
        return answer.is_due, is_broadcast

    def _follow(self, domain: Domain, slots: Slots, theirs: Sequence[int]) -> None:
        """Read what the ranks that have gone on did, if that is the copies. It waits for a GPU."""
        if domain.topology.rank and are_equal(theirs, extremes(self._checksums_of_copies(slots))):
            self._copies.overwrite(buffers_in(slots.all))
        if self._at_exit is None and not are_equal(theirs, extremes(_checksums(slots, parts_in))):
            self._at_exit = call_at_exit(exit_with, error_for(Problem.UNSHARED_BUFFERS.code(), ()))

    def _checksums_of_copies(self, slots: Slots) -> tuple[Checksum, Checksum]:
        return _checksums(slots, lambda some: self._copies.values_of(buffers_in(some)))

    def _note(self, slots: Slots, occasion: Occasion, is_due: bool, was_broadcast: bool) -> None:
        self._readings.append((occasion, Reading(_checksums(slots, parts_in), is_due, was_broadcast)))
        self._versions_read = versions_of(buffers_in(slots.all))

    def _may_read_anew(self, slots: Slots, occasion: Occasion) -> bool:
        """A long evaluation needs only one reading."""
        return occasion.kind is not Kind.EVALUATING or versions_of(buffers_in(slots.all)) != self._versions_read

    def _have_changed(self, slots: Slots) -> bool:
        """Whether they differ from what this rank has read or received since the last broadcast. It waits for a GPU."""
        now = _checksums(slots, parts_in)
        if self._readings:
            before = self._readings[-1][1].checksums
        else:
            before = self._at_start or self._checksums_of_copies(slots)
        is_first = self._at_start and not self._readings  # the script may have converted its new model
        for each, earlier in zip(now, before, strict=True):
            self._has_news |= each.is_edit_of(earlier) if is_first else each.value not in (None, earlier.value)
        return self._has_news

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
