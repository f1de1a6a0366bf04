"""How a checkpoint holds the slices of a plain parameter, such as experts. See Note [Slices] in state/home.py.

Note [Joined slices]
--------------------
The ranks' slices stand under one key, so they are saved as one tensor: joined along dimension 0 in the order of
`home.index`, as a DTensor with `Shard(0)` would be. A slice without dimensions counts as one row. `step` has a count
for each slice, since one may have gone without a gradient. Only if each slice has a name of its own, and the keys of a
sharded dict are those names, is each saved as an ordinary parameter.

The slices of a DTensor already have their places in the whole tensor; see tensor_parallel.py.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..domain import Domain
from ..errors import SharedError
from ..runtime.readings import sum_of
from ..state.param_info import ParamInfo
from .meeting import Together, distinct
from .sharded import BoxedTensor
from .values import Entries, fingerprint

DIFFER_KEY = "fused_dist_adam_experts_differ"  # in each group of plain experts, as of the last save in the whole form
_WAYS_OUT = (
    "Give each rank's part a name of its own, pass named parameters, and save state_dict(sharded=True); or give them "
    "to a second optimizer with that process_group, and save it under a key for each part"
)


def are_joined(info: ParamInfo) -> bool:
    return info.is_slice and not info.is_dtensor


def shape_of_all(info: ParamInfo) -> torch.Size | None:
    """That of the joined tensor, or None if the slices cannot be joined."""
    shapes = [shape or (1,) for shape in info.slice_shapes]
    if len({shape[1:] for shape in shapes}) > 1:
        return None
    return torch.Size((sum(shape[0] for shape in shapes), *shapes[0][1:]))


def joined_shape(info: ParamInfo) -> torch.Size:
    if (shape := shape_of_all(info)) is None:
        raise ValueError(
            f"the ranks hold {info.label} in the shapes {[list(each) for each in info.slice_shapes]}, which differ in "
            f"more than the first dimension, so this form of checkpoint cannot hold them all. {_WAYS_OUT}"
        )
    return shape


def part_of(info: ParamInfo, joined: Tensor, index: int) -> Tensor:
    """A view of one slice."""
    shape = info.slice_shapes[index]
    return joined[_first_row(info, index) : _first_row(info, index + 1)].reshape(shape)


def join_sharded(infos: Sequence[ParamInfo], entries: Entries, names: str | None) -> set[int]:
    """Place the slices' boxes in the joined tensors. Returns the rows that instead stand under names of their own.

    `names` is the field of `Names` that gives the dict's keys, unless they are positions.
    """
    named = set()
    for info in (infos[row] for row in entries if are_joined(infos[row])):
        keys = [getattr(each, names) for each in info.slice_names] if names else []
        if len(set(keys)) == info.home.count:
            named.add(info.row)
            continue
        if len(set(keys)) > 1:
            raise ValueError(f"only some of the ranks' parts of {info.label} share a name: {keys}. {_WAYS_OUT}")
        entry, shape, first = entries[info.row], joined_shape(info), _first_row(info, info.home.index)
        step = entry.pop("step")
        for key, value in entry.items():
            is_boxed = isinstance(value, BoxedTensor)  # and otherwise empty
            value = value if is_boxed else BoxedTensor(value.shape, value.dtype, value.device, {}, True)
            boxes = {
                (first + sum(start[:1]), *start[1:]): box if start else box[None] for start, box in value.boxes.items()
            }
            entry[key] = value.with_boxes(shape, boxes) if shape.numel() else torch.zeros(shape, dtype=value.dtype)
        counts = BoxedTensor([info.home.count], step.dtype, step.device, {(info.home.index,): step[None]}, True)
        entries[info.row] = {"step": counts} | entry
    return named


def take_own(info: ParamInfo, entry: dict[str, Any]) -> bool:
    """Leave only this rank's slice in a loaded entry. Returns whether it was a plain one of just one slice already."""
    step, index = entry.get("step"), info.home.index
    if isinstance(step, BoxedTensor):
        entry["step"] = step.boxes.get((index,))
    elif isinstance(step, Tensor) and step.shape == (info.home.count,):
        entry["step"] = step[index]
    elif isinstance(step, Tensor) and step.ndim == 1 and len(step.unique()) == 1:  # they were cut otherwise
        entry["step"] = step[0]
    if info.is_dtensor:
        return False
    moment = entry.get(info.rule.moments[0])
    if isinstance(moment, Tensor) and moment.shape == info.shape and not (isinstance(step, Tensor) and step.ndim):
        return not isinstance(moment, BoxedTensor)
    shape, first = shape_of_all(info), _first_row(info, index)
    for key in (entry.keys() & info.own_keys) - {"step"}:
        if not isinstance(value := entry[key], Tensor):
            continue
        if value.shape != shape:
            raise ValueError(
                f"the checkpoint's {key!r} of {info.label} has shape {list(value.shape)}, but the ranks hold parts of "
                f"shapes {[list(each) for each in info.slice_shapes]}. Resume with the same split of the experts"
            )
        if isinstance(value, BoxedTensor):
            boxes = {(start[0] - first, *start[1:]): box for start, box in value.boxes.items()}
            boxes = boxes if info.shape else {start[1:]: box[0] for start, box in boxes.items()}
            entry[key] = value.with_boxes(info.shape, boxes)
        else:
            entry[key] = part_of(info, value, index)
    return False


