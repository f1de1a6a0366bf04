"""What a CUDA graph replays gives the eager run, although the host takes no part in it."""

import contextlib
import dataclasses
import gc
import weakref

import pytest
import torch

from fused_dist_adam import AdamW
from fused_dist_adam._platform import cuda_graphs
from fused_dist_adam.comm.transport.base import Pool

from .stand_in.nccl import Job
from .stand_in.stream import Graph, Stream, gpu_branches
from .test_host_syncs import CASES, SCRIPTS
from .training import MAX_NORM, SETTINGS, Script, weights


@pytest.fixture(autouse=True)
def branches():
    with gpu_branches():
        yield


@pytest.mark.filterwarnings("ignore:overlap_param_sync")
@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_replays_of_a_captured_step_follow_the_lr_the_step_count_and_an_overflow(ranks, name):
    def train(rank, replays):
        lr = torch.tensor(SETTINGS["lr"])
        script = SCRIPTS[name].with_options(lr=lr, capturable=replays)
        if name == "replicated":  # sharded gradients refuse a capture under no_sync
            script = dataclasses.replace(script, synced=(True, True))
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
        buffer = pool.take(32)
    storage = weakref.ref(buffer.memory.untyped_storage())
    pool.give_back(buffer)
    del buffer
    pool.take(64)
    gc.collect()
    assert storage() is not None


@pytest.mark.parametrize("options", [{}, {"distributed_size": 2}, {"grad_mode": "full"}], ids=str)
@pytest.mark.parametrize(("passes", "zeroing"), [(1, 1), (2, 1), (1, 2)])
def test_a_captured_backward_accumulates_for_an_eager_step(options, passes, zeroing):
    """`zeroing` is the number of steps between two calls of `zero_grad`."""
    script = Script({"static_graph": True, **options})

    def train(rank, replays):
        model, optimizer = script.build()
        batch, graph, norms = script.batches(0, rank)[0], None, []
        for step in range(6):
            for index in range(passes):
                batch.copy_(script.batches(step * passes + index, rank)[0])
                if graph is not None:
                    graph.replay()
                    continue
                with Graph() if replays and step == 2 else contextlib.nullcontext() as graph:
                    model(batch).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
            if (step + 1) % zeroing == 0:
                optimizer.zero_grad(set_to_none=not replays)
        return weights(model), norms

    replayed, eager = (Job(4).run(lambda rank, replays=replays: train(rank, replays)) for replays in (True, False))
    torch.testing.assert_close(replayed, eager)


def test_a_capture_that_holds_sharded_gradients_back_is_refused():
    def train(rank):
        script = Script({"capturable": True}, synced=(False, True))
        model, optimizer = script.build()
        script.backward(model, optimizer, script.batches(0, rank))
        script.update(model, optimizer)
        with Graph(), pytest.raises(RuntimeError, match="Accumulate without no_sync"):
            script.backward(model, optimizer, script.batches(1, rank))

    Job(2).run(train)


def test_ranks_that_come_to_disagree_in_a_replay_stop():
    def train(rank):
        lr = torch.tensor(0.1)
        script = Script({"capturable": True, "lr": lr})
        model, optimizer = script.build()
        script.backward(model, optimizer, script.batches(0, rank))
        optimizer.step()
        with Graph() as graph:
            optimizer.step()
        graph.replay()
        lr.add_(rank)
        with pytest.raises(RuntimeError, match="in a replayed step"):
            graph.replay()

    Job(2).run(train)


@pytest.mark.slow
def test_a_group_is_added_only_once_the_graph_is_deleted_and_a_new_capture_trains_it():
    def train(replays):
        weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
        for weight in weights:
            weight.grad = torch.ones(3)
        optimizer = (AdamW if replays else torch.optim.AdamW)(weights[:1], **{"capturable": True} if replays else {})
        for added in weights[1:], []:
            optimizer.step()
            with Graph() if replays else contextlib.nullcontext() as graph:
                optimizer.step()
            graph.replay() if replays else optimizer.step()
            if replays:
                with pytest.raises(RuntimeError, match="Delete it"):
                    optimizer.add_param_group({"params": added})
            del graph
            optimizer.add_param_group({"params": added})
        return weights, [float(optimizer.state[weight]["step"]) for weight in weights]

    torch.testing.assert_close(train(replays=True), train(replays=False))


def test_a_forward_that_was_captured_before_the_optimizer_sees_the_updates(ranks):
    def script():
        with gpu_branches():
            model, batch = torch.nn.Linear(3, 3, bias=False), torch.eye(3)
            address = model.weight.data_ptr()
            graph = Graph()
            cuda_graphs.note_capture(graph)  # unlike a real one, its commands would hold the weight's storage
            with pytest.warns(UserWarning, match="second copy"):
                optimizer = AdamW(model.parameters(), process_group=torch.distributed.new_group())
            for is_dropped in False, False, True:
                graph = None if is_dropped else graph
                before = model.weight.detach().clone()
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                assert (model.weight < before).all() and (model.weight.data_ptr() != address) == is_dropped

    ranks(2).run(script)
