"""Copies and sums of flat CPU tensors whose results this core will not read soon.

An ordinary store first fetches its cache line, from memory or from the peer that read it last. These do not.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...kernels.native import cpu_extension
from .base import Contents, Grads, fill

_LARGE = 2**15  # bytes
_extension = functools.cache(cpu_extension)


def copy(target: Tensor, source: Tensor) -> None:
    if _is_raw(source, target):
        _stream(target, source, 0)
    else:
        target.copy_(source)


def add(target: Tensor, first: Tensor, second: Tensor | None) -> None:
    """None stands for zeros."""
    if target.dtype == torch.float32 and second is not None and _is_raw(first, target) and _is_raw(second, target):
        _stream(target, first, second.data_ptr())
    else:
        torch.add(first, 0 if second is None else second, out=target)


def pack(contents: Contents, grads: Grads, start: int, target: Tensor) -> None:
    """As `Contents.pack`."""
    small = []
    for where, values in contents.within(grads, start, target.numel()):
        if values is None or values.nbytes < _LARGE:
            small.append((target[where], values))
        else:
            copy(target[where], values)
    fill([part for part, _ in small], [values for _, values in small])


def _is_raw(tensor: Tensor, target: Tensor) -> bool:
    """Whether the tensor is large, and its memory holds its values, laid out as the target's."""
    if target.nbytes < _LARGE or type(tensor) is not Tensor or tensor.is_neg() or not tensor.data_ptr():
        return False
    alike = (tensor.dtype, tensor.shape, tensor.device) == (target.dtype, target.shape, target.device)
    return alike and tensor.is_contiguous() and target.is_contiguous()


def _stream(target: Tensor, source: Tensor, addend: int) -> None:
    _extension().stream(target.data_ptr(), source.data_ptr(), addend, target.nbytes, torch.get_num_threads())
