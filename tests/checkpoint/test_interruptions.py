"""Ctrl-C lands on each rank at another line, and each then saves: it gets a whole step, or all ranks refuse."""

import itertools
import os
import random
import signal
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from traceback import walk_stack

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam.errors import SharedError
from tests.harness import HYPER, TINY_BUCKETS, Net, batch, new_model, rank
from tests.ranks import Ranks

PACKAGE = str(Path(fused_dist_adam.__file__).parent)
TRIALS = int(os.environ.get("INTERRUPTIONS", 12))  # for each set-up
TIMEOUT = timedelta(seconds=20)

pytestmark = pytest.mark.slow

POLLING = ("wait_a_moment", "is_from_backend", "_free_inbox", "release_if_overdue")


@pytest.fixture(scope="module")
def pair():
    """Interrupted groups cannot be closed, so these processes serve no other file."""
    pool = Ranks(2)
    yield pool
    pool.close()


@contextmanager
def ctrl_c_at(line, peer_has_stopped=lambda: False):
    """Raise at the `line`th line that the package runs, or in a wait for a rank that has stopped. Yields the count.

    `line` may also be the name of a function. A real Ctrl-C would have to come twice to land inside a step.
    """
    count, seen = [0], [-1]

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name == "__del__":
            return None
        if event == "line" and frame.f_code.co_name not in POLLING:  # their loops count time, not progress
            count[0] += 1
            if line in (count[0], frame.f_code.co_name):
                stop()
        return trace

    def tick(_, frame):
        is_waiting = count[0] == seen[0] or any(each.f_code.co_name in POLLING for each, _ in walk_stack(frame))
        if is_waiting and peer_has_stopped():
            stop()
        seen[0] = count[0]

    def stop():
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(None)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


class Job:
    """Two steps in, on a process group of its own."""

    def __init__(self, options):
        self.group = dist.new_group(timeout=TIMEOUT)
        self.model = new_model(lambda: Net(depth=2)).bfloat16()
        self.optimizer = fused_dist_adam.AdamW(
            self.model.parameters(),
            **HYPER | TINY_BUCKETS | options,
            process_group=self.group,
            checkpoint_timeout=TIMEOUT,
        )
        self.optimizer.attach(self.model)
        for step in range(2):
            self.backward(step)
            self.step()

    def backward(self, step):
        self.model(batch(step)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self):
        state = self.optimizer.state_dict()["state"]
        return state, {name: weight.clone() for name, weight in self.model.state_dict().items()}


def sweep(options, folder):
    """Returns, for each trial, where this rank stopped and what it could save."""
    job = Job(options)
    whole = {2: job.save()}
    with ctrl_c_at(0) as in_backward:
        job.backward(2)
    with ctrl_c_at(0) as in_step:
        job.step()
    whole[3] = job.save()
    outcomes, draw = [], random.Random(f"{options} {rank()}")
    for trial, kinds in zip(range(TRIALS), itertools.cycle(["bb", "ss", "e-", "bb", "bs", "s-"])):
        line = {"b": draw.randint(1, in_backward[0]), "s": in_backward[0] + draw.randint(1, in_step[0]), "-": 0}
        line["e"] = "end_step"  # the state has changed, and the gathers are under way
        job, where = Job(options), "backward"
        try:
            with ctrl_c_at(line[kinds[rank()]], (folder / f"{trial}-{1 - rank()}").exists):
                job.backward(2)
                where = "step"
                job.step()
                where = "nowhere"
        except (KeyboardInterrupt, SharedError):  # a peer that saves ends this rank's wait in backward
            pass
        (folder / f"{trial}-{rank()}").touch()
        try:
            saved = job.save()
        except RuntimeError as error:
            assert "save between two steps" in str(error)
            outcomes.append((where, "refused"))
        else:
            steps = int(saved[0][0]["step"])
            torch.testing.assert_close(saved, whole[steps], rtol=0, atol=0)
            outcomes.append((where, steps))
        vars(sys).setdefault("interrupted_jobs", []).append(job)  # dropping a group would wait for its collectives
    return outcomes


@pytest.mark.timeout(300 + 5 * TRIALS)
@pytest.mark.parametrize(
    ("transport", "options"),
    [
        ("shared", {}),
        ("gloo", {"overlap_param_sync": True}),
        ("native", {"overlap_param_sync": True}),
        ("native", {"grad_mode": "full"}),
    ],
)
def test_a_save_after_ctrl_c_is_a_whole_step_or_refused(pair, tmp_path, transport, options):
    env = {"FUSED_DIST_ADAM_TRANSPORT": transport}
    first, second = pair.run(sweep, options, tmp_path, env=env, timeout=60 + 5 * TRIALS)
    for (here, saved), (there, other) in zip(first, second, strict=True):
        assert saved == other
        if here == there == "backward":
            assert saved == 2
    assert {2, "refused"} <= {saved for _, saved in first}


def test_a_healthy_save_opens_no_new_connections(ranks):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr("fused_dist_adam.checkpoint.meeting._reconnect")
            for transport, size in itertools.product(("shared", "gloo", "native"), (4, 2)):
                patch.setenv("FUSED_DIST_ADAM_TRANSPORT", transport)
                model = new_model()
                optimizer = fused_dist_adam.AdamW(model.parameters(), **TINY_BUCKETS, distributed_size=size)
                for step in range(2):
                    model(batch(step), [rank()]).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    optimizer.load_state_dict(optimizer.state_dict())

    ranks(4).run(run)


def test_messages_between_two_ranks_are_not_taken_for_an_interruption(ranks):
    def run():
        job = Job({})
        if rank() < 2:
            (dist.recv if rank() else dist.send)(torch.zeros(1), 1 - rank(), job.group)
        before = job.save()
        job.optimizer.load_state_dict(job.optimizer.state_dict())
        torch.testing.assert_close(job.save(), before, rtol=0, atol=0)

    ranks(4).run(run)


def test_ranks_with_different_restart_counts_resume(ranks):
    def run():
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank())
        saved = Job({}).save()
        job = Job({})
        job.backward(2)
        job.step()
        job.optimizer.load_state_dict({**job.optimizer.state_dict(), "state": saved[0]})
        torch.testing.assert_close(job.save()[0][0]["exp_avg"], saved[0][0]["exp_avg"], rtol=0, atol=0)

    ranks(2).run(run, env={"TORCHELASTIC_RESTART_COUNT": "0"})


def test_saving_after_the_group_is_destroyed_says_so(ranks):
    def run():
        job = Job({})
        dist.destroy_process_group(job.group)
        with pytest.raises(RuntimeError, match=r"before torch.distributed.destroy_process_group\(\)"):
            job.optimizer.state_dict()

    ranks(2).run(run)
