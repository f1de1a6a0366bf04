"""The backends that one optimizer uses."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from .interface import Backend, Precision
from .selection import select_backend


class Backends:
    """The kernel backend for each device. fp64 parameters get their own, so that they do not slow the rest."""

    def __init__(self, name: str, agree: Callable[[str | None], list[str | None]]) -> None:
        """The arguments are those of `select_backend`."""
        self._name = name
        self._agree = agree
        self._chosen: dict[tuple[torch.device, bool], Backend] = {}
        self._tried: dict[tuple[torch.device, bool], dict[Precision, None]] = {}

    @property
    def name(self) -> str:
        return self._chosen[min(self._chosen, key=lambda key: key[1])].name

    def prepare(self, uses: Collection[tuple[torch.device, Precision]]) -> None:
        """Make sure that all ranks can run these combinations. It is collective when one of them is new."""
        wanted = {key: dict(tried) for key, tried in self._tried.items()}
        for device, precision in uses:
            wanted.setdefault(self._key(device, precision), {})[precision] = None
        for key, precisions in wanted.items():
            if precisions != self._tried.get(key):
                self._chosen[key] = select_backend(self._name, key[0], precisions, self._agree)
                self._tried[key] = precisions

    def get(self, device: torch.device, precision: Precision) -> Backend:
        return self._chosen[self._key(device, precision)]

    def prepare_sum(self, parts: Tensor, first: int, out: Tensor) -> Callable[[], None]:
        """See `Backend.prepare_sum`."""
        backend = self._chosen.get((out.device, out.dtype == torch.float64)) or self._chosen[out.device, True]
        return backend.prepare_sum(parts, first, out)

    @staticmethod
    def _key(device: torch.device, precision: Precision) -> tuple[torch.device, bool]:
        return device, torch.float64 in (precision.param, precision.grad, precision.state)
