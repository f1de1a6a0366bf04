"""The optimizer's checkpoint methods: orchestration only."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from .._platform import torch_private
from .._platform.cuda import is_capturing
from ..comm.agreement import Problem
from ..engine.step import Engine
from ..optimizer import ShardedAdam
from ..storage.state import MOMENTS
from . import loading, schema, tensor_parallel, whole
from .meeting import meet, raising_together
from .sharded import expose
from .values import STORED_KEYS, TieTable
from .whole import Entries


@dataclass
class _Consolidated:
    where: str
    entries: Entries | None  # on the other ranks
    steps: Tensor  # a replayed CUDA graph steps without telling Python


@dataclass
class _UntilNextStep:
    was_loaded: bool = False
    ties: TieTable = field(default_factory=dict)
    consolidated: _Consolidated | None = None


class CheckpointedAdam(ShardedAdam):
    _always_decoupled = False  # as torch's AdamW, whatever the checkpoint says
    _recent: _UntilNextStep | None = None

    @torch_private.outside_dynamo
    def state_dict(self, sharded: bool | None = None) -> dict[str, Any]:
        """Return the state in torch's layout, as whole tensors on the CPU. All ranks call it.

        With `sharded=True` nothing is gathered, and the result is for `torch.distributed.checkpoint`.
        """
        if sharded not in (None, True, False):
            raise TypeError(f"sharded={sharded!r} must be True, False or None")
        torch_private.before_state_dict(self)
        with torch.no_grad(), torch.inference_mode(False):
            consolidated = self._consolidated()
            if sharded is None:
                sharded = self._recipe.options.sharded_checkpoints and consolidated is None
            entries = self._sharded_entries() if sharded else self._whole_entries(consolidated)
        infos = self._engine.infos
        for row, entry in entries.items():
            entry |= {
                key: value for key, value in self.state.get(infos[row].param, {}).items() if key not in STORED_KEYS
            }
        by_name = sharded and not torch_private.called_by_checkpoint_helper()
        return torch_private.after_state_dict(self, schema.pack(self.param_groups, infos, entries, by_name))

    @torch_private.outside_dynamo
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the state on data-parallel rank `to`, where `state_dict()` is then local. All ranks call it."""
        topology = self._together("consolidate_state_dict").topology
        targets = topology.gather_objects(to)
        if any(target != to for target in targets) or to not in range(topology.size):
            raise ValueError(
                f"to must be one rank below {topology.size}, the same on all, but the ranks passed {targets}"
            )
        self._consolidate(f"rank {to}", keep=topology.rank == to)

    @torch_private.outside_dynamo
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict of this optimizer, of torch's Adam or AdamW, or of Apex. All ranks call it."""
        engine = self._together("load_state_dict")
        with raising_together(self._holders(), engine.sharding.device):
            if not isinstance(state_dict, Mapping):
                raise TypeError(
                    f"state_dict is a {type(state_dict).__name__}, not a dict; every rank must read the checkpoint"
                )
            checked = loading.check(engine, torch_private.before_load_state_dict(self, dict(state_dict)))
        if len(set(engine.topology.gather_objects(checked.fingerprint()))) > 1:
            raise ValueError(
                "the ranks were given checkpoints with different step counts or hyperparameters; load the same on all"
            )
        if checked.dropped:
            warnings.warn(
                f"the checkpoint's state of {checked.dropped[0].label} was not passed on, since it is frozen, and is "
                "reset. To keep it, unfreeze the parameter while loading",
                stacklevel=3,
            )
        for settings in checked.settings if self._always_decoupled else ():
            settings["decoupled_weight_decay"] = True
        recent = self._remember()
        with torch.no_grad(), torch.inference_mode(False):
            recent.was_loaded, recent.consolidated, recent.ties = True, None, loading.apply(engine, checked)
            self._settle_ties()
        torch_private.after_load_state_dict(self)

    @contextmanager
    def _consolidated_on(self, keep: bool) -> Iterator[None]:
        """Inside it, `state_dict()` is local on the ranks that `keep` the state. All ranks enter it."""
        self._together("consolidate_state_dict")
        self._consolidate("the ranks that save", keep)
        try:
            yield
        finally:
            self._remember().consolidated = None

    def _consolidate(self, where: str, keep: bool) -> None:
        recent, sharding = self._remember(), self._engine.sharding
        recent.consolidated = None  # frees its memory first
        with torch.no_grad(), torch.inference_mode(False):
            entries = whole.gather(sharding, recent.ties, tensor_parallel.on_any_rank(keep, sharding.infos))
            recent.consolidated = _Consolidated(where, entries if keep else None, sharding.state.steps.clone())

    def _whole_entries(self, consolidated: _Consolidated | None) -> Entries:
        engine = self._engine
        if consolidated is not None and consolidated.entries is not None:
            return {row: dict(entry) for row, entry in consolidated.entries.items()}
        if self._is_blank():
            return whole.blank(engine.sharding, engine.infos)
        if engine.topology.shards == 1 and not tensor_parallel.split_groups(engine.infos) and not self._starts_late():
            engine = self._alone()
        elif consolidated is None:
            engine = self._together("state_dict")
        else:
            raise RuntimeError(
                f"consolidate_state_dict() has put the state on {consolidated.where}, which sends no more of it until "
                "the next step. Call state_dict() there, or consolidate_state_dict(to=...) on all ranks again"
            )
        return whole.gather(engine.sharding, self._ties(), keep=True)

    def _sharded_entries(self) -> Entries:
        thawed = any(info.param.requires_grad and not info.is_placed for info in self._engine.infos)
        engine = self._together("state_dict") if thawed or self._starts_late() else self._alone()
        engine.sharding.place([info for info in engine.infos if info.param.requires_grad])
        return expose(engine.sharding, self._ties())

    def _alone(self) -> Engine:
        self.param_sync()
        self._engine.alarm.wait()
        self._follow_for_saving()
        return self._engine

    def _together(self, method: str) -> Engine:
        meet(self._holders(), method, self._recipe.options.checkpoint_timeout)
        self.param_sync()
        if method == "load_state_dict":
            return self._checked_engine()
        with self._engine.topology.raising_together():
            self._engine.alarm.wait()
            self._follow_for_saving()
        return self._engine

    def _follow_for_saving(self) -> None:
        """A converted model, such as one that Lightning has moved back to the CPU, leaves the state whole."""
        problem = self._follow_changes()
        engine = self._engine
        if problem and any(problem == Problem.CONVERTED.code(info.row) for info in engine.infos):
            engine.alarm.raise_own(engine.follow_state(self.state))
            self._install(engine)
        else:
            engine.alarm.raise_own(problem)

    def _holders(self) -> list[ProcessGroup]:
        """Groups that together reach every rank with a part or a copy of this state."""
        topology = self._recipe.participants() if self._starts_late() else self._engine.topology
        return topology.groups + tensor_parallel.split_groups(self._engine.infos)

    def _starts_late(self) -> bool:
        """Whether the engine is a local one that all ranks have yet to replace."""
        return not self._engine.topology.is_distributed and self._recipe.participants().is_distributed

    def _is_blank(self) -> bool:
        state, infos = self._engine.sharding.state, self._engine.infos
        if (self._recent is not None and self._recent.was_loaded) or self._engine.steps_taken or self._was_edited():
            return False
        moments = (info.state[key] for info in infos for key in MOMENTS if key in info.state)
        return not state.steps.any() and not any(map(torch.count_nonzero, moments))

    def _was_edited(self) -> bool:
        params = [id(param) for group in self.param_groups for param in group["params"]]
        engine = self._engine
        return engine.sharding.state.was_edited(self.state) or params != [id(info.param) for info in engine.infos]

    def _consolidated(self) -> _Consolidated | None:
        found = None if self._recent is None else self._recent.consolidated
        if found is not None and (self._was_edited() or not found.steps.equal(self._engine.sharding.state.steps)):
            found = self._remember().consolidated = None
        return found

    def _ties(self) -> TieTable:
        return {} if self._recent is None else self._recent.ties

    def _settle_ties(self) -> None:
        for ties in self._ties().values():
            ties.settle()

    def _follow_changes(self) -> int:
        if self._recent is not None and not is_capturing(self._engine.sharding.device):
            self._settle_ties()  # the model's weights may have been loaded since
            if self._was_edited():
                self._recent.consolidated = None
        return super()._follow_changes()

    def _install(self, engine: Engine) -> None:
        if "_engine" not in vars(self):
            self.register_step_post_hook(_forget)
        super()._install(engine)

    def _remember(self) -> _UntilNextStep:
        if self._recent is None:
            self._recent = _UntilNextStep()
        return self._recent


def _forget(optimizer: Optimizer, args: object, kwargs: object) -> None:
    vars(optimizer)["_recent"] = None
