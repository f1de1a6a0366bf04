"""What a script keeps in `optimizer.state` under keys that are no parameters, such as `state["samples"] = 30`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._platform import checkpoint_calls
from ..errors import warn_caller
from ..rules import RULES


def of(table: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if not isinstance(key, Tensor)}


def is_extra(key: object, value: object, parameter_keys: Collection[str]) -> bool:
    """Whether an item of a checkpoint's "state" is one. The state of a parameter that we lack must not pass for one."""
    has_moments = isinstance(value, Mapping) and any(rule.moments[0] in value for rule in RULES.values())
    return not (has_moments or str(key).isdigit() or str(key) in parameter_keys)


def save(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Put them beside the parameters' entries, where torch has them."""
    if not (found := of(optimizer.state)):
        return
    if checkpoint_calls.current().is_helper:
        warn_caller(
            f"optimizer.state[{next(iter(found))!r}] is not saved, since torch's get_optimizer_state_dict fails on a "
            "key that is no parameter. Keep the value in a parameter group, or call optimizer.state_dict()"
        )
        return
    parameter_keys = {str(key) for group in state_dict["param_groups"] for key in group["params"]}
    for key, value in found.items():
        if is_extra(key, value, parameter_keys):
            state_dict["state"][key] = value
        else:
            warn_caller(
                f"optimizer.state[{key!r}] is not saved, since a checkpoint could not tell it from a parameter's "
                "state. Use a key that is neither a number nor a parameter's name, and a value without a moment's key"
            )


def replace(table: dict[Any, Any], extras: Mapping[Any, Any]) -> None:
    """Through `dict`'s own methods, since `table` would take any other change for an edit by the script."""
    for key in of(table):
        dict.__delitem__(table, key)
    dict.update(table, extras)
