"""The constructor's arguments that exist for Apex's scripts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ...errors import Warnings

_F = TypeVar("_F", bound=Callable[..., None])
_POSITIONS = (
    *("lr", "bias_correction", "betas", "eps", "adam_w_mode", "weight_decay", "amsgrad"),
    *("dtype", "grad_sync_dtype", "param_sync_dtype"),
)
_WITHOUT_EFFECT = {
    "contiguous_param_buffer": "weights are laid out for the all-gather in any case",
    "nccl_ub": "buffers are not registered with NCCL",
}


def accepting_apex_positions(constructor: _F) -> _F:
    """Apex's third argument is a bool, where torch's is `betas`. That tells the two orders apart."""

    @functools.wraps(constructor)
    def construct(self: object, *args: Any, **keywords: Any) -> None:
        if len(args) > 2 and isinstance(args[2], bool):
            named = dict(zip(_POSITIONS, args[1:], strict=False))
            if len(named) < len(args) - 1 or named.keys() & keywords.keys():
                raise TypeError(f"pass each argument once, and those after {_POSITIONS[-1]} by keyword")
            args, keywords = args[:1], keywords | named
        constructor(self, *args, **keywords)

    return cast(_F, construct)


def check_device(device: torch.device | str | int | None, params: Iterable[Tensor]) -> None:
    if device is None:
        return
    wanted = torch.device(device)
    for param in params:
        if wanted.type != param.device.type or wanted.index not in (None, param.device.index):
            raise ValueError(
                f"device={device!r}, but a parameter is on {param.device}, and its state is kept beside it. "
                "Move the model there first, or drop device"
            )


def warn_of_none(warnings: Warnings, **given: bool | None) -> None:
    """For flags that are true by default and change the result. A config's `None` is often meant as the default."""
    for name, value in given.items():
        if value is None:
            warnings.once(f"{name}=None counts as False, although the default is True; pass True or False")


def warn_without_effect(warnings: Warnings, **given: bool) -> None:
    for name, value in given.items():
        if value:
            warnings.once(f"{name}=True has no effect: {_WITHOUT_EFFECT[name]}")
