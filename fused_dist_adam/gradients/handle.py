"""What `p.grad` is while gradients are sharded: a tensor without storage that stands for the reduced gradient.

No operation on it communicates, so any rank may use it alone; runtime/nested.py has the one exception. Expressions such
as `g.abs().max()` are in derived.py.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.swaps import TensorRef
from ..errors import Problem
from ..state.param_info import ParamInfo
from .derived import Derived, Form, Numbers, Unreadable, convert, covers_all, refuse

_aten = torch.ops.aten


class Owner(Protocol):
    """The gradients of one optimizer."""

    has_float64: bool

    def is_current(self, handle: GradHandle) -> bool: ...
    def rows_if_reduced(self, tensors: Sequence[Tensor]) -> list[int] | None: ...
    def join_norms(self, tensors: Sequence[Tensor], norms: dict[int, Tensor], ord: float) -> bool: ...
    def accumulate(self, row: int, grad: Tensor) -> None: ...
    def rescale(self, rows: Sequence[int], factor: Tensor | float) -> None: ...
    def zero(self, row: int) -> None: ...
    def row_statistics(self, rows: Sequence[int]) -> Tensor: ...


class Address:
    """Whose gradient a handle stands for. The parameter holds its handle, so these references must be weak."""

    def __init__(self, owner: Owner, info: ParamInfo) -> None:
        self.owner = weakref.ref(owner)
        self.param = TensorRef(info.param)
        self.row = info.row
        self.label = info.label


class GradHandle(Unreadable):
    """It stands for one gradient of one parameter, from the first backward until `.grad` is reset."""

    address: Address
    alias_of: GradHandle | None = None  # set on a view, which follows the gradient and may scale or zero it

    def __new__(
        cls, address: Address, like: Tensor, dtype: torch.dtype, device: torch.device | None = None
    ) -> GradHandle:
        handle = torch_private.without_storage(cls, like.shape, dtype, device or like.device, like.stride())
        handle.address = address
        torch_private.forbid_data_pointer(handle)
        return handle

    def original(self) -> GradHandle:
        return self if self.alias_of is None else self.alias_of

    def successor(self) -> GradHandle:
        """A handle for the parameter's next gradient."""
        return GradHandle(self.address, self, self.dtype)

    def known(self) -> Numbers:
        squares, largest = _owner_of(self).row_statistics([self.address.row])[:, 0]
        return Numbers(Form.SIGNED, squares, largest.to(self.dtype))

    def origin(self) -> object:
        return self.original()

    def viewed_as(self, like: Tensor) -> GradHandle:
        view = GradHandle(self.address, like, self.dtype, self.device)
        view.alias_of = self.original()
        return view

    def assign(self, value: Tensor) -> None:
        """`model.to()` converts a parameter, and then assigns a converted copy of its gradient to `.grad.data`."""
        param = self.address.param()
        if not isinstance(value, _Converted) or value.source is not self or param is None or param.grad is not self:
            return super().assign(value)
        view = GradHandle(self.address, param, param.grad_dtype or param.dtype)  # the shards stay as they are
        view.alias_of = self.original()
        param.grad = view

    def share_memory_(self) -> GradHandle:
        """`model.share_memory()` calls it. As for a CUDA tensor, there is nothing to move."""
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operation = _OPERATIONS.get(func.overloadpacket)
        if operation is None:
            return super().__torch_dispatch__(func, types, args, kwargs)
        result = operation(*args, **(kwargs or {}))
        return refuse(func.overloadpacket.__name__) if result is NotImplemented else result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.address.label}; optimizer.full_grad(param) reads it>"


torch_private.allow_foreach(GradHandle)


