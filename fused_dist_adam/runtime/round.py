"""Drives the reduction of gradients through a backward pass, for all optimizers on one set of groups.

Note [A round]
--------------
One backward outside `no_sync` is one round:

1. If there are several optimizers, the hosts tell each other which ones this backward reaches. The round leaves the
   others alone. No host waits for its GPU to do so: see Note [Between the hosts] in comm/hosts.py.
2. Each bucket is launched once, in the agreed order, as soon as it and those before it wait for no more gradients.
3. The end of backward launches the rest, with zeros for missing gradients.
4. The hosts tell each other which parameters were used, which arrived late, and what went wrong.
5. Buckets with late gradients are reduced again, and the exchange is repeated.

Buckets that no rank has used for a while are left out of steps 2 and 3; a gradient for one of them counts as late. An
optimizer that step 1 could not foresee gets a round of its own straight afterwards.

Under `static_graph` only the first round has step 4. Later ones must use the same parameters.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from .._platform import process_groups, torch_private
from .._platform.cuda import StreamOrder, has_room, is_asynchronous, is_capturing, selected
from ..comm.waits import Wait, one_by_one, short_while
from ..errors import RESTART, Problem, SharedError, error_for, is_out_of_memory, logger
from ..plan.planned import Launches
from .exchange import Agreed, Report, exchange
from .hooks import Waiter, at_end_of_backward
from .pipeline import Patience, Pipeline
from .reducer import Lineup
from .roster import Roster
from .script_collectives import ScriptCollectives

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
    Phase.IDLE: {Phase.OPEN, Phase.CLOSING, Phase.FAILED, Phase.BROKEN},  # grad_sync() and catching up skip OPEN
    Phase.OPEN: {Phase.CLOSING, Phase.FAILED, Phase.BROKEN},
    Phase.CLOSING: {Phase.IDLE, Phase.FAILED, Phase.BROKEN},
    Phase.FAILED: {Phase.ABANDONING},
    Phase.ABANDONING: {Phase.IDLE, Phase.FAILED, Phase.BROKEN},
    Phase.BROKEN: set(),
}
_NOBODY = Lineup([])


class Rounds:
    def __init__(self, first: Member, script_collectives: ScriptCollectives) -> None:
        self.roster = Roster(first)
        self.position = first.position
        self.count = 0  # rounds begun
        self.has_failed = False  # whether results that are still in flight belong to a backward that raised
        self.streams = StreamOrder(first.domain.device)
        self._topology, self._hosts, self._device = first.domain.topology, first.domain.hosts, first.domain.device
        self._is_static = first.domain.options.is_static
        self._phase = Phase.IDLE
        self._lineup = _NOBODY  # of the running round
        self._included: list[Member] | None = None  # its optimizers, once the ranks have agreed on them
        self._arrived: list[Member] = []  # those that its backward has given gradients to reduce, on this rank
        self._due: deque[tuple[int, bool]] = deque()  # released by the schedule, and not yet in the pipeline
        self._starting: Wait | None = None  # step 1, while the other ranks have yet to answer
        self._patience: Patience | None = None  # of the waits inside this backward
        self._seconds = short_while(self._topology.groups)
        self._script_collectives = script_collectives
        self._has_seen_foreign = False  # one of those, in this round
        self._backward = -1  # the one that opened the round
        self._waiter: weakref.ref[Waiter] | None = None
        self._releasing: threading.Thread | None = None
        self._is_reentrant = False  # whether this backward may run further backward passes inside itself
        self._were_reentrant: set[int] = set()  # the positions of the optimizers whose backward has done so

    @property
    def phase(self) -> Phase:
        self.notice_failure()
        return self._phase

    @property
    def members(self) -> list[Member | None]:
        return self.roster.members

    @property
    def pipeline(self) -> Pipeline:
        return self._lineup.pipeline

    def leave(self, member: Member) -> None:
        """The garbage collector may call this at any moment. A round that has begun still ends with the member."""
        self.roster.leave(member)
        is_running = self._phase in (Phase.CLOSING, Phase.ABANDONING) or self._live_waiter() is not None
        if not any(self.members) and self._phase is not Phase.IDLE and not is_running:  # nobody is left to recover
            self._lineup, self._included, self._arrived = _NOBODY, None, []

    # Backward

    def enter(self, member: Member) -> None:
        """A backward pass, or one inside it, is about to give `member` its first gradient."""
        self.recover()
        if self._phase is Phase.IDLE and member.syncing:
            self._open(member)
        elif self._phase is Phase.OPEN and torch_private.backward_id() != self._backward:
            self._is_reentrant = True
            if self._included and not self._lineup.schedule.counts_arrivals:
                self._lineup.planner.leave_plan()
                self._lineup.schedule.counts_arrivals = True
        if member.syncing and member not in self._arrived:
            self._arrived.append(member)
        if member not in (self._included or ()):
            for each in filter(None, self.members):  # another rank's backward may reach those that this one's does not
                each.held_back |= each is member or not (each.syncing or member.syncing)

    def arrived(self, row: int) -> None:
        """A gradient from autograd has been stored."""
        if launches := self._lineup.planner.arrive(row):
            self._launch(launches)

    def reduce_now(self, members: Sequence[Member]) -> None:
        """A round without a backward."""
        self._begin(members)
        self._finish(Phase.CLOSING)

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
            self._begin(self.members if len(self.members) == 1 else [])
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

    def _open(self, first: Member) -> None:
        self._script_collectives.open_round()
        self._is_reentrant = first.may_be_reentrant() or first.position in self._were_reentrant
        overlaps = not first.must_wait_its_turn(self._is_reentrant)
        # Agreeing on the optimizers blocks the host. On a CPU a peer may meanwhile sit in a collective of the model.
        is_safe = is_asynchronous(self._device) or not first.model_communicates
        may_block = overlaps and is_safe and first.domain.options.overlap_grad_sync
        if len(self.members) == 1 or may_block:
            reached = self.roster.foresee(first, self._is_reentrant)
            starting = one_by_one(self._line_up([each for each in reached if each.syncing], reached))
            if is_asynchronous(self._device) and self.count:
                starting()
            elif not Patience(self._seconds, False, self._has_room).outlasts(starting):
                self._starting = starting
        waiter = Waiter(self._end, self.position)
        at_end_of_backward(waiter)
        self._waiter, self._backward = weakref.ref(waiter), torch_private.backward_id()
        self._enter(Phase.OPEN)
        if self._included:
            for member in self._included:
                self._is_reentrant |= member.may_be_reentrant()
            schedule = self._lineup.schedule
            schedule.never_wait = any(member.model_communicates for member in self._included)
            self._patience = Patience(self._seconds, self._must_watch_device(), self._has_room)
            # Autograd cannot tell which parameters a reentrant checkpoint will reach.
            schedule.counts_arrivals = self._is_reentrant or self._lineup.static is not None
            self._lineup.planner.begin(self._reaches if overlaps else None, may_plan=first.domain.steady.enabled)

    def _must_watch_device(self) -> bool:
        """See Note [Waits that can be given up] in pipeline.py."""
        is_new = self._script_collectives.meet_gap() or self._lineup.ordered != len(self._lineup.buckets)
        return is_new and not (is_capturing(self._device) or process_groups.is_fake(self._topology.groups[0]))

    def _has_room(self) -> bool:
        infos = [info for member in self.members if member for each in member.reducers() for info in each.domain.infos]
        return has_room(self._device, sum(i.numel * i.wire_dtype.itemsize for i in infos if i.param.requires_grad))

    def _begin(self, wanted: Sequence[Member | None]) -> None:
        one_by_one(self._line_up(wanted, ()))()

    def _line_up(self, wanted: Sequence[Member | None], reached: Sequence[Member]) -> Iterator[Wait]:
        self._lineup, self._included = yield from self.roster.line_up(wanted, reached, lambda: self._stop(Phase.BROKEN))

    def _reaches(self, rows: list[int]) -> list[bool]:
        params = [self._lineup.infos[row].param for row in rows]
        if self._lineup.schedule.counts_arrivals:
            return [param.requires_grad for param in params]
        return torch_private.will_get_gradients(params)

    # Launches

    def _launch(self, launches: Launches, again: bool = False) -> None:
        due = self._due
        due += launches
        try:
            if torch.is_grad_enabled() or torch_private.is_profiling():  # otherwise these contexts only cost time
                while due:
                    with torch.no_grad(), torch_private.profiled("reduce", self._lineup.buckets[due[0][0]][1].name):
                        self._launch_next(again)
            while due:
                self._launch_next(again)
        except BaseException as error:
            # A launch allocates before it sends, so after running out of memory it can be made again.
            self._stop(Phase.FAILED if is_out_of_memory(error) and not again else Phase.BROKEN)
            raise

    def _launch_next(self, again: bool) -> None:
        lineup, (number, may_wait) = self._lineup, self._due[0]
        reducer, bucket = lineup.buckets[number]
        transfers = reducer.send(bucket, not (again or lineup.schedule.wide_rounds[number]))
        self._due.popleft()
        lineup.pipeline.add(transfers, reducer.domain.transport.spreads_launches, may_wait, self._patience)

    def _drain(self) -> None:
        self._lineup.pipeline.drain()
        for reducer in self._lineup.reducers:
            reducer.drain()
            for home in reducer.domain.homes if self.pipeline.has_given_up else ():
                home.transport.pool.release()

    # The end of a round

    def _end(self, waiter: Waiter) -> None:
        if waiter is self._live_waiter() and self._phase is Phase.OPEN:
            self.roster.note_reached(self._arrived)
            self._has_seen_foreign = self._model_has_communicated()
            for member in self._arrived if self._has_seen_foreign else ():
                member.note_foreign_collectives()
            if self._is_reentrant or waiter.was_nested:
                self._were_reentrant |= {member.position for member in self._arrived}
            if passed_by := [each for each in self.members if each and each.held_back and each not in self._arrived]:
                partners = [domain for each in self._arrived for own in each.watchers for domain in own.partners()]
                self._arrived += [each for each in passed_by if each.syncing and each.domain in partners]
            self._finish(Phase.CLOSING, ends_backward=True)

    def _model_has_communicated(self) -> bool:
        """In this backward. `static_graph` keeps its bound on memory until that has failed."""
        has_given_up = self.pipeline.has_given_up
        if has_given_up and not torch_private.collectives_launched(self._topology.groups[0]):
            return True  # this backend does not count
        return self._script_collectives.have_run_in_round() and (has_given_up or not self._is_static)

    def _finish(self, phase: Phase, ends_backward: bool = False) -> None:
        self._enter(phase)
        self._patience = None
        with torch_private.profiled("finish round"), torch.no_grad():
            try:
                missed = self._reduce_the_rest(ends_backward)
            except SharedError:
                self._spoil()
                self._close()
                raise
            except BaseException:
                if self._phase is phase:
                    self._stop(Phase.BROKEN)
                raise
            self._close()
        if missed:
            self._begin(missed)
            self._finish(Phase.CLOSING, ends_backward)

    def _reduce_the_rest(self, ends_backward: bool) -> list[Member]:
        """Returns the optimizers that got gradients on some rank, and were not in the round."""
        if (starting := self._starting) is not None:
            self._starting = None
            starting()
        elif self._included is None:
            self._begin(self._arrived)
        lineup, members, included = self._lineup, self.members, self._included or []
        self.streams.follow()
        rest, was_planned = lineup.planner.finish()
        self._launch([(bucket, True) for bucket in rest])
        logger.debug("round %d %s", self.count, "followed its plan" if was_planned else "had no plan that fitted")
        agreed = self._finish_dynamic() if lineup.static is None else self._finish_static(*lineup.static)
        # `held_back` decides on collectives, so a failure leaves it set only if all ranks have heard of that.
        for member in included if agreed is not None or lineup.static is not None else ():
            member.held_back = False
        if agreed is None:
            return []
        rows = agreed.reached or agreed.used  # a round that began only after its backward has seen no arrivals

        def reached() -> Iterator[torch.Tensor]:
            return (lineup.infos[row].param for row in rows)

        for member in included:
            if agreed.model_communicates:
                member.note_foreign_collectives()
            if ends_backward and not was_planned:
                member.domain.steady.left_for("another order of gradients")
            for watcher in member.watchers:
                if ends_backward:
                    watcher.after_backward(reached)
                watcher.after_round(reached)
        return list(filter(None, itertools.compress(members, agreed.missed)))

    def _finish_static(self, used_here: set[int], agreed: Agreed) -> Agreed | None:
        lineup = self._lineup
        self._drain()
        for reducer in lineup.reducers:
            reducer.measure()
        self._topology.count_backward()
        if self.has_failed:
            return None
        for reducer, rows in lineup.split(lineup.late() | (lineup.sent().used ^ used_here)):
            if rows:
                reducer.domain.report(Problem.GRAPH_CHANGED, min(rows))
        for reducer, rows in lineup.split(agreed.used):
            reducer.conclude(rows)
        return agreed

    def _finish_dynamic(self) -> Agreed | None:
        lineup, schedule = self._lineup, self._lineup.schedule
        late = set() if self.has_failed else lineup.late()
        if (agreed := self._exchange(late, lineup.sent().kept)) is None:
            return None
        used_here = lineup.sent().used | late if self._is_static else set()
        if agreed.late:
            for reducer, rows in lineup.split(agreed.late):
                reducer.domain.steady.left_for("a late gradient")
                reducer.place(rows)
            lineup.add_new_buckets()
            self._launch([(bucket, True) for bucket in schedule.buckets_of(agreed.late)], again=True)
            second = self._exchange(set(), set())
            assert second is not None
            agreed = agreed._replace(used=agreed.used | agreed.late, wide=second.wide)
        for reducer, rows in lineup.split(agreed.used):
            reducer.measure()
            reducer.find_unused_slices()
            reducer.conclude(rows)
        if lineup.ordered != len(lineup.buckets):  # follow the order in which the first rank's buckets filled up
            order = np.array(schedule.order_of_filling(), np.int32) * (self._topology.rank == 0)
            self._hosts.maximum(order, "the order of buckets")
            lineup.reorder(order.tolist())
        elif agreed.late:
            schedule.delay_followers(agreed.late)
        schedule.conclude(agreed.used, agreed.wide, for_good=self._is_static)
        if self._is_static:
            lineup.static = used_here, agreed
        return agreed

    def _exchange(self, late: set[int], kept: set[int]) -> Agreed | None:
        """Returns None if this rank's backward has failed, and raises on a problem of any rank."""
        self._drain()
        lineup, sent = self._lineup, self._lineup.sent()
        problem = max([0, *(Problem.shifted(each.domain.take_problem(), each.first_row) for each in lineup.reducers)])
        missed = [each in self._arrived and each not in (self._included or ()) for each in self.members]
        rows = sent.used, lineup.schedule.arrivals, late, sent.wide, kept
        mine = Report(self.has_failed, problem, self._has_seen_foreign, missed, *rows)
        agreed = exchange(self._hosts, len(lineup.infos), mine)
        if agreed.problem or not agreed.late:  # otherwise this backward has a second exchange
            self._topology.count_backward()
        if self.has_failed:
            return None
        if agreed.problem:
            raise error_for(agreed.problem, lineup.infos)
        return agreed

    # Phases

    def _live_waiter(self) -> Waiter | None:
        return None if self._waiter is None else self._waiter()

    def _enter(self, phase: Phase) -> None:
        assert phase in _NEXT[self._phase], f"a round cannot go from {self._phase} to {phase}"
        count, has_failed = self.count + (self._phase is Phase.IDLE), phase in (Phase.FAILED, Phase.ABANDONING)
        self._phase, self.count, self.has_failed = phase, count, has_failed  # no signal lands between these
        for reducer in self._lineup.reducers:
            reducer.in_round = phase is Phase.OPEN

    def _close(self) -> None:
        self.streams.reset()
        self._has_seen_foreign = False
        self._lineup, self._included, self._arrived = _NOBODY, None, []
        self._enter(Phase.IDLE)

    def _stop(self, phase: Phase) -> None:
        self._enter(phase)
        self._spoil()

    def _spoil(self) -> None:
        """Until the ranks have agreed on the optimizers, any of them may turn out to be in the round."""
        others = filter(None, self.members) if self._included is None else self._arrived
        theirs = (reducer for member in others if member.chosen is not None for reducer in member.reducers())
        for reducer in {*self._lineup.reducers, *theirs}:
            reducer.spoil()
