"""The docs' code runs as it stands, their links lead somewhere, and the reference is complete."""

import contextlib
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam.optim.base import KEYWORDS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def edited(script, diff):
    """As a reader would apply it."""
    lines = diff.splitlines(keepends=True)
    before, after = ("\n" + "".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert script.count(before) == 1, before
    return script.replace(before, after)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.slow
def test_following_the_first_page_gives_ddps_run_and_resumes_it(ranks, tmp_path):
    scripts = blocks("docs/start.md", "python")
    for diff in blocks("docs/start.md", "diff"):
        scripts.append(edited(scripts[-1], diff))
    with_ddp, with_sharded_state, with_sharded_gradients, *_, with_checkpoints = scripts

    def run(script, steps):
        with (
            contextlib.chdir(tmp_path),
            mock.patch.object(sys, "argv", ["train.py", str(steps)]),
            mock.patch.object(torch.cuda, "is_available", lambda: False),
            # These ranks have their group already, and keep it for other tests.
            mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        ):
            printed = []
            exec(script, names := {"print": printed.append})
        state = names["optimizer"].state.values()
        return weights(names["model"]), sum(entry["exp_avg"].numel() for entry in state), printed

    (expected, whole_state, _), _ = ranks(2).run(run, with_ddp, 8)
    for script in (with_sharded_state, with_sharded_gradients):
        for uninterrupted, state, log in ranks(2).run(run, script, 8):
            torch.testing.assert_close(uninterrupted, expected)
            assert state < 0.6 * whole_state and len(log) == 8

    ranks(2).run(run, with_checkpoints, 4)
    for resumed, _, log in ranks(2).run(run, with_checkpoints, 8):
        assert torch.equal(resumed, uninterrupted)
        assert [line.partition(":")[0] for line in log] == ["step 5", "step 6", "step 7", "step 8"]


@pytest.mark.slow
def test_the_readmes_loop_gives_ddps_run_and_resumes_it(ranks):
    (ours,) = blocks("README.md", "python")
    torchs = ours.replace("from fused_dist_adam import", "from torch.optim import")

    def new_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def train(code, model, loader, checkpoint=None):
        names = {"torch": torch, "model": model, "loader": loader, "loss_fn": nn.MSELoss(), "checkpoint": checkpoint}
        exec(code, names)
        return names["checkpoint"]

    def script():
        torch.manual_seed(dist.get_rank())
        batches = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(6)]
        reference, stopped, resumed = new_model(), new_model(), new_model()
        expected = train(torchs, nn.parallel.DistributedDataParallel(reference), batches)
        checkpoint = train(ours, stopped, batches[:3])
        resumed.load_state_dict(stopped.state_dict())
        found = train(ours, resumed, batches[3:], checkpoint)
        torch.testing.assert_close(weights(resumed), weights(reference))
        torch.testing.assert_close(found["state"], expected["state"])

    ranks(2).run(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], link


def test_the_pages_and_notes_that_are_named_elsewhere_exist():
    source = "".join(path.read_text() for path in (ROOT / "fused_dist_adam").rglob("*.py"))
    for name in set(re.findall(r"docs/[\w-]+\.md", source)):
        assert (ROOT / name).exists(), name
    for note in re.findall(r"Note \[.*?\]", (ROOT / "docs/design.md").read_text()):
        assert re.search(rf"{re.escape(note)}\n *---", source), note


@pytest.mark.parametrize("name", fused_dist_adam.__all__)
def test_every_public_name_and_keyword_is_in_the_reference(name):
    pages = ["api", "apex", "muon" if "Muon" in name else "parallelism"]
    text = " ".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    arguments = inspect.signature(getattr(fused_dist_adam, name)).parameters.values()
    keywords = {each.name for each in arguments if each.kind is not each.VAR_KEYWORD}
    if "Muon" in name:  # its page leaves these to torch's
        keywords -= inspect.signature(torch.optim.Muon).parameters.keys()
    assert {name, *keywords, *KEYWORDS} - shown == set()
