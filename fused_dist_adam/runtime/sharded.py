"""ZeRO-2: each rank keeps its part of the summed gradients, and `p.grad` is a handle.

The gradient that a handle stands for is `shard * mean * scaling * clip`, with the three factors for each row. So
scaling or clipping touches a few numbers on the device, and the update kernel applies them.

Note [Narrow wire]
------------------
Gradients are summed in fp32. A bf16 gradient can travel as bf16 with no loss, if its owner does the summing. But a sum
that this rank has built in fp32, as under `no_sync`, cannot, and all ranks must send one dtype. So a bucket travels
narrow if no rank had such a sum for it in the last rounds. A rank that then does have one sends zeros instead, and the
gradient counts as late: its bucket is reduced again, in fp32. Under `static_graph` nothing may be late, so it is fp32.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from operator import attrgetter, is_
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc
from .._platform.cuda import Uploads, is_capturing, upload
from ..comm import collectives
from ..domain import Domain
from ..errors import Problem, error_for
from ..gradients.base import Factors, Ready
from ..gradients.handle import GradHandle
from ..gradients.norms import Norms, scaled
from ..gradients.plain import PlainGradients
from ..gradients.record import LOCAL, REDUCED, SPOILED, WITH_HANDLE, WITH_SUM, Event, GradRecord
from ..plan.layout import Fragment
from ..state.param_info import ParamInfo
from ..state.placement import Bucket
from . import nested
from .exchange import END_OF_BACKWARD
from .pipeline import Transfer
from .reducer import Reducer
from .shards import Shards

if TYPE_CHECKING:
    from .coordinator import Member

_ALL = slice(None)
_Route = tuple[list[GradRecord], torch.dtype | None, bool]  # of a bucket, with `_narrow_wire` and `_divides_first`
_row, _state, _handle = map(attrgetter, ("row", "state", "handle"))


class _LeftAlone(GradRecord):
    """For a parameter that keeps an ordinary `.grad`, which a round must not see."""

    def notice_reset(self) -> None:
        return None


class ShardedGradients(Reducer):
    mode = "sharded"

    def __init__(self, domain: Domain, member: Member) -> None:
        super().__init__(domain, member)
        self._records: list[GradRecord] = []
        self._streams = self.rounds.streams
        self._shards = Shards(domain, self.rounds)
        self._norms = Norms(domain, lambda info: info.owned)
        self._scaling = Factors(domain)
        self._masks = Uploads(torch.bool, domain.device, keep=3)
        self._statistics = torch.zeros(2, 0, dtype=torch.float64, device=domain.device)  # of the shards, over all ranks
        self._routes: dict[Bucket, _Route] = {}
        self._listed: list[GradRecord] = []  # the latest argument of `rows_if_reduced`
        self._local: PlainGradients | None = None  # of the parameters that DDP is told to ignore, if there are any
        self._unused_slices: set[int] = set()  # rows without a gradient on any rank of their home, in the last round
        self._idle: set[int] = set()  # slices that have a handle only for the norm of the other slices
        self._was_scaled = False  # since the last round
        self.extend()

    def extend(self) -> None:
        domain, infos = self.domain, self.domain.infos
        missing = infos[len(self._records) :]
        self._records += [(GradRecord if info.home.is_reduced else _LeftAlone)(info, self, domain) for info in missing]
        if self._local is None and not all(info.home.is_reduced for info in missing):
            self._local = PlainGradients(domain, only_unreduced=True)
        is_large = sum(info.numel * info.dtype.itemsize for info in infos) >= glibc.SMALL_MODEL
        for record in self._records:
            record.tends_heap = is_large and domain.device.type == "cpu"
        self.has_float64 = any(info.precision.grad == torch.float64 for info in infos)
        mean = 1 / domain.topology.size if domain.options.average_grad_sync else 1.0
        with torch.inference_mode(False):
            self._statistics = torch.nn.functional.pad(self._statistics, (0, len(missing)))
            self._means = upload(
                [1.0 if self._divides_first(each) else mean for each in infos], torch.float64, domain.device
            )

    # Backward

    def on_gradient(self, row: int) -> None:
        record = self._records[row]
        if self._streams.is_gpu:
            self._streams.follow()
        if not (self.in_round and record.take_steadily()):
            self._check_capture()
            self.domain.steady.left_for("a new kind of gradient, or accumulation")
            record.take(self.in_round)
        if self.in_round:
            self.rounds.arrived(self.first_row + row)

    def add_local(self, row: int, grad: Tensor) -> None:
        self.rounds.notice_failure()
        record = self._records[row]
        if self._local is not None and not record.info.home.is_reduced:
            self._local.add_local(row, grad)
            return
        record.take(self.in_round)
        if record.state not in WITH_HANDLE:
            record.give_handle()
        record.add(grad, is_borrowed=True)

    def _check_capture(self) -> None:
        if not self.in_round and is_capturing(self.domain.device):
            raise RuntimeError(
                "a backward under no_sync() is being captured in a CUDA graph, but the host keeps track of what it "
                'holds back, and does not hear of a replay. Accumulate without no_sync(), or pass grad_mode="full"'
            )

    # For the round

    @property
    def buckets(self) -> Sequence[Bucket]:
        buckets = self.domain.placement.buckets
        return buckets if self._local is None else [bucket for bucket in buckets if bucket.home.is_reduced]

    def place(self, rows: Collection[int]) -> None:
        self.domain.place([self.domain.infos[row] for row in sorted(rows)])

    def reorder(self, buckets: Sequence[Bucket]) -> None:
        self.domain.placement.reorder(buckets)

    def has_local(self, row: int) -> bool:
        record = self._records[row]
        grad = record.notice_reset()
        is_assigned = record.state not in WITH_HANDLE and grad is not None
        return record.local is not None or record.was_zeroed_unsent or is_assigned

    def send(self, bucket: Bucket, may_narrow: bool) -> Sequence[Transfer]:
        records, narrow, divides_first = self._routes.get(bucket) or self._bind_route(bucket)
        wire, sent = narrow if narrow is not None and may_narrow else bucket.wire_dtype, self.sent
        if self.rounds.has_failed:  # `.grad` may belong to the next backward
            return self._shards.reductions(bucket, [None] * len(records), (), wire, add=False)
        grads, watched, add = [], [], False
        for record in records:
            if record.state is not LOCAL or record.param.grad is not record.handle:
                add |= self._note_unusual(record)
            if record.local is not None:
                sent.used.add(record.row)
            grads.append(record.local)
            watched.append(record.watched)
        if add:
            self._prepare_to_add(bucket)
        if divides_first:
            self._streams.protect(grads)
            grads = [None if grad is None else grad / self.domain.topology.size for grad in grads]
        for index, record in enumerate(records):
            if narrow is not None and (grad := grads[index]) is not None and grad.dtype != narrow:
                sent.wide.add(record.row)
                if wire == narrow:
                    sent.postponed.add(record.row)
                    record.postponed()
                    grads[index] = watched[index] = None
                    continue
            record.launched()
        return self._shards.reductions(bucket, grads, watched, wire, add)

    def drain(self) -> None:
        self._shards.drain()

    def measure(self) -> None:
        """Take the statistics of the new sums now, so that no use of a handle has to communicate."""
        statistics = self._norms.measure(self._shards.parts(), self._shards.dtypes())
        self._norms.join(statistics, are_shards=True)
        self.domain.keep_for_graph(self._statistics, self._means)
        self._statistics.copy_(statistics)

    def find_unused_slices(self) -> None:
        self._unused_slices = set()
        for home, rows in self.domain.rows_of_slices.items():
            if home.is_reduced and home.hosts is not None:
                used = np.array([row in self.sent.used for row in rows], np.int32)
                home.hosts.maximum(used, END_OF_BACKWARD)
                self._unused_slices.update(itertools.compress(rows, used == 0))

    def conclude(self, used: Collection[int]) -> None:
        still_apply = tuple([record.was_rescaled for record in self._records])
        for factors in (self._scaling, self.clip_factors):
            factors.reset(keep=self._masks.of(still_apply) if any(still_apply) else None)
        self._idle &= self._unused_slices
        self._was_scaled = any(still_apply)
        for record in self._records:
            if record.state is not REDUCED:
                if record.state not in WITH_HANDLE and record.row in used:
                    record.give_handle()
                    self._idle |= self._unused_slices & {record.row}
                record.end_round()

    def spoil(self) -> None:
        for record in self._records:
            record.apply(Event.FAILURE)

    def _bind_route(self, bucket: Bucket) -> _Route:
        records = [self._records[row] for row in bucket.rows]
        return self._routes.setdefault(
            bucket, (records, self._narrow_wire(bucket), self._divides_first(bucket.infos[0]))
        )

    def _narrow_wire(self, bucket: Bucket) -> torch.dtype | None:
        wires = {info.narrow_wire for info in bucket.infos}
        can_narrow = bucket.home.transport.sums_at_owner and len(wires) == 1 and bucket.wire_dtype not in wires
        return wires.pop() if can_narrow else None

    def _divides_first(self, info: ParamInfo) -> bool:
        """Whether the gradient is divided by the number of ranks before it is sent, since its sum could overflow."""
        return info.wire_dtype == torch.float16 and self.domain.options.average_grad_sync

    def _note_unusual(self, record: GradRecord) -> bool:
        """For a gradient that is not simply new and local. Returns whether its shard holds a sum to add to."""
        record.take(is_sent_soon=True)
        if record.state is SPOILED:
            self.domain.report(Problem.SPOILED, record.row)
        if record.was_zeroed_unsent:
            self.sent.used.add(record.row)
        if record.state in WITH_SUM:
            self.sent.kept.add(record.row)
        return record.state in WITH_SUM

    def _prepare_to_add(self, bucket: Bucket) -> None:
        """Make the shards hold plain sums, without factors, and zeros for the gradients that have none."""
        self._shards.widen(bucket)
        for record in map(self._records.__getitem__, bucket.rows):
            if record.state not in WITH_SUM:
                self._shards.start_sum(bucket, record.info)
            elif record.was_rescaled or (record.state in WITH_HANDLE and is_capturing(self.domain.device)):
                factor = self._scaling.values[record.row] * self.clip_factors.values[record.row]
                self._shards.of_param(record.info).mul_(factor)

    # For the optimizer

    def offset(self, fragment: Fragment) -> int:
        return fragment.offset

    def collect(self) -> Ready:
        problem, bucket_of = 0, self.domain.placement.bucket_of
        tensors: list[Tensor | None] = []
        for record in self._records:
            if record.state is not REDUCED or record.param.grad is not record.handle:
                problem = problem or record.problem()
                if record.state not in WITH_HANDLE or not record.info.is_placed:
                    tensors.append(None)
                    continue
                if record.state not in WITH_SUM:
                    self._shards.of_param(record.info).zero_()
            tensors.append(self._shards.of_bucket(bucket_of[record.row]))
        for row in self._idle:
            tensors[row] = None
        dtypes, scale = self._shards.dtypes(), self._scale()
        if self._local is not None:
            local, infos = self._local.collect(), self.domain.infos
            tensors = [tensors[i.row] if i.home.is_reduced else local.tensors[i.row] for i in infos]
            dtypes = [dtypes[i.row] if i.home.is_reduced else local.dtypes[i.row] for i in infos]
            scale, problem = scale if local.scale is None else scale * local.scale, problem or local.problem
        return Ready(tensors, tuple([tensor is not None for tensor in tensors]), dtypes, scale, problem)

    def fingerprint(self, ready: Ready, step: int) -> Tensor | None:
        """The sums are equal on all ranks. The factors are not, if a norm has included a gradient that differs."""
        if not self._was_scaled or ready.scale is None:
            return None
        scale = ready.scale[self.domain.select(self.domain.shared_rows)] if self.domain.rows_of_slices else ready.scale
        return torch.linalg.vector_norm(scale, 1, 0, keepdim=True).log_()

    def statistics(self, rows: Sequence[int]) -> Tensor:
        self._raise_problems(rows)
        statistics = self.row_statistics(rows)
        return statistics if self._local is None else statistics + self._local.statistics(rows)

    def clip(self, rows: Sequence[int], factor: Tensor) -> None:
        self.clip_factors.multiply(rows, factor)
        for row in rows:
            self._records[row].was_rescaled = True
        self._was_scaled = True
        if self._local is not None:
            self._local.clip([row for row in rows if not self.domain.infos[row].home.is_reduced], factor)

    def after_step(self) -> None:
        self.clip_factors.reset()
        self._was_scaled = False
        if self._local is not None:
            self._local.after_step()

    def whole(self, row: int) -> Tensor | None:
        self._raise_problems([row])
        record = self._records[row]
        info, group = record.info, record.info.home.topology.shard_group
        if self._local is not None and not info.home.is_reduced:
            return self._local.whole(row)
        if record.state not in WITH_HANDLE or row in self._idle:
            return None
        flat = torch.zeros(info.numel, dtype=info.precision.grad, device=info.device)
        if record.state in WITH_SUM:
            parts = self._shards.of_param(info).split([fragment.numel for fragment in info.fragments] or [0])
            for fragment, part in zip(info.fragments, parts, strict=False):
                flat[fragment.start : fragment.stop] = part
            if group is not None:
                collectives.all_reduce(flat, dist.ReduceOp.SUM, group, "full_grad()").wait()
        return info.unflatten(flat.mul_(self._scale()[row]))

    def before_zeroing(self) -> None:
        self.rounds.recover()
        if self._local is not None:
            self._local.before_zeroing()

    def after_zeroing(self) -> None:
        for record in self._records:
            if record.local is not None:  # frees it now
                record.notice_reset()

    def free(self) -> None:
        for record in self._records:
            record.notice_reset()
        self._shards.free()

    def nbytes(self) -> int:
        unsent = sum(record.local.nbytes for record in self._records if record.local is not None)
        return self._shards.nbytes + unsent + (0 if self._local is None else self._local.nbytes())

    def release(self) -> None:
        """Make all handles stale."""
        for record in self._records:
            record.apply(Event.RESET)

    def _raise_problems(self, rows: Sequence[int]) -> None:
        self.rounds.notice_failure()
        for row in rows:
            if problem := self._records[row].problem():
                raise error_for(problem, self.domain.infos)

    def _is_shared(self, row: int) -> bool:
        return not self.domain.infos[row].is_slice

    def _scale(self) -> Tensor:
        """The product of each row's factors, or 1 if its shard holds no sum."""
        scale, has_sum = self._all_factors(), tuple([record.state in WITH_SUM for record in self._records])
        return scale if all(has_sum) else torch.where(self._masks.of(has_sum), scale, 1)

    def _all_factors(self, rows: slice | Tensor = _ALL) -> Tensor:
        self.domain.keep_for_graph(self._means)
        return self._scaling.values[rows] * self.clip_factors.values[rows] * self._means[rows]

    # For the handles

    def is_current(self, handle: GradHandle) -> bool:
        record = self._records[handle.address.row]
        return (handle is record.handle and record.state is REDUCED) or record.is_current(handle)

    def rows_if_reduced(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """Their rows, if all are handles of reduced gradients. It is quick for the list of the last call."""
        if not _are_reduced(self._listed, tensors):
            rows = [tensor.address.row for tensor in tensors if type(tensor) is GradHandle]
            self._listed = [self._records[row] for row in rows if row < len(self._records)]
            if not _are_reduced(self._listed, tensors):
                return None
        return list(map(_row, self._listed))

    def join_norms(self, tensors: Sequence[Tensor], norms: dict[int, Tensor], ord: float) -> bool:
        return nested.join_norms(self.domain, tensors, norms, ord)

    def accumulate(self, row: int, grad: Tensor) -> None:
        self.member.enter_backward()
        self._check_capture()
        self._streams.follow()
        self._records[row].add_from_autograd(grad, is_borrowed=True, is_sent_soon=self.in_round)

    def rescale(self, rows: Sequence[int], factor: Tensor | float) -> None:
        factor = factor.to(self.domain.device) if isinstance(factor, Tensor) else factor
        rows = list(dict.fromkeys(rows))
        for row in rows:
            record = self._records[row]
            if self.in_round and not record.was_rescaled:  # until the round ends, it is the previous gradient's factor
                self._scaling.values[row].fill_(1)
            record.was_rescaled = True
            if record.local is not None:
                record.own().mul_(factor)
        self._scaling.multiply(rows, factor)
        self._was_scaled = self._was_scaled or not self.domain.rows_of_slices or any(map(self._is_shared, rows))

    def zero(self, row: int) -> None:
        self.rounds.notice_failure()
        record = self._records[row]
        had_sum = record.state in WITH_SUM
        record.apply(Event.ZEROING)
        if had_sum and self.domain.options.is_static and not self.in_round:
            # A CUDA graph may add to the shard next, without the host hearing of it. So this is made a real sum of 0.
            self._shards.of_param(record.info).zero_()
            self._statistics[:, row].zero_()
            for factors in (self._scaling, self.clip_factors):
                factors.values[row].fill_(1)
            record.launched()

    def row_statistics(self, rows: Sequence[int]) -> Tensor:
        self.rounds.notice_failure()
        records = [self._records[row] for row in rows]
        unusual = [record for record in records if record.state is not REDUCED]
        if spoiled := [record.row for record in unusual if record.state is SPOILED]:
            raise error_for(Problem.SPOILED.code(min(spoiled)), self.domain.infos)
        unreduced = [record.row for record in unusual if record.local is not None]
        if unreduced or self.in_round:
            raise error_for(Problem.UNREDUCED.code(min(unreduced or rows)), self.domain.infos)
        chosen = self.domain.select(rows)
        statistics = scaled(self._statistics[:, chosen], self._all_factors(chosen))
        if any(record.state not in WITH_SUM for record in unusual):  # such a gradient is zero, whatever its shard holds
            return torch.where(self._masks.of(tuple(record.state in WITH_SUM for record in records)), statistics, 0)
        return statistics


def _are_reduced(records: Sequence[GradRecord], handles: Sequence[Tensor]) -> bool:
    are_theirs = len(records) == len(handles) and all(map(is_, map(_handle, records), handles))
    return are_theirs and set(map(_state, records)) == {REDUCED}
