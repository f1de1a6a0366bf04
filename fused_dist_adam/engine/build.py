"""Builds an engine for an optimizer's parameter groups, and adds groups to it. All ranks succeed or fail together."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist

from .._platform.cuda import selected
from .._platform.self_check import check_torch
from .._platform.torch_private import local_tensor
from ..comm import mesh
from ..comm.groups import GroupArguments
from ..comm.topology import Topology, raising_together, warm_up
from ..ddp import wrappers as ddp
from ..domain import Domain
from ..errors import logger
from ..guards import stalls
from ..guards.model_checks import ModelChecks
from ..models import Models
from ..options import Options
from ..runtime.coordinator import previous_users
from ..runtime.gather import Gathers
from ..state.param_info import ParamInfo
from . import presharded, validate
from .router import Router
from .step import Engine

Groups = list[dict[str, Any]]


@dataclass
class Recipe:
    """All that is needed to build an engine again."""

    options: Options
    arguments: GroupArguments
    standalone: bool  # ignore torch.distributed
    always_shard: bool  # use buckets and collectives even in a group of one
    overrides: dict[int, Options] = field(default_factory=dict)  # rows that have their own dtypes
    is_presharded: bool = False  # `build` has found parameters that FSDP2 has sharded
    models: Models = field(default_factory=Models)

    def participants(self) -> Topology:
        return Topology() if self.standalone or self.is_presharded else self.arguments.participants(self.always_shard)


def build(recipe: Recipe, user: object, get_groups: Callable[[], Groups]) -> Engine:
    """`get_groups` may raise. If the ranks cannot exchange the parameters where they are, the engine is a local one."""
    everyone, options = recipe.participants(), recipe.options
    is_first = not hasattr(user, "_lifecycle")  # later engines follow changes to the model, as torch's optimizers do
    try:
        groups, failure = get_groups(), None
    except Exception as error:  # the parameters tell which ranks to share it with
        groups, failure = getattr(user, "param_groups", []), error
    sharing: AbstractContextManager[None] = everyone.raising_together()
    # A script that names a group of one rank has asked for an optimizer that ignores the others.
    is_told_to_be_alone = recipe.standalone or (recipe.arguments.given and not everyone.is_distributed)
    found = [] if recipe.is_presharded or is_told_to_be_alone else presharded.among(groups)
    if found:
        everyone, sharing = Topology(), raising_together(mesh.all_groups(found), local_tensor(found[0]).device)
    with ExitStack() as selection, sharing:
        check_torch(dist.is_initialized())
        options.validate()
        if failure is not None:
            raise failure
        if found:
            presharded.check_arguments(options, recipe.arguments)
        infos = validate.new_infos(groups, 0, [], options)
        if not infos:
            raise ValueError("the optimizer got no parameters; pass model.parameters()")
        if found or recipe.is_presharded:
            presharded.check_frozen(presharded.unreduced(infos, options))
        if is_first:
            recipe.models.check_holds((info.label, info.param) for info in infos)
        for info in infos:
            info.set_dtypes(recipe.overrides.get(info.row, options))
        device = infos[0].device
        selection.enter_context(selected(device))  # for the exchange at the end of this block
        if recipe.arguments.device_mesh is not None:
            mesh.check_axes(recipe.arguments.device_mesh, [info.param for info in infos])
    if found:
        recipe.is_presharded = True
    everyone = replace(everyone, device=device)
    reachable = all(everyone.gather_objects(validate.can_carry(everyone, device)))
    model_checks = ModelChecks(recipe.models)
    if everyone.is_distributed and reachable:
        ranks = _check_across(everyone, options, groups, infos, model_checks)
        topology = recipe.arguments.resolve(everyone, options.distributed_size)
    else:
        size = options.distributed_size if reachable and not recipe.standalone else None
        ranks, topology = [], (recipe.arguments if reachable else GroupArguments()).resolve(Topology(), size)
    domain = Domain(groups, options, replace(topology, device=device), device, recipe.is_presharded)
    domain.models = recipe.models
    gathers = Gathers(domain)
    engine = Engine(domain, Router(domain, gathers, ranks, user), gathers, model_checks)
    # A model that is yet to move to its GPU, as before Accelerate's prepare(), must not get unsharded state on the CPU.
    _admit(engine, infos, place=reachable)
    _warm_up(domain)
    if ranks:
        stalls.watch(domain, topology.all_groups, device, ranks, domain.name)
    return engine


def add_group(engine: Engine, append: Callable[[], None]) -> None:
    """`append` adds a group to the optimizer's list, or raises."""
    domain, topology = engine.domain, engine.topology
    count = len(domain.groups)
    try:
        with raising_together(domain.peer_groups, domain.device):
            domain.check_can_grow()
            append()
            infos = validate.new_infos(domain.groups, count, engine.infos, domain.options)
            if domain.is_presharded:
                presharded.check_frozen(presharded.unreduced([*engine.infos, *infos], domain.options))
            domain.models.check_holds((info.label, info.param) for info in infos)
        if topology.is_distributed:
            _check_across(topology, domain.options, domain.groups, infos, engine.model_checks)
        domain.backends.prepare([(info.device, info.precision) for info in infos])
    except Exception:
        del domain.groups[count:]
        raise
    _admit(engine, infos, place=True)


