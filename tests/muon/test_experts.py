"""Experts that differ between the ranks are orthogonalized by the ranks that hold them, and clipped with the rest."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from fused_dist_adam import Muon, MuonAdamW
from tests.harness import assert_replicas_equal, rank

from .harness import ROUNDING, SMALL_BUCKETS, assert_identical, assert_near, new_params, noise

SHARED, EXPERT = (24, 51), (20, 33)


@functools.cache
def holders(slices):
    return init_device_mesh("cpu", (4 // slices, slices)).get_group(0)


def build(slices, **of_group):
    """Slice `s` has a stack of `s + 1` experts."""
    own = rank() % slices
    shared, *stacks = new_params([SHARED, *((count, *EXPERT) for count in range(1, slices + 1))])
    experts = {"params": [stacks[own]], "process_group": holders(slices), "extra_dims": "batch", **of_group}
    groups = [{"params": [shared], "use_muon": True}, experts | {"use_muon": True}]
    return [shared, stacks[own]], MuonAdamW(groups, adjust_lr_fn=None, **SMALL_BUCKETS)


def step(params, optimizer, index):
    sum((param * noise(param.shape, 10 * index + rank())).sum() for param in params).backward()
    norm = nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm


@pytest.mark.parametrize(("slices", "of_group"), [(2, {}), (2, {"distributed_size": 1}), (4, {})])
@pytest.mark.slow
def test_they_train_as_in_one_process_and_enter_the_norm_once(ranks, slices, of_group):
    def script():
        params, optimizer = build(slices, **of_group)
        shared, *stacks = new_params([SHARED, *((count, *EXPERT) for count in range(1, slices + 1))])
        apart = [[nn.Parameter(expert.detach().clone()) for expert in stack] for stack in stacks]
        everything = [shared, *(expert for stack in apart for expert in stack)]
        start = [param.detach().clone() for param in params]
        reference = torch.optim.Muon(everything)
        for index in range(3):
            for other in range(4):
                for param in shared, torch.stack(apart[other % slices]):
                    ((param * noise(param.shape, 10 * index + other)).sum() / 4).backward()
            torch.testing.assert_close(step(params, optimizer, index), nn.utils.clip_grad_norm_(everything, 1.0))
            reference.step()
            reference.zero_grad()
        assert_near(params, [shared, torch.stack(apart[rank() % slices])], ROUNDING, start)
        assert_replicas_equal(nn.ParameterList(params[:1]))
        assert_replicas_equal(nn.ParameterList(params[1:]), holders(slices))

    ranks(4).run(script)


@pytest.mark.slow
def test_their_momentum_is_in_the_checkpoint(ranks):
    def script():
        (params, optimizer), (others, resumed) = build(2), build(2, distributed_size=1)
        step(params, optimizer, 0)
        with torch.no_grad():
            torch._foreach_copy_(others, params)
        resumed.load_state_dict(optimizer.state_dict())
        step(params, optimizer, 1), step(others, resumed, 1)
        assert_identical(resumed.state_dict()["state"], optimizer.state_dict()["state"])
        torch.testing.assert_close(others, params, rtol=0, atol=1e-5)

    ranks(4).run(script)


@pytest.mark.slow
def test_a_matrix_that_ddp_ignores_is_each_ranks_own(ranks):
    def script():
        model, (theirs,) = nn.ParameterList(new_params([SHARED, EXPERT])), new_params([SHARED, EXPERT])[1:]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1"])
        for params, optimizer in (model, Muon(model.parameters(), model=model)), ([theirs], torch.optim.Muon([theirs])):
            sum((param * noise(param.shape, rank())).sum() for param in params).backward()
            optimizer.step()
        assert_near([model[1]], [theirs], ROUNDING, new_params([SHARED, EXPERT])[1:])
        dist.barrier()

    ranks(2).run(script)
