"""Apex's contiguous gradient buffer: memory that a script or a fused kernel adds this rank's gradients to.

A kernel may write to a view at any point of backward without autograd's knowledge. So nothing is reduced before
backward ends; then the views are added to the gradients, reduced with them, and zeroed.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from ...engine.step import Engine
from ...gradients.ending import Waiter, at_end_of_backward, next_position
from ...plan.layout import ALIGNMENT
from ...runtime.hooks import Hooks
from ...state.param_info import ParamInfo


class GradBuffer:
    def __init__(self, engine: Engine) -> None:
        if engine.topology.is_distributed and engine.router.choose().mode != "sharded":
            raise RuntimeError(
                'grad_buffer_view() needs grad_mode="sharded", since nothing else reduces the buffer; drop the '
                "DistributedDataParallel wrapper or the other grad_mode"
            )
        self.engine = engine
        engine.router.reduce_only_on_request()
        self._buffers: list[Tensor] = []
        self._views: dict[int, Tensor] = {}
        self._lent: dict[int, ParamInfo] = {}  # the parameters whose view the script has asked for
        self._versions: list[int] | None = None  # of the buffers, when last emptied in this step
        self._waiter: weakref.ref[Waiter] | None = None
        self._position = next_position()
        self._hooks = Hooks()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def view(self, info: ParamInfo) -> Tensor:
        if info.row not in self._views:
            self._allocate([other for other in self.engine.infos if other.row not in self._views])
        self._lent[info.row] = info
        return self._views[info.row]

    def flush(self) -> None:
        """Move the views' contents into the gradients, and reduce those. It is collective."""
        gradients = self.engine.router.choose()
        written = self._versions != [buffer._version for buffer in self._buffers]
        with torch.no_grad():
            for info in self._lent.values():
                self._unbind(info.row)
                if written and info.param.requires_grad:
                    gradients.add_local(info.row, self._views[info.row])
            gradients.sync(assigned=True)
        if written:
            self.zero()
            self._versions = [buffer._version for buffer in self._buffers]

    def zero(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        self.expect_writes()

    def expect_writes(self) -> None:
        self._versions = None

    def _allocate(self, infos: list[ParamInfo]) -> None:
        families: dict[tuple[torch.dtype, torch.device], list[ParamInfo]] = {}
        for info in infos:
            families.setdefault((info.wire_dtype, info.device), []).append(info)
        for (dtype, device), members in families.items():
            sizes = [-(-info.numel // ALIGNMENT) * ALIGNMENT for info in members]
            self._buffers.append(torch.zeros(sum(sizes), dtype=dtype, device=device))
            start = 0
            for info, size in zip(members, sizes, strict=True):
                self._views[info.row] = info.unflatten(self._buffers[-1][start : start + size])
                start += size
        self._hooks.before_accumulating(infos, self._unbind)
        self._hooks.after_accumulating(infos, self._on_gradient)

    def _unbind(self, row: int) -> None:
        """A view that was also assigned to `.grad` must not count twice."""
        param = self.engine.infos[row].param
        if param.grad is self._views[row]:
            param.grad = None

    def _on_gradient(self, row: int) -> None:
        self.expect_writes()
        if self.engine.router.wants_sync and (self._waiter is None or self._waiter() is None):
            waiter = Waiter(lambda waiter: self.flush(), self._position)
            self._waiter = weakref.ref(waiter)
            at_end_of_backward(waiter)
