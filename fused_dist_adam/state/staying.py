"""The tensors of `optimizer.state` under `offload_state=True`, which stay on the host.

Lightning, and many scripts after loading a checkpoint, move each tensor of the state to the GPU. The whole state would
then lie where it was said not to fit. So a bare `to(device)` returns the tensor itself, and warns once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._platform import torch_private
from ..errors import Warnings
from .part import StatePart


class Unmarked(Tensor):
    """A base for subclasses that only override a method. Results, copies and pickles of them are plain tensors."""

    __torch_function__ = torch_private.PLAIN_TORCH_FUNCTION

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())


class _Staying(Tensor):
    warnings: Warnings | None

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


class _StayingPart(_Staying, StatePart):
    """A rank's flat part."""


class _StayingWhole(_Staying, Unmarked):
    """A moment in its parameter's shape."""


def staying(tensor: Tensor, is_part: bool, warnings: Warnings) -> Tensor:
    kind: type[_Staying] = _StayingPart if is_part else _StayingWhole
    result = tensor.as_subclass(kind)
    result.warnings = warnings
    return result
