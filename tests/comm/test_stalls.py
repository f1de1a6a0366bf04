"""The roll call on simulated ranks and a simulated clock, and stalls that do not block the host."""

import gc
import logging
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam._platform import process_groups, torch_private
from fused_dist_adam.comm import collectives
from fused_dist_adam.comm.notes import Stall, follow, summary
from fused_dist_adam.guards.stalls import Surroundings, Watch
from fused_dist_adam.guards.whereabouts import Script
from tests.gpu_code.stand_in import nccl
from tests.gpu_code.stand_in.nccl import Job
from tests.harness import logged

TIMEOUT = 600


class CountingStore:
    def __init__(self):
        self.calls, self._store = 0, dist.HashStore()

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self._store, name)


def watches(size, store, launches=lambda rank: {}):
    def surroundings(rank):
        return Surroundings(
            lambda: store, lambda: TIMEOUT, lambda: launches(rank), lambda: Script("train.py:7", {}, [])
        )

    return [Watch("job", rank, range(size), surroundings(rank)) for rank in range(size)]


def play(ranks, stall_of, seconds, is_alive=lambda rank, now: True):
    with logged(logging.WARNING) as lines:
        for now in seconds:
            summaries = [watch.tick(now, stall_of(rank)) for rank, watch in enumerate(ranks) if is_alive(rank, now)]
    return lines, summaries


@pytest.mark.parametrize("size", [16, 1024])
def test_one_rank_reports_for_all_with_a_few_store_calls_each(size):
    store = CountingStore()

    def stall_of(rank):
        return None if rank == 5 else Stall("in backward" if rank == 9 else "at the step", rank % 7)

    (warning,), summaries = play(watches(size, store), stall_of, range(0, 120, 2), lambda rank, now: rank != 3)
    assert "rank 3: no answer" in warning and "rank 9: in backward" in warning
    assert "rank 5: after 0 steps and 0 backward passes, not waiting in the optimizer, but at train.py:7" in warning
    assert f"ranks 0-2, 4, 6-8, 10-{size - 1}: at the step" in warning
    assert sum(text is not None and text in warning for text in summaries) == size - 2
    assert store.calls < 25 * size


def test_healthy_ranks_never_touch_the_store():
    store = CountingStore()
    (watch, _) = watches(2, store)
    for now in range(0, 1000, 5):
        if now % 20 == 0:
            watch.progress.count_step()
        watch.tick(now, Stall("a short wait", now - 1))
    assert store.calls == 0


def test_each_long_wait_is_reported_once():
    ranks = watches(3, CountingStore())
    for start in (0, 500):
        lines, _ = play(ranks, [Stall("waiting", start), None, None].__getitem__, range(start, start + 500, 2))
        assert len(lines) == 1 and "ranks 1-2: after 0 steps" in lines[0]


def test_ranks_report_on_themselves_when_the_leader_dies():
    lines, _ = play(
        watches(3, CountingStore()), lambda rank: Stall("waiting", 0), range(200), lambda rank, now: rank or now <= 63
    )
    assert len(lines) == 2 and "rank 2: waiting" in lines[1]


def test_ranks_report_on_themselves_when_the_store_is_gone():
    store = mock.Mock(**{"compare_set.side_effect": dist.DistNetworkError("closed")})
    lines, _ = play(watches(2, store), lambda rank: Stall("waiting", 0), range(200))
    assert len(lines) == 2 and "store is gone" in lines[0] and store.compare_set.call_count == 2


