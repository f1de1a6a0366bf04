"""What the optimizer knows about one parameter."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._platform import subclasses, torch_private
from ..comm import mesh
from ..options import FLOAT_DTYPES, Options
from ..plan.layout import Fragment
from .formats import ENCODED_KEYS, MASTER, Field, StateSchema, formats_for
from .home import Home

_widened: Counter[int] = Counter()  # for each fp16 parameter's id, the live `ParamInfo`s that need fp32 gradients


class Names(NamedTuple):
    given: str | None  # to the optimizer
    in_model: str | None


class ParamInfo:
    """A parameter, and its row in every per-parameter table. For a DTensor, the shape is this rank's local one."""

    home: Home  # set before it is placed

    def __init__(
        self, row: int, group: int, name: str | None, param: Tensor, options: Options, rule: StateSchema | None = None
    ) -> None:
        """A parameter without a `rule` has no state: its gradient is reduced, but another optimizer updates it."""
        self.rule = rule or StateSchema()
        # Any other key of `optimizer.state[param]` is the script's.
        self.own_keys = ("step", *self.rule.moments, MASTER, *ENCODED_KEYS)
        self.row = row
        self.group = group
        self.name = name
        self.param = param
        self.is_dtensor = torch_private.is_dtensor(param)
        if torch.nn.parameter.is_lazy(param):
            raise ValueError(f"parameter {name or row} is lazy; run one forward to materialize it before the optimizer")
        self._note_kind()
        self.device = self.data.device
        self.note_layout()
        self.slice_shapes: list[torch.Size] = []  # if it is one of several slices, those of all: Note [Slices]
        self.slice_names: list[Names] = []  # likewise
        self.first_index = 0  # if it is a slice of a larger parameter, where it starts there
        self.may_widen = True  # see `widen_gradient`
        self._widens = False
        self.set_dtypes(options)
        # A frozen parameter has none of the following until it first gets a gradient.
        self.weight: Tensor | None = None  # all of it, flat, in memory order
        self.lent: UntypedStorage | None = None  # the parameter's own storage object on `weight`: Note [Moved weights]
        self.outside: UntypedStorage | None = None  # its storage instead, while it is mirrored
        self.fragments: list[Fragment] = []  # the parts that this rank updates
        self.state: dict[str, Tensor] = {}  # flat, with the fragments end to end
        self.fields: dict[str, Field] = {}  # what each tensor of `state` is

    @property
    def data(self) -> Tensor:
        """The tensor that holds this rank's values. See Note [Wrapped weights] in _platform/subclasses.py."""
        local = torch_private.local_tensor(self.param)
        return local if self.inner_name is None else getattr(local, self.inner_name, local)

    @functools.cached_property
    def label(self) -> str:
        return f"parameter {self.name!r}" if self.name else f"parameter {self.row} (shape {list(self.param.shape)})"

    @property
    def is_placed(self) -> bool:
        return self.weight is not None

    @property
    def is_slice(self) -> bool:
        return bool(self.slice_shapes)

    @property
    def room(self) -> int:
        """The elements that its bucket has for it. All slices have the same, so that their buckets are alike."""
        return max((shape.numel() for shape in self.slice_shapes), default=self.numel)

    @property
    def has_fp16_gradient(self) -> bool:
        """Whether autograd would make fp16 gradients, had no optimizer of ours asked for fp32 ones."""
        param = self.param
        return param.dtype == torch.float16 and (param.grad_dtype == torch.float16 or id(param) in _widened)

    @property
    def owned(self) -> int:
        return sum(fragment.numel for fragment in self.fragments)

    def note_layout(self) -> None:
        data = self.data
        self.shape = data.shape
        self.numel = data.numel()
        has_strides = self._is_usual_kind  # a frozen parameter may be sparse, or have no memory of its own
        self.location = location(data) if has_strides else None  # where the script last put it
        self.is_dense = has_strides and _is_dense(data)  # without gaps between its elements
        self.strides = data.stride() if self.is_dense else torch.empty(self.shape, device="meta").stride()
        self.order = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])  # outermost dimension first
        vars(self).pop("label", None)

    def set_dtypes(self, options: Options) -> None:
        has_formats = self._has_formats(self.dtype, options)
        self.can_train = self._is_usual_kind and has_formats  # otherwise it is frozen, and never gets a place or state
        dtype = self.dtype if self.can_train else torch.float32
        self.formats = formats_for(self.rule, options.precision(dtype))
        self._options = options
        self.precision, self.wire_dtype = options.dtypes(dtype)
        self.shard_dtype = options.shard_dtype(self.precision)
        # A gradient that autograd made in bf16 can travel in bf16 with no loss. See Note [Narrow wire].
        is_free = options.grad_sync_dtype is None and self.dtype == torch.bfloat16
        self.narrow_wire = self.dtype if is_free else self.wire_dtype

    def check_conversion(self) -> None:
        """Refuse a parameter that has become one that the constructor would have refused."""
        _kind_of(self.param, self.label)
        self._has_formats(self.param.dtype, self._options)

    def note_conversion(self) -> None:
        """Take the dtype and the shape that the parameter has now. It must not be placed."""
        self._note_kind()
        self.set_dtypes(self._options)
        if self.data.shape != self.shape:  # all ranks have made the same change
            self.slice_shapes = [self.data.shape] * len(self.slice_shapes)
        self.note_layout()

    def flatten(self, tensor: Tensor) -> Tensor:
        """Return the elements of a tensor of this shape in the weight's memory order: a view, if its strides match."""
        if tensor.stride() == self.strides:
            return self.in_memory_order(tensor)
        return tensor.permute(self.order).contiguous().view(-1)

    def lies_like_weight(self, tensor: Tensor) -> bool:
        """Whether a tensor of this shape has its elements in the weight's memory order, without gaps."""
        return tensor.permute(self.order).is_contiguous()

    def in_memory_order(self, dense: Tensor) -> Tensor:
        """A flat view of a tensor whose elements already lie as the weight's do."""
        return dense.as_strided((self.numel,), (1,))

    def unflatten(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)

    def owned_part(self, flat: Tensor, device: torch.device | None = None) -> Tensor:
        """Return a copy of this rank's elements of a flattened tensor. They are joined on `device`, to save memory."""
        parts = [flat[:0], *(flat[fragment.start : fragment.stop] for fragment in self.fragments)]
        return torch.cat([part.to(device) for part in parts])

    def is_swapped_out(self) -> bool:
        """Whether the script has pointed the parameter elsewhere, but still holds a tensor on the memory it left."""
        left = self.lent if self.outside is None else self.outside
        return left is not None and left is not self.data.untyped_storage() and torch_private.storage_users(left) > 0

    def current_weights(self, fragment: Fragment) -> Tensor:
        """A fragment's weights, as the model has them.

        A script may convert the model, or swap in averaged weights, just while it saves. Then these are the weights
        that were being trained, which the state belongs to.
        """
        flat = self.weight
        if flat is None or not (self.was_converted() or self.is_swapped_out()):
            flat = self.flatten(self.data.detach())
        return flat[fragment.start : fragment.stop]

    def fragment_states(self) -> list[dict[str, Tensor]]:
        """For each fragment, views of its part of the state."""
        if len(self.fragments) < 2:
            return [dict(self.state) for _ in self.fragments]
        parts = {key: tensor.split(self.field_lengths(self.fields[key])) for key, tensor in self.state.items()}
        return [{key: split[index] for key, split in parts.items()} for index in range(len(self.fragments))]

    def field_lengths(self, field: Field) -> list[int]:
        return [field.size(part.numel) for part in self.fragments]

    def local_gradient(self, grad: Tensor) -> Tensor:
        local = mesh.local_gradient(self.param, grad) if self.is_dtensor else grad
        return getattr(local, self.inner_name) if self.inner_name and subclasses.is_wrapper(local) else local

    def as_gradient(self, flat: Tensor) -> Tensor:
        return mesh.like_parameter(self.param, self.unflatten(flat)) if self.is_dtensor else self.unflatten(flat)

    def widen_gradient(self) -> None:
        """`GradScaler` refuses fp16 gradients, so fp16 weights get fp32 ones."""
        if self.may_widen and self.has_fp16_gradient and self.param.grad is None:
            self.param.grad_dtype = torch.float32
            if not self._widens:
                self._widens = True
                _widened[id(self.param)] += 1
                weakref.finalize(self, _narrow_gradient, self.param).atexit = False

    def was_converted(self) -> bool:
        data = self.data
        now = data.dtype, data.device, data.shape, _wrapper_type(self.param)
        return now != (self.dtype, self.device, self.shape, self._wrapper_type)

    def describe(self, is_slice: bool = False) -> str:
        """Everything about the parameter on which the ranks must agree."""
        order = [dim for dim in self.order if self.shape[dim] > 1]
        layout = f"{len(self.shape)} dimensions" if is_slice else f"{list(self.shape)}, memory order {order},"
        frozen = "" if self.param.requires_grad else ", frozen"
        if not self.can_train:
            frozen += f", stored as {[(list(part.shape), part.dtype) for part in subclasses.stored_parts(self.data)]}"
        return (
            f"{layout} {self.dtype} on {self.device.type}, in group {self.group}, "
            f"state {self.precision.state}, sent as {self.wire_dtype} and "
            f"{self.precision.rounding}{frozen}"
        )

    def _note_kind(self) -> None:
        self._is_usual_kind, self.inner_name = _kind_of(self.param, self.label)
        self._wrapper_type = _wrapper_type(self.param)
        self.dtype = self.param.dtype

    def _has_formats(self, dtype: torch.dtype, options: Options) -> bool:
        """Whether the state of a weight of this dtype can be stored. If not, it raises unless the weight is frozen."""
        try:
            formats_for(self.rule, options.precision(dtype if dtype in FLOAT_DTYPES else torch.float32))
        except ValueError as error:
            if self.param.requires_grad:
                raise ValueError(f"{self.label} {error}") from None
            return False
        return True


