"""The kernel launches of a step, bound to the addresses that they work on."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .._platform import torch_private
from ..domain import Domain
from ..kernels import Precision, Update
from ..plan.layout import Fragment
from ..state.param_info import ParamInfo
from ..state.placement import Batch
from . import rule_of
from .base import Piece, Rule
from .windows import Launch, bind_staged


class BoundBatch:
    """Usually one launch. Several rules or devices, fp64 parameters, and state on the host need more."""

    def __init__(self, batch: Batch, launches: list[Launch]) -> None:
        self.gathers = batch.gathers
        self._name = batch.name
        self._launches = launches
        # Outside a bucket, a parameter with gaps between its elements is updated in a dense copy.
        self._with_gaps: list[ParamInfo] = [] if batch.gathers else [i for i, _ in batch.fragments if not i.is_dense]

    def update(self, grads: Sequence[Tensor | None], coefficients: Mapping[Rule, Tensor]) -> None:
        """`grads` has an entry for each parameter."""
        dense = [(info.data, info.unflatten(info.weight)) for info in self._with_gaps if info.weight is not None]
        for data, copy in dense:
            copy.copy_(data)
        with torch_private.profiled("update", self._name):
            for launch in self._launches:
                launch(grads, coefficients)
        for data, copy in dense:
            data.copy_(copy)


class Launches:
    """For gradients of given dtypes. Their tables hold addresses, so any new tensor needs new launches."""

    def __init__(
        self, domain: Domain, grad_dtypes: Sequence[torch.dtype], grad_offset: Callable[[Fragment], int]
    ) -> None:
        infos, backends = domain.infos, domain.backends
        precisions = [_with_gradient(info.precision, grad_dtypes[info.row]) for info in infos]
        backends.prepare([(info.device, precisions[info.row]) for info in infos if info.is_placed])
        rules = [rule_of(group) for group in domain.groups]
        self.rules = list(dict.fromkeys(rules[info.group] for info in infos if info.is_placed))
        is_wide = any(torch.float64 in (precision.param, precision.state) for precision in precisions)
        self.coefficient_dtype = torch.float64 if is_wide else torch.float32
        self.is_staged = domain.state.memory.on_host
        states = [info.fragment_states() for info in infos]

        def piece_of(info: ParamInfo, index: int) -> Piece:
            fragment = info.fragments[index]
            return Piece(info, fragment, states[info.row][index], precisions[info.row], grad_offset(fragment))

        def bind(pieces: Sequence[Piece]) -> list[Launch]:
            alike: dict[tuple[Rule, torch.device], list[Piece]] = {}
            for piece in pieces:
                alike.setdefault((rules[piece.info.group], piece.info.device), []).append(piece)
            launches = []
            for (rule, device), members in alike.items():
                for update, served in rule.bind(members, device, backends):
                    rows = [piece.info.row for piece in served]
                    is_all = len(rows) == len(infos) and rows == list(range(len(infos)))
                    launches.append(_launch(update, rule, None if is_all else rows, device, device != domain.device))
            return launches

        batches = domain.placement.batches(infos, domain.options.gathers_overlap_forward)
        work = [[piece_of(*fragment) for fragment in batch.fragments] for batch in batches]
        bound = bind_staged(domain, work, bind) if self.is_staged else map(bind, work)
        self.batches = [BoundBatch(batch, launches) for batch, launches in zip(batches, bound, strict=True)]


def _launch(update: Update, rule: Rule, rows: list[int] | None, device: torch.device, is_elsewhere: bool) -> Launch:
    """Hand `update` the gradients of `rows`, or all for None, and its rule's coefficients on `device`."""

    def launch(grads: Sequence[Tensor | None], coefficients: Mapping[Rule, Tensor]) -> None:
        own = coefficients[rule].to(device) if is_elsewhere else coefficients[rule]
        update(grads if rows is None else [grads[row] for row in rows], own)

    return launch


@functools.cache
def _with_gradient(precision: Precision, dtype: torch.dtype) -> Precision:
    return dataclasses.replace(precision, grad=dtype)
