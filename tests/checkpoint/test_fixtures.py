"""Checkpoints that earlier releases wrote. Never write one again: add a folder for each new format.

Format 1 was saved on two ranks, after two steps of `train`. The expected values come from torch's AdamW.
"""

import re
import shutil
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


def resume_per_rank(folder, partial=False, **options):
    """The folder was saved with `use_collectives=False`, from an fp32 model with a group for each parameter."""
    model, reference = new_model(torch.float32), new_model(torch.float32)
    groups = [{"params": [named]} for named in model.named_parameters()]
    optimizer = fused_dist_adam.AdamW(groups, lr=1.0, amsgrad=True, **options)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(sharded=True)}
    dcp.load(saved, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, [2])

    theirs = torch.optim.AdamW(reference.parameters(), **SETTINGS)
    train(reference, theirs, range(3))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"])


def test_a_save_without_collectives_resumes_in_its_own_layout(ranks):
    ranks(2).run(resume_per_rank, FIXTURES / "format-1" / "per-rank")  # rank 1 has nothing of the bias


def test_a_partial_load_that_skips_one_ranks_part_is_refused(ranks):
    def script():
        optimizer = fused_dist_adam.AdamW([("bias", new_model()["bias"])], amsgrad=True, distributed_size=1)
        saved = {"optimizer": optimizer.state_dict(sharded=True)}
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load({"optimizer": {"state": saved["optimizer"]["state"]}}, checkpoint_id=folder, planner=planner)
        with pytest.raises(ValueError, match=r"parameter 'bias'.*lacks this rank's part.*merge_metadata"):
            optimizer.load_state_dict(saved["optimizer"])

    folder = FIXTURES / "format-1" / "per-rank"
    ranks(2).run(script)


def test_the_docs_recipe_makes_a_save_without_collectives_load_into_any_layout(ranks, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / "per-rank", tmp_path / "saved")

    def refused():
        with pytest.raises(dcp.CheckpointException, match=r"merge_metadata\(\) from docs/checkpoints.md"):
            resume_per_rank(folder, partial=True, distributed_size=1)

    ranks(2).run(refused)
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    (recipe,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def merge_metadata" in code]
    exec(recipe, names := {})
    names["merge_metadata"](folder, 2)
    resume_per_rank(folder)
    for options in ({"distributed_size": 1}, {"bucket_cap_mb": 1e-6}):
        ranks(2).run(resume_per_rank, folder, **options)
