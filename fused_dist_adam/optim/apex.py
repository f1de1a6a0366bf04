"""The parts behind the methods and arguments that exist for scripts written for Apex's `DistributedFusedAdam`."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._platform import torch_private
from ..engine.lifecycle import Lifecycle
from ..engine.step import Engine
from ..errors import Warnings
from ..options import Options, low_bit_conflict
from ..plan.layout import ALIGNMENT
from ..runtime.hooks import Hooks, Waiter, at_end_of_backward, next_position
from ..state.param_info import ParamInfo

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


def warn_of_arguments(warnings: Warnings, given: Mapping[str, Any]) -> None:
    """`given` are the constructor's arguments, by name."""
    for name, reason in _WITHOUT_EFFECT.items():
        if given[name]:
            warnings.once(f"{name}=True has no effect: {reason}")


def set_dtypes(
    lifecycle: Lifecycle, params: Tensor | Iterable[Tensor] | None, is_in_use: bool, **dtypes: torch.dtype | str | None
) -> None:
    """`init_params`, which gives single parameters dtypes of their own."""
    engine, recipe = lifecycle.checked(), lifecycle.recipe
    changes: dict[str, Any] = {name: value for name, value in dtypes.items() if value is not None}
    with engine.topology.raising_together():
        if recipe.options.low_bit and "dtype" in changes:
            raise low_bit_conflict("dtype")
        options = dataclasses.replace(recipe.options, **changes, with_scaled_states=False)
        options.validate()
        if options.dtype.itemsize == 2:
            options = dataclasses.replace(options, with_scaled_states=recipe.options.with_scaled_states)
        infos = [engine.infos[row] for row in engine.rows_of(params) if row not in recipe.overrides]
    _retype(engine, infos, options, is_in_use)
    recipe.overrides.update((info.row, options) for info in infos)


def _retype(engine: Engine, infos: list[ParamInfo], options: Options, is_in_use: bool) -> None:
    """Give parameters the dtypes of `options`, before training has begun."""
    domain, topology = engine.domain, engine.topology
    with topology.raising_together():
        wanted = {info: options.dtypes(info.precision.param) for info in infos}
        changing = [info for info, dtypes in wanted.items() if dtypes != (info.precision, info.wire_dtype)]
        has_gradients = any(info.param.grad is not None for info in engine.infos)
        if changing and (is_in_use or has_gradients or engine.steps_taken or domain.state.steps.any()):
            raise RuntimeError(
                f"the dtypes of {changing[0].label} cannot change once it is in use; call init_params() before the "
                "first backward, grad_buffer_view() and load_state_dict()"
            )
    changing.sort(key=lambda info: info.row)
    if len(set(topology.gather_objects(repr([(info.row, wanted[info]) for info in changing])))) > 1:
        raise ValueError("the ranks passed different parameters or dtypes to init_params(); pass the same on all")
    if changing:
        domain.backends.prepare([(info.device, wanted[info][0]) for info in changing])
        placed = domain.unplace(changing)
        for info in changing:
            info.set_dtypes(options)
        domain.place(placed)
        engine.router.start_over()


def unscale_once(scaler: Any, optimizer: torch.optim.Optimizer) -> Tensor | None:
    """Have a `GradScaler` unscale the gradients, unless it has. Returns whether it found an overflow."""
    if not scaler.is_enabled():
        return None
    if torch_private.found_overflow(scaler, optimizer) is None:
        scaler.unscale_(optimizer)
    return torch_private.found_overflow(scaler, optimizer)


class GradBuffer:
    """Apex's contiguous gradient buffer: memory that a script or a fused kernel adds this rank's gradients to.

    A kernel may write to a view at any point of backward without autograd's knowledge. So nothing is reduced before
    backward ends; then the views are added to the gradients, reduced with them, and zeroed.
    """

    def __init__(self, engine: Engine) -> None:
        if engine.topology.is_distributed and engine.router.choose().mode != "sharded":
            raise RuntimeError(
                'grad_buffer_view() needs grad_mode="sharded", since nothing else reduces the buffer; drop the '
                "DistributedDataParallel wrapper or the other grad_mode"
            )
        self.engine = engine
        engine.router.reduce_only_on_request()
        self._buffers: list[Tensor] = []
        self._views: dict[int, Tensor] = {}
        self._lent: dict[int, ParamInfo] = {}  # the parameters whose view the script has asked for
        self._versions: list[int] | None = None  # of the buffers, when last emptied in this step
        self._waiter: weakref.ref[Waiter] | None = None
        self._position = next_position()
        self._hooks = Hooks()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def view(self, info: ParamInfo) -> Tensor:
        if info.row not in self._views:
            self._allocate([other for other in self.engine.infos if other.row not in self._views])
        self._lent[info.row] = info
        return self._views[info.row]

    def flush(self) -> None:
        """Move the views' contents into the gradients, and reduce those. It is collective."""
        gradients = self.engine.router.choose()
        written = self._versions != [buffer._version for buffer in self._buffers]
        with torch.no_grad():
            for info in self._lent.values():
                self._unbind(info.row)
                if written and info.param.requires_grad:
                    gradients.add_local(info.row, self._views[info.row])
            gradients.sync(assigned=True)
        if written:
            self.zero()
            self._versions = [buffer._version for buffer in self._buffers]

    def zero(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        self.expect_writes()

    def expect_writes(self) -> None:
        self._versions = None

    def _allocate(self, infos: list[ParamInfo]) -> None:
        families: dict[tuple[torch.dtype, torch.device], list[ParamInfo]] = {}
        for info in infos:
            families.setdefault((info.wire_dtype, info.device), []).append(info)
        for (dtype, device), members in families.items():
            sizes = [-(-info.numel // ALIGNMENT) * ALIGNMENT for info in members]
            self._buffers.append(torch.zeros(sum(sizes), dtype=dtype, device=device))
            start = 0
            for info, size in zip(members, sizes, strict=True):
                self._views[info.row] = info.unflatten(self._buffers[-1][start : start + size])
                start += size
        self._hooks.before_accumulating(infos, self._unbind)
        self._hooks.after_accumulating(infos, self._on_gradient)

    def _unbind(self, row: int) -> None:
        """A view that was also assigned to `.grad` must not count twice."""
        param = self.engine.infos[row].param
        if param.grad is self._views[row]:
            param.grad = None

    def _on_gradient(self, row: int) -> None:
        self.expect_writes()
        if self.engine.router.wants_sync and (self._waiter is None or self._waiter() is None):
            waiter = Waiter(lambda waiter: self.flush(), self._position)
            self._waiter = weakref.ref(waiter)
            at_end_of_backward(waiter)
