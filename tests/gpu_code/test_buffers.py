"""A model whose forward reads and changes a buffer, on the branches for a GPU."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import AdamW
from tests.harness import HYPER, batch

from .stand_in.nccl import Job
from .stand_in.stream import Graph, Stream, gpu_branches


@pytest.fixture(autouse=True)
def branches():
    with gpu_branches():
        yield


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 13))
        self.register_buffer("centre", torch.zeros(13))

    def forward(self, x):
        loss = ((x - self.centre) * self.weight).sin().mean()
        self.centre.lerp_(x[0], 0.5)
        return loss


def step(model, optimizer, x):
    model(x).backward()
    optimizer.step()
    optimizer.zero_grad()


def by_hand(rank):
    model, x = Centred(), batch(0)
    optimizer = AdamW(model.parameters(), **HYPER, model=model, broadcast_buffers=False)
    for _ in range(5):
        dist.broadcast(model.centre, 0)
        step(model, optimizer, x)
    return model.weight.detach()


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_host_waits_at_most_for_a_checksum_from_before_the_forward(overlaps):
    def train(rank):
        model, x = Centred(), batch(0)
        optimizer = AdamW(model.parameters(), **HYPER, model=model, overlap_param_sync=overlaps)
        for number in range(5):
            with Stream() as stream:
                step(model, optimizer, x)
            assert stream.syncs == ["event"] * overlaps or not number
        optimizer.param_sync()
        return model.weight.detach()

    torch.testing.assert_close(Job(2).run(train), Job(2).run(by_hand))


@pytest.mark.parametrize("changes", [False, True])
def test_the_gpu_alone_checks_the_buffers_of_a_forward_that_is_not_seen(changes):
    def train(rank):
        model, x = Centred(), batch(0) if changes else batch(0, of=0)
        optimizer = AdamW(model.parameters(), **HYPER, model=model)
        step(model, optimizer, x)
        before = model.weight.detach().clone()
        with Stream() as stream:
            step(model.forward, optimizer, x)
        assert stream.syncs == [] and torch.equal(model.weight, before) == changes
        with pytest.raises(RuntimeError, match=r"skipped an earlier step.*did not see") if changes else nullcontext():
            step(model, optimizer, x)
        step(model, optimizer, x)

    Job(2).run(train)


@pytest.mark.parametrize("follows_advice", [False, True])
def test_a_captured_step_that_lacks_the_broadcast_asserts(follows_advice):
    def train(rank):
        model, x = Centred(), batch(0)
        optimizer = AdamW(model.parameters(), **HYPER, model=model, capturable=True)
        step(model, optimizer, x)
        with torch.no_grad():
            model(x)
        if follows_advice:
            step(model, optimizer, x)
        with Graph():
            step(model, optimizer, x)

    with nullcontext() if follows_advice else pytest.raises(RuntimeError, match=r"not broadcast.*same work eagerly"):
        Job(2).run(train)


def test_replays_of_a_captured_step_broadcast_too():
    def train(rank):
        model, x = Centred(), batch(0)
        optimizer = AdamW(model.parameters(), **HYPER, model=model, capturable=True)
        for _ in range(2):
            step(model, optimizer, x)
        with Graph() as graph:
            step(model, optimizer, x)
        assert graph.syncs == []
        for _ in range(2):
            graph.replay()
        return model.weight.detach()

    torch.testing.assert_close(Job(2).run(train), Job(2).run(by_hand))
