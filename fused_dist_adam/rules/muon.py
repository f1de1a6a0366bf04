"""Muon, as `torch.optim.Muon` computes it. muon_waves.py takes the matrices through the three parts of its update."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..domain import Domain
from ..kernels import Backends, Column, Formula, Operands, Precision, Update
from ..kernels.newton_schulz import Iteration
from ..options import Options, as_number
from ..state.formats import MASTER, REMAINDER
from ..state.param_info import ParamInfo
from ..state.placement import Batch
from . import muon_waves
from .base import Number, Piece, Rule, Schedule, by_backend
from .matrices import EXTRA_DIMS, Block, blocks_of

MOMENTUM = "momentum_buffer"
# The factor for the learning rate, from a matrix's rows and columns.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original"), lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_MOST_ROUNDS = 99  # as in torch


class MuonRule(Rule):
    flags = ("nesterov",)
    hyperparameters = (
        *("lr", "weight_decay", "momentum", *flags),
        *("ns_coefficients", "eps", "ns_steps", "adjust_lr_fn", "row_splits", "extra_dims"),
    )
    moments = (MOMENTUM,)
    needs_step = False

    def validate(self, group: Mapping[str, Any], options: Options) -> None:
        for name in ("lr", "weight_decay"):
            if not 0 <= as_number(name, group[name]) < math.inf:
                raise ValueError(f"{name}={group[name]} must be finite and not negative")
        if not 0 <= as_number("momentum", group["momentum"]) < 1:
            raise ValueError(f"momentum={group['momentum']} must be at least 0 and below 1")
        if group.get("maximize"):
            raise ValueError("maximize=True is not supported by Muon; negate the loss instead")
        super().validate(group, options)

    def validate_flags(self, group: Mapping[str, Any], options: Options) -> None:
        super().validate_flags(group, options)
        if group.get("use_muon", True) is not True:
            raise ValueError(
                f"a group of Muon's has use_muon={group['use_muon']!r}, but a group keeps the rule that it was built "
                "with. To give parameters to AdamW, use MuonAdamW, and build their group with use_muon=False"
            )
        for name, choices in (("adjust_lr_fn", list(_ADJUSTMENTS)), ("extra_dims", list(EXTRA_DIMS))):
            if group[name] not in choices:
                raise ValueError(f"{name}={group[name]!r} is not supported; use one of {choices}")
        if not isinstance(group["eps"], Real) or not 0 <= float(group["eps"]) < math.inf:
            raise ValueError(f"Muon's eps={group['eps']!r} must be a plain number, finite and not negative")
        _rounds(group)
        _splits(group)

    def check_parameter(self, info: ParamInfo, group: Mapping[str, Any]) -> None:
        blocks_of(info, group)

    def numbers(self, group: Mapping[str, Any]) -> Sequence[Any]:
        return group["lr"], group["weight_decay"], group["momentum"], bool(group["nesterov"]), *self.bound_to(group)

    def bound_to(self, group: Mapping[str, Any]) -> tuple[float, ...]:
        choices = list(_ADJUSTMENTS).index(group["adjust_lr_fn"]), EXTRA_DIMS.index(group["extra_dims"])
        return group["eps"], *choices, group["ns_steps"], *sum(_rounds(group), ()), *_splits(group)

    def constants(self, numbers: Sequence[Number]) -> Sequence[Number]:
        lr, decay, momentum, nesterov = numbers[:4]
        row: list[Number] = [0.0] * len(Column)
        row[Column.GRAD_SCALE] = 1.0
        row[Column.DECAY] = 1 - lr * decay
        row[Column.ONE_MINUS_BETA1] = 1 - momentum
        row[Column.ONE_MINUS_BETA2] = 1 - momentum if nesterov else 0.0
        row[Column.STEP_SIZE] = lr
        return row

    def coefficients(
        self, constants: Tensor, steps: Tensor, active: Tensor, grad_scale: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        constants[Column.ACTIVE].copy_(active)
        constants[Column.STEP].copy_(steps).clamp_(1, 2**30)  # the kernels convert it to int32
        if grad_scale is not None:
            constants[Column.GRAD_SCALE].mul_(grad_scale)
        return constants.t().to(dtype, memory_format=torch.contiguous_format, copy=True)

    def precisions(self, precision: Precision) -> Sequence[Precision]:
        return muon_waves.formulas_for(precision)

    def schedule(self, domain: Domain, batches: Sequence[Batch], pieces: Sequence[Sequence[Piece]]) -> Schedule:
        matrices = [
            (info, [(block, _iteration(block, group)) for block in blocks_of(info, group)])
            for info in domain.infos
            if info.rule is self and info.is_placed
            for group in [domain.groups[info.group]]
        ]
        return muon_waves.schedule(domain, matrices, batches, pieces)

    def bind(
        self, pieces: Sequence[Piece], device: torch.device, backends: Backends
    ) -> Iterable[tuple[Update, Sequence[Piece]]]:
        """The pieces are those of `schedule`, and all of one formula."""
        bound = []
        for backend, own in by_backend(pieces, device, backends).items():
            if own[0].precision.formula == Formula.MOMENTUM:
                bound.append((backend.prepare_update([*map(_for_momentum, own)], device), own))
            else:
                descend = backend.prepare_update([*map(_for_descent, own)], device)
                bound.append((_along([piece.direction for piece in own], descend), own))
        return bound


def _for_momentum(piece: Piece) -> Operands:
    assert piece.direction is not None
    info, momentum = piece.info, piece.stored[MOMENTUM]
    first_index = info.first_index + piece.fragment.start
    return Operands(info.row, piece.precision, piece.grad_offset, piece.direction, momentum, first_index=first_index)


def _for_descent(piece: Piece) -> Operands:
    master = piece.stored.get(MASTER, piece.stored.get(REMAINDER))
    return Operands(piece.info.row, piece.precision, 0, piece.weights, master=master)


def _along(directions: Sequence[Tensor | None], descend: Update) -> Update:
    """The weights move along the orthogonalized directions, which take the place of the gradients."""
    return lambda grads, coefficients: descend(directions, coefficients)


def _iteration(block: Block, group: Mapping[str, Any]) -> Iteration:
    """The iteration commutes with a transposition, so it takes the matrix as it lies in memory."""
    shape = (block.columns, block.rows) if block.is_transposed else (block.rows, block.columns)
    scale = _ADJUSTMENTS[group["adjust_lr_fn"]](block.rows, block.columns)
    return Iteration(*shape, _rounds(group), float(group["eps"]), scale)


def _rounds(group: Mapping[str, Any]) -> tuple[tuple[float, ...], ...]:
    """The three coefficients of each round."""
    steps, given = group["ns_steps"], group["ns_coefficients"]
    if type(steps) is not int or not 0 <= steps <= _MOST_ROUNDS:
        raise ValueError(f"ns_steps={steps!r} must be an integer from 0 to {_MOST_ROUNDS}")
    if _is_triple(given):
        return (tuple(map(float, given)),) * steps
    if not isinstance(given, Sequence) or not all(map(_is_triple, given)):
        raise ValueError(f"ns_coefficients={given!r} must be three finite numbers, or a list of three for each round")
    if len(given) != steps:
        raise ValueError(f"ns_coefficients has {len(given)} rounds, but ns_steps={steps}; pass ns_steps={len(given)}")
    return tuple(tuple(map(float, triple)) for triple in given)


def _is_triple(value: Any) -> bool:
    is_three = isinstance(value, Sequence) and len(value) == 3
    return is_three and all(isinstance(each, Real) and math.isfinite(each) for each in value)


def _splits(group: Mapping[str, Any]) -> Sequence[int]:
    given = group["row_splits"]
    counts = (1,) if given is None else given if isinstance(given, Sequence) else (given,)
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise ValueError(f"row_splits={given!r} must be a number of equal parts, or a list of the rows of each part")
    return counts
