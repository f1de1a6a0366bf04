"""What the optimizer asks of its gradients."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform.cuda import Uploads
from ..comm import mesh
from ..kernels import Norm, Span
from ..storage.layout import Fragment
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding

SAMPLES = 8


class Ready(NamedTuple):
    """The input of one step, with an entry for each row."""

    tensors: list[Tensor | None]
    has_grad: tuple[bool, ...]
    dtypes: list[torch.dtype]
    scale: Tensor | None
    problem: int


class Gradients(abc.ABC):
    mode: str

    def __init__(self, sharding: Sharding) -> None:
        self.sharding = sharding
        self.syncing = True  # false inside no_sync()
        self._indices = Uploads(torch.int64, sharding.device, keep=8)
        self._norms: tuple[object, list[tuple[list[int], Norm]]] = None, []

    @abc.abstractmethod
    def offset(self, fragment: Fragment) -> int:
        """Where a fragment starts in its tensor of `Ready`."""

    @abc.abstractmethod
    def collect(self) -> Ready: ...

    @abc.abstractmethod
    def statistics(self, infos: Sequence[ParamInfo]) -> Tensor:
        """Return fp64 `[2, len(infos)]`: the sum of squares and the largest magnitude of what a step would read."""

    @abc.abstractmethod
    def clip(self, infos: Sequence[ParamInfo], factor: Tensor) -> None:
        """Record a factor for the next step. It follows a call to `statistics` for the same infos."""

    @abc.abstractmethod
    def forget_clip(self) -> None: ...

    @abc.abstractmethod
    def whole(self, info: ParamInfo) -> Tensor | None:
        """Return a copy of the reduced gradient."""

    @abc.abstractmethod
    def add_local(self, info: ParamInfo, grad: Tensor) -> None:
        """Add to this rank's gradient, outside autograd. `grad` must stay as it is until the next `sync`."""

    def sample(self, ready: Ready, step: int) -> Tensor:
        """`SAMPLES` fp64 magnitudes that are equal on all ranks if the gradients are."""
        return torch.zeros(SAMPLES, dtype=torch.float64, device=self.sharding.device)

    def on_gradient(self, info: ParamInfo) -> None:
        """Autograd has just accumulated into the parameter's `.grad`."""
        return

    def sync(self, assigned: bool = False) -> None:
        """Reduce what `no_sync` held back, and with `assigned`, tensors that were put in `.grad`. It is collective."""
        return

    def release(self) -> None:
        """A newer optimizer has taken over the parameters."""
        return

    def after_step(self) -> None:
        self.forget_clip()

    def before_zeroing(self) -> None:
        self.forget_clip()

    def after_zeroing(self) -> None:
        return

    def nbytes(self) -> int:
        grads = (info.param.grad for info in self.sharding.infos)
        return sum(grad.numel() * grad.element_size() for grad in grads if grad is not None)

    def indices(self, infos: Sequence[ParamInfo]) -> Tensor:
        return self._indices.of(tuple(info.row for info in infos))

    def measure(self, tensors: Sequence[Tensor | None], dtypes: Sequence[torch.dtype]) -> Tensor:
        """Run the norm kernel on one dense tensor for each row. A row's size must not change within a `version`."""
        sharding = self.sharding
        if self._norms[0] != (sharding.version, dtypes):
            self._norms = (sharding.version, dtypes), self._prepare_norms(dtypes)
        sharding.keep_for_graph(self._norms)
        results = [norm([tensors[row] for row in rows]).to(sharding.device) for rows, norm in self._norms[1]]
        return sum(results[1:], results[0])

    def measured_numel(self, info: ParamInfo) -> int:
        return info.numel

    def _prepare_norms(self, dtypes: Sequence[torch.dtype]) -> list[tuple[list[int], Norm]]:
        infos, backends = self.sharding.infos, self.sharding.backends
        launches: dict[tuple[torch.device, object], list[ParamInfo]] = {}
        for info in infos:
            launches.setdefault((info.device, backends.get(info.device, info.precision)), []).append(info)
        norms = []
        for (device, _), members in launches.items():
            spans = [Span(info.row, dtypes[info.row], 0, self.measured_numel(info)) for info in members]
            norm = backends.get(device, members[0].precision).prepare_norm(spans, len(infos), device)
            norms.append(([info.row for info in members], norm))
        return norms

    def join_tensor_parallel(self, statistics: Tensor) -> None:
        """Extend the `[2, rows]` statistics of DTensor parameters from this rank's part to the whole."""
        split: dict[dist.ProcessGroup, list[ParamInfo]] = {}
        for info in self.sharding.infos:
            if info.is_dtensor:
                for group in mesh.split_groups(info.param):
                    split.setdefault(group, []).append(info)
        for group, infos in split.items():
            rows = self.indices(infos)
            squares, largest = statistics[0, rows], without_nan(statistics[1, rows])
            dist.all_reduce(squares, dist.ReduceOp.SUM, group)
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            statistics[:, rows] = with_nan(squares, largest)


def without_nan(largest: Tensor) -> Tensor:
    """A MAX reduction may drop a NaN. The sum of squares carries it instead, and `with_nan` puts it back."""
    return largest.nan_to_num(nan=torch.inf, posinf=torch.inf)


def with_nan(squares: Tensor, largest: Tensor) -> Tensor:
    return torch.stack([squares, torch.where(squares.isnan(), squares, largest)])


def scaled(statistics: Tensor, factor: Tensor) -> Tensor:
    return statistics * torch.stack([factor * factor, factor.abs()])
