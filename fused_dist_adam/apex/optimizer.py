"""`DistributedFusedAdam`: the optimizer, with the keywords and methods that scripts written for Apex use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from .._platform import torch_private
from ..checkpoint import CheckpointedAdam
from ..engine import build
from .grad_buffer import GradBuffer

_APEX_POSITIONS = (
    *("lr", "bias_correction", "betas", "eps", "adam_w_mode", "weight_decay", "amsgrad"),
    *("dtype", "grad_sync_dtype", "param_sync_dtype"),
)
_HINTS = {
    "contiguous_param_buffer": "weights are laid out for the all-gather in any case",
    "nccl_ub": "buffers are not registered with NCCL",
}


class DistributedFusedAdam(CheckpointedAdam):
    """Adam whose state is sharded over `distributed_size` data-parallel ranks. docs/api.md lists the keywords.

    Positional arguments follow torch: `params, lr, betas, eps, weight_decay, amsgrad`. If the third is a bool, it is
    Apex's `bias_correction`, and they all follow Apex.
    """

    _grad_buffer: GradBuffer | None = None
    _offers_grad_buffer = False
    _replaces_apex = True

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        device: torch.device | str | int | None = None,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        nccl_ub: bool = False,
        **options: Any,
    ) -> None:
        if len(args) > 1 and isinstance(args[1], bool):
            named = dict(zip(_APEX_POSITIONS, args, strict=False))
            if len(named) < len(args) or named.keys() & options.keys():
                raise TypeError(f"pass each argument once, and those after {_APEX_POSITIONS[-1]} by keyword")
            args, options = (), options | named
        self._device = device
        self._offers_grad_buffer = contiguous_grad_buffer
        super().__init__(params, *args, **options)
        for name, given in zip(_HINTS, (contiguous_param_buffer, nccl_ub), strict=True):
            if given:
                self._engine.warn_once(f"{name}=True has no effect: {_HINTS[name]}")

    def parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def init_params(
        self,
        params: Tensor | Iterable[Tensor] | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Give parameters their own dtypes, before training. The first call that names a parameter decides for it."""
        engine, recipe = self._checked_engine(), self._recipe
        given = {"dtype": dtype, "grad_sync_dtype": grad_sync_dtype, "param_sync_dtype": param_sync_dtype}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        with engine.topology.raising_together():
            options = dataclasses.replace(recipe.options, **changes, with_scaled_states=False)
            options.validate()
            if options.dtype.itemsize == 2:
                options = dataclasses.replace(options, with_scaled_states=recipe.options.with_scaled_states)
            infos = [info for info in self._infos_of(params) if info.row not in recipe.overrides]
        build.retype(engine, infos, options, is_in_use=self._grad_buffer is not None)
        recipe.overrides.update((info.row, options) for info in infos)

    def init_params_bucket(self, params: Tensor | Iterable[Tensor], **dtypes: torch.dtype | None) -> None:
        self.init_params(params, **dtypes)
        self._engine.warn_once(
            "init_params_bucket() sets dtypes but does not group parameters: buckets follow the order of backward"
        )

    def init_param_buffer(self) -> None:
        """Move the weights into their buckets, if the script has given them other storage since construction."""
        self._checked_engine()

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """Return memory in the shape of `param` whose contents count towards this rank's gradient."""
        if not self._offers_grad_buffer:
            raise RuntimeError("grad_buffer_view() needs contiguous_grad_buffer=True in the constructor")
        (info,) = self._infos_of([param])
        self._grad_buffer = self._grad_buffer or GradBuffer(self._engine)
        return self._grad_buffer.view(info)

    @contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Accumulate without communicating. Gradients always move to fp32 at once, as `greedy_grad_copy` asks."""
        buffer = self._grad_buffer
        previous = buffer is not None and buffer.syncing
        try:
            if buffer is not None:
                buffer.syncing = False
            with super().no_sync():
                yield
        finally:
            if buffer is not None:
                buffer.syncing = previous
            elif self._grad_buffer is not None:  # it was made inside this context
                self._grad_buffer.syncing = self._engine.router.set_syncing(False)

    def grad_norm(
        self,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        force: bool = False,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Return the norm of the reduced gradients. It is never out of date, which is what `force` asks."""
        return super().grad_norm(parameters, norm_type, across=across)

    def clip_grad_norm(
        self,
        max_norm: float,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Make the next step scale the gradients down to `max_norm`, and return their norm before that."""
        if parameters is not None and self._replaces_apex:
            parameters = [info.param for info in self._infos_of(parameters)]
            if len(parameters) < sum(param.grad is not None for param in self.parameters()):
                self._engine.warn_once(
                    "clip_grad_norm(parameters=...) scales only those gradients, as torch does, where Apex scales all. "
                    "fused_dist_adam.AdamW does the same without this warning"
                )
        return super().clip_grad_norm(max_norm, parameters, norm_type, across=across)

    @torch_private.outside_dynamo
    def unscale_grads(self, inv_scale: Tensor | float | None = None, *, grad_scaler: Any = None) -> None:
        """Take a loss scale off the gradients: `inv_scale` multiplies them, and a `GradScaler` also notes overflow."""
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError("unscale_grads() takes either inv_scale or grad_scaler")
        self._synced_gradients()
        if inv_scale is not None:
            with torch.no_grad():
                for param in self.parameters():
                    if param.grad is not None:
                        param.grad.mul_(inv_scale.reshape(()) if isinstance(inv_scale, Tensor) else inv_scale)
        elif grad_scaler.is_enabled() and torch_private.found_overflow(grad_scaler, self) is None:
            grad_scaler.unscale_(self)

    @torch_private.outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None, **apex: Any) -> Any:
        """Update the weights. `grad_scaler=` unscales first, and skips the step on overflow.

        It is not in the signature, since `GradScaler` would then pass itself, and warn that it does.
        """
        scaler = apex.pop("grad_scaler", None)
        if apex:
            raise TypeError(f"step() got an unexpected keyword argument {next(iter(apex))!r}")
        loss = self._evaluate(closure)
        found_inf = vars(self).get("found_inf")
        if scaler is not None and scaler.is_enabled():
            self.unscale_grads(grad_scaler=scaler)
            found_inf = torch_private.found_overflow(scaler, self)
        self._flush()
        self._update(vars(self).get("grad_scale"), found_inf)
        if self._grad_buffer is not None:
            self._grad_buffer.expect_writes()
        return loss

    @torch_private.outside_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._grad_buffer is not None:
            self._grad_buffer.zero()

    def memory_report(self) -> dict[str, int]:
        report = super().memory_report()
        extra = 0 if self._grad_buffer is None else self._grad_buffer.nbytes
        return report | {key: report[key] + extra for key in ("gradients", "total")}

    def _flush(self) -> None:
        if self._grad_buffer is not None:
            if self._grad_buffer.engine is not self._current_engine():
                raise RuntimeError("the model changed after grad_buffer_view() was called; build a new optimizer")
            self._grad_buffer.flush()

    def _check_arguments(self) -> None:
        if self._device is None:
            return
        wanted = torch.device(self._device)
        for param in self.parameters():
            if wanted.type != param.device.type or wanted.index not in (None, param.device.index):
                raise ValueError(
                    f"device={self._device!r}, but a parameter is on {param.device}, and its state is kept beside it. "
                    "Move the model there first, or drop device"
                )
