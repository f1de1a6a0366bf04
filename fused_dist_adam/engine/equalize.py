"""Makes weights start equal on the ranks, as DDP's constructor does, in a way that can be taken back.

A script may say only after building the optimizer that a tensor is its rank's own: in a later parameter group, in a
second optimizer, or on the ignore list of a wrapper that a trainer builds. So a rank keeps the values that it loses on
the host, until the first backward. After that it keeps only a checksum of what it got instead, by which an expert that
is named too late can be refused. So is one that a forward, a copy of the model or an edit has used in between. Ranks
that start from one seed or one file lose none.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._platform import module_calls, patches, torch_private
from .._platform.storage_views import has_memory
from .._platform.swaps import weight_table
from ..comm.broadcast import as_bytes, first_ranks_values, plain_parts
from ..comm.topology import Topology
from ..errors import Problem
from ..models import tensors_of
from ..options import FLOAT_DTYPES
from ..runtime.coordinator import members
from ..runtime.readings import sum_of
from ..state.param_info import ParamInfo
from . import holders

_SAMPLE = 4096  # elements
_BY_CHANCE = 1e-9  # the odds below which a likeness between two samples is no accident


class _Loss(NamedTuple):
    """Of one plain part of a tensor."""

    ranks: tuple[int, ...]  # of the broadcast
    own: Tensor
    sample: Tensor  # of the values that it got instead
    checksum: int  # of those
    was_read: bool = False  # by a forward, into a copy of the model, or by an edit

    def fits(self, part: Tensor) -> bool:
        return has_memory(part) and part.shape == self.own.shape


_overwritten = weight_table()  # for each tensor, a `_Loss` by the index of the part
_final = weight_table()  # once training has begun, only the ranks of the broadcast and a checksum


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
                    own = losses[index].own if index in losses else part.to("cpu", copy=True)
                    losses[index] = _Loss(ranks, own, _sample(theirs), sum_of(theirs))
                _write(part, theirs)


class _Readers:
    """Hears when a module that holds an overwritten tensor is first called, copied, pickled or scripted."""

    def __init__(self) -> None:
        self._has_patched = self._awaits_compiled_call = False

    def watch(self, roots: Sequence[nn.Module]) -> None:
        modules = (module for root in roots for module in root.modules())
        holding = [module for module in modules if any(map(_overwritten.get, tensors_of([module])))]
        module_calls.listen(holding, self._note_call, order=0)
        if not self._has_patched:
            patches.wrap(nn.Module, "__getstate__", _note_copy)
            if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
                patches.wrap(torch.jit._recursive, "create_script_module", _note_scripting)
            patches.wrap(torch._dynamo.eval_frame, "_callback_from_stance", self._note_compiled_call)
        self._has_patched = self._awaits_compiled_call = True

    def _note_call(self, called: nn.Module) -> None:
        _note_read(list(_overwritten) if module_calls.is_traced() else tensors_of([called]))
        for module in called.modules():
            module_calls.stop_listening(module, self._note_call)

    def _note_compiled_call(self, run: Callable[[], object], callback: object) -> object:
        """Compiled code calls no module, so any may be in it. The callback is None where compiling is switched off."""
        if self._awaits_compiled_call and callback is not None:
            self._awaits_compiled_call = False
            _note_read(list(_overwritten))
        return run()


def _note_copy(run: Callable[[], object], self: nn.Module) -> object:
    if _overwritten:  # its children have their own turn
        _note_read(tensors_of([self], recurse=False))
    return run()


def _note_scripting(run: Callable[[], object], nn_module: nn.Module) -> object:
    _note_read(tensors_of([nn_module]))
    return run()


def _note_read(tensors: Iterable[Tensor]) -> None:
    """It runs no tensor operation where a tracer would record it."""
    for tensor in tensors:
        losses = _overwritten.get(tensor, {})
        if not all(loss.was_read for loss in losses.values()) and (module_calls.is_traced() or is_overwritten(tensor)):
            _overwritten[tensor] = {at: loss._replace(was_read=True) for at, loss in losses.items()}


watch_readers = _Readers().watch


def has_overwritten() -> bool:
    return bool(_overwritten)


def take_back(roots: Sequence[nn.Module], loose: Sequence[Tensor] = ()) -> bool:
    """Undo the broadcast of tensors that have since been marked, and not changed. Returns whether there were any."""
    tensors = itertools.chain(loose, tensors_of(roots))
    found = _undo(tensors, lambda ranks: holders.not_shared(roots, loose, ranks, were_given=True))
    domains = [each.domain for each in reversed(members()) if each.is_active]
    if domains and any(loss.was_read for loss in found):  # the widest one reaches the ranks that have lost nothing
        max(domains, key=lambda domain: len(domain.ranks)).report(Problem.MARKED_LATE, 0)
    return bool(found)


def take_back_from_experts(roots: Sequence[nn.Module], named: Collection[int]) -> bool:
    """The same for frozen weights beside experts, except those whose ids are `named` in a parameter group."""
    tensors = (param for root in roots for param in root.parameters() if id(param) not in named)
    return bool(_undo(tensors, lambda ranks: holders.frozen_in_experts(roots, ranks)))


def is_overwritten(tensor: Tensor) -> bool:
    """Whether this rank has lost its own values, and the script has put no others there since."""
    losses = [(plain_parts(tensor)[index], loss) for index, loss in _overwritten.get(tensor, {}).items()]
    with torch_private.unseen_by_modes():  # the script's forward may be under one that counts or caches operations
        return any(itertools.starmap(_is_theirs, losses))


@torch.no_grad()
def _undo(tensors: Iterable[Tensor], find_own: Callable[[tuple[int, ...]], set[int]]) -> list[_Loss]:
    """`find_own` gives the ids of those that a broadcast over some ranks should have left alone."""
    own, found = functools.cache(find_own), []
    for tensor in tensors:
        for index, loss in list(_overwritten.get(tensor, {}).items()):
            if id(tensor) in own(loss.ranks):
                del _overwritten[tensor][index]
                if _is_unchanged(part := plain_parts(tensor)[index], loss):
                    _write(part, loss.own)
                elif _is_theirs(part, loss):
                    loss = loss._replace(was_read=True)
                found.append(loss)
    return found


def make_final(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if _overwritten else ():
        if is_overwritten(tensor):
            _final[tensor] = {rank for loss in _overwritten[tensor].values() for rank in loss.ranks}, sum_of(tensor)
        _overwritten.pop(tensor, None)


def check_is_still_own(expert: ParamInfo, ranks: Collection[int]) -> None:
    """`ranks` are said to hold the same values of it. One that has been trained or loaded since is taken as it is."""
    shared_by, checksum = _final.get(expert.param, (set(), None))
    if not shared_by <= set(ranks) and sum_of(expert.param) == checksum:
        raise ValueError(
            f"{expert.label} is named as an expert only now, but it got the first rank's values when training began. "
            'Pass it in its group with a "process_group" from the start, even if it is frozen. If the experts are '
            "meant to start equal, build them from one seed"
        )


def _is_unchanged(part: Tensor, loss: _Loss) -> bool:
    """A conversion of the model is no change."""
    if not loss.fits(part):
        return False
    if part.dtype == loss.sample.dtype:
        return sum_of(part) == loss.checksum
    return _sample(part).equal(loss.sample.to(part.dtype))


def _is_theirs(part: Tensor, loss: _Loss) -> bool:
    """Whether it holds the first rank's values, or an edit of them such as a multiple, and not newly loaded ones."""
    if not loss.fits(part):
        return False
    if as_bytes(now := _sample(part)).equal(as_bytes(loss.sample.to(part.dtype))):
        return True
    if part.dtype not in FLOAT_DTYPES or len(now) < 4:
        return False
    # Of what the rank's own values leave unexplained in the present ones, how much do the first rank's explain?
    spread = torch.stack([each.double() for each in (_sample(loss.own), loss.sample, now)]).cov()
    _, explained, left = torch.linalg.cholesky_ex(spread + (spread.diag() * 1e-12 + 1e-60).diag()).L[2].square()
    return bool((left / (explained + left)) ** ((len(now) - 3) / 2) < _BY_CHANCE)


def _sample(part: Tensor) -> Tensor:
    return part.reshape(-1)[:: 1 + part.numel() // _SAMPLE].to("cpu", copy=True)


def _write(part: Tensor, values: Tensor) -> None:
    with torch.inference_mode(part.is_inference()):
        part.copy_(values)
