"""Real gloo ranks that fall out of step, are slow, exit, or get a signal while they wait."""

import ctypes
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

import fused_dist_adam
from fused_dist_adam.comm import collectives
from fused_dist_adam.comm.pending import wait_for_all
from fused_dist_adam.ddp import wrappers
from fused_dist_adam.guards import stalls
from tests.harness import TINY_BUCKETS, batch, logged, new_model, rank
from tests.ranks import Ranks

TIMEOUT = 1.6  # seconds
WAITS = {
    "logging": lambda: dist.all_reduce(torch.ones(1)),
    "barrier": lambda: dist.barrier(),
    "async_op": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "functional": lambda: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item(),
}

pytestmark = pytest.mark.slow


def short_group(seconds=TIMEOUT):
    dist.barrier()
    return dist.new_group(timeout=timedelta(seconds=seconds))


def build(seconds=TIMEOUT, **options):
    model = new_model()
    fused_dist_adam.AdamW([nn.Parameter(torch.ones(1))])  # the slow imports, before the timeout is short
    return model, fused_dist_adam.AdamW(
        model.parameters(), process_group=short_group(seconds), **TINY_BUCKETS | options
    )


def train(model, optimizer, steps, skip=None):
    for step in range(steps):
        model(batch(step)).backward()
        if step != skip:
            optimizer.step()
        optimizer.zero_grad()


def outcome(script):
    """The error of this rank, if any, and its warnings. It stays until all ranks have theirs."""
    error = ""
    with logged(logging.WARNING) as lines:
        try:
            script()
        except RuntimeError as raised:
            error = str(raised)
        dist.barrier()
    return error, lines


@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
def test_a_step_that_one_rank_skips_raises_on_all_long_before_the_timeout(mode, transport):
    def script():
        model, optimizer = build(600, grad_mode=mode)
        with mock.patch.object(stalls, "_LONGEST_PATIENCE", 0.4):
            error, _ = outcome(lambda: train(model, optimizer, 4, skip=2 if rank() == 1 else None))
        assert "rank 0: at step 3, after 3 backward passes, waiting for the start of step()" in error
        assert "rank 1: in backward 4, after 2 steps, waiting for" in error and "All-reduce the decision" in error

    with closing(Ranks(2)) as spoiled:
        spoiled.run(script, env={"FUSED_DIST_ADAM_TRANSPORT": transport}, timeout=60)


@pytest.mark.parametrize("then", [*WAITS, "wrapper", "logging after a long while"])
def test_a_skipped_step_raises_while_that_rank_waits_in_a_collective_of_the_script(then):
    def script():
        model, optimizer = build(600)
        forward = nn.parallel.DistributedDataParallel(model) if then == "wrapper" else model
        train(forward, optimizer, 2)
        forward(batch(2)).backward()
        with mock.patch.object(stalls, "_LONGEST_PATIENCE", 0.4):
            if rank() == 0:
                with pytest.raises(RuntimeError, match="gone on without a step"):
                    optimizer.step()
            time.sleep(1.5 * rank() * then.endswith("while"))
            forward(batch(3)).backward() if then == "wrapper" else WAITS.get(then, WAITS["logging"])()

    with closing(Ranks(2)) as spoiled:
        spoiled.run(script, timeout=60)


def test_a_skipped_step_under_a_wrapper_that_does_not_block_the_host_raises_in_the_next():
    def script():
        def like_nccl(group, bucket):
            dist.all_reduce(bucket.buffer().clone(), group=group, async_op=True)
            (future := torch.futures.Future()).set_result(bucket.buffer().fill_(1))
            return future

        model, optimizer = build(600)
        wrapper = nn.parallel.DistributedDataParallel(model, process_group=short_group(5))
        wrapper.register_comm_hook(wrapper.process_group, like_nccl)
        with mock.patch.object(wrappers, "is_asynchronous", lambda device: True):
            for _ in range(3):  # unequal accumulation is not taken for it
                with wrapper.no_sync():
                    train(wrapper, mock.Mock(), rank())
                train(wrapper, optimizer, 1)
            train(wrapper, mock.Mock(), rank())
            with pytest.raises(RuntimeError, match=r"more backward passes.*All-reduce the decision"):
                train(wrapper, optimizer, 1)

    with closing(Ranks(2)) as spoiled:
        spoiled.run(script, timeout=60)


@pytest.mark.parametrize("others", ["train on", "step", *WAITS])
def test_a_save_on_one_rank_raises_long_before_the_timeout(others):
    def script():
        model, optimizer = build(600)
        train(model, optimizer, 2)
        if others == "step":
            model(batch(2)).backward()
        call = {"train on": lambda: train(model, optimizer, 1), "step": optimizer.step}.get(others)
        with mock.patch.object(stalls, "_LONGEST_PATIENCE", 0.4):
            if rank() == 0 or call:
                with pytest.raises(RuntimeError, match=r"(?s)gone on without.*a checkpoint call.*consolidate_state"):
                    call() if rank() else optimizer.state_dict()
            WAITS.get(others, dist.barrier)()

    with closing(Ranks(2)) as spoiled:
        spoiled.run(script, timeout=60)


