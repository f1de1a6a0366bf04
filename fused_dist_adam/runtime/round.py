"""Drives the reduction of gradients through a backward pass.

Note [A round]
--------------
One backward outside `no_sync` is one round:

1. Each bucket is launched once, in the agreed order, as soon as it and those before it wait for no more gradients.
2. The end of backward launches the rest, with zeros for missing gradients.
3. A small exchange tells all ranks which parameters were used, which arrived late, and what went wrong.
4. Buckets with late gradients are reduced again, and the exchange is repeated.

Buckets that no rank has used for a while are left out of steps 1 and 2; a gradient for one of them counts as late.
Reading the exchange makes the host wait for a GPU. Under `static_graph`, only the first round does that: later ones
must use the same parameters, and report a problem if they do not.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import Uploads, is_asynchronous
from ..comm.check_in import GRAD_SYNC, maximum_over_ranks
from ..domain import Domain
from ..errors import RESTART, Problem, SharedError, error_for, is_out_of_memory
from ..gradients.ending import Waiter, at_end_of_backward
from ..gradients.status import Phase, RoundStatus, Sent
from ..gradients.turns import Turn
from ..guards.held import HeldGradients
from ..plan.schedule import Schedule
from ..state.buckets import Bucket
from ..state.param_info import ParamInfo
from .companions import Companions, WholeBucket

_END_OF_BACKWARD = "the end of backward"
_NO_BACKWARD = -2  # never the id of one


class Reducer(Protocol):
    """What a gradient mode does with buckets."""

    def launch(self, bucket: Bucket, sent: Sent, may_wait: bool, may_narrow: bool) -> None:
        """Start reducing the bucket's local gradients, and note them in `sent`."""

    def in_turn(self, start: Callable[[], None], may_wait: bool) -> None:
        """Call `start`, which launches a collective, when those of the earlier buckets have been launched."""

    def has_local(self, row: int) -> bool:
        """Whether this rank holds a gradient that has yet to be reduced."""

    def drain(self) -> Tensor | None:
        """Complete all reductions. Returns values whose maximum over the ranks `conclude` needs."""

    def conclude(self, used: Collection[int], maxima: Tensor) -> None:
        """The round has succeeded, and these rows were used on some rank."""

    def spoil(self) -> None:
        """The gradients are incomplete. It must not communicate."""


class _Agreed(NamedTuple):
    """The outcome of an exchange."""

    used: set[int]
    late: set[int]
    wide: set[int]
    maxima: Tensor


