"""Notices what a script has done to the parameters, the groups and the state since the last look."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform import fsdp
from .._platform.storage_views import has_memory
from ..domain import Domain
from ..errors import Problem
from ..rules import rule_of
from ..rules.base import Rule
from ..runtime.gather import Gathers
from ..state.param_info import ParamInfo
from ..steady import Guard, unbound


class Changes:
    """Each method follows what it can, and returns the code of a problem for what it cannot."""

    def __init__(self, domain: Domain, gathers: Gathers) -> None:
        self._domain = domain
        self._gathers = gathers
        self._members: list[list[Tensor]] = []
        self._rules: list[Rule] = []  # by group, as are the next
        self._moments: list[tuple[str, ...]] = []
        self._bound_to: list[tuple[float, ...]] = []
        self._params: list[Tensor] = []
        self._has_dtensors = False
        self._can_train: list[bool] = []  # by row; empty if all can
        self._must_stay_frozen: list[Tensor] = []
        self._inner_names: list[str] = []  # by row; empty if no weight is wrapped
        self._addresses: list[int] | None = None
        self._layouts_are_as_before: Guard = unbound

    def extend(self) -> None:
        """Groups have been added."""
        groups, infos = self._domain.groups, self._domain.infos
        self._members += [list(group["params"]) for group in groups[len(self._members) :]]
        self._rules += map(rule_of, groups[len(self._rules) :])
        self._moments += [rule_of(group).moments_of(group) for group in groups[len(self._moments) :]]
        self._params = [info.param for info in infos]
        self._has_dtensors = any(info.is_dtensor for info in infos)
        self._addresses = None

    def weights(self) -> list[Tensor]:
        """The tensor that holds this rank's elements of each parameter."""
        return fsdp.local_tensors(self._params) if self._has_dtensors else self._params

    def check_edited_groups(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Raise `ValueError` if a setting such as `row_splits` is valid, but no longer fits a parameter."""
        if (bound_to := [rule_of(group).bound_to(group) for group in groups]) != self._bound_to:
            for info in self._domain.infos if len(groups) == len(self._rules) else ():
                rule_of(groups[info.group]).check_parameter(info, groups[info.group])
            self._bound_to = bound_to

    def follow_parameters(self, may_move: bool) -> int:
        """Follow parameters that have new memory, and report changed groups, dtypes or shapes.

        A save passes `may_move=False`, which only reports: the script may have swapped in other weights, such as a
        moving average, and will swap them back.
        """
        domain, placement = self._domain, self._domain.placement
        groups = [group["params"] for group in domain.groups]
        if list(map(rule_of, domain.groups)) != self._rules or not all(map(_same_objects, groups, self._members)):
            return Problem.REGROUPED.code()
        self._gathers.finish_last_steps()
        if self._are_where_they_were():
            return 0  # see Note [The steady path]
        domain.steady.left_for("new or moved parameters")
        self._addresses = None
        for info in domain.infos:
            if (info.can_train or info.param.requires_grad) and info.was_converted():
                return Problem.CONVERTED.code(info.row)
        if not may_move:
            return 0
        trainable = [info for info in domain.infos if info.can_train]
        if problem := self._follow_storage([info for info in trainable if placement.has_moved(info)]):
            return problem
        self._bind_guard()
        return 0

    def update_mirrors(self) -> None:
        """Copy updated weights out to parameters that live outside their bucket. See Note [Moved weights]."""
        if mirrored := self._domain.placement.mirrored:
            self._gathers.wait_for([info.row for info in mirrored])
            self._domain.placement.update_mirrors()

    def follow_state(self, table: Mapping[Tensor, Any]) -> int:
        """Follow edits of `optimizer.state`, which is `table`, and of settings that decide which moments there are."""
        domain = self._domain
        if domain.state.was_edited(table) or domain.state.has_moved():
            domain.steady.left_for("an edit of optimizer.state")
            domain.state.expect_moves()  # the script may hold the tensors that it has put there
            if problem := domain.state.adopt(table, from_script=True):
                return problem
        moments = [rule.moments_of(group) for rule, group in zip(self._rules, domain.groups, strict=False)]
        if moments != self._moments:
            self._moments = moments
            domain.allocate_state(domain.infos)
        return 0

    def _follow_storage(self, moved: Sequence[ParamInfo]) -> int:
        domain = self._domain
        for info in moved:
            if not has_memory(info.data):
                return Problem.FREED.code(info.row)
        self._gathers.wait_for([info.row for info in moved])
        before = [info.weight for info in moved]
        with torch.inference_mode(False), torch.no_grad():
            problem = domain.placement.follow(moved)
        if any(info.weight is not weight for info, weight in zip(moved, before, strict=True)):
            domain.version += 1
        return problem

    def _bind_guard(self) -> None:
        infos = self._domain.infos
        self._must_stay_frozen = [info.param for info in infos if not info.can_train]
        self._can_train = [info.can_train for info in infos] if self._must_stay_frozen else []
        names = [info.inner_name or "" for info in infos]
        self._inner_names = names if any(names) else []
        memory = self._memory()
        self._layouts_are_as_before = self._domain.steady.layout_guard(memory)
        self._addresses = list(map(Tensor.data_ptr, memory))

    def _are_where_they_were(self) -> bool:
        """A mirrored weight is copied in before each step, so it never is."""
        if self._addresses is None or self._domain.placement.mirrored:
            return False
        if any(param.requires_grad for param in self._must_stay_frozen):
            return False
        memory = self._memory()
        return self._layouts_are_as_before(*memory) and list(map(Tensor.data_ptr, memory)) == self._addresses

    def _memory(self) -> list[Tensor]:
        """`info.data` of each parameter that can be trained. No Python code runs for each."""
        tensors = self.weights()
        if self._inner_names:
            tensors = list(map(getattr, tensors, self._inner_names, tensors))
        return list(itertools.compress(tensors, self._can_train)) if self._can_train else tensors


def _same_objects(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
