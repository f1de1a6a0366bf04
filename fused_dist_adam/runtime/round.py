"""Drives the reduction of gradients through a backward pass, for all optimizers on one set of groups.

Note [A round]
--------------
One backward outside `no_sync` is one round:

1. Each bucket is launched once, in the agreed order, as soon as it and those before it wait for no more gradients.
2. The end of backward launches the rest, with zeros for missing gradients.
3. The hosts tell each other which parameters were used, which arrived late, and what went wrong. No host waits for its
   GPU to do so: see Note [Between the hosts] in comm/hosts.py.
4. Buckets with late gradients are reduced again, and the exchange is repeated.

Buckets that no rank has used for a while are left out of steps 1 and 2; a gradient for one of them counts as late.
Optimizers may have backward passes of their own, as those of a GAN do. So "a while" is counted apart for each *kind* of
round: which optimizer stepped last, and which ones the round before reached.

Under `static_graph` only the first round has an exchange. Later ones must use the same parameters.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import StreamOrder, selected
from ..errors import RESTART, Problem, SharedError, error_for, is_out_of_memory, logger
from ..plan.planned import Launches, Planner
from ..plan.schedule import Schedule
from ..state.param_info import ParamInfo
from .exchange import Agreed, Report, exchange
from .hooks import Waiter, at_end_of_backward
from .pipeline import Pipeline
from .reducer import Reducer, Sent

if TYPE_CHECKING:
    from .coordinator import Member


class Phase(enum.Enum):
    IDLE = enum.auto()
    OPEN = enum.auto()  # a backward is running, and buckets are launched as they fill
    CLOSING = enum.auto()  # the remaining buckets are launched, and the ranks compare notes
    FAILED = enum.auto()  # backward raised; the other ranks still wait for this rank's remaining collectives
    ABANDONING = enum.auto()  # those are being run, with zeros
    BROKEN = enum.auto()  # our own code was interrupted, and nobody knows which collectives have run


_NEXT = {
    Phase.IDLE: {Phase.OPEN, Phase.CLOSING, Phase.FAILED},  # without a backward: grad_sync(), and catching up
    Phase.OPEN: {Phase.CLOSING, Phase.FAILED, Phase.BROKEN},
    Phase.CLOSING: {Phase.IDLE, Phase.FAILED, Phase.BROKEN},
    Phase.FAILED: {Phase.ABANDONING},
    Phase.ABANDONING: {Phase.IDLE, Phase.FAILED, Phase.BROKEN},
    Phase.BROKEN: set(),
}


class Rounds:
    """Rows here count through the parameters of all members' domains, and buckets are numbered across them too."""

    _included: list[Member]  # in the latest round
    _active: list[Reducer]  # theirs

    def __init__(self, first: Member) -> None:
        self.position = first.position
        self.count = 0  # rounds begun
        self.has_failed = False  # whether results that are still in flight belong to a backward that raised
        self.streams = StreamOrder(first.domain.device)
        self._device, self._is_static = first.domain.device, first.domain.options.is_static
        self._phase = Phase.IDLE
        self._due: deque[tuple[int, bool]] = deque()  # released by the schedule, and not yet in the pipeline
        self._backward = -1  # the one that opened the round
        self._waiter: weakref.ref[Waiter] | None = None
        self._releasing: threading.Thread | None = None
        self._is_reentrant = False  # whether the model runs backward passes inside backward
        self.keep([first])

    @property
    def phase(self) -> Phase:
        self.notice_failure()
        return self._phase

    @property
    def is_running(self) -> bool:
        """Unlike `phase`, it changes nothing, and so is safe on any thread."""
        return self._phase in (Phase.CLOSING, Phase.ABANDONING) or self._live_waiter() is not None

    # Backward

    def enter(self, member: Member) -> None:
        """A backward pass, or one inside it, is about to give `member` its first gradient."""
        self.recover()
        if self._phase is Phase.IDLE and member.syncing:
            self._open()
        elif self._phase is Phase.OPEN and torch_private.backward_id() != self._backward:
            if not self._schedule.counts_arrivals:
                self._planner.leave_plan()
            self._is_reentrant = self._schedule.counts_arrivals = True
        if self._phase is not Phase.OPEN or member not in self._included:
            for each in self.members:  # another rank's backward may reach those that this one's does not
                each.held_back |= each is member or not each.syncing

    def arrived(self, row: int) -> None:
        """A gradient from autograd has been stored."""
        if launches := self._planner.arrive(row):
            try:
                self._launch(launches)
            except BaseException as error:
                self._stop_launching(error)
                raise

    def reduce_now(self, member: Member) -> None:
        """A round without a backward."""
        self._begin([member])
        self._finish(Phase.CLOSING)

    def note_step(self, member: Member) -> None:
        self._stepped = self.members.index(member) if member in self.members else 0

    def keep(self, members: Iterable[Member]) -> None:
        """Go on with these members alone, and let go of the others' memory. All ranks pass the same."""
        self.members = list(members)
        self._stepped = self._reached = 0  # together, the kind of the next round
        self._dropped: list[Member] = []  # gone on some rank, as the latest exchange has told
        if self.members:
            self._topology, self._hosts = self.members[0].domain.topology, self.members[0].domain.hosts
        self._lay_out([])

    # Failures

    @property
    def can_recover(self) -> bool:
        is_releasing = self._releasing is not None and self._releasing.is_alive()
        return is_releasing or self.phase in (Phase.IDLE, Phase.FAILED)

    def notice_failure(self) -> None:
        """A backward that raises skips its callbacks, and leaves the round open. This does not communicate."""
        if self._phase is Phase.OPEN and (self._live_waiter() is None or not torch_private.in_backward()):
            self._stop(Phase.FAILED)

    def recover(self) -> None:
        """Run the collectives that a failed round still owes the other ranks."""
        if self._releasing is not None:
            self._releasing.join()
            self._releasing = None
        if self.phase is Phase.FAILED:
            self._finish(Phase.ABANDONING)
        elif self._phase in (Phase.BROKEN, Phase.CLOSING, Phase.ABANDONING):  # the latter were cut short too
            raise RuntimeError(
                f"an earlier backward was interrupted on this rank while it was sending gradients. {RESTART}; "
                "state_dict() still gives the last step"
            )

    def catch_up(self, count: int) -> None:
        """As `recover`, and then fail the rounds that other ranks have begun without this one."""
        self.recover()
        while self.count < count:
            self._begin(None)
            self._stop(Phase.FAILED)
            self.recover()

    def release_peers(self) -> None:
        """As `recover`, without blocking: some ranks may wait in the failed round, and others never enter it."""
        if self.phase is not Phase.FAILED or self._releasing is not None:
            return

        def abandon() -> None:
            # An error leaves the round broken, which `recover` reports.
            with contextlib.suppress(Exception), selected(self._device):
                self._finish(Phase.ABANDONING)

        self._releasing = threading.Thread(target=abandon, name="fused_dist_adam", daemon=True)
        self._releasing.start()

    # The start of a round

    def _open(self) -> None:
        self._begin(None)
        for member in self._included:
            self._is_reentrant |= member.inspect_model()
        self._schedule.never_wait = not self._is_static and any(each.model_communicates for each in self._included)
        # Autograd cannot tell which parameters a reentrant checkpoint will reach.
        self._schedule.counts_arrivals = self._is_reentrant or self._static is not None
        first = self._included[0]
        overlaps = not first.must_wait_its_turn(self._is_reentrant)
        self._planner.begin(self._reaches if overlaps else None, may_plan=first.domain.steady.enabled)
        waiter = Waiter(self._end, self.position)
        at_end_of_backward(waiter)
        self._waiter, self._backward = weakref.ref(waiter), torch_private.backward_id()
        self._enter(Phase.OPEN)

    def _begin(self, members: list[Member] | None) -> None:
        """`None` stands for all that are outside `no_sync`, whether or not this rank's backward reaches them."""
        if len(self.members) > 1 and any(member.is_undecided for member in self.members):
            gc.collect()  # one that the script has dropped may linger in a reference cycle on some of the ranks
            if any(member.is_undecided and member.is_dropped for member in self.members):
                self.keep(member for member in self.members if not (member.is_undecided and member.is_dropped))
        owners = {reducer: member for member in self.members for reducer in member.reducers()}
        if [(reducer, len(reducer.domain.infos)) for reducer in owners] != self._layout:
            self._lay_out(list(owners))
        self._add_new_buckets()
        reducing = list(dict.fromkeys(owners.values()))
        self._included = members or [member for member in reducing if member.syncing] or reducing
        self._active = [reducer for reducer, member in owners.items() if member in self._included]
        for reducer in self._active:
            reducer.sent, reducer.was_in_a_round = Sent(), True
        left_out: Collection[int] = ()
        if len(self._active) < len(owners):
            left_out = {number for number, (reducer, _) in enumerate(self._buckets) if reducer not in self._active}
        self._schedule.begin((self._stepped, self._reached) if len(self.members) > 1 else None, left_out)
        self._planner.begin(None, may_plan=False)

    def _lay_out(self, reducers: Sequence[Reducer]) -> None:
        """Number the rows, and forget what was learned under other numbers."""
        self._layout = [(reducer, len(reducer.domain.infos)) for reducer in reducers]
        self._infos: list[ParamInfo] = []
        for reducer in reducers:
            reducer.first_row = len(self._infos)
            self._infos += reducer.domain.infos
        self.pipeline = Pipeline(min((reducer.domain.options.pipeline_size for reducer in reducers), default=1))
        self._schedule = Schedule()
        self._planner = Planner(self._schedule)
        self._buckets: list[tuple[Reducer, Any]] = []  # by their numbers in the schedule
        self._ordered = 0  # how many there were when their order was last agreed
        self._static: tuple[set[int], Agreed] | None = None  # what every round uses here, and the first exchange
        self._included, self._active = [], []

    def _add_new_buckets(self) -> None:
        if len(self._buckets) == sum(len(reducer.buckets) for reducer, _ in self._layout):
            return
        known = {bucket for _, bucket in self._buckets}
        # Later optimizers tend to hold later layers, whose gradients come first.
        for reducer, _ in sorted(self._layout, key=lambda pair: -pair[0].member.position):
            for bucket in (bucket for bucket in reducer.buckets if bucket not in known):
                self._buckets.append((reducer, bucket))
                rows = [reducer.first_row + row for row in bucket.rows]
                self._schedule.add_bucket(rows, len(bucket.messages) > 1, not reducer.domain.options.overlap_grad_sync)

    def _reaches(self, rows: list[int]) -> list[bool]:
        params: list[Tensor] = [self._infos[row].param for row in rows]
        if self._schedule.counts_arrivals:
            return [param.requires_grad for param in params]
        return torch_private.will_get_gradients(params)

    # Launches

    def _launch(self, launches: Launches, again: bool = False) -> None:
        due = self._due
        due += launches
        if torch.is_grad_enabled() or torch_private.is_profiling():  # otherwise these contexts only cost time
            while due:
                with torch.no_grad(), torch_private.profiled("reduce", self._buckets[due[0][0]][1].name):
                    self._launch_next(again)
        while due:
            self._launch_next(again)

    def _launch_next(self, again: bool) -> None:
        number, may_wait = self._due[0]
        reducer, bucket = self._buckets[number]
        send = reducer.send_zeros if self.has_failed or reducer.is_dropped else reducer.send
        transfers = send(bucket, not (again or self._schedule.wide_rounds[number]))
        self._due.popleft()
        self.pipeline.add(transfers, reducer.domain.transport.spreads_launches, may_wait)

    def _stop_launching(self, error: BaseException) -> None:
        """A launch allocates before it sends, so after running out of memory it can be made again."""
        self._stop(Phase.FAILED if is_out_of_memory(error) else Phase.BROKEN)

    def _drain(self) -> None:
        self.pipeline.drain()
        for reducer in self._active:
            reducer.drain()

    # The end of a round

    def _end(self, waiter: Waiter) -> None:
        self._is_reentrant = self._is_reentrant or waiter.was_nested
        if waiter is self._live_waiter() and self._phase is Phase.OPEN:
            self._finish(Phase.CLOSING)

    def _finish(self, phase: Phase) -> None:
        had_backward = self._phase is Phase.OPEN
        self._enter(phase)
        for member in self._included:
            member.held_back = member.held_back and phase is Phase.ABANDONING
        with torch_private.profiled("finish round"), torch.no_grad():
            try:
                self.streams.follow()
                rest, was_planned = self._planner.finish()
                self._launch([(bucket, True) for bucket in rest])
            except BaseException as error:
                self._stop_launching(error)
                raise
            logger.debug("round %d %s", self.count, "followed its plan" if was_planned else "had no plan that fitted")
            if had_backward and not was_planned:
                self._included[0].domain.steady.left_for("another order of gradients")
            try:
                agreed = self._finish_dynamic() if self._static is None else self._finish_static(*self._static)
                if agreed is not None and had_backward:
                    self._note_reached(agreed.reached)
            except SharedError:
                self._close()
                raise
            except BaseException:
                self._stop(Phase.BROKEN)
                raise
            self._close()

    def _close(self) -> None:
        self.streams.reset()
        if self._dropped:
            self.keep(member for member in self.members if member not in self._dropped)
        self._enter(Phase.IDLE)

    def _finish_static(self, used_here: set[int], agreed: Agreed) -> Agreed | None:
        late = self._late()
        self._drain()
        for reducer in self._active:
            reducer.measure()
        self._topology.count_backward()
        if self.has_failed:
            return None
        changed = late | (self._sent().used ^ used_here)
        for reducer in self._active:
            if rows := self._rows_of(reducer, changed):
                reducer.domain.report(Problem.GRAPH_CHANGED, min(rows))
            reducer.conclude(self._rows_of(reducer, agreed.used))
        return agreed

    def _finish_dynamic(self) -> Agreed | None:
        schedule, late = self._schedule, self._late()
        if (agreed := self._exchange(late, self._sent().kept)) is None:
            return None
        used_here = self._sent().used | late if self._is_static else set()
        if agreed.late:
            self._included[0].domain.steady.left_for("a late gradient")
            for reducer in self._active:
                reducer.place(self._rows_of(reducer, agreed.late))
            self._add_new_buckets()
            self._launch([(bucket, True) for bucket in schedule.buckets_of(agreed.late)], again=True)
            second = self._exchange(set(), set())
            assert second is not None
            agreed = agreed._replace(used=agreed.used | agreed.late, wide=second.wide)
        launched = {self._buckets[number][0] for number in schedule.buckets}
        for reducer in self._active:
            if (used := self._rows_of(reducer, agreed.used)) or reducer in launched:
                reducer.measure()
                reducer.conclude(used)
        if self._ordered != len(self._buckets):
            self._agree_on_order()
        schedule.conclude(agreed.used, agreed.wide, for_good=self._is_static)
        if self._is_static:
            self._static = used_here, agreed
        return agreed

    def _late(self) -> set[int]:
        """The rows whose gradient on this rank has missed its bucket."""
        if self.has_failed:
            return set()
        late, unscheduled = self._schedule.late | self._sent().postponed, self._schedule.unscheduled(len(self._infos))
        for reducer in self._active:
            if not reducer.is_dropped:
                waiting = filter(reducer.has_local, self._rows_of(reducer, unscheduled))
                late.update(reducer.first_row + row for row in waiting)
        return late

    def _exchange(self, late: set[int], kept: set[int]) -> Agreed | None:
        """Returns None if this rank's backward has failed, and raises on a problem of any rank."""
        self._drain()
        sent = self._sent()
        problem = max([0, *(Problem.shifted(each.domain.take_problem(), each.first_row) for each in self._active)])
        included = hash(tuple(reducer.first_row for reducer in self._active)) % 2**31
        dropped = [member.is_dropped for member in self.members]
        mine = Report(
            self.has_failed, problem, included, dropped, sent.used, self._schedule.arrivals, late, sent.wide, kept
        )
        agreed = exchange(self._hosts, len(self._infos), mine)
        self._dropped += itertools.compress(self.members, agreed.dropped)
        for reducer in [reducer for reducer in self._active if reducer.member in self._dropped]:
            self._active.remove(reducer)
            agreed = agreed.without(range(reducer.first_row, reducer.first_row + len(reducer.domain.infos)))
        problem = agreed.problem or min(map(Problem.UNEVEN_ZEROING.code, agreed.unevenly_kept), default=0)
        if problem or not agreed.late:  # otherwise this backward has a second exchange
            self._topology.count_backward()
        if self.has_failed:
            return None
        if problem:
            self._spoil()
            raise error_for(problem, self._infos)
        return agreed

    def _agree_on_order(self) -> None:
        """Follow the order in which the first rank's buckets filled up."""
        order = np.array(self._schedule.order_of_filling(), np.int32) * (self._topology.rank == 0)
        if len(order):
            self._hosts.maximum(order, "the order of buckets")
        self._schedule.reorder(order.tolist())
        ordered = [self._buckets[number] for number in self._schedule.order]
        for reducer, _ in self._layout:
            reducer.reorder([bucket for owner, bucket in ordered if owner is reducer])
        self._ordered = len(self._buckets)

    def _note_reached(self, rows: set[int]) -> None:
        if len(self.members) > 1:
            self._reached = hash(tuple(each.first_row for each in self._active if self._rows_of(each, rows)))
        for member in self._included:
            for watcher in member.watchers:
                watcher.after_backward(lambda: (self._infos[row].param for row in rows))

    # Small parts

    def _sent(self) -> Sent:
        """Of all domains together."""
        if len(self._layout) == 1:
            return self._layout[0][0].sent
        total = Sent()
        for reducer in self._active:
            for rows, theirs in zip(total, reducer.sent, strict=True):
                rows.update(reducer.first_row + row for row in theirs)
        return total

    def _rows_of(self, reducer: Reducer, rows: set[int]) -> set[int]:
        """Those of `rows` that are in the reducer's domain, counted from its start."""
        first, count = reducer.first_row, len(reducer.domain.infos)
        return rows if len(self._layout) == 1 else {row - first for row in rows if first <= row < first + count}

    def _live_waiter(self) -> Waiter | None:
        return None if self._waiter is None else self._waiter()

    def _enter(self, phase: Phase) -> None:
        assert phase in _NEXT[self._phase], f"a round cannot go from {self._phase} to {phase}"
        count, has_failed = self.count + (self._phase is Phase.IDLE), phase in (Phase.FAILED, Phase.ABANDONING)
        self._phase, self.count, self.has_failed = phase, count, has_failed  # no signal lands between these
        for reducer in self._active:
            reducer.in_round = phase is Phase.OPEN

    def _stop(self, phase: Phase) -> None:
        self._enter(phase)
        self._spoil()

    def _spoil(self) -> None:
        for reducer in self._active:
            if not reducer.is_dropped:
                reducer.spoil()
