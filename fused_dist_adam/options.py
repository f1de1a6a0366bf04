"""Validated settings, which may come as a configuration file gives them."""

from __future__ import annotations

import math
from collections.abc import Collection, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ._platform import spellings
from .kernels import Master, Precision

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Torch's groups have these too, to choose among its kernels. Ours show them for the scripts that look.
KERNEL_CHOICES = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_GRAD_MODES = ("auto", "sharded", "full", "external")
_BACKENDS = ("auto", "triton", "cuda", "cpu", "torch")
_MIB = 2**20
_LARGEST_BUCKET = 2**60  # bytes. A larger cap is no cap either
_RAW_BITS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Options:
    """The constructor's keywords, other than hyperparameters and process groups. All ranks must pass the same."""

    distributed_size: int | None = None
    grad_mode: str = "auto"
    average_grad_sync: bool = True
    overlap_grad_sync: bool = True
    overlap_param_sync: bool = False
    bucket_cap_mb: float | None = None
    pipeline_size: int = 2
    dtype: torch.dtype = torch.float32
    grad_sync_dtype: torch.dtype | None = None
    param_sync_dtype: torch.dtype | None = None
    store_params: bool | None = None
    store_param_remainders: bool | None = None
    with_scaled_states: bool = False
    backend: str = "auto"
    static_graph: bool = False
    capturable: bool = False
    sharded_checkpoints: bool = False
    checkpoint_timeout: timedelta | None = None  # None stands for the process group's timeout
    offload_state: bool = False
    shard_accumulation: bool = False
    broadcast_buffers: bool = True
    low_bit: bool = False  # `AdamW8bit`'s formats; the class sets it, and it is no keyword

    def __post_init__(self) -> None:
        """Read values that came as text. Any that makes no sense stays, for `validate` to refuse on all ranks."""
        for names, read in (
            (("dtype", "grad_sync_dtype", "param_sync_dtype"), _read_dtype),
            (("distributed_size", "pipeline_size", "bucket_cap_mb"), read_numbers),
            (("checkpoint_timeout",), _read_seconds),
        ):
            for name in names:
                object.__setattr__(self, name, read(getattr(self, name)))

    @property
    def is_static(self) -> bool:
        return self.static_graph or self.capturable

    @property
    def gathers_overlap_forward(self) -> bool:
        return self.overlap_param_sync and not self.capturable  # a gather cannot outlast a CUDA graph

    def validate(self) -> None:
        for field in fields(self):
            if str(field.type).startswith("bool"):
                require_flag(field.name, getattr(self, field.name), field.default)
        if self.distributed_size is not None:
            require_count("distributed_size", self.distributed_size)
        require_count("pipeline_size", self.pipeline_size)
        _require_choice("grad_mode", self.grad_mode, _GRAD_MODES)
        _require_choice("backend", self.backend, _BACKENDS)
        _require_choice("dtype", self.dtype, FLOAT_DTYPES)
        _require_choice("grad_sync_dtype", self.grad_sync_dtype, (None, *FLOAT_DTYPES))
        _require_choice("param_sync_dtype", self.param_sync_dtype, (None, *FLOAT_DTYPES, *_RAW_BITS))
        cap = self.bucket_cap_mb
        if cap is not None and (cap is True or not (isinstance(cap, Real) and 0 < cap < math.inf)):
            raise ValueError(f"bucket_cap_mb={cap!r} must be a positive number of megabytes")
        timeout = self.checkpoint_timeout
        if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise ValueError(
                f"checkpoint_timeout={timeout!r} must be a positive datetime.timedelta, or a positive number of "
                f"seconds below {timedelta.max.total_seconds():.0e}"
            )
        if self.store_params and self.store_param_remainders:
            raise ValueError("store_params and store_param_remainders are two forms of one master weight; set just one")
        if self.shard_accumulation and self.grad_mode != "sharded":
            raise ValueError(
                "shard_accumulation=True overrules the no_sync() of a wrapper whose reduction the optimizer has taken "
                f'over, which grad_mode="{self.grad_mode}" does not do; pass grad_mode="sharded" too'
            )
        if self.offload_state and self.capturable:
            raise ValueError(
                "offload_state=True cannot be combined with capturable=True: the host would not know when a replayed "
                "step is writing to its memory. Drop one; static_graph=True still allows capturing forward and backward"
            )
        if self.low_bit and (self.with_scaled_states or self.dtype != torch.float32):
            raise low_bit_conflict("with_scaled_states" if self.with_scaled_states else "dtype")
        if self.with_scaled_states and self.dtype.itemsize != 2:
            raise ValueError(
                f"with_scaled_states scales 16-bit state, but dtype={self.dtype}; pass dtype=torch.float16"
            )

    def precision(self, param: torch.dtype) -> Precision:
        """How a weight of type `param` is stored and updated, when its gradient is summed in full precision."""
        wide = torch.promote_types(param, torch.float32)
        wire = self.param_sync_dtype
        rounding = wire if wire is not None and wire.is_floating_point and wire.itemsize < param.itemsize else param
        state = torch.int8 if self.low_bit else wide if self.dtype == torch.float32 else self.dtype
        return Precision(param, wide, state, self._master(param, rounding), rounding, self.with_scaled_states)

    def dtypes(self, param: torch.dtype) -> tuple[Precision, torch.dtype]:
        """The precision of a weight of type `param`, and the type in which its gradient is sent."""
        precision = self.precision(param)
        return precision, self.grad_sync_dtype or precision.grad

    def shard_dtype(self, precision: Precision) -> torch.dtype:
        """The type in which a rank keeps its part of a reduced gradient."""
        return torch.bfloat16 if self.low_bit and precision.param == torch.bfloat16 else precision.grad

    def bucket_bytes(self, device: torch.device, shards: int, gradient_bytes: float) -> int:
        if self.bucket_cap_mb:
            return int(min(self.bucket_cap_mb * _MIB, _LARGEST_BUCKET))
        return default_bucket_bytes(device, shards, gradient_bytes)

    def _master(self, param: torch.dtype, rounding: torch.dtype) -> Master:
        refused = self.store_params is False and not self.store_param_remainders
        if rounding != param:
            if refused:
                raise ValueError(
                    f"param_sync_dtype={rounding} rounds the {param} weights in every step, so without master weights "
                    "any update smaller than that rounding would be lost. Drop store_params=False, or param_sync_dtype"
                )
            return Master.COPY
        if param.itemsize > 2 or refused:
            return Master.NONE
        if param == torch.bfloat16 and not self.store_params and self.store_param_remainders is not False:
            return Master.BYTE_REMAINDER if self.low_bit else Master.REMAINDER
        return Master.COPY


