"""Ordinary `.grad` tensors, which the kernel reads in place: in one process, or when another party reduces them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from .._platform import torch_private
from ..comm.agreement import Problem, error_for
from ..storage.layout import Fragment
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from .base import SAMPLES, Gradients, Ready, scaled
from .handle import GradHandle

_STRETCH = 1024  # elements
_grad = attrgetter("grad")


class PlainGradients(Gradients):
    mode = "external"

    def __init__(self, sharding: Sharding) -> None:
        super().__init__(sharding)
        self._clip: Tensor | None = None
        self._clipped: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # each tensor and its version, when clipped
        self._version = -1
        self._params: list[Tensor] = []
        self._is_as_before: Callable[..., bool] | None = None
        self._dtypes: list[torch.dtype] = []
        self._all: tuple[bool, ...] = ()

    def offset(self, fragment: Fragment) -> int:
        return fragment.start

    def collect(self) -> Ready:
        ready = self._read()
        return ready._replace(scale=self._clip, problem=ready.problem or self._clip_problem())

    def sample(self, ready: Ready, step: int) -> Tensor:
        """A stretch of a few gradients, and other ones at the next step, so that the check costs next to nothing."""
        grads = [grad for grad in ready.tensors if grad is not None and grad.numel()]
        if not grads:
            return super().sample(ready, step)
        chosen = (grads[(step + at * len(grads) // SAMPLES) % len(grads)] for at in range(SAMPLES))
        parts = [
            grad.as_strided((grad.numel(),), (1,))[max(0, grad.numel() - _STRETCH) // 2 :][:_STRETCH] for grad in chosen
        ]
        return torch.stack(torch._foreach_norm(parts, 1, dtype=torch.float64))

    def statistics(self, infos: Sequence[ParamInfo]) -> Tensor:
        self._drop_replaced_clips()
        ready = self._read()
        if problem := ready.problem or self._clip_problem():
            raise error_for(problem, self.sharding.infos)
        statistics = self.measure(ready.tensors, ready.dtypes)
        self.join_tensor_parallel(statistics)
        return (statistics if self._clip is None else scaled(statistics, self._clip))[:, self.indices(infos)]

    def clip(self, infos: Sequence[ParamInfo], factor: Tensor) -> None:
        if self._clip is None:
            self._clip = torch.ones(len(self.sharding.infos), dtype=torch.float64, device=self.sharding.device)
        self._clip[self.indices(infos)] *= factor
        for info in infos:
            if (grad := info.param.grad) is not None:
                self._clipped[info.row] = weakref.ref(grad), grad._version

    def forget_clip(self) -> None:
        self._clip, self._clipped = None, {}

    @torch.no_grad()
    def apply_clip(self) -> None:
        """Multiply the gradients by the recorded factor now, where a later step could not."""
        for row, (reference, _) in self._clipped.items():
            if (grad := reference()) is not None and self._clip is not None:
                grad.mul_(self._clip[row].to(grad.device))
        self.forget_clip()

    def whole(self, info: ParamInfo) -> Tensor | None:
        grad = info.param.grad
        if grad is None:
            return None
        clipped = self._clip is not None and info.row in self._clipped and self._clipped[info.row][0]() is grad
        copy = info.local_gradient(grad.detach()).to(info.precision.grad, copy=True)
        return copy.mul_(self._clip[info.row]) if clipped and self._clip is not None else copy

    def add_local(self, info: ParamInfo, grad: Tensor) -> None:
        param = info.param
        earlier, param.grad = param.grad, None
        param.grad_dtype = info.precision.grad
        total = info.as_gradient(info.flatten(grad).to(info.precision.grad, copy=True))
        param.grad = total if earlier is None else total.add_(earlier)

    def _read(self) -> Ready:
        if self._version != self.sharding.version:
            self._refresh()
        grads = list(map(_grad, self._params))
        if self._is_as_before is not None and self._is_as_before(*grads):  # a loop would take most of a step
            return Ready(grads, self._all, self._dtypes, None, 0)
        given = list(grads)
        problem, dtypes = 0, list(self._dtypes)
        for info, grad in zip(self.sharding.infos, grads, strict=True):
            if grad is not None:
                found = _problem_of(info, grad, is_local=not self.sharding.topology.is_distributed)
                problem = problem or (found.code(info.row) if found else 0)
                grads[info.row] = flat = None if found else _readable(info, grad)
                dtypes[info.row] = dtypes[info.row] if flat is None else flat.dtype
        if dtypes != self._dtypes:
            self._dtypes = dtypes
        in_place = not problem and all(map(_is_read_in_place, given, grads))
        self._is_as_before = torch_private.layout_check(given) if in_place else None
        return Ready(grads, tuple(grad is not None for grad in grads), self._dtypes, None, problem)

    def _refresh(self) -> None:
        infos = self.sharding.infos
        self._version = self.sharding.version
        self._params = [info.param for info in infos]
        self._all = (True,) * len(infos)
        self._is_as_before = None
        self._dtypes = self._dtypes + [info.precision.param for info in infos[len(self._dtypes) :]]
        if self._clip is not None:
            self._clip = torch.cat([self._clip, self._clip.new_ones(len(infos) - len(self._clip))])

    def _clip_problem(self) -> int:
        for row, (reference, version) in self._clipped.items():
            grad = self._params[row].grad
            if grad is not None and (grad is not reference() or grad._version != version):
                return Problem.EDITED_AFTER_CLIP.code(row)
        return 0

    def _drop_replaced_clips(self) -> None:
        """A script that skips a step may zero through the model, which the optimizer does not hear of."""
        infos = self.sharding.infos
        tensors = ((reference(), infos[row].param.grad) for row, (reference, _) in self._clipped.items())
        if all(old is None or old is not new for old, new in tensors):
            self.forget_clip()


def _is_read_in_place(grad: Tensor | None, flat: Tensor | None) -> bool:
    return type(grad) is Tensor and flat is not None and flat.data_ptr() == grad.data_ptr()


def _problem_of(info: ParamInfo, grad: Tensor, is_local: bool) -> Problem | None:
    if isinstance(grad, GradHandle):
        return Problem.STALE
    if grad.layout != torch.strided:
        return Problem.SPARSE
    if info.was_converted() or grad.shape != info.param.shape:
        return Problem.CONVERTED
    restrided = is_local and info.is_dense and info.data.stride() != info.strides  # at its old address
    return Problem.CONVERTED if restrided and not info.data.permute(info.order).is_contiguous() else None


def _readable(info: ParamInfo, grad: Tensor) -> Tensor:
    flat = info.flatten(info.local_gradient(grad.detach()))
    return flat if flat.dtype in (info.precision.param, info.precision.grad) else flat.to(info.precision.grad)
