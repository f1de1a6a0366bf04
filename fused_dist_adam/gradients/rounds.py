"""When blocks are reduced. One synced backward is one round:

1. Each block launches once, in the agreed order, as soon as it and those before it wait for no more gradients.
2. The end of backward launches the rest, with zeros for missing gradients.
3. A small exchange tells all ranks which parameters were used, which arrived late, and what went wrong.
4. Blocks with late gradients are reduced again, and the exchange is repeated.

Blocks that no rank has used for a while are left out of steps 1 and 2; a gradient for one of them counts as late.
So the collectives of each group depend only on the layout and on data that all ranks have agreed on.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._platform import torch_private
from .._platform.cuda import Uploads
from ..comm.agreement import Problem, error_for
from ..storage.buckets import Block
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from .ending import Waiter, at_end_of_backward

_IDLE_ROUNDS = 2  # a branch that runs on alternate steps keeps its overlap
_positions = itertools.count()


@dataclass
class Round:
    waiting: OrderedDict[Block, None] = field(default_factory=OrderedDict)  # not yet launched
    backward: int | None = None
    waiter: weakref.ref[Waiter] | None = None
    arrivals: Counter[int] = field(default_factory=Counter)
    completed: dict[Block, None] = field(default_factory=dict)  # in the order of their latest gradients
    checked: int = 0  # members of the next block that need no more waiting for
    guessed: bool = False  # one of them was judged unable to get a gradient
    used: set[int] = field(default_factory=set)
    kept: set[int] = field(default_factory=set)  # rows whose earlier gradient is added to
    late: set[int] = field(default_factory=set)
    failed: bool = False


class Reducer(Protocol):
    def launch(self, block: Block, round: Round, may_wait: bool) -> None:
        """Start reducing the block's local gradients, and note its rows in `round.used` and `round.kept`."""

    def has_local(self, info: ParamInfo) -> bool: ...

    def drain(self) -> Tensor | None:
        """Complete all reductions. Returns values whose maximum over the ranks `conclude` needs."""

    def conclude(self, used: Collection[int], maxima: Tensor) -> None:
        """The round has succeeded, and these rows were used on some rank."""

    def spoil(self) -> None:
        """The gradients are incomplete. It must not communicate."""


