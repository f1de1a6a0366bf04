"""ZeRO-1: gradients are all-reduced during backward, and stay ordinary tensors that a script may edit."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import StreamOrder
from ..comm.agreement import Problem
from ..comm.transport import pack
from ..storage.buckets import Block
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from .aliases import Watch, is_slice
from .base import Ready
from .handle import GradHandle
from .plain import PlainGradients
from .rounds import Round, Rounds


class _InFlight(NamedTuple):
    block: Block
    buffer: Tensor
    work: dist.Work


class FullGradients(PlainGradients):
    """A mean can be taken again without harm. Before a sum is added to, all ranks but the first drop their copy."""

    mode = "full"

    def __init__(self, sharding: Sharding, position: int) -> None:
        super().__init__(sharding)
        self.rounds = Rounds(sharding, self, position)
        self._streams = StreamOrder(sharding.device)
        self._in_flight: deque[_InFlight] = deque()
        self._reduced: dict[int, weakref.ref[Tensor]] = {}
        self._spare: dict[int, Tensor] = {}  # results for parameters that this rank did not use
        self._new: set[int] = set()  # rows whose `.grad` autograd has made in this round
        self._watch = Watch(self.rounds)
        self._fresh = False  # a round has ended since the last step, so a new tensor in `.grad` is an edit of it

    def before_gradient(self, info: ParamInfo) -> None:
        """Autograd is about to add to `.grad`, which a reduction in flight would later overwrite."""
        if not torch_private.will_accumulate(info.param):
            return
        self.rounds.recover()
        with torch.no_grad():
            self._streams.follow()
            while any(entry.block is self.sharding.block_of.get(info.row) for entry in self._in_flight):
                self._retire()
            if info.row in self._spare:
                self._install(info, self._spare.pop(info.row))
            if info.row in self._clipped:
                self.apply_clip()
            if self._is_surplus(info) and info.param.grad is not None:
                info.param.grad.zero_()
        self._reduced.pop(info.row, None)
        self._watch.end(info)
        self._new.discard(info.row)
        if info.param.grad is None and self.syncing:
            self._new.add(info.row)

    def on_gradient(self, info: ParamInfo) -> None:
        self._fresh = False
        self.rounds.enter(self.syncing)
        self._streams.follow()
        if info.row in self._new and (grad := info.param.grad) is not None:
            info.param.grad = grad = grad.clone() if is_slice(grad) else grad
            self._watch.begin(info, grad)
        self.rounds.arrived(info)

    def sync(self, assigned: bool = False) -> None:
        self.rounds.sync(assigned)

    def collect(self) -> Ready:
        ready = super().collect()
        problem, self.rounds.problem = self.rounds.problem, 0
        local = next(filter(self.has_local, self.sharding.infos), None)
        return ready._replace(problem=problem or ready.problem or (Problem.ASSIGNED.code(local.row) if local else 0))

    def after_step(self) -> None:
        super().after_step()
        self._accept_edits()
        self._fresh = False

    def before_zeroing(self) -> None:
        super().before_zeroing()
        self.rounds.recover()
        self.rounds.pending = self._fresh = False

    def after_zeroing(self) -> None:
        self._accept_edits()

    def has_local(self, info: ParamInfo) -> bool:
        if self._fresh and info.row in self._reduced:
            return False
        return info.param.grad is not None and not self._is_reduced(info)

    def launch(self, block: Block, round: Round, may_wait: bool) -> None:
        sharding = self.sharding
        self._streams.follow()
        while may_wait and len(self._in_flight) >= sharding.options.pipeline_size:
            self._retire()
        self.apply_clip()
        flats = [None if round.failed else self._contribution(info, round) for info in block.infos]
        self._streams.protect(flats)
        buffer = sharding.transport.pool.take(block.layout.numel, block.wire_dtype)
        for index, bucket in enumerate(buffer.view(block.layout.buckets, -1)):
            pack(block.pieces(index, flats), 0, bucket)
        if sharding.options.average_grad_sync:
            buffer.div_(sharding.topology.size)
        work = dist.all_reduce(buffer, group=sharding.topology.groups[0], async_op=True)
        self._in_flight.append(_InFlight(block, buffer, work))

    def drain(self) -> None:
        self._streams.follow()
        while self._in_flight:
            self._retire()
        self._streams.reset()
        self._new.clear()

    def conclude(self, used: Collection[int], maxima: Tensor) -> None:
        for row in self._spare.keys() & used:
            self._install(self.sharding.infos[row], self._spare[row])
        self._spare.clear()
        self._fresh = True

    def spoil(self) -> None:
        """Some gradients are local and some reduced, which a further mean or sum puts right."""
        self._spare.clear()
        self._watch.clear()
        self._fresh = False

    def _contribution(self, info: ParamInfo, round: Round) -> Tensor | None:
        self._watch.end(info)
        grad = info.param.grad
        if grad is None:
            spare = self._spare.get(info.row)
            return spare if self.sharding.options.average_grad_sync or self.sharding.topology.rank == 0 else None
        if isinstance(grad, GradHandle) or grad.layout != torch.strided or info.was_converted():
            kind = Problem.CONVERTED if info.was_converted() else Problem.SPARSE
            self.rounds.report(Problem.STALE if isinstance(grad, GradHandle) else kind, info)
            return None
        round.used.add(info.row)
        return None if self._is_surplus(info) else info.flatten(info.local_gradient(grad.detach()))

    def _retire(self) -> None:
        block, buffer, work = self._in_flight.popleft()
        work.wait()
        for group in self.sharding.topology.groups[1:]:
            dist.all_reduce(buffer, group=group, async_op=True).wait()
        if not self.rounds.is_failing:
            for info, member in zip(block.infos, block.layout.members, strict=True):
                self._deliver(info, buffer[member.offset : member.offset + member.numel])
        self.sharding.transport.pool.give_back(buffer)

    def _deliver(self, info: ParamInfo, flat: Tensor) -> None:
        grad = info.param.grad
        if grad is None:
            self._spare[info.row] = flat.clone()
        elif info.is_dtensor or grad.requires_grad:
            self._install(info, flat.clone())
        elif type(grad) is Tensor and grad.layout == torch.strided and not info.was_converted():
            if info.row in self._new and torch_private.storage_is_shared(
                grad
            ):  # backward may have yet to read that memory
                grad.data = torch.empty_like(grad)
            grad.copy_(info.unflatten(flat))
            self._reduced[info.row] = weakref.ref(grad)

    def _install(self, info: ParamInfo, flat: Tensor) -> None:
        info.param.grad = grad = info.as_gradient(flat.to(info.param.grad_dtype or info.param.dtype))
        self._reduced[info.row] = weakref.ref(grad)

    def _is_reduced(self, info: ParamInfo) -> bool:
        return info.row in self._reduced and self._reduced[info.row]() is info.param.grad

    def _is_surplus(self, info: ParamInfo) -> bool:
        summing = not self.sharding.options.average_grad_sync
        return summing and self.sharding.topology.rank != 0 and not self.has_local(info)

    def _accept_edits(self) -> None:
        grads = ((info.row, info.param.grad) for info in self.sharding.infos)
        self._reduced = {row: weakref.ref(grad) for row, grad in grads if grad is not None}