def summary(info: ParamInfo, entry: Mapping[str, Any], is_single: bool) -> tuple[float, bytes]:
    """What `compare_ranks` needs of an entry that `take_own` has seen."""
    moment = entry[info.rule.moments[0]]
    return entry["step"], fingerprint(moment) if is_single and moment.count_nonzero() else b""


def compare_ranks(domain: Domain, summaries: Mapping[int, tuple[float, bytes]]) -> set[int]:
    """Refuse checkpoints that do not go together. Returns the rows of which any slice has stepped. It is collective."""
    if not domain.rows_of_slices:
        return set()
    own = [(home.index, [summaries.get(row, (0, b"")) for row in rows]) for home, rows in domain.rows_of_slices.items()]
    of_ranks, stepped = domain.topology.gather_objects(own), set()
    for place, rows in enumerate(domain.rows_of_slices.values()):
        of_slices: dict[int, list[tuple[float, bytes]]] = {}
        for index, found in (each[place] for each in of_ranks):
            if of_slices.setdefault(index, found) != found:
                raise ValueError(
                    f"ranks that hold the same values of {domain.infos[rows[0]].label} were given different state for "
                    "it or for its neighbours; load the same checkpoint on all of them"
                )
            stepped |= {row for row, (step, _) in zip(rows, found, strict=True) if step}
        singles = [tuple(found) for found in of_slices.values() if any(mark for _, mark in found)]
        if len(set(singles)) < len(singles):
            raise ValueError(
                f"ranks that hold different values of {domain.infos[rows[0]].label} were given the same state for it, "
                "which is one rank's. Load on each rank the file that a rank with its experts saved. If they are meant "
                f"to be equal, repeat each moment {len(of_slices)} times along dimension 0"
            )
    return stepped


def note_whether_weights_differ(ranks: Together) -> None:
    """Call it for each save in the whole form. See `check_weights_differ`."""
    domain = ranks.engine.domain
    for index in groups_with_experts(domain.infos):
        domain.groups[index][DIFFER_KEY] = len(distinct(_checksums(domain, index), ranks.groups, ranks.device)) > 1


def check_weights_differ(domain: Domain) -> None:
    """Refuse experts that differed at the save, and are all equal after the load. It is collective.

    The whole form has the state of all experts, but the `model.state_dict()` beside it may be that of one rank.
    """
    for index in (index for index in groups_with_experts(domain.infos) if domain.groups[index].get(DIFFER_KEY)):
        if len(set(domain.topology.gather_objects(_checksums(domain, index)))) == 1:
            raise SharedError(
                f"the experts of group {index} differed at the save, but all ranks now have the same, as from one "
                'rank\'s model.state_dict(). Save and load the model for each part, as in a file f"model{part}.pt". To '
                f"go on with copies, set optimizer.param_groups[{index}][{DIFFER_KEY!r}] = False"
            )


def groups_with_experts(infos: Iterable[ParamInfo]) -> list[int]:
    return sorted({info.group for info in infos if are_joined(info) and info.home.is_reduced})


def _checksums(domain: Domain, group: int) -> tuple[int, ...]:
    return tuple(sum_of(info.param) for info in domain.infos if info.group == group and are_joined(info))


def _first_row(info: ParamInfo, index: int) -> int:
    return sum(shape[0] if shape else 1 for shape in info.slice_shapes[:index])
