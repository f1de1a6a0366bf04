"""Gives tensors of any kind the first rank's values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._platform import subclasses, torch_private
from .topology import Topology

_BATCH_BYTES = 8 * 2**20


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that hold its values. Writing to them does not change its version."""
    parts = [] if torch.nn.parameter.is_lazy(tensor) else subclasses.stored_parts(torch_private.local_tensor(tensor))
    with torch_private.as_plain_tensors():
        return [part.data for part in parts if part.numel() and not (part.is_meta or part.is_quantized)]


def as_bytes(tensor: Tensor) -> Tensor:
    return (
        tensor.resolve_conj().resolve_neg().contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    )


def widest_first(parts: Iterable[Tensor]) -> list[Tensor]:
    """In this order of dtypes, each tensor starts aligned when they are joined."""
    return sorted(parts, key=lambda part: -part.itemsize)


def join(parts: Iterable[Tensor], device: torch.device | None) -> Tensor:
    """A copy of the bytes of these plain tensors."""
    return torch.cat([as_bytes(part).to(device) for part in parts])


def split(joined: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Views of `joined` that look like these tensors."""
    pieces = joined.split([part.nbytes for part in parts])
    return [piece.view(part.dtype).view(part.shape) for part, piece in zip(parts, pieces, strict=True)]


def first_ranks_values(
    topology: Topology, parts: Iterable[Tensor], label: str
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Pair each of these plain tensors with the first rank's, a batch at a time. It is collective."""
    for batch in _batches(parts):
        topology.broadcast(joined := join(batch, topology.device), label)
        yield list(zip(batch, split(joined, batch), strict=True))


def _batches(parts: Iterable[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Small tensors travel together."""
    batch: list[Tensor] = []
    size = 0
    for part in widest_first(parts):
        if batch and size + part.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(part)
        size += part.nbytes
    if batch:
        yield batch
