"""The hyperparameters of one step, and their way to the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform.cuda import Uploads, is_capturing
from . import rule_of
from .base import Number, Rule


class Settings:
    """The hyperparameters of all groups, as they are now."""

    def __init__(self, groups: Sequence[Mapping[str, Any]]) -> None:
        self.rules = [rule_of(group) for group in groups]
        # The host cannot read a tensor on a GPU without waiting. It is here, by group and position, and 0 in `rows`.
        self.on_gpu: dict[tuple[int, int], Tensor] = {}
        self.has_cpu_tensor = False
        self.rows = tuple(self._row(at, self.rules[at].numbers(group)) for at, group in enumerate(groups))

    def digest(self, has_grad: tuple[bool, ...] = ()) -> int:
        """A hash of what the host knows about a step. It is the same in every process, as it holds only numbers."""
        return hash((has_grad, self.rows, *self.on_gpu))

    def device_digest(self, device: torch.device) -> Tensor | None:
        """An fp64 `[1]` on `device` that stands for the hyperparameters on a GPU, or None if there are none."""
        if not self.on_gpu:
            return None
        total, width = torch.zeros(1, dtype=torch.float64, device=device), max(map(len, self.rows))
        for (group, position), value in self.on_gpu.items():
            total.add_(value.to(device).reshape(1), alpha=(1 + group * width + position) ** 0.5)
        return total

    def _row(self, group: int, numbers: Sequence[Any]) -> tuple[float, ...]:
        row = list(numbers)
        for position, value in enumerate(row):
            if type(value) not in (float, bool) and isinstance(value, Tensor):
                if value.is_cpu:
                    self.has_cpu_tensor = True
                else:
                    self.on_gpu[group, position], row[position] = value, 0.0
        return tuple(map(float, row))


class Constants:
    """One rule's `constants` on the device. They are uploaded only when they have changed."""

    def __init__(self, rule: Rule, device: torch.device) -> None:
        self._rule = rule
        self._device = device
        self._uploads = Uploads(torch.float64, device)

    def of(self, settings: Settings) -> Tensor:
        """A `[constants, groups]` matrix that must not be written. It has zeros for the groups of other rules."""
        if settings.has_cpu_tensor and is_capturing(self._device):
            raise RuntimeError(
                "a hyperparameter is a tensor on the CPU, so the CUDA graph would keep its present value for ever; "
                "put it on the parameters' GPU, or pass a float if it never changes"
            )
        rule = self._rule
        numbers: dict[int, list[Number]]
        numbers = {group: list(row) for group, row in enumerate(settings.rows) if settings.rules[group] is rule}
        for (group, position), tensor in settings.on_gpu.items():
            if group in numbers:
                numbers[group][position] = tensor.to(self._device, torch.float64).reshape(())
        constants = {group: list(rule.constants(row)) for group, row in numbers.items()}
        computed_there: dict[tuple[int, int], Tensor] = {}
        for group in dict.fromkeys(group for group, _ in settings.on_gpu if group in constants):
            for position, value in enumerate(constants[group]):
                if isinstance(value, Tensor):
                    computed_there[position, group], constants[group][position] = value, 0.0
        zeros = [0.0] * len(next(iter(constants.values())))
        table = self._uploads.of(
            tuple(zip(*[constants.get(at, zeros) for at in range(len(settings.rows))], strict=True))
        )
        if computed_there:
            table = table.clone()
            for place, value in computed_there.items():
                table[place].copy_(value)
        return table
