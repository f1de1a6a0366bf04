"""The layout of a state dict: writing ours, and matching ours, torch's or Apex's to the optimizer's parameters."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy
from torch import Tensor
from torch.optim import Optimizer

from .._platform import checkpoint_calls
from ..options import KERNEL_CHOICES
from ..rules import RULES
from ..state.formats import MASTER
from ..state.param_info import ParamInfo
from .values import Entries

VERSION = 1
# These are kept in the groups, since torch's checkpoint helpers drop every other part of the dict. The live groups have
# them too, since frameworks pass on only the keys that they find there.
VERSION_KEY = "fused_dist_adam_format"
GROUPS_KEY = "fused_dist_adam_groups"  # `dcp.load` reads only as many groups as it is given
STATELESS_KEY = "fused_dist_adam_stateless"  # a string, since those helpers merge lists item by item
MARKS = (VERSION_KEY, GROUPS_KEY, STATELESS_KEY)

_NOT_SETTINGS = ("params", "param_names", *MARKS, *KERNEL_CHOICES)
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")

Groups = Sequence[Mapping[str, Any]]


def mark(groups: Sequence[dict[str, Any]]) -> None:
    for group in groups:
        group.update({VERSION_KEY: VERSION, GROUPS_KEY: len(groups), STATELESS_KEY: group.get(STATELESS_KEY, "")})


def has_names(infos: Sequence[ParamInfo]) -> bool:
    return bool(_names(infos))


def pack(
    groups: Sequence[dict[str, Any]],
    infos: Sequence[ParamInfo],
    entries: Entries,
    by_name: bool,
    dropped: Collection[ParamInfo],
) -> dict[str, Any]:
    """`dropped` are parameters that have no entry although they were trained."""
    keys: Sequence[Any] = _bare_names(infos) if by_name else range(len(infos))
    mark(groups)
    packed = []
    for index, group in enumerate(groups):
        members = [info for info in infos if info.group == index]
        stateless = [place for place, info in enumerate(members) if info.row not in entries and info not in dropped]
        group[STATELESS_KEY] = " ".join(map(str, stateless))
        packed.append({key: _plain(value) for key, value in group.items() if key != "params"})
        packed[-1]["params"] = [keys[info.row] for info in members]
    return {"state": {keys[row]: entry for row, entry in entries.items()}, "param_groups": packed}


def unpack(
    saved: Mapping[str, Any], groups: Groups, infos: Sequence[ParamInfo]
) -> tuple[list[dict[str, Any]], Entries, list[ParamInfo], dict[Any, Any]]:
    """Return the groups' settings, the parameters' entries, those whose entry has gone missing, and the extras."""
    (state, extras), saved_groups = _state_of(saved), saved["param_groups"]
    for count in (len(saved_groups), *(max(group.get(GROUPS_KEY, 0), len(groups)) for group in saved_groups)):
        if count != len(groups):
            raise ValueError(
                f"the checkpoint has {count} parameter groups and the optimizer {len(groups)}; build the same groups, "
                "and add any with add_param_group(), before loading. If you have taken a group out of the checkpoint "
                f"on purpose, delete the key {GROUPS_KEY!r} from the others"
            )
    keys = _match(state, saved_groups, groups, infos)
    if strays := state.keys() - set(keys):
        raise ValueError(f"the checkpoint has state for {min(strays)!r}, which is none of the optimizer's parameters")
    stateless = {str(key) for group in saved_groups for key in _at(group["params"], group.get(STATELESS_KEY, ""))}
    entries, lost = {}, []
    for info, key in zip(infos, keys, strict=True):
        group = saved_groups[info.group]
        if key in state:
            if not isinstance(state[key], Mapping):
                raise ValueError(f"the checkpoint's state of {info.label} is a {type(state[key]).__name__}, not a dict")
            entries[info.row] = dict(state[key])
        elif (VERSION_KEY in group and key not in stateless) or "format" in saved:
            lost.append(info)  # torch, in contrast, has no entry until a parameter gets a gradient
    settings = [{key: copy.deepcopy(group[key]) for key in group if key not in _NOT_SETTINGS} for group in saved_groups]
    for index, group in enumerate(saved_groups):
        members = [info for info in infos if info.group == index]
        if _counts_steps(group, state):
            step = settings[index].pop("step")
            for info in members:
                if entries.get(info.row):
                    entries[info.row]["step"] = step
        # Names that the optimizer was built with stay, since the checkpoint may list them in another order.
        names = group.get("param_names")
        if isinstance(names, list | tuple) and len(names) == len(members) and not any(info.name for info in infos):
            settings[index]["param_names"] = list(names)
    return settings, entries, lost, extras


def _counts_steps(group: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Whether a saved group has one step count for all its parameters, as those of Apex's `FusedAdam` do."""
    entries = (state.get(str(key)) for key in group["params"])
    has_own_counts = any(isinstance(entry, Mapping) and "step" in entry for entry in entries)
    return "step" in group and VERSION_KEY not in group and not has_own_counts


