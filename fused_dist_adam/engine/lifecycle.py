"""Keeps an optimizer's engine current.

In one process the optimizer follows any change to the model, as torch's does, by building a new engine. It does so too
when `init_process_group` is called after it was built. An engine that is sharded is replaced only if all ranks move the
model to another device before there is any state, or if FSDP2's parameters take the place of its own before the first
step. Accelerate's `prepare` does that.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._platform import process_groups
from ..comm.poll import Poll
from ..domain import Domain
from ..errors import Problem, error_for
from ..state.param_info import ParamInfo
from . import build, presharded, validate
from .build import Groups, Recipe
from .step import Engine


class Lifecycle:
    engine: Engine
    resizing: Resizing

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
        """Whether the engine is a local one that all ranks have yet to replace, and now can."""
        return self._is_provisional() and validate.can_carry(self.recipe.participants(), self._device())

    def follow_changes(self, may_move: bool = True) -> int:
        """Follow what the script has done to the parameters and the state. Returns the code of a problem."""
        if self.before_following is not None:
            self.before_following(self)
        self.follow_fully_shard()
        engine, is_provisional = self.engine, self._is_provisional()
        starts_late = is_provisional and self.starts_late
        if may_move and is_provisional and not starts_late:  # a save or a load can go on alone
            raise RuntimeError(
                f"the parameters are on {self._device()}, which the process group's backend cannot send; move the "
                "model to its GPU before building the optimizer"
            )
        if may_move and engine.domain.is_presharded:
            self._check_none_was_thawed()
        engine.domain.groups = self.optimizer.param_groups
        problem = engine.changes.follow_parameters(may_move)
        is_outdated = problem and not engine.topology.is_distributed and not Problem.FREED.has(problem)
        if is_outdated or starts_late or self.resizing.needs_new_engine:
            self._rebuild()
            return 0
        return problem or self.follow_state() or (engine.domain.state.check_originals_are_gone() if may_move else 0)

    def follow_fully_shard(self) -> None:
        """Start afresh if FSDP2's parameters were put into `param_groups` before the first step. It sends nothing."""
        engine, recipe, groups = self.engine, self.recipe, self.optimizer.param_groups
        if engine.steps_taken or recipe.is_presharded or recipe.standalone:
            return
        if all(id(param) in engine.domain.row_of for param in presharded.among(groups)):
            return
        if engine.domain.state.steps.any():
            raise RuntimeError(
                "FSDP2's parameters have replaced this optimizer's, whose loaded state would be lost. Load the "
                "checkpoint after fully_shard(), or after Accelerate's prepare()"
            )
        presharded.check_arguments(recipe.options, recipe.arguments)
        recipe = dataclasses.replace(recipe, is_presharded=True)
        engine = build.build(recipe, self.optimizer, lambda: groups)
        self._carry_state_into(engine)
        self.recipe = recipe
        self._install(engine)

    def follow_state(self) -> int:
        problem = self.engine.changes.follow_state(self.optimizer.state)
        if not problem:
            self._show_state()
        return problem

    def current(self) -> Engine:
        """The engine, rebuilt first if it is a local one and the model or the job has changed."""
        self.follow_fully_shard()
        if not self.engine.topology.is_distributed or self.resizing.needs_new_engine:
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
        if engine.topology.is_distributed and not engine.steps_taken and self.resizing.follow_together():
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
        self.engine, self.resizing = engine, Resizing(engine.domain)
        engine.router.before_choosing = self.resizing.follow_at_first_gradient
        self._unreduced: tuple[int, list[ParamInfo]] = 0, []  # among that many parameters
        self._show_state()

    def _is_provisional(self) -> bool:
        return not self.engine.topology.is_distributed and self.recipe.participants().is_distributed

    def _device(self) -> torch.device:
        return next(param.device for group in self.optimizer.param_groups for param in group["params"])

    def _check_none_was_thawed(self) -> None:
        infos = self.engine.infos
        if self._unreduced[0] != len(infos):
            self._unreduced = len(infos), presharded.unreduced(infos, self.recipe.options)
        presharded.check_frozen(self._unreduced[1])

    def _show_state(self) -> None:
        self.optimizer.state = self.engine.domain.state.table  # type: ignore[assignment]

    def _rebuild(self) -> None:
        previous, optimizer = self.engine, self.optimizer
        if self.recipe.participants().is_distributed:
            self._check_late_start()
        previous.router.apply_clip()
        engine = build.build(self.recipe, optimizer, lambda: optimizer.param_groups)
        self._carry_state_into(engine)
        engine.steps_taken, engine.integrity.changing = previous.steps_taken, previous.integrity.changing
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
        infos = self.engine.infos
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


