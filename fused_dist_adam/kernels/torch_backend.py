"""The kernels in plain torch: the readable reference, and the last resort on any device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .interface import Column, Master, Norm, Operands, Span, Update
from .precision import SCALE_BLOCK, decode_moment, encode_moment, read_master, scale_blocks, split_master

_CHUNK = 8192 * SCALE_BLOCK  # bounds the temporaries, whatever the size of a tensor


class TorchBackend:
    name = "torch"

    def __str__(self) -> str:
        return "plain torch operations, on any device"

    def prepare_update(self, fragments: Sequence[Operands], device: torch.device) -> Update:
        return partial(_update, tuple(fragments))

    def prepare_norm(self, spans: Sequence[Span], rows: int, device: torch.device) -> Norm:
        return partial(_norm, tuple(spans), rows, device)


@torch.no_grad()
def _update(fragments: Sequence[Operands], grads: Sequence[Tensor | None], coefficients: Tensor) -> None:
    for fragment, grad in zip(fragments, grads, strict=True):
        if grad is None:
            continue
        grad = _memory(grad, fragment.grad_offset, fragment.param.numel())
        for chunk in _chunks(grad.numel()):
            _update_chunk(fragment, chunk, grad[chunk], coefficients[fragment.row])


def _update_chunk(fragment: Operands, chunk: slice, grad: Tensor, coefficients: Tensor) -> None:
    precision = fragment.precision
    param = fragment.param[chunk]
    master = None if fragment.master is None else fragment.master[chunk]
    dtype = torch.float64 if torch.float64 in (precision.param, precision.state) else torch.float32
    c = coefficients.to(dtype).unbind()
    active = c[Column.ACTIVE] != 0
    exp_avg = _Moment(fragment.exp_avg, fragment.scales, 0, chunk)
    exp_avg_sq = _Moment(fragment.exp_avg_sq, fragment.scales, 1, chunk)

    w = read_master(param, master, precision).to(dtype)
    g = grad.to(dtype) * c[Column.GRAD_SCALE] + torch.where(c[Column.L2] != 0, w * c[Column.L2], 0.0)
    m = exp_avg.read().to(dtype)
    m = m + (g - m) * c[Column.ONE_MINUS_BETA1]
    v = exp_avg_sq.read().to(dtype) * c[Column.BETA2] + g * c[Column.ONE_MINUS_BETA2] * g
    exp_avg.write(m, active)
    exp_avg_sq.write(v, active)
    if fragment.max_exp_avg_sq is not None:
        max_exp_avg_sq = _Moment(fragment.max_exp_avg_sq, fragment.scales, 2, chunk)
        v = torch.maximum(max_exp_avg_sq.read().to(dtype), v)
        max_exp_avg_sq.write(v, active)
    w = w * c[Column.DECAY] - c[Column.STEP_SIZE] * m / (v.sqrt() * c[Column.INV_SQRT_CORRECTION] + c[Column.EPS])

    weight, rest = split_master(w.float()) if precision.master == Master.REMAINDER else (w.to(precision.rounding), w)
    _write(param, weight, active)
    if master is not None:
        _write(master, rest, active)


class _Moment:
    """One chunk of a moment, plain or scaled."""

    def __init__(self, stored: Tensor, scales: Tensor | None, row: int, chunk: slice) -> None:
        self._stored = stored[chunk]
        blocks = slice(scale_blocks(chunk.start), scale_blocks(chunk.stop))
        self._scales = None if scales is None else scales.view(3, -1)[row, blocks]

    def read(self) -> Tensor:
        return self._stored if self._scales is None else decode_moment(self._stored, self._scales)

    def write(self, values: Tensor, active: Tensor) -> None:
        if self._scales is None:
            _write(self._stored, values, active)
            return
        stored, scales = torch.empty_like(self._stored), torch.empty_like(self._scales)
        encode_moment(values.float(), stored, scales)
        _write(self._stored, stored, active)
        _write(self._scales, scales, active)


def _write(target: Tensor, values: Tensor, active: Tensor) -> None:
    torch.where(active, values.to(target.dtype), target, out=target)  # `if active` would wait for the device


@torch.no_grad()
def _norm(spans: Sequence[Span], rows: int, device: torch.device, tensors: Sequence[Tensor | None]) -> Tensor:
    result = torch.zeros(2, rows, dtype=torch.float64, device=device)
    for span, tensor in zip(spans, tensors, strict=True):
        if tensor is None:
            continue
        squares, largest = result[:, span.row].unbind()
        for chunk in _chunks(span.numel):
            values = _memory(tensor, span.offset, span.numel)[chunk].double()
            squares += values.square().sum()
            torch.maximum(largest, values.abs().max(), out=largest)
    return result


def _memory(tensor: Tensor, offset: int, numel: int) -> Tensor:
    """View a run of a dense tensor's elements in memory order."""
    return tensor.as_strided((numel,), (1,), int(tensor.storage_offset()) + offset)


def _chunks(numel: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK, numel)) for start in range(0, numel, _CHUNK))
