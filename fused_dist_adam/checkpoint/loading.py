"""Loading in two steps: `check` may raise and changes nothing, and `apply` cannot fail once it has begun to write."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._platform import checkpoint_calls, torch_private
from ..engine.step import Engine
from ..engine.validate import digest
from ..options import KERNEL_CHOICES
from ..plan.layout import Fragment
from ..rules import RULE_KEY, rule_of
from ..rules.settings import Settings
from ..state.formats import ENCODED_KEYS, MASTER
from ..state.param_info import ParamInfo
from ..state.table import peek
from ..state.tensors import StatePart, decoded
from . import foreign, schema, sharded, slices, tensor_parallel
from .dcp_plans import is_unfilled
from .sharded import MERGE, BoxedTensor
from .values import Entries, TieTable, check_representable, check_sign, saved_keys, write

# A group keeps these and its hyperparameters if the checkpoint lacks them. All else is replaced, as in torch: a
# scheduler's `initial_lr` that stayed behind would set the rate of the next scheduler.
_KEPT = (RULE_KEY, "use_muon", *KERNEL_CHOICES, *schema.MARKS, "param_names")


@dataclass
class Checked:
    settings: list[dict[str, Any]]  # of each group
    entries: Entries
    dropped: list[ParamInfo]  # frozen parameters whose state was lost on the way here
    extras: dict[Any, Any]  # the script's own items of `optimizer.state`
    summaries: dict[int, tuple[float, bytes]]  # of the slices, which differ between the ranks
    stepped: set[int]  # the rows that need state

    def fingerprint(self) -> tuple[int, str]:
        steps = [(row, entry["step"]) for row, entry in self.entries.items() if row not in self.summaries]
        return Settings(self.settings).digest(), digest(steps)


def check(engine: Engine, saved: Mapping[str, Any]) -> Checked:
    foreign.refuse_deepspeed(saved, len(engine.infos))
    groups = engine.domain.groups
    settings, entries, lost, own = schema.unpack(saved, groups, engine.infos)
    for info in lost:
        if info.param.requires_grad:
            raise ValueError(
                f"the checkpoint's state of {info.label} is missing. To start its moments afresh, give it an empty "
                "dict as its entry"
            )
    # Torch's flattening helper puts an empty dict in the place of each value that it does not find.
    entries = {row: entry for row, entry in entries.items() if any(map(_is_given, entry.values()))}
    for index, group in enumerate(groups):
        rule = rule_of(group)
        settings[index] = {key: group[key] for key in group if key in _KEPT + rule.hyperparameters} | settings[index]
        if rule_of(settings[index]) is not rule:
            raise ValueError(
                f"group {index} of the checkpoint has another update rule, {settings[index][RULE_KEY]!r}; build the "
                "optimizer with the groups that saved it"
            )
        rule.validate(settings[index], engine.domain.options)
    for info in engine.infos:
        rule_of(settings[info.group]).check_parameter(info, settings[info.group])
    summaries = {}
    for row, entry in entries.items():
        info = engine.infos[row]
        if not rule_of(settings[info.group]).needs_step:
            entry.setdefault("step", 1)  # torch's Muon counts none, and has an entry only after a step
        settings[info.group] |= foreign.implied_settings(entry)
        entry = entries[row] = _as_values(info, foreign.plain_entry(info, entry))
        is_single = info.is_slice and slices.take_own(info, entry)
        _check_entry(info, entry, settings[info.group])
        if info.is_slice:
            summaries[row] = slices.summary(info, entry, is_single)
    if checkpoint_calls.current().is_helper:  # torch's helpers drop the script's extras, so keep ours
        own = schema.extras_of(engine.domain.state.table)
    extras = {key: _copied(value) for key, value in own.items()}
    stepped = {row for row, entry in entries.items() if entry["step"]}
    return Checked(settings, entries, lost, extras, summaries, stepped)


def apply(engine: Engine, checked: Checked) -> TieTable:
    """Write a checked state dict into the optimizer. It is collective."""
    domain = engine.domain
    filled: dict[int, float] = {}
    for group, settings in zip(domain.groups, checked.settings, strict=True):
        for key in group.keys() - settings.keys() - {"params"}:
            del group[key]
        for key, value in settings.items():
            group[key] = _assigned(filled, group.get(key), value)
    domain.place([engine.infos[row] for row in sorted(checked.stepped)])
    engine.changes.follow_state(domain.state.table)  # the settings decide which moments there are
    ties: TieTable = {}
    table = {}
    for row, entry in checked.entries.items():
        info = engine.infos[row]
        if not info.is_placed:
            continue
        keys = [key for key in saved_keys(domain, info) if key in entry]
        ties |= write(info, {key: fragments_of(info, entry[key]) for key in keys})
        written, live = {info.formats.holding(key) for key in keys}, peek(domain.state.table, info.param)
        kept = {key: live[key] for key in saved_keys(domain, info) if info.formats.holding(key) in written}
        own = {key: _copied(value) for key, value in entry.items() if key not in info.own_keys}
        table[info.param] = {"step": _copied(entry["step"])} | kept | own
    domain.state.adopt(table)  # resets whatever the checkpoint lacks
    schema.replace_extras(domain.state.table, checked.extras)
    return ties


def fragments_of(info: ParamInfo, value: Tensor) -> Callable[[Fragment], Tensor]:
    """A function that cuts a fragment's flat part out of a value in the parameter's shape."""
    if isinstance(value, BoxedTensor):
        return functools.partial(sharded.flat_values, info, value)
    flat = info.flatten(tensor_parallel.local_part(info, value.detach()))
    return lambda fragment: flat[fragment.start : fragment.stop]


def own_parts(info: ParamInfo, values: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Only what this rank stores, flat and by fragment, so that it need not read all of a memory-mapped file."""
    cutters = {key: fragments_of(info, value) for key, value in values.items()}
    for fragment in info.fragments if info.is_placed else [Fragment(0, 0, info.numel, 0)]:
        yield {key: cut(fragment) for key, cut in cutters.items()}