class Resizing:
    """Follows parameters that got another shape, dtype or device before training began.

    An embedding grows when tokens are added, and Lightning Fabric converts a model after its optimizer was built.
    Torch's optimizers have no state yet at that point, so they do not mind. We lay the buckets out again, or for
    another device ask for a new engine. Either is safe only if all ranks have made the same change. If they have not,
    nothing is done here, and all ranks later raise that a parameter was converted.
    """

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._votes = 0
        self.needs_new_engine = False  # all ranks have moved parameters to another device

    def resized(self) -> list[ParamInfo]:
        """Those with a new shape, dtype or device, unless there is state that a new layout would lose."""
        domain = self._domain
        infos = [info for info in domain.infos if info.was_converted()]
        return infos if infos and domain.state.is_blank() else []

    def follow_together(self) -> bool:
        """It is collective. Returns whether the layout has changed."""
        infos = self.resized() if all(info.param.grad is None for info in self._domain.infos) else []
        if len(set(self._domain.topology.gather_objects(_digest(infos)))) > 1 or not infos:
            return False
        self._lay_out(infos)
        return True

    def follow_at_first_gradient(self) -> None:
        """A collective could deadlock inside backward, so ranks vote in the store. Only those with a change wait."""
        infos = self.resized()
        try:
            is_unanimous = self._vote(infos)
        except RuntimeError:  # training needs no store, and that of torch's fake group cannot count
            return
        if is_unanimous:
            self._lay_out(infos)
        if self.needs_new_engine and self._has_to_reduce():  # and a new engine cannot be built inside backward
            raise RuntimeError(
                "the model moved to another device after the optimizer was built, so this backward cannot be reduced "
                "there. Move the model before building the optimizer"
            )

    def _has_to_reduce(self) -> bool:
        mode = self._domain.options.grad_mode
        params = (info.param for info in self._domain.infos)
        return not self._domain.models.wrappers(params) if mode == "auto" else mode != "external"

    def _vote(self, infos: list[ParamInfo]) -> bool:
        topology, name = self._domain.topology, self._domain.name
        self._votes += 1
        poll = Poll(process_groups.job_store(topology.groups[0]), f"{name}/shapes/{self._votes}", topology.size)
        if infos:
            timeout = self._domain.options.checkpoint_timeout or process_groups.timeout_of(topology.groups[0])
            return poll.hold(_digest(infos), timeout) == [_digest(infos)]
        poll.answer(None)
        poll.leave()
        return False

    def _lay_out(self, infos: list[ParamInfo]) -> None:
        domain = self._domain
        for info in infos:
            info.check_conversion()
        if any(info.data.device != info.device for info in infos):
            self.needs_new_engine = True
            return
        has_new_dtypes = any(info.data.dtype != info.dtype for info in infos)
        homeless = domain.unplace(infos)
        for info in infos:
            info.note_conversion()
        domain.place(homeless)
        if has_new_dtypes:  # it may communicate, which is safe now that all ranks are known to be here
            domain.backends.prepare([(info.device, info.precision) for info in infos])


def _digest(infos: list[ParamInfo]) -> str:
    """It is the same on ranks that have made the same changes."""
    facts = [
        (info.row, info.data.shape, info.data.stride(), info.data.dtype, info.data.device == info.device)
        for info in infos
    ]
    return validate.digest(facts)
