"""The kernels in plain torch: the readable reference, and the last resort on any device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from .interface import Column, Formula, Master, Norm, Operands, Span, Update
from .low_bit import Codes, decode_moments, encode_moments
from .precision import (
    SCALE_BLOCK,
    decode_moment,
    dither_master,
    dither_to_bf16,
    encode_moment,
    noise,
    read_master,
    scale_blocks,
    split_master,
)

_CHUNK = 8192 * SCALE_BLOCK  # bounds the temporaries, whatever the size of a tensor


class TorchBackend:
    name = "torch"

    def __str__(self) -> str:
        return "plain torch operations, on any device"

    def prepare_update(self, fragments: Sequence[Operands], device: torch.device) -> Update:
        return partial(_update, tuple(fragments))

    def prepare_norm(self, spans: Sequence[Span], rows: int, device: torch.device) -> Norm:
        return partial(_norm, tuple(spans), rows, device)

    def prepare_sum(self, parts: Tensor, first: int, out: Tensor) -> Callable[[], None]:
        return partial(_sum, [parts[first], *parts[first + 1 :], *parts[:first]], out)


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
    moments = (_CodedMoments if precision.is_coded else _FloatMoments)(fragment, chunk, c[Column.STEP])

    w = read_master(param, master, precision).to(dtype)
    if precision.formula == Formula.DESCENT:
        w = w * c[Column.DECAY] - c[Column.STEP_SIZE] * grad.to(dtype)
    elif precision.formula == Formula.MOMENTUM:
        g = grad.to(dtype) * c[Column.GRAD_SCALE]
        m, *unused = (values.to(dtype) for values in moments.read())
        m = m + (g - m) * c[Column.ONE_MINUS_BETA1]
        moments.write([m, *unused], active)
        w = m + (g - m) * c[Column.ONE_MINUS_BETA2]
    else:
        g = grad.to(dtype) * c[Column.GRAD_SCALE] + torch.where(c[Column.L2] != 0, w * c[Column.L2], 0.0)
        m, v, *largest = (values.to(dtype) for values in moments.read())
        m = m + (g - m) * c[Column.ONE_MINUS_BETA1]
        v = v * c[Column.BETA2] + g * c[Column.ONE_MINUS_BETA2] * g
        largest = [torch.maximum(earlier, v) for earlier in largest]  # under amsgrad
        moments.write([m, v, *largest], active)
        root = moments.root(largest[0] if largest else v)
        w = w * c[Column.DECAY] - c[Column.STEP_SIZE] * m / (root * c[Column.INV_SQRT_CORRECTION] + c[Column.EPS])

    if precision.master == Master.BYTE_REMAINDER:
        weight, rest = dither_master(w, moments.noise)
    elif precision.master == Master.REMAINDER:
        weight, rest = split_master(w.float())
    else:
        weight, rest = w.to(precision.rounding), w
    _write(param, weight, active)
    if master is not None:
        _write(master, rest, active)


class _Moments:
    """The moments of one chunk."""

    def __init__(self, fragment: Operands, chunk: slice, step: Tensor) -> None:
        self._fragment = fragment
        self._chunk = chunk
        self._step = step

    @cached_property
    def noise(self) -> Tensor:
        chunk = self._chunk
        return noise(self._fragment.first_index + chunk.start, chunk.stop - chunk.start, self._step)


class _FloatMoments(_Moments):
    """Plain or scaled."""

    def read(self) -> list[Tensor]:
        return [stored if scales is None else decode_moment(stored, scales) for stored, scales in self._stored()]

    def write(self, moments: Sequence[Tensor], active: Tensor) -> None:
        for index, (values, (stored, scales)) in enumerate(zip(moments, self._stored(), strict=True)):
            if scales is not None:
                encoded, new_scales = torch.empty_like(stored), torch.empty_like(scales)
                encode_moment(values.float(), encoded, new_scales)
                _write(scales, new_scales, active)
                values = encoded
            elif self._fragment.precision.dithers:
                values = dither_to_bf16(values.float(), self.noise >> 16 if index else self.noise)
            _write(stored, values, active)

    def root(self, values: Tensor) -> Tensor:
        return values.sqrt()

    def _stored(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        fragment, chunk = self._fragment, self._chunk
        blocks = slice(scale_blocks(chunk.start), scale_blocks(chunk.stop))
        for row, stored in enumerate((fragment.exp_avg, fragment.exp_avg_sq, fragment.max_exp_avg_sq)):
            if stored is not None:
                yield stored[chunk], None if fragment.scales is None else fragment.scales.view(3, -1)[row, blocks]


class _CodedMoments(_Moments):
    def read(self) -> list[Tensor]:
        return list(decode_moments(self._stored()))

    def write(self, moments: Sequence[Tensor], active: Tensor) -> None:
        for stored, codes in zip(self._stored(), encode_moments(moments[0], moments[1], self.noise), strict=True):
            _write(stored, codes, active)

    def root(self, values: Tensor) -> Tensor:
        """Correctly rounded, as in the fused kernels. Torch's fp32 root on a CPU is not always."""
        return values.double().sqrt().float()

    def _stored(self) -> Codes:
        fragment = self._fragment
        assert fragment.exp_avg is not None and fragment.exp_avg_sq is not None and fragment.headers is not None
        return Codes(fragment.exp_avg, fragment.exp_avg_sq, fragment.headers).part(self._chunk.start, self._chunk.stop)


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


@torch.no_grad()
def _sum(parts: Sequence[Tensor], out: Tensor) -> None:
    total = out if out.itemsize >= 4 else torch.empty_like(out, dtype=torch.float32)
    total.copy_(parts[0])
    for part in parts[1:]:
        total.add_(part)
    if total is not out:
        out.copy_(total)


def _memory(tensor: Tensor, offset: int, numel: int) -> Tensor:
    """View a run of a dense tensor's elements in memory order."""
    return tensor.as_strided((numel,), (1,), int(tensor.storage_offset()) + offset)


def _chunks(numel: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK, numel)) for start in range(0, numel, _CHUNK))
