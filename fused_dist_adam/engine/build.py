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
from ..storage.param_info import Slot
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
        slots = validate.new_slots(groups, 0, [], options)
        if not slots:
            raise ValueError("the optimizer got no parameters; pass model.parameters()")
        for slot in slots:
            slot.set_dtypes(recipe.overrides.get(slot.row, options))
        device = slots[0].device
        selection.enter_context(selected(device))  # for the exchange at the end of this block
        if recipe.arguments.device_mesh is not None:
            mesh.check_axes(recipe.arguments.device_mesh, [slot.param for slot in slots])
    everyone = replace(everyone, device=device)
    reachable = all(everyone.gather_objects(validate.can_carry(everyone, device)))
    surroundings = Surroundings()
    if everyone.is_distributed and reachable:
        ranks = everyone.gather_objects(dist.get_rank())
        _check_across(everyone, options, groups, slots, device, ranks, surroundings)
        topology = recipe.arguments.resolve(everyone, options.distributed_size, user, previous_users(slots))
    else:
        size = options.distributed_size if reachable and not recipe.standalone else None
        ranks, topology = [], (recipe.arguments if reachable else GroupArguments()).resolve(Topology(), size, user, [])
    sharding = Sharding(groups, options, replace(topology, device=device), device)
    gathers = ParamSync(sharding)
    engine = Engine(sharding, Router(sharding, gathers, ranks, user), gathers, surroundings)
    # A model that is yet to move to its GPU, as before Accelerate's prepare(), must not get unsharded state on the CPU.
    _admit(engine, slots, place=reachable)
    return engine


def add_group(engine: Engine, append: Callable[[], None]) -> None:
    """`append` adds a group to the optimizer's list, or raises."""
    sharding, topology = engine.sharding, engine.topology
    count = len(sharding.groups)
    try:
        with topology.raising_together():
            append()
            slots = validate.new_slots(sharding.groups, count, engine.slots, sharding.options)
        if topology.is_distributed:
            ranks = topology.gather_objects(dist.get_rank())
            _check_across(
                topology, sharding.options, sharding.groups, slots, sharding.device, ranks, engine.surroundings
            )
        sharding.backends.prepare([(slot.device, slot.precision) for slot in slots])
    except Exception:
        del sharding.groups[count:]
        raise
    _admit(engine, slots, place=True)


def retype(engine: Engine, slots: list[Slot], options: Options, is_in_use: bool) -> None:
    """Give slots the dtypes of `options`, before training has begun."""
    sharding, topology = engine.sharding, engine.topology
    with topology.raising_together():
        wanted = {slot: options.dtypes(slot.precision.param) for slot in slots}
        changing = [slot for slot, dtypes in wanted.items() if dtypes != (slot.precision, slot.wire_dtype)]
        has_gradients = any(slot.param.grad is not None for slot in engine.slots)
        if changing and (is_in_use or has_gradients or engine.steps_taken or sharding.state.steps.any()):
            raise RuntimeError(
                f"the dtypes of {changing[0].label} cannot change once it is in use; call init_params() before the "
                "first backward, grad_buffer_view() and load_state_dict()"
            )
    changing.sort(key=lambda slot: slot.row)
    if len(set(topology.gather_objects(repr([(slot.row, wanted[slot]) for slot in changing])))) > 1:
        raise ValueError("the ranks passed different parameters or dtypes to init_params(); pass the same on all")
    if changing:
        sharding.backends.prepare([(slot.device, wanted[slot][0]) for slot in changing])
        placed = sharding.unplace(changing)
        for slot in changing:
            slot.set_dtypes(options)
        sharding.place(placed)
        engine.router.start_over()


def _check_across(
    everyone: Topology,
    options: Options,
    groups: Groups,
    slots: list[Slot],
    device: torch.device,
    ranks: list[int],
    surroundings: Surroundings,
) -> None:
    with everyone.raising_together():
        validate.check_distributable(slots, device, everyone)
        wrappers = ddp.find_wrappers(slots)
        ddp.check_groups(wrappers, ranks)  # before the broadcast can overwrite another rank's shard
    validate.check_ranks_agree(everyone, options, groups, slots)
    for previous in previous_users(slots):
        if previous is not None:
            previous.param_sync()
    surroundings.compare(everyone, slots, wrappers)


def _admit(engine: Engine, slots: list[Slot], place: bool) -> None:
    engine.sharding.backends.prepare([(slot.device, slot.precision) for slot in slots])  # the last thing that can fail
    if engine.topology.is_distributed:
        if not previous_users(slots):  # which hold aliases of their own
            validate.warn_of_aliases(slots)  # first, since the backend may keep a broadcast's tensor for a moment
        validate.broadcast_weights(engine.topology, slots)
    engine.extend(slots, place)
