"""Our part in the plans of `torch.distributed.checkpoint`: what it may miss, what it must not, and what it has done.

`dcp` sees only a flat dict, with keys such as `optimizer.state.0.exp_avg`. A load asks the checkpoint for exactly those
keys, and a save keeps one rank's value of each. We recognize our groups by `schema.VERSION_KEY`, which survives however
a framework rearranges or copies the dict, and our parameters through their groups.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._platform import checkpoint_calls, torch_private
from ..options import KERNEL_CHOICES
from ..rules import RULE_KEY, RULES
from ..runtime.coordinator import members
from ..runtime.readings import sum_of
from ..state.formats import MASTER
from ..state.param_info import ParamInfo
from .schema import GROUPS_KEY, MARKS, VERSION_KEY
from .sharded import BoxedTensor
from .slices import DIFFER_KEY, are_joined
from .values import Entries

_UNFILLED = -(2.0**20)  # as a step count: the entry does not hold a state, and cannot be loaded or saved
# Keys of our groups that torch's optimizers or our earlier releases do not save. Without them a group keeps its own.
_OPTIONAL = (*MARKS, DIFFER_KEY, *KERNEL_CHOICES, RULE_KEY, "param_names")
_OPTIONAL += ("bias_correction", "decoupled_weight_decay", "row_splits", "extra_dims")
_SUMS = 61  # a prime, so that each takes elements from all rows and columns
_DRIFT = 0.1  # how far two copies of a moment may differ; tensor-parallel ranks need not compute the same bits


class _Stage(enum.Enum):
    IDLE = ""
    FILLED = None  # `dcp.load` has written the state itself, which is all that it would do for torch's optimizers
    WAITING = (
        "dcp.load has filled a sharded state dict that holds decoded copies, so they have not reached the optimizer. "
        "Pass that dict to optimizer.load_state_dict()"
    )
    BROKEN = (
        "dcp.load failed or left gaps, or load_state_dict() refused its result, so the optimizer's state may be part "
        "old and part new. Load a checkpoint again, with dcp.load and then optimizer.load_state_dict()"
    )


class Filling:
    """How far `dcp.load` has got with one optimizer. A sharded dict is partly a view, so it writes the live state."""

    def __init__(self) -> None:
        self.stage = _Stage.IDLE

    def lend(
        self, infos: Sequence[ParamInfo], entries: Entries, packed: Mapping[str, Any], named_slices: set[int]
    ) -> None:
        """`packed` is a sharded dict of `entries`. While the state is unsound, it serves only to be filled."""
        for row, (name, entry) in zip(entries, packed["state"].items(), strict=True):
            is_view = all(infos[row].formats.holding(key).is_plain for key in entry)
            if self.stage.value:
                _mark_as_unfilled(entry["step"])
                is_view = False
            _lent[entry["step"]] = _Lent(self, is_view, name, None if row in named_slices else row)

    def check(self) -> None:
        if self.stage.value:
            raise RuntimeError(self.stage.value)

    def begin_loading(self) -> None:
        self.stage = _Stage.IDLE if self.stage is _Stage.IDLE else _Stage.BROKEN

    def end_loading(self) -> None:
        self.stage = _Stage.IDLE

    after_step = end_loading


class _Lent(NamedTuple):
    filling: Filling
    is_view: bool  # the whole entry is the live state
    key: str | int  # of the entry
    # Its key in torch's optimizers, even if the parameters have names. None for a slice that has a name of its own.
    position: int | None


_lent = WeakIdKeyDictionary()  # a `_Lent` for the step count of each entry of a sharded dict


class _Load:
    def __init__(self, wanted: Mapping[str, Any], saved: Collection[str], is_strict: bool) -> None:
        self.keys: dict[str, str | None] = {}
        self._wanted = wanted
        self._lent: list[_Lent] = []
        self._unfilled: list[Tensor] = []  # step counts
        self._uncounted: list[Tensor] = []  # likewise
        self._masters: list[Tensor] = []
        for group in _groups(wanted):
            self.keys |= {group + key: None for key in _OPTIONAL if group + key not in saved}
            root = group.rpartition("param_groups.")[0]
            steps = (wanted.get(f"{root}state.{key}.step") for key in wanted.get(group + "params", ()))
            if any(isinstance(step, Tensor) and step in _lent and _lent[step].position is None for step in steps):
                self.keys |= dict.fromkeys((group + "params", group + "param_names"))  # they are one rank's
            if group + "params" not in wanted:  # flattened, so that pipeline stages may be cut anew
                self.keys[group + GROUPS_KEY] = None
        for prefix, entry in _entries(wanted).items():
            self._plan_entry(prefix, entry, saved, is_strict)

    def _plan_entry(self, prefix: str, entry: Mapping[str, Any], saved: Collection[str], is_strict: bool) -> None:
        lent, source = _lent.get(entry["step"]), prefix
        if lent is not None:
            self._lent.append(lent)
            root = prefix.removesuffix(f"state.{lent.key}.")
            by_position = f"{root}state.{lent.position}."
            is_free = f"{root}param_groups.0.params" in self._wanted and by_position + "step" not in self._wanted
            if is_free and prefix + "step" not in saved and any(by_position + key in saved for key in entry):
                source = by_position
        self.keys |= {prefix + key: source + key for key in entry}
        is_whole = True
        for key in [key for key in entry if source + key not in saved]:
            if isinstance(entry[key], BoxedTensor) and not entry[key].boxes:
                self.keys[prefix + key] = None  # with `use_collectives=False`, a rank sees only what it has saved
            elif key == MASTER:  # the weights were fp32, or had no master
                self.keys[prefix + key] = None
                self._masters.append(entry[key])
            elif key == "step" and any(not rule.needs_step and rule.moments[0] in entry for rule in RULES.values()):
                self.keys[prefix + key] = None
                self._uncounted.append(entry[key])
            elif key == "step" or _is_moment(key):
                is_whole = False
        if not is_whole and not is_strict:
            self._unfilled.append(entry["step"])

    def end(self, has_failed: bool) -> None:
        if not has_failed:
            for count in (count for step in self._uncounted for count in _counts(step)):
                count.fill_(1)
            for master in self._masters:
                master.zero_()  # as in a new optimizer's dict: the master is the model's weight
        for step in self._unfilled:
            _mark_as_unfilled(step)
        for filling in {lent.filling for lent in self._lent}:
            is_live = all(lent.is_view for lent in self._lent if lent.filling is filling)
            if has_failed or self._unfilled:
                filling.stage = _Stage.BROKEN
            else:
                filling.stage = _Stage.FILLED if is_live and not filling.stage.value else _Stage.WAITING


class _Plans:
    def load(self, wanted: Mapping[str, Any], saved: Collection[str], is_strict: bool) -> _Load:
        return _Load(wanted, saved, is_strict)

    def describe(self, saving: Mapping[str, Any]) -> dict[str, tuple[Any, list[float]]]:
        """What must be equal, and what must be close: of step counts, first moments and the weights of experts."""
        descriptions: dict[str, tuple[Any, list[float]]] = {key: (sum_of(saving[key]), []) for key in _experts(saving)}
        for prefix, entry in _entries(saving).items():
            if is_unfilled(step := entry["step"]):
                raise RuntimeError(_Stage.BROKEN.value)
            if type(step) is Tensor:
                descriptions[prefix + "step"] = step.tolist(), []
            for key in entry.keys() & {rule.moments[0] for rule in RULES.values()}:
                moment = entry[key]
                part = moment.boxes.get((0,) * moment.ndim) if isinstance(moment, BoxedTensor) else moment
                if isinstance(part, Tensor) and (part := torch_private.local_tensor(part)).numel():
                    descriptions[prefix + key] = (tuple(moment.shape), tuple(part.shape)), _sums(part)
        return descriptions

    def compare(self, key: str, first: tuple[Any, list[float]], second: tuple[Any, list[float]]) -> None:
        if first[0] != second[0] or math.dist(first[1], second[1]) > _DRIFT * math.hypot(*first[1]):
            raise ValueError(
                f"two ranks are saving different values under the key {key!r}, and dcp would keep only one. Give "
                "pipeline stages and experts names that differ, and the optimizer named parameters; or give each part "
                'its own key, as in {f"model{part}": ...}. If this is the state of experts of one DTensor that have '
                "taken different numbers of steps, pass state_dict(sharded=False) to torch.save, not to dcp"
            )


def _sums(tensor: Tensor) -> list[float]:
    """Every element counts in one of them. Those of two tensors are about as far apart as the tensors are."""
    flat = tensor.detach().reshape(-1)
    whole = len(flat) - len(flat) % _SUMS
    sums = flat[:whole].view(-1, _SUMS).sum(0, dtype=torch.float32)
    return [*sums.nan_to_num().tolist(), *flat[whole:].nan_to_num().tolist()]


def _experts(flat: Mapping[str, Any]) -> Iterator[str]:
    """The keys of plain tensors that look like a slice's weight. They may be copies, under any prefix."""
    infos = [info for member in members() for info in member.domain.infos if are_joined(info) and info.numel]
    looks = {((info.slice_names[info.home.index].in_model or "").rpartition(".")[2], info.shape) for info in infos}
    for key, value in flat.items() if looks else ():
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point() and value.itemsize > 1
        if is_plain and (key.rpartition(".")[2], value.shape) in looks:
            yield key