def _check_across(
    everyone: Topology, options: Options, groups: Groups, infos: list[ParamInfo], model_checks: ModelChecks
) -> list[int]:
    """Check that all ranks are adding the same parameters, and that these can be sharded. Returns the global ranks."""
    ranks = everyone.gather_objects(dist.get_rank())
    with everyone.raising_together():
        validate.check_distributable(infos, everyone)
        wrappers = model_checks.models.wrappers(info.param for info in infos)
        ddp.check_groups(wrappers, ranks)  # before the broadcast can overwrite another rank's shard
    validate.check_ranks_agree(everyone, options, groups, infos)
    for previous in previous_users(infos):
        if previous is not None:
            previous.param_sync()
    model_checks.compare(everyone, infos, wrappers)
    return ranks


def _admit(engine: Engine, infos: list[ParamInfo], place: bool) -> None:
    engine.domain.backends.prepare([(info.device, info.precision) for info in infos])  # the last thing that can fail
    if engine.topology.is_distributed:
        validate.broadcast_weights(engine.topology, infos)
    if engine.domain.is_presharded:
        presharded.admit(infos)
    engine.extend(infos, place)
    if engine.domain.options.overlap_param_sync:
        for model in engine.domain.models.named(info.param for info in infos):
            engine.overlap.add(model)
    if logger.isEnabledFor(logging.INFO):
        _log_decisions(engine.domain)


def _warm_up(domain: Domain) -> None:
    if buckets := domain.placement.buckets:
        is_narrow = any(info.narrow_wire.itemsize < info.precision.grad.itemsize for info in domain.infos)
        warm_up(
            domain.topology,
            [(each.layout.shard_numel, dtype) for each in buckets for dtype in (each.wire_dtype, each.weights.dtype)],
            scatters=domain.options.grad_mode in ("auto", "sharded"),
            sends_to_owners=is_narrow and domain.transport.sums_at_owner,
        )


def _log_decisions(domain: Domain) -> None:
    topology, buckets = domain.topology, domain.placement.buckets
    elements = sum(info.numel for info in domain.infos)
    logger.info("parameters: %d tensors of %d elements, on %s", len(domain.infos), elements, domain.device)
    logger.info("kernel: %s", domain.backends.name)
    if domain.is_presharded:
        logger.info("groups: FSDP2's; this rank updates its shards where they are")
        return
    if not topology.is_distributed:
        logger.info("groups: none; this process updates all parameters where they are")
        return
    shard_ranks, replica_ranks = (
        [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)
        for group in (topology.shard_group, topology.replica_group)
    )
    logger.info("groups: rank %d shards with ranks %s; replicas are %s", dist.get_rank(), shard_ranks, replica_ranks)
    sizes = [bucket.layout.message_numel * bucket.wire_dtype.itemsize for bucket in buckets for _ in bucket.messages]
    logger.info(
        "buckets: %d, in %d messages of up to %.3g MiB", len(buckets), len(sizes), max(sizes, default=0) / 2**20
    )
    logger.info("transport: %s", domain.transport.name)
