"""The notice for a model that is compiled as one graph."""

import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fused_dist_adam import DistributedFusedAdam
from fused_dist_adam._platform import discovery

pytestmark = pytest.mark.compiled

WIDTH = 32


def notices(compiled="whole", eager_steps=0, wrap=False, **options):
    """The number of notices in each step."""
    torch.compiler.reset()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(8)))
    optimizer = DistributedFusedAdam(model.parameters(), **{"bucket_cap_mb": 4 * WIDTH**2 / 2**20, **options})
    parts = [DistributedDataParallel(model)] if wrap else [model] if compiled == "whole" else list(model)
    counts = []

    def step(rows):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = torch.ones(rows, WIDTH)
            for part in parts:
                x = part(x)
            x.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        counts.append(sum("Compile each block" in str(warning.message) for warning in caught))

    for _ in range(eager_steps):
        step(2)
    parts = [torch.compile(lambda x, part=part: part(x), backend="aot_eager") for part in parts]
    step(2)
    step(3)  # this compiles again
    with mock.patch.object(discovery, "instances", side_effect=AssertionError("a steady step searched the heap")):
        step(3)
    return counts


@pytest.mark.parametrize(("eager_steps", "mode"), [(0, "sharded"), (3, "sharded"), (0, "full")])
def test_compiling_the_whole_model_gives_one_notice(ranks, eager_steps, mode):
    assert ranks(2).run(notices, eager_steps=eager_steps, grad_mode=mode) == [[0] * eager_steps + [1, 0, 0]] * 2


@pytest.mark.parametrize(
    "case", [{"compiled": "blocks"}, {"wrap": True}, {"overlap_grad_sync": False}, {"bucket_cap_mb": 1}], ids=str
)
def test_there_is_none_where_no_overlap_is_lost(ranks, case):
    assert ranks(2).run(notices, **case) == [[0, 0, 0]] * 2


@pytest.mark.parametrize("overlap", [False, True])
def test_compiling_an_attached_model_warns_only_if_gathers_were_to_overlap(ranks, overlap):
    def script():
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        optimizer = DistributedFusedAdam(model.parameters(), overlap_param_sync=overlap)
        optimizer.attach(model)
        compiled = torch.compile(model, backend="aot_eager")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                compiled(torch.ones(WIDTH)).sum().backward()
                optimizer.step()
        return sum("overlap_param_sync=True has no effect" in str(warning.message) for warning in caught)

    assert ranks(2).run(script) == [int(overlap)] * 2


def test_there_is_none_in_one_process():
    assert notices() == [0, 0, 0]
