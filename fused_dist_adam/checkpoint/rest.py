"""Brings an engine to rest for a checkpoint call. See Note [Interruptions] in engine/integrity.py."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from .._platform import torch_private
from .._platform.cuda import is_asynchronous
from ..comm.topology import raising_together
from ..comm.transport import Transport
from ..comm.transport.direct import DirectTransport
from ..engine.lifecycle import Lifecycle
from ..engine.step import Engine
from ..errors import RESTART, Problem, SharedError
from ..runtime.round import Phase
from . import tensor_parallel
from .meeting import Met, Standing, meet

_SAVES = ("state_dict", "consolidate_state_dict")
_SAVE_BETWEEN_STEPS = (
    "Resume from the last checkpoint. To save on a signal, have its handler set a flag, and save between two steps"
)


class Together(NamedTuple):
    """The ranks have met, and can talk."""

    engine: Engine
    groups: list[ProcessGroup]  # a collective over each in turn reaches every rank with a part or a copy of the state
    device: torch.device  # of what `groups` send
    transport: Transport | None = None  # for the shard group, if the engine's own cannot be trusted


def alone(lifecycle: Lifecycle) -> Engine:
    """For a save that needs no other rank."""
    _check_is_whole([_standing(lifecycle)])
    _release_peers(lifecycle)
    lifecycle.engine.overlap.finish()
    lifecycle.engine.domain.state.memory.finish_copies()
    _follow_for_saving(lifecycle)
    return lifecycle.engine


@contextmanager
def together(lifecycle: Lifecycle, method: str) -> Iterator[Together]:
    """Meet the other ranks in `method`. The collectives of the call belong inside this context."""
    engine, met = lifecycle.engine, _meet(lifecycle, method)
    if method != "load_state_dict":
        _check_is_whole(met.standings)
    # A save has another way out, which cannot hang. But not on a GPU, whose stream may wait in the failed round.
    can_reconnect = method in _SAVES and not tensor_parallel.split_groups(engine.infos)
    if (is_asynchronous(engine.domain.device) or not can_reconnect) and _catch_up(engine, met.standings):
        met = _meet(lifecycle, method)
    if not _are_at_rest(met.standings) and not can_reconnect:
        raise SharedError(f"optimizer.{method}() cannot run, since a rank was interrupted as it was sending. {RESTART}")
    is_in_doubt = not _are_at_rest(met.standings) or any(each.may_be_ahead for each in met.standings)
    with engine.integrity.exchanging():
        if is_in_doubt and can_reconnect:
            ranks = _reconnect(lifecycle, met.names)
        else:
            ranks = Together(engine, _holders(lifecycle), engine.domain.device)
        engine.overlap.finish()
        engine.domain.state.memory.finish_copies()
        if method == "load_state_dict":
            lifecycle.checked(may_move=False)
        else:
            if not is_in_doubt:
                lifecycle.follow_resizing()
            with raising_together(ranks.groups, ranks.device):
                _follow_for_saving(lifecycle)
        yield ranks._replace(engine=lifecycle.engine)


def _meet(lifecycle: Lifecycle, method: str) -> Met:
    """A group that the engine has yet to use, or that is the model's, has no name of the engine's in its store."""
    engine = lifecycle.engine
    groups = [(group, engine.name if group in engine.topology.groups else "") for group in _holders(lifecycle)]
    standing, when_slow = (functools.partial(function, lifecycle) for function in (_standing, _release_peers))
    return meet(groups, method, lifecycle.recipe.options.checkpoint_timeout, standing, when_slow)  # type: ignore[arg-type]


def _holders(lifecycle: Lifecycle) -> list[ProcessGroup]:
    topology = lifecycle.recipe.participants() if lifecycle.starts_late else lifecycle.engine.topology
    domain = lifecycle.engine.domain
    return domain.mesh_groups or topology.groups + tensor_parallel.split_groups(domain.infos)


def _standing(lifecycle: Lifecycle) -> Standing:
    engine = lifecycle.engine
    rounds, integrity = engine.router.rounds, engine.integrity
    is_sound = not (integrity.is_exchanging and _holders(lifecycle))
    return Standing(
        steps=0 if lifecycle.starts_late else engine.steps_taken,
        rounds=0 if rounds is None else rounds.count,
        changing=integrity.changing,
        is_at_rest=is_sound and (rounds is None or rounds.phase is Phase.IDLE),
        can_recover=is_sound and (rounds is None or rounds.can_recover),
    )


def _release_peers(lifecycle: Lifecycle) -> None:
    if (rounds := lifecycle.engine.router.rounds) is not None:
        rounds.release_peers()


def _are_at_rest(standings: Collection[Standing]) -> bool:
    return len({(each.steps, each.rounds) for each in standings}) == 1 and all(each.is_at_rest for each in standings)


def _check_is_whole(standings: Collection[Standing]) -> None:
    if calls := sorted(each.changing for each in standings if each.changing is not None):
        raise SharedError(
            f"{calls[0]} was interrupted, so the optimizer's state may be part old and part new, and cannot be saved. "
            f"{_SAVE_BETWEEN_STEPS}"
        )
    if len(steps := sorted({each.steps for each in standings})) > 1:
        raise SharedError(
            f"the ranks have called step() {steps[0]} to {steps[-1]} times, so their parts of the state do not belong "
            f"together. {_SAVE_BETWEEN_STEPS}"
        )


def _catch_up(engine: Engine, standings: Collection[Standing]) -> bool:
    """End a backward that failed on some ranks. Returns whether all ranks have tried to."""
    if _are_at_rest(standings) or len({each.steps for each in standings}) > 1:
        return False
    if not all(each.can_recover for each in standings):
        return False
    if (count := max(each.rounds for each in standings)) and (rounds := engine.router.rounds) is not None:
        rounds.catch_up(count)
    return True


def _reconnect(lifecycle: Lifecycle, names: list[str]) -> Together:
    """Gloo groups of the same ranks, on which nothing is pending."""
    engine, timeout = lifecycle.engine, lifecycle.recipe.options.checkpoint_timeout
    groups = [
        torch_private.new_gloo_group_like(group, name, timeout)
        for group, name in zip(_holders(lifecycle), names, strict=True)
    ]
    transport = None
    if (shard_group := engine.topology.shard_group) is not None:
        shards = torch_private.new_gloo_group_like(shard_group, f"{names[0]}/shards", timeout)
        transport = DirectTransport(shards, engine.domain.device)
    return Together(engine, groups, torch.device("cpu"), transport)


def _follow_for_saving(lifecycle: Lifecycle) -> None:
    """A converted model, such as one that Lightning has moved back to the CPU, leaves the state whole."""
    lifecycle.engine.agreement.wait()
    problem = lifecycle.follow_changes(may_move=False)
    if Problem.CONVERTED.has(problem):
        problem = lifecycle.follow_state()
    lifecycle.engine.agreement.raise_own(problem)
