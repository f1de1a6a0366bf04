"""`state_dict`, `consolidate_state_dict` and `load_state_dict`: which ranks have to meet, and in what order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import checkpoint_calls, torch_private
from .._platform.cuda import is_capturing
from ..comm.topology import raising_together
from ..engine.lifecycle import Lifecycle
from ..engine.step import Engine
from ..errors import Problem
from ..state.param_info import ParamInfo
from ..state.table import peek
from . import dcp_plans, edits, loading, meeting, schema, slices, tensor_parallel, whole
from .handed_out import DTensors
from .meeting import Together, distinct
from .sharded import expose
from .stamps import Stamps
from .values import Entries, TieTable


@dataclass
class _Consolidated:
    where: str
    entries: Entries | None  # None on the ranks that only sent their part
    steps: Tensor  # the counts at that time; a replayed CUDA graph steps without telling Python
    edits: object


@dataclass
class _SinceLastStep:
    """What checkpoint calls have left for later ones. The next step makes it out of date."""

    was_loaded: bool = False
    ties: TieTable = field(default_factory=dict)
    consolidated: _Consolidated | None = None

    def match_ties_to_weights(self) -> None:
        for ties in self.ties.values():
            ties.match_weights()

    def before_following(self, lifecycle: Lifecycle) -> None:
        if edits.are_tensors_out() and lifecycle.was_edited():
            edits.leave_to(lifecycle.optimizer)
        if (self.ties or self.consolidated) and not is_capturing(lifecycle.engine.domain.device):
            self.match_ties_to_weights()  # the model's weights may have been loaded since
            if lifecycle.was_edited():
                self.consolidated = None


class Checkpoints:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._filling = dcp_plans.Filling()
        self._edits, self._stamps, self._dtensors = edits.Edits(), Stamps(lifecycle.optimizer), DTensors()
        self._dropped: list[ParamInfo] = []  # frozen parameters whose state the last load did not pass on
        self._are_experts_unchecked = False  # their weights, since a load
        self.after_step()

    def mark_groups(self) -> None:
        """Give the live groups the keys that the saved ones have."""
        schema.mark(groups := self._lifecycle.optimizer.param_groups)
        for index in slices.groups_with_experts(self._engine.infos):
            groups[index].setdefault(slices.DIFFER_KEY, False)

    def before_step(self) -> int:
        """Returns the code of a problem that only this rank may have."""
        self._filling.check()
        if self._dropped:
            self._check_dropped()
        if self._are_experts_unchecked and not is_capturing(self._engine.domain.device):
            slices.check_weights_differ(self._engine.domain)
            self._are_experts_unchecked = False
        if self._edits.before_step():  # after the collective above, and while the edited dict can still be loaded
            return Problem.EDITED_COPY.code()
        self._dtensors.expire(self._engine.domain.state.memory, is_stepping=True)
        return 0

    def after_step(self) -> None:
        self._filling.after_step()
        self._stamps.after_step()
        self._recent = _SinceLastStep()
        self._lifecycle.before_following = self._recent.before_following

    def save(self, sharded: bool | None) -> dict[str, Any]:
        if sharded not in (None, True, False):
            raise TypeError(f"sharded={sharded!r} must be True, False or None")
        optimizer = self._lifecycle.optimizer
        self._lifecycle.follow_fully_shard()
        torch_private.before_state_dict(optimizer)
        with torch.no_grad(), torch.inference_mode(False):
            consolidated = self._consolidated()
            if sharded is None:
                recipe, call = self._lifecycle.recipe, checkpoint_calls.current()
                sharded = recipe.is_presharded or (recipe.options.sharded_checkpoints and not call.wants_whole)
                sharded = (sharded and consolidated is None) or (recipe.is_presharded and call.is_helper)
            entries = self._sharded_entries() if sharded else self._whole_entries(consolidated)
        infos, is_helper = self._engine.infos, checkpoint_calls.current().is_helper
        by_name = sharded and not is_helper and schema.has_names(infos)  # torch's helpers want numbers, and name them
        names = "in_model" if is_helper else "given" if by_name else None
        named_slices = slices.join_sharded(infos, entries, names) if sharded else set()
        if not sharded:  # a sharded dict raises by itself once it is out of date
            self._stamps.stamp(value for entry in entries.values() for value in entry.values())
        for row, entry in entries.items():
            copied = [key for key in entry if not (sharded and infos[row].formats.holding(key).is_plain)]
            live = peek(optimizer.state, infos[row].param)
            scripts = {key: value for key, value in live.items() if key not in infos[row].own_keys}
            entries[row] = self._edits.follow(entry | scripts, entry, copied)
        packed = schema.pack(optimizer.param_groups, infos, entries, by_name, self._dropped)
        if sharded:
            self._filling.lend(infos, entries, packed, named_slices)
        return torch_private.after_state_dict(optimizer, packed)

    def consolidate(self, to: int) -> None:
        with self.together("consolidate_state_dict") as ranks:
            domain = ranks.engine.domain
            rank, size = domain.topology.rank, domain.topology.size
            if domain.mesh_groups:
                members = sorted(distinct(dist.get_rank(), ranks.groups, ranks.device))
                rank, size = members.index(dist.get_rank()), len(members)
            targets = distinct(to, ranks.groups[: len(domain.peer_groups)], ranks.device)
            if targets != [to] or to not in range(size):
                raise ValueError(f"to must be one rank below {size}, the same on all, but the ranks passed {targets}")
            self._consolidate(ranks, f"rank {to}", keep=rank == to)

    @contextmanager
    def consolidated_on(self, keep: bool) -> Iterator[None]:
        """Inside it, `state_dict()` is local on the ranks that `keep` the state. All ranks enter it."""
        with self.together("consolidate_state_dict") as ranks:
            self._consolidate(ranks, "the ranks that save", keep)
        try:
            yield
        finally:
            self._recent.consolidated = None

    def load(self, saved: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        """Each group gets the `fixed` settings, whatever the checkpoint says."""
        optimizer = self._lifecycle.optimizer
        with self.together("load_state_dict") as (engine, groups, device, _):
            self._filling.begin_loading()
            self._edits.forget(saved)  # if this load is refused, the script hears of that
            with raising_together(groups, device):
                if not isinstance(saved, Mapping):
                    raise TypeError(
                        f"state_dict is a {type(saved).__name__}, not a dict; every rank must read the checkpoint"
                    )
                checked = loading.check(engine, torch_private.before_load_state_dict(optimizer, dict(saved)))
            if len(distinct(checked.fingerprint(), engine.domain.peer_groups, engine.domain.device)) > 1:
                raise ValueError(
                    "the ranks were given checkpoints with different step counts or hyperparameters; load the same on "
                    "all"
                )
            checked.stepped |= slices.compare_ranks(engine.domain, checked.summaries)
            engine.integrity.changing = "load_state_dict()"  # set now: other ranks may finish before we start
        for settings in checked.settings:
            settings.update(fixed)
        with torch.no_grad(), torch.inference_mode(False):
            self.note_edit()
            self._dropped, self._are_experts_unchecked = checked.dropped, True
            self._recent.ties = loading.apply(engine, checked)
            self._recent.match_ties_to_weights()
        self._stamps.note_load(saved)
        self.mark_groups()
        self._filling.end_loading()
        engine.integrity.changing = None
        torch_private.after_load_state_dict(optimizer)

    def together(self, method: str) -> AbstractContextManager[Together]:
        self._lifecycle.follow_fully_shard()
        return meeting.together(self._lifecycle, method)

    def note_edit(self) -> None:
        """The state is no longer that of a new optimizer, nor the one that was consolidated."""
        self._recent.was_loaded, self._recent.consolidated = True, None

    @property
    def _engine(self) -> Engine:
        return self._lifecycle.engine

    def _check_is_loaded(self) -> None:
        """A sharded dict needs no such check, since it may be what the next `dcp.load` is to fill."""
        self._filling.check()
        if not checkpoint_calls.current().is_loading:
            self._edits.look()
            if self._edits.report():
                raise RuntimeError(Problem.EDITED_COPY.value)

    def _check_dropped(self) -> None:
        """Torch's helpers, and `dcp.load`, pass over a frozen parameter's state. That matters once it trains again."""
        table = self._lifecycle.optimizer.state
        self._dropped = [info for info in self._dropped if type(dict.get(table, info.param)) is not dict]
        for info in self._dropped:
            if info.param.requires_grad:
                raise RuntimeError(
                    f"the checkpoint had state for {info.label}, which was not passed on since it was frozen then. "
                    "Unfreeze it while you load; or, to start its moments afresh, set optimizer.state[param] = {}"
                )

    def _consolidate(self, ranks: Together, where: str, keep: bool) -> None:
        recent, domain = self._recent, ranks.engine.domain
        with raising_together(ranks.groups, ranks.device):
            self._check_is_loaded()
        recent.consolidated = None  # frees its memory first
        with torch.no_grad(), torch.inference_mode(False):
            is_kept = any(distinct(keep, tensor_parallel.split_groups(domain.infos), domain.device))
            slices.note_whether_weights_differ(ranks)
            entries = whole.gather(domain, recent.ties, is_kept, ranks)
            state = domain.state
            recent.consolidated = _Consolidated(where, entries if keep else None, state.steps.clone(), state.edits())

    def _consolidated(self) -> _Consolidated | None:
        """The result of the last `consolidate`, unless the state has changed since."""
        found, state = self._recent.consolidated, self._engine.domain.state
        if found is None:
            return None
        was_edited = self._lifecycle.was_edited() or found.edits != state.edits()
        if self._engine.integrity.changing or was_edited or not found.steps.equal(state.steps):
            found = self._recent.consolidated = None
        return found

    def _whole_entries(self, consolidated: _Consolidated | None) -> Entries:
        engine = self._engine
        self._check_is_loaded()
        if consolidated is not None and consolidated.entries is not None:
            return {row: dict(entry) for row, entry in consolidated.entries.items()}
        if self._is_blank():
            return whole.blank(engine.domain, engine.infos)
        holds_all = all(home.topology.shards == home.count == 1 for home in engine.domain.homes)
        holds_all = holds_all and not tensor_parallel.split_groups(engine.infos)
        if holds_all and not self._lifecycle.starts_late:
            return whole.gather(meeting.alone(self._lifecycle, holds_all).domain, self._recent.ties, keep=True)
        if consolidated is not None:
            raise RuntimeError(
                f"consolidate_state_dict() has put the state on {consolidated.where}, which sends no more of it until "
                "the next step. Call state_dict() there, or consolidate_state_dict(to=...) on all ranks again"
            )
        with self.together("state_dict") as ranks:
            slices.note_whether_weights_differ(ranks)
            return whole.gather(ranks.engine.domain, self._recent.ties, True, ranks)

    def _sharded_entries(self) -> Entries:
        self._edits.look()  # the next step raises
        thawed = any(info.param.requires_grad and not info.is_placed for info in self._engine.infos)
        if thawed or self._lifecycle.starts_late or self._lifecycle.resizing.resized():
            with self.together("state_dict") as ranks:
                domain = ranks.engine.domain
        else:
            domain = meeting.alone(self._lifecycle).domain
        domain.place([info for info in domain.infos if info.param.requires_grad])
        domain.state.expect_moves()  # the script gets tensors on the state's memory
        return expose(domain, self._recent.ties, self._dtensors)

    def _is_blank(self) -> bool:
        """Whether the state is that of a new optimizer, which each rank can write down alone."""
        engine = self._engine
        if self._recent.was_loaded or engine.steps_taken or engine.integrity.changing:
            return False
        # All ranks must give one answer. So moving the state, which a script may do on one rank, must not count.
        if self._lifecycle.was_edited() and (self._lifecycle.follow_state() or self._lifecycle.was_edited()):
            return False
        return not self._lifecycle.resizing.resized() and engine.domain.state.is_blank()
