"""The kernel launches of a step, bound to the addresses that they work on."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._platform import torch_private
from ..domain import Domain
from ..kernels import Backend, Operands, Precision
from ..plan.layout import Fragment
from ..state.formats import Stored
from ..state.param_info import ParamInfo
from ..state.placement import Batch
from .staged import Launch, Work, bind_staged


class BoundBatch:
    """Usually one launch. Parameters on several devices, or in fp64, and state on the host need more."""

    def __init__(self, batch: Batch, launches: list[Launch], with_gaps: list[ParamInfo]) -> None:
        self.messages = batch.messages
        self._name = batch.name
        self._launches = launches
        self._with_gaps = with_gaps  # parameters that are updated in a dense copy

    def update(self, grads: Sequence[Tensor | None], coefficients: Tensor) -> None:
        dense = [(info.data, info.unflatten(info.weight)) for info in self._with_gaps if info.weight is not None]
        for data, copy in dense:
            copy.copy_(data)
        with torch_private.profiled("update", self._name):
            for update, rows, device in self._launches:
                update(grads if rows is None else [grads[row] for row in rows], coefficients.to(device))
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
        states = [info.fragment_states() for info in infos]
        self._is_wide = any(torch.float64 in (precision.param, precision.state) for precision in precisions)
        self.is_staged = domain.state.memory.on_host

        def bind(work: Work) -> list[Launch]:
            split: dict[tuple[torch.device, Backend], list[Operands]] = {}
            for info, fragment, stored in work:
                precision = precisions[info.row]
                operands = _operands(info, fragment, stored, precision, grad_offset(fragment))
                split.setdefault((info.device, backends.get(info.device, precision)), []).append(operands)
            launches = []
            for (device, backend), members in split.items():
                rows = [member.row for member in members]
                is_all = len(rows) == len(infos) and rows == list(range(len(infos)))
                launches.append(Launch(backend.prepare_update(members, device), None if is_all else rows, device))
            return launches

        batches = domain.placement.batches(infos)
        works = [[(info, info.fragments[at], states[info.row][at]) for info, at in each.fragments] for each in batches]
        bound = bind_staged(domain, works, bind) if self.is_staged else map(bind, works)
        self.batches: list[BoundBatch] = []
        for batch, launches in zip(batches, bound, strict=True):
            with_gaps = [] if batch.messages else [info for info, _ in batch.fragments if not info.is_dense]
            self.batches.append(BoundBatch(batch, launches, with_gaps))

    def narrow(self, coefficients: Tensor) -> Tensor:
        """Convert the fp64 coefficients to what the kernels take."""
        dtype = torch.float64 if self._is_wide else torch.float32
        return coefficients.to(dtype, memory_format=torch.contiguous_format).contiguous()


@functools.cache
def _with_gradient(precision: Precision, dtype: torch.dtype) -> Precision:
    return dataclasses.replace(precision, grad=dtype)


def _operands(info: ParamInfo, fragment: Fragment, stored: Stored, precision: Precision, grad_offset: int) -> Operands:
    assert info.weight is not None
    fields = {info.fields[key].operand: tensor for key, tensor in stored.items()}
    weights, first_index = info.weight[fragment.start : fragment.stop], info.first_index + fragment.start
    return Operands(info.row, precision, grad_offset, weights, first_index=first_index, **fields)
