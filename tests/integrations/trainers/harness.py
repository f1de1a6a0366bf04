import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.ranks import Ranks

EXAMPLES = Path(__file__).parents[3] / "examples"
CLIP = 0.05


def new_ranks(size):
    """Ranks of their own, since the frameworks keep global state. They find the process group ready."""
    launcher = {"LOCAL_WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "GROUP_RANK": "0"}
    return Ranks(size, env=launcher | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"})


def new_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 37), nn.GELU(), nn.Linear(37, 8))


def new_loader():
    points = torch.randn(48, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(list(zip(points, points.sin(), strict=True)), batch_size=4)


def outcome(model, optimizer):
    """The weights, and the moments, which would show a wrong factor in the gradients."""
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    return {"weights": weights, "state": optimizer.state_dict()["state"]}


def assert_matches(actual, expected):
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=1e-5, atol=1e-6)
    for index, entry in expected["state"].items():
        for key, value in entry.items():
            torch.testing.assert_close(actual["state"][index][key], value, rtol=0, atol=1e-4 * value.abs().max().item())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr(torch.distributed, "destroy_process_group", lambda *_: None)  # the ranks serve other tests
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")
