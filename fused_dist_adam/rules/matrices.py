"""The matrices that Muon sees in a parameter: usually one, but several in a fused projection or a stack of experts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._platform import fsdp, torch_private
from ..state.param_info import ParamInfo

EXTRA_DIMS = (None, "batch", "flatten")


class Block(NamedTuple):
    """One matrix, which is a run of the flat parameter."""

    start: int
    rows: int
    columns: int
    is_transposed: bool  # it lies in memory a column at a time

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


def blocks_of(info: ParamInfo, group: Mapping[str, Any]) -> list[Block]:
    """Raises `ValueError` for a parameter that Muon cannot take. FSDP2's shards count as the tensor that they form."""
    shape, stacked = list(info.shape), _stacked_dims(info, group)
    if (axis := cutting_axis(info, group)) is not None:
        param: Any = info.param
        shape[param.placements[axis].dim] = param.shape[param.placements[axis].dim]
    count, rows, columns = math.prod(shape[:stacked]), shape[stacked], math.prod(shape[stacked + 1 :])
    heights = _heights(info, rows, group["row_splits"])
    if not count * rows * columns:
        return []
    # The order among a matrix's columns does not matter, so a channels-last convolution is fine.
    order = [dim for dim in (range(len(shape)) if axis is not None else info.order) if shape[dim] > 1]
    own = [dim for dim in order if dim >= stacked]
    is_transposed = rows > 1 and own[0] != stacked
    if order[len(order) - len(own) :] != own or (is_transposed and (own[-1] != stacked or len(heights) > 1)):
        raise ValueError(
            f"{info.label} has strides {info.strides}, so its matrices are interleaved in memory; make it contiguous "
            "before building the optimizer"
        )
    starts = itertools.accumulate(heights * count, initial=0)
    return [
        Block(at * columns, each, columns, is_transposed) for at, each in zip(starts, heights * count, strict=False)
    ]


def cutting_axis(info: ParamInfo, group: Mapping[str, Any]) -> int | None:
    """The axis of a DTensor's mesh whose ranks each have a part of the same matrices, if there is one."""
    if not info.is_dtensor:
        return None
    param: Any = info.param
    stacked = _stacked_dims(info, group)
    axes = [
        axis
        for axis, placement in enumerate(param.placements)
        if not placement.is_replicate() and param.device_mesh.size(axis) > 1 and getattr(placement, "dim", 0) >= stacked
    ]
    if not axes:
        return None
    is_chunked = len(axes) == 1 and param.placements[axes[0]].is_shard()
    if not is_chunked or fsdp.split_factor(param.placements[axes[0]]) > 1 or id(param) not in fsdp.sharded_ids():
        raise ValueError(
            f"{info.label} is split by tensor parallelism ({param.placements}), which Muon does not support: it would "
            "orthogonalize each rank's slice, and not the matrix. Shard it with fully_shard alone, or give it to AdamW"
        )
    if torch_private.backend_for(param.device_mesh.get_group(axes[0]), info.device) is None:
        raise ValueError(
            f"the shards of {info.label} are on {info.device}, as under CPUOffloadPolicy, and its mesh cannot send "
            'them from there to be orthogonalized. Use offload_state=True instead, or the backend "cpu:gloo,cuda:nccl"'
        )
    return axes[0]


def _stacked_dims(info: ParamInfo, group: Mapping[str, Any]) -> int:
    """How many leading dimensions count the matrices."""
    if len(info.shape) < 2:
        raise ValueError(
            f"Muon updates matrices, but {info.label} has shape {list(info.shape)}. Give it to AdamW: MuonAdamW(model) "
            "does so, as does a group of MuonAdamW with use_muon=False"
        )
    if len(info.shape) > 2 and group["extra_dims"] is None:
        raise ValueError(
            f"{info.label} has more than two dimensions, and its shape does not say which form a matrix. Pass "
            'extra_dims="batch" if the last two do, as in a stack of experts; or extra_dims="flatten" if all but the '
            "first are the columns, as in a convolution; or give it to AdamW"
        )
    if getattr(info.param, "tensor_model_parallel", False):
        raise ValueError(
            f"{info.label} is split by tensor parallelism (tensor_model_parallel=True), which Muon does not support: "
            "it would orthogonalize each rank's slice, and not the matrix. Give it to AdamW"
        )
    return len(info.shape) - 2 if group["extra_dims"] == "batch" else 0


def _heights(info: ParamInfo, rows: int, splits: int | Sequence[int] | None) -> list[int]:
    if splits is None:
        return [rows]
    heights = [rows // splits] * splits if isinstance(splits, int) else list(splits)
    if sum(heights) != rows:
        raise ValueError(
            f"row_splits={splits!r} does not divide the {rows} rows of {info.label}. Pass a number of equal parts, or "
            "the rows of each part, and put parameters that are split otherwise into other groups"
        )
    return heights
