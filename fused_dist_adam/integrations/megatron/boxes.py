"""A fragment of a parameter, as boxes of the tensors that Megatron's checkpoint holds for that parameter."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from ...plan.layout import boxes


class _Box(NamedTuple):
    piece: ShardedTensor  # without data
    offsets: tuple[int, ...]  # in the piece
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in the fragment
    first: int

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.sizes, self.strides, flat.storage_offset() + self.first)


class Boxes:
    """The elements `start:stop` of the parameter that the model describes with `entry`."""

    def __init__(self, entry: ShardedTensor | ShardedTensorFactory, start: int, stop: int, replica: int) -> None:
        self._key = entry.key
        self._numel = stop - start
        self._replica = replica
        self._boxes = [box for placed in _pieces(entry) for box in _cut(*placed, start, stop)]
        if sum(math.prod(box.sizes) for box in self._boxes) != self._numel:
            raise ValueError(
                f"the model's sharded_state_dict does not hold each element of {entry.key!r} exactly once, so its "
                "optimizer state cannot be saved in the model's shapes"
            )

    def factory(self, prefix: str, flat: Tensor, is_copy: bool = False) -> ShardedTensorFactory:
        """An entry for a sharded state dict that stands for `flat`, and loads as a flat tensor again.

        With `ckpt_assume_constant_structure`, the async writer of nvidia-resiliency-ext 0.6 keeps the GPU tensors of
        the first save and writes them again at every later one. So whatever is not the state's own memory goes to
        the host.
        """
        if is_copy or not all(box.view(flat).is_contiguous() for box in self._boxes):
            flat = flat.cpu()
        return ShardedTensorFactory(prefix + self._key, flat, self._build, self._merge)

    def _build(self, key: str, flat: Tensor, replica_id: object, flattened_range: object) -> list[ShardedTensor]:
        # Megatron adds prefixes to the key after we have handed it over, and a model's factory may add suffixes.
        prefix = key.removesuffix(self._key)
        built = []
        for box in self._boxes:
            piece, leading = box.piece, box.piece.prepend_axis_num
            data = box.view(flat)[(None,) * leading].contiguous()
            offsets = zip(piece.global_offset, (0,) * leading + box.offsets, strict=True)
            built.append(
                dataclasses.replace(
                    piece,
                    key=prefix + piece.key,
                    data=data,
                    dtype=data.dtype,
                    local_shape=tuple(data.shape),
                    global_offset=tuple(outer + inner for outer, inner in offsets),
                    axis_fragmentations=None,
                    prepend_axis_num=0,
                    replica_id=(*piece.replica_id[:2], self._replica),
                )
            )
        return built

    def _merge(self, loaded: Sequence[Tensor]) -> Tensor:
        flat = loaded[0].new_empty(self._numel)
        for box, data in zip(self._boxes, loaded, strict=True):
            box.view(flat).copy_(data.view(box.sizes))
        return flat


def _pieces(entry: ShardedTensor | ShardedTensorFactory) -> list[tuple[ShardedTensor, int, tuple[int, ...]]]:
    """The checkpoint's tensors for a parameter, each with its offset and strides within the flattened parameter.

    A factory splits or transposes its parameter, as SwiGLU's does. Running it on a stand-in shows how.
    """
    shape = entry.data.shape
    untouched = torch.empty(shape, dtype=torch.int64, device="cpu")  # takes no memory until it is written
    pieces = _built(entry, untouched)
    if all(piece.data.untyped_storage().data_ptr() == untouched.data_ptr() for piece in pieces):
        return [(piece.without_data(), piece.data.storage_offset(), piece.data.stride()) for piece in pieces]
    positions = torch.arange(shape.numel(), device="cpu")
    return [(piece.without_data(), *_locate(piece, positions)) for piece in _built(entry, positions.view(shape))]


def _built(entry: ShardedTensor | ShardedTensorFactory, data: Tensor) -> list[ShardedTensor]:
    if isinstance(entry, ShardedTensorFactory):
        built: Any = dataclasses.replace(entry, data=data).build()
    else:
        built = dataclasses.replace(entry, data=data, dtype=data.dtype)
    pieces = [item for item in nested_values([built]) if isinstance(item, ShardedTensor) and item.data.numel()]
    if not all(isinstance(piece.replica_id, tuple) and len(piece.replica_id) == 3 for piece in pieces):
        raise ValueError(
            f"the replica_id of {entry.key!r} must be a tuple of pipeline, tensor and data-parallel replica, as "
            "make_sharded_tensor_for_checkpoint gives it"
        )
    return pieces


def _locate(piece: ShardedTensor, positions: Tensor) -> tuple[int, tuple[int, ...]]:
    """The offset and strides of a piece that is a copy of some of `positions`."""
    data = piece.data
    first = int(data.flatten()[0])
    strides = tuple(int(data.select(d, 1).flatten()[0]) - first if n > 1 else 0 for d, n in enumerate(data.shape))
    last = first + sum(stride * (size - 1) for stride, size in zip(strides, data.shape, strict=True))
    is_inside = min(first, *strides, 0) == 0 and last < len(positions)
    if not is_inside or not torch.equal(data, positions.as_strided(data.shape, strides, first)):
        raise ValueError(
            f"the model's ShardedTensorFactory for {piece.key!r} does more than split and transpose its parameter, so "
            "the optimizer's shards cannot be placed in the checkpoint; use Megatron's own optimizer"
        )
    return first, strides


def _cut(piece: ShardedTensor, first: int, strides: Sequence[int], start: int, stop: int) -> Iterator[_Box]:
    """In the parameter's own order of dimensions, the piece's elements within `start:stop` are one run."""
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    shape = [piece.local_shape[dim] for dim in order]

    def count_before(position: int) -> int:
        count, rest = 0, position - first
        for depth, dim in enumerate(order):
            if shape[depth] > 1 and rest > 0:
                rows = min(rest // strides[dim], shape[depth] - 1)
                count += rows * math.prod(shape[depth + 1 :])
                rest -= rows * strides[dim]
        return count + (rest > 0)

    for box in boxes(shape, count_before(start), count_before(stop)):
        offsets, sizes = (tuple(values[order.index(dim)] for dim in range(len(order))) for values in box)
        position = first + sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
        yield _Box(piece, offsets, sizes, tuple(strides), position - start)
