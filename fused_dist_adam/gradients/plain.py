"""Ordinary `.grad` tensors, which the kernel reads in place: in one process, or when another party reduces them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._platform import fsdp, torch_private
from .._platform.storage_views import has_memory
from .._platform.swaps import TensorRef
from ..domain import Domain
from ..errors import Problem, error_for
from ..kernels import Addressed
from ..plan.layout import Fragment
from ..state.param_info import ParamInfo
from ..steady import Guard, unbound
from .base import Gradients, Ready
from .handle import GradHandle
from .norms import Norms, scaled

_SUMS = 8  # in a fingerprint
_SIGNS = 256  # or about that many
_NOT_FINITE = 1000.0  # beyond the logarithm of any fp64 number
_grad = attrgetter("grad")
_WITHOUT_GRADIENT = torch.empty(0, device="cpu")


class PlainGradients(Gradients):
    mode = "external"

    def __init__(self, domain: Domain, only_unreduced: bool = False) -> None:
        """With `only_unreduced`, it sees no gradients but those of the parameters that DDP is told to ignore."""
        super().__init__(domain)
        self._only_unreduced = only_unreduced
        self._clipped: dict[int, tuple[TensorRef, int]] = {}  # each gradient and its version, when clipped
        self._norms = Norms(domain, attrgetter("numel"))
        self._version = -1  # of `domain`, when the following were bound
        self._params: list[Tensor] = []
        self._largest_first: list[int] = []  # the rows that all ranks share
        self._are_as_before: Guard = unbound
        self._addresses: list[int] = []
        self._dtypes: list[torch.dtype] = []
        self._has_grad: tuple[bool, ...] = ()
        self._lacks_grad: tuple[bool, ...] = ()  # empty if all have one
        self._is_dtensor: list[bool] = []  # empty if none is
        self._placements: list[Any] | None = None  # of the DTensors' gradients, when the guard was bound
        self._local_versions: dict[int, int] = {}  # by row, of the local parts of DTensor gradients that were clipped

    def offset(self, fragment: Fragment) -> int:
        return fragment.start

    def collect(self) -> Ready:
        ready = self._read()
        return ready._replace(scale=self._factors(), problem=ready.problem or self._edit_after_clip())

    def fingerprint(self, ready: Ready, step: int) -> Tensor:
        """Sums of the logarithms of the gradients' squared norms, so that a small gradient counts as a large one does.

        It reads every element, since nothing else shows an edit through `.data`, or what a DDP hook has done. Large
        gradients with each rank's own noise have nearly equal norms, so some signs are added, of one gradient in turn.
        """
        squares = self._norms.measure(ready.tensors, ready.dtypes)[0]
        if ready.scale is not None:
            squares = squares * ready.scale.square()
        if self.domain.rows_of_slices:
            squares = squares[self.domain.select(self.domain.shared_rows)]
        logarithms = squares.log().nan_to_num(_NOT_FINITE, _NOT_FINITE, -_NOT_FINITE)
        sums = torch.nn.functional.pad(logarithms, (0, -len(logarithms) % _SUMS)).view(-1, _SUMS).sum(0)
        rows = list(filter(ready.has_grad.__getitem__, self._largest_first))
        if rows and (grad := ready.tensors[rows[step % len(rows)]]) is not None:
            stride = grad.numel() // _SIGNS | 1
            sums[0] += (grad.as_strided([grad.numel() // stride], [stride]) > 0).cumsum(0).sum().to(sums.device)
        return sums

    def statistics(self, rows: Sequence[int]) -> Tensor:
        # A script that skips a step may zero through the model, which the optimizer does not hear of.
        if not any(self._is_clipped(row) for row in self._clipped):
            self._clipped = {}
        ready = self._read()
        if problem := ready.problem or self._edit_after_clip():
            raise error_for(problem, self.domain.infos)
        statistics = self._norms.measure(ready.tensors, ready.dtypes)
        self._norms.join(statistics, are_shards=False)
        factors = self._factors()
        return (statistics if factors is None else scaled(statistics, factors))[:, self.domain.select(rows)]

    def clip(self, rows: Sequence[int], factor: Tensor) -> None:
        if not self._clipped:
            self.clip_factors.reset()
        self.clip_factors.multiply(rows, factor)
        for row in rows:
            if (grad := self._params[row].grad) is not None:
                self._clipped[row] = TensorRef(grad), grad._version
        if self._is_dtensor:
            self._local_versions = self._versions_now()

    def apply_clip(self) -> None:
        """Multiply the gradients by the clip's factors now, where a later step could not."""
        if self._clipped:
            with torch.no_grad():
                for row, (reference, _) in self._clipped.items():
                    if (grad := reference()) is not None:
                        grad.mul_(self.clip_factors.values[row].to(grad.device))
            self._clipped = {}

    def after_step(self) -> None:
        self._clipped = {}

    def before_zeroing(self) -> None:
        self._clipped = {}

    def nbytes(self) -> int:
        grads = fsdp.local_tensors([param.grad for param in self._seen()])
        return sum(grad.numel() * grad.element_size() for grad in grads if grad is not None)

    def whole(self, row: int) -> Tensor | None:
        info = self.domain.infos[row]
        if (grad := info.param.grad) is None:
            return None
        copy = info.local_gradient(grad.detach()).to(info.precision.grad, copy=True)
        return copy.mul_(self.clip_factors.values[row]) if self._is_clipped(row) else copy

    def add_local(self, row: int, grad: Tensor) -> None:
        info = self.domain.infos[row]
        param = info.param
        earlier, param.grad = param.grad, None
        param.grad_dtype = info.precision.grad
        total = info.as_gradient(info.flatten(grad).to(info.precision.grad, copy=True))
        param.grad = total if earlier is None else total.add_(earlier)

    def _factors(self) -> Tensor | None:
        return self.clip_factors.values if self._clipped else None

    def _is_clipped(self, row: int) -> bool:
        grad = self.domain.infos[row].param.grad
        return grad is not None and row in self._clipped and self._clipped[row][0]() is grad

    def _edit_after_clip(self) -> int:
        for row, (reference, version) in self._clipped.items():
            grad = self._params[row].grad
            if grad is not None and (grad._version != version or grad is not reference()):
                return Problem.EDITED_AFTER_CLIP.code(row)
        if not (self._is_dtensor and self._clipped):
            return 0
        # FSDP2 accumulates into the local part of a gradient, which the DTensor's own version does not show.
        if (now := self._versions_now()) == self._local_versions:
            return 0
        edited = (row for row in now if row in self._clipped and now[row] != self._local_versions.get(row))
        return next(map(Problem.EDITED_AFTER_CLIP.code, edited), 0)

    def _versions_now(self) -> dict[int, int]:
        grads = fsdp.local_tensors(list(map(_grad, self._params)))
        rows = [row for row, grad in enumerate(grads) if grad is not None]
        return dict(zip(rows, fsdp.versions([grads[row] for row in rows]), strict=True))

    def _placements_of(self, tensors: Sequence[Tensor | None]) -> list[Any] | None:
        """Given a tensor for each row, the placements in those rows of DTensors that had a gradient last time."""
        return fsdp.placements(itertools.compress(tensors, map(operator.and_, self._is_dtensor, self._has_grad)))

    def _read(self) -> Ready:
        if self._version != self.domain.version:
            self._refresh()
        grads = given = list(map(_grad, self._params))
        is_cut_as_before = True
        if self._is_dtensor:  # an operation on a DTensor is slow, so the guard and the kernels get its local part
            grads, is_cut_as_before = fsdp.local_tensors(given), self._placements_of(given) == self._placements
        present, absent = grads, []
        if self._lacks_grad:
            present, absent = (list(itertools.compress(grads, mask)) for mask in (self._has_grad, self._lacks_grad))
        # See Note [The steady path].
        is_usual = is_cut_as_before and self._are_as_before(*present)
        if is_usual and all(grad is None for grad in absent) and self._have_memory(present):
            if not absent:
                grads = Addressed(grads)
                grads.addresses = self._addresses
            return Ready(grads, self._has_grad, self._dtypes, None, 0)
        self.domain.steady.left_for("a new kind of gradient")
        local, grads = grads, list(given)
        problem, dtypes = 0, list(self._dtypes)
        for info, grad in zip(self.domain.infos, grads, strict=True):
            if grad is not None:
                found = _problem_of(info, grad)
                problem = problem or (found.code(info.row) if found else 0)
                grads[info.row] = flat = None if found else _readable(info, grad)
                dtypes[info.row] = dtypes[info.row] if flat is None else flat.dtype
        if dtypes != self._dtypes:
            self._dtypes = dtypes
        self._has_grad = tuple(grad is not None for grad in grads)
        self._lacks_grad = () if all(self._has_grad) else tuple(grad is None for grad in grads)
        present = list(itertools.compress(local, self._has_grad))
        in_place = not problem and all(map(_is_read_in_place, present, itertools.compress(grads, self._has_grad)))
        if self._is_dtensor:  # a gradient that is cut unlike its parameter has to be redistributed in each step
            self._placements = self._placements_of(self._params)
        self._are_as_before = self.domain.steady.layout_guard(present) if in_place and present else unbound
        return Ready(grads, self._has_grad, self._dtypes, None, problem)

    def _have_memory(self, grads: Sequence[Tensor]) -> bool:
        """Freeing a storage changes its address, so gradients that lie where they did need no look."""
        addresses = list(map(Tensor.data_ptr, grads))
        if addresses != self._addresses:
            if not all(map(has_memory, grads)):
                return False
            self._addresses = addresses
        return True

    def _seen(self) -> list[Tensor]:
        hides = self._only_unreduced
        return [_WITHOUT_GRADIENT if hides and info.home.is_reduced else info.param for info in self.domain.infos]

    def _refresh(self) -> None:
        infos = self.domain.infos
        self._version = self.domain.version
        self._params = self._seen()
        shared = self.domain.shared_rows if self.domain.rows_of_slices else range(len(infos))
        self._largest_first = sorted(shared, key=lambda row: -infos[row].numel)
        self._are_as_before = unbound
        self._is_dtensor = [info.is_dtensor for info in infos] if any(info.is_dtensor for info in infos) else []
        self._dtypes = [  # a parameter may have been added, or converted
            dtype if dtype == info.precision.grad else info.precision.param
            for info, dtype in itertools.zip_longest(infos, self._dtypes)
        ]


def _is_read_in_place(grad: Tensor | None, flat: Tensor | None) -> bool:
    return type(grad) is Tensor and flat is not None and flat.data_ptr() == grad.data_ptr()


def _problem_of(info: ParamInfo, grad: Tensor) -> Problem | None:
    if isinstance(grad, GradHandle):
        return Problem.STALE
    if not info.can_train:
        return Problem.UNTRAINABLE
    if grad.layout != torch.strided:
        return Problem.SPARSE
    if info.was_converted() or grad.shape != info.param.shape:
        return Problem.CONVERTED
    return None if has_memory(torch_private.local_tensor(grad)) else Problem.FREED


def _readable(info: ParamInfo, grad: Tensor) -> Tensor:
    flat = info.flatten(info.local_gradient(grad.detach()))
    return flat if flat.dtype in (info.precision.param, info.precision.grad) else flat.to(info.precision.grad)
