"""The versions of a pickled optimizer.

A pickle names only public classes. Beside torch's `defaults`, `state` and `param_groups`, it has one dict of plain
values under `KEY`. To rename or drop an option, raise `VERSION`, and add a step to `upgrade`.

Up to release 0.1.0, pickles named the modules in which classes happened to live, and held three internal objects.
Up to version 1, the state held each format's own tensors, such as 8-bit codes, and not the values that they stand for.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._platform.torch_private import local_tensor
from ..state import formats

KEY = "fused_dist_adam"
VERSION = 2

_OLD_MODULES = {
    "apex": ("DistributedFusedAdam",),
    "optimizer": ("DistributedFusedAdam",),
    "torch_like": ("Adam", "AdamW", "AdamW8bit"),
    "attachment": ("_Hook",),
    "weights.overlap": ("_Hook",),
    "assembly": ("Recipe",),
    "engine.build": ("Recipe",),
    "groups": ("GroupArguments",),
    "comm.groups": ("GroupArguments",),
    "options": ("Options",),
}


class _StandIn:
    """Receives the attributes of an internal object."""


def register(classes: Mapping[str, type]) -> None:
    """Make the old names lead to `classes`, or else to a stand-in. Call it when the package has been imported.

    A name that is still in use stays as it is. Its class then serves as the stand-in: pickle fills an instance's
    `__dict__` without calling the constructor, and `upgrade` reads only that.
    """
    for path, names in _OLD_MODULES.items():
        module = sys.modules.setdefault(f"fused_dist_adam.{path}", ModuleType(f"fused_dist_adam.{path}"))
        for name in names:
            vars(module).setdefault(name, classes.get(name, _StandIn))


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Return a pickled optimizer's state in the present version."""
    if "_recipe" in state:
        state = _from_unversioned(dict(state))
    if KEY in state and state[KEY]["version"] > VERSION:
        raise ValueError(
            f"this optimizer was pickled in format {state[KEY]['version']}, and this release reads up to {VERSION}; "
            "upgrade fused_dist_adam"
        )
    if KEY in state:
        _replace_refused_options(state)
    if KEY in state and state[KEY]["version"] == 1:
        table = {
            key: _decoded(key, entry) if isinstance(key, Tensor) else entry for key, entry in state["state"].items()
        }
        state = state | {"state": defaultdict(dict, table), KEY: state[KEY] | {"version": 2}}
    return state


def _decoded(param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
    weight, encodings = local_tensor(param).detach(), dict[str, formats.StateFormat]()
    if formats.SCALES in entry:
        scaled = formats.ScaledMoments(entry["exp_avg"].dtype)
        encodings |= {key: scaled for key in formats.MOMENTS if key in entry}
    if formats.CODED_KEYS[0] in entry:
        encodings |= dict.fromkeys(formats.MOMENTS[:2], formats.CodedMoments())
    if formats.REMAINDER in entry:
        encodings[formats.MASTER] = formats.MasterRemainder(entry[formats.REMAINDER].dtype)
    values = {key: value for key, value in entry.items() if key not in formats.ENCODED_KEYS}
    for key, format in encodings.items():
        first = entry[next(iter(format.fields([key])))]
        # The fields are flat, or shaped like the weight. Either way their elements lie in its memory order.
        like = first if first.shape == weight.shape else weight
        order = sorted(range(like.ndim), key=lambda dim: -like.stride()[dim])
        stored = {name: entry[name].as_strided((entry[name].numel(),), (1,)) for name in format.fields([key])}
        flat = torch.empty(weight.numel(), dtype=format.value_dtype, device=first.device)
        weights = weight.permute(order).reshape(-1).to(first.device)
        format.read(key, stored, weights.detach, flat, Tensor.copy_)
        values[key] = flat.as_strided(first.shape, first.stride())
    return values


def _replace_refused_options(state: dict[str, Any]) -> None:
    """Release 0.1.0 took `None` for false, and could round weights for their gather without keeping a master."""
    params = [param for group in state["param_groups"] for param in group["params"]]
    widest = max((param.dtype.itemsize for param in params), default=0)
    for options in (state[KEY]["options"], *state[KEY]["options_by_parameter"].values()):
        for name in options.keys() & {"average_grad_sync", "overlap_grad_sync"}:
            options[name] = bool(options[name])
        wire = options["param_sync_dtype"]
        if options["store_params"] is False and wire is not None and wire.is_floating_point and wire.itemsize < widest:
            options["store_params"] = None


def _from_unversioned(state: dict[str, Any]) -> dict[str, Any]:
    recipe = vars(state.pop("_recipe"))
    options = dict(vars(recipe["options"]))  # those that were added later get their defaults
    choices = {"foreach": None, "fused": None, "capturable": options["capturable"], "differentiable": False}
    for group in (state["defaults"], *state["param_groups"]):
        group.update(choices | group)
    state[KEY] = {
        "version": 1,
        "options": options,
        "options_by_parameter": {row: dict(vars(own)) for row, own in recipe["overrides"].items()},
        "is_presharded": recipe.get("is_presharded", False),
        "contiguous_grad_buffer": state.pop("_offers_grad_buffer", False),
    }
    return state
