"""Tells our code which call of `torch.distributed.checkpoint` it is serving.

Torch passes nothing to `optimizer.state_dict()` or to a tensor's hooks that says who is asking, yet its helpers need
another form of the dict than a script does, and it saves and loads parts of tensors without a word. So `install` wraps
four of its functions. The wrappers change no argument and no result, and other optimizers do not notice them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import torch.distributed as dist


class Call(NamedTuple):
    is_helper: bool = False  # `get_optimizer_state_dict`, `set_optimizer_state_dict`, or their forms with a model
    is_loading: bool = False  # the helper is the second. It may ask for a state dict, to learn the layout from
    is_flat: bool = False  # the helper has `flatten_optimizer_state_dict=True`, or was given such a dict
    has_one_writer: bool = False  # a `dcp.save` that takes this rank for the only one, and so accepts half a tensor


class Chunks(list[Any]):
    """The parts of a tensor that `dcp.load` is to fill. It calls `check` with the parts that the checkpoint has."""

    check: Callable[[list[Any]], None]


_NO_CALL = Call()
_call = ContextVar("fused_dist_adam_checkpoint_call", default=_NO_CALL)
current = _call.get


@functools.cache
def install() -> None:
    """It raises if torch no longer has, or no longer calls, one of the functions."""
    from torch.distributed.checkpoint import planner_helpers, state_dict, state_dict_saver

    _wrap(state_dict, "_get_optim_state_dict", _getting, "get_optimizer_state_dict", "get_state_dict")
    _wrap(state_dict, "_load_optim_state_dict", _setting, "set_optimizer_state_dict", "set_state_dict")
    _wrap(state_dict_saver, "_save_state_dict", _saving, "save")
    _wrap(planner_helpers, "create_read_items_for_chunk_list", _reading, "_create_read_items")


def _getting(info: Any) -> Call:
    return current()._replace(is_helper=True, is_flat=info.flatten_optimizer_state_dict)


def _setting(state_dict: dict[str, Any]) -> Call:
    return Call(is_helper=True, is_loading=True, is_flat=bool(state_dict) and "state" not in state_dict)


def _saving(process_group: Any, no_dist: bool, use_collectives: bool) -> Call:
    return Call(has_one_writer=use_collectives and (no_dist or dist.get_world_size(process_group) == 1))


def _reading(checkpoint_md: Any, local_chunks: list[Any]) -> Call:
    if isinstance(local_chunks, Chunks):
        local_chunks.check(checkpoint_md.chunks)
    return current()


def _wrap(module: ModuleType, name: str, describe: Callable[..., Call], *callers: str) -> None:
    """`describe` gets those of the function's arguments that it names."""
    function = getattr(module, name)
    signature, wanted = inspect.signature(function), list(inspect.signature(describe).parameters)
    if missing := set(wanted) - signature.parameters.keys():
        raise TypeError(f"{name}() has no argument {min(missing)!r}")
    for caller in (inspect.unwrap(getattr(module, caller)) for caller in callers):
        is_torchs = caller.__module__ == module.__name__  # a framework may have put its own around it
        if is_torchs and name not in caller.__code__.co_names:
            raise TypeError(f"{caller.__name__}() does not call {name}()")

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        token = _call.set(describe(*(bound.arguments[each] for each in wanted)))
        try:
            return function(*args, **kwargs)
        finally:
            _call.reset(token)

    setattr(module, name, wrapper)
