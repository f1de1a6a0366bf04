"""The benchmark scripts at tiny sizes. Each checks for itself that its contestants agree."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    curves,
    device_work,
    headline,
    host_cost,
    hosts,
    loss,
    low_bit,
    memory,
    muon,
    muon_curves,
    muon_work,
    overlap,
    scaling,
    step,
    trainers,
    update,
    wrapper,
)
from benchmarks.common import Job, Timing, interleave, parse_arguments, require_agreement
from benchmarks.gpt2 import GPT2, TINY, Shape
from benchmarks.publish import publish
from fused_dist_adam import AdamW
from fused_dist_adam.kernels import select_backend

DOCS = Path(__file__).parents[1] / "docs"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "script",
    [
        *(headline, update, low_bit, memory, curves, step, wrapper, host_cost, device_work, scaling, loss),
        *(pytest.param(script, marks=pytest.mark.needs("namespaces")) for script in (hosts, overlap)),
        *(loss, muon, muon_curves, muon_work),
    ],
    ids=lambda script: script.__name__,
)
def test_a_script_prints_its_reports_and_has_a_place_in_the_docs(script, tmp_path, capsys):
    reports = script.run("cpu", tiny=True)
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert [entry["name"] for entry in printed] == [report.name for report in reports]
    assert all(
        len(entry["rows"]) >= {host_cost: 2, curves: 2, memory: 1, wrapper: 2}.get(script, 3) for entry in printed
    )

    page = Path(shutil.copy(DOCS / ("muon.md" if "muon" in script.__name__ else "benchmarks.md"), tmp_path))
    publish(reports, tmp_path)
    once = page.read_text()
    publish(reports, tmp_path)
    assert page.read_text() == once
    assert all(report.markdown() in once for report in reports)
    if script is step:
        assert "FSDP2" in ElementTree.parse(tmp_path / "step.svg").getroot().itertext()
    if script is curves:
        assert "8-bit state, each seed" in ElementTree.parse(tmp_path / "curves.svg").getroot().itertext()
    if script is wrapper:  # an all-reduce and a gather, against a reduce-scatter and a gather
        assert [row["Sent"] for row in reports[0].rows] == pytest.approx([6, 4], rel=0.1)
    if script is hosts:
        for row in reports[0].rows:  # at this size, headers and the small exchanges are a visible share
            assert 1 <= row["MB across the link"] / row["MB that `plan` calculates"] < 1.2
    if script is overlap:
        for row in reports[0].rows:  # all send at least the fp32 gradients, and no link beats its limit by much
            assert row["MB each way"] >= 4 * TINY.parameters / 1e6
            assert row["Step, ms"].median > row["Traffic, ms"] / 2


def test_the_count_of_device_work_agrees_with_one_by_hand():
    trained, unused = (torch.ones(5000, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    trained.grad = torch.ones_like(trained)
    optimizer, parts, out = AdamW([trained, unused]), torch.ones(3, 64, dtype=torch.bfloat16), torch.empty(64)
    add_up = select_backend("cpu", out.device, []).prepare_sum(parts, 0, out)
    optimizer.step()
    with device_work.counting() as step_work:
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
    assert step_work.nbytes["ours", "norm"] == 5000 * 2
    assert step_work.nbytes["ours", "update"] == 5000 * (2 + 2 * (2 + 2 + 4 + 4))
    with device_work.counting() as work:
        add_up()
        out.copy_(parts[0]).add_(parts[1])
    assert work.launches == {("ours", "sum"): 1, ("torch", "copy_"): 1, ("torch", "add_"): 1}
    assert work.nbytes == {("ours", "sum"): 64 * 10, ("torch", "copy_"): 64 * 6, ("torch", "add_"): 64 * 10}


@pytest.mark.parametrize(("slow_ms", "share"), [(100, 1), (120, 0.75), (180, 0), (220, -0.5)])
def test_the_share_hidden_is_what_the_slow_link_does_not_add(slow_ms, share):
    assert overlap.hidden_share(slow_ms, free_ms=100, traffic_ms=80) == share


def test_only_the_named_benchmarks_run_and_are_published(monkeypatch, capsys):
    published = []
    monkeypatch.setattr(command, "SCRIPTS", {name: lambda device, tiny, name=name: [name] for name in "abc"})
    monkeypatch.setattr(command, "publish", lambda reports, docs: published.extend(reports))
    command.main(["c", "a"])
    command.main(["b", "--tiny"])
    assert published == ["c", "a"]
    with pytest.raises(SystemExit):
        command.main(["d"])
    assert "choose from a, b, c" in capsys.readouterr().err


def test_contestants_take_turns_and_warmup_is_dropped():
    calls = []

    def contestant(name, seconds):
        return lambda: calls.append(name) or seconds.pop(0)

    timings = interleave({"a": contestant("a", [9, 1, 3, 2]), "b": contestant("b", [9, 4, 4, 4])}, rounds=3, warmup=1)
    assert "".join(calls) == "abbaabba"
    assert timings == {"a": Timing(2000, 500, 3), "b": Timing(4000, 0, 3)}


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_a_contestant_with_another_result_fails_the_run(wrong):
    with pytest.raises(RuntimeError, match="losses of 'b' and 'a' differ"):
        require_agreement("losses", {"a": [2.0, 1.0], "b": [2.0, wrong]}, 1e-3)


def test_the_gpu_half_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        parse_arguments("", ["--device", "cuda"])


def test_captions_count_the_real_parameters():
    assert TINY.parameters == sum(param.numel() for param in GPT2(TINY).parameters())


def test_training_holds_little_beyond_weights_and_shards():
    """Those are 10 bytes a parameter. The whole gradient would add 2, as would the holes that glibc leaves unaided."""
    shape = Shape(8, 704, 8192)
    with Job(trainers.Trainer, trainers.ours, shape, "cpu") as job:
        for _ in range(3):
            job.call("step", 32)
        assert 10 < max(job.call("growth")) / shape.parameters < 14.2
