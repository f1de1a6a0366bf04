"""The kernel launches of a step: one for each bucket, or for each device in a process on its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence

import torch
from torch import Tensor

from ..comm.topology import Topology
from ..kernels import Backend, Operands, Precision, Update, select_backend
from ..storage.layout import Fragment
from ..storage.param_info import ParamInfo
from ..storage.state import MASTER_KEYS, SCALES, fragment_states


class Backends:
    """The kernel backend for each device. fp64 parameters get their own, so that they do not slow the rest."""

    def __init__(self, name: str, topology: Topology) -> None:
        self._name = name
        self._topology = topology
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
                self._chosen[key] = select_backend(self._name, key[0], precisions, self._topology.gather_objects)
                self._tried[key] = precisions

    def get(self, device: torch.device, precision: Precision) -> Backend:
        return self._chosen[self._key(device, precision)]

    @staticmethod
    def _key(device: torch.device, precision: Precision) -> tuple[torch.device, bool]:
        return device, torch.float64 in (precision.param, precision.grad, precision.state)


class Plan:
    """The chunk tables for gradients of given dtypes. They hold addresses, so any new tensor needs a new plan."""

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        grad_dtypes: Sequence[torch.dtype],
        backends: Backends,
        unit_of: Callable[[ParamInfo, Fragment], Hashable],
        grad_offset: Callable[[Fragment], int],
    ) -> None:
        self.grad_dtypes = grad_dtypes
        precisions = [dataclasses.replace(info.precision, grad=grad_dtypes[info.row]) for info in infos]
        backends.prepare([(info.device, precisions[info.row]) for info in infos if info.is_placed])
        launches: dict[tuple[Hashable, torch.device, Backend], list[Operands]] = {}
        for info in infos:
            precision = precisions[info.row]
            for fragment, state in fragment_states(info):
                assert info.weight is not None
                key = unit_of(info, fragment), info.device, backends.get(info.device, precision)
                launches.setdefault(key, []).append(
                    Operands(
                        row=info.row,
                        precision=precision,
                        grad_offset=grad_offset(fragment),
                        param=info.weight[fragment.start : fragment.stop],
                        exp_avg=state["exp_avg"],
                        exp_avg_sq=state["exp_avg_sq"],
                        max_exp_avg_sq=state.get("max_exp_avg_sq"),
                        master=state.get(MASTER_KEYS.get(precision.master, "")),
                        scales=state.get(SCALES),
                    )
                )
        self._is_wide = any(torch.float64 in (p.param, p.state) for p in precisions)
        self._launches: dict[Hashable, list[tuple[list[int] | None, torch.device, Update]]] = {}
        for (unit, device, backend), operands in launches.items():
            rows = [operand.row for operand in operands]
            chosen = None if rows == list(range(len(infos))) else rows
            self._launches.setdefault(unit, []).append((chosen, device, backend.prepare_update(operands, device)))

    def narrow(self, coefficients: Tensor) -> Tensor:
        return (coefficients if self._is_wide else coefficients.float()).contiguous()

    def run(self, unit: Hashable, grads: Sequence[Tensor | None], coefficients: Tensor) -> None:
        for rows, device, update in self._launches.get(unit, ()):
            update(grads if rows is None else [grads[row] for row in rows], coefficients.to(device))
