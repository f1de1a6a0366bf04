"""Notices what a script has done to the parameters, the groups and the state since the last look."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform import torch_private
from ..errors import Problem
from ..steady import Guard, unbound
from ..storage.sharding import Sharding
from ..weights.gather import Gathers


class Changes:
    """Each method follows what it can, and returns the code of a problem for what it cannot."""

    def __init__(self, sharding: Sharding, gathers: Gathers) -> None:
        self._sharding = sharding
        self._gathers = gathers
        self._members: list[list[Tensor]] = []
        self._amsgrad: list[bool] = []
        self._params: list[Tensor] = []
        self._has_dtensors = False
        self._addresses: list[int] | None = None
        self._layouts_are_as_before: Guard = unbound

    def extend(self) -> None:
        """Groups have been added."""
        groups, infos = self._sharding.groups, self._sharding.infos
        self._members += [list(group["params"]) for group in groups[len(self._members) :]]
        self._amsgrad += [bool(group["amsgrad"]) for group in groups[len(self._amsgrad) :]]
        self._params = [info.param for info in infos]
        self._has_dtensors = any(info.is_dtensor for info in infos)
        self._addresses = None

    def weights(self) -> list[Tensor]:
        """The tensor that holds this rank's elements of each parameter."""
        return list(map(torch_private.local_tensor, self._params)) if self._has_dtensors else self._params

    def follow_parameters(self) -> int:
        sharding = self._sharding
        groups = [group["params"] for group in sharding.groups]
        if len(groups) != len(self._members) or not all(map(_same_objects, groups, self._members)):
            return Problem.REGROUPED.code()
        weights = self.weights()
        if list(map(Tensor.data_ptr, weights)) == self._addresses and self._layouts_are_as_before(*weights):
            return 0  # see Note [The steady path]
        sharding.steady.left_for("new or moved parameters")
        for info in sharding.infos:
            if info.was_converted():
                return Problem.CONVERTED.code(info.row)
            if sharding.placement.has_moved(info):
                self._gathers.wait_for([info.row])
                weight = info.weight
                with torch.no_grad():
                    if not sharding.placement.follow(info):
                        return Problem.CONVERTED.code(info.row)
                sharding.version += info.weight is not weight
        self._addresses = list(map(Tensor.data_ptr, weights))
        # A plain `.grad` has its parameter's layout, so in one process the guard on the gradients serves for both.
        is_covered = not sharding.topology.is_distributed and sharding.steady.enabled
        self._layouts_are_as_before = _always if is_covered else sharding.steady.layout_guard(weights)
        return 0

    def follow_state(self, table: Mapping[Tensor, Any]) -> int:
        """Follow edits of `amsgrad` and of `optimizer.state`, which is `table`."""
        sharding = self._sharding
        if sharding.state.was_edited(table):
            with torch.no_grad():
                if problem := sharding.state.adopt(table):
                    return problem
        amsgrad = [bool(group["amsgrad"]) for group in sharding.groups]
        if amsgrad != self._amsgrad:
            self._amsgrad = amsgrad
            sharding.allocate_state(sharding.infos)
        return 0


def _same_objects(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _always(*tensors: Tensor) -> bool:
    return True