def location(data: Tensor) -> tuple[int, tuple[int, ...]]:
    return data.data_ptr(), data.stride()


def check_disjoint(infos: Sequence[ParamInfo]) -> None:
    """Two updates of one element would race, and moving both parameters into buckets would untie them."""

    def extent(info: ParamInfo) -> tuple[str, int, int, int]:
        start = info.data.data_ptr()
        # Strided views may interleave without sharing an element, so only their first counts.
        return str(info.device), start, start + (info.numel if info.is_dense else 1) * info.data.itemsize, info.row

    by_row = {info.row: info for info in infos}
    for first, second in itertools.pairwise(sorted(extent(info) for info in infos if info.numel and info.can_train)):
        if first[0] == second[0] and second[1] < first[2]:
            raise ValueError(
                f"{by_row[first[3]].label} and {by_row[second[3]].label} overlap in memory. To tie weights, give both "
                "modules the same Parameter object, and pass it to the optimizer once"
            )


def _narrow_gradient(param: Tensor) -> None:
    _widened[id(param)] -= 1
    if not _widened[id(param)]:
        del _widened[id(param)]
        grad, param.grad = param.grad, None
        param.grad_dtype = param.dtype
        param.grad = grad.to(param.dtype) if type(grad) is Tensor else None


def _wrapper_type(param: Tensor) -> type | None:
    local = torch_private.local_tensor(param)
    return type(local) if subclasses.is_wrapper(local) else None


