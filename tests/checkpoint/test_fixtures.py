"""Checkpoints that earlier releases wrote. Never write one again: add a folder for each new format.

Format 1 was saved on two ranks, after two steps of `train`. The expected values come from torch's AdamW.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fused_dist_adam
from fused_dist_adam.checkpoint.schema import VERSION

FIXTURES = Path(__file__).parent / "fixtures"
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def new_model(dtype=torch.bfloat16):
    weight, bias = (torch.arange(70) / 64).view(7, 10).to(dtype), torch.arange(3) / 4
    return nn.ParameterDict({"weight": weight, "bias": bias})


def train(model, optimizer, steps):
    for step in steps:
        for param in model.values():
            param.backward(((torch.arange(param.numel()) * (step + 1) % 7 - 3) / 8).view_as(param).to(param))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["whole.pt", "sharded"])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_checkpoint_of_an_earlier_release_resumes(version, kind):
    path = FIXTURES / f"format-{version}" / kind
    model = new_model()
    optimizer = fused_dist_adam.AdamW(model.named_parameters(), lr=1.0, amsgrad=True)
    if kind == "sharded":
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(sharded=True)}
        dcp.load(saved, checkpoint_id=path)
    else:
        saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, [2])

    reference = new_model(torch.float32)
    theirs = torch.optim.AdamW(reference.parameters(), **SETTINGS)
    train(reference, theirs, range(3))
    for index, entry in optimizer.state_dict()["state"].items():
        weight = entry.pop("master_param", list(model.values())[index])
        torch.testing.assert_close(weight, list(reference.values())[index])
        torch.testing.assert_close(entry, theirs.state_dict()["state"][index])