def _counts(step: Any) -> list[Any]:
    """The step count of a slice is a part of a longer tensor; see Note [Joined slices] in slices.py."""
    return list(step.boxes.values()) if isinstance(step, BoxedTensor) else [step]


def is_unfilled(step: object) -> bool:
    return any(type(count) is Tensor and not count.is_meta and (count == _UNFILLED).any() for count in _counts(step))


def _mark_as_unfilled(step: Tensor) -> None:
    """The tensor gets new memory, which leaves the live count alone."""
    for count in _counts(step):
        count.data = torch.full_like(count, _UNFILLED)


def _groups(flat: Mapping[str, Any]) -> Iterator[str]:
    """What the keys of each of our groups start with. In a flattened dict, each parameter has a group of its own."""
    marks = (key for key, value in flat.items() if type(value) is int)  # `dcp_to_torch` asks with placeholders
    return (key.removesuffix(VERSION_KEY) for key in marks if key.endswith(f".{VERSION_KEY}"))


def _entries(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The entries of our parameters, by what their keys start with."""
    prefixes = [key.removesuffix("step") for key, value in flat.items() if isinstance(value, Tensor) and value in _lent]
    for group in _groups(flat):
        root, _, name = group[:-1].rpartition("param_groups.")
        prefixes += [f"{root}state.{key}." for key in flat.get(group + "params", [name])]
    entries: dict[str, dict[str, Any]] = {key: {} for key in prefixes if isinstance(flat.get(key + "step"), Tensor)}
    for key, value in flat.items() if entries else ():
        prefix, _, name = key.rpartition(".")
        entries.get(f"{prefix}.", {})[name] = value
    return entries


def _is_moment(key: str) -> bool:
    return any(key in rule.moments for rule in RULES.values())


checkpoint_calls.plans = _Plans()
