"""Apex's choices of dtypes, and its `init_params`, which gives single parameters dtypes of their own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...engine.lifecycle import Lifecycle
from ...engine.step import Engine
from ...kernels import Master
from ...options import Options
from ...state.param_info import ParamInfo


def set_dtypes(
    lifecycle: Lifecycle, params: Tensor | Iterable[Tensor] | None, is_in_use: bool, **dtypes: torch.dtype | None
) -> None:
    engine, recipe = lifecycle.checked(), lifecycle.recipe
    changes: dict[str, Any] = {name: value for name, value in dtypes.items() if value is not None}
    with engine.topology.raising_together():
        options = dataclasses.replace(recipe.options, **changes, with_scaled_states=False)
        options.validate()
        if options.dtype.itemsize == 2:
            options = dataclasses.replace(options, with_scaled_states=recipe.options.with_scaled_states)
        infos = [engine.infos[row] for row in engine.rows_of(params) if row not in recipe.overrides]
    _retype(engine, infos, options, is_in_use)
    recipe.overrides.update((info.row, options) for info in infos)
    warn_of_lost_updates(engine)


def warn_of_lost_updates(engine: Engine) -> None:
    """Apex allows weights to be rounded for their gather with no master weight to keep the rest."""
    for precision in (info.precision for info in engine.infos):
        if precision.rounding != precision.param and precision.master == Master.NONE:
            engine.warnings.once(
                f"param_sync_dtype={precision.rounding} rounds the {precision.param} weights in every step, and with "
                "store_params=False an update smaller than that rounding is lost. Drop store_params=False to keep it"
            )


def _retype(engine: Engine, infos: list[ParamInfo], options: Options, is_in_use: bool) -> None:
    """Give parameters the dtypes of `options`, before training has begun."""
    domain, topology = engine.domain, engine.topology
    with topology.raising_together():
        wanted = {info: options.dtypes(info.precision.param) for info in infos}
        changing = [info for info, dtypes in wanted.items() if dtypes != (info.precision, info.wire_dtype)]
        has_gradients = any(info.param.grad is not None for info in engine.infos)
        if changing and (is_in_use or has_gradients or engine.steps_taken or domain.state.steps.any()):
            raise RuntimeError(
                f"the dtypes of {changing[0].label} cannot change once it is in use; call init_params() before the "
                "first backward, grad_buffer_view() and load_state_dict()"
            )
    changing.sort(key=lambda info: info.row)
    if len(set(topology.gather_objects(repr([(info.row, wanted[info]) for info in changing])))) > 1:
        raise ValueError("the ranks passed different parameters or dtypes to init_params(); pass the same on all")
    if changing:
        domain.backends.prepare([(info.device, wanted[info][0]) for info in changing])
        placed = domain.unplace(changing)
        for info in changing:
            info.set_dtypes(options)
        domain.place(placed)
        engine.router.start_over()
