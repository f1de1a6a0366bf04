"""Lets `model.to()` work on weights that we watch.

For a DTensor or one of torchao's weights, even a move that changes nothing ends in `torch.utils.swap_tensors`. That
refuses a tensor which has a weak reference, and leaves its hooks in place but dead. It keeps the tensor's identity,
which is all that our references are for. So they get a class that it overlooks, and our hooks are put back.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from . import patches

OUR_HOOK = "is_ours"  # an attribute of a hook
_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class TensorRef(weakref.ref[Any]):
    """Use it for any weak reference to a weight or a gradient."""

    __slots__ = ()


class _Key(WeakIdRef):
    __slots__ = ()


def weight_table() -> WeakIdKeyDictionary:
    return WeakIdKeyDictionary(ref_type=_Key)


def revive_hooks(tensor: Tensor) -> None:
    """After a swap, autograd knows nothing of the tensor's tables of hooks, nor of a hook that is added to one."""
    for name in _TABLES:
        if table := getattr(tensor, name):
            setattr(tensor, name, table)


@functools.cache
def install() -> None:
    def others(tensor: Tensor) -> list[object]:
        return [each for each in weakref.getweakrefs(tensor) if type(each) not in (TensorRef, _Key)]

    vars(torch.utils)["weakref"] = SimpleNamespace(**vars(weakref) | {"getweakrefs": others})
    patches.wrap(torch.utils, "swap_tensors", _keep_hooks)


def _keep_hooks(run: Callable[[], None], t1: Tensor) -> None:
    if not any(hasattr(hook, OUR_HOOK) for name in _TABLES for hook in (getattr(t1, name) or {}).values()):
        return run()
    dtype, grad_dtype = t1.dtype, t1.grad_dtype
    run()
    revive_hooks(t1)
    if t1.dtype == dtype != grad_dtype:  # as fp16 weights have fp32 gradients
        t1.grad_dtype = grad_dtype