def test_a_last_save_on_one_rank_raises_soon_after_the_others_have_exited(tmp_path):
    def script():
        model, optimizer = build(600)
        train(model, optimizer, 2)
        if rank() == 1:
            os._exit(0)
        with mock.patch.object(stalls, "_LONGEST_PATIENCE", 0.4), pytest.raises(RuntimeError) as raised:
            optimizer.state_dict()
        (tmp_path / "error").write_text(str(raised.value))

    with pytest.raises(pytest.fail.Exception, match="rank 1: its process died"):
        Ranks(2).run(script, timeout=60)
    error = (tmp_path / "error").read_text()
    assert "exited without calling" in error and "consolidate_state_dict" in error and "rank 1: no answer" in error


def test_a_save_waits_for_a_rank_that_is_too_busy_to_answer_a_roll_call(ranks):
    def script():
        model, optimizer = build(600)
        train(model, optimizer, 2)
        with mock.patch.object(stalls, "_LONGEST_PATIENCE", 0.4), logged(logging.WARNING) as lines:
            if rank() == 1:
                ctypes.PyDLL(None).sleep(2)  # which keeps the GIL
            assert optimizer.state_dict()["state"][0]["step"] == 2
        train(model, optimizer, 1)
        assert optimizer.state_dict()["state"][0]["step"] == 3
        return lines

    assert "rank 1: no answer" in ranks(2).run(script)[0][0]


def test_ranks_that_skip_a_step_as_the_error_advises_match_ddp(ranks):
    def script():
        weights = []
        for ours in (True, False):
            model = new_model()
            optimizer = (fused_dist_adam.AdamW if ours else torch.optim.AdamW)(model.parameters(), eps=0.1)
            forward = model if ours else nn.parallel.DistributedDataParallel(model)
            for step in range(3):
                (forward(batch(step)) * (torch.nan if (step, rank()) == (1, 1) else 1)).backward()
                if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                    optimizer.step()
                optimizer.zero_grad()
            weights.append(model.state_dict())
        torch.testing.assert_close(*weights)

    ranks(2).run(script)


@pytest.mark.parametrize("slow", [0, 1, "outside"])
def test_a_rank_that_is_slow_before_its_step_is_not_stopped_whatever_it_has_received(ranks, slow):
    """Rank 0 has received more than the others have sent. It is slow itself, or waits for a rank that is."""

    def script():
        with mock.patch.object(stalls, "_LONGEST_PATIENCE", 0.4), logged(logging.WARNING) as lines:
            other = 3 if slow == "outside" else 1
            trainers, pair = dist.new_group([0, 1, 2]), dist.new_group([0, other])
            if rank() < 3:
                optimizer = fused_dist_adam.AdamW((model := new_model()).parameters(), process_group=trainers)
                model(batch(0)).backward()
                for peer in [0] if rank() else [1, 2]:
                    (dist.send if rank() else dist.recv)(torch.ones(1), peer)
            time.sleep(2 * (rank() == (other if slow else 0)))
            if rank() in (0, other):
                dist.barrier(pair)
            if rank() < 3:
                optimizer.step()
        return lines

    assert any("goes on waiting" in line for lines in ranks(4).run(script) for line in lines)


@pytest.mark.parametrize("launcher", ["this thread", "another thread"])
@pytest.mark.parametrize("call", ["step", "state_dict"])
def test_a_slow_rank_is_not_stopped_because_it_has_a_collective_in_flight(ranks, call, launcher):
    def script():
        model, optimizer = build(600)
        train(model, optimizer, 1)
        model(batch(1)).backward()
        group, release, works = short_group(30), threading.Event(), []

        def launch():
            works.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))

        with mock.patch.object(stalls, "_LONGEST_PATIENCE", 0.4), logged(logging.WARNING) as lines:
            if rank() == 1 and launcher == "this thread":
                launch()
                time.sleep(2)
            elif rank() == 1:
                threading.Thread(target=launch).start()
                threading.Timer(2, release.set).start()
                release.wait()
            getattr(optimizer, call)()
        if rank() == 0:
            launch()
        works[0].wait()
        return lines

    assert "goes on waiting" in ranks(2).run(script)[0][0]


@pytest.mark.parametrize("steps", [[3, 3, 4, 3], [4, 4, 2, 4]], ids=["one batch more", "leaves early"])
def test_ranks_with_different_numbers_of_batches(ranks, steps):
    def script():
        model, optimizer = build(distributed_size=2, seconds=3)
        return outcome(lambda: train(model, optimizer, steps[rank()]))

    errors, logs = zip(*ranks(4).run(script), strict=True)
    (warning,) = [line for lines in logs for line in lines]
    done, idle = min(steps), "ranks 0-1, 3" if steps[2] == 4 else "rank 2"
    assert f"{idle}: after {done} steps and {done} backward passes, not waiting in the optimizer, but at" in warning
    assert f"in backward {done + 1}, after {done} steps" in warning and "test_out_of_step.py:" in warning
    assert [idle in error for error in errors] == [count > done for count in steps]


