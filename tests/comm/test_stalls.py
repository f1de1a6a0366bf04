"""The roll call on simulated ranks and a simulated clock, and stalls that do not block the host."""

import logging
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam._platform import torch_private
from fused_dist_adam.comm import collectives
from fused_dist_adam.comm.stalls import report, watchdog
from fused_dist_adam.comm.stalls.progress import Progress, Stall
from fused_dist_adam.comm.stalls.roll_call import RollCall
from fused_dist_adam.comm.stalls.watch import Watch
from tests.gpu_code.stand_in.nccl import Job
from tests.harness import logged

TIMEOUT = 600


class CountingStore:
    def __init__(self):
        self.calls, self._store = 0, dist.HashStore()

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self._store, name)


def watches(size, store):
    return [
        Watch(Progress(False), RollCall("job", rank, range(size)), rank, TIMEOUT, lambda: store, lambda: "train.py:7")
        for rank in range(size)
    ]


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
    assert sum(summary is not None and summary in warning for summary in summaries) == size - 2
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
    store = mock.Mock(**{"check.side_effect": dist.DistNetworkError("closed")})
    lines, _ = play(watches(2, store), lambda rank: Stall("waiting", 0), range(200))
    assert len(lines) == 2 and "store is gone" in lines[0] and store.check.call_count == 2


def test_a_summary_stays_short_when_every_rank_is_elsewhere():
    summary = report.summary({rank: f"line {rank}" for rank in range(0, 1024, 2)}, range(1024), 30)
    assert summary.count("\n") == 12 and len(summary) < 800


def test_on_nccl_the_oldest_incomplete_collective_is_reported(monkeypatch):
    monkeypatch.setattr(watchdog, "WATCHED_BACKENDS", {"late"})
    monkeypatch.setattr(torch_private, "group_timeout", lambda group: timedelta(seconds=1))
    job, store = Job(2), dist.HashStore()
    monkeypatch.setattr(watchdog.process_groups, "job_store", lambda group: store)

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


def test_nothing_is_left_to_query_while_a_graph_is_captured(monkeypatch):
    group, progress, tensor = mock.Mock(), Progress(True), mock.Mock(is_cpu=False, is_cuda=True)
    monkeypatch.setattr(collectives, "progress_of", {id(group): progress})
    for capturing in (False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", mock.Mock(return_value=capturing))
        collectives.all_reduce(tensor, dist.ReduceOp.SUM, group, "a test")
        assert len(progress.launched) == (not capturing)