@pytest.mark.parametrize(
    ("steps", "launched", "may_wait_on", "is_deadlock"),
    [(0, 8, ["world"], True), (0, 7, ["world"], False), (0, 8, [], False), (1, 8, ["world"], False)],
    ids=["ahead", "only slow", "perhaps by a send", "has since stepped"],
)
def test_a_rank_that_is_ahead_in_the_scripts_collectives_ends_the_wait_of_all(
    steps, launched, may_wait_on, is_deadlock
):
    store, stalls = CountingStore(), [Stall("at the step", 0, "step")] * 3 + [None]
    scripts = [Script(None, {"world": 7}, [])] * 3 + [Script("train.py:7", {"world": launched}, may_wait_on)]
    ranks = [
        Watch("job", rank, range(4), Surroundings(lambda: store, lambda: TIMEOUT, dict, lambda each=each: each))
        for rank, each in enumerate(scripts)
    ]
    ranks[3].progress.position = steps, 0
    lines, _ = play(ranks, stalls.__getitem__, range(300))
    assert [each.progress.deadlock is not None for each in ranks] == [is_deadlock] * 3 + [False]
    assert len(lines) == (not is_deadlock)


def test_a_summary_stays_short_when_every_rank_is_elsewhere():
    text = summary({rank: f"line {rank}" for rank in range(0, 1024, 2)}, range(1024), 30)
    assert text.count("\n") == 12 and len(text) < 800


@pytest.mark.parametrize("peer_has_exited", [False, True])
def test_gpu_ranks_that_are_busy_with_something_else_are_not_reported(peer_has_exited):
    ranks = watches(2, CountingStore(), lambda rank: {"group": (7, "all-gather")})
    for watch in ranks:
        watch.progress.latest = (1, 1), False, "all-gather", "a bucket"
    lines, summaries = play(ranks, lambda rank: None, range(300), lambda rank, now: not (rank and peer_has_exited))
    assert lines == [] and summaries[0] == ""


def test_on_nccl_a_rank_that_is_ahead_is_reported_without_asking_the_device(monkeypatch):
    queries = mock.Mock(side_effect=AssertionError("in a stall this can hang, with the GIL held"))
    monkeypatch.setattr(nccl._Work, "is_completed", queries, raising=False)
    monkeypatch.setattr(process_groups, "timeout_of", lambda group: timedelta(seconds=1))
    job, store = Job(2), dist.HashStore()
    monkeypatch.setattr(process_groups, "job_store", lambda group: store)

    def script(rank):
        weight = nn.Parameter(torch.ones(100))
        optimizer = fused_dist_adam.AdamW([weight])
        for step in range(2):
            deadline = time.monotonic() + 20
            while (rank, step) == (1, 1) and not lines and time.monotonic() < deadline:
                job.sleep(0.05)
            weight.sum().backward()
            optimizer.step()

    with logged(logging.WARNING) as lines:
        job.run(script)
    assert "rank 0: in backward 2, after 1 step, waiting for" in lines[-1] and "(reduce-scatter)" in lines[-1]
    assert "rank 1: after 1 step and 1 backward pass, not waiting" in lines[-1]
    assert not queries.called


def test_on_nccl_the_watch_keeps_no_tensor_alive():
    """Otherwise `offload()` would empty the allocator's cache before the gradient shards are in it."""

    def script(rank):
        optimizer = fused_dist_adam.AdamW([nn.Parameter(torch.ones(100))])
        tensor = torch.ones(4)
        collectives.all_reduce(tensor, dist.ReduceOp.SUM, optimizer._engine.topology.shard_group, "a test").wait()
        reference = weakref.ref(tensor)
        del tensor
        gc.collect()
        return reference() is None

    assert Job(2).run(script) == [True, True]


@pytest.mark.slow
def test_a_wait_on_a_gloo_group_that_torch_does_not_know_is_reported(ranks):
    def script():
        group = dist.new_group()
        weight = nn.Parameter(torch.ones(8))
        optimizer = fused_dist_adam.AdamW([weight], process_group=group)
        beside = torch_private.new_gloo_group_like(group, "beside", timedelta(seconds=30))
        follow(beside, group)
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
        error = None
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="Timed out") as error:
                collectives.all_reduce(torch.ones(1), dist.ReduceOp.MAX, beside, "some flags").wait()
        dist.barrier()
        del optimizer
        return str(error and error.value)

    error = ranks(2).run(script, timeout=25)[0]
    assert "rank 0: after 0 steps and 0 backward passes, waiting for some flags (all-reduce)" in error
    assert "rank 1: after 0 steps and 0 backward passes, not waiting" in error
