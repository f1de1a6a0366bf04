"""The path that NCCL takes waits wherever it must, and all ranks issue the same collectives."""

import contextlib
import contextvars
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import AdamW
from fused_dist_adam._platform import torch_private
from fused_dist_adam.comm import collectives, waits
from fused_dist_adam.comm.transport.base import Pool
from fused_dist_adam.engine import build
from fused_dist_adam.runtime.shards import Shards
from tests.gradients.test_collectives import crossed
from tests.harness import TINY_BUCKETS, batch

from .stand_in.nccl import Job, Misuse
from .stand_in.stream import gpu_branches
from .training import SETTINGS, Script, weights

BF16 = torch.bfloat16
ACCUMULATING = {"synced": (False, True, True), "clip": "torch"}
SCRIPTS = {
    "plain": Script(),
    "accumulation": Script({"pipeline_size": 1}, synced=(True, True), clip="optimizer"),
    "no_sync": Script(synced=(False, True), clip="torch"),
    "only no_sync": Script(synced=(False,)),
    "full": Script({"grad_mode": "full"}, **ACCUMULATING),
    "static": Script({"static_graph": True}, **ACCUMULATING),
    "overlapped gathers": Script({"overlap_param_sync": True}, clip="torch"),
    "bf16": Script({"grad_sync_dtype": BF16, "overlap_param_sync": True}, BF16, synced=(True, True)),
    "bf16 as it is": Script({}, BF16, synced=(True, True)),
    "bf16 with branches": Script({}, BF16, synced=(False, True), branches=True),
    "narrow gathers": Script({"param_sync_dtype": torch.float16, "overlap_param_sync": True}),
    "branches": Script(synced=(True, True), branches=True),
    "full with branches": Script({"grad_mode": "full"}, branches=True),
    "everything": Script({"static_graph": True, "overlap_param_sync": True}, **ACCUMULATING),
}
CASES = [
    *((8, (2, 4)[index % 2], name) for index, name in enumerate(SCRIPTS)),
    *((8, 8, name) for name in ("plain", "bf16", "full", "everything")),
    (8, 1, "everything"),
    (64, 64, "overlapped gathers"),
    (16, 4, "everything"),
    (16, 2, "plain"),
]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("branches")]


@pytest.fixture
def branches():
    with gpu_branches():
        yield


def blocking_run(script, ranks):
    return Job(ranks, late=False).run(script.with_options(overlap_grad_sync=False, overlap_param_sync=False).train)[0]


def check_ordering(script, ranks):
    job = Job(ranks)
    results = job.run(script.train)
    expected = blocking_run(script, ranks)
    assert all(torch.equal(result, expected) for result in results), "the weights differ from those without overlap"
    return job, expected


@pytest.mark.parametrize(("ranks", "size", "name"), CASES)
def test_late_collectives_give_the_same_bits_as_no_overlap(ranks, size, name):
    script = SCRIPTS[name].with_options(distributed_size=size)
    job, result = check_ordering(script, ranks)

    rounds = script.dtype == BF16 or "param_sync_dtype" in script.options
    error = (result - script.reference(ranks)).abs()
    assert error.mean() < 0.05 * SETTINGS["lr"] if rounds else error.max() < 1e-4 * SETTINGS["lr"]
    scatter = "all_to_all" if name in ("bf16", "bf16 as it is") else "reduce_scatter sum"
    scatters = [operation for _, operation, *_ in job.calls[0]].count(scatter)
    assert scatters > 1 if size > 1 and script.options.get("grad_mode") != "full" else not scatters  # 1 warms up
    # The group has already compared its members' calls. This also compares the order between the groups.
    assert all([call[1:] for call in calls] == [call[1:] for call in job.calls[0]] for calls in job.calls)


def test_reductions_start_during_backward_and_forward_starts_before_the_last_gather():
    job, script = Job(8), SCRIPTS["overlapped gathers"]

    def train(rank):
        model, optimizer = script.build()
        seen = {}

        def note(moment, *_):
            seen[moment] = [work.call[1] for work in job.in_flight[rank]]

        model.layers[0].register_forward_hook(functools.partial(note, "first layer's forward"))
        model.layers[2].register_forward_hook(functools.partial(note, "last layer's forward"))
        model.layers[0].weight.register_hook(functools.partial(note, "first layer's backward"))
        for step in range(3):
            script.backward(model, optimizer, script.batches(step, rank))
            script.update(model, optimizer)
        optimizer.param_sync()
        return seen

    for seen in job.run(train):
        assert set(seen["first layer's forward"]) == {"all_gather"}
        assert seen["last layer's forward"] == []
        assert seen["first layer's backward"] == ["reduce_scatter sum"] * 2  # pipeline_size


@pytest.mark.parametrize("mode", ["sharded", "full"])
@pytest.mark.parametrize("start", [0, 2])
def test_no_stream_waits_for_a_rank_that_is_in_a_collective_of_the_model(mode, start, monkeypatch):
    """The stand-in's wait cannot be given up, as a stream's cannot. So step `start` has to look before it."""

    def train(rank):
        model = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(13, 13) for _ in range(12))})
        optimizer = AdamW(model.parameters(), **TINY_BUCKETS, grad_mode=mode, model=model)
        for step in range(start + 3):
            if step >= start:
                dist.all_reduce(torch.zeros(1))  # the forward half of the layer that communicates
            crossed(model, batch(step), communicates=step >= start).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    monkeypatch.setattr(waits, "SHORT_WHILE", 0.3)
    if start:  # NCCL counts its collectives; the other cases cover a backend that does not
        monkeypatch.setattr(torch_private, "collectives_launched", lambda group: getattr(group, "count", 0))
    assert torch.equal(*Job(2, timeout=5).run(train))
    monkeypatch.setattr(waits.Deadline, "poll", lambda *arguments: None)
    with pytest.raises(Misuse, match="another rank does not call"):
        Job(2, timeout=1).run(train)


