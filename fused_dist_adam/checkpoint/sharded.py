"""The state as this rank's part of whole tensors, for `torch.distributed.checkpoint`: as boxes, or as DTensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .._platform import checkpoint_calls, fsdp, torch_private
from .._platform.copies import Downloads
from ..domain import Domain
from ..plan import layout
from ..plan.layout import Box, Fragment
from ..state.memory import StateMemory
from ..state.param_info import ParamInfo
from . import tensor_parallel
from .handed_out import OUT_OF_DATE, DTensors
from .values import Entries, TieTable, read, read_owned, saved_dtype, saved_keys

Offsets = tuple[int, ...]

_aten = torch.ops.aten
_USE = "Pass the dict to torch.distributed.checkpoint on all ranks, or get whole tensors from state_dict(sharded=False)"
MERGE = (
    "One that was saved with use_collectives=False loads only into the layout that saved it, until its metadata files "
    "are merged: run merge_metadata() from docs/checkpoints.md on the folder"
)


def expose(domain: Domain, ties: TieTable, dtensors: DTensors) -> Entries:
    """Views of the live state, or copies on the CPU of what has to be decoded."""
    is_split = any(home.topology.shards > 1 for home in domain.homes)
    silent = tensor_parallel.silent_rows(domain.infos, domain.ranks) if is_split else set()
    entries: Entries = {}
    downloads = Downloads()
    dtensors.expire(domain.state.memory, is_stepping=False)
    for info in (info for info in domain.infos if info.is_placed):
        step = domain.state.steps[info.row]
        # The count is live only if the moments are, so that `dcp.load` changes both or neither.
        entry = entries[info.row] = {"step": step if info.formats.moments.is_plain else step.clone()}
        for key in saved_keys(domain, info):
            if domain.is_presharded:
                entry[key] = _as_dtensor(info, key, ties, downloads)
                dtensors.add(entry[key], is_view=info.formats.holding(key).is_plain)
            else:
                entry[key] = _as_boxes(info, key, step, domain.state.memory, ties, info.row not in silent, downloads)
    downloads.finish()
    return entries


def fits(info: ParamInfo, value: BoxedTensor) -> bool:
    return info.is_placed and value.extents() == [box for part in info.fragments for box in _boxes(info, part)]


def flat_values(info: ParamInfo, value: BoxedTensor, fragment: Fragment) -> Tensor:
    flats = [value.boxes[box.offsets].permute(info.order).reshape(-1) for box in _boxes(info, fragment)]
    return flats[0] if len(flats) == 1 else torch.cat(flats)


def _as_dtensor(info: ParamInfo, key: str, ties: TieTable, downloads: Downloads) -> Tensor:
    """The form in which torch's AdamW saves its state under FSDP2."""
    on_device = checkpoint_calls.current().is_loading  # torch's helper broadcasts into them, and wants one device
    if info.formats.holding(key).is_plain:
        flat = info.state[key]
    else:
        device = next(iter(info.state.values())).device if on_device else torch.device("cpu")
        flat = torch.empty(info.numel, dtype=saved_dtype(info, key), device=device)
        read_owned(info, key, flat, ties, None if on_device else downloads)
    local = info.unflatten(flat).to(info.device) if on_device else info.unflatten(flat)
    return fsdp.spread_like(info.param, local) if info.is_dtensor else local


def _as_boxes(
    info: ParamInfo, key: str, step: Tensor, memory: StateMemory, ties: TieTable, is_written: bool, downloads: Downloads
) -> Tensor:
    dtype, is_live = saved_dtype(info, key), info.formats.holding(key).is_plain
    device = info.device if is_live and not memory.on_host else torch.device("cpu")
    if not info.param.numel():  # without a box, it would be missing from the checkpoint
        return torch.zeros(info.param.shape, dtype=dtype, device=device)
    views = {}
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        flat = stored[key] if is_live else torch.empty(fragment.numel, dtype=dtype, device=device)
        if not is_live:
            read(info, key, fragment, stored, flat, ties, downloads)
        boxes = _boxes(info, fragment)
        for box, run in zip(boxes, flat.split([math.prod(box.sizes) for box in boxes]), strict=True):
            views[box.offsets] = run.view([box.sizes[dim] for dim in info.order]).permute(_places(info))
    boxed = BoxedTensor(info.param.shape, dtype, device, views, is_written)
    boxed.stamp = (memory.moves, memory.moves.clone()) if is_live else (step, step.clone())
    return boxed


def _boxes(info: ParamInfo, fragment: Fragment) -> list[Box]:
    """A fragment is a run in the weight's memory order. Its boxes are in the coordinates of the whole parameter."""
    places, origin = _places(info), tensor_parallel.origin(info)
    return [
        Box(
            tuple(start + box.offsets[place] for start, place in zip(origin, places, strict=True)),
            tuple(box.sizes[place] for place in places),
        )
        for box in layout.boxes([info.shape[dim] for dim in info.order], fragment.start, fragment.stop)
    ]


def _places(info: ParamInfo) -> list[int]:
    return [info.order.index(dim) for dim in range(len(info.order))]


