"""The flat storage of the weights, and the parameters' views of it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._platform import glibc
from ..comm.topology import Topology
from ..comm.transport import Piece, Transport
from ..options import Options
from .layout import BlockLayout, Item, plan_blocks
from .param_info import ParamInfo


class Block:
    """One allocation of weights, in one bucket or several. Its parameters are moved into it."""

    def __init__(self, layout: BlockLayout, infos: Sequence[ParamInfo], rank: int, transport: Transport) -> None:
        self.layout = layout
        self.infos = [infos[member.row] for member in layout.members]
        self.name = f"bucket of {self.infos[0].name or f'parameter {self.infos[0].row}'}"  # for the profiler
        self.precision = self.infos[0].precision
        self.wire_dtype = self.infos[0].wire_dtype
        self.weights = transport.new_weights(layout.numel, self.precision.param)
        for info, member in zip(self.infos, layout.members, strict=True):
            # A plain view would make torch.save write the whole block, and safetensors refuse the model.
            # Without the capsule, from_dlpack refuses a tensor that is not on the current GPU.
            weight = self.weights[member.offset : member.offset + member.numel]
            info.weight = torch.from_dlpack(to_dlpack(weight)) if member.numel else weight.clone()
            info.fragments = layout.fragments(member, rank)
            adopt(info)

    def bucket(self, index: int) -> Tensor:
        return self.weights.view(self.layout.buckets, -1)[index]

    def pieces(self, bucket: int, flats: Sequence[Tensor | None]) -> list[Piece]:
        """Cut one flat tensor for each parameter down to what lies in `bucket`."""
        if self.layout.buckets == 1:
            return [Piece(m.offset, m.numel, flat) for m, flat in zip(self.layout.members, flats, strict=True)]
        start = bucket * self.layout.bucket_numel
        numel = max(0, min(self.layout.bucket_numel, self.infos[0].numel - start))
        return [Piece(0, numel, None if flats[0] is None else flats[0][start : start + numel])]


def new_blocks(
    placing: Sequence[ParamInfo], infos: Sequence[ParamInfo], options: Options, topology: Topology, transport: Transport
) -> list[Block]:
    nbytes = options.bucket_bytes(transport.device, topology.shards)
    items = [
        Item(
            info.row,
            info.numel,
            (info.group, info.precision.param, info.precision.rounding, info.wire_dtype),
            nbytes // info.wire_dtype.itemsize,
        )
        for info in placing
    ]
    blocks = [Block(layout, infos, topology.shard_rank, transport) for layout in plan_blocks(items, topology.shards)]
    glibc.prepare(transport.device)
    return blocks


def adopt(info: ParamInfo) -> None:
    """Copy the parameter into its place in a block, and point it there."""
    assert info.weight is not None
    view = info.unflatten(info.weight)
    current = info.data.detach()
    view.copy_(current.clone() if current.data_ptr() == view.data_ptr() else current)
    info.data.data = view


def has_moved(info: ParamInfo) -> bool:
    data = info.data
    if info.weight is None or not info.numel:
        return False
    return data.data_ptr() != info.weight.data_ptr() or data.stride() != info.strides
