"""`Adam` and `AdamW` with torch's own signatures and defaults, so that changing the import changes no number."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .apex.optimizer import DistributedFusedAdam


class Adam(DistributedFusedAdam):
    """`torch.optim.Adam`, sharded. `foreach` and `fused` choose among torch's kernels, and change no result here."""

    _replaces_apex = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        self._differentiable = differentiable
        options.setdefault("adam_w_mode", decoupled_weight_decay)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        if foreach is False or fused is False:
            self._engine.warn_once(
                'foreach=False and fused=False have no effect here; backend="torch" selects the unfused update'
            )

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self._differentiable:
            raise ValueError(
                "differentiable=True cannot work, since autograd does not trace the update; use torch.optim"
            )


class AdamW(Adam):
    """`torch.optim.AdamW`, sharded."""

    _always_decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)