def _is_given(value: object) -> bool:
    return not isinstance(value, Mapping) or bool(value)


def _as_values(info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
    for key in entry.keys() & info.own_keys:
        entry[key] = decoded(entry[key])
        if isinstance(entry[key], StatePart) or key in ENCODED_KEYS:
            raise ValueError(f"the state of {info.label} was taken from optimizer.state; pass optimizer.state_dict()")
        if not _is_given(entry[key]):
            del entry[key]
    return entry


def _check_entry(info: ParamInfo, entry: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key in ("step", *info.rule.moments_of(settings)):
        if key not in entry:
            raise ValueError(
                f"the checkpoint's state of {info.label} has no {key!r}, only {list(entry)}; is this the state of "
                "another kind of optimizer, or saved with another value of amsgrad?"
            )
    if is_unfilled(entry["step"]):
        raise ValueError(
            f"dcp.load has not filled the state of {info.label}, since the checkpoint lacks it, or lacks this rank's "
            "part of it. Was the parameter renamed? To start its moments afresh, give it an empty dict as its entry. "
            f"{MERGE}"
        )
    entry["step"] = step_count(f"the checkpoint's 'step' of {info.label}", entry["step"])
    for key in (*info.rule.moments, MASTER):
        if key in entry:
            label = f"the checkpoint's {key!r} of {info.label}"
            _check_tensor(info, label, entry[key])
            check_sign(info.rule, key, label, _stored_parts(info, entry[key]))
    if info.formats.moments.may_refuse:
        check_representable(info, own_parts(info, {key: entry[key] for key in info.rule.moments_of(settings)}))
    if MASTER in entry and not any(map(torch.count_nonzero, _stored_parts(info, entry[MASTER]))):
        del entry[MASTER]  # from a new optimizer or a checkpoint without one: the master is the model's weight


def _stored_parts(info: ParamInfo, value: Tensor) -> Iterable[Tensor]:
    if isinstance(value, BoxedTensor):
        return value.boxes.values()
    return (part["value"] for part in own_parts(info, {"value": value}))


def step_count(label: str, value: object) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = torch_private.local_tensor(value).item()
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{label} is {value!r}, which is not a count")
    return float(value)


def _check_tensor(info: ParamInfo, label: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{label} is a {type(value).__name__}, not a tensor")
    if value.shape != info.param.shape:
        raise ValueError(
            f"{label} has shape {list(value.shape)}, and the parameter {list(info.param.shape)}; is this the state of "
            "another model, or of another order of parameters?"
        )
    if not value.is_floating_point() or value.is_meta or value.layout != torch.strided:
        raise ValueError(f"{label} must hold dense floats, but is {value.dtype}, {value.layout}, on {value.device}")
    tensor_parallel.origin(info)
    param: Any = info.param
    if isinstance(value, BoxedTensor):
        if value.boxes and value.is_out_of_date() and not value.was_filled:
            raise ValueError(f"{label} cannot be loaded: {sharded.OUT_OF_DATE}")
        fits = sharded.fits(info, value)
    elif torch_private.is_dtensor(value):
        spread: Any = value
        fits = info.is_dtensor and (spread.device_mesh, spread.placements) == (param.device_mesh, param.placements)
    else:
        fits = True
    if not fits:
        raise ValueError(
            f"{label} is a part that was cut for another rank or layout. Fill this optimizer's own "
            "state_dict(sharded=True) with torch.distributed.checkpoint.load, or pass whole tensors"
        )


def _assigned(filled: dict[int, float], current: Any, value: Any) -> Any:
    """A setting that is a tensor stays that tensor, which a CUDA graph or the script may hold."""
    if isinstance(current, Tensor) and current.is_floating_point() and current.numel() == 1 and _is_number(value):
        was_taken = filled.setdefault(id(current), float(value)) != float(value)  # groups can share one tensor
        return (current.clone() if was_taken else current).fill_(float(value))
    if isinstance(current, tuple | list) and isinstance(value, tuple | list) and len(current) == len(value):
        return (tuple if isinstance(value, tuple) else list)(map(functools.partial(_assigned, filled), current, value))
    return value


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
