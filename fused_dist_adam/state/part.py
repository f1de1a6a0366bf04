"""A rank's flat part of a moment, as a script sees it in `optimizer.state`.

It computes as any tensor does. But it warns once when a script seems to take it for the whole moment.
"""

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


class StatePart(Tensor):
    warnings: Warnings | None = None

    @classmethod
    def of(cls, flat: Tensor, warnings: Warnings | None) -> StatePart:
        part = flat.as_subclass(cls)
        part.warnings = warnings
        return part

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