class BoxedTensor(Tensor):
    """A tensor of which this rank holds a few boxes, in the form that `torch.distributed.checkpoint` reads and writes.

    It supports the copies that torch makes to stage a checkpoint, and no arithmetic.
    """

    boxes: dict[Offsets, Tensor]
    is_written: bool  # by this rank
    # A live counter and its value then: of steps on a copy of the state, and of offloads and reloads on a view of it.
    stamp: tuple[Tensor, Tensor] | None = None
    was_filled = False  # from a checkpoint

    __torch_function__ = torch_private.PLAIN_TORCH_FUNCTION

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        boxes: dict[Offsets, Tensor],
        is_written: bool,
    ) -> BoxedTensor:
        checkpoint_calls.install()  # the process of `async_save` has no optimizer that would have done so
        self = torch_private.without_storage(cls, shape, dtype, device)
        self.boxes, self.is_written = boxes, is_written
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __create_write_items__(self, fqn: str, value: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        self._check_current()
        chunks = self._chunks() if self.is_written else []
        if checkpoint_calls.current().has_one_writer and sum(chunk.sizes.numel() for chunk in chunks) < self.numel():
            raise RuntimeError(f"this rank is saving alone, but holds only a part of {fqn!r}. {_USE}")
        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in chunks
        ]

    def __create_chunk_list__(self) -> list[Any]:
        chunks = checkpoint_calls.Chunks(self._chunks())
        chunks.check = self._check_is_covered
        self.was_filled = True
        return chunks

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.boxes[tuple(index.offset)]

    def __reduce_ex__(self, protocol: object) -> Any:
        raise RuntimeError(f"a sharded state dict cannot be pickled: the file would hold one rank's part. {_USE}")

    def __deepcopy__(self, memo: dict[int, Any]) -> BoxedTensor:
        return self._map(Tensor.clone)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        boxes = {offsets: tuple(box.shape) for offsets, box in self.boxes.items()}
        return f"BoxedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, boxes={boxes})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Torch's own would leave the boxes as they are."""
        self.copy_(other)

    def share_memory_(self) -> BoxedTensor:
        self.boxes = {offsets: box.contiguous().share_memory_() for offsets, box in self.boxes.items()}
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in (_aten.detach.default, _aten.clone.default, _aten._to_copy.default, _aten.zeros_like.default):
            return first._map(lambda box: func(box, **kwargs), kwargs.get("dtype"), kwargs.get("device"))
        if func is _aten.zero_.default:
            for box in first.boxes.values():
                box.zero_()
            first.was_filled = True
            return first
        if func is _aten.new_empty.default and tuple(args[1]) == first.shape:  # the stager then copies our attributes
            return cls(first.shape, first.dtype, kwargs.get("device", first.device), {}, first.is_written)
        if func is _aten.copy_.default and isinstance(source := args[1], cls):
            if isinstance(first, cls) and first.extents() == source.extents():
                source._check_current()
                for offsets, box in first.boxes.items():
                    box.copy_(source.boxes[offsets])
                first.was_filled = True
                return first
            if type(first) is Tensor and first.ndim == source.ndim == 0:
                return source._stage_scalar(first)
        raise RuntimeError(f"{func} is not supported on a tensor of a sharded state dict. {_USE}")

    def with_boxes(self, shape: Sequence[int], boxes: dict[Offsets, Tensor]) -> BoxedTensor:
        """The same values, as a part of another whole."""
        other = BoxedTensor(shape, self.dtype, self.device, boxes, self.is_written)
        other.stamp, other.was_filled = self.stamp, self.was_filled
        return other

    def extents(self) -> list[tuple[Offsets, Offsets]]:
        return [(offsets, tuple(box.shape)) for offsets, box in self.boxes.items()]

    def is_out_of_date(self) -> bool:
        return self.stamp is not None and not torch.equal(*self.stamp)

    def _chunks(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(offsets), box.shape) for offsets, box in self.boxes.items()]

    def _check_is_covered(self, saved: list[Any]) -> None:
        """`dcp.load` would leave whatever the saved parts do not cover as it is."""
        if any(sum(_overlap(chunk, part) for part in saved) < chunk.sizes.numel() for chunk in self._chunks()):
            self.was_filled = False
            raise RuntimeError(
                f"the checkpoint holds only a part of an optimizer tensor of shape {list(self.shape)}. {MERGE}"
            )

    def _check_current(self) -> None:
        if self.is_out_of_date():
            raise RuntimeError(OUT_OF_DATE)

    def _map(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> BoxedTensor:
        self._check_current()
        boxes = {offsets: function(box) for offsets, box in self.boxes.items()}
        mapped = BoxedTensor(self.shape, dtype or self.dtype, device or self.device, boxes, self.is_written)
        mapped.was_filled = self.was_filled
        return mapped

    def _stage_scalar(self, plain: Tensor) -> Tensor:
        """One of torch's stagers makes every 0-dim tensor a plain one, which only its owner may then write."""
        if self.boxes and self.is_written:
            return plain.copy_(self.boxes[()])
        vars(plain)["__create_write_items__"] = _no_items
        return plain.fill_(torch.nan)


def _overlap(first: Any, second: Any) -> int:
    """The number of elements that two chunks share."""
    spans = zip(first.offsets, first.sizes, second.offsets, second.sizes, strict=True)
    return math.prod(max(0, min(a + m, b + n) - max(a, b)) for a, m, b, n in spans)


def _no_items(fqn: str, value: object) -> list[Any]:
    return []


# `async_save` can hand the dict to a process of this rank's own.
ForkingPickler.register(BoxedTensor, lambda t: (BoxedTensor, (t.shape, t.dtype, t.device, t.boxes, t.is_written)))