def _kind_of(param: Tensor, label: str) -> tuple[bool, str | None]:
    """Whether a kernel can update it, which only a frozen one need not allow; and its inner tensor's name, if any."""
    data = torch_private.local_tensor(param)
    if data.is_meta:
        raise ValueError(f"{label} is on the meta device; materialize the model before building the optimizer")
    inner_name = subclasses.name_of_values(data) if subclasses.is_wrapper(data) else None
    obstacle = _obstacle(data if inner_name is None else getattr(data, inner_name))
    if obstacle and param.requires_grad:
        raise ValueError(f"{label} {obstacle}")
    return not obstacle, inner_name


def _obstacle(data: Tensor) -> str:
    """What keeps a kernel from updating this tensor, and the way round it."""
    if subclasses.is_wrapper(data):
        return (
            f"is a {type(data).__name__}, which does not keep its values in one plain tensor that a kernel could "
            "update; freeze it, or use torch.optim for it"
        )
    if data.is_complex():
        return "is complex; store it as torch.view_as_real(...), or use torch.optim for it"
    if data.layout != torch.strided:
        return "is sparse, which the kernels cannot update; make it dense"
    if data.dtype not in FLOAT_DTYPES:
        return f"has dtype {data.dtype}; freeze it, or use one of {list(FLOAT_DTYPES)}"
    if data.numel() and any(size > 1 and stride == 0 for size, stride in zip(data.shape, data.stride(), strict=True)):
        return "is an expanded view whose elements overlap in memory; clone() it"
    return ""


def _is_dense(data: Tensor) -> bool:
    strides = data.stride()
    return data.is_contiguous() or data.permute(sorted(range(data.ndim), key=lambda d: -strides[d])).is_contiguous()