def test_a_rank_that_waits_in_a_kept_wrapper_is_reported(ranks):
    def script():
        model, optimizer = build(seconds=3)
        wrapper = nn.parallel.DistributedDataParallel(model, process_group=short_group(3))
        return outcome(lambda: train(wrapper, optimizer, 3 + rank()))[1]

    (warning,) = [line for lines in ranks(2).run(script) for line in lines]
    assert "rank 0: after 3 steps and 3 backward passes, not waiting" in warning
    assert "rank 1: in backward 4, after 3 steps, waiting for DistributedDataParallel" in warning


def test_grad_sync_on_one_rank_raises_at_once(ranks):
    def script():
        model, optimizer = build()
        model(batch(0)).backward()
        return outcome(optimizer.grad_sync if rank() else optimizer.step)[0]

    for error in ranks(2).run(script):
        assert "rank 0: at the start of step()\n  rank 1: at grad_sync()" in error


def test_a_slow_rank_is_reported_and_finishes_unharmed(ranks):
    def script():
        weights = []
        for pause in (0, 1.8):
            model, optimizer = build(seconds=3)
            with logged(logging.WARNING) as lines:
                train(model, optimizer, 2)
                time.sleep(pause * rank())
                train(model, optimizer, 2)
            weights.append(list(model.parameters()))
            assert len(lines) == (pause > 0 and rank() == 0)
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        return lines

    assert "rank 1: after 2 steps and 2 backward passes, not waiting" in ranks(2).run(script)[0][0]


def test_a_rank_that_exits_is_named(tmp_path):
    def script():
        model, optimizer = build()
        train(model, optimizer, 2)
        if rank() == 1:
            os._exit(0)
        with pytest.raises(RuntimeError) as raised:
            train(model, optimizer, 1)
        (tmp_path / "error").write_text(str(raised.value))

    with pytest.raises(pytest.fail.Exception, match="rank 1: its process died"):
        Ranks(2).run(script)
    error = (tmp_path / "error").read_text()
    assert "rank 1: no answer" in error and "in backward 3" in error and "by peer" in error


def test_the_watchdog_keeps_nothing_alive(ranks):
    def script():
        model, optimizer = build()
        train(model, optimizer, 1)
        group = list(dist.distributed_c10d._world.pg_map)[-1]
        references = weakref.ref(optimizer), weakref.ref(group)
        dist.barrier()
        dist.destroy_process_group(group)
        del model, optimizer, group
        time.sleep(0.2)
        gc.collect()
        assert [reference() for reference in references] == [None, None]

    ranks(2).run(script)


def test_a_signal_handler_runs_in_each_kind_of_wait_which_can_then_go_on(ranks):
    def interrupt(*_):
        raise RuntimeError("from the handler")  # which must not be taken for the backend's

    def script():
        group, peer = short_group(20), 1 - rank()
        mine, result = torch.ones(4), torch.zeros(4)
        starts = {
            "all-reduce": lambda: collectives.all_reduce(result.fill_(1), dist.ReduceOp.SUM, group, "a test").wait,
            "reduce-scatter": lambda: collectives.reduce_scatter(result, torch.ones(8), group, "a test").wait,
            "send and receive": lambda: wait_for_all(
                [collectives.receive(result, peer, 1, group, "a"), collectives.send(mine * 2, peer, 1, group, "a")]
            ),
        }
        previous = signal.signal(signal.SIGTERM, interrupt)
        for start in starts.values():
            result.zero_()
            if rank() == 0:
                wait = start()
                threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGTERM)).start()
                with pytest.raises(RuntimeError, match=r"^from the handler$"):
                    wait()
            dist.barrier()  # the peer starts only after the handler has run
            wait = wait if rank() == 0 else start()
            wait()
            wait()
            assert result.tolist() == [2] * 4
        signal.signal(signal.SIGTERM, previous)

    ranks(2).run(script, timeout=30)


INTERRUPTED = """
import os, signal, sys, threading, time, torch, torch.distributed as dist, fused_dist_adam, torch._dynamo
rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
weight = torch.nn.Parameter(torch.ones(100))
optimizer = fused_dist_adam.AdamW([weight])
if rank == 1:
    parent = os.getppid()
    dist.barrier()
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(0)
if (child := os.fork()) == 0:
    os._exit(len(fused_dist_adam.guards.stalls._watchdog.watched))
assert os.waitpid(child, 0)[1] == 0
dist.barrier()
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    weight.sum().backward()
except KeyboardInterrupt:
    print("interrupted")
dist.destroy_process_group()
"""


@pytest.mark.parametrize("transport", ["shared", "native"])
def test_a_rank_exits_cleanly_after_ctrl_c_in_a_wait(tmp_path, transport):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "FUSED_DIST_ADAM_TRANSPORT": transport}
    command = [sys.executable, "-c", INTERRUPTED, tmp_path / "store"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "interrupted\n"), result.stderr
    assert "Exception ignored" not in result.stderr
