"""Tells our code which call of `torch.distributed.checkpoint` it is serving.

Torch passes nothing to `optimizer.state_dict()` or to a tensor's hooks that says who is asking, yet its helpers need
another form of the dict than a script does, and it saves and loads parts of a dict without a word. So `install` wraps
some of its functions. Other optimizers and their dicts do not notice the wrappers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .patches import wrap


class Call(NamedTuple):
    is_helper: bool = False  # `get_optimizer_state_dict`, `set_optimizer_state_dict`, or their forms with a model
    is_loading: bool = False  # the helper is the second. It may ask for a state dict, to learn the layout from
    wants_whole: bool = False  # the helper was given `full_state_dict=True`
    has_one_writer: bool = False  # a `dcp.save` that takes this rank for the only one, and so accepts half a tensor


class Chunks(list[Any]):
    """The parts of a tensor that `dcp.load` is to fill. It calls `check` with the parts that the checkpoint has."""

    check: Callable[[list[Any]], None]


class Load(Protocol):
    """Our part in one `dcp.load`."""

    keys: dict[str, str | None]  # what to read for a key of the dict instead: another key, or nothing

    def end(self, has_failed: bool) -> None:
        """It is called if the checkpoint may have been read, wholly or in part."""


class Plans(Protocol):
    """Sees `dcp`'s flattened dicts before it plans what to read or write. checkpoint/dcp_plans.py is the one."""

    def load(self, wanted: Mapping[str, Any], saved: Collection[str], is_strict: bool) -> Load: ...

    def describe(self, saving: Mapping[str, Any]) -> Mapping[str, Any]:
        """Something about this rank's part of some tensors, by key."""

    def compare(self, key: str, first: Any, second: Any) -> None:
        """Two ranks' descriptions of what `dcp` takes for copies, and keeps one of."""


plans = cast(Plans, None)  # set when that module is imported, as it is with the package
after_save = cast(Callable[[object], None], None)  # of `torch.save` or `dcp.save`; checkpoint/stamps.py sets it
_loads: ContextVar[list[Load]] = ContextVar("fused_dist_adam_loads")
_DESCRIPTION = "fused_dist_adam"
_NO_CALL = Call()
_call = ContextVar("fused_dist_adam_checkpoint_call", default=_NO_CALL)
current = _call.get


@functools.cache
def install() -> None:
    """It raises if torch no longer has, or no longer calls, one of the functions."""
    from torch.distributed.checkpoint import (
        default_planner,
        planner_helpers,
        state_dict,
        state_dict_loader,
        state_dict_saver,
    )

    wrap(torch.serialization, "_save", _saving_a_file, "save")
    wrap(torch.serialization, "_legacy_save", _saving_a_file, "save")
    wrap(state_dict, "_get_optim_state_dict", _getting, "get_optimizer_state_dict", "get_state_dict")
    wrap(state_dict, "_load_optim_state_dict", _setting, "set_optimizer_state_dict", "set_state_dict")
    wrap(state_dict_saver, "_save_state_dict", _saving, "save")
    wrap(state_dict_loader, "_load_state_dict", _loading, "load")
    wrap(planner_helpers, "create_read_items_for_chunk_list", _reading, "_create_read_items")
    wrap(default_planner, "create_default_local_load_plan", _planning_load, "DefaultLoadPlanner.create_local_plan")
    wrap(default_planner, "create_default_local_save_plan", _planning_save, "DefaultSavePlanner.create_local_plan")
    wrap(default_planner, "dedup_save_plans", _dropping_copies, "DefaultSavePlanner._dedup_save_plans")


def _getting(run: Callable[..., Any], info: Any) -> Any:
    return _during(current()._replace(is_helper=True, wants_whole=info.full_state_dict), run)


def _setting(run: Callable[..., Any], optimizers: Collection[object], state_dict: Any, info: Any) -> Any:
    if info.broadcast_from_rank0 and any(hasattr(each, "_lifecycle") for each in optimizers):
        # Gloo would send a channels-last or transposed tensor as it lies in memory, into a contiguous one.
        run = functools.partial(run, state_dict=tree_map_only(Tensor, Tensor.contiguous, state_dict))
    return _during(Call(is_helper=True, is_loading=True), run)


def _saving_a_file(run: Callable[..., Any], obj: object) -> None:
    run()
    after_save(obj)


def _saving(run: Callable[..., Any], state_dict: Any, process_group: Any, no_dist: bool, use_collectives: bool) -> Any:
    has_one_writer = use_collectives and (no_dist or dist.get_world_size(process_group) == 1)
    metadata = _during(Call(has_one_writer=has_one_writer), run)
    after_save(state_dict)
    return metadata


def _during(call: Call, run: Callable[..., Any]) -> Any:
    token = _call.set(call)
    try:
        return run()
    finally:
        _call.reset(token)


def _reading(run: Callable[..., Any], checkpoint_md: Any, local_chunks: list[Any]) -> Any:
    if isinstance(local_chunks, Chunks):
        local_chunks.check(checkpoint_md.chunks)
    return run()


def _loading(run: Callable[..., Any]) -> None:
    loads: list[Load] = []
    token, has_failed = _loads.set(loads), True
    try:
        run()
        has_failed = False
    except BaseException as error:
        if error.args[:1] == ("plan",):  # the ranks agreed that one had failed before any read
            loads.clear()
        raise
    finally:
        _loads.reset(token)
        for load in loads:
            load.end(has_failed)


def _planning_load(run: Callable[..., Any], state_dict: dict[str, Any], metadata: Any, strict: bool) -> Any:
    load = plans.load(state_dict, metadata.state_dict_metadata, strict)
    origins = {saved: key for key in state_dict if (saved := load.keys.get(key, key)) is not None}
    plan = run(state_dict={saved: state_dict[key] for saved, key in origins.items()})
    for place, item in enumerate(plan.items):
        if (key := origins[item.dest_index.fqn]) != item.dest_index.fqn:
            plan.items[place] = dataclasses.replace(item, dest_index=dataclasses.replace(item.dest_index, fqn=key))
    _loads.get([]).append(load)
    return plan


def _planning_save(run: Callable[..., Any], state_dict: dict[str, Any]) -> Any:
    descriptions = plans.describe(state_dict)  # first, since it knows the cause if a load has left the state unsound
    plan = run()
    for item in plan.items:
        if item.index.fqn in descriptions and not any(item.index.offset or ()):
            vars(item)[_DESCRIPTION] = descriptions[item.index.fqn]  # it travels to the rank that drops copies
    return plan


def _dropping_copies(run: Callable[..., Any], all_plans: list[Any]) -> Any:
    firsts: dict[str, Any] = {}
    for item in (item for plan in all_plans for item in plan.items if _DESCRIPTION in vars(item)):
        description = vars(item)[_DESCRIPTION]
        plans.compare(item.index.fqn, firsts.setdefault(item.index.fqn, description), description)
    return run()
