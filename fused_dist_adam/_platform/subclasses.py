"""Tensor subclasses that have no memory of their own, and keep their values in other tensors.

Note [Wrapped weights]
----------------------
torchao's weights for float8, int8 and BitNet training each wrap one ordinary tensor. They quantize it in forward or for
FSDP2's all-gather, and pass any other operation on to it. So updating that inner tensor is all that torch's AdamW does,
and it is `ParamInfo.data`. The wrapper is never replaced, so it keeps its settings, and any scale that the script
computes for it after a step. A subclass that stores its values in another form, as quantized ones do, must stay frozen.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    """By the names of their attributes."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else vars(wrapper)
    return {name: inner for name in names if isinstance(inner := getattr(wrapper, name), Tensor)}


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """Plain strided tensors on all the memory that holds any kind of tensor. Writing to them writes to it."""
    if is_wrapper(tensor):
        return [part for inner in inner_tensors(tensor).values() for part in stored_parts(inner)]
    tensor = tensor.detach()
    if tensor.layout == torch.strided:  # an expanded dimension has one element in memory
        shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        return [tensor.as_strided(shape, tensor.stride())]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def name_of_values(wrapper: Tensor) -> str | None:
    """The attribute that holds the wrapper's values as a plain tensor, if updating that updates the wrapper."""
    like = wrapper.shape, wrapper.dtype, wrapper.device
    inner = inner_tensors(wrapper)
    names = [name for name, each in inner.items() if (each.shape, each.dtype, each.device) == like]
    if len(names) != 1 or is_wrapper(inner[names[0]]):
        return None
    try:
        return names[0] if _passes_updates_on(wrapper, names[0]) else None
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a subclass may refuse an operation in any way
        return None


@torch.no_grad()
def _passes_updates_on(wrapper: Tensor, name: str) -> bool:
    """Try AdamW's operations on a copy. A subclass that scales, rounds or keeps a cache current would show here."""
    copy = wrapper.clone()
    others = inner_tensors(copy)
    values = others.pop(name)
    if values.numel() and values.data_ptr() == getattr(wrapper, name).data_ptr():
        return False
    expected = {key: other.clone() for key, other in others.items()} | {name: values.fill_(0.7).clone()}
    for tensor in (copy, expected[name]):
        tensor.mul_(0.9).addcdiv_(values.new_ones(()).expand_as(values), values.new_full((), 7).expand_as(values))
    actual = inner_tensors(copy)
    return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in expected)
