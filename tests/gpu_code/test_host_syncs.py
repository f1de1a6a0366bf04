"""The host never waits for the device in a steady step, and `capturable=True` leaves the host nothing to do."""

import gc
import weakref

import pytest
import torch

from fused_dist_adam.transport.base import Pool

from .stand_in.nccl import Job
from .stand_in.stream import Graph, Stream, gpu_branches
from .training import MAX_NORM, SETTINGS, Script, weights

BF16, FP16 = torch.bfloat16, torch.float16
SCRIPTS = {
    "sharded": Script(clip="torch"),
    "replicated": Script({"distributed_size": 2}, BF16, synced=(False, True, True), clip="optimizer"),
    "full": Script({"grad_mode": "full"}, FP16, synced=(False, True, True), clip="optimizer"),
    "external": Script({"grad_mode": "external"}, clip="optimizer"),
    "narrow gathers": Script({"param_sync_dtype": BF16, "overlap_param_sync": True}, clip="torch"),
    "torch backend": Script({"backend": "torch", "dtype": FP16, "with_scaled_states": True, "amsgrad": True}, BF16),
}
CASES = [*((4, name) for name in SCRIPTS), (1, "sharded"), (1, "torch backend")]


@pytest.fixture(autouse=True)
def branches():
    with gpu_branches():
        yield


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static_graph"])
@pytest.mark.filterwarnings("ignore:overlap_param_sync")
@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_a_steady_step_has_no_host_sync_and_a_static_backward_has_none(ranks, name, static):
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
                ((settings,),) = update.uploads
                assert settings[0] == optimizer.param_groups[0]["lr"]
                # Otherwise each synced backward reads which parameters the other ranks used.
                reads = not static and ranks > 1 and name != "external"
                assert backward.syncs == ["tolist"] * sum(script.synced) * reads
        optimizer.param_sync()

    Job(ranks).run(train)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.__setitem__(0, 1.0),
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_a_planted_sync_is_seen(operation):
    x = torch.ones(2)
    with Stream() as stream:
        operation(x)
    assert stream.syncs


@pytest.mark.filterwarnings("ignore:overlap_param_sync")
@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_replays_of_a_captured_step_follow_the_lr_the_step_count_and_an_overflow(ranks, name):
    def train(rank, replays):
        lr = torch.tensor(SETTINGS["lr"])
        script = SCRIPTS[name].with_options(lr=lr, capturable=replays)
        model, optimizer = script.build()
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
        batches, factor = script.batches(0, rank), torch.ones(())

        def step():
            script.backward(lambda *inputs: scaler.scale(model(*inputs) * factor), optimizer, batches)
            if script.clip:
                scaler.unscale_(optimizer)
                optimizer.clip_grad_norm(MAX_NORM)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        step()
        with (Graph if replays else Stream)() as graph:
            step()
        assert not replays or graph.syncs == graph.uploads == []
        for index in range(3):
            lr.mul_(0.5)
            batches.copy_(script.batches(index + 1, rank))
            factor.fill_(torch.inf if index == 1 and (rank == 0 or name == "external") else 1)
            graph.replay() if replays else step()
        assert {float(state["step"]) for state in optimizer.state.values()} == {4}
        return weights(model), scaler.get_scale()

    replayed, eager = (Job(ranks).run(lambda rank, replays=replays: train(rank, replays)) for replays in (True, False))
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "warm", "message"),
    [
        ({}, True, "capturable=True"),
        ({"capturable": True}, False, "run one step before"),
        ({"capturable": True, "lr": torch.tensor(0.1)}, True, "tensor on the CPU"),
    ],
)
def test_a_capture_that_would_replay_wrongly_is_refused(options, warm, message):
    script = Script(options)
    model, optimizer = script.build()
    script.backward(model, optimizer, script.batches(0, 0))
    if warm:
        optimizer.step()
    with pytest.MonkeyPatch.context() as patch, Graph(), pytest.raises(RuntimeError, match=message):
        patch.setattr(torch.Tensor, "is_cpu", True)
        optimizer.step()


def test_a_buffer_that_a_graph_writes_outlives_its_use_in_the_pool():
    pool = Pool(torch.device("cpu"))
    with Graph():
        buffer = pool.take(8, torch.float32)
    storage = weakref.ref(buffer.untyped_storage())
    pool.give_back(buffer)
    del buffer
    pool.take(16, torch.float32)
    gc.collect()
    assert storage() is not None


def test_a_problem_in_the_last_step_is_raised_by_the_checkpoint():
    def train(rank):
        script = Script({})
        model, optimizer = script.build()
        script.backward(model, optimizer, script.batches(0, rank))
        optimizer.param_groups[0]["lr"] = 0.1 + rank
        optimizer.step()
        with pytest.raises(RuntimeError, match="ranks disagree"):
            optimizer.consolidate_state_dict()

    Job(2).run(train)
