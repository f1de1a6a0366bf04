"""Muon's waves on the stand-ins: collectives that deliver only in their wait, a stream, and a graph."""

from unittest import mock

import pytest
import torch

from fused_dist_adam import Muon
from fused_dist_adam.kernels import newton_schulz
from tests.muon.harness import ROUNDING, SMALL_BUCKETS, assert_identical, assert_near, descend, new_params, noise

from .stand_in.nccl import Job
from .stand_in.stream import Graph, Stream, gpu_branches

SHAPES = [(24, 24), (51, 24), (3, 5), (24, 51)] * 5  # enough for each buffer to be used again
GRIDS = [(1, None), (3, None), (4, 2), (2, 1)]


@pytest.fixture(autouse=True)
def branches():
    with gpu_branches(), mock.patch.object(newton_schulz, "has_bf16_products", lambda device: True):
        yield


def step(optimizer, params, grads):
    sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
    torch.nn.utils.clip_grad_norm_(params, 1e6)
    optimizer.step()
    optimizer.zero_grad()


def gradients(index):
    return [noise(shape, 100 * index + at) for at, shape in enumerate(SHAPES)]


def assert_as_torch(results, steps):
    theirs = new_params(SHAPES)
    descend(torch.optim.Muon(theirs), theirs, range(steps))
    assert_near(results[0], theirs, ROUNDING, new_params(SHAPES))
    assert_identical(results, results[:1] * len(results))


@pytest.mark.parametrize(("ranks", "size"), GRIDS)
def test_a_steady_step_never_waits_and_no_buffer_is_touched_in_flight(ranks, size):
    def train(rank):
        optimizer = Muon(params := new_params(SHAPES), distributed_size=size, **SMALL_BUCKETS)
        for index in range(3):
            grads = gradients(index)
            with Stream() as stream:
                step(optimizer, params, grads)
            assert not index or (stream.syncs, stream.uploads) == ([], [])
        return params

    job = Job(ranks)
    assert_as_torch(job.run(train), 3)
    orders = [[call[1] for call in calls] for calls in job.calls]
    assert orders == orders[:1] * ranks, "NCCL needs one order across all groups"


def test_the_first_weights_are_gathered_while_later_waves_are_under_way():
    def train(rank):
        optimizer = Muon(params := new_params(SHAPES), **SMALL_BUCKETS)
        descend(optimizer, params, [0])
        job.calls[rank].clear()
        descend(optimizer, params, [1])
        return [call[1] for call in job.calls[rank]]

    job = Job(2)
    order = job.run(train)[0]
    assert order[order.index("all_gather") :].count("uneven all_to_all") >= 4


@pytest.mark.parametrize(("ranks", "size"), [(1, None), (4, 2)])
def test_a_captured_step_replays(ranks, size):
    def train(rank):
        optimizer = Muon(params := new_params(SHAPES), distributed_size=size, capturable=True, **SMALL_BUCKETS)
        for index in range(2):
            step(optimizer, params, gradients(index))
        grads = gradients(2)
        with Graph() as graph:  # unlike CUDA's, the capture runs
            step(optimizer, params, grads)
        torch._foreach_copy_(grads, gradients(3))
        graph.replay()
        return params

    assert_as_torch(Job(ranks).run(train), 4)