def low_bit_conflict(option: str) -> ValueError:
    return ValueError(f"{option} chooses a format for the moments, but AdamW8bit has its own; drop it, or use AdamW")


def default_bucket_bytes(device: torch.device, shards: int, gradient_bytes: float = math.inf) -> int:
    """On a CPU, small buckets stay in cache. On a GPU, a bucket is a 32nd of the gradients, within limits.

    Each bucket costs the host a launch, and a matrix that is cut into messages overlaps badly, so large models get
    large buckets. A small model still needs several, and buffers that are a small share of it. NCCL needs a few
    megabytes for each peer to reach its bandwidth.
    """
    if device.type == "cpu":
        return 8 * _MIB
    return int(max(min(gradient_bytes / 32, 256 * _MIB), max(8, 2 * shards) * _MIB))


def require_flag(name: str, value: object, default: object = False) -> None:
    """Text such as "false" would count as true. `None` would count as false, though a config means the default."""
    if value is None and default is True:
        raise ValueError(f"{name}=None must be True or False; leave it out to get the default, which is True")
    if value not in (False, True, None):
        raise ValueError(f"{name}={value!r} must be True or False")


def as_number(name: str, value: object) -> float:
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        with suppress(OverflowError):
            return float(value)
    raise ValueError(f"{name} must be a number or a tensor of one element, not {value!r}")


def read_group(group: MutableMapping[str, Any], hyperparameters: Collection[str]) -> None:
    """Replace what a configuration file has put in a parameter group, or in the defaults, by plain Python values."""
    for key, value in group.items():
        if type(value).__name__ == "ListConfig":  # OmegaConf's; a checkpoint with one fails under `weights_only`
            value = tuple(value)
        group[key] = read_numbers(value) if key in hyperparameters else value


def read_numbers(value: Any) -> Any:
    """YAML gives `3e-4` and `(0.9, 0.95)` as text, and NumPy has its own integers. All else is returned as it is."""
    if type(value) in (list, tuple) and any(isinstance(item, str) for item in value):
        return type(value)(map(read_numbers, value))
    if not isinstance(value, str):
        return int(value) if isinstance(value, Integral) and not isinstance(value, int) else value
    text = value.strip()
    with suppress(ValueError):
        if text[:1] + text[-1:] in ("()", "[]"):
            return tuple(map(float, text[1:-1].split(",")))
        return int(text) if text.isdecimal() else float(text)
    return value


def _read_dtype(value: Any) -> Any:
    return (spellings.dtype(value) or value) if isinstance(value, str) else value


def _read_seconds(value: Any) -> Any:
    if isinstance(seconds := read_numbers(value), int | float) and not isinstance(seconds, bool):
        with suppress(OverflowError, ValueError):
            return timedelta(seconds=seconds)
    return value


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name}={value!r} must be a positive integer")


def _require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not supported; use one of {list(choices)}")
