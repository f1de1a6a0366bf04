"""Optimizer configs for torchtitan, to put in the place of its own:

    OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=r".*", lr=8e-4)])

torchtitan shards the model and reduces its gradients, so each optimizer updates this rank's shards where they lie. See
Note [Pre-sharded parameters] in engine/presharded.py. Its checkpointer, scheduler and clipping work as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch.optim.optimizer import ParamsT
from torchtitan.components.optim.optimizer import BaseOptimizer

from ..engine.build import Groups, Recipe
from ..optim import muon, torch_like

__all__ = ["AdamW", "AdamW8bit", "Muon"]


class _Configured(BaseOptimizer):
    """Each field of a subclass's `Config`, but for `pattern`, is a keyword of its optimizer."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseOptimizer.Config):
        backend: str = "auto"
        """The kernels: "triton", "cuda", "cpu" or "torch"."""
        offload_state: bool = False
        """Keep the state in pinned host memory."""
        capturable: bool = False
        """Set it together with `Optim.Config.enable_cuda_graph`."""

    def __init__(self, config: Config, *, params: ParamsT) -> None:
        options = {field.name: getattr(config, field.name) for field in fields(config) if field.name != "pattern"}
        super().__init__(params, grad_mode="external", **options)
        for group in self.param_groups if config.capturable else ():
            group["capturable"] = True  # by which torchtitan knows that it may capture the step

    def _start(self, recipe: Recipe, get_groups: Callable[[], Groups]) -> None:
        recipe.is_presharded = True  # even with no parameter of FSDP2's: other ranks may hold other stages or slices
        super()._start(recipe, get_groups)


class AdamW(_Configured, torch_like.AdamW):
    """With torchtitan's defaults. bf16 weights get master weights, which torchtitan's own `AdamW` does not keep."""

    @dataclass(kw_only=True, slots=True)
    class Config(_Configured.Config):
        lr: float = 8e-4
        betas: tuple[float, float] = (0.9, 0.95)
        eps: float = 1e-8
        weight_decay: float = 0.1


class AdamW8bit(_Configured, torch_like.AdamW8bit):
    """`AdamW` with one byte for each moment. Either one opens the other's checkpoints."""

    @dataclass(kw_only=True, slots=True)
    class Config(AdamW.Config):
        pass


class Muon(_Configured, muon.Muon):
    """For the matrices that `pattern` matches; list an `AdamW` after it for the rest.

    Unlike torchtitan's `DistMuon`, it needs no layout for each parameter and no list of buckets.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(_Configured.Config):
        lr: float = 1e-3
        weight_decay: float = 0.1
        momentum: float = 0.95
        nesterov: bool = True
        ns_coefficients: Any = (3.4445, -4.7750, 2.0315)
        eps: float = 1e-7
        ns_steps: int = 5
        adjust_lr_fn: str | None = None
        row_splits: int | Sequence[int] | None = None
        extra_dims: str | None = "batch"
        """torchtitan stacks experts, and the two halves of a gated MLP, in a leading dimension."""