class Rounds:
    def __init__(self, domain: Domain, reducer: Reducer, status: RoundStatus, position: int) -> None:
        self.held_back = False  # a backward has run under no_sync since the last round
        self.held = HeldGradients()
        self._domain = domain
        self._reducer = reducer
        self._status = status
        self._position = position
        self.after_backward: Callable[[], None] = lambda: None  # called when one that was reduced ends
        self.turn: Turn | None = None
        self._companions: Companions | None = None
        self._next_companions: Sequence[Tensor] | None = None  # they replace those above, before their next use
        self._infos: Sequence[ParamInfo] = domain.infos  # and then the companions'
        self._schedule = Schedule()
        self._buckets: list[Bucket | WholeBucket] = []  # by their numbers in the schedule
        self._placed = 0  # how many of them are the optimizer's own
        self._ordered = 0  # how many there were when their order was last agreed
        self._sent = Sent()
        self.backward = _NO_BACKWARD  # the one that opened the round, while that is open
        self._waiter: weakref.ref[Waiter] | None = None
        self._is_reentrant: bool | None = None  # whether the model runs backward passes inside backward
        self._static: tuple[set[int], set[int]] | None = None  # the rows that every round uses: here, and anywhere
        self._is_reached: dict[int, bool] = {}  # by row, for the backward that is running
        self._releasing: threading.Thread | None = None
        self._overlaps = False  # in the open round
        self._flags = Uploads(torch.float64, domain.device)

    @property
    def phase(self) -> Phase:
        self.notice_failure()
        return self._status.phase

    @property
    def count(self) -> int:
        return self._status.count

    @property
    def can_recover(self) -> bool:
        is_releasing = self._releasing is not None and self._releasing.is_alive()
        return is_releasing or self.phase in (Phase.IDLE, Phase.FAILED)

    def notice_failure(self) -> None:
        """A backward that raises skips its callbacks, and leaves the round open. This does not communicate."""
        if self._status.phase is Phase.OPEN and (self._live_waiter() is None or not torch_private.in_backward()):
            self._stop(Phase.FAILED)

    def recover(self) -> None:
        """Run the collectives that a failed round still owes the other ranks."""
        if self._releasing is not None:
            self._releasing.join()
            self._releasing = None
        if self.phase is Phase.FAILED:
            self._finish(Phase.ABANDONING)
        elif self._status.phase in (Phase.BROKEN, Phase.CLOSING, Phase.ABANDONING):  # the latter were cut short too
            raise RuntimeError(
                f"an earlier backward was interrupted on this rank while it was sending gradients. {RESTART}; "
                "state_dict() still gives the last step"
            )

    def catch_up(self, count: int) -> None:
        """As `recover`, and then fail the rounds that other ranks have begun without this one."""
        self.recover()
        while self.count < count:
            self._begin()
            self._stop(Phase.FAILED)
            self.recover()

    def release_peers(self) -> None:
        """As `recover`, without blocking: some ranks may wait in the failed round, and others never enter it."""
        if self.phase is not Phase.FAILED or self._releasing is not None:
            return
        if is_asynchronous(self._domain.device):
            self.recover()
            return

        def abandon() -> None:
            with contextlib.suppress(Exception):  # it leaves the round broken, which `recover` reports
                self._finish(Phase.ABANDONING)

        self._releasing = threading.Thread(target=abandon, name="fused_dist_adam", daemon=True)
        self._releasing.start()

    def enter(self, syncing: bool) -> None:
        """Call this before a gradient from autograd is stored."""
        backward = torch_private.backward_id()
        if syncing and backward == self.backward:
            return
        self.recover()
        if not syncing:
            self.held_back = True
        elif self._status.phase is Phase.IDLE:
            self._open(backward)
        if self._status.phase is Phase.OPEN and backward != self.backward:
            self._is_reentrant = self._schedule.counts_arrivals = True

    def arrived(self, row: int) -> None:
        """Call this after a gradient from autograd has been stored."""
        if self.backward != _NO_BACKWARD and (self._schedule.arrive(row) or self._is_reentrant) and self._overlaps:
            try:
                for bucket, may_wait in self._schedule.release(self._can_arrive):
                    self._launch(bucket, may_wait)
            except BaseException as error:
                self._stop_launching(error)
                raise

    def companion_arrived(self, row: int, syncing: bool) -> None:
        """As `enter` and `arrived`. See Note [Companions]."""
        self.enter(syncing)
        self._follow_companions()
        assert self._companions is not None
        self._companions.note_arrival(row, syncing)
        if not syncing:
            self.held.note(self._infos[row])
        self.arrived(row)

    def set_companions(self, params: Sequence[Tensor]) -> None:
        """All ranks call it between the same two rounds, and again after parameters were added to the optimizer."""
        self._next_companions = params if params or self._companions is not None else None

    def sync(self, assigned: bool) -> None:
        """A round without a backward, if there is anything to reduce."""
        self.recover()
        wanted = self.held_back
        if assigned:
            self._follow_companions()
            wanted = wanted or any(map(self._has_local, range(len(self._infos))))
            if not self._domain.options.is_static:  # some ranks may have assigned nothing
                here = torch.full((1,), int(wanted), dtype=torch.float64, device=self._domain.device)
                wanted = bool(maximum_over_ranks(self._domain.topology, here, GRAD_SYNC))
        elif wanted:
            self.held.warn_of_edits()
        if wanted and self._status.phase is Phase.IDLE:
            self._begin()
            self._finish(Phase.CLOSING)

    def reached(self) -> Iterator[Tensor]:
        """The parameters that got a gradient on this rank in the latest round's backward."""
        return (self._infos[row].param for row in self._schedule.arrived_rows())

    def note_zeroing(self) -> None:
        """The optimizer drops its own gradients. Those of the companions stay, and still have to be reduced."""
        self.held_back = self.held_back and bool(self._companions or self._next_companions)
        self.held.forget_rows_before(len(self._domain.infos))

    def forget_graph(self) -> None:
        """Parameters were added, so a static graph is learned again."""
        self._static = None
        self._schedule.forget_arrivals()

    def _follow_companions(self) -> None:
        """Their rows follow the optimizer's own, so the schedule is learned again."""
        params = self._next_companions
        if params is None or self._status.phase is not Phase.IDLE:
            return
        own, never_wait = self._domain.infos, self._schedule.never_wait
        self._companions = Companions(self._domain, params, self._status) if params else None
        self._infos = own if self._companions is None else [*own, *self._companions.infos]
        self._schedule, self._buckets, self._placed, self._ordered = Schedule(), [], 0, 0
        self._next_companions = self._static = None
        self._schedule.never_wait = never_wait
        self._add_new_buckets()
        for bucket in self._companions.buckets if self._companions is not None else ():
            self._buckets.append(bucket)
            self._schedule.add_bucket(bucket.rows, is_split=False, is_idle=bucket.is_frozen)

    def _has_local(self, row: int) -> bool:
        if self._companions is not None and row >= self._companions.first_row:
            return self._companions.has_local(row)
        return self._reducer.has_local(row)

    def _drain(self) -> Tensor | None:
        maxima = self._reducer.drain()
        if self._companions is not None:
            self._companions.drain()
        return maxima

    def _conclude(self, used: Collection[int], maxima: Tensor) -> None:
        self._reducer.conclude(used, maxima)
        if self._companions is not None:
            self._companions.conclude(used)

    def _spoil(self) -> None:
        self._reducer.spoil()
        if self._companions is not None:
            self._companions.spoil()

    def _open(self, backward: int) -> None:
        if self._is_reentrant is None:
            self._is_reentrant = self._domain.models.may_be_reentrant()
            self._schedule.never_wait = not self._domain.options.is_static and self._uses_sync_batch_norm()
        self._overlaps = self._domain.options.overlap_grad_sync and not (
            self.turn is not None and self.turn.comes_later(self._is_reentrant)
        )
        self._begin()
        waiter = Waiter(self._end, self._position)
        at_end_of_backward(waiter)
        self._waiter = weakref.ref(waiter)
        self._status.enter(Phase.OPEN)
        self.backward = backward

    def _uses_sync_batch_norm(self) -> bool:
        params = [info.param for info in self._domain.infos]
        return self._domain.models.communicates_in_backward(params)

    def _begin(self) -> None:
        self._follow_companions()
        self._add_new_buckets()
        self._sent, self._is_reached = Sent(), {}
        self.held.clear()
        # Autograd cannot tell which parameters a reentrant checkpoint will reach.
        self._schedule.counts_arrivals = bool(self._is_reentrant or self._static)
        self._schedule.begin()

    def _add_new_buckets(self) -> None:
        for bucket in self._domain.placement.buckets[self._placed :]:
            self._placed += 1
            self._buckets.append(bucket)
            self._schedule.add_bucket(bucket.rows, is_split=len(bucket.messages) > 1)

    def _live_waiter(self) -> Waiter | None:
        return None if self._waiter is None else self._waiter()

    def _can_arrive(self, row: int) -> bool:
        if self._schedule.counts_arrivals:
            return self._infos[row].param.requires_grad
        if row not in self._is_reached:
            rows = [row] if self._is_reached else [row, *self._schedule.likely_questions()]  # cheaper in one go
            reached = torch_private.will_get_gradients(self._infos[each].param for each in rows)
            self._is_reached.update(zip(rows, reached, strict=True))
        return self._is_reached[row]

    def _launch(self, number: int, may_wait: bool = True, again: bool = False) -> None:
        bucket, may_narrow = self._buckets[number], not (again or self._schedule.wide_rounds[number])
        if isinstance(bucket, WholeBucket):
            assert self._companions is not None
            with torch_private.profiled("reduce", bucket.name), torch.no_grad():
                self._reducer.in_turn(self._companions.pack(bucket, self._sent), may_wait)
        elif torch.is_grad_enabled() or torch_private.is_profiling():  # else these contexts only cost time
            with torch_private.profiled("reduce", bucket.name), torch.no_grad():
                self._reducer.launch(bucket, self._sent, may_wait, may_narrow)
        else:
            self._reducer.launch(bucket, self._sent, may_wait, may_narrow)

    def _end(self, waiter: Waiter) -> None:
        self._is_reentrant = self._is_reentrant or waiter.was_nested
        if waiter is self._live_waiter() and self._status.phase is Phase.OPEN:
            self.after_backward()
            self._finish(Phase.CLOSING)

    def _finish(self, phase: Phase) -> None:
        self._status.enter(phase)
        self.backward = _NO_BACKWARD
        self.held_back = self.held_back and phase is Phase.ABANDONING
        schedule = self._schedule
        with torch_private.profiled("finish round"), torch.no_grad():
            try:
                for bucket in schedule.rest():
                    self._launch(bucket)
            except BaseException as error:
                self._stop_launching(error)
                raise
            try:
                if phase is Phase.CLOSING:
                    left_out = itertools.filterfalse(schedule.is_scheduled, range(len(self._infos)))
                    schedule.late.update(filter(self._has_local, left_out))
                if self._static is not None:
                    self._finish_static(*self._static)
                else:
                    self._finish_dynamic()
            except SharedError:
                self._status.enter(Phase.IDLE)
                raise
            except BaseException:
                self._stop(Phase.BROKEN)
                raise
            self._status.enter(Phase.IDLE)

    def _stop_launching(self, error: BaseException) -> None:
        """A launch allocates before it sends, so after running out of memory it can be made again."""
        if not is_out_of_memory(error):
            self._stop(Phase.BROKEN)
            return
        if (taken := self._schedule.last_taken) is not None and self._sent.last is not self._buckets[taken]:
            self._schedule.put_back()
        self._stop(Phase.FAILED)

    def _stop(self, phase: Phase) -> None:
        self._status.enter(phase)
        self.backward = _NO_BACKWARD
        self._spoil()

    def _finish_static(self, used_here: set[int], used: set[int]) -> None:
        maxima = self._drain()
        if maxima is not None:
            self._domain.topology.all_reduce(maxima, dist.ReduceOp.MAX, _END_OF_BACKWARD)
        self._domain.topology.count_backward()
        if self._status.has_failed:
            return
        if changed := self._schedule.late | (self._sent.used ^ used_here):
            self._status.report(Problem.GRAPH_CHANGED, min(changed))
        self._conclude(used, torch.empty(0) if maxima is None else maxima)

    def _finish_dynamic(self) -> None:
        domain, schedule = self._domain, self._schedule
        schedule.late |= self._sent.held_over
        agreed = self._exchange(schedule.late, self._sent.kept)
        if agreed is None:
            return
        used_here = self._sent.used | schedule.late
        used, late, wide, maxima = agreed
        if late:
            domain.steady.left_for("a late gradient")
            domain.place([domain.infos[row] for row in sorted(late) if row < len(domain.infos)])
            self._add_new_buckets()
            for bucket in schedule.buckets_of(late):
                self._launch(bucket, again=True)
            agreed = self._exchange(set(), set())
            assert agreed is not None
            used, wide, maxima = used | late, agreed.wide, agreed.maxima
        self._conclude(used, maxima)
        if self._ordered != len(self._buckets):
            self._agree_on_order()
        schedule.conclude(used, wide, for_good=domain.options.is_static)
        if domain.options.is_static:
            self._static = used_here, used

    def _exchange(self, late: set[int], kept: set[int]) -> _Agreed | None:
        """Returns None if this rank's backward has failed, and raises on a problem of any rank."""
        infos, status = self._infos, self._status
        rows = range(len(infos))
        maxima = self._drain()
        sets = self._sent.used, late, self._sent.wide, kept, set(rows) - kept
        marks = itertools.chain.from_iterable(map(members.__contains__, rows) for members in sets)
        flags = self._flags.of((status.has_failed, status.take_problem(), *marks))
        shared = flags.clone() if maxima is None else torch.cat([flags, maxima])
        self._domain.topology.all_reduce(shared, dist.ReduceOp.MAX, _END_OF_BACKWARD)
        if status.has_failed:
            self._domain.topology.count_backward()
            return None
        failed, code, *anywhere = shared[: len(flags)].tolist()
        used, late, wide, kept, dropped = (
            set(itertools.compress(rows, anywhere[index * len(rows) :])) for index in range(len(sets))
        )
        if failed or code or not late:  # else this backward has a second exchange
            self._domain.topology.count_backward()
        if failed:
            code = Problem.BACKWARD_FAILED.code()
        elif not code and kept & dropped:
            code = Problem.UNEVEN_ZEROING.code(min(kept & dropped))
        if code:
            self._spoil()
            raise error_for(int(code), infos)
        return _Agreed(used, late, wide, shared[len(flags) :])

    def _agree_on_order(self) -> None:
        """Follow the order in which the first rank's buckets filled up."""
        order = torch.tensor(self._schedule.order_of_filling(), dtype=torch.int64).to(self._domain.device)
        self._domain.topology.broadcast(order, "the order of buckets")
        self._schedule.reorder(order.tolist())
        buckets = (self._buckets[number] for number in self._schedule.order)
        self._domain.placement.reorder([bucket for bucket in buckets if not isinstance(bucket, WholeBucket)])
        self._ordered = len(self._buckets)
