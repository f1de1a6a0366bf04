"""Chooses who reduces the gradients, and leads autograd's hooks there."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from .._platform import torch_private
from ..comm.agreement import Problem
from ..errors import warn_caller
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from ..weights.gather import ParamSync
from . import ddp
from .base import Gradients
from .full import FullGradients
from .hooks import Hooks
from .plain import PlainGradients
from .rounds import next_position
from .sharded import ShardedGradients


class Router:
    """DDP may wrap the model before or after the optimizer is built, so "auto" is decided at the first gradient."""

    def __init__(self, sharding: Sharding, gathers: ParamSync, ranks: Sequence[int], user: object) -> None:
        self._sharding = sharding
        self._gathers = gathers
        self._ranks = ranks
        self._position = next_position()
        self._problem = 0
        self._mode = sharding.options.grad_mode if sharding.topology.is_distributed else "external"
        self._idle = PlainGradients(sharding)
        self._hooks = Hooks()
        self._hooks.user = weakref.ref(user)
        self._syncing = True
        self._warned = False
        self.chosen: Gradients | None = None

    def watch(self, infos: Sequence[ParamInfo]) -> None:
        if self._mode != "external":
            self._hooks.claim(infos)
        if self._mode == "full":
            self._hooks.before_accumulating(infos, self._before_gradient)
        if self._sharding.topology.is_distributed:
            self._hooks.after_accumulating(infos, self._on_gradient)
        if isinstance(self.chosen, ShardedGradients | FullGradients):
            self.chosen.rounds.forget_graph()
        halves = [info for info in infos if info.has_fp16_gradient]
        plain = self._mode == "full" or not self._sharding.topology.is_distributed
        if halves and plain and not ddp.find_wrappers(halves):  # DDP needs gradients of the weights' own type
            for info in halves:
                info.widen_gradient()

    def decide(self) -> Gradients:
        if self.chosen is None:
            if self._mode == "auto" and all(info.param.grad is None for info in self._sharding.infos):
                return self._idle
            return self.settle()
        return self.chosen

    def settle(self) -> Gradients:
        """Decide now, for a collective call in which other ranks may have gradients that this one lacks."""
        if self.chosen is None:
            self.chosen = self._choose()
            self._hooks.on_superseded = self.chosen.release
            self.chosen.syncing = self._syncing
        return self.chosen

    def reclaim(self) -> None:
        if self.chosen is None or self.chosen.mode != "external":
            self._hooks.check_successors()

    def apply_clip(self) -> None:
        """Put a local optimizer's recorded clip factor into the gradients, which outlive it."""
        self._idle.apply_clip()

    def start_over(self) -> None:
        """The buckets have changed, while there were no gradients."""
        self.chosen = None

    def set_syncing(self, syncing: bool) -> bool:
        """Returns the previous value."""
        previous, self._syncing = self._syncing, syncing
        if self.chosen is not None:
            self.chosen.syncing = syncing
        return previous

    def take_problem(self) -> int:
        problem, self._problem = self._problem or self._gathers.take_problem(), 0
        if self._hooks.superseded is not None and self.chosen is not None and self.chosen.mode != "external":
            return Problem.SUPERSEDED.code(self._hooks.superseded)
        return problem

    def _choose(self) -> Gradients:
        sharding = self._sharding
        if not sharding.topology.is_distributed:
            return self._idle
        wrappers = [] if self._mode == "external" else ddp.find_wrappers(sharding.infos)
        ddp.check_groups(wrappers, self._ranks)
        if wrappers and self._mode != "auto":
            raise RuntimeError(
                f'grad_mode="{self._mode}" reduces gradients that DistributedDataParallel reduces too; drop one of them'
            )
        if wrappers and not sharding.options.average_grad_sync:
            raise RuntimeError("average_grad_sync=False asks for a sum, but DistributedDataParallel averages; drop one")
        if wrappers:
            return ddp.DdpGradients(sharding, wrappers)
        if self._mode == "external":
            return self._idle
        return (FullGradients if self._mode == "full" else ShardedGradients)(sharding, self._position)

    def _before_gradient(self, info: ParamInfo) -> None:
        if self._hooks.superseded is None and isinstance(gradients := self.decide(), FullGradients):
            gradients.before_gradient(info)

    def _on_gradient(self, info: ParamInfo) -> None:
        if self._gathers.is_stale(info.row):
            self._problem = Problem.STALE_WEIGHTS.code(info.row)
        if self._hooks.superseded is None:
            gradients = self.decide()
            if gradients.mode != "external":
                self._check_backward(info)
            gradients.on_gradient(info)

    def _check_backward(self, info: ParamInfo) -> None:
        if torch_private.in_compiled_autograd():
            raise RuntimeError(
                "compiled autograd hides the end of backward, where gradients are reduced; turn off "
                "torch._dynamo.config.compiled_autograd"
            )
        if torch.is_grad_enabled() and not self._warned:
            self._warned = True
            warn_caller(
                "backward(create_graph=True) leaves reduced gradients without a graph; to differentiate through "
                "gradients, take them from torch.autograd.grad"
            )
