"""The `Reducer` of sharded gradients: from the records' local gradients to sums in the shards.

Note [Narrow wire]
------------------
Gradients are summed in fp32. A bf16 gradient can travel as bf16 with no loss, if its owner does the summing. But a sum
that this rank has built in fp32, as under `no_sync`, cannot, and all ranks must send one dtype. So a bucket travels
narrow if no rank had such a sum for it in the last rounds. A rank that then does have one sends zeros instead, and the
gradient counts as late: its bucket is reduced again, in fp32. Under `static_graph` nothing may be late, so it is fp32.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform.cuda import StreamOrder, is_capturing
from ..domain import Domain
from ..errors import Problem
from ..gradients.factors import Factors, is_divided_first
from ..gradients.norms import Norms, with_nan, without_nan
from ..gradients.record import LOCAL, REDUCED, SPOILED, WITH_HANDLE, WITH_SUM, Event, GradRecord
from ..gradients.status import RoundStatus, Sent
from ..state.buckets import Bucket
from .shards import Shards


class _Wire(NamedTuple):
    """How a bucket's gradients travel."""

    narrow: torch.dtype | None  # see Note [Narrow wire]
    is_divided_first: bool


class ScatterReducer:
    def __init__(self, domain: Domain, records: Sequence[GradRecord], status: RoundStatus) -> None:
        self._domain = domain
        self._records = records
        self._status = status
        self._norms = Norms(domain, lambda info: info.owned)
        self.streams = StreamOrder(domain.device)
        self.shards = Shards(domain, status, self.streams)
        self.factors = Factors(domain, self._norms)
        self._wires: dict[Bucket, _Wire] = {}
        self._squares = torch.empty(0)

    def has_local(self, row: int) -> bool:
        record = self._records[row]
        grad = record.notice_reset()
        is_assigned = record.state not in WITH_HANDLE and grad is not None
        return record.local is not None or record.was_zeroed_unsent or is_assigned

    def launch(self, bucket: Bucket, sent: Sent, may_wait: bool, may_narrow: bool) -> None:
        if self.streams.is_gpu:
            self.streams.follow()
        narrow, divides = self._wires.get(bucket) or self._bind_wire(bucket)
        wire = narrow if narrow is not None and may_narrow else bucket.wire_dtype
        if self._status.has_failed:  # the collectives must still run, but `.grad` may belong to the next backward
            self.shards.reduce(bucket, [None] * len(bucket.rows), (), wire, add=False, may_wait=True, sent=sent)
            return
        grads, watched, add = [], [], False
        for row in bucket.rows:
            record = self._records[row]
            if record.state is not LOCAL or record.param.grad is not record.handle:
                add |= self._note_unusual(record, sent)
            if record.local is not None:
                sent.used.add(row)
            grads.append(record.local)
            watched.append(record.watched)
        if add:
            self._prepare_to_add(bucket)
        if divides:
            self.streams.protect(grads)
            grads = [None if grad is None else grad / self._domain.topology.size for grad in grads]
        for index, row in enumerate(bucket.rows):
            if narrow is not None and (grad := grads[index]) is not None and grad.dtype != narrow:
                sent.wide.add(row)
                if wire == narrow:
                    sent.held_over.add(row)
                    self._records[row].held_over()
                    grads[index] = watched[index] = None
                    continue
            self._records[row].launched()
        self.shards.reduce(bucket, grads, watched, wire, add, may_wait, sent)

    def in_turn(self, start: Callable[[], None], may_wait: bool) -> None:
        self.streams.follow()
        self.shards.in_turn(start, may_wait)

    def drain(self) -> Tensor:
        """The sums of squares are completed here, and the largest magnitudes travel with the round's exchange."""
        domain = self._domain
        self.streams.follow()
        self.shards.drain()
        self.streams.reset()
        self._squares, largest = self._norms.measure(self.shards.parts(), self.shards.dtypes())
        if domain.topology.replica_rank != 0:  # each element must count once
            self._squares.zero_()
        domain.topology.all_reduce(self._squares, dist.ReduceOp.SUM, "the end of backward")
        return without_nan(largest)

    def conclude(self, used: Collection[int], maxima: Tensor) -> None:
        statistics = with_nan(self._squares, maxima)
        self._norms.join_tensor_parallel(statistics)
        self.factors.after_round(statistics, keep=tuple([record.was_rescaled for record in self._records]))
        for record in self._records:
            if record.state is not REDUCED:
                if record.state not in WITH_HANDLE and record.row in used:
                    record.give_handle()
                record.end_round()

    def spoil(self) -> None:
        for record in self._records:
            record.apply(Event.FAILURE)

    def _bind_wire(self, bucket: Bucket) -> _Wire:
        wires = {info.narrow_wire for info in bucket.infos}
        can_narrow = self._domain.transport.sums_at_owner and len(wires) == 1 and bucket.wire_dtype not in wires
        wire = _Wire(wires.pop() if can_narrow else None, is_divided_first(bucket.infos[0], self._domain))
        return self._wires.setdefault(bucket, wire)

    def _note_unusual(self, record: GradRecord, sent: Sent) -> bool:
        """For a gradient that is not simply new and local. Returns whether its shard holds a sum to add to."""
        record.take_over(True, self._domain.steady)
        if record.state is SPOILED:
            self._status.report(Problem.SPOILED, record.row)
        if record.was_zeroed_unsent:
            sent.used.add(record.row)
        if record.state in WITH_SUM:
            sent.kept.add(record.row)
        return record.state in WITH_SUM

    def _prepare_to_add(self, bucket: Bucket) -> None:
        """Make the shards hold plain sums, without factors, and zeros for the gradients that have none."""
        self.shards.widen(bucket)
        for record in map(self._records.__getitem__, bucket.rows):
            if record.state not in WITH_SUM:
                self.shards.start_sum(bucket, record.info)
            elif record.was_rescaled or (record.state in WITH_HANDLE and is_capturing(self._domain.device)):
                self.shards.of_param(record.info).mul_(self.factors.pending(record.row))
