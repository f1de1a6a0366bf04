"""Builds an engine for an optimizer's parameter groups, and adds groups to it. All ranks succeed or fail together."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._platform.cuda import selected
from .._platform.self_check import check_torch
from .._platform.torch_private import local_tensor
from ..comm import mesh
from ..comm.groups import GroupArguments
from ..comm.topology import Topology, raising_together, warm_up
from ..ddp import wrappers as ddp
from ..ddp.takeover import check_takeover_of
from ..domain import Domain
from ..errors import logger
from ..guards import model_checks, stalls
from ..models import Models
from ..options import Options
from ..runtime.coordinator import previous_users
from ..runtime.gather import Gathers
from ..state.param_info import ParamInfo
from . import equalize, holders, presharded, validate
from .holders import Holders
from .homes import give_homes
from .rest_of_model import Survey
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
        _check_keys(groups, [dist.get_rank()] if recipe.arguments.given and is_told_to_be_alone else None, bool(found))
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
            _check_mesh(recipe, groups, [info.param for info in infos], everyone)
    if found:
        recipe.is_presharded = True
    everyone = replace(everyone, device=device)
    reachable = all(everyone.gather_objects(validate.can_carry(everyone, device)))
    is_distributed, wanted = everyone.is_distributed and reachable, list[Holders | None]([None] * len(infos))
    if is_distributed:
        wanted = _check_across(everyone, recipe, groups, infos, [])
        topology = recipe.arguments.resolve(everyone, options.distributed_size)
    else:
        size = options.distributed_size if reachable and not recipe.standalone else None
        topology = (recipe.arguments if reachable else GroupArguments()).resolve(Topology(), size)
    domain = Domain(groups, options, replace(topology, device=device), device, recipe.is_presharded)
    domain.models, domain.ranks_were_given = recipe.models, bool(recipe.arguments.given) and reachable
    gathers = Gathers(domain)
    engine = Engine(domain, Router(domain, gathers, user), gathers)
    # A model that is yet to move to its GPU, as before Accelerate's prepare(), must not get unsharded state on the CPU.
    _admit(engine, recipe, infos, _prepare(engine, infos, wanted), place=reachable)
    _warm_up(domain)
    if is_distributed:
        watched = [group for home in domain.homes for group in home.topology.all_groups]
        stalls.watch(domain, watched, everyone.gather_objects(dist.get_rank()), domain.name)
    return engine


def add_group(engine: Engine, recipe: Recipe, append: Callable[[], None]) -> None:
    """`append` adds a group to the optimizer's list, or raises."""
    domain, topology = engine.domain, engine.topology
    count, homes = len(domain.groups), dict(domain.other_homes)
    try:
        with raising_together(domain.peer_groups, domain.device):
            domain.check_can_grow()
            append()
            infos = validate.new_infos(domain.groups, count, engine.infos, domain.options)
            if domain.is_presharded:
                presharded.check_frozen(presharded.unreduced([*engine.infos, *infos], domain.options))
            domain.models.check_holds((info.label, info.param) for info in infos)
            _check_keys(domain.groups, domain.ranks if domain.ranks_were_given else None, domain.is_presharded)
        wanted = list[Holders | None]([None] * len(infos))
        if topology.is_distributed:
            wanted = _check_across(topology, recipe, domain.groups, infos, [*homes])
        survey = _prepare(engine, infos, wanted)
    except Exception:
        del domain.groups[count:]
        domain.other_homes = homes
        raise
    _admit(engine, recipe, infos, survey, place=True)


def _check_keys(groups: Groups, ranks: Sequence[int] | None, is_presharded: bool) -> None:
    holders.check_keys(groups, ranks)
    if is_presharded and any(group.get("process_group") for group in groups):
        raise ValueError(
            'a group\'s "process_group" does not apply beside parameters that fully_shard has sharded. Drop it, and '
            "call fully_shard on those experts with a mesh of their own"
        )


def _check_mesh(recipe: Recipe, groups: Groups, params: Sequence[Tensor], everyone: Topology) -> None:
    def has_experts() -> bool:
        if any(group.get("process_group") for group in groups):
            return True
        return bool(holders.find_experts(recipe.models.roots(params), everyone.global_ranks()))

    assert recipe.arguments.device_mesh is not None
    mesh.check_axes(recipe.arguments.device_mesh, params, has_experts)


