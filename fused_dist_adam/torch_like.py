"""`Adam` and `AdamW` with torch's own signatures and defaults, so that changing the import changes no number."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .optimizer import DistributedFusedAdam


class Adam(DistributedFusedAdam):
    """`torch.optim.Adam`, sharded. `options` are the further keywords of `DistributedFusedAdam`.

    `foreach` and `fused` choose among torch's kernels, and change no result here.
    """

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
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        self._kernel_choices = {"foreach": foreach, "fused": fused, "differentiable": differentiable}
        decoupled_weight_decay = decoupled_weight_decay or False  # `None` is torch's default too, and needs no warning
        options = {"adam_w_mode": decoupled_weight_decay, "maximize": maximize, "capturable": capturable} | options
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        if foreach is False or fused is False:
            self._engine.warnings.once(
                'foreach=False and fused=False have no effect here; backend="torch" selects the unfused update'
            )


class AdamW(Adam):
    """`torch.optim.AdamW`, sharded. `options` are the further keywords of `DistributedFusedAdam`."""

    _always_decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        options |= {"maximize": maximize, "foreach": foreach, "capturable": capturable}
        options |= {"differentiable": differentiable, "fused": fused}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)
