"""ZeRO-2: each rank keeps its part of the summed gradients, and `p.grad` is a handle.

The gradient that a handle stands for is `shard * mean * factor * clip`, plus the mean over the ranks of what is still
held locally. The three factors are per row, and are applied by the update kernel or before a further sum.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc
from .._platform.cuda import StreamOrder, Uploads, is_capturing
from ..comm.agreement import Problem, error_for
from ..storage.buckets import Block
from ..storage.layout import Fragment
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from .aliases import Watch, is_slice
from .base import Gradients, Ready, scaled, with_nan, without_nan
from .handle import Claim, GradHandle
from .rounds import Round, Rounds
from .shards import Shards


class ShardedGradients(Gradients):
    mode = "sharded"

    def __init__(self, sharding: Sharding, position: int) -> None:
        super().__init__(sharding)
        self.rounds = Rounds(sharding, self, position)
        self._watch = Watch(self.rounds)
        self._shards = Shards(sharding, self._watch)
        self._streams = StreamOrder(sharding.device)
        self._claims: dict[int, Claim] = {}
        self._local: dict[int, Tensor] = {}  # flat, not yet reduced
        self._borrowed: set[int] = set()  # local gradients that belong to autograd, or lack precision for a sum
        self._summed: set[int] = set()  # rows whose shard counts; for the others it stands for zeros
        self._spoiled: set[int] = set()
        self._rescaled: set[int] = set()
        self._means = Uploads(torch.float64, sharding.device)
        self._masks = Uploads(torch.bool, sharding.device, keep=3)
        self._factors = torch.ones(2, 0, dtype=torch.float64, device=sharding.device)  # from handles, and the clip
        self._statistics = torch.zeros_like(self._factors)  # of the shards as they are, over all ranks
        self._squares = self._statistics[0]

    # For the optimizer

    def offset(self, fragment: Fragment) -> int:
        return fragment.offset

    def on_gradient(self, info: ParamInfo) -> None:
        self._enter()
        self._take_over(info)
        self.rounds.arrived(info)

    def sync(self, assigned: bool = False) -> None:
        self.rounds.sync(assigned)

    def collect(self) -> Ready:
        infos = self.sharding.infos
        problem, self.rounds.problem = self.rounds.problem, 0
        tensors: list[Tensor | None] = [None] * len(infos)
        for info in infos:
            problem = problem or self._problem_of(info)
            if info.row in self._claims and info.is_placed:
                tensors[info.row] = self._shards.buffer(self.sharding.block_of[info.row])
                if info.row not in self._summed:
                    self._shards.part(info).zero_()
        has_grad = tuple(tensor is not None for tensor in tensors)
        return Ready(tensors, has_grad, [info.precision.grad for info in infos], self._scale(), problem)

    def statistics(self, infos: Sequence[ParamInfo]) -> Tensor:
        for info in infos:
            if problem := self._problem_of(info):
                raise error_for(problem, self.sharding.infos)
        return self.row_statistics([info.row for info in infos])

    def clip(self, infos: Sequence[ParamInfo], factor: Tensor) -> None:
        self._grown()[1, self.indices(infos)] *= factor
        self._rescaled.update(info.row for info in infos)

    def forget_clip(self) -> None:
        self._grown()[1].fill_(1)

    def whole(self, info: ParamInfo) -> Tensor | None:
        if problem := self._problem_of(info):
            raise error_for(problem, self.sharding.infos)
        if info.row not in self._claims:
            return None
        flat = torch.zeros(info.numel, dtype=info.precision.grad, device=info.device)
        if info.row in self._summed:
            parts = self._shards.part(info).split([fragment.numel for fragment in info.fragments] or [0])
            for fragment, part in zip(info.fragments, parts, strict=False):
                flat[fragment.start : fragment.stop] = part
            if self.sharding.topology.shard_group is not None:
                dist.all_reduce(flat, group=self.sharding.topology.shard_group)
        return info.unflatten(flat.mul_(self._scale()[info.row]))

    def add_local(self, info: ParamInfo, grad: Tensor) -> None:
        self._take_over(info)
        if info.row not in self._claims:
            self._give_handle(info)
        self._add(info, info.flatten(grad), borrowed=True)

    def before_zeroing(self) -> None:
        self.rounds.recover()
        self.rounds.pending = False

    def after_zeroing(self) -> None:
        for row in list(self._local):
            self._forget_if_replaced(self.sharding.infos[row])

    def nbytes(self) -> int:
        return self._shards.nbytes + sum(local.nbytes for local in self._local.values())

    def measured_numel(self, info: ParamInfo) -> int:
        return info.owned

    def release(self) -> None:
        """Make all handles stale."""
        self._claims.clear()

    # For the handles

    def is_current(self, handle: GradHandle) -> bool:
        return self._claims.get(handle.claim.row) is handle.claim

    def accumulate(self, row: int, grad: Tensor) -> None:
        self._enter()
        self._hold(self.sharding.infos[row], grad, borrowed=True)

    def rescale(self, rows: Sequence[int], factor: Tensor | float) -> None:
        factor = factor.to(self.sharding.device) if isinstance(factor, Tensor) else factor
        for row in set(rows) - self._rescaled if self.rounds.is_open else ():
            self._grown()[0, row].fill_(1)  # a hook is scaling; the round has yet to reset the previous factor
        if len(rows) == 1:
            self._grown()[0, rows[0]] *= factor
        else:
            self._grown()[0, self._indices.of(tuple(rows))] *= factor
        self._rescaled.update(rows)
        for row in self._local.keys() & rows:
            self._own(self.sharding.infos[row]).mul_(factor)

    def zero(self, row: int) -> None:
        self.rounds.notice_failure()
        is_summed = row in self._summed
        self._drop(row)
        if is_summed and self.sharding.options.is_static and not self.rounds.is_open:
            # A CUDA graph may add to the shard next, without the host hearing of it.
            self._shards.part(self.sharding.infos[row]).zero_()
            self._grown()[:, row].fill_(1)
            self._statistics[:, row].zero_()
            self._summed.add(row)

    def row_statistics(self, rows: Sequence[int]) -> Tensor:
        self.rounds.notice_failure()
        infos = self.sharding.infos
        if spoiled := self._spoiled.intersection(rows):
            raise error_for(Problem.SPOILED.code(min(spoiled)), infos)
        if self.rounds.is_open or self._local.keys() & rows:
            raise error_for(Problem.UNREDUCED.code(min(self._local.keys() & rows or rows)), infos)
        scale = self._scale()
        statistics = scaled(torch.where(self._summed_mask(), self._statistics, 0), scale)
        return statistics[:, rows[0], None] if len(rows) == 1 else statistics[:, self._indices.of(tuple(rows))]

    # For the rounds

    def has_local(self, info: ParamInfo) -> bool:
        self._forget_if_replaced(info)
        return info.row in self._local or (info.row not in self._claims and info.param.grad is not None)

    def launch(self, block: Block, round: Round, may_wait: bool) -> None:
        self._streams.follow()
        flats: list[Tensor | None] = [None] * len(block.infos)
        if round.failed:  # the collectives must still run, but `.grad` may already belong to the next backward
            self._shards.reduce(block, flats, add=False, may_wait=True)
            return
        for index, info in enumerate(block.infos):
            self._take_over(info)
            if info.row in self._spoiled:
                self.rounds.report(Problem.SPOILED, info)
            if (flat := self._local.pop(info.row, None)) is not None:
                flats[index] = flat / self.sharding.topology.size if self._divides_first(info) else flat
                round.used.add(info.row)
        kept = self._summed.intersection(info.row for info in block.infos)
        if kept:
            self._prepare_to_add(block)
        round.kept |= kept
        self._streams.protect(flats)
        self._shards.reduce(block, flats, add=bool(kept), may_wait=may_wait)
        self._rescaled.difference_update(info.row for info in block.infos)
        self._summed.update(info.row for info in block.infos)

    def drain(self) -> Tensor:
        infos, topology = self.sharding.infos, self.sharding.topology
        self._streams.follow()
        self._shards.drain()
        self._streams.reset()
        parts = [self._shards.part(info) if info.is_placed else None for info in infos]
        self._squares, largest = self.measure(parts, [info.precision.grad for info in infos])
        if topology.replica_rank != 0:
            self._squares.zero_()
        topology.all_reduce(self._squares, dist.ReduceOp.SUM)
        return without_nan(largest)

    def conclude(self, used: Collection[int], maxima: Tensor) -> None:
        factors = self._grown()
        self.sharding.keep_for_graph(factors, self._statistics)
        if self._rescaled:  # these were left out of the round, so their factors still apply
            rows = range(len(self.sharding.infos))
            factors.masked_fill_(self._masks.of(tuple(row not in self._rescaled for row in rows)), 1)
        else:
            factors.fill_(1)
        self._statistics.copy_(with_nan(self._squares, maxima))
        self.join_tensor_parallel(self._statistics)
        self._local.clear()
        self._watch.clear()
        for info in self.sharding.infos:
            if info.row in used and info.row not in self._claims:
                self._give_handle(info)
        self._summed.intersection_update(self._claims)

    def spoil(self) -> None:
        self._watch.clear()
        self._spoiled = set(self._claims)
        self._summed.clear()
        self._local.clear()

    def _enter(self) -> None:
        if not self.syncing and is_capturing(self.sharding.device):
            raise RuntimeError(
                "a backward under no_sync() is being captured in a CUDA graph, but the host keeps track of what it "
                'holds back, and does not hear of a replay. Accumulate without no_sync(), or pass grad_mode="full"'
            )
        self.rounds.enter(self.syncing)
        self._streams.follow()

    def _drop(self, row: int) -> None:
        self._local.pop(row, None)
        for members in (self._summed, self._spoiled, self._borrowed, self._rescaled):
            members.discard(row)

    def _take_over(self, info: ParamInfo) -> None:
        """Take a real tensor out of `.grad` as a local gradient, and leave a handle."""
        self._forget_if_replaced(info)
        grad = info.param.grad
        if grad is None or info.row in self._claims:
            return
        if isinstance(grad, GradHandle):
            self.rounds.report(Problem.STALE, info)
        else:
            self._hold(info, grad, borrowed=grad.requires_grad or is_slice(grad))
        self._give_handle(info)

    def _forget_if_replaced(self, info: ParamInfo) -> None:
        grad = info.param.grad
        if not (isinstance(grad, GradHandle) and grad.claim is self._claims.get(info.row)):
            self.rounds.notice_failure()
            self._drop(info.row)
            self._claims.pop(info.row, None)

    def _give_handle(self, info: ParamInfo) -> None:
        param = info.param
        param.grad = None
        info.widen_gradient()
        claim = self._claims[info.row] = Claim(self, info)
        param.grad = GradHandle(claim, param, param.grad_dtype or param.dtype)

    def _hold(self, info: ParamInfo, grad: Tensor, borrowed: bool) -> None:
        if grad.layout != torch.strided or info.was_converted():
            self.rounds.report(Problem.CONVERTED if info.was_converted() else Problem.SPARSE, info)
            return
        flat = glibc.settle(info.flatten(info.local_gradient(grad.detach())))
        self._add(info, flat, borrowed)
        if borrowed or not self.syncing:  # a later node of the graph may overwrite a tensor that autograd has lent
            self._own(info)
        elif self.rounds.is_open and self._local[info.row] is flat:
            self._watch.begin(info, flat)

    def _add(self, info: ParamInfo, flat: Tensor, borrowed: bool) -> None:
        if info.row in self._local:
            self._own(info).add_(flat)
            return
        self._local[info.row] = flat
        if borrowed or flat.dtype != info.precision.grad:
            self._borrowed.add(info.row)
        else:
            self._borrowed.discard(info.row)

    def _own(self, info: ParamInfo) -> Tensor:
        self._watch.end(info)
        if info.row in self._borrowed:
            self._borrowed.remove(info.row)
            self._local[info.row] = self._local[info.row].to(info.precision.grad, copy=True)
        return self._local[info.row]

    def _prepare_to_add(self, block: Block) -> None:
        for info in block.infos:
            if info.row not in self._summed:
                self._shards.part(info).zero_()
            elif info.row in self._rescaled or is_capturing(self.sharding.device):
                self._shards.part(info).mul_(self._factors[:, info.row].prod())

    def _problem_of(self, info: ParamInfo) -> int:
        self._forget_if_replaced(info)
        grad = info.param.grad
        if grad is not None and info.row not in self._claims:
            return (Problem.STALE if isinstance(grad, GradHandle) else Problem.ASSIGNED).code(info.row)
        return Problem.SPOILED.code(info.row) if info.row in self._spoiled else 0

    def _divides_first(self, info: ParamInfo) -> bool:
        """A sum over many ranks could overflow fp16 where the mean does not."""
        return info.wire_dtype == torch.float16 and self.sharding.options.average_grad_sync

    def _scale(self) -> Tensor:
        sharding = self.sharding
        mean = 1 / sharding.topology.size if sharding.options.average_grad_sync else 1.0
        means = self._means.of(tuple(1.0 if self._divides_first(info) else mean for info in sharding.infos))
        return torch.where(self._summed_mask(), self._grown().prod(0) * means, 1)

    def _summed_mask(self) -> Tensor:
        return self._masks.of(tuple(map(self._summed.__contains__, range(len(self.sharding.infos)))))

    def _grown(self) -> Tensor:
        """Return the factors, after making room for new rows in them and in the statistics."""
        if missing := len(self.sharding.infos) - self._factors.shape[1]:
            with torch.inference_mode(False):
                self._factors = torch.nn.functional.pad(self._factors, (0, missing), value=1)
                self._statistics = torch.nn.functional.pad(self._statistics, (0, missing))
        return self._factors
