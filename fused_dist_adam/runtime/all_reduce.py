"""The `Reducer` of full gradients: buckets are all-reduced, and the results are copied back into `.grad`.

A gradient that is partly reduced and partly local can simply be averaged again. A sum cannot: so before one is added
to, all ranks but the first drop their copy.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import StreamOrder
from ..comm import collectives
from ..comm.transport import Buffer, Wait
from ..domain import Domain
from ..errors import Problem
from ..gradients.aliases import Watched, is_slice, report_edits, watch
from ..gradients.clip import RecordedClip
from ..gradients.handle import GradHandle
from ..gradients.status import RoundStatus, Sent
from ..state.buckets import Bucket
from ..state.param_info import ParamInfo


@dataclass
class _Record:
    info: ParamInfo
    reduced: weakref.ref[Tensor] | None = None  # the `.grad` that is known to be equal on all ranks
    unclaimed: Tensor | None = None  # the result, while this rank has no `.grad` and does not know whether others had
    is_new: bool = False  # autograd has made `.grad` in this round, perhaps from memory that it still uses
    was_zeroed_unsent: bool = False  # so the other ranks may not know that there is a gradient
    watched: Watched | None = None  # see Note [Aliased gradients]


class _InFlight(NamedTuple):
    bucket: Bucket
    buffer: Buffer
    wait: Wait


class AllReducer:
    def __init__(self, domain: Domain, clip: RecordedClip, status: RoundStatus) -> None:
        self._domain = domain
        self._clip = clip
        self._status = status
        self._records: list[_Record] = []
        self._streams = StreamOrder(domain.device)
        self._in_flight: deque[_InFlight] = deque()
        self._awaits_step = False  # a round has just ended, so a new tensor in `.grad` is an edit of its result

    def extend(self) -> None:
        self._records += map(_Record, self._domain.infos[len(self._records) :])

    def before_accumulating(self, row: int, syncing: bool) -> None:
        """Autograd is about to add to `.grad`, which a reduction in flight would later overwrite."""
        record, bucket = self._records[row], self._domain.placement.bucket_of.get(row)
        param = record.info.param
        with torch.no_grad():
            self._streams.follow()
            while any(entry.bucket is bucket for entry in self._in_flight):
                self._retire()
            if record.unclaimed is not None:
                self._install(record, record.unclaimed)
            if row in self._clip:
                self._clip.apply_now()
            if param.grad is not None and self._is_surplus(row):
                param.grad.zero_()
        self._stop_watching(record)
        record.reduced, record.is_new = None, param.grad is None and syncing

    def after_accumulating(self, row: int) -> None:
        self._awaits_step = False
        self._streams.follow()
        record = self._records[row]
        if record.is_new and (grad := record.info.param.grad) is not None:
            record.info.param.grad = grad = grad.clone() if is_slice(grad) else grad
            record.watched = watch(row, grad)

    def accept_edits(self) -> None:
        """Take whatever is in `.grad` now for equal on all ranks."""
        self._awaits_step = False
        for record in self._records:
            grad = record.info.param.grad
            record.reduced = None if grad is None else weakref.ref(grad)

    def note_zeroing_of_unsent(self) -> None:
        for row, record in enumerate(self._records):
            record.was_zeroed_unsent = self.has_local(row)

    def has_local(self, row: int) -> bool:
        record = self._records[row]
        return self.may_differ(row) or (record.was_zeroed_unsent and record.info.param.grad is not None)

    def may_differ(self, row: int) -> bool:
        """Whether `.grad` may have other values on another rank."""
        record = self._records[row]
        grad = record.info.param.grad
        return grad is not None and not (record.reduced is not None and (self._awaits_step or record.reduced() is grad))

    def launch(self, bucket: Bucket, sent: Sent, may_wait: bool, may_narrow: bool) -> None:
        domain = self._domain
        self._streams.follow()
        while may_wait and len(self._in_flight) >= domain.options.pipeline_size:
            self._retire()
        self._clip.apply_now()
        grads = [None if self._status.has_failed else self._contribution(row, sent) for row in bucket.rows]
        self._streams.protect(grads)
        buffer = domain.transport.pool.take(bucket.layout.numel * bucket.wire_dtype.itemsize)
        flat = buffer.flat(bucket.layout.numel, bucket.wire_dtype)
        for message, target in zip(bucket.messages, flat.view(len(bucket.messages), -1), strict=True):
            message.contents.pack(bucket.cut(message, grads), 0, target)
        if domain.options.average_grad_sync:
            flat.div_(domain.topology.size)
        self._in_flight.append(_InFlight(bucket, buffer, self._start(flat, bucket.name)))
        sent.last = bucket

    def in_turn(self, start: Callable[[], None], may_wait: bool) -> None:
        start()

    def drain(self) -> None:
        self._streams.follow()
        while self._in_flight:
            self._retire()
        self._streams.reset()
        for record in self._records:
            record.is_new = False

    def conclude(self, used: Collection[int], maxima: Tensor) -> None:
        for record in self._records:
            if record.unclaimed is not None and record.info.row in used:
                self._install(record, record.unclaimed)
            record.unclaimed = None
        self._awaits_step = True

    def spoil(self) -> None:
        """Some gradients are local and some reduced, which a further mean or sum puts right."""
        for record in self._records:
            record.unclaimed = record.watched = None
        self._awaits_step = False

    def _contribution(self, row: int, sent: Sent) -> Tensor | None:
        record = self._records[row]
        info, grad = record.info, record.info.param.grad
        self._stop_watching(record)
        record.was_zeroed_unsent = False
        if grad is None:
            counts = self._domain.options.average_grad_sync or self._domain.topology.rank == 0
            return record.unclaimed if counts else None
        if isinstance(grad, GradHandle) or grad.layout != torch.strided or info.was_converted():
            kind = Problem.CONVERTED if info.was_converted() else Problem.SPARSE
            self._status.report(Problem.STALE if isinstance(grad, GradHandle) else kind, row)
            return None
        sent.used.add(row)
        return None if self._is_surplus(row) else info.flatten(info.local_gradient(grad.detach()))

    def _start(self, flat: Tensor, label: str) -> Wait:
        """Without a group of all ranks, the sum takes two steps. See Note [One order across groups]."""
        topology, sequencer = self._domain.topology, self._domain.transport.sequencer
        first, *others = topology.groups
        if others and sequencer is not None:
            return sequencer.run(lambda: topology.all_reduce(flat, dist.ReduceOp.SUM, label))
        pending = collectives.all_reduce(flat, dist.ReduceOp.SUM, first, label)

        def wait() -> None:
            pending.wait()
            for group in others:
                collectives.all_reduce(flat, dist.ReduceOp.SUM, group, label).wait()

        return wait

    def _retire(self) -> None:
        bucket, buffer, wait = self._in_flight.popleft()
        wait()
        flat = buffer.flat(bucket.layout.numel, bucket.wire_dtype)
        if not self._status.has_failed:
            for row, offset, numel in bucket.layout.members:
                self._deliver(self._records[row], flat[offset : offset + numel])
        self._domain.transport.pool.give_back(buffer)

    def _deliver(self, record: _Record, flat: Tensor) -> None:
        info, grad = record.info, record.info.param.grad
        if grad is None:
            record.unclaimed = flat.clone()
        elif info.is_dtensor or grad.requires_grad:
            self._install(record, flat.clone())
        elif type(grad) is Tensor and grad.layout == torch.strided and not info.was_converted():
            if record.is_new and torch_private.storage_users(grad.untyped_storage()) > 1:
                grad.data = torch.empty_like(grad)  # backward may have yet to read the old memory
            grad.copy_(info.unflatten(flat))
            record.reduced = weakref.ref(grad)

    def _install(self, record: _Record, flat: Tensor) -> None:
        param = record.info.param
        param.grad = grad = record.info.as_gradient(flat.to(param.grad_dtype or param.dtype))
        record.reduced, record.unclaimed = weakref.ref(grad), None

    def _stop_watching(self, record: _Record) -> None:
        report_edits([record.watched], self._status)
        record.watched = None

    def _is_surplus(self, row: int) -> bool:
        """Whether `.grad` is a sum that the first rank holds too, and that must not count again."""
        summing = not self._domain.options.average_grad_sync
        return summing and self._domain.topology.rank != 0 and not self.has_local(row)
