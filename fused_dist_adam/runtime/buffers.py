"""Keeps a model's buffers equal to the first rank's, as DDP does.

DDP broadcasts them at the start of each forward, so a rank that evaluates alone has to go round the wrapper. Without a
wrapper there is no way round. So they are broadcast when a backward has been reduced, where all ranks take part anyway.
That is enough for the statistics of normalization layers, which training does not read. A model with other buffers also
broadcasts before each forward that trains, in case they have changed since.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._platform import torch_private
from ..comm.broadcast import as_bytes, first_ranks_values, plain_parts
from ..errors import Problem, error_for
from .coordinator import Member

_LABEL = "the first rank's buffers"


class Buffers:
    """Those of one module. The optimizers that train it on the same ranks share this object."""

    def __init__(self, root: nn.Module, ranks: Collection[int]) -> None:
        self.root, self.ranks = weakref.ref(root), ranks
        self._members: list[weakref.ref[Member]] = []
        self._slots: list[tuple[dict[str, Tensor | None], str]] = []  # a forward may replace a buffer
        self._read_slots: list[tuple[dict[str, Tensor | None], str]] = []  # those that training may read
        self._hook: Any = None
        self._is_due = True  # false after a forward under `no_sync`, as in DDP
        self._round: object = None  # after which they were last broadcast
        self._versions: list[tuple[int, int]] = []
        self._at_start: list[Tensor] | None = None  # copies of the read ones, until the first round

    def serve(self, member: Member, own: Collection[int]) -> None:
        """Leave out the buffers whose ids are in `own`."""
        root = self.root()
        assert root is not None
        self._slots, self._read_slots = [], []
        for module in root.modules():
            table = torch_private.buffer_table(module)
            slots = [(table, name) for name, buffer in table.items() if id(buffer) not in own]
            self._slots += slots
            self._read_slots += [] if hasattr(module, "track_running_stats") else slots
        if all(reference() is not member for reference in self._members):
            self._members.append(weakref.ref(member))
            self._is_due, self._at_start = True, [part.clone() for part in _parts(self._read_slots)]
        if self._read_slots and self._hook is None and not isinstance(root, torch.jit.ScriptModule):
            self._hook = root.register_forward_pre_hook(_ForwardHook(self._before_forward))
            weakref.finalize(self, self._hook.remove).atexit = False

    def after_round(self, member: Member) -> None:
        assert member.rounds is not None
        if self._slots and self._round != (round := (member.rounds.position, member.rounds.count)):
            self._round, self._is_due, self._at_start = round, True, None
            self._broadcast(member, is_certain=True)

    def _before_forward(self, root: nn.Module) -> None:
        if not (root.training and torch.is_grad_enabled()) or torch_private.in_backward():
            return
        live = (member for reference in reversed(self._members) if (member := reference()) is not None)
        if (member := next((each for each in live if each.is_active), None)) is None:
            return
        is_due, self._is_due = self._is_due and not member.held_back, member.syncing
        # A script may try its new model on one rank, so before the first round only a change is a reason.
        if is_due and (self._at_start is None or self._have_changed(self._at_start)):
            # A broadcast would queue behind the gathers that this forward is to overlap.
            self._broadcast(member, is_certain=not member.domain.options.gathers_overlap_forward)

    def _have_changed(self, copies: list[Tensor]) -> bool:
        now = _parts(self._read_slots)
        if [(part.shape, part.dtype, part.device) for part in now] != [(c.shape, c.dtype, c.device) for c in copies]:
            self._at_start = [part.clone() for part in now]  # the model has been converted
            return False
        return not all(torch.equal(as_bytes(part), as_bytes(copy)) for part, copy in zip(now, copies, strict=True))

    def _broadcast(self, member: Member, is_certain: bool) -> None:
        """Unless it `is_certain`, only if a buffer has a new version on some rank."""
        domain, parts = member.domain, _parts(self._slots)
        buffers = [buffer for table, name in self._slots if (buffer := table.get(name)) is not None]
        versions = [(id(each), 0 if each.is_inference() else each._version) for each in buffers]
        is_needed = is_certain or versions != self._versions
        if domain.hosts.can_exchange:
            sizes = hash(tuple((part.itemsize, *part.shape) for part in parts)) % 2**30
            numbers = np.array([sizes, -sizes, is_needed], np.int32)
            domain.hosts.maximum(numbers, _LABEL)
            if numbers[0] != -numbers[1]:
                raise error_for(Problem.UNEVEN_BUFFERS.code(), ())
            is_needed = bool(numbers[2])
        self._versions = versions
        with torch.no_grad():
            for batch in first_ranks_values(domain.topology, parts if is_needed else (), _LABEL):
                if domain.topology.rank:
                    with torch.inference_mode():  # which may write to any tensor
                        torch._foreach_copy_([part for part, _ in batch], [theirs for _, theirs in batch])


class _ForwardHook:
    """A copy or a pickle of the model gets an idle one. Under `torch.compile` it does nothing, and breaks no graph."""

    def __init__(self, method: Callable[[nn.Module], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and (method := self._method()) is not None:
            method(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # `{}.get(module, args)` returns the arguments as they are


def _parts(slots: list[tuple[dict[str, Tensor | None], str]]) -> list[Tensor]:
    return [part for table, name in slots if (buffer := table.get(name)) is not None for part in plain_parts(buffer)]
