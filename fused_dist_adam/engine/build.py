"""Builds an engine for an optimizer's parameter groups, and adds groups to it. All ranks succeed or fail together."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from .._platform.cuda import selected
from ..comm import mesh
from ..comm.groups import GroupArguments
from ..comm.topology import Topology
from ..gradients import ddp
from ..gradients.hooks import previous_users
from ..gradients.router import Router
from ..options import Options
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from ..weights.gather import ParamSync
from . import validate
from .model_checks import Surroundings
from .step import Engine

Groups = list[dict[str, Any]]


@dataclass
class Recipe:
    options: Options
    arguments: GroupArguments
    standalone: bool  # ignore torch.distributed
    always_shard: bool  # use buckets and collectives even in a group of one
    overrides: dict[int, Options] = field(default_factory=dict)  # rows that have their own dtypes

    def participants(self) -> Topology:
        return Topology() if self.standalone else self.arguments.participants(self.always_shard)


def build(recipe: Recipe, user: object, get_groups: Callable[[], Groups]) -> Engine:
    """`get_groups` may raise. If the ranks cannot exchange the parameters where they are, the engine is a local one."""
    everyone, options = recipe.participants(), recipe.options
    with ExitStack() as selection, everyone.raising_together():
        options.validate()
        groups = get_groups()
        infos = validate.new_infos(groups, 0, [], options)
        if not infos:
            raise ValueError("the optimizer got no parameters; pass model.parameters()")
        for info in infos:
            info.set_dtypes(recipe.overrides.get(info.row, options))
        device = infos[0].device
        selection.enter_context(selected(device))  # for the exchange at the end of this block
        if recipe.arguments.device_mesh is not None:
            mesh.check_axes(recipe.arguments.device_mesh, [info.param for info in infos])
    everyone = replace(everyone, device=device)
    reachable = all(everyone.gather_objects(validate.can_carry(everyone, device)))
    surroundings = Surroundings()
    if everyone.is_distributed and reachable:
        ranks = everyone.gather_objects(dist.get_rank())
        _check_across(everyone, options, groups, infos, device, ranks, surroundings)
        topology = recipe.arguments.resolve(everyone, options.distributed_size, user, previous_users(infos))
    else:
        size = options.distributed_size if reachable and not recipe.standalone else None
        ranks, topology = [], (recipe.arguments if reachable else GroupArguments()).resolve(Topology(), size, user, [])
    sharding = Sharding(groups, options, replace(topology, device=device), device)
    gathers = ParamSync(sharding)
    engine = Engine(sharding, Router(sharding, gathers, ranks, user), gathers, surroundings)
    # A model that is yet to move to its GPU, as before Accelerate's prepare(), must not get unsharded state on the CPU.
    _admit(engine, infos, place=reachable)
    return engine


def add_group(engine: Engine, append: Callable[[], None]) -> None:
    """`append` adds a group to the optimizer's list, or raises."""
    sharding, topology = engine.sharding, engine.topology
    count = len(sharding.groups)
    try:
        with topology.raising_together():
            append()
            infos = validate.new_infos(sharding.groups, count, engine.infos, sharding.options)
        if topology.is_distributed:
            ranks = topology.gather_objects(dist.get_rank())
            _check_across(
                topology, sharding.options, sharding.groups, infos, sharding.device, ranks, engine.surroundings
            )
        sharding.backends.prepare([(info.device, info.precision) for info in infos])
    except Exception:
        del sharding.groups[count:]
        raise
    _admit(engine, infos, place=True)


def retype(engine: Engine, infos: list[ParamInfo], options: Options, is_in_use: bool) -> None:
    """Give infos the dtypes of `options`, before training has begun."""
    sharding, topology = engine.sharding, engine.topology
    with topology.raising_together():
        wanted = {info: options.dtypes(info.precision.param) for info in infos}
        changing = [info for info, dtypes in wanted.items() if dtypes != (info.precision, info.wire_dtype)]
        has_gradients = any(info.param.grad is not None for info in engine.infos)
        if changing and (is_in_use or has_gradients or engine.steps_taken or sharding.state.steps.any()):
            raise RuntimeError(
                f"the dtypes of {changing[0].label} cannot change once it is in use; call init_params() before the "
                "first backward, grad_buffer_view() and load_state_dict()"
            )
    changing.sort(key=lambda info: info.row)
    if len(set(topology.gather_objects(repr([(info.row, wanted[info]) for info in changing])))) > 1:
        raise ValueError("the ranks passed different parameters or dtypes to init_params(); pass the same on all")
    if changing:
        sharding.backends.prepare([(info.device, wanted[info][0]) for info in changing])
        placed = sharding.unplace(changing)
        for info in changing:
            info.set_dtypes(options)
        sharding.place(placed)
        engine.router.start_over()


def _check_across(
    everyone: Topology,
    options: Options,
    groups: Groups,
    infos: list[ParamInfo],
    device: torch.device,
    ranks: list[int],
    surroundings: Surroundings,
) -> None:
    with everyone.raising_together():
        validate.check_distributable(infos, device, everyone)
        wrappers = ddp.find_wrappers(infos)
        ddp.check_groups(wrappers, ranks)  # before the broadcast can overwrite another rank's shard
    validate.check_ranks_agree(everyone, options, groups, infos)
    for previous in previous_users(infos):
        if previous is not None:
            previous.param_sync()
    surroundings.compare(everyone, infos, wrappers)


def _admit(engine: Engine, infos: list[ParamInfo], place: bool) -> None:
    engine.sharding.backends.prepare([(info.device, info.precision) for info in infos])  # the last thing that can fail
    if engine.topology.is_distributed:
        if not previous_users(infos):  # which hold aliases of their own
            validate.warn_of_aliases(infos)  # first, since the backend may keep a broadcast's tensor for a moment
        validate.broadcast_weights(engine.topology, infos)
    engine.extend(infos, place)
