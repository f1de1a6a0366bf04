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

Training does not read the statistics of norm layers. They just take their copies at the next forward, so a model that
has no other buffers trains without waiting.

If we do not see a forward (sightings.py), there is no right moment for a broadcast, since the script may sum or edit
the buffers at any time. So those that it may have read must be equal anyway, or the step raises. The statistics then
take their copies at once.
"""

from __future__ import annotations

import functools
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
from .buffer_slots import Slots, buffers_in, parts_in, versions_of
from .coordinator import Member
from .pairing import Kind, Occasion, Pairing
from .readings import UNHEARD, Checksum, Reading, Readings, are_equal, extremes
from .sightings import Sightings

_MOST_READINGS = 1024  # bounds a script that runs forward for ever, and never backward
_NO_COPIES = Copies()


class Buffers:
    """Those of one module. The optimizers that train it on the same ranks share this object."""

    def __init__(self, root: nn.Module, ranks: Collection[int]) -> None:
        self.root, self.ranks = weakref.ref(root), ranks
        self._members: list[weakref.ref[Member]] = []
        self._listed: Slots | None = None
        self._readings: deque[tuple[Occasion, Reading]] = deque(maxlen=_MOST_READINGS)  # since the last round
        self._versions_read: object = None  # by the latest of those
        self._at_start: tuple[Checksum, Checksum] | None = None  # until the first round
        self._copies = self._statistics = _NO_COPIES  # of the two kinds of buffer, until the next forward
        self._round: object = None  # after which they were made
        self._sightings = Sightings()
        self._has_news = False  # see `_have_changed`
        self._at_exit: Finalize | None = None  # reports a forward that no round has checked
        self._any_rank_is_in_eval = False  # its model, or one of the norm layers, at the last round

    def serve(self, member: Member, find_own: Callable[[list[nn.Module]], Collection[int]], together: bool) -> bool:
        """`find_own` gives the ids of the buffers to leave out. `together` makes it collective.

        Returns False if there are none. As under DDP, later ones then stay local: one rank alone might add them.
        """
        self._find_own, self._listed = find_own, None
        if (root := self.root()) is None or (slots := self._slots()) is None or not buffers_in(slots.all):
            return False
        if member not in self._live_members():
            self._pairing = Pairing(member.domain, width=3 + len(UNHEARD), together=together)
            self._members.append(weakref.ref(member))
            self._at_start = _checksums(slots)
            self._drop_copies()
            self._readings.clear()
        # The widest group goes first, so that a narrower one, as of experts, passes its values on.
        module_calls.listen([root], self._before_forward, order=-len(self.ranks))
        return True

    def outdate(self) -> None:
        """List them again before their next use. To look at the model now would wait for its gathers."""
        self._listed = None

    def before_backward(self) -> None:
        self._pairing.before_backward()

    def note_weights(self) -> None:
        """Call this for all `siblings` before `after_round`."""
        if (slots := self._slots()) is not None:
            self._sightings.note_weights(slots.weights.values())

    def after_round(self, member: Member, reached: Callable[[], Iterable[Tensor]], siblings: Iterable[Buffers]) -> None:
        """`siblings` are those of all of the optimizer's modules."""
        assert member.rounds is not None
        if self._listed is not None and self._listed.are_outdated:
            self._listed = None
        domain, root, round = member.domain, self.root(), (member.rounds.position, member.rounds.count)
        if root is None or (slots := self._slots()) is None or round == self._round:
            return
        self._round, self._at_start, self._has_news = round, None, False
        if self._at_exit is not None:
            self._at_exit.cancel()
            self._at_exit = None
        trained, others = (each for each in reached() if id(each) in slots.weights), (s._sightings for s in siblings)
        is_unseen = self._sightings.end_round(trained, others, root.training, is_capturing(domain.device))
        have_agreed, is_unseen = self._compare_notes(domain, slots, root.training, is_unseen, lambda: not [*reached()])
        self._drop_copies()
        self._copies = Copies(buffers_in(slots.always_read), domain.topology)
        self._statistics = Copies(buffers_in(slots.statistics), domain.topology)
        if is_unseen:
            self._require_equal(domain, slots)
            self._statistics.take(buffers_in(slots.statistics), even_if_changed=True)
        if not have_agreed:
            raise error_for(Problem.UNSHARED_BUFFERS.code(), ())

    def _require_equal(self, domain: Domain, slots: Slots) -> None:
        """All ranks report alike, whatever mode each one's norm layers are in."""
        if read := buffers_in(slots.always_read):
            domain.report_if(Problem.UNSEEN_FORWARD, self._copies.differ_from(read, domain.device))
        if self._any_rank_is_in_eval and slots.statistics:
            frozen = buffers_in(slots.statistics_read_now())
            domain.report_if(Problem.UNSEEN_FORWARD, self._statistics.differ_from(frozen, domain.device))

    def _live_members(self) -> list[Member]:
        return [member for reference in self._members if (member := reference()) is not None]

    def _slots(self) -> Slots | None:
        """None if the model is gone."""
        if self._listed is None and (root := self.root()) is not None:
            self._listed = Slots(root, self._find_own([root]))
        return self._listed

    def _compare_notes(
        self, domain: Domain, slots: Slots, is_training: bool, is_unseen: bool, is_empty: Callable[[], bool]
    ) -> tuple[bool, bool]:
        """Whether the forwards of this round have read what they should, and whether any rank has missed one."""
        pairing, is_first = self._pairing, domain.topology.rank == 0
        readings = Readings([(occasion.to_compare(is_training), reading) for occasion, reading in self._readings])
        self._readings.clear()
        if not domain.hosts.can_exchange:
            pairing.after_round(None, is_training, is_empty)
            return True, is_unseen
        is_in_eval = not is_training or bool(slots.statistics_read_now())
        tallies = _sizes(slots), [is_in_eval, is_unseen], pairing.tally(), readings.tally(is_first)
        domain.hosts.maximum(numbers := np.array([*itertools.chain(*tallies)], np.int32), LABEL)
        largest = iter(numbers.tolist())
        sizes, flags, of_pairing, of_readings = ([*itertools.islice(largest, len(each))] for each in tallies)
        self._any_rank_is_in_eval, is_unseen = map(bool, flags)
        pairing.after_round(of_pairing, is_training, is_empty)
        _check_sizes(sizes)
        return readings.agree(domain.hosts, of_readings, is_first, LABEL), is_unseen

    def _before_forward(self, root: nn.Module) -> None:
        member = next((each for each in reversed(self._live_members()) if each.is_active), None)
        if member is None or torch_private.in_backward() or module_calls.is_traced():
            return
        if (slots := self._slots()) is None or slots.are_lent:
            return
        occasion = self._pairing.occasion(root.training)
        reads = bool(slots.always_read or self._any_rank_is_in_eval or slots.statistics_read_now())
        is_captured, was_broadcast = is_capturing(member.domain.device), False
        with torch.no_grad():
            if not is_captured:
                self._statistics.take(buffers_in(slots.statistics))
            if reads and self._pairing.must_ask(occasion):
                was_broadcast = self._share(member.domain, slots, occasion)
            elif reads and self._pairing.has_asked(occasion) and self._may_read_anew(slots, occasion):
                self._note(slots, occasion, is_due=False, was_broadcast=False)
        self._pairing.count(occasion, member.syncing, reads)
        self._sightings.note_forward(occasion.has_grad, root.training, is_captured and was_broadcast)
        self._drop_copies()

    def _share(self, domain: Domain, slots: Slots, occasion: Occasion) -> bool:
        """Give the buffers the first rank's values if that is due. Returns whether it took a broadcast."""
        is_captured = is_capturing(domain.device)
        read, statistics = buffers_in(slots.always_read), buffers_in(slots.statistics)
        # A broadcast would queue behind the gathers that this forward is to overlap.
        may_overlap = domain.options.gathers_overlap_forward and not is_captured
        do_copies_do = may_overlap and self._copies.look_current(read) and self._statistics.look_current(statistics)
        own = functools.cache(lambda: Checksum(parts_in(slots.always_read)))  # called before copies replace them

        def go_on_alone() -> list[int]:
            """Returns the checksums of what this rank is going to read, which the ranks that come later hear."""
            if self._pairing.is_due_here and not is_captured:
                own()
                self._copies.take(read)
                return extremes(_checksums(slots))
            return UNHEARD

        mine = [not do_copies_do, *_sizes(slots), *UNHEARD]
        answer = self._pairing.ask(occasion, mine, lambda: is_captured or self._have_changed(slots), go_on_alone)
        needs_broadcast, sizes, theirs = answer.numbers[0], answer.numbers[1:3], answer.numbers[3:]
        if answer.have_all_come:
            _check_sizes(sizes)
        replaced = None if answer.have_all_come else own()
        if is_broadcast := bool(answer.have_all_come and answer.is_due and needs_broadcast):
            broadcast(domain.topology, [*read, *statistics])
            self._has_news = False
        elif answer.is_due and not is_captured:
            self._copies.take(read)
            if theirs != UNHEARD:
                self._follow(domain, slots, theirs)
        self._note(slots, occasion, answer.is_due, is_broadcast, replaced)
        return is_broadcast

    def _follow(self, domain: Domain, slots: Slots, theirs: Sequence[int]) -> None:
        """Read what the ranks that have gone on did, if that is the copies. It waits for a GPU."""
        if domain.topology.rank and are_equal(theirs, extremes(self._checksums_of_copies(slots))):
            self._copies.take(buffers_in(slots.always_read), even_if_changed=True)
            self._statistics.take(buffers_in(slots.statistics), even_if_changed=True)
        if self._at_exit is None and not are_equal(theirs, extremes(_checksums(slots))):
            self._at_exit = call_at_exit(exit_with, error_for(Problem.UNSHARED_BUFFERS.code(), ()))

    def _checksums_of_copies(self, slots: Slots) -> tuple[Checksum, Checksum]:
        return (
            Checksum(self._copies.values_of(buffers_in(slots.always_read))),
            Checksum(self._statistics.values_of(buffers_in(slots.statistics_read_now()))),
        )

    def _drop_copies(self) -> None:
        self._copies = self._statistics = _NO_COPIES

    def _note(
        self, slots: Slots, occasion: Occasion, is_due: bool, was_broadcast: bool, own: Checksum | None = None
    ) -> None:
        self._readings.append((occasion, Reading(_checksums(slots), is_due, was_broadcast, own)))
        self._versions_read = versions_of(buffers_in(slots.all))

    def _may_read_anew(self, slots: Slots, occasion: Occasion) -> bool:
        """A long evaluation needs only one reading."""
        return occasion.kind is not Kind.EVALUATING or versions_of(buffers_in(slots.all)) != self._versions_read

    def _have_changed(self, slots: Slots) -> bool:
        """Whether they differ from what this rank has read or received since the last broadcast. It waits for a GPU."""
        now = _checksums(slots)
        if self._readings:
            before = self._readings[-1][1].checksums
        else:
            before = self._at_start or self._checksums_of_copies(slots)
        is_first = self._at_start and not self._readings  # the script may have converted its new model
        for each, earlier in zip(now, before, strict=True):
            self._has_news |= each.is_edit_of(earlier) if is_first else each.value not in (None, earlier.value)
        return self._has_news


def _checksums(slots: Slots) -> tuple[Checksum, Checksum]:
    return Checksum(parts_in(slots.always_read)), Checksum(parts_in(slots.statistics_read_now()))


def _sizes(slots: Slots) -> list[int]:
    """A hash and its negative, so that one maximum over the ranks gives both extremes."""
    sizes = hash(tuple((part.itemsize, *part.shape) for part in parts_in(slots.all))) % 2**30
    return [sizes, -sizes]


def _check_sizes(largest: Sequence[int]) -> None:
    if sum(largest):
        raise error_for(Problem.UNEVEN_BUFFERS.code(), ())
