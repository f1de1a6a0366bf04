"""The second half of a step: update this rank's fragments, a batch at a time, and start each batch's gather."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._platform.cuda import Uploads
from ..domain import Domain
from ..gradients.base import Gradients, Ready
from ..rules.base import Rule
from ..rules.launches import Launches
from ..rules.settings import Constants, Settings
from ..state.param_info import ParamInfo
from .gather import Gathers


class Updater:
    """A step calls `prepare`, which may fail and changes no value, and then `run`. Neither waits for the device."""

    def __init__(self, domain: Domain, gathers: Gathers) -> None:
        self._domain = domain
        self._gathers = gathers
        self._bound_to: object = None  # the `_binding` for which the launches were made
        self._unplaced: list[ParamInfo] = []  # frozen parameters that have never had a gradient
        self._group_of: tuple[int, ...] = ()  # by row
        self._groups = Uploads(torch.int64, domain.device)
        self._has_grad = Uploads(torch.bool, domain.device)
        self._constants: dict[Rule, Constants] = {}

    def prepare(self, gradients: Gradients, ready: Ready, weights: Sequence[Tensor]) -> Launches:
        """Return the launches for these gradients. It is collective if a parameter has its first gradient."""
        domain = self._domain
        if self._unplaced:
            domain.place([info for info in self._unplaced if ready.has_grad[info.row]])
        launches = domain.state.launches
        is_bound = self._bound_to == self._binding(gradients, ready)
        if not (isinstance(launches, Launches) and is_bound and launches.serve(domain.groups)):
            launches = domain.state.launches = None  # their staging buffers go before new ones are allocated
            launches = domain.state.launches = self._bind(gradients, ready)
        domain.keep_for_graph(launches, domain.state.steps)
        # The kernels write behind autograd's back.
        torch.autograd.graph.increment_version(
            weights if all(ready.has_grad) else list(itertools.compress(weights, ready.has_grad))
        )
        return launches

    def run(
        self, launches: Launches, ready: Ready, settings: Settings, loss_scale: Tensor | None, skip: Tensor | None
    ) -> None:
        """The gradients are divided by `loss_scale`. If the 0-dim bool `skip` is true, nothing changes."""
        state, scale = self._domain.state, ready.scale
        if loss_scale is not None:
            scale = (1 if scale is None else scale) / loss_scale.to(self._domain.device, torch.float64).reshape(())
        groups = self._groups.of(self._group_of)
        constants = {rule: self._constants[rule].of(settings).index_select(1, groups) for rule in launches.rules}
        active = self._has_grad.of(ready.has_grad)
        if skip is not None:
            active = active > skip  # `active and not skip`, in one launch
        state.steps.add_(active)
        coefficients = {
            rule: rule.coefficients(matrix, state.steps, active, scale, launches.coefficient_dtype)
            for rule, matrix in constants.items()
        }
        updated = None if skip is None and all(ready.has_grad) else active
        for batch in launches.batches:
            batch.update(ready.tensors, coefficients)
            self._gathers.start(batch.gathers, updated)
        if launches.is_staged:
            state.finish_copies_if_held()

    def _bind(self, gradients: Gradients, ready: Ready) -> Launches:
        domain = self._domain
        domain.steady.left_for("the update's tables")
        domain.place([info for info in domain.infos if ready.has_grad[info.row]])
        self._unplaced = [info for info in domain.infos if not info.is_placed]
        self._group_of = tuple(info.group for info in domain.infos)
        launches = Launches(domain, ready.dtypes, gradients.offset)
        for rule in launches.rules:
            self._constants.setdefault(rule, Constants(rule, domain.device))  # a CUDA graph may read an existing one
        self._bound_to = self._binding(gradients, ready)
        return launches

    def _binding(self, gradients: Gradients, ready: Ready) -> object:
        """A value that changes whenever the launches have to be made again."""
        return self._domain.version, self._domain.placement.reorderings, gradients.mode, ready.dtypes
