"""Muon's orthogonalization, as matrix products of torch's.

A matrix X is cast to bf16, divided by its Frobenius norm, and taken through a few rounds of

    A = X Xᵀ
    X = a X + (b A + c A²) X

which push its singular values towards 1. A tall matrix is treated as its transpose, so that A is the smaller square.
Each product adds up in fp32 and is rounded to bf16, as in `torch.optim.Muon`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 256  # bytes; the fastest products need aligned operands
_BAND = 192  # rows of a symmetric product that a CPU computes at once
_PANEL = 1024  # columns of X that it updates at once


class Iteration(NamedTuple):
    """All that decides the result for a matrix. Those with equal iterations can be computed in one batch."""

    rows: int
    columns: int
    rounds: tuple[tuple[float, ...], ...]  # a, b and c for each
    eps: float  # the least norm to divide by
    scale: float  # a factor for the result


def has_bf16_products(device: torch.device) -> bool:
    """Without instructions for them, a CPU multiplies bf16 matrices tens of times more slowly than fp32 ones."""
    return device.type != "cpu" or any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16", "bf16")))


def orthogonalizer(device: torch.device) -> type[NewtonSchulz]:
    return NewtonSchulz if has_bf16_products(device) else WidenedNewtonSchulz


class NewtonSchulz:
    """Fill `matrices`, call it, and read the results there. It allocates only the norms, and never waits."""

    largest_batch = 2**15

    def __init__(self, iteration: Iteration, count: int, memory: Tensor) -> None:
        """`memory` has `nbytes(iteration, count)` bytes or more, and other instances may use it between calls."""
        self._eps, self._scale = iteration.eps, iteration.scale
        self._is_tall = iteration.rows > iteration.columns
        # The last round applies the scale, at no cost.
        factors = [*[1.0] * (len(iteration.rounds) - 1), iteration.scale]
        self._rounds = [(a * last, b, c, last) for (a, b, c), last in zip(iteration.rounds, factors, strict=False)]
        self.matrices, *self._scratch = (
            memory[start:stop].view(dtype).view(shape) for shape, dtype, start, stop in self._places(iteration, count)
        )

    @classmethod
    def nbytes(cls, iteration: Iteration, count: int) -> int:
        return max(stop for *_, stop in cls._places(iteration, count))

    def __call__(self) -> None:
        x = self.matrices
        x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=self._eps))
        if self._rounds:
            self._iterate()
        else:
            x.mul_(self._scale)

    @classmethod
    def _places(cls, iteration: Iteration, count: int) -> Iterator[tuple[torch.Size, torch.dtype, int, int]]:
        shape, start = (count, iteration.rows, iteration.columns), 0
        for sizes, dtype in [(shape, torch.bfloat16), *cls._scratch_for(*shape)]:
            stop = start + torch.Size(sizes).numel() * dtype.itemsize
            yield torch.Size(sizes), dtype, start, stop
            start = -(-stop // _ALIGNMENT) * _ALIGNMENT

    @staticmethod
    def _scratch_for(count: int, rows: int, columns: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        square = (count, *[min(rows, columns)] * 2)
        return [(shape, torch.bfloat16) for shape in ((count, rows, columns), square, square)]

    def _iterate(self) -> None:
        x, (before, gram, factor) = self.matrices, self._scratch
        left, right = (x.mT, x) if self._is_tall else (x, x.mT)
        operands = (before, factor.mT) if self._is_tall else (factor, before)
        for a, b, c, scale in self._rounds:
            torch.bmm(left, right, out=gram)
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=factor)
            before.copy_(x)
            x.baddbmm_(*operands, beta=a, alpha=scale)


class WidenedNewtonSchulz(NewtonSchulz):
    """The same arithmetic through fp32 products, which are exact on bf16 values, and whose results it rounds itself."""

    largest_batch = 1  # a CPU gains nothing from a batch

    @staticmethod
    def _scratch_for(count: int, rows: int, columns: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        short, long = sorted((rows, columns))
        shapes = (short, long), (short, short), (short, short), (short * min(long, _PANEL),)
        return [(shape, torch.float32) for shape in shapes]

    def _iterate(self) -> None:
        x, gram, factor, spare = self._scratch
        matrix = self.matrices[0].mT if self._is_tall else self.matrices[0]
        x.copy_(matrix)
        for a, b, c, scale in self._rounds:
            self._times_own_transpose(x, gram, 0, 1)
            self._times_own_transpose(gram, factor.copy_(gram), b, c)
            for panel in x.split(_PANEL, dim=1):
                out = spare[: panel.numel()].view(panel.shape)
                panel.copy_(self._rounded(torch.addmm(panel, factor, panel, beta=a, alpha=scale, out=out)))
        matrix.copy_(x)

    def _times_own_transpose(self, x: Tensor, out: Tensor, beta: float, alpha: float) -> None:
        """Set `out` to `beta * out + alpha * x @ x.T`. It is symmetric, so half of it is computed and then mirrored."""
        for start in range(0, len(x), _BAND):
            stop = start + _BAND
            out[start:stop, :stop].addmm_(x[start:stop], x[:stop].T, beta=beta, alpha=alpha)
            out[:start, start:stop].copy_(out[start:stop, :start].T)
        out.copy_(self._rounded(out))

    def _rounded(self, values: Tensor) -> Tensor:
        """The matrix's own memory is free until the result is written."""
        return self.matrices.view(-1)[: values.numel()].view(values.shape).copy_(values)
