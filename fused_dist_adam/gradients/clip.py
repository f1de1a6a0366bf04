"""The factor of `optimizer.clip_grad_norm()` for ordinary `.grad` tensors, which the update kernel applies."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..domain import Domain
from ..errors import Problem


class RecordedClip:
    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._factors: Tensor | None = None
        self._clipped: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # each gradient and its version, when clipped

    def __contains__(self, row: int) -> bool:
        return row in self._clipped

    @property
    def factors(self) -> Tensor | None:
        """One for each row, if any is recorded."""
        if self._factors is not None and (missing := len(self._domain.infos) - len(self._factors)):
            self._factors = torch.cat([self._factors, self._factors.new_ones(missing)])
        return self._factors

    def record(self, rows: Sequence[int], indices: Tensor, factor: Tensor) -> None:
        infos, factors = self._domain.infos, self.factors
        if factors is None:
            factors = self._factors = torch.ones(len(infos), dtype=torch.float64, device=self._domain.device)
        factors[indices] *= factor
        for row in rows:
            if (grad := infos[row].param.grad) is not None:
                self._clipped[row] = weakref.ref(grad), grad._version

    def factor_of(self, row: int, grad: Tensor) -> Tensor | None:
        is_clipped = row in self._clipped and self._clipped[row][0]() is grad
        return self._factors[row] if is_clipped and self._factors is not None else None

    def forget(self) -> None:
        self._factors, self._clipped = None, {}

    def apply_now(self) -> None:
        """Multiply the gradients by the recorded factor, where a later step could not."""
        if self._factors is not None:
            with torch.no_grad():
                for row, (reference, _) in self._clipped.items():
                    if (grad := reference()) is not None:
                        grad.mul_(self._factors[row].to(grad.device))
            self.forget()

    def problem(self) -> int:
        for row, (reference, version) in self._clipped.items():
            grad = self._domain.infos[row].param.grad
            if grad is not None and (grad is not reference() or grad._version != version):
                return Problem.EDITED_AFTER_CLIP.code(row)
        return 0

    def forget_if_replaced(self) -> None:
        """A script that skips a step may zero through the model, which the optimizer does not hear of."""
        infos = self._domain.infos
        tensors = ((reference(), infos[row].param.grad) for row, (reference, _) in self._clipped.items())
        if all(old is None or old is not new for old, new in tensors):
            self.forget()
