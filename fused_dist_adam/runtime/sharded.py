"""ZeRO-2: each rank keeps its part of the summed gradients, and `p.grad` is a handle.

This is the side that the optimizer and the handles see. Each gradient's state is in record.py, and scatter.py sends it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc
from .._platform.cuda import is_capturing
from .._platform.torch_private import backward_id
from ..comm import collectives
from ..domain import Domain
from ..errors import Problem, error_for
from ..gradients.base import Gradients, Ready
from ..gradients.handle import GradHandle
from ..gradients.record import REDUCED, SPOILED, WITH_HANDLE, WITH_SUM, Event, GradRecord
from ..gradients.status import Phase, RoundStatus
from ..plan.layout import Fragment
from .round import Rounds
from .scatter import ScatterReducer


class ShardedGradients(Gradients):
    mode = "sharded"

    def __init__(self, domain: Domain, position: int) -> None:
        super().__init__(domain)
        self._status = RoundStatus()
        self._records: list[GradRecord] = []
        self._reducer = ScatterReducer(domain, self._records, self._status)
        self._shards, self._factors = self._reducer.shards, self._reducer.factors
        self._streams = self._reducer.streams
        self.rounds = self._rounds = Rounds(domain, self._reducer, self._status, position)
        self.extend()

    # For the optimizer

    def extend(self) -> None:
        infos = self.domain.infos
        self._records += [GradRecord(info, self, self._status) for info in infos[len(self._records) :]]
        is_large = sum(info.numel * info.dtype.itemsize for info in infos) >= glibc.SMALL_MODEL
        for record in self._records:
            record.tends_heap = is_large and self.domain.device.type == "cpu"
        self._factors.extend()
        self._rounds.forget_graph()

    def offset(self, fragment: Fragment) -> int:
        return fragment.offset

    def on_gradient(self, row: int) -> None:
        self._enter()
        record = self._records[row]
        if not (self.syncing and record.take_steadily()):
            self.domain.steady.left_for("a new kind of gradient, or accumulation")
            record.take_over(self.syncing, self.domain.steady)
        self._rounds.arrived(row)

    def on_usual_gradient(self, row: int) -> bool:
        if backward_id() != self._rounds.backward or not self.syncing:
            return False
        if self._streams.is_gpu:
            self._streams.follow()
        if not self._records[row].take_steadily():
            return False
        self._rounds.arrived(row)
        return True

    def sync(self, assigned: bool = False) -> None:
        self._rounds.sync(assigned)

    def collect(self) -> Ready:
        problem, bucket_of = self._status.take_problem(), self.domain.placement.bucket_of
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
        has_grad = tuple([tensor is not None for tensor in tensors])
        return Ready(tensors, has_grad, self._shards.dtypes(), self._scale(), problem)

    def statistics(self, rows: Sequence[int]) -> Tensor:
        self._raise_problems(rows)
        return self.row_statistics(rows)

    def clip(self, rows: Sequence[int], factor: Tensor) -> None:
        self._factors.clip(rows, factor)
        for row in rows:
            self._records[row].was_rescaled = True

    def after_step(self) -> None:
        self._factors.forget_clip()

    def whole(self, row: int) -> Tensor | None:
        self._raise_problems([row])
        record, group = self._records[row], self.domain.topology.shard_group
        info = record.info
        if record.state not in WITH_HANDLE:
            return None
        flat = torch.zeros(info.numel, dtype=info.precision.grad, device=info.device)
        if record.state in WITH_SUM:
            parts = self._shards.of_param(info).split([fragment.numel for fragment in info.fragments] or [0])
            for fragment, part in zip(info.fragments, parts, strict=False):
                flat[fragment.start : fragment.stop] = part
            if group is not None:
                collectives.all_reduce(flat, dist.ReduceOp.SUM, group, "full_grad()").wait()
        return info.unflatten(flat.mul_(self._scale()[row]))

    def add_local(self, row: int, grad: Tensor) -> None:
        self._rounds.notice_failure()
        record = self._records[row]
        record.take_over(self.syncing, self.domain.steady)
        if record.state not in WITH_HANDLE:
            record.give_handle()
        record.add(grad, is_borrowed=True)

    def before_zeroing(self) -> None:
        self._rounds.recover()
        self._rounds.note_zeroing()

    def after_zeroing(self) -> None:
        for record in self._records:
            if record.local is not None:  # frees it now
                record.notice_reset()

    def free(self) -> None:
        for record in self._records:
            record.notice_reset()
        self._shards.free()

    def nbytes(self) -> int:
        return self._shards.nbytes + sum(record.local.nbytes for record in self._records if record.local is not None)

    def release(self) -> None:
        """Make all handles stale."""
        for record in self._records:
            record.apply(Event.RESET)

    # For the handles

    def is_current(self, handle: GradHandle) -> bool:
        record = self._records[handle.address.row]
        return (handle is record.handle and record.state is REDUCED) or record.is_current(handle)

    def accumulate(self, row: int, grad: Tensor) -> None:
        self._enter()
        self._records[row].hold(grad, is_borrowed=True, syncing=self.syncing)

    def rescale(self, rows: Sequence[int], factor: Tensor | float) -> None:
        factor = factor.to(self.domain.device) if isinstance(factor, Tensor) else factor
        in_hook = self._status.phase is Phase.OPEN
        for row in dict.fromkeys(rows):
            record = self._records[row]
            if in_hook and not record.was_rescaled:  # the factor is still the previous gradient's, until the round ends
                self._factors.forget_scaling(row)
            record.was_rescaled = True
            if record.local is not None:
                record.own().mul_(factor)
        self._factors.rescale(rows, factor)

    def zero(self, row: int) -> None:
        self._rounds.notice_failure()
        record = self._records[row]
        had_sum = record.state in WITH_SUM
        record.apply(Event.ZEROING)
        if had_sum and self.domain.options.is_static and self._status.phase is not Phase.OPEN:
            # A CUDA graph may add to the shard next, without the host hearing of it. So this is made a real sum of 0.
            self._shards.of_param(record.info).zero_()
            self._factors.set_to_zero(row)
            record.launched()

    def row_statistics(self, rows: Sequence[int]) -> Tensor:
        self._rounds.notice_failure()
        records = [self._records[row] for row in rows]
        unusual = [record for record in records if record.state is not REDUCED]
        if spoiled := [record.row for record in unusual if record.state is SPOILED]:
            raise error_for(Problem.SPOILED.code(min(spoiled)), self.domain.infos)
        unreduced = [record.row for record in unusual if record.local is not None]
        if unreduced or self._status.phase is Phase.OPEN:
            raise error_for(Problem.UNREDUCED.code(min(unreduced or rows)), self.domain.infos)
        return self._factors.statistics(rows, tuple(record.state in WITH_SUM for record in records) if unusual else ())

    def _enter(self) -> None:
        if not self.syncing and is_capturing(self.domain.device):
            raise RuntimeError(
                "a backward under no_sync() is being captured in a CUDA graph, but the host keeps track of what it "
                'holds back, and does not hear of a replay. Accumulate without no_sync(), or pass grad_mode="full"'
            )
        self._rounds.enter(self.syncing)
        self._streams.follow()

    def _raise_problems(self, rows: Sequence[int]) -> None:
        self._rounds.notice_failure()
        for row in rows:
            if problem := self._records[row].problem():
                raise error_for(problem, self.domain.infos)

    def _scale(self) -> Tensor:
        return self._factors.scale(tuple([record.state in WITH_SUM for record in self._records]))
