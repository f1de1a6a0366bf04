"""Brings the ranks together, and their engines to rest, for a checkpoint call.

Ranks check in through their group's store before a collective, so that a call on one rank alone can give up. See also
Note [Interruptions] in engine/step.py.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
from torch.distributed import DistError, ProcessGroup

from .._platform import process_groups, torch_private
from .._platform.cuda import is_asynchronous
from ..comm import collectives
from ..comm.notes import MEETINGS, progress_on
from ..comm.pending import check_can_end, noted
from ..comm.poll import Arrivals, Poll
from ..comm.topology import Topology, raising_together
from ..comm.transport import Transport
from ..comm.transport.direct import DirectTransport
from ..engine.lifecycle import Lifecycle
from ..engine.step import Engine
from ..errors import RESTART, Problem, SharedError, warn_caller
from ..runtime.round import Phase
from . import tensor_parallel

_SAVES = ("state_dict", "consolidate_state_dict")
_SAVE_BETWEEN_STEPS = (
    "Resume from the last checkpoint. To save on a signal, have its handler set a flag, and save between two steps"
)
_T = TypeVar("_T")
WARN_AFTER = timedelta(seconds=30)
_SLOW = 1.0  # seconds


class Standing(NamedTuple):
    """Where a rank was when it came to a meeting. See Note [Interruptions] in engine/step.py."""

    steps: int
    rounds: int
    changing: str | None  # the call that was interrupted while it changed the state
    is_at_rest: bool  # it has no round or exchange under way
    can_recover: bool  # it knows which collectives of an interrupted round it has yet to run
    may_be_ahead: bool = False  # the script's own collectives, or DDP's, may have been cut short on some ranks


class Met(NamedTuple):
    standings: set[Standing]  # of all ranks
    names: list[str]  # of this meeting in each group's store


class Together(NamedTuple):
    """The ranks have met, and can talk."""

    engine: Engine
    groups: list[ProcessGroup]  # a collective over each in turn reaches every rank with a part or a copy of the state
    device: torch.device  # of what `groups` send
    transport: Transport | None = None  # for the shard group, if the engine's own cannot be trusted


def alone(lifecycle: Lifecycle, holds_all: bool = False) -> Engine:
    """For a save that needs no other rank. Unless this rank `holds_all`, its part has to fit theirs."""
    standing = _standing(lifecycle)
    if lifecycle.engine.integrity.is_agreeing and not holds_all:
        standing = standing._replace(changing="step()")
    _check_is_whole([standing])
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
    # After a failed backward, a save can use new connections, which cannot hang. Other calls must finish that round
    # first, and so must a save on a GPU, whose stream may be waiting in it.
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


def distinct(value: _T, groups: Sequence[ProcessGroup], device: torch.device) -> list[_T]:
    """The different values that the ranks of `groups` have passed."""
    values = [value]
    for group in groups:
        parts, values = Topology(group, None, group, device).gather_objects(values), []
        for other in (other for part in parts for other in part):
            if other not in values:
                values.append(other)
    return values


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
    engine = lifecycle.engine
    groups = [
        torch_private.new_gloo_group_like(group, name, process_groups.timeout_of(group))
        for group, name in zip(_holders(lifecycle), names, strict=True)
    ]
    transport = None
    if (shard_group := engine.topology.shard_group) is not None:
        timeout = process_groups.timeout_of(shard_group)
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


def _meet(lifecycle: Lifecycle, method: str) -> Met:
    """Return once every rank has called `method`. After a timeout the groups are as they were."""
    standings: set[Standing] = set()
    names = []
    for group in _holders(lifecycle):
        try:
            names.append(_wait_for_ranks(lifecycle, group, method))
            poll = Poll(torch_private.store_of(group), names[-1], group.size())
            standings = _pool(standings or {_standing(lifecycle)}, group, poll)
        except DistError as error:
            raise RuntimeError(
                f"optimizer.{method}() cannot reach the job's store, so the process that hosts it has died or exited. "
                f"That is usually rank 0; read its log. Torch said: {error}"
            ) from error
    return Met(standings or {_standing(lifecycle)}, names)


def _wait_for_ranks(lifecycle: Lifecycle, group: ProcessGroup, method: str) -> str:
    """Returns the name of this meeting."""
    engine, given = lifecycle.engine, lifecycle.recipe.options.checkpoint_timeout
    if group not in process_groups.live_groups():
        raise RuntimeError(
            f"optimizer.{method}() needs the other ranks' parts of the state, but its process group has been "
            "destroyed. Call it before torch.distributed.destroy_process_group()"
        )
    advice, warned, progress = MEETINGS["checkpoint"], False, progress_on(group)

    def while_waiting(seconds: float) -> None:
        nonlocal warned
        check_can_end(stall, group)
        if progress is not None and progress.missed_roll_call:
            progress.missed_roll_call = False
            if engine.domain.hosts.has_lost_a_peer():  # neither is proof alone: a rank may be busy, or have timed out
                raise RuntimeError(
                    f"a rank has died or exited without calling optimizer.{method}(); read its log. {advice}. The "
                    f"ranks were last seen here:\n{progress.locate_ranks(stall)}"
                )
        if seconds >= _SLOW:
            _release_peers(lifecycle)
        if not warned and seconds >= WARN_AFTER.total_seconds():
            warned = True
            warn_caller(f"optimizer.{method}() is still waiting for other ranks. {advice}")

    # The name tells the calls of two optimizers apart. On the model's own groups, the ranks have not shared one.
    arrivals = Arrivals(group, f"{engine.domain.name if group in engine.topology.groups else ''}/{method}")
    timeout = given or process_groups.timeout_of(group)
    # With a timeout of its own, this rank may give up and go on, so the others' waits could still end.
    with noted("through the store", f"optimizer.{method}()", group, None if given else "checkpoint") as stall:
        if (name := arrivals.wait(timeout, while_waiting)) is not None:
            return name
        # By the group's timeout there has been a roll call, which knows who is missing. See guards/stalls.py.
        places = progress and timeout >= process_groups.timeout_of(group) and progress.locate_ranks(stall)
    limit = "checkpoint_timeout" if given else "the process group's timeout"
    raise RuntimeError(
        f"{arrivals.absent} did not call optimizer.{method}() within {timeout}. If a rank has died or exited, read its "
        f"log. If it is only slow, raise {limit}. Otherwise it has skipped this call. {advice}"
        + (f". The ranks were last seen here:\n{places}" if places else "")
    )


def _pool(known: set[Standing], group: ProcessGroup, poll: Poll) -> set[Standing]:
    """What all ranks of the group know."""
    timeout = max(process_groups.timeout_of(group), WARN_AFTER)
    if (answers := poll.hold([collectives.count_on(group), sorted(known, key=repr)], timeout)) is None:
        raise RuntimeError(f"a rank died or was interrupted at the start of a checkpoint call. {RESTART}")
    launched, lists = zip(*answers, strict=True)
    known = {Standing(*fields) for each in lists for fields in each}
    return known if len(set(launched)) == 1 else {each._replace(may_be_ahead=True) for each in known}
