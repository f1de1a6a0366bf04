"""A narrow `param_sync_dtype` rounds the weights in every step, so it needs master weights."""

import pytest
import torch
from torch import nn

from fused_dist_adam import AdamW, DistributedFusedAdam
from fused_dist_adam.migrations import pickles


def after_small_updates(optimizer):
    """Each is a quarter of the gap between two bf16 numbers."""
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(4):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    return weight.tolist()


def new(**options):
    return DistributedFusedAdam([nn.Parameter(torch.ones(2))], lr=2**-10, **options)


def test_without_masters_it_is_refused_and_with_them_small_updates_count():
    with pytest.raises(ValueError, match="Drop store_params=False"):
        new(param_sync_dtype=torch.bfloat16, store_params=False)
    optimizer = new(store_params=False)
    with pytest.raises(ValueError, match="Drop store_params=False"):
        optimizer.init_params(param_sync_dtype=torch.bfloat16)
    for each in (optimizer, new(param_sync_dtype=torch.bfloat16)):
        assert after_small_updates(each) == pytest.approx([1 - 2**-8] * 2)


def test_a_wider_parameter_is_not_added_without_masters():
    optimizer = AdamW([nn.Parameter(torch.ones(2).bfloat16())], param_sync_dtype=torch.bfloat16, store_params=False)
    with pytest.raises(ValueError, match="Drop store_params=False"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    assert len(optimizer.param_groups) == 1


def test_a_pickle_with_options_that_are_refused_now_still_opens():
    state = new().__getstate__()
    state[pickles.KEY]["options"] |= {"param_sync_dtype": torch.bfloat16, "store_params": False}
    state[pickles.KEY]["options"] |= {"average_grad_sync": None}
    optimizer = DistributedFusedAdam.__new__(DistributedFusedAdam)
    optimizer.__setstate__(state)
    assert after_small_updates(optimizer) == [1 - 2**-8] * 2
