"""The kernels' coefficients for one step, computed on the device so that the host never waits for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform.cuda import Uploads, is_capturing
from ..kernels import Column


def _settings(group: Mapping[str, Any]) -> tuple[Any, ...]:
    beta1, beta2 = group["betas"]
    flags = (group["decoupled_weight_decay"], group["bias_correction"], group["maximize"])
    return group["lr"], beta1, beta2, group["eps"], group["weight_decay"], *map(bool, flags)


def digest(groups: Sequence[Mapping[str, Any]], has_grad: tuple[bool, ...]) -> int:
    """A hash of what the host knows about a step. It is the same in every process, as it holds only numbers."""
    values = (value for group in groups for value in _settings(group))
    return hash((has_grad, *(float(value) for value in values if not isinstance(value, Tensor) or value.is_cpu)))


def device_digest(groups: Sequence[Mapping[str, Any]], device: torch.device) -> Tensor:
    """One fp64 number on `device` that stands for the settings that `digest` cannot read."""
    values = (value for group in groups for value in _settings(group))
    total = torch.zeros(1, dtype=torch.float64, device=device)
    for weight, value in enumerate(values, 1):
        if isinstance(value, Tensor) and not value.is_cpu:
            total.add_(value.to(device).reshape(1), alpha=weight**0.5)
    return total


class Coefficients:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._settings = Uploads(torch.float64, device)
        self._groups = Uploads(torch.int64, device)
        self._active = Uploads(torch.bool, device)

    def advance(
        self,
        steps: Tensor,
        groups: Sequence[Mapping[str, Any]],
        group_of: tuple[int, ...],
        has_grad: tuple[bool, ...],
        grad_scale: Tensor | None,
        skip: Tensor | None,
    ) -> Tensor:
        """Count a step for each parameter that has a gradient, unless `skip` is true, and return the fp64 matrix."""
        table = self._table(groups)  # a single row is broadcast, which spares most of the arithmetic
        table = table.t() if len(groups) == 1 else table.t().index_select(1, self._groups.of(group_of))
        lr, beta1, beta2, eps, decay, decoupled, corrected, maximize = table.unbind()
        active = self._active.of(has_grad)
        if skip is not None:
            active = active & ~skip
        steps += active
        count = steps.clamp(min=1)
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
        }
        return torch.stack([columns[column].expand_as(steps) for column in Column]).t()

    def idle(self, rows: int) -> Tensor:
        """The matrix of a step that changes nothing."""
        return torch.zeros(rows, len(Column), device=self._device)

    def _table(self, groups: Sequence[Mapping[str, Any]]) -> Tensor:
        """One row of settings for each group. Those that are tensors on a GPU are read there."""
        rows = [_settings(group) for group in groups]
        if is_capturing(self._device) and any(isinstance(v, Tensor) and v.is_cpu for row in rows for v in row):
            raise RuntimeError(
                "a hyperparameter is a tensor on the CPU, so the CUDA graph would keep its present value for ever; "
                "put it on the parameters' GPU, or pass a float if it never changes"
            )
        on_gpu = {
            (index, column): value
            for index, row in enumerate(rows)
            for column, value in enumerate(row)
            if isinstance(value, Tensor) and not value.is_cpu
        }
        table = self._settings.of(
            tuple(
                tuple(0.0 if (index, column) in on_gpu else float(value) for column, value in enumerate(row))
                for index, row in enumerate(rows)
            )
        )
        if on_gpu:
            table = table.clone()
            for position, value in on_gpu.items():
                table[position].copy_(value.reshape(()))
        return table
