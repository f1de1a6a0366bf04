"""Expressions of a sharded gradient, such as `g.abs()`, and the reductions of them that need no elements.

All ranks know each gradient's sum of squares and largest magnitude. An expression takes those two numbers when it is
written, so it keeps its value whatever happens to the gradient afterwards, as a tensor would. Nothing here communicates
or waits for the device. An operation returns `NotImplemented` unless the numbers determine its result.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._platform import torch_private

_aten = torch.ops.aten


class Form(enum.Enum):
    """What each element is, in terms of the gradient's element x."""

    SIGNED = enum.auto()  # x
    MAGNITUDE = enum.auto()  # |x|
    SQUARE = enum.auto()  # x * x


class Numbers(NamedTuple):
    """What is known of a floating-point expression. Both scalars are NaN if any element is."""

    form: Form
    squares: Tensor  # the sum of x * x, in fp64
    largest: Tensor  # the largest magnitude of the expression's own elements, in its dtype


class Flags(NamedTuple):
    """What is known of a boolean expression that singles out some elements, such as the NaNs."""

    found: Tensor  # whether there is such an element
    unsure: Tensor  # whether a NaN may hide one
    mark: bool = True  # the expression's value at those elements: True for `isnan`, False for `isfinite`


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} cannot work on a sharded gradient, since each rank holds only a part of it. Its 2-norm, sum of "
        "squares, largest magnitude, checks for any NaN or inf, scaling by a scalar and zeroing do work. Read the "
        'elements with optimizer.full_grad(param), or pass grad_mode="full" to get plain .grad tensors. (With '
        'DistributedDataParallel, use grad_mode="auto" and wrap the model before the first backward, or pass '
        'grad_mode="external". Before to_empty() or a move to the meta device, call zero_grad(). To go on with '
        "another optimizer, delete this one, and wrap the model in DistributedDataParallel.)"
    )


