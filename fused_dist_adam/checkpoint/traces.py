"""What an edit leaves behind in one tensor of a state dict: a new version, other memory, or another checksum."""

from __future__ import annotations

import enum
import weakref

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._platform import torch_private
from .._platform.cuda import is_capturing
from .._platform.storage_views import staying_put
from ..comm.broadcast import as_bytes, plain_parts
from ..runtime.readings import sum_of
from ..state.tensors import Expired, StateTensor
from .sharded import BoxedTensor


class Kind(enum.Enum):
    COPY = enum.auto()
    VIEW = enum.auto()  # of the live state, so only an assignment to its `.data` is lost
    BLANK = enum.auto()  # in an entry that torch would not have yet. A checksum would make its pages take memory


class Trace:
    """What a tensor was like when it was handed out. This keeps its memory, but not the tensor itself.

    The tensor may be dropped at any moment and in any thread, which calls `free`.
    """

    def __init__(self, tensor: Tensor, kind: Kind) -> None:
        self.tensor, self.kind, self.storage = weakref.ref(tensor), kind, torch_private.storage_id(tensor)
        self._counter, self._version = torch_private.version_counter(tensor), tensor._version
        parts = _parts(tensor) if kind is not Kind.BLANK and type(tensor) in (Tensor, BoxedTensor) else []
        self._old = parts[0] if parts and type(tensor) is Tensor else None
        self.sums = [(part, _sum_of(part)) for part in parts] if kind is Kind.COPY else []
        self._users = self.count_users()
        self._has_base = tensor._base is not None and torch_private.storage_id(tensor._base) == self.storage

    def has_new_version(self) -> bool:
        return self._counter._version != self._version and self.kind is not Kind.VIEW

    def has_new_sum(self) -> bool:
        """Of its old memory, which `tensor.data = other` leaves as it was."""
        return any(not is_capturing(part.device) and _sum_of(part) != old for part, old in self.sums)

    def moved(self) -> tuple[Tensor, Tensor] | None:
        """If the tensor's `.data` has been assigned: the tensor, and what it showed before."""
        tensor, old = self.tensor(), self._old
        return None if tensor is None or old is None or _place_of(tensor) == _place_of(old) else (tensor, old)

    def has_left_its_memory(self) -> bool:
        """Whether it has `moved`, while it is being dropped and cannot be asked."""
        return self._old is not None and bool(self.sums) and self.count_users() <= self._has_base

    def has_new_alias(self) -> bool:
        return self.count_users() > self._users

    def count_users(self) -> int:
        """The other tensors on the memory that is summed."""
        storages = [part.untyped_storage() for part, _ in self.sums]
        return sum(map(torch_private.storage_users, {id(each): each for each in storages}.values())) - len(storages)

    def free(self) -> None:
        self._old, self.sums = None, []


def has_other_values(new: object, old: object) -> bool:
    """To move, convert, gather or wrap a tensor is no edit. An entry that is put into the state gets the live ones."""
    if new is old or isinstance(new, StateTensor) or isinstance(old, StateTensor):
        return False
    new, old = (torch.tensor(each, device="cpu") if isinstance(each, int | float) else each for each in (new, old))
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)) or new.is_meta:
        return False
    if torch_private.is_dtensor(new) != torch_private.is_dtensor(old):
        return False
    news, olds = _parts(new), _parts(old)
    if [part.shape for part in news] != [part.shape for part in olds]:
        return True
    with staying_put():
        return not all(as_bytes(one).equal(as_bytes(other.to(one))) for one, other in zip(news, olds, strict=True))


def tensors_in(nested: object) -> list[Tensor]:
    seen: dict[int, object] = {}

    def was_seen(node: object) -> bool:  # a dict may hold itself
        is_known, seen[id(node)] = id(node) in seen, node
        return is_known

    return [leaf for leaf in tree_leaves(nested, is_leaf=was_seen) if isinstance(leaf, Tensor)]


def _sum_of(part: Tensor) -> int:
    with staying_put(), torch_private.unseen_by_modes():
        return sum_of(part)


def _place_of(tensor: Tensor) -> object:
    return torch_private.storage_id(tensor), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _parts(tensor: Tensor) -> list[Tensor]:
    if isinstance(torch_private.local_tensor(tensor), Expired):
        return []
    return [*tensor.boxes.values()] if isinstance(tensor, BoxedTensor) else plain_parts(tensor)
