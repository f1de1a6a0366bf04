"""`Adam`, `AdamW` and `AdamW8bit`, with torch's own signatures and defaults, so that only the import changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..options import low_bit_conflict
from .distributed import DistributedFusedAdam


class Adam(DistributedFusedAdam):
    """`torch.optim.Adam`, sharded. `options` are the further keywords of `DistributedFusedAdam`.

    `foreach` and `fused` choose among torch's kernels, and change no result here.
    """

    _clips_all = False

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
        self._was_given_dtype = "dtype" in options  # even float32, which `Options` cannot tell from its default
        self._kernel_choices = {"foreach": foreach, "fused": fused, "differentiable": differentiable}
        decoupled_weight_decay = decoupled_weight_decay or False  # `None` is torch's default too
        options = {"adam_w_mode": decoupled_weight_decay, "maximize": maximize, "capturable": capturable} | options
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        if foreach is False or fused is False:
            self._engine.warnings.once(
                'foreach=False and fused=False have no effect here; backend="torch" selects the unfused update'
            )


class AdamW(Adam):
    """`torch.optim.AdamW`, sharded. `options` are the further keywords of `DistributedFusedAdam`."""

    _fixed_settings: Mapping[str, Any] = {"decoupled_weight_decay": True}  # as in torch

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


class AdamW8bit(AdamW):
    """`AdamW` with one byte for each moment, and one more that extends a bf16 weight to 24 bits.

    It rounds stochastically, yet repeats bitwise on any number of ranks. Its checkpoints are `AdamW`'s. It refuses
    `amsgrad`, `dtype`, `with_scaled_states` and float64 parameters. See docs/low-bit.md.
    """

    _low_bit = True

    def _check_arguments(self) -> None:
        if self._was_given_dtype:
            raise low_bit_conflict("dtype")