class Rounds:
    def __init__(self, sharding: Sharding, reducer: Reducer, position: int) -> None:
        self._sharding = sharding
        self._reducer: Reducer = weakref.proxy(reducer)  # it owns us
        self._position = position
        self._round: Round | None = None
        self._ordered = 0  # the number of blocks when their order was last agreed
        self._idle: Counter[Block] = Counter()  # rounds since any rank used the block
        self._reentrant: bool | None = None
        self._batch_norm_syncs = not sharding.options.is_static and bool(torch_private.instances_of(nn.SyncBatchNorm))
        self._expected: Counter[int] | None = None  # the previous round's arrivals
        self._static: tuple[set[int], set[int]] | None = None  # the rows used here, and anywhere
        self._flags = Uploads(torch.float64, sharding.device)
        self.problem = 0  # raised by the next exchange, or under static_graph by the next step
        self.pending = False  # a backward has run under no_sync since the last round
        self.is_failing = False  # results still in flight belong to a backward that raised

    @property
    def is_open(self) -> bool:
        return self._round is not None and not self._round.failed

    def report(self, problem: Problem, info: ParamInfo) -> None:
        self.problem = self.problem or problem.code(info.row)

    def notice_failure(self) -> None:
        """A backward that raises skips its callbacks, and leaves the round open. This does not communicate."""
        round = self._round
        if round is None or round.failed or round.waiter is None:
            return
        if round.waiter() is None or torch_private.backward_id() is None:
            round.failed = self.is_failing = True
            self._reducer.spoil()

    def recover(self) -> None:
        self.notice_failure()
        if self._round is not None and self._round.failed:
            self._finish(self._round)

    def enter(self, syncing: bool) -> None:
        """Call this before a gradient from autograd is stored."""
        self.recover()
        if not syncing:
            self.pending = True
        elif self._round is None:
            round = self._round = Round(self._scheduled(), torch_private.backward_id())
            waiter = Waiter(lambda: self._end(round), self._position)
            round.waiter = weakref.ref(waiter)
            at_end_of_backward(waiter)
            if self._reentrant is None:
                self._reentrant = torch_private.reentrant_checkpoint_exists()

    def arrived(self, info: ParamInfo) -> None:
        round = self._round
        if round is None:
            return
        round.arrivals[info.row] += 1
        self._reentrant = self._reentrant or torch_private.backward_id() != round.backward
        block = self._sharding.block_of.get(info.row)
        if block not in round.waiting:
            round.late.add(info.row)
        if block is not None:
            round.completed[block] = round.completed.pop(block, None)
        if self._sharding.options.overlap_grad_sync:
            self._advance(round)

    def sync(self, assigned: bool) -> None:
        self.recover()
        wanted = self.pending
        if assigned:
            wanted = wanted or any(map(self._reducer.has_local, self._sharding.infos))
            if not self._sharding.options.is_static:  # some ranks may have assigned nothing
                anywhere = torch.full((1,), int(wanted), device=self._sharding.device)
                self._sharding.topology.all_reduce(anywhere, dist.ReduceOp.MAX)
                wanted = bool(anywhere)
        if wanted and self._round is None:
            self._finish(Round(self._scheduled()))

    def _scheduled(self) -> OrderedDict[Block, None]:
        return OrderedDict.fromkeys(block for block in self._sharding.blocks if self._idle[block] < _IDLE_ROUNDS)

    def _advance(self, round: Round) -> None:
        # A rank that skips a branch runs ahead of its peers. If it waited for them now, it might never reach a
        # collective that they need first, such as SyncBatchNorm's. Or it may sit in that collective before its first
        # gradient, where the peers must not wait for it; only never waiting covers that, at the cost of memory.
        may_wait = not self._batch_norm_syncs
        while round.waiting and self._is_full(block := next(iter(round.waiting)), round):
            self._launch(block, round, may_wait and not (round.guessed and block.layout.buckets > 1))
            may_wait = may_wait and not round.guessed
            round.checked, round.guessed = 0, False

    def _is_full(self, block: Block, round: Round) -> bool:
        while round.checked < len(block.infos):
            info = block.infos[round.checked]
            arrivals = round.arrivals[info.row]
            if self._reentrant or self._static:  # autograd cannot tell what a reentrant checkpoint will reach
                expected = info.param.requires_grad if self._expected is None else self._expected[info.row]
                if arrivals < expected:
                    return False
            elif not arrivals and torch_private.will_get_gradient(info.param):
                return False
            round.guessed = round.guessed or not arrivals
            round.checked += 1
        return True

    def _launch(self, block: Block, round: Round, may_wait: bool = True) -> None:
        round.waiting.pop(block, None)
        with torch_private.profiled(f"reduce {block.name}"), torch.no_grad():
            self._reducer.launch(block, round, may_wait)

    def _end(self, round: Round) -> None:
        waiter = round.waiter and round.waiter()
        self._reentrant = self._reentrant or bool(waiter and waiter.nested)
        if round is self._round:
            self._finish(round)

    def _finish(self, round: Round) -> None:
        sharding = self._sharding
        self._round, self.pending = None, self.pending and round.failed
        with torch_private.profiled("finish round"), torch.no_grad():
            for block in list(round.waiting):
                self._launch(block, round)
            if not round.failed:
                scheduled = self._scheduled()
                left_out = (info for info in sharding.infos if sharding.block_of.get(info.row) not in scheduled)
                round.late.update(info.row for info in left_out if self._reducer.has_local(info))
            if self._static is not None:
                self._finish_static(round, *self._static)
            else:
                self._finish_dynamic(round)
        self.is_failing = False

    def _finish_static(self, round: Round, used_here: set[int], used: set[int]) -> None:
        values = self._reducer.drain()
        if values is not None:
            self._sharding.topology.all_reduce(values, dist.ReduceOp.MAX)
        if round.failed:
            return
        if changed := round.late | (round.used ^ used_here):
            self.report(Problem.GRAPH_CHANGED, self._sharding.infos[min(changed)])
        self._reducer.conclude(used, torch.empty(0) if values is None else values)

    def _finish_dynamic(self, round: Round) -> None:
        sharding = self._sharding
        outcome = self._exchange(round)
        if outcome is None:
            return
        used, late, values = outcome
        if late:
            sharding.place([sharding.infos[row] for row in late])
            again = Round()
            for block in sharding.blocks:
                if any(info.row in late for info in block.infos):
                    self._launch(block, again)
            outcome = self._exchange(again, compare_kept=False)
            assert outcome is not None
            used, values = used | late, outcome[2]
        self._reducer.conclude(used, values)
        if round.arrivals:
            self._expected = round.arrivals
        if self._ordered != len(sharding.blocks):
            self._agree_on_order(round)
        idle = _IDLE_ROUNDS if sharding.options.is_static else 1
        for block in sharding.blocks:
            self._idle[block] = 0 if any(info.row in used for info in block.infos) else self._idle[block] + idle
        if sharding.options.is_static:
            self._static = round.used | round.late, used

    def _exchange(self, round: Round, compare_kept: bool = True) -> tuple[set[int], set[int], Tensor] | None:
        """Return the rows that were used and late anywhere, and the reducer's maxima; or None if this rank failed."""
        infos = self._sharding.infos
        rows = range(len(infos))
        values = self._reducer.drain()
        problem, self.problem = self.problem, 0
        sets = round.used, round.late, round.kept, set(rows) - round.kept
        flags = self._flags.of((round.failed, problem, *(row in members for members in sets for row in rows)))
        shared = flags.clone() if values is None else torch.cat([flags, values])
        self._sharding.topology.all_reduce(shared, dist.ReduceOp.MAX)
        if round.failed:
            return None
        failed, code, *marks = shared[: len(flags)].tolist()
        used, late, kept, dropped = ({row for row in rows if marks[at * len(rows) + row]} for at in range(len(sets)))
        if failed:
            code = Problem.BACKWARD_FAILED.code()
        elif not code and compare_kept and kept & dropped:
            code = Problem.UNEVEN_ZEROING.code(min(kept & dropped))
        if code:
            self._reducer.spoil()
            raise error_for(int(code), infos)
        return used, late, shared[len(flags) :]

    def _agree_on_order(self, round: Round) -> None:
        """Follow the order in which the first rank's blocks filled up."""
        blocks = self._sharding.blocks
        index_of = {block: index for index, block in enumerate(blocks)}
        order = torch.tensor([index_of[block] for block in round.completed | dict.fromkeys(blocks)], dtype=torch.int64)
        order = order.to(self._sharding.device)
        self._sharding.topology.broadcast(order)
        blocks[:] = [blocks[index] for index in order.tolist()]
        self._ordered = len(blocks)

    def forget_graph(self) -> None:
        """Parameters were added, so a static graph is learned again."""
        self._static = self._expected = None


def next_position() -> int:
    return next(_positions)
