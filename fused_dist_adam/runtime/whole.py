"""ZeRO-1: gradients are all-reduced during backward, and stay ordinary tensors that a script may edit.

A gradient that is partly reduced and partly local can simply be averaged again. A sum cannot: so before one is added
to, all ranks but the first drop their copy.

Note [Companions]
-----------------
An optimizer may average the gradients of parameters that another optimizer updates: the rest of the model, or those
of `also_reduce`, or the other parameters of a wrapper that it has taken over. These *companions* are a domain of their
own, which has no state, and whose gradients are whole. It is reduced in the same round, so it overlaps backward too.
A companion gets its bucket with its first gradient, so one that is frozen, or that a newer optimizer has taken over,
costs no traffic.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from .._platform.swaps import TensorRef
from ..comm import collectives
from ..comm.transport import Contents, Region, fill
from ..comm.waits import Deadline, Wait, done, one_by_one
from ..domain import Domain
from ..errors import Problem
from ..gradients.aliases import Watched, is_slice, report_edits, watch
from ..gradients.base import Ready
from ..gradients.handle import GradHandle
from ..gradients.plain import PlainGradients
from ..options import Options
from ..plan.layout import BucketLayout, plan_buckets
from ..state.home import Home
from ..state.param_info import ParamInfo
from .pipeline import Transfer
from .reducer import Reducer

if TYPE_CHECKING:
    from .coordinator import Member


def describe_companions(params: Sequence[Tensor]) -> list[ParamInfo]:
    infos = []
    for row, param in enumerate(params):
        try:
            info = ParamInfo(row, 0, None, param, Options())
        except ValueError as error:
            raise ValueError(
                f"this optimizer cannot average the gradient of another parameter of the model: {error}. Or list the "
                'others in also_reduce, or wrap the model in DistributedDataParallel, with grad_mode="auto"'
            ) from None
        info.label = f"another optimizer's parameter of shape {list(param.shape)}"
        info.wire_dtype = param.grad_dtype or param.dtype  # as under DDP
        infos.append(info)
    return infos


@dataclass
class _Record:
    info: ParamInfo
    bucket: _Bucket | None = None
    reduced: TensorRef | None = None  # the `.grad` that is known to be equal on all ranks
    unclaimed: Tensor | None = None  # the result, while this rank has no `.grad` and does not know whether others had
    is_new: bool = False  # autograd has made `.grad` in this round, perhaps from memory that it still uses
    is_late: bool = False  # `.grad` holds only what came after the launch of its bucket, which is in flight
    was_zeroed_unsent: bool = False  # so the other ranks may not know that there is a gradient
    watched: Watched | None = None  # see Note [Aliased gradients]


class _Bucket:
    """Gradients that are all-reduced together, in one message."""

    def __init__(self, domain: Domain, layout: BucketLayout) -> None:
        infos = [domain.infos[member.row] for member in layout.members]
        pairs = zip(layout.members, infos, strict=True)
        self.rows = [info.row for info in infos]
        self.name = f"bucket of {infos[0].name or infos[0].label}"
        self.home = infos[0].home
        self.dtype = infos[0].wire_dtype
        self.contents = Contents(
            [Region(member.offset, member.numel, info.shape, info.strides) for member, info in pairs],
            layout.numel,
            self.name,
        )
        self.messages = [self.contents]
        self.in_flight = 0


class _AllReduce:
    """The gradients are read when it starts, so that one which arrives while it is queued does no harm."""

    def __init__(self, owner: WholeGradients, bucket: _Bucket) -> None:
        self._owner, self._bucket = owner, bucket

    def start(self) -> None:
        owner, bucket, domain = self._owner, self._bucket, self._owner.domain
        self._buffer = domain.transport.pool.take(bucket.contents.numel * bucket.dtype.itemsize)
        self._parts, flat, _ = self._buffer.for_message(bucket.contents, bucket.dtype, 0)
        fill(self._parts, owner.contributions(bucket))
        if domain.options.average_grad_sync:
            flat.div_(domain.topology.size)
        self._wait = _start_all_reduce(bucket.home, flat, bucket.name)
        bucket.in_flight += 1

    def finish(self, deadline: Deadline | None) -> None:
        self._wait(deadline)
        self._bucket.in_flight -= 1
        self._owner.deliver(self._bucket, self._parts)
        self._owner.domain.transport.pool.give_back(self._buffer)


class WholeGradients(Reducer, PlainGradients):
    mode = "full"

    def __init__(self, domain: Domain, member: Member) -> None:
        super().__init__(domain, member)
        self._records: list[_Record] = []
        self._buckets: list[_Bucket] = []
        self._streams = self.rounds.streams
        self._awaits_step = False  # a round has just ended, so a new tensor in `.grad` is an edit of its result
        self.extend()

    def extend(self) -> None:
        added = self.domain.infos[len(self._records) :]
        self._records += map(_Record, added)
        self.place([info.row for info in added if info.is_placed and info.home.is_reduced])

    # Backward

    def before_gradient(self, row: int) -> None:
        """Autograd has computed a gradient, which it may be about to add to `.grad`."""
        record = self._records[row]
        param, bucket = record.info.param, record.bucket
        if param.grad is not None or record.unclaimed is not None or (bucket is not None and bucket.in_flight):
            if not torch_private.will_accumulate(param):
                return
            self.rounds.recover()
            with torch.no_grad():
                self._prepare_to_accumulate(record)
        self._stop_watching(record)
        record.reduced, record.is_new = None, param.grad is None

    def on_gradient(self, row: int) -> None:
        self._awaits_step = False
        self._streams.follow()
        record = self._records[row]
        record.is_new = record.is_new and self.in_round
        if record.is_new and (grad := record.info.param.grad) is not None:
            if is_slice(grad):
                record.info.param.grad = grad = grad.clone()
            record.watched = watch(row, grad)
        if self.in_round:
            self.rounds.arrived(self.first_row + row)

    def _prepare_to_accumulate(self, record: _Record) -> None:
        """A reduction that is in flight would overwrite what autograd adds, and to wait for it could deadlock."""
        row, param = record.info.row, record.info.param
        self._streams.follow()
        if record.bucket is not None and record.bucket.in_flight:
            if not record.is_late:
                param.grad, record.is_late = None, True
            return
        if record.unclaimed is not None:
            self._install(record, record.unclaimed)
        if row in self._clipped:
            self.apply_clip()
        if param.grad is not None and not self.has_local(row) and not self._sends_results_again(record):
            param.grad.zero_()

    # For the round

    @property
    def buckets(self) -> Sequence[_Bucket]:
        return self._buckets

    def place(self, rows: Collection[int]) -> None:
        domain = self.domain
        if infos := [domain.infos[row] for row in sorted(rows) if self._records[row].bucket is None]:
            if not domain.is_of_companions:
                domain.place(infos)
            for layout in plan_buckets(domain.items(infos), shards=1):
                self._buckets.append(bucket := _Bucket(domain, layout))
                for row in bucket.rows:
                    self._records[row].bucket = bucket

    def reorder(self, buckets: Sequence[_Bucket]) -> None:
        """The weights are gathered in the reverse of this order."""
        position = {row: index for index, bucket in enumerate(buckets) for row in bucket.rows}
        placement = self.domain.placement
        placement.reorder(sorted(placement.buckets, key=lambda each: position.get(each.rows[-1], len(buckets))))

    def has_local(self, row: int) -> bool:
        record = self._records[row]
        return self._may_differ(row) or (record.was_zeroed_unsent and record.info.param.grad is not None)

    def send(self, bucket: _Bucket, may_narrow: bool) -> Sequence[Transfer]:
        return [_AllReduce(self, bucket)]

    def contributions(self, bucket: _Bucket) -> list[Tensor | None]:
        if self.rounds.has_failed:  # `.grad` may belong to the next backward
            return [None] * len(bucket.rows)
        self.apply_clip()
        grads = [self._contribution(self._records[row]) for row in bucket.rows]
        self._streams.protect(grads)
        return grads

    def deliver(self, bucket: _Bucket, results: Sequence[Tensor]) -> None:
        """Copy the results into `.grad`."""
        if self.rounds.has_failed:
            return
        grads, sources = [], []
        for row, result in zip(bucket.rows, results, strict=True):
            record = self._records[row]
            info, grad = record.info, record.info.param.grad
            if self._is_left_alone(info):
                continue
            if record.is_late:
                self._add_late_gradient(record, result.clone())
            elif grad is None:
                record.unclaimed = result.clone()
            elif info.is_dtensor or grad.requires_grad or (info.inner_name and type(grad) is not Tensor):
                self._install(record, result.clone())
            elif type(grad) is Tensor and grad.layout == torch.strided and not info.was_converted():
                if record.is_new and not torch_private.is_alone_on_its_storage(grad):
                    grad.data = torch.empty_like(grad)  # backward may have yet to read the old memory
                grads.append(grad)
                sources.append(result)
                record.reduced = TensorRef(grad)
        if grads:
            torch._foreach_copy_(grads, sources)

    def conclude(self, used: Collection[int]) -> None:
        for record in self._records:
            if record.unclaimed is not None and record.info.row in used:
                self._install(record, record.unclaimed)
            record.unclaimed, record.is_new = None, False
        self._awaits_step = not self.domain.is_of_companions

    def spoil(self) -> None:
        """Some gradients are local and some reduced, which a further mean or sum puts right."""
        for record in self._records:
            record.unclaimed, record.watched, record.is_late = None, None, False
        self._awaits_step = False

    def _contribution(self, record: _Record) -> Tensor | None:
        domain, info, grad = self.domain, record.info, record.info.param.grad
        self._stop_watching(record)
        record.was_zeroed_unsent = False
        if self._is_left_alone(info):
            return None
        if grad is None:
            return self._sent_again(record, record.unclaimed)
        if isinstance(grad, GradHandle):
            domain.report(Problem.STALE, info.row)
        elif not info.can_train:
            domain.report(Problem.UNTRAINABLE, info.row)
        elif info.was_converted():
            domain.report(Problem.CONVERTED, info.row)
        elif grad.layout != torch.strided:
            domain.report(Problem.SPARSE_COMPANION if domain.is_of_companions else Problem.SPARSE, info.row)
        else:
            self.sent.used.add(info.row)
            local = info.local_gradient(grad)
            return local if self.has_local(info.row) else self._sent_again(record, local)
        return None

    def _install(self, record: _Record, result: Tensor) -> None:
        info, param = record.info, record.info.param
        param.grad = grad = info.as_gradient(info.flatten(result).to(param.grad_dtype or param.dtype))
        record.reduced, record.unclaimed = TensorRef(grad), None

    def _add_late_gradient(self, record: _Record, result: Tensor) -> None:
        """As if autograd had found the result in `.grad`."""
        late, record.is_late = record.info.param.grad, False
        self._stop_watching(record)
        self._install(record, result)
        self._prepare_to_accumulate(record)
        if late is not None:
            self._streams.protect([late])
            cast(Tensor, record.info.param.grad).add_(late)
        record.reduced, record.is_new = None, False

    def _stop_watching(self, record: _Record) -> None:
        if record.watched is not None:
            report_edits([record.watched], self.domain)
            record.watched = None

    def _may_differ(self, row: int) -> bool:
        """Whether `.grad` may have other values on another rank."""
        record = self._records[row]
        grad = record.info.param.grad
        if grad is None or self._is_left_alone(record.info):
            return False
        return not (record.reduced is not None and (self._awaits_step or record.reduced() is grad))

    def _is_left_alone(self, info: ParamInfo) -> bool:
        return id(info.param) in self.member.given_up if self.domain.is_of_companions else not info.home.is_reduced

    def _sends_results_again(self, record: _Record) -> bool:
        """Whether this rank does, so that a further reduction leaves a reduced gradient as it is."""
        return self.domain.options.average_grad_sync or record.info.home.topology.rank == 0

    def _sent_again(self, record: _Record, result: Tensor | None) -> Tensor | None:
        return result if self._sends_results_again(record) else None

    # For the optimizer

    def collect(self) -> Ready:
        ready = super().collect()
        local = next(filter(self._may_differ, range(len(self._records))), None)
        return ready if ready.problem or local is None else ready._replace(problem=Problem.ASSIGNED.code(local))

    def after_step(self) -> None:
        super().after_step()
        self._accept_edits()

    def before_zeroing(self) -> None:
        super().before_zeroing()
        self.rounds.recover()
        if self.member.held_back:
            for row, record in enumerate(self._records):
                record.was_zeroed_unsent = self.has_local(row)

    def after_zeroing(self) -> None:
        self._accept_edits()

    def _accept_edits(self) -> None:
        """Take whatever is in `.grad` now for equal on all ranks."""
        self._awaits_step = False
        for record in self._records:
            grad = record.info.param.grad
            record.reduced = None if grad is None else TensorRef(grad)


def _start_all_reduce(home: Home, flat: Tensor, label: str) -> Wait:
    """Without a group of all ranks, the sum takes two steps. See Note [One order across groups]."""
    topology, sequencer = home.topology, home.transport.sequencer
    if not topology.groups:
        return done
    if len(topology.groups) > 1 and sequencer is not None:
        return sequencer.run(lambda: topology.all_reduce(flat, dist.ReduceOp.SUM, label))
    steps = (collectives.all_reduce(flat, dist.ReduceOp.SUM, group, label).wait for group in topology.groups)
    return one_by_one(itertools.chain([next(steps)], steps))  # the first is launched now