class _Converted(Unreadable):
    """A copy of a gradient in its parameter's present dtype and device, which is what `model.to()` asks for.

    That must work for any gradient, even one that is not reduced yet. So an error waits until the copy is read.
    """

    source: GradHandle
    _known: Numbers | str  # or why there are no numbers

    def __new__(cls, source: GradHandle, param: Tensor) -> _Converted:
        copy = torch_private.without_storage(cls, source.shape, param.dtype, param.device)
        torch_private.forbid_data_pointer(copy)
        copy.source = source
        try:
            known = convert(source, param.dtype, param.device)
            copy._known = refuse("a copy") if known is NotImplemented else known.known()
        except RuntimeError as error:
            copy._known = str(error)
        return copy

    def known(self) -> Numbers:
        if isinstance(self._known, str):
            raise RuntimeError(self._known)
        return self._known

    def origin(self) -> object:
        return self.known()

    def viewed_as(self, like: Tensor) -> Tensor:
        return Derived(self.known(), like.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<copy of the sharded gradient of {self.source.address.label}; optimizer.full_grad(param) reads it>"


def _owner_of(handle: GradHandle) -> Owner:
    owner = handle.address.owner()
    if owner is None or not owner.is_current(handle):
        _refuse_stale(handle)
    return owner


def _refuse_stale(handle: GradHandle) -> NoReturn:
    raise RuntimeError(Problem.STALE.value.format(handle.address.label))


def _sort(tensors: Sequence[Tensor]) -> tuple[list[int], list[tuple[Owner, list[int], list[int]]]]:
    """Return the positions of plain tensors, and for each optimizer its handles' positions and rows."""
    owner = tensors[0].address.owner() if len(tensors) > 1 and type(tensors[0]) is GradHandle else None
    if owner is not None and (listed := owner.rows_if_reduced(tensors)) is not None:
        return [], [(owner, list(range(len(tensors))), listed)]
    plain: list[int] = []
    owned: dict[Owner, tuple[Owner, list[int], list[int]]] = {}
    for position, tensor in enumerate(tensors):
        if type(tensor) is GradHandle:
            owner = tensor.address.owner()
            if owner is None or not owner.is_current(tensor):
                _refuse_stale(tensor)
            _, positions, rows = owned.get(owner) or owned.setdefault(owner, (owner, [], []))
            positions.append(position)
            rows.append(tensor.address.row)
        else:
            plain.append(position)
    return plain, list(owned.values())


def _alias(handle: GradHandle) -> GradHandle:
    if torch.is_inference_mode_enabled() and not handle.is_inference():  # a view shares its base's version counter
        with torch.inference_mode(False):
            return handle.viewed_as(handle)
    return handle.viewed_as(handle)


def _copy(handle: GradHandle, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any) -> Any:
    param, target = handle.address.param(), torch.empty(0, dtype=dtype or handle.dtype, device=device or handle.device)
    if param is not None and (param.dtype, param.device) == (target.dtype, target.device):
        return _Converted(handle, param)
    return convert(handle, dtype, device)


def _add(handle: Tensor, grad: Any, alpha: float = 1) -> Any:
    """Only autograd may add. A user's term could be local or already reduced, and the two need different sums."""
    param = handle.address.param() if isinstance(handle, GradHandle) else None
    if param is None or not torch_private.is_accumulating(param) or isinstance(grad, GradHandle) or alpha != 1:
        return NotImplemented
    assert isinstance(handle, GradHandle)
    _owner_of(handle).accumulate(handle.address.row, grad)
    return handle


def _zero_all(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, GradHandle):
            tensor.zero_()
        elif (owner := tensor.address.owner()) is not None and owner.is_current(tensor):
            owner.zero(tensor.address.row)
        elif (param := tensor.address.param()) is not None and param.grad is tensor:  # its optimizer is gone
            param.grad = torch.zeros_like(param, dtype=tensor.dtype)


def _multiply_all(tensors: Sequence[Tensor], factor: Any) -> Any:
    if isinstance(factor, list | tuple):
        results = [_multiply_all([tensor], one) for tensor, one in zip(tensors, factor, strict=True)]
        return NotImplemented if NotImplemented in results else None
    if isinstance(factor, GradHandle) or (isinstance(factor, Tensor) and factor.numel() != 1):
        return NotImplemented
    plain, owned = _sort(tensors)
    for owner, _, rows in owned:
        owner.rescale(rows, factor.reshape(()) if isinstance(factor, Tensor) else factor)
    for position in plain:
        tensors[position].mul_(factor)
    _note_edits(tensors, plain)
    return None


def _divide_all(tensors: Sequence[Tensor], divisor: Any, rounding_mode: str | None = None) -> Any:
    def inverse(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [inverse(one) for one in value]
        if isinstance(value, Tensor):
            return value.double().reciprocal()
        return 1 / value if value else math.inf

    return NotImplemented if rounding_mode else _multiply_all(tensors, inverse(divisor))


def _norm_all(tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    if ord not in (2, math.inf):
        refuse(f"the {ord}-norm")
    plain, owned = _sort(tensors)
    norms = {position: torch.linalg.vector_norm(tensors[position], ord, dtype=dtype) for position in plain}
    for owner, positions, rows in owned:
        squares, largest = owner.row_statistics(rows)
        wide = owner.has_float64 and any(tensors[position].dtype == torch.float64 for position in positions)
        values = (squares.sqrt() if ord == 2 else largest).to(dtype or (torch.float64 if wide else torch.float32))
        if len(positions) == len(tensors):
            return list(values.unbind())
        norms.update(zip(positions, values.unbind(), strict=True))
    any(owner.join_norms(tensors, norms, ord) for owner, _, _ in owned)
    return [norms[position] for position in range(len(tensors))]


def _norm(
    handle: Tensor, ord: float | None = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if not covers_all(handle, dim):
        return NotImplemented
    norm = _norm_all([handle], 2 if ord is None else ord, dtype)[0].clone()
    return norm.reshape([1] * handle.ndim) if keepdim else norm


def _unscale(tensors: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """`GradScaler`'s operation. The statistics are global, so all ranks find the same overflow."""
    plain, owned = _sort(tensors)
    for owner, _, rows in owned:
        found_inf.masked_fill_(~owner.row_statistics(rows)[1].isfinite().all(), 1)
        owner.rescale(rows, inv_scale.reshape(()))
    if plain:
        torch._amp_foreach_non_finite_check_and_unscale_([tensors[at] for at in plain], found_inf, inv_scale)
        _note_edits(tensors, plain)


def _note_edits(tensors: Sequence[Tensor], plain: list[int]) -> None:
    """Inside `__torch_dispatch__`, an edit in place leaves a tensor's version as it is."""
    torch.autograd.graph.increment_version([tensors[position] for position in plain])


def _in_place(operation: Callable[..., Any]) -> Callable[..., Any]:
    def on_one(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if operation([tensor], *args, **kwargs) is NotImplemented else tensor

    return on_one


_OPERATIONS: dict[Any, Callable[..., Any]] = {
    _aten.detach: _alias,
    _aten.alias: _alias,
    _aten._to_copy: _copy,
    _aten.add_: _add,
    _aten.add: _add,  # how autograd accumulates under create_graph=True
    _aten.zero_: _in_place(_zero_all),
    _aten.mul_: _in_place(_multiply_all),
    _aten.div_: _in_place(_divide_all),
    _aten.linalg_vector_norm: _norm,
    _aten.norm: _norm,
    _aten._foreach_zero_: _zero_all,
    _aten._foreach_mul_: _multiply_all,
    _aten._foreach_div_: _divide_all,
    _aten._foreach_norm: _norm_all,
    _aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
}
