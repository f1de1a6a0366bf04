"""DTensor parameters, whose state a checkpoint holds in the shape of the whole."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fused_dist_adam import DistributedFusedAdam
from tests.checkpoint.harness import assert_identical, from_bytes, load_sharded, save_sharded, to_bytes
from tests.harness import HYPER

# The last ones lead in the buckets, so the uneven splits shift the cuts in the copied ones.
PARAMS = [([3001], None), ([259], Replicate()), ([1, 70], Shard(0)), ([33, 35], Shard(1)), ([7, 101], Shard(0))]


@functools.cache
def mesh_of(tensor_parallel):
    return init_device_mesh(
        "cpu", (dist.get_world_size() // tensor_parallel, tensor_parallel), mesh_dim_names=("dp", "tp")
    )


def values(seed, mesh):
    generator = torch.Generator().manual_seed(seed)
    for shape, placement in PARAMS:
        value = (torch.randint(-8, 9, shape, generator=generator) / 16).bfloat16()
        yield value if mesh is None or placement is None else distribute_tensor(value, mesh["tp"], [placement])


def build(mesh=None, kind=DistributedFusedAdam):
    model = nn.ParameterList(values(0, mesh))
    options = {"bucket_cap_mb": 1, "device_mesh": mesh} if kind is DistributedFusedAdam else {}
    return model, kind(model.named_parameters(), **HYPER | options)


def train(model, optimizer, steps, mesh=None):
    for step in steps:
        torch.autograd.backward(list(model), list(values(step + 1, mesh)))
        optimizer.step()
        optimizer.zero_grad()


def reference(steps):
    model, optimizer = build()
    train(model, optimizer, range(steps))
    return model.state_dict(), optimizer.state_dict()


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    folder, (_, expected) = tmp_path_factory.mktemp("tp"), reference(2)

    def save():
        mesh = mesh_of(2)
        model, optimizer = build(mesh)
        train(model, optimizer, range(2), mesh)
        assert_identical(from_bytes(to_bytes(optimizer.state_dict())), expected)
        save_sharded(model, optimizer, folder)
        optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            assert_identical(optimizer.state_dict(), expected)

    ranks(4).run(save)
    return folder


@pytest.mark.parametrize("tensor_parallel", [1, 2, 4])
def test_it_resumes_at_any_tensor_parallel_size(ranks, folder, tensor_parallel):
    (_, whole), (_, expected) = reference(2), reference(3)

    def script():
        mesh = mesh_of(tensor_parallel)
        model, optimizer = build(mesh)
        load_sharded(model, optimizer, folder)
        assert_identical(optimizer.state_dict(), whole)
        optimizer.state.clear()
        optimizer.load_state_dict(whole)
        train(model, optimizer, [2], mesh)
        assert_identical(optimizer.state_dict(), expected)

    ranks(4).run(script)


@pytest.mark.slow
def test_torchs_dtensor_state_loads_and_a_fault_on_one_rank_reaches_the_whole_mesh(ranks):
    def script():
        mesh = mesh_of(2)
        model, theirs = build(mesh, torch.optim.AdamW)
        train(model, theirs, range(2), mesh)
        saved = theirs.state_dict()
        _, optimizer = build(mesh)
        with pytest.raises(ValueError, match="expected a state dict"):
            optimizer.load_state_dict({} if dist.get_rank() == 3 else saved)
        optimizer.load_state_dict(saved)
        for index, entry in optimizer.state_dict()["state"].items():
            moment = saved["state"][index]["exp_avg"]
            assert torch.equal(entry["exp_avg"], moment.full_tensor() if isinstance(moment, DTensor) else moment)

    ranks(4).run(script)
