"""The subclasses of `Tensor` that a script finds in `optimizer.state`, where a plain tensor would mislead it."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._platform import torch_private
from ..errors import Warnings

_WARNING = (
    "{what} was applied to a tensor of optimizer.state, which is only this rank's flat part of the whole. To read or "
    "edit a moment in the parameter's shape, use `with optimizer.full_state(param) as state:`; for its norm, "
    "optimizer.state_norms(); to save it, optimizer.state_dict()"
)
# Any operation that changes the shape warns. These keep it, or return no tensor, and still pick out elements.
_BY_POSITION = {"__getitem__", "__setitem__", "__array__", "__iter__", "item", "numpy", "tolist", "put", "put_"}
_BY_POSITION_PREFIXES = ("index_", "scatter", "sort", "argsort", "cum", "roll", "flip")
_SHAPE_IS_NOT_ITS_OWN = ("new_", "__get__")
_GET_DATA = vars(torch._C.TensorBase)["data"].__get__


class _WithWarnings(Tensor):
    warnings: Warnings | None = None

    @classmethod
    def of(cls, plain: Tensor, warnings: Warnings | None) -> Tensor:
        tensor = plain.as_subclass(cls)
        tensor.warnings = warnings
        return tensor


class StatePart(_WithWarnings):
    """A rank's flat part of a moment. It computes as any tensor does, but warns once if it is taken for the whole."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None) -> Any:
        parts = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        name = getattr(func, "__name__", "")
        with torch_private.as_plain_tensors():
            result = func(*args, **(kwargs or {}))
            if not parts or name.startswith(_SHAPE_IS_NOT_ITS_OWN):
                return parts[0]._derived(result) if parts and func == _GET_DATA else result
            shapes = {part.shape for part in parts}
            reshapes = any(isinstance(leaf, Tensor) and leaf.shape not in shapes for leaf in tree_leaves(result))
            if reshapes or name in _BY_POSITION or name.startswith(_BY_POSITION_PREFIXES):
                parts[0]._warn(name.strip("_"))
                return result
            is_given = any(result is leaf for leaf in tree_leaves((args, kwargs)))
            return result if is_given else parts[0]._derived(result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._warn("saving")
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return StatePart.of(copy.deepcopy(self._plain()), self.warnings)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> Tensor:
        with torch_private.as_plain_tensors():
            return self.detach()

    def _derived(self, result: Any) -> Any:
        """The root of a part, say, is a part too."""
        return StatePart.of(result, self.warnings) if type(result) is Tensor else result

    def _warn(self, what: str) -> None:
        if self.warnings is not None:
            self.warnings.once(_WARNING.format(what=what), key=_WARNING)


class Unmarked(Tensor):
    """A base for subclasses that only override a method. Results, copies and pickles of them are plain tensors."""

    __torch_function__ = torch_private.PLAIN_TORCH_FUNCTION

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())


class _Staying(_WithWarnings):
    """A tensor of the state under `offload_state=True`, which stays on the host.

    Lightning, and many scripts after loading a checkpoint, move each tensor of the state to the GPU. The whole state
    would then lie where it was said not to fit. So a bare `to(device)` returns the tensor itself, and warns once.
    """

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        given = [*args, *(value for name, value in kwargs.items() if name != "non_blocking")]
        is_device = len(given) == 1 and type(given[0]) in (torch.device, str, int)
        if not is_device or str(given[0]).startswith("cpu"):
            return super().to(*args, **kwargs)
        if self.warnings is not None:
            self.warnings.once(
                "offload_state=True keeps the tensors of optimizer.state on the host, so to(device) leaves them there. "
                "For a copy on the device, call to(device, copy=True)"
            )
        return self


class StayingPart(_Staying, StatePart):
    """A rank's flat part."""


class StayingWhole(_Staying, Unmarked):
    """A moment in its parameter's shape."""
