"""What the optimizer asks of its gradients, whoever reduces them."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..domain import Domain
from ..plan.layout import Fragment


class Ready(NamedTuple):
    """The input of one step, with an entry for each row."""

    tensors: list[Tensor | None]
    has_grad: tuple[bool, ...]
    dtypes: list[torch.dtype]
    scale: Tensor | None  # what the kernel multiplies each gradient by
    problem: int


class Factors:
    """What a script has asked to multiply each row's gradient by. The update kernel applies them as it reads.

    They are fp64, and stay on the device at an address that a CUDA graph may rely on.
    """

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


class Gradients(abc.ABC):
    """There is one subclass for each `grad_mode`."""

    mode: str

    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self.clip_factors = Factors(domain)  # of `optimizer.clip_grad_norm()`, until the next step

    @abc.abstractmethod
    def offset(self, fragment: Fragment) -> int:
        """Where a fragment starts in its tensor of `Ready`."""

    @abc.abstractmethod
    def collect(self) -> Ready: ...

    @abc.abstractmethod
    def statistics(self, rows: Sequence[int]) -> Tensor:
        """The statistics, as in norms.py, of what a step would read."""

    @abc.abstractmethod
    def clip(self, rows: Sequence[int], factor: Tensor) -> None:
        """Record a factor for the next step. It follows a call to `statistics` for the same rows."""

    @abc.abstractmethod
    def after_step(self) -> None: ...

    @abc.abstractmethod
    def before_zeroing(self) -> None: ...

    @abc.abstractmethod
    def whole(self, row: int) -> Tensor | None:
        """Return a copy of the reduced gradient."""

    @abc.abstractmethod
    def add_local(self, row: int, grad: Tensor) -> None:
        """Add to this rank's gradient, outside autograd. `grad` must stay as it is until the next `sync`."""

    @abc.abstractmethod
    def nbytes(self) -> int: ...

    def fingerprint(self, ready: Ready, step: int) -> Tensor | None:
        """A few fp64 numbers that are equal on all ranks if the gradients are; or None, if they cannot differ."""
        return None

    def count_launches(self) -> tuple[int, int]:
        """Two counts that both differ between the ranks if one has skipped a step, and no wait has held it up."""
        return 0, 0

    def extend(self) -> None:
        """Parameters have been added."""
        return

    def on_gradient(self, row: int) -> None:
        """Autograd has just accumulated into the parameter's `.grad`."""
        return

    def sync(self, assigned: bool = False) -> None:
        """Reduce what `no_sync` held back, and with `assigned`, tensors that were put in `.grad`. It is collective."""
        return

    def release(self) -> None:
        """A newer optimizer has taken over the parameters."""
        return

    def free(self) -> None:
        """Free the memory that outlasts a gradient. No round is open, and every `.grad` is None."""
        return

    def after_zeroing(self) -> None:
        return
