"""Factors that a script has asked to multiply its gradients by, and that the update kernel applies as it reads them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..domain import Domain


class Factors:
    """One fp64 number for each row. They stay on the device, at an address that a CUDA graph may rely on."""

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._values = self._ones(len(domain.infos))

    @property
    def values(self) -> Tensor:
        if missing := len(self._domain.infos) - len(self._values):
            with torch.inference_mode(False):
                self._values = torch.cat([self._values, self._ones(missing)])
        self._domain.keep_for_graph(self._values)
        return self._values

    def multiply(self, rows: Sequence[int], factor: Tensor | float) -> None:
        """No row may be listed twice."""
        values = self.values
        if len(rows) == len(values):
            values.mul_(factor)
        else:
            values[self._domain.select(rows)] *= factor

    def reset(self, keep: Tensor | None = None) -> None:
        """Set them to 1, except where `keep` is true."""
        if keep is None:
            self.values.fill_(1)
        else:
            self.values.masked_fill_(~keep, 1)

    def _ones(self, count: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.ones(count, dtype=torch.float64, device=self._domain.device)