def _at(keys: Sequence[Any], places: str) -> list[Any]:
    wanted = set(places.split())
    return [key for place, key in enumerate(keys) if str(place) in wanted]


def _state_of(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The entries in our form, and the script's extras. The entries' keys are strings, as `dcp` may have left them."""
    state, groups = saved.get("state"), saved.get("param_groups")
    is_ours = isinstance(groups, Sequence) and any(isinstance(each, Mapping) and VERSION_KEY in each for each in groups)
    has_buckets = isinstance(state, Mapping) and "buckets" in state and not is_ours
    if "gathered_states" in saved or saved.get("format") == 1 or has_buckets:
        raise ValueError(
            "this is Apex's format 1, which holds Apex's own buckets. Load it with Apex on the same number of ranks, "
            "and save state_dict(state_dict_format=2)"
        )
    if saved.get("format", 2) != 2:
        raise ValueError(f"the checkpoint has format {saved['format']!r}, and of Apex's formats only 2 is known")
    if not isinstance(state, Mapping) or not isinstance(groups, Sequence):
        raise ValueError(
            f'expected a state dict with "state" and "param_groups", but its keys are {list(saved)[:5]}; pass what '
            "optimizer.state_dict() returned"
        )
    for index, group in enumerate(groups):
        if not isinstance(group, Mapping) or not isinstance(group.get("params"), Sequence):
            raise ValueError(f'group {index} of the checkpoint has no list of "params"')
        # Of torch's optimizers, only Adam and AdamW have both keys. Apex's LAMB and NovoGrad name their moments alike.
        if not is_ours and (("foreach" in group and "amsgrad" not in group) or "grad_averaging" in group):
            raise ValueError(
                f"this is the state of another kind of optimizer than Adam or Muon: group {index} has {list(group)}"
            )
        if group.get(VERSION_KEY, VERSION) not in range(1, VERSION + 1):
            raise ValueError(
                f"the checkpoint has format {group[VERSION_KEY]!r}, and this release reads up to {VERSION}; upgrade "
                "fused_dist_adam"
            )
    if "format" not in saved:
        listed = {str(key) for group in groups for key in group["params"]}
        extras = {key: value for key, value in state.items() if _is_extra(key, value, listed)}
        entries: dict[str, Any] = {}
        for key in (key for key in state if key not in extras):
            # `dcp.load` fills the tensors under 0 in place, and puts other values under a new key "0".
            entries[str(key)] = {**entries[str(key)], **state[key]} if str(key) in entries else state[key]
        return entries, extras
    if "step" not in state:
        raise ValueError('the checkpoint is in Apex\'s format 2, but its state has no "step"')
    return {str(key): _from_apex(entry, state["step"]) for key, entry in state.items() if key != "step"}, {}


def _from_apex(entry: Any, step: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    return {"step": step} | {MASTER if key == "param" else key: value for key, value in entry.items()}


def _match(state: Mapping[str, Any], saved_groups: Groups, groups: Groups, infos: Sequence[ParamInfo]) -> list[str]:
    """Return the key of each parameter: by name if both sides have names, and otherwise by position."""
    names = _names(infos)
    keys = [key for group in saved_groups for key in group["params"]]
    group_of = {str(key): index for index, group in enumerate(saved_groups) for key in group["params"]}
    are_names = all(isinstance(key, str) for key in keys)
    if are_names and state and (own := [form for form in (_bare_names(infos), names) if state.keys() <= set(form)]):
        matched = own[0]
    else:
        for index, (saved, group) in enumerate(zip(saved_groups, groups, strict=True)):
            if len(saved["params"]) != len(group["params"]):
                raise ValueError(
                    f"group {index} has {len(saved['params'])} parameters in the checkpoint and {len(group['params'])} "
                    "in the optimizer; is this the state of another model?"
                )
        if len(group_of) != len(keys):
            raise ValueError("the checkpoint's groups list one parameter twice")
        matched = list(map(str, keys))
        saved_names = [name for group in saved_groups for name in group.get("param_names", ())]
        if state and not are_names and state.keys() <= set(_bare_names(infos)) - set(matched):
            # `dcp.load` has filled our names from a checkpoint's positions; see dcp_plans.py.
            matched = _bare_names(infos)
            if len(saved_names) == len(keys):
                _by_name(infos, saved_names, matched, may_reorder=False)
        elif names and are_names and sorted(map(bare_name, keys)) == sorted(map(bare_name, names)):
            matched = _by_name(infos, keys, matched)
        elif names and len(saved_names) == len(keys):
            # Torch's helpers, whose keys are the model's own names, reorder "params" and leave "param_names".
            matched = _by_name(infos, saved_names, matched, may_reorder=not are_names)
    for info, key in zip(infos, matched, strict=True):
        if group_of.get(key, info.group) != info.group:
            raise ValueError(
                f"{info.label} is in group {group_of[key]} of the checkpoint and in group {info.group} of the "
                "optimizer; build the same groups"
            )
    return matched


def _by_name(
    infos: Sequence[ParamInfo], saved_names: Sequence[str], keys: list[str], may_reorder: bool = True
) -> list[str]:
    ours, theirs = [bare_name(info.name) for info in infos], [bare_name(name) for name in saved_names]
    # The rank that saved may have held another slice, under another name.
    aliases = {bare_name(each.given): bare_name(info.name) for info in infos for each in info.slice_names}
    theirs = [name if name in own else aliases.get(name, name) for own in [set(ours)] for name in theirs]
    key_of = dict(zip(theirs, keys, strict=True))
    if ours == theirs:
        return keys
    for info, name, other in zip(infos, ours, theirs, strict=True):
        if name not in key_of or (name != other and not (may_reorder and len(set(ours)) == len(ours))):
            raise ValueError(
                f"the checkpoint has no {info.label} in its place, but {other!r}; is this the state of another model? "
                "If the parameters were only renamed, build the optimizer without names, to match them by position"
            )
    return [key_of[name] for name in ours]


def bare_name(name: str | None) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


def _names(infos: Sequence[ParamInfo]) -> list[str]:
    """The parameters' names, if they tell them apart."""
    names = [info.name for info in infos if info.name]
    return names if len(set(names)) == len(infos) else []


def _bare_names(infos: Sequence[ParamInfo]) -> list[str]:
    """Without what wrappers add, if they are still distinct then, since `dcp.load` matches keys literally."""
    names = _names(infos)
    bare = [bare_name(name) for name in names]
    return bare if len(set(bare) - {""}) == len(names) else names


def _plain(value: Any) -> Any:
    """A copy that `torch.load(weights_only=True)` accepts, where a config library or numpy supplied the value."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, numpy.generic | numpy.ndarray):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return copy.deepcopy(value)


def extras_of(table: Mapping[Any, Any]) -> dict[Any, Any]:
    """What a script keeps in `optimizer.state` under keys that are no parameters, such as `state["samples"] = 30`."""
    return {key: value for key, value in table.items() if not isinstance(key, Tensor)}


def _is_extra(key: object, value: object, parameter_keys: Collection[str]) -> bool:
    """Whether an item of a checkpoint's "state" is an extra, and not the state of some parameter, even one we lack."""
    has_moments = isinstance(value, Mapping) and any(rule.moments[0] in value for rule in RULES.values())
    return not (has_moments or str(key).isdigit() or str(key) in parameter_keys)


def save_extras(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Put the extras beside the parameters' entries, where torch has them."""
    if not (found := extras_of(optimizer.state)):
        return
    if checkpoint_calls.current().is_loading:  # torch's helper only wants to see the layout
        return
    if checkpoint_calls.current().is_helper:
        raise ValueError(
            f"optimizer.state[{next(iter(found))!r}] cannot be saved, since torch's get_optimizer_state_dict fails on "
            "a key that is no parameter. Keep the value in a parameter group, or call optimizer.state_dict()"
        )
    parameter_keys = {str(key) for group in state_dict["param_groups"] for key in group["params"]}
    for key, value in found.items():
        if not _is_extra(key, value, parameter_keys):
            raise ValueError(
                f"optimizer.state[{key!r}] cannot be saved, since a checkpoint could not tell it from a parameter's "
                "state. Use a key that is neither a number nor a parameter's name, and a value without a moment's key"
            )
        state_dict["state"][key] = value


def replace_extras(table: dict[Any, Any], extras: Mapping[Any, Any]) -> None:
    """Through `dict`'s own methods, since `table` would take any other change for an edit by the script."""
    for key in extras_of(table):
        dict.__delitem__(table, key)
    dict.update(table, extras)
