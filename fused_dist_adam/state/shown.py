"""Between a flat value of the state and the tensor that a script sees. See Note [Shown state] in state.py."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._platform import fsdp, torch_private
from .._platform.storage_views import has_memory, is_foreign
from ..errors import Problem
from .param_info import ParamInfo
from .tensors import Decoded, Elements, Expired, StatePart, StateTensor, decoded

_REPLACED = "this DTensor was copied into the optimizer's state; use the one that optimizer.state holds now"


class Refused(Exception):
    """Carries the `Problem` with a value that the script has given."""


class _Foreign(StorageWeakRef):
    """Memory such as a NumPy array's. Nothing tells whether the script still holds its owner."""

    def expired(self) -> bool:
        return False


class Shown:
    """A tensor of `optimizer.state`, and where it lay when it was put there."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.local = torch_private.local_tensor(tensor)
        self._place = _place_of(self.local)
        self._first_version = self._version()

    def edits(self) -> int:
        """How often it has been edited in place since."""
        return self._version() - self._first_version

    def _version(self) -> int:
        return 0 if self.local.is_inference() else self.tensor._version + self.local._version

    def has_left(self) -> bool:
        return _place_of(self.local) != self._place or not has_memory(self.local)


def is_shaped(info: ParamInfo) -> bool:
    """Whether this rank updates all that it has of the parameter, so that `optimizer.state` can show that shape."""
    return info.home.topology.shards == 1


def elements_of(info: ParamInfo) -> Elements:
    return Elements(info.shape, tuple(info.order), tuple((each.start, each.stop) for each in info.fragments))


def presented(info: ParamInfo, flat: Tensor, **attributes: Any) -> Tensor:
    """A tensor for the script on the memory of `flat`, which has this rank's elements of a value."""
    if not is_shaped(info):
        return StatePart.on(flat, elements=elements_of(info), **attributes)
    if info.is_dtensor:
        return fsdp.spread_like(info.param, info.unflatten(flat).data)
    return StateTensor.on(info.unflatten(flat), **attributes)


def owned_values(info: ParamInfo, value: Any) -> Tensor:
    """The reverse of `presented`. It also takes the whole value, of which it returns this rank's elements."""
    if not isinstance(value, Tensor):
        raise Refused(Problem.BAD_STATE)
    if not has_memory(torch_private.local_tensor(value)):
        raise Refused(Problem.FREED)
    value, param = decoded(value), info.param
    if torch_private.is_dtensor(value) and value.placements != getattr(param, "placements", None):
        raise Refused(Problem.BAD_STATE)
    if isinstance(value, StatePart) and value.elements != elements_of(info):
        raise Refused(Problem.BAD_STATE)
    local = value.to_local() if isinstance(value, StateTensor) else torch_private.local_tensor(value).detach()
    if local.shape == info.shape and not (isinstance(value, StatePart) and local.shape == (info.owned,)):
        # Some ranks have to copy their part, so all do, and the script meets the same rule wherever the shards are cut.
        return info.flatten(local) if is_shaped(info) else info.owned_part(info.flatten(local))
    if local.shape != (info.owned,):
        raise Refused(Problem.BAD_STATE)
    return local


def find_repeated(entries: Iterable[tuple[ParamInfo, Mapping[str, Any]]]) -> int | None:
    """A row with a value that starts in the same memory as another. Torch would update that memory once for each."""
    starts: set[tuple[torch.device, int]] = set()
    with torch_private.as_plain_tensors():
        for info, entry in entries:
            values = (entry[key] for key in entry.keys() & info.own_keys if isinstance(entry[key], Tensor))
            for local in map(torch_private.local_tensor, values):
                if (start := (local.device, local.data_ptr())) in starts and local.data_ptr():
                    return info.row
                starts.add(start)
    return None


def hand_over(theirs: Any, ours: Tensor) -> tuple[Tensor, StorageWeakRef | None]:
    """Make a tensor object that the script may hold show what `ours` does.

    Returns the object to show, and the script's memory if that is no longer the state's.
    """
    local = torch_private.local_tensor(theirs)
    with torch_private.as_plain_tensors():
        is_live = local.numel() > 0 and _is_same_view(local, kept := torch_private.local_tensor(ours))
        if type(theirs) is type(ours) and is_live:
            vars(theirs).update(vars(ours))
            return theirs, None
        has_values = not isinstance(theirs, Decoded) and type(local).__torch_dispatch__ is Tensor.__torch_dispatch__
        was_copied = has_values and local.numel() > 0 and local.data_ptr() != kept.data_ptr()
        original = None
        if was_copied:
            original = _Foreign(local.untyped_storage()) if is_foreign(local) else storage_of(local)
        is_simple = type(theirs) is Tensor or isinstance(theirs, StateTensor) or torch_private.is_dtensor(theirs)
        if is_simple and not theirs.requires_grad:
            try:
                torch.utils.swap_tensors(theirs, ours)
                return theirs, original
            except RuntimeError:  # it has views, say
                pass
        if type(theirs) is type(ours) and isinstance(theirs, StateTensor):
            theirs.data = ours
            vars(theirs).update(vars(ours))
            return theirs, original
    if is_simple and torch_private.is_dtensor(theirs) and local.numel() > 0 and not (is_live or theirs.requires_grad):
        Expired.put_into(theirs, _REPLACED)
    return ours, original


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _place_of(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return not torch_private.is_dtensor(first) and _place_of(first) == _place_of(second)
