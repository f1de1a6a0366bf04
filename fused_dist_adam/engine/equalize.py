"""Makes weights start equal on the ranks, as DDP's constructor does, in a way that can be taken back.

A script may say only after building the optimizer that a tensor is its rank's own: in a later parameter group, in a
second optimizer, or on the ignore list of a wrapper that a trainer builds. So a rank keeps the values that it loses on
the host, until the first backward. After that it keeps only a sample of what it got instead, by which a mark that comes
too late can be refused. Ranks that start from one seed or one file lose none.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._platform.storage_views import has_memory
from ..comm.broadcast import as_bytes, first_ranks_values, plain_parts
from ..comm.topology import Topology
from . import holders

_SAMPLE = 4096  # elements


class _Loss(NamedTuple):
    """Of one plain part of a tensor."""

    ranks: tuple[int, ...]  # of the broadcast
    own: Tensor | None  # None once training has begun
    shape: torch.Size
    sample: Tensor  # of the values that it got instead


_overwritten = WeakIdKeyDictionary()  # for each tensor, a `_Loss` by the index of the part
_Found = tuple[Tensor, int, _Loss]  # an entry of that


@torch.no_grad()
def equalize(topology: Topology, tensors: Sequence[Tensor], may_be_taken_back: bool) -> None:
    """Give the tensors the first rank's values. It is collective."""
    if not (topology.is_distributed and tensors):
        return
    ranks = tuple(topology.global_ranks())
    places = {part: (tensor, index) for tensor in tensors for index, part in enumerate(plain_parts(tensor))}
    for batch in first_ranks_values(topology, places, "the first rank's weights"):
        for part, theirs in batch:
            if not torch.equal(as_bytes(part), as_bytes(theirs).to(part.device)):
                if may_be_taken_back:
                    tensor, index = places[part]
                    losses = _overwritten.setdefault(tensor, {})
                    if (own := losses[index].own if index in losses else None) is None:
                        own = part.to("cpu", copy=True)
                    losses[index] = _Loss(ranks, own, part.shape, _sample(theirs))
                _write(part, theirs)


def has_overwritten() -> bool:
    return bool(_overwritten)


def take_back(roots: Sequence[nn.Module], loose: Sequence[Tensor] = ()) -> bool:
    """Undo the broadcast of tensors that have since been marked, and not changed. Returns whether there were any."""
    return _undo(_marked(roots, loose))


def is_too_late(roots: Sequence[nn.Module], loose: Sequence[Tensor]) -> bool:
    """Whether a tensor has been marked only after training began, and still has the first rank's values."""
    return any(loss.own is None and _is_unchanged(tensor, index, loss) for tensor, index, loss in _marked(roots, loose))


def take_back_from_experts(roots: Sequence[nn.Module], named: Collection[int]) -> bool:
    """The same for frozen weights beside experts, except those whose ids are `named` in a parameter group."""
    tensors = (param for root in roots for param in root.parameters() if id(param) not in named)
    return _undo(_losses(tensors, lambda ranks: holders.frozen_in_experts(roots, ranks)))


def is_overwritten(tensor: Tensor) -> bool:
    """Whether this rank has lost its own values since the last backward, and the script has put no others there."""
    losses = _overwritten.get(tensor, {}).items()
    return any(loss.own is not None and _is_unchanged(tensor, index, loss) for index, loss in losses)


def make_final(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if _overwritten else ():
        losses = _overwritten.get(tensor, {})
        losses.update({index: loss._replace(own=None) for index, loss in losses.items()})


def _marked(roots: Sequence[nn.Module], loose: Sequence[Tensor]) -> Iterator[_Found]:
    tensors = itertools.chain(loose, *(root.parameters() for root in roots), *map(nn.Module.buffers, roots))
    return _losses(tensors, lambda ranks: holders.not_shared(roots, loose, ranks, were_given=True))


def _losses(tensors: Iterable[Tensor], find_own: Callable[[tuple[int, ...]], set[int]]) -> Iterator[_Found]:
    """`find_own` gives the ids of those that a broadcast over some ranks should have left alone."""
    own = functools.cache(find_own)
    for tensor in tensors:
        for index, loss in list(_overwritten.get(tensor, {}).items()):
            if id(tensor) in own(loss.ranks):
                yield tensor, index, loss


@torch.no_grad()
def _undo(found: Iterable[_Found]) -> bool:
    has_found = False
    for tensor, index, loss in found:
        if loss.own is not None:
            del _overwritten[tensor][index]
            has_found = True
            if _is_unchanged(tensor, index, loss):
                _write(plain_parts(tensor)[index], loss.own)
    return has_found


def _is_unchanged(tensor: Tensor, index: int, loss: _Loss) -> bool:
    part = plain_parts(tensor)[index]
    return part.shape == loss.shape and has_memory(part) and _sample(part).equal(loss.sample.to(part.dtype))


def _sample(part: Tensor) -> Tensor:
    return part.reshape(-1)[:: 1 + part.numel() // _SAMPLE].to("cpu", copy=True)


def _write(part: Tensor, values: Tensor) -> None:
    with torch.inference_mode(part.is_inference()):
        part.copy_(values)
