"""Saving and loading on the branches for a GPU, where a copy to the host arrives only once it is waited for."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from fused_dist_adam import DistributedFusedAdam
from fused_dist_adam._platform import copies
from fused_dist_adam.checkpoint.sharded import BoxedTensor
from fused_dist_adam.state import formats
from fused_dist_adam.state.formats import runs
from tests.gpu_code.stand_in.stream import gpu_branches

NUMEL = 2**19 + 77  # many runs of a CPU, and one of a GPU
STAGED = 2**19  # bytes; in place of the real size, so that a value needs several buffers
SCALED = {"dtype": torch.float16, "with_scaled_states": True}


def trained(**options):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(numel).bfloat16()) for numel in (NUMEL, 5, 300)]
    optimizer = DistributedFusedAdam(params, bucket_cap_mb=16, **options)
    torch.autograd.backward(params, [torch.randn_like(param) for param in params])
    optimizer.step()
    return params, optimizer


def values(saved):
    """Copies of all tensors, by parameter, key and box."""
    return {
        (index, key, offsets): box.clone()
        for index, entry in saved["state"].items()
        for key, value in entry.items()
        if isinstance(value, torch.Tensor)
        for offsets, box in (value.boxes if isinstance(value, BoxedTensor) else {(): value}).items()
    }


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("options", [{}, SCALED], ids=["remainders", "scaled"])
def test_a_gpu_saves_the_same_values_through_two_bounded_buffers(ranks, world, sharded, options):
    def script():
        _, optimizer = trained(**options)
        expected = values(optimizer.state_dict(sharded=sharded))
        sizes, staged, live = [], weakref.WeakValueDictionary(), []
        with gpu_branches(), mock.patch.object(copies, "_STAGED_BYTES", STAGED):

            def download(tensor, start=copies.download):
                pinned, arrived = start(tensor)
                staged[len(sizes)] = pinned
                sizes.append(tensor.nbytes)
                live.append(len(staged))
                return pinned, arrived

            with mock.patch.object(copies, "download", download):
                saved = optimizer.state_dict(sharded=sharded)
        torch.testing.assert_close(values(saved), expected, rtol=0, atol=0)
        assert max(sizes) == STAGED and max(live) == 2

    script() if world == 1 else ranks(world).run(script)


@pytest.mark.parametrize("options", [{}, SCALED], ids=["remainders", "scaled"])
def test_a_gpu_loads_in_large_runs_and_gives_the_same_values_back(options):
    params, optimizer = trained(**options)
    saved = optimizer.state_dict()
    with torch.no_grad():  # halfway between two bf16 values: saving has to correct this master once it is on the host
        saved["state"][0]["master_param"][-1], params[0][-1] = 1 + 2**-8, 1
    fresh = DistributedFusedAdam(params, **options)
    with gpu_branches(), mock.patch.object(formats, "split_master", wraps=formats.split_master) as split:
        fresh.load_state_dict(saved)
        again = fresh.state_dict()
        assert len(list(runs(2**28, torch.device("cpu")))) == 64  # still bounded
    assert split.call_count == len(params)
    torch.testing.assert_close(values(again), values(saved), rtol=0, atol=0)
