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
from ..storage.param_info import Slot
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

    def before_gradient(self, slot: Slot) -> None:
        """Autograd is about to add to `.grad`, which a reduction in flight would later overwrite."""
        if not torch_private.will_accumulate(slot.param):
            return
        self.rounds.recover()
        with torch.no_grad():
            self._streams.follow()
            while any(entry.block is self.sharding.block_of.get(slot.row) for entry in self._in_flight):
                self._retire()
            if slot.row in self._spare:
                self._install(slot, self._spare.pop(slot.row))
            if slot.row in self._clipped:
                self.apply_clip()
            if self._is_surplus(slot) and slot.param.grad is not None:
                slot.param.grad.zero_()
        self._reduced.pop(slot.row, None)
        self._watch.end(slot)
        self._new.discard(slot.row)
        if slot.param.grad is None and self.syncing:
            self._new.add(slot.row)

    def on_gradient(self, slot: Slot) -> None:
        self._fresh = False
        self.rounds.enter(self.syncing)
        self._streams.follow()
        if slot.row in self._new and (grad := slot.param.grad) is not None:
            slot.param.grad = grad = grad.clone() if is_slice(grad) else grad
            self._watch.begin(slot, grad)
        self.rounds.arrived(slot)

    def sync(self, assigned: bool = False) -> None:
        self.rounds.sync(assigned)

    def collect(self) -> Ready:
        ready = super().collect()
        problem, self.rounds.problem = self.rounds.problem, 0
        local = next(filter(self.has_local, self.sharding.slots), None)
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

    def has_local(self, slot: Slot) -> bool:
        if self._fresh and slot.row in self._reduced:
            return False
        return slot.param.grad is not None and not self._is_reduced(slot)

    def launch(self, block: Block, round: Round, may_wait: bool) -> None:
        sharding = self.sharding
        self._streams.follow()
        while may_wait and len(self._in_flight) >= sharding.options.pipeline_size:
            self._retire()
        self.apply_clip()
        flats = [None if round.failed else self._contribution(slot, round) for slot in block.slots]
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
            self._install(self.sharding.slots[row], self._spare[row])
        self._spare.clear()
        self._fresh = True

    def spoil(self) -> None:
        """Some gradients are local and some reduced, which a further mean or sum puts right."""
        self._spare.clear()
        self._watch.clear()
        self._fresh = False

    def _contribution(self, slot: Slot, round: Round) -> Tensor | None:
        self._watch.end(slot)
        grad = slot.param.grad
        if grad is None:
            spare = self._spare.get(slot.row)
            return spare if self.sharding.options.average_grad_sync or self.sharding.topology.rank == 0 else None
        if isinstance(grad, GradHandle) or grad.layout != torch.strided or slot.was_converted():
            kind = Problem.CONVERTED if slot.was_converted() else Problem.SPARSE
            self.rounds.report(Problem.STALE if isinstance(grad, GradHandle) else kind, slot)
            return None
        round.used.add(slot.row)
        return None if self._is_surplus(slot) else slot.flatten(slot.local_gradient(grad.detach()))

    def _retire(self) -> None:
        block, buffer, work = self._in_flight.popleft()
        work.wait()
        for group in self.sharding.topology.groups[1:]:
            dist.all_reduce(buffer, group=group, async_op=True).wait()
        if not self.rounds.is_failing:
            for slot, member in zip(block.slots, block.layout.members, strict=True):
                self._deliver(slot, buffer[member.offset : member.offset + member.numel])
        self.sharding.transport.pool.give_back(buffer)

    def _deliver(self, slot: Slot, flat: Tensor) -> None:
        grad = slot.param.grad
        if grad is None:
            self._spare[slot.row] = flat.clone()
        elif slot.is_dtensor or grad.requires_grad:
            self._install(slot, flat.clone())
        elif type(grad) is Tensor and grad.layout == torch.strided and not slot.was_converted():
            if slot.row in self._new and torch_private.storage_is_shared(
                grad
            ):  # backward may have yet to read that memory
                grad.data = torch.empty_like(grad)
            grad.copy_(slot.unflatten(flat))
            self._reduced[slot.row] = weakref.ref(grad)

    def _install(self, slot: Slot, flat: Tensor) -> None:
        slot.param.grad = grad = slot.as_gradient(flat.to(slot.param.grad_dtype or slot.param.dtype))
        self._reduced[slot.row] = weakref.ref(grad)

    def _is_reduced(self, slot: Slot) -> bool:
        return slot.row in self._reduced and self._reduced[slot.row]() is slot.param.grad

    def _is_surplus(self, slot: Slot) -> bool:
        summing = not self.sharding.options.average_grad_sync
        return summing and self.sharding.topology.rank != 0 and not self.has_local(slot)

    def _accept_edits(self) -> None:
        grads = ((slot.row, slot.param.grad) for slot in self.sharding.slots)
        self._reduced = {row: weakref.ref(grad) for row, grad in grads if grad is not None}