def _check_across(
    everyone: Topology, recipe: Recipe, groups: Groups, infos: list[ParamInfo], known: list[object]
) -> list[Holders | None]:
    """Check that all ranks are adding the same parameters, and that these can be sharded. Returns who holds each."""
    ranks, models, options = everyone.global_ranks(), recipe.models, recipe.options
    with everyone.raising_together():
        validate.check_distributable(infos, everyone)
        holders.check_keys(groups, ranks)
        ddp.check_groups(models.wrappers(info.param for info in infos), ranks)
        wanted = holders.decide(infos, groups, recipe.arguments, models, ranks)
        for info, each in zip(infos, wanted, strict=True):
            if each and each.is_reduced:
                equalize.check_is_still_own(info, each.topology.global_ranks())
        if options.grad_mode == "full":
            holders.check_no_experts(infos, wanted, ranks)
        if options.grad_mode == "auto" and any(each and each.is_reduced for each in wanted):
            check_takeover_of(
                models, [param for group in groups for param in group["params"]], options.average_grad_sync
            )
    known = list(dict.fromkeys([*known, *filter(None, wanted)]))
    described = {info.row: holders.describe(each, known) for info, each in zip(infos, wanted, strict=True) if each}
    validate.check_ranks_agree(everyone, options, groups, infos, described)
    for previous in previous_users(infos):
        if previous is not None:
            previous.param_sync()
    model_checks.check_order(everyone, models, [info for info in infos if info.row not in described])
    return wanted


def _prepare(engine: Engine, infos: list[ParamInfo], wanted: Sequence[Holders | None]) -> Survey | None:
    """The last things that can fail. No weight has changed yet."""
    give_homes(engine.domain, infos, wanted)
    survey = engine.router.survey_model(infos)
    engine.domain.backends.prepare([(info.device, info.precision) for info in infos])
    return survey


def _admit(engine: Engine, recipe: Recipe, infos: list[ParamInfo], survey: Survey | None, place: bool) -> None:
    domain, params = engine.domain, [info.param for info in infos]
    is_told = domain.ranks_were_given or engine.topology.is_distributed
    holders.take_keys(domain, infos, recipe.arguments)
    if is_told and equalize.has_overwritten():
        equalize.take_back(domain.models.roots(params), params)
    engine.overlap.finish()
    if engine.topology.is_distributed:
        domain.models.note_parameters(params)
        model_checks.warn_of_recurrent_layers(domain.models, infos, engine.warnings)
        may_be_taken_back = not domain.models.wrappers(params)
        for home in domain.homes:
            equalize.equalize(home.topology, [info.param for info in infos if info.home is home], may_be_taken_back)
        if not engine.infos:  # averaged gradients keep weights equal only if they start equal
            equalize.equalize(engine.topology, engine.router.also_reduce, may_be_taken_back)
    if domain.is_presharded:
        presharded.admit(infos)
    engine.extend(infos, survey, place)
    if engine.topology.is_distributed and equalize.has_overwritten():
        equalize.watch_readers(domain.models.roots(params))
    if domain.options.overlap_param_sync:
        for model in domain.models.named(params):
            engine.overlap.add(model)
    if logger.isEnabledFor(logging.INFO):
        _log_decisions(domain)


def _warm_up(domain: Domain) -> None:
    is_narrow = any(info.narrow_wire.itemsize < info.precision.grad.itemsize for info in domain.infos)
    for home in domain.homes:
        if buckets := [bucket for bucket in domain.placement.buckets if bucket.home is home and home.topology.groups]:
            warm_up(
                home.topology,
                [(each.layout.shard_numel, kind) for each in buckets for kind in (each.wire_dtype, each.weights.dtype)],
                scatters=domain.options.grad_mode in ("auto", "sharded"),
                sends_to_owners=is_narrow and home.transport.sums_at_owner,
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
    for home, rows in domain.rows_of_slices.items():
        logger.info(
            "slices: %d tensors are slice %d of %d, on %d ranks", len(rows), home.index, home.count, home.topology.size
        )
    sizes = [bucket.layout.message_numel * bucket.wire_dtype.itemsize for bucket in buckets for _ in bucket.messages]
    logger.info(
        "buckets: %d, in %d messages of up to %.3g MiB", len(buckets), len(sizes), max(sizes, default=0) / 2**20
    )
    logger.info("transport: %s", domain.transport.name)