@pytest.mark.parametrize("mistake", ["lr", "tensor lr", "zeroed", "assigned"])
def test_a_mistake_on_one_rank_skips_the_step_on_all_and_raises(mistake):
    """What only the GPUs know, the hosts learn a step later, and until then the collectives must still pair up."""
    script = Script({"distributed_size": 2})

    def train(rank):
        model, optimizer = script.build()
        for step in range(2):
            before = weights(model)
            script.backward(model, optimizer, script.batches(step, rank))
            if (step, rank) == (1, 3):
                if "lr" in mistake:
                    optimizer.param_groups[0]["lr"] *= 2
                elif mistake == "zeroed":
                    optimizer.zero_grad()
                else:
                    model.layers[0].bias.grad = torch.ones_like(model.layers[0].bias)
            if step == 0:
                script.update(model, optimizer)
        raising = pytest.raises(RuntimeError, match="never reduced" if mistake == "assigned" else "ranks disagree")
        if not (knows := mistake != "tensor lr"):
            optimizer.param_groups[0]["lr"] = torch.tensor(optimizer.param_groups[0]["lr"])
        with raising if knows else contextlib.nullcontext():
            optimizer.step()
        assert torch.equal(weights(model), before)
        assert {float(state["step"]) for state in optimizer.state.values()} == {1}
        optimizer.param_groups[0]["lr"] = SETTINGS["lr"]
        optimizer.zero_grad()
        script.backward(model, optimizer, script.batches(1, rank))
        with contextlib.nullcontext() if knows else raising:
            optimizer.step()
        return weights(model)

    for result in Job(4).run(train):
        assert torch.equal(result, blocking_run(script, 4))


def test_a_checkpoint_taken_while_gathers_are_in_flight_resumes_bitwise():
    script = SCRIPTS["bf16"].with_options(distributed_size=2)

    def train(rank):
        model, optimizer = script.build()
        script.backward(model, optimizer, script.batches(0, rank))
        script.update(model, optimizer)
        saved = optimizer.state_dict(), model.state_dict()
        model, optimizer = script.build()
        model.load_state_dict(saved[1])
        optimizer.load_state_dict(saved[0])
        script.backward(model, optimizer, script.batches(1, rank))
        script.update(model, optimizer)
        return weights(model)

    assert torch.equal(Job(4).run(train)[0], blocking_run(script, 4))


def test_objects_travel_through_the_parameters_gpu_without_set_device(monkeypatch):
    """NCCL sends them through the current GPU, and refuses two ranks on one."""
    current, gather = contextvars.ContextVar("current", default=None), dist.all_gather_object

    @contextlib.contextmanager
    def selected(device):
        token = current.set(device or current.get())
        yield
        current.reset(token)

    def checked_gather(*arguments):
        assert current.get() is not None
        gather(*arguments)

    monkeypatch.setattr(collectives, "selected", selected)
    monkeypatch.setattr(build, "selected", selected)
    monkeypatch.setattr(dist, "all_gather_object", checked_gather)

    def train(rank):
        script = Script({"distributed_size": 2})
        model, optimizer = script.build()
        optimizer.add_param_group({"params": [torch.ones(3, requires_grad=True)]})
        script.backward(model, optimizer, script.batches(0, rank))
        script.update(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.consolidate_state_dict()

    Job(4).run(train)


class _Forgotten:
    def wait(self, deadline=None):
        pass


def _without_wait(collective):
    return lambda *arguments: collective(*arguments) and _Forgotten()


def _take_without_lending(pool, nbytes, take=Pool.take):
    buffer = take(pool, nbytes)
    pool._free.append(buffer)
    return buffer


# What to replace, and how it is noticed.
FAULTS = {
    "no wait for a reduce-scatter": (
        [(collectives, "reduce_scatter", _without_wait(collectives.reduce_scatter))],
        "never waited",
    ),
    "no wait for an all-gather": (
        [(collectives, "all_gather", _without_wait(collectives.all_gather))],
        "never waited",
    ),
    "no wait for the replicas": ([(Shards, "drain", lambda shards: None)], "never waited"),
    "a buffer reused in flight": (
        [(Pool, "take", _take_without_lending), (Pool, "give_back", lambda pool, tensor: None)],
        "changed a buffer",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_here_and_not_by_blocking_collectives(fault, monkeypatch):
    # With replicas, the stand-in's reduce-scatter is over before its buffer could be reused.
    script, (replacements, message) = Script({"distributed_size": 4 if "reused" in fault else 2}), FAULTS[fault]
    expected = blocking_run(script, 4)
    for replacement in replacements:
        monkeypatch.setattr(*replacement)
    assert torch.equal(blocking_run(script, 4), expected)
    with pytest.raises(Misuse, match=message):
        check_ordering(script, 4)


def test_a_wait_that_comes_after_the_read_shows_in_the_weights():
    script, job = SCRIPTS["overlapped gathers"], Job(4)

    def train(rank):
        model, optimizer = script.build()
        weight = model.layers[2].weight
        script.backward(model, optimizer, script.batches(0, rank))
        script.update(model, optimizer)
        with torch._C.DisableTorchFunction():  # as an extension reads it
            early = weight.clone()
        optimizer.param_sync()
        return early.isnan().any(), weight.isnan().any()

    assert job.run(train) == [(True, False)] * 4


def test_ranks_that_call_different_collectives_are_caught():
    with pytest.raises(Misuse, match="where another calls"):
        Job(2).run(lambda rank: dist.all_reduce(torch.zeros(1 + rank)))
