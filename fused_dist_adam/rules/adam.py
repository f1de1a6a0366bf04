"""Adam and AdamW. kernels/interface.py gives the formula in which the coefficients appear."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import Backends, Column, Operands, Precision, Update
from ..options import Options, as_number
from ..state.formats import MOMENTS, CodedMoments, ScaledMoments, StateFormat
from .base import Number, Piece, Rule, by_backend

_COLUMNS = len(Column)  # two more constants follow these: the bases of the bias corrections


class AdamRule(Rule):
    flags = ("amsgrad", "maximize", "decoupled_weight_decay", "bias_correction")
    hyperparameters = ("lr", "betas", "eps", "weight_decay", *flags)
    moments = MOMENTS
    squares = MOMENTS[1:]

    def moments_of(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return MOMENTS if group["amsgrad"] else MOMENTS[:2]

    def format(self, precision: Precision) -> StateFormat:
        if precision.is_coded:
            if precision.param == torch.float64:
                raise ValueError("is float64, but 8-bit state is computed in fp32; give it to an AdamW")
            return CodedMoments()
        return ScaledMoments(precision.state) if precision.scaled else super().format(precision)

    def validate(self, group: Mapping[str, Any], options: Options) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not 0 <= as_number(name, group[name]) < math.inf:
                raise ValueError(f"{name}={group[name]} must be finite and not negative")
        betas = group["betas"]
        if not hasattr(betas, "__len__") or isinstance(betas, str) or len(betas) != 2:
            raise ValueError(f"betas={betas!r} must be a pair, such as (0.9, 0.999)")
        if not all(0 <= as_number("betas", beta) < 1 for beta in betas):
            raise ValueError(f"betas={betas} must both be at least 0 and below 1")
        super().validate(group, options)

    def validate_flags(self, group: Mapping[str, Any], options: Options) -> None:
        super().validate_flags(group, options)
        if group.get("use_muon") and "ns_steps" in group:  # only MuonAdamW's groups have both
            raise ValueError("a group of AdamW's has use_muon=True, but a group keeps the rule that it was built with")
        if options.low_bit and group["amsgrad"]:
            raise ValueError(
                "amsgrad=True is not supported with 8-bit state, which has no format for the largest second moment; "
                "drop it, or use AdamW with dtype=torch.bfloat16"
            )

    def numbers(self, group: Mapping[str, Any]) -> Sequence[Any]:
        beta1, beta2 = group["betas"]
        return group["lr"], beta1, beta2, group["eps"], group["weight_decay"], *[bool(group[f]) for f in self.flags]

    def constants(self, numbers: Sequence[Number]) -> Sequence[Number]:
        lr, beta1, beta2, eps, decay, _, maximize, decoupled, corrected = numbers
        row: list[Number] = [0.0] * _COLUMNS
        row[Column.GRAD_SCALE] = -1.0 if maximize else 1.0
        row[Column.L2] = 0.0 if decoupled else decay
        row[Column.DECAY] = 1 - lr * decay if decoupled else 1.0
        row[Column.ONE_MINUS_BETA1] = 1 - beta1
        row[Column.BETA2] = beta2
        row[Column.ONE_MINUS_BETA2] = 1 - beta2
        row[Column.STEP_SIZE] = lr
        row[Column.EPS] = eps
        return (*row, beta1, beta2) if corrected else (*row, 0.0, 0.0)  # 1 - 0**step is no correction

    def coefficients(
        self, constants: Tensor, steps: Tensor, active: Tensor, grad_scale: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        columns = constants.unbind()
        columns[Column.ACTIVE].copy_(active)
        count = columns[Column.STEP].copy_(steps).clamp_(1, 2**30)  # the kernels convert it to int32
        correction1, correction2 = torch.rsub(constants[_COLUMNS:].pow_(count), 1).unbind()
        columns[Column.STEP_SIZE].div_(correction1)
        torch.rsqrt(correction2, out=columns[Column.INV_SQRT_CORRECTION])
        if grad_scale is not None:
            columns[Column.GRAD_SCALE].mul_(grad_scale)
        return constants[:_COLUMNS].t().to(dtype, memory_format=torch.contiguous_format, copy=True)

    def bind(
        self, pieces: Sequence[Piece], device: torch.device, backends: Backends
    ) -> Iterable[tuple[Update, Sequence[Piece]]]:
        served = by_backend(pieces, device, backends)
        return [(backend.prepare_update([*map(_operands, own)], device), own) for backend, own in served.items()]


def _operands(piece: Piece) -> Operands:
    info = piece.info
    fields = {info.fields[key].operand: tensor for key, tensor in piece.stored.items()}
    first_index = info.first_index + piece.fragment.start
    return Operands(info.row, piece.precision, piece.grad_offset, piece.weights, first_index=first_index, **fields)
