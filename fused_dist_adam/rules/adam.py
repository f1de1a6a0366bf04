"""The kernels' coefficients for one step, computed on the device so that the host never waits for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform.cuda import Uploads, is_capturing
from ..kernels import Column


class Settings:
    """The hyperparameters of all groups at one step, with a row for each group."""

    def __init__(self, groups: Sequence[Mapping[str, Any]]) -> None:
        self.on_gpu: dict[tuple[int, int], Tensor] = {}  # the host cannot read these without waiting
        self.has_cpu_tensor = False
        self.rows = tuple(self._row(index, group) for index, group in enumerate(groups))  # with 0 for those on a GPU

    def digest(self, has_grad: tuple[bool, ...] = ()) -> int:
        """A hash of what the host knows about a step. It is the same in every process, as it holds only numbers."""
        return hash((has_grad, self.rows))

    def device_digest(self, device: torch.device) -> Tensor:
        """One fp64 number on `device` that stands for the settings that `digest` cannot read."""
        total = torch.zeros(1, dtype=torch.float64, device=device)
        for (index, column), value in self.on_gpu.items():
            total.add_(value.to(device).reshape(1), alpha=(1 + index * len(self.rows[0]) + column) ** 0.5)
        return total

    def _row(self, index: int, group: Mapping[str, Any]) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        numbers = [group["lr"], beta1, beta2, group["eps"], group["weight_decay"]]
        for column, value in enumerate(numbers):
            if type(value) is not float and isinstance(value, Tensor):
                if value.is_cpu:
                    self.has_cpu_tensor = True
                else:
                    self.on_gpu[index, column], numbers[column] = value, 0.0
        flags = group["decoupled_weight_decay"], group["bias_correction"], group["maximize"]
        return *map(float, numbers), *map(bool, flags)


class Coefficients:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._settings = Uploads(torch.float64, device)
        self._groups = Uploads(torch.int64, device)
        self._active = Uploads(torch.bool, device)

    def advance(
        self,
        steps: Tensor,
        settings: Settings,
        group_of: tuple[int, ...],
        has_grad: tuple[bool, ...],
        grad_scale: Tensor | None,
        skip: Tensor | None,
    ) -> Tensor:
        """Count a step for each parameter that has a gradient, unless `skip` is true, and return the fp64 matrix."""
        table = self._table(settings)  # a single row is broadcast, which spares most of the arithmetic
        table = table.t() if len(settings.rows) == 1 else table.t().index_select(1, self._groups.of(group_of))
        lr, beta1, beta2, eps, decay, decoupled, corrected, maximize = table.unbind()
        active = self._active.of(has_grad)
        if skip is not None:
            active = active & ~skip
        steps += active
        count = steps.double().clamp_(1, 2**30)  # the kernels convert it to int32
        sign = 1 - 2 * maximize
        columns = {
            Column.ACTIVE: active.double(),
            Column.GRAD_SCALE: sign if grad_scale is None else sign * grad_scale,
            Column.L2: decay * (1 - decoupled),
            Column.DECAY: 1 - lr * decay * decoupled,
            Column.ONE_MINUS_BETA1: 1 - beta1,
            Column.BETA2: beta2,
            Column.ONE_MINUS_BETA2: 1 - beta2,
            Column.STEP_SIZE: lr / (1 - corrected * beta1**count),
            Column.INV_SQRT_CORRECTION: (1 - corrected * beta2**count).rsqrt(),
            Column.EPS: eps,
            Column.STEP: count,
        }
        return torch.stack(torch.broadcast_tensors(*[columns[column] for column in Column])).t()

    def idle(self, rows: int) -> Tensor:
        """The matrix of a step that changes nothing."""
        return torch.zeros(rows, len(Column), device=self._device)

    def _table(self, settings: Settings) -> Tensor:
        """One row of settings for each group. Those that are tensors on a GPU are read there."""
        if settings.has_cpu_tensor and is_capturing(self._device):
            raise RuntimeError(
                "a hyperparameter is a tensor on the CPU, so the CUDA graph would keep its present value for ever; "
                "put it on the parameters' GPU, or pass a float if it never changes"
            )
        table = self._settings.of(settings.rows)
        if settings.on_gpu:
            table = table.clone()
            for position, value in settings.on_gpu.items():
                table[position].copy_(value.reshape(()))
        return table