class Unreadable(Tensor):
    """A tensor without storage: a sharded gradient, or an expression of one."""

    __torch_function__ = torch_private.PLAIN_TORCH_FUNCTION

    def known(self) -> Numbers | Flags:
        raise NotImplementedError

    def origin(self) -> object:
        """The object that this tensor and its views have in common."""
        raise NotImplementedError

    def viewed_as(self, like: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, result = kwargs or {}, NotImplemented
        if func in _VIEWS:
            like = torch.empty_strided(args[0].shape, args[0].stride(), device="meta")
            with torch.inference_mode(args[0].is_inference()):  # a view shares its base's version counter
                result = args[0].viewed_as(func(like, *args[1:]))
        elif func in _OPERATIONS:
            result = _OPERATIONS[func](*args, **kwargs)
        elif torch.is_inference_mode_enabled():  # only there do `flatten` and the like arrive in one piece
            result = func.decompose(*args, **kwargs)
        return refuse(func.overloadpacket.__name__) if result is NotImplemented else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.assign(value)

    def assign(self, value: Tensor) -> None:
        if not _are_same(self, value):  # `/=` assigns an alias
            refuse("assigning to .data")

    def _needs_elements(self, *args: object, **kwargs: object) -> NoReturn:
        refuse("reading or copying the elements")

    data_ptr = numpy = tolist = __dlpack__ = __reduce_ex__ = __deepcopy__ = _needs_elements


class Derived(Unreadable):
    """An expression. It refuses every edit in place."""

    _known: Numbers | Flags

    def __new__(cls, known: Numbers | Flags, shape: Sequence[int]) -> Derived:
        scalar = known.largest if isinstance(known, Numbers) else known.found
        derived = torch_private.without_storage(cls, shape, scalar.dtype, scalar.device)
        derived._known = known
        torch_private.forbid_data_pointer(derived)
        return derived

    def known(self) -> Numbers | Flags:
        return self._known

    def origin(self) -> object:
        return self._known

    def viewed_as(self, like: Tensor) -> Tensor:
        return Derived(self._known, like.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<expression of a sharded gradient; optimizer.full_grad(param) reads the elements>"


def covers_all(tensor: Tensor, dim: int | Sequence[int] | None) -> bool:
    """Whether a reduction over `dim` leaves one number."""
    dims = [dim] if isinstance(dim, int) else dim
    return not dims or len(dims) >= tensor.ndim


def _are_same(one: object, other: object) -> bool:
    if not isinstance(one, Unreadable) or not isinstance(other, Unreadable):
        return False
    return one.origin() is other.origin() and one.shape == other.shape


def _numbers(tensor: object, *forms: Form) -> Numbers | None:
    """What is known of `tensor`, if it has one of these forms."""
    known = tensor.known() if isinstance(tensor, Unreadable) else None
    return known if isinstance(known, Numbers) and known.form in forms else None


def _flags(tensor: object) -> Flags | None:
    known = tensor.known() if isinstance(tensor, Derived) else None
    return known if isinstance(known, Flags) else None


# Expressions


def _abs(tensor: Tensor) -> Any:
    if (known := _numbers(tensor, *Form)) is None:
        return NotImplemented
    return Derived(known._replace(form=Form.MAGNITUDE if known.form is Form.SIGNED else known.form), tensor.shape)


def _pow(tensor: Tensor, exponent: float) -> Any:
    if exponent != 2 or (known := _numbers(tensor, Form.SIGNED, Form.MAGNITUDE)) is None:
        return NotImplemented
    return Derived(Numbers(Form.SQUARE, known.squares, known.largest.square()), tensor.shape)


def _multiply(one: Tensor, other: object) -> Any:
    return _pow(one, 2) if _are_same(one, other) else _join(False, one, other)  # `isfinite` multiplies booleans


def convert(tensor: Tensor, dtype: torch.dtype | None = None, device: Any = None, **others: Any) -> Any:
    """Rounding to 16 bits would change the sum of squares."""
    if dtype not in (torch.float32, torch.float64) or device not in (None, tensor.device):
        return NotImplemented
    if (known := _numbers(tensor, *Form)) is None:
        return NotImplemented
    return Derived(known._replace(largest=known.largest.to(dtype)), tensor.shape)


def _clone(tensor: Unreadable, memory_format: torch.memory_format | None = None) -> Any:
    """Only the copy that flattening a channels-last gradient makes. A script's own is made to read the elements."""
    return (
        Derived(tensor.known()._replace(), tensor.shape) if memory_format == torch.contiguous_format else NotImplemented
    )


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if dim not in (0, -1) or any(tensor.ndim != 1 for tensor in tensors):
        return NotImplemented
    shape = [sum(tensor.numel() for tensor in tensors)]
    parts = [tensor.known() if isinstance(tensor, Unreadable) else _measure(tensor) for tensor in tensors]
    numbers = [part for part in parts if isinstance(part, Numbers)]
    if len(numbers) < len(parts) or len({part.form for part in numbers}) > 1:
        return NotImplemented
    forms, squares, largest = zip(*numbers, strict=True)
    return Derived(Numbers(forms[0], torch.stack(squares).sum(), torch.stack(largest).max()), shape)


def _measure(plain: Tensor) -> Numbers | None:
    """Such as the zeros that a script puts in for a missing gradient."""
    if not plain.is_floating_point() or plain.requires_grad:
        return None
    largest = plain.abs().max() if plain.numel() else plain.new_zeros(())
    return Numbers(Form.SIGNED, plain.double().square().sum(), largest)


def _single_out(tensor: Tensor, test: Callable[[Tensor], Tensor], mark: bool = True, nan_hides: bool = False) -> Any:
    """`test` holds for some element if it holds for the largest magnitude."""
    if (known := _numbers(tensor, *Form)) is None:
        return NotImplemented
    found = test(known.largest)
    return Derived(Flags(found, known.largest.isnan() if nan_hides else torch.zeros_like(found), mark), tensor.shape)


def _compare(equal: bool, tensor: Tensor, other: object) -> Any:
    """Torch's `isfinite` is `(g == g) * (g.abs() != inf)`."""
    if _are_same(tensor, other):
        return _single_out(tensor, torch.isnan, mark=not equal)
    if isinstance(other, Tensor):
        return NotImplemented
    if other == math.inf and _numbers(tensor, Form.MAGNITUDE, Form.SQUARE):
        return _single_out(tensor, torch.isinf, mark=equal, nan_hides=True)
    return _single_out(tensor, Tensor.bool, mark=not equal) if other == 0 else NotImplemented


def _not(tensor: Tensor) -> Any:
    known = _flags(tensor)
    return NotImplemented if known is None else Derived(known._replace(mark=not known.mark), tensor.shape)


def _join(mark: bool, one: Tensor, other: Any) -> Any:
    """Single out the elements that either does: `|` where they are marked True, and `&` where they are marked False."""
    left, right = _flags(one), _flags(other)
    if left is None or right is None or not left.mark == right.mark == mark or one.shape != other.shape:
        return NotImplemented
    return Derived(Flags(left.found | right.found, left.unsure | right.unsure, mark), one.shape)


# Reductions


def _reduction(whole: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(tensor: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
        result = whole(tensor, **kwargs) if covers_all(tensor, dim) else NotImplemented
        return result.reshape([1] * tensor.ndim) if keepdim and result is not NotImplemented else result

    return reduce


def _sum_of_squares(known: Numbers) -> Tensor:
    """An element that has overflowed its dtype makes the sum infinite, in any dtype."""
    return known.squares.masked_fill(known.largest.isinf(), math.inf)


def _sum(tensor: Tensor, dtype: torch.dtype | None = None) -> Any:
    if (known := _numbers(tensor, Form.SQUARE)) is None or dtype not in (None, torch.float32, torch.float64):
        return NotImplemented
    return _sum_of_squares(known).to(dtype or tensor.dtype)


def _mean(tensor: Tensor, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or tensor.dtype
    total = _sum(tensor, torch.promote_types(dtype, torch.float32))  # the type in which torch adds up
    return total if total is NotImplemented else (total / tensor.numel()).to(dtype)


def _dot(one: Tensor, other: Tensor) -> Any:
    return _sum(_pow(one, 2)) if _are_same(one, other) and one.ndim == 1 else NotImplemented


def _max(tensor: Tensor) -> Any:
    known = _numbers(tensor, Form.MAGNITUDE, Form.SQUARE)
    return known.largest.clone() if known and tensor.numel() else NotImplemented


def _norm(tensor: Tensor, ord: float | None = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    def whole(tensor: Tensor) -> Any:
        if ord not in (None, 2, math.inf) or (known := _numbers(tensor, Form.SIGNED, Form.MAGNITUDE)) is None:
            return NotImplemented
        norm = known.largest if ord == math.inf else _sum_of_squares(known).sqrt()
        return norm.to(dtype or torch.promote_types(tensor.dtype, torch.float32), copy=True)  # like the gradient's own

    return _reduction(whole)(tensor, dim, keepdim)


def _any(tensor: Tensor) -> Any:
    known = _flags(tensor if tensor.dtype == torch.bool else _compare(False, tensor, 0))
    if known is None or not known.mark:
        return NotImplemented
    torch_private.assert_on_device(
        known.found | ~known.unsure,
        "a sharded gradient with a NaN cannot tell if it also has an inf. Check isnan() first, or use isfinite(), "
        'optimizer.full_grad(param) or grad_mode="full"',
    )
    return known.found.clone()


def _all(tensor: Tensor) -> Any:
    opposite = _not(tensor)
    found = opposite if opposite is NotImplemented else _any(opposite)
    return found if found is NotImplemented else ~found


_VIEWS = {
    _aten.detach.default,
    _aten.alias.default,
    _aten.view.default,
    _aten._unsafe_view.default,
    _aten._reshape_alias.default,
}

# By overload, since the others of the same name write to `out=`, return indices, or reinterpret the bits.
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    _aten.abs.default: _abs,
    _aten.pow.Tensor_Scalar: _pow,
    _aten.mul.Tensor: _multiply,
    _aten._to_copy.default: convert,
    _aten.clone.default: _clone,
    _aten.cat.default: _cat,
    _aten.isnan.default: functools.partial(_single_out, test=torch.isnan),
    _aten.isinf.default: functools.partial(_single_out, test=torch.isinf, nan_hides=True),
    **dict.fromkeys([_aten.eq.Tensor, _aten.eq.Scalar], functools.partial(_compare, True)),
    **dict.fromkeys([_aten.ne.Tensor, _aten.ne.Scalar], functools.partial(_compare, False)),
    **dict.fromkeys([_aten.bitwise_not.default, _aten.logical_not.default], _not),
    **dict.fromkeys([_aten.bitwise_or.Tensor, _aten.logical_or.default], functools.partial(_join, True)),
    **dict.fromkeys([_aten.bitwise_and.Tensor, _aten.logical_and.default], functools.partial(_join, False)),
    **dict.fromkeys([_aten.sum.default, _aten.sum.dim_IntList], _reduction(_sum)),
    **dict.fromkeys([_aten.mean.default, _aten.mean.dim], _reduction(_mean)),
    **dict.fromkeys([_aten.max.default, _aten.amax.default], _reduction(_max)),
    **dict.fromkeys([_aten.any.default, _aten.any.dim], _reduction(_any)),
    **dict.fromkeys([_aten.all.default, _aten.all.dim], _reduction(_all)),
    **dict.fromkeys([_aten.dot.default, _aten.vdot.default], _dot),
    **dict.fromkeys([_aten.linalg_vector_norm.default, _aten.norm.Scalar, _aten.norm.ScalarOpt_dim], _norm),
}
