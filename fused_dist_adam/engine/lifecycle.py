"""Keeps an optimizer's engine current.

In one process the optimizer follows any change to the model, as torch's does, by building a new engine. It does so too
when `init_process_group` is called after it was built. An engine that is sharded is replaced only if all ranks move the
model to another device before there is any state.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import Problem, error_for
from . import build, validate
from .build import Groups, Recipe
from .step import Engine


class Lifecycle:
    engine: Engine

    def __init__(self, optimizer: Optimizer, recipe: Recipe, get_groups: Callable[[], Groups]) -> None:
        """`get_groups` may raise, and all ranks then do."""
        self._optimizer = weakref.ref(optimizer)  # dropping the optimizer must free its memory at once
        self.recipe = recipe
        self.before_following: Callable[[Lifecycle], None] | None = None
        engine = build.build(recipe, optimizer, get_groups)
        self._carry_state_into(engine)  # an optimizer that is being unpickled has some
        self._install(engine)

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def starts_late(self) -> bool:
        """Whether the engine is a local one that all ranks have yet to replace."""
        return not self.engine.topology.is_distributed and self.recipe.participants().is_distributed

    def follow_changes(self, may_move: bool = True) -> int:
        """Follow what the script has done to the parameters and the state. Returns the code of a problem."""
        if self.before_following is not None:
            self.before_following(self)
        engine = self.engine
        engine.domain.groups = self.optimizer.param_groups
        problem = engine.changes.follow_parameters(may_move)
        is_outdated = problem and not engine.topology.is_distributed and not Problem.FREED.has(problem)
        if is_outdated or self.starts_late or engine.resizing.needs_new_engine:
            self._rebuild()
            return 0
        return problem or self.follow_state()

    def follow_state(self) -> int:
        problem = self.engine.changes.follow_state(self.optimizer.state)
        if not problem:
            self._install(self.engine)
        return problem

    def current(self) -> Engine:
        """The engine, rebuilt first if it is a local one and the model or the job has changed."""
        if not self.engine.topology.is_distributed or self.engine.resizing.needs_new_engine:
            self.engine.agreement.raise_own(self.follow_changes())
        return self.engine

    def checked(self, may_move: bool = True) -> Engine:
        """The engine, after following all changes. It is collective."""
        self.follow_resizing()
        with self.engine.topology.raising_together():
            self.engine.agreement.raise_own(self.follow_changes(may_move))
        return self.engine

    def follow_resizing(self) -> None:
        """It is collective."""
        engine = self.engine
        if engine.topology.is_distributed and not engine.steps_taken and engine.resizing.follow_together():
            engine.router.start_over()

    def was_edited(self) -> bool:
        """Whether the script has replaced entries of the state, or parameters, since they were last followed."""
        optimizer, engine = self.optimizer, self.engine
        params = [id(param) for group in optimizer.param_groups for param in group["params"]]
        state = engine.domain.state
        return (
            state.was_edited(optimizer.state)
            or state.has_moved()
            or params != [id(info.param) for info in engine.infos]
        )

    def _install(self, engine: Engine) -> None:
        self.engine = engine
        self.optimizer.state = engine.domain.state.table  # type: ignore[assignment]

    def _rebuild(self) -> None:
        previous, optimizer = self.engine, self.optimizer
        if self.recipe.participants().is_distributed:
            self._check_late_start()
        previous.router.apply_clip()
        engine = build.build(self.recipe, optimizer, lambda: optimizer.param_groups)
        self._carry_state_into(engine)
        engine.steps_taken = previous.steps_taken
        for model in previous.overlap.models:
            engine.overlap.add(model)
        self._install(engine)

    def _carry_state_into(self, engine: Engine) -> None:
        table, infos = self.optimizer.state, engine.infos
        entries = {key: value for key, value in table.items() if not isinstance(key, Tensor)}
        entries |= {key: dict(entry) for key, entry in table.items() if isinstance(key, Tensor) and _has_stepped(entry)}
        if entries:
            with torch.no_grad():
                engine.domain.place([info for info in infos if info.param in entries])
                engine.domain.state.expect_moves()
                if problem := engine.domain.state.adopt(entries):
                    raise error_for(problem, infos)

    def _check_late_start(self) -> None:
        """This optimizer has had no hooks, so gradients that exist are right only if another party reduced them."""
        infos, device = self.engine.infos, self.optimizer.param_groups[0]["params"][0].device
        if not validate.can_carry(self.recipe.participants(), device):
            raise RuntimeError(
                f"the parameters are on {device}, which the process group's backend cannot send; move the model to its "
                "GPU before building the optimizer"
            )
        has_gradients = any(info.param.grad is not None for info in infos)
        params = (info.param for info in infos)
        if has_gradients and self.recipe.options.grad_mode != "external" and not self.recipe.models.wrappers(params):
            raise RuntimeError(
                "these gradients were not reduced over the ranks, because the optimizer was built before "
                "init_process_group() or before the model was on its device. Build it afterwards. To train on one rank "
                "alone, pass a process_group of that rank"
            )


def _has_stepped(entry: Mapping[str, Any]) -> bool:
    return bool(float(entry.get("step", 0)))
