"""The host never waits for the device in a steady step, and still hears of its problems."""

import gc
import os

import pytest
import torch

from fused_dist_adam import AdamW8bit
from fused_dist_adam.kernels import Column
from tests.ranks import _context

from .stand_in.nccl import Job
from .stand_in.stream import Stream, gpu_branches
from .training import Script, weights

BF16, FP16 = torch.bfloat16, torch.float16
SCRIPTS = {
    "sharded": Script(clip="torch"),
    "replicated": Script({"distributed_size": 2}, BF16, synced=(False, True, True), clip="optimizer"),
    "full": Script({"grad_mode": "full"}, FP16, synced=(False, True, True), clip="optimizer"),
    "external": Script({"grad_mode": "external"}, clip="optimizer"),
    "narrow gathers": Script({"param_sync_dtype": BF16, "overlap_param_sync": True}, clip="torch"),
    "torch backend": Script({"backend": "torch", "dtype": FP16, "with_scaled_states": True, "amsgrad": True}, BF16),
    "8-bit": Script({"backend": "torch"}, BF16, clip="optimizer", kind=AdamW8bit),
}
CASES = [*((4, name) for name in SCRIPTS), (1, "sharded"), (1, "torch backend")]


@pytest.fixture(autouse=True)
def branches():
    with gpu_branches():
        yield


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static_graph"])
@pytest.mark.filterwarnings("ignore:overlap_param_sync")
@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_a_steady_backward_and_step_have_no_host_sync(ranks, name, static):
    script = SCRIPTS[name].with_options(static_graph=static)

    def train(rank):
        model, optimizer = script.build()
        for step in range(3):
            optimizer.param_groups[0]["lr"] *= 0.9
            batches = script.batches(step, rank)
            with Stream() as backward:
                script.backward(model, optimizer, batches)
            with Stream() as update:
                script.update(model, optimizer)
            if step:
                assert update.syncs == []
                (constants,) = update.uploads
                assert constants[Column.STEP_SIZE] == (optimizer.param_groups[0]["lr"],)
                assert backward.syncs == []
        optimizer.param_sync()

    Job(ranks).run(train)


@pytest.mark.parametrize("mode", ["sharded", "full"])
def test_ranks_skip_layers_without_a_host_sync(mode):
    script = Script({"grad_mode": mode}, clip="torch", branches=True)

    def train(rank):
        model, optimizer = script.build()
        for step in range(6):
            batches = script.batches(step, rank)
            with Stream() as stream:
                script.backward(model, optimizer, batches)
                script.update(model, optimizer)
            assert stream.syncs == [] or not step

    Job(4).run(train)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.__setitem__([0], 1.0),
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_a_planted_sync_is_seen(operation):
    x = torch.ones(2)
    with Stream() as stream:
        operation(x)
    assert stream.syncs


@pytest.mark.parametrize(
    ("size", "save"),
    [
        (2, lambda optimizer: optimizer.consolidate_state_dict()),
        (2, lambda optimizer: optimizer.state_dict(sharded=True)),
        (1, lambda optimizer: optimizer.state_dict()),
    ],
)
def test_a_problem_in_the_last_step_is_raised_by_the_checkpoint(size, save):
    """Only a GPU can know a hyperparameter that is a tensor there."""

    def train(rank):
        script = Script({"distributed_size": size})
        model, optimizer = script.build()
        script.backward(model, optimizer, script.batches(0, rank))
        before = weights(model)
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1 + rank * 1e-6)
        optimizer.step()
        assert torch.equal(weights(model), before)
        with pytest.raises(RuntimeError, match="skipped an earlier step, because the ranks disagree"):
            save(optimizer)

    Job(2).run(train)


def _end_after_one_step(difference, log):
    def train(rank):
        script = Script()
        model, optimizer = script.build()
        script.backward(model, optimizer, script.batches(0, rank))
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1 + rank * difference)
        optimizer.step()

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    with gpu_branches():
        Job(2).run(train)
    gc.collect()


@pytest.mark.slow
@pytest.mark.parametrize(("difference", "status"), [(0, 0), (1e-6, 1)])
def test_a_problem_in_the_last_step_fails_the_process_at_exit(tmp_path, difference, status):
    process = _context.Process(target=_end_after_one_step, args=(difference, tmp_path / "log"))
    process.start()
    process.join(90)
    process.kill()
    assert process.exitcode == status
    assert ("last steps, because the ranks disagree" in (tmp_path / "log").read_text()) == bool(status)
