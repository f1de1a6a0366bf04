"""Chooses who reduces the gradients, and leads autograd's hooks there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from .._platform import torch_private
from ..errors import Problem, logger, warn_caller
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from ..weights.gather import Gathers
from . import ddp
from .base import Gradients
from .compiled import WholeGraphNotice
from .ending import next_position
from .full import FullGradients
from .hooks import Hooks
from .plain import PlainGradients
from .sharded import ShardedGradients


class Router:
    """DDP may wrap the model before or after the optimizer is built, so "auto" is decided at the first gradient."""

    def __init__(self, sharding: Sharding, gathers: Gathers, ranks: Sequence[int], user: object) -> None:
        self._sharding = sharding
        self._gathers = gathers
        self._ranks = ranks
        self._position = next_position()
        self._problem = 0
        self._mode = sharding.options.grad_mode if sharding.topology.is_distributed else "external"
        self._plain = PlainGradients(sharding)
        self._hooks = Hooks()
        self._hooks.user = weakref.ref(user)
        self._holds_back = False
        self.wants_sync = True  # false inside the script's no_sync()
        self._warned = False
        self._whole_graph = WholeGraphNotice(sharding)
        self.before_choosing: Callable[[], None] = lambda: None
        self.chosen: Gradients | None = None

    def watch(self, infos: Sequence[ParamInfo]) -> None:
        """Hook parameters that have been added."""
        if self._mode != "external":
            self._hooks.claim(infos)
        if self._mode == "full":
            self._hooks.before_accumulating(infos, self._before_gradient)
        if self._sharding.topology.is_distributed:
            self._hooks.after_accumulating(infos, self._on_gradient)
        if self.chosen is not None:
            self.chosen.extend()
        halves = [info for info in infos if info.has_fp16_gradient]
        plain = self._mode == "full" or not self._sharding.topology.is_distributed
        if halves and plain and not ddp.find_wrappers(halves):  # DDP needs gradients of the weights' own type
            for info in halves:
                info.widen_gradient()

    def decide(self) -> Gradients:
        """The mode in use. Under "auto", a stand-in that has no gradients, until there is one."""
        if self.chosen is None:
            if self._mode == "auto" and all(info.param.grad is None for info in self._sharding.infos):
                return self._plain
            return self.settle()
        return self.chosen

    def settle(self) -> Gradients:
        """Decide now, for a collective call in which other ranks may have gradients that this one lacks."""
        if self.chosen is None:
            self.chosen = self._choose()
            self._hooks.on_superseded = self.chosen.release
            self._pass_on_syncing()
            logger.info('gradients: grad_mode="%s", %s', self.chosen.mode, self._who_reduces(self.chosen))
        return self.chosen

    def reclaim(self) -> None:
        """Reduce the parameters again if a newer optimizer that took them over is gone."""
        if self.chosen is None or self.chosen.mode != "external":
            self._hooks.check_successors()

    def apply_clip(self) -> None:
        """Put a local optimizer's recorded clip factor into the gradients, which outlive it."""
        self._plain.recorded_clip.apply_now()

    def start_over(self) -> None:
        """The buckets have changed, while there were no gradients."""
        self.chosen = None

    @contextmanager
    def not_syncing(self) -> Iterator[None]:
        """The script's `no_sync()`."""
        previous, self.wants_sync = self.wants_sync, False
        self._pass_on_syncing()
        try:
            yield
        finally:
            self.wants_sync = previous
            self._pass_on_syncing()

    def always_hold_back(self) -> None:
        """From now on backward reduces nothing, and the caller asks for that when it has added its own gradients."""
        self._holds_back = True
        self._pass_on_syncing()

    def take_problem(self) -> int:
        problem, self._problem = self._problem or self._gathers.take_problem(), 0
        if self._hooks.superseded is not None and self.chosen is not None and self.chosen.mode != "external":
            return Problem.SUPERSEDED.code(self._hooks.superseded)
        return problem

    def _pass_on_syncing(self) -> None:
        if self.chosen is not None:
            self.chosen.syncing = self.wants_sync and not self._holds_back

    def _choose(self) -> Gradients:
        sharding = self._sharding
        if not sharding.topology.is_distributed:
            return self._plain
        self.before_choosing()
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
            return self._plain
        return (FullGradients if self._mode == "full" else ShardedGradients)(sharding, self._position)

    def _who_reduces(self, gradients: Gradients) -> str:
        if gradients.mode != "external":
            return "reduced by this optimizer"
        if isinstance(gradients, ddp.DdpGradients):
            return "reduced by the DistributedDataParallel wrapper"
        return "reduced by the script" if self._sharding.topology.is_distributed else "read in place"

    def _before_gradient(self, row: int) -> None:
        if self._hooks.superseded is None and isinstance(gradients := self.decide(), FullGradients):
            gradients.before_gradient(row)

    def _on_gradient(self, row: int) -> None:
        if self._gathers.pending and self._gathers.is_stale(row):
            self._problem = Problem.STALE_WEIGHTS.code(row)
        if self.chosen is not None and self.chosen.on_usual_gradient(row):
            return
        if self._hooks.superseded is None:
            gradients = self.chosen or self.decide()
            if gradients.mode != "external":
                self._check_backward()
            gradients.on_gradient(row)

    def _check_backward(self) -> None:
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
        if not self._holds_back:
            self._whole_graph.check()
