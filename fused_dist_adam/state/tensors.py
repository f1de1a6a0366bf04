"""The tensors that a script finds in `optimizer.state`.

Note [Saved is live]
--------------------
An entry of `optimizer.state` has the keys that a checkpoint has, since frameworks such as torchtitan rebuild one from
the other. What stands under a key depends on what this rank stores:

    the whole value                  a `StateTensor` in the parameter's shape, or a DTensor that is cut as it is
    some elements of it              a flat `StatePart`, which refuses whatever would take it for the whole
    codes, such as 8-bit moments     a `Decoded`, which turns into one of those two for each operation
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._platform import torch_private
from ..errors import Warnings

_NOT_THE_WHOLE = (
    "{what} needs the whole tensor, but optimizer.state holds only this rank's flat part of it. To read or edit a "
    "moment in the parameter's shape, use `with optimizer.full_state(param) as state:`; for its norm, "
    "optimizer.state_norms(); to save it, optimizer.state_dict(). If you mean just this part, call to_local() on it"
)
_NOT_A_DTENSOR = (
    "{what} would cover only this rank's part. This value of optimizer.state is decoded for each use, so it fails "
    "isinstance(value, DTensor), though it is sharded like one. Call full_tensor() or to_local() on it first"
)
# Names of torch's functions, without leading and trailing underscores. The first set reads and writes no element.
_METADATA = {"get", "set", "size", "numel", "nelement", "dim", "ndimension", "stride", "len", "element_size", "dir"}
_METADATA |= {"data_ptr", "untyped_storage", "storage", "typed_storage", "storage_offset", "get_device", "use_count"}
_METADATA |= {"share_memory", "record_stream", "requires_grad"}
_COPIES = {"to", "cpu", "cuda", "pin_memory", "clone", "detach", "contiguous", "copy", "type", "type_as", "format"}
_COPIES |= {"float", "double", "half", "bfloat16", "flatten", "view", "reshape"}
_OPERATORS = {"add", "sub", "mul", "truediv", "div", "pow", "and", "or", "xor", "invert", "zero", "fill"}


class Unmarked(Tensor):
    """A base for subclasses that only override a method. Results, copies and pickles of them are plain tensors."""

    __torch_function__ = torch_private.PLAIN_TORCH_FUNCTION

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())


class Elements(NamedTuple):
    """Two parts for which this is equal hold the same elements of their parameters."""

    shape: torch.Size  # of the whole
    order: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...]


class PartShape(list[int]):
    """That of a part, which also equals its parameter's.

    Scripts pick the moments out of an entry with `value.shape == param.shape`, and would silently pass over a part. It
    is no tuple, since `torch.Size` would then answer that comparison itself.
    """

    def __init__(self, own: Iterable[int], whole: torch.Size) -> None:
        super().__init__(own)
        self._whole = whole

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(other) in (tuple(self), self._whole)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __add__(self, other: Any) -> Any:
        return torch.Size([*self, *other])

    def __radd__(self, other: Any) -> Any:
        return torch.Size([*other, *self])

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return torch.Size, (tuple(self),)

    def numel(self) -> int:
        return math.prod(self)


class StateTensor(Unmarked):
    staying: Warnings | None = None  # set under `offload_state=True`
    elements: Elements | None = None  # set if it is only a part

    @classmethod
    def on(cls, memory: Tensor, **attributes: Any) -> Any:
        """It is no view of `memory`, which would keep that alive after the script has pointed `.data` elsewhere."""
        tensor = Tensor._make_subclass(cls, memory)
        vars(tensor).update(attributes)
        return tensor

    def to_local(self) -> Tensor:
        """This rank's elements, as an ordinary tensor. Editing it in place edits the state."""
        with torch_private.as_plain_tensors():
            return self.detach()

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning, and many scripts after loading a checkpoint, move each tensor of the state to the GPU.

        Under `offload_state=True` it would then lie where it was said not to fit, so a bare `to(device)` leaves it.
        """
        given = [*args, *(value for name, value in kwargs.items() if name != "non_blocking")]
        is_device = len(given) == 1 and type(given[0]) in (torch.device, str, int)
        if self.staying is None or not is_device or str(given[0]).startswith("cpu"):
            return super().to(*args, **kwargs)
        self.staying.once(
            "offload_state=True keeps the tensors of optimizer.state on the host, so to(device) leaves them there. "
            "For a copy on the device, call to(device, copy=True)"
        )
        return self


class StatePart(StateTensor):
    """Some elements of a value, flat. It can be moved, copied and computed on element by element."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None) -> Any:
        if Decoded in types:
            return NotImplemented
        kwargs, name = kwargs or {}, _name_of(func)
        with torch_private.as_plain_tensors():
            if _is_getter_of_tensor(func, args):
                return args[0]._derived(args[0].detach())  # unlike `.data`, it shares the count of edits
            if _is_metadata(name):
                return _metadata(func, args, kwargs)
            if not _is_elementwise(name.removeprefix("foreach_")):
                _refuse(name)
            operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            if not name.startswith("foreach_"):
                return _part_among(name, operands)._result(name, func(*args, **kwargs), operands)
            lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
            parts = [_part_among(name, row) for row in zip(*lists, strict=True)]
            results = func(*args, **kwargs)
            return results and tuple(
                part._result(name, each, operands) if part is not None else each
                for part, each in zip(parts, results, strict=True)
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        _refuse("saving")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StatePart({self.to_local()!r})"

    def _derived(self, plain: Tensor) -> Tensor:
        """The root of a part, say, is a part too."""
        plain.__class__ = StatePart
        vars(plain)["elements"] = self.elements
        return plain

    def _result(self, name: str, result: Any, operands: list[Tensor]) -> Any:
        if not isinstance(result, Tensor) or any(result is operand for operand in operands):
            return result
        if result.shape != self.shape:  # `max`, say, is elementwise only with two operands
            _refuse(name)
        return self._derived(result)


class Decoded(StateTensor):
    """A value that is not stored as it is shown. Each operation reads it, and one that edits it writes it back.

    Its own memory is a single NaN. Copies of it are ordinary tensors of the state, and views of it are `Decoded` too.
    """

    read: Callable[[], Tensor]
    write: Callable[[Tensor], object]

    @classmethod
    def like(cls, shape: Iterable[int], dtype: torch.dtype, device: torch.device, **attributes: Any) -> Decoded:
        filler = torch.nan if dtype.is_floating_point else 0
        return cls.on(torch.full((), filler, dtype=dtype, device=device).expand(*[tuple(shape)]), **attributes)

    @classmethod
    def __torch_function__(cls, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, first = kwargs or {}, _name_of(func), args[0] if args else None
        if isinstance(first, cls):
            if name == "detach" or (_property_of(func) == "data" and name == "get"):
                return first
            if _property_of(func) == "data":
                return None if args[1] is first else first.hold(decoded(args[1]))
            with torch_private.as_plain_tensors():
                if name == "to" and func(probe := first.new_empty(0), *args[1:], **kwargs) is probe:
                    return first
                if _is_metadata(name) and not _is_getter_of_tensor(func, args):
                    return _metadata(func, args, kwargs)
        owners = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        values = {key: decoded(owner) for key, owner in owners.items()}
        versions = {key: value._version for key, value in values.items()}

        def call(values: dict[int, Tensor]) -> Any:
            plain_args, plain_kwargs = tree_map_only(cls, lambda owner: values[id(owner)], (args, kwargs))
            return func(*plain_args, **plain_kwargs)

        result = call(values)
        is_in_place = name.startswith("foreach_") and func.__name__.endswith("_")  # a DTensor does not count those
        written = set(map(id, first)) if is_in_place and first else set()
        for key, value in values.items():
            if value._version != versions[key] or key in written:
                owners[key]._store(value)
        if isinstance(result, numpy.ndarray):
            result.flags.writeable = False
        places = {id(leaf): place for place, leaf in enumerate(tree_leaves(result))}

        def linked(leaf: Tensor) -> Tensor:
            if any(placement.is_partial() for placement in getattr(leaf, "placements", ())):
                raise RuntimeError(_NOT_A_DTENSOR.format(what=name))
            for key, value in values.items():
                if leaf is value:
                    return owners[key]
                if _storage_of(leaf) is _storage_of(value):
                    place = places[id(leaf)]
                    return owners[key]._view(leaf, lambda whole: tree_leaves(call({key: whole}))[place])  # noqa: B023
            return leaf

        return tree_map_only(Tensor, linked, result)

    def __getattr__(self, name: str) -> Any:
        if name in ("full_tensor", "redistribute", "placements", "device_mesh"):  # those of a DTensor
            return getattr(decoded(self), name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return decoded(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(decoded(self))

    def to_local(self) -> Tensor:
        return self._view(decoded(self).to_local(), lambda whole: whole.to_local())

    def hold(self, value: Tensor) -> None:
        """Stand for `value` from now on, as after `self.data = value`."""
        with torch_private.as_plain_tensors():
            self.data = Decoded.like(value.shape, value.dtype, value.device)
        self.read, self.write = (lambda: value), (lambda edited: None)

    def _store(self, value: Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.write(value)
        torch.autograd.graph.increment_version(self)

    def _view(self, example: Tensor, take: Callable[[Any], Tensor]) -> Decoded:
        def write(edited: Tensor) -> None:
            take(whole := self.read()).copy_(edited)
            self._store(whole)

        return Decoded.like(example.shape, example.dtype, example.device, read=lambda: take(self.read()), write=write)


class Expired(Tensor):
    """What a DTensor holds once its values are out of date. Any use of it raises `reason`."""

    reason: str

    __torch_function__ = torch_private.PLAIN_TORCH_FUNCTION

    @classmethod
    def put_into(cls, dtensor: Tensor, reason: str) -> None:
        local = torch_private.local_tensor(dtensor)
        expired = torch_private.without_storage(cls, local.shape, local.dtype, local.device)
        expired.reason = reason
        torch_private.set_local_tensor(dtensor, expired)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)).refuse()

    def refuse(self, *args: Any) -> NoReturn:
        raise RuntimeError(self.reason)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Expired({self.reason!r})"

    __create_write_items__ = __create_chunk_list__ = __reduce_ex__ = __deepcopy__ = refuse


def decoded(value: Any) -> Any:
    """`value`, unless it is a `Decoded`."""
    if not isinstance(value, Decoded):
        return value
    with torch.inference_mode(False), torch.no_grad():
        return value.read()


def _name_of(func: Any) -> str:
    return str(getattr(func, "__name__", func)).strip("_")


def _property_of(func: Any) -> str:
    """The attribute that `func` gets or sets, if any."""
    return func.__self__.__name__ if getattr(func, "__name__", "") in ("__get__", "__set__") else ""


def _is_getter_of_tensor(func: Any, args: Any) -> bool:
    return len(args) == 1 and _property_of(func) in ("data", "T", "H", "mT", "mH", "real")


def _is_metadata(name: str) -> bool:
    return name in _METADATA or (name.startswith(("is_", "new_")) and name != "is_nonzero")


def _metadata(func: Any, args: Any, kwargs: Any) -> Any:
    if not torch_private.SENDS_ASK_THE_CLASS and func is Tensor.is_complex:
        _refuse("sending")
    result = func(*args, **kwargs)
    if (elements := getattr(args[0] if args else None, "elements", None)) is None:
        return result
    if (_property_of(func) or _name_of(func)) in ("ndim", "dim", "ndimension"):  # scripts pick the matrices by it
        return len(elements.shape)
    return PartShape(result, elements.shape) if type(result) is torch.Size else result


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name in _COPIES or name.endswith("_like") or name in _OPERATORS or (name[0] in "ir" and name[1:] in _OPERATORS):
        return True
    packet = None if name == "equal" else getattr(torch.ops.aten, name, None)  # which torch tags as pointwise
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _part_among(name: str, operands: Iterable[Any]) -> Any:
    """The first part, after checking that element `i` is the same element of the parameter in all operands."""
    part = next((operand for operand in operands if isinstance(operand, StatePart)), None)
    if part is None:
        return None
    for operand in operands:
        if isinstance(operand, StatePart):
            fits = operand.elements == part.elements
        elif isinstance(operand, Tensor) and operand.numel() != 1 and name not in ("to", "type_as"):
            fits = name.endswith("copy") and operand.shape == part.shape  # a buffer that the script offloads to
        else:
            fits = True
        if not fits:
            _refuse(f"{name} with another tensor")
    return part


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(_NOT_THE_WHOLE.format(what=what))


def _storage_of(tensor: Tensor) -> object:
    return torch_private.local_tensor(tensor).untyped_storage()
