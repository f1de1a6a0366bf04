"""`make test-gpu` never runs in CI, so its stages are rehearsed here, and its runner is given some that fail."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from benchmarks import low_bit, update
from benchmarks.common import Timing
from benchmarks.gpu import build, report, speed
from benchmarks.gpu.runner import run_stage
from benchmarks.gpu.stage import CannotRun, Findings, Machine, Result, Stage, Target, Verdict
from tests.gpu import stages
from tests.gpu.ranks import Ranks

ROOT = Path(__file__).parents[2]
ONE_CARD = Machine(cards=1, free_gb=16, backends=("triton",))
NOT_ON_A_GPU_MACHINE = ["pytest", "hypothesis", "matplotlib", "deepspeed", "megatron", "tqdm"]

pytestmark = pytest.mark.slow


def run_command(tmp_path, module, *arguments):
    for package in NOT_ON_A_GPU_MACHINE:
        (tmp_path / f"{package}.py").write_text("raise ImportError('a GPU machine need not have this package')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, "-m", module, "--out", tmp_path / "out", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=295)


def saved_verdicts(folder):
    return {path.stem: json.loads(path.read_text())["verdict"] for path in folder.glob("*.json")}


def test_it_fails_without_a_gpu(tmp_path):
    done = run_command(tmp_path, "tests.gpu")
    assert done.returncode == 1
    assert "sees no GPU" in done.stderr


def test_every_stage_passes_a_rehearsal_on_the_cpu(tmp_path):
    done = run_command(tmp_path, "tests.gpu", "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    planned = stages.plan(dataclasses.replace(ONE_CARD, backends=("cpu",)))
    assert all(stage in planned for stage in speed.STAGES)
    assert saved_verdicts(tmp_path / "out") == dict.fromkeys(["build", *(stage.name for stage in planned)], "passed")
    assert "graph_capture" in (tmp_path / "out/nccl.log").read_text()
    assert done.stdout.endswith((tmp_path / "out/report.md").read_text())
    assert "no traffic" in done.stdout
    assert "a rehearsal" in done.stdout.splitlines()[-1]


def test_a_stage_runs_alone_and_its_failure_fails_the_command(tmp_path):
    done = run_command(tmp_path, "benchmarks", "--rehearse", "--backend", "misspelt", "update")
    assert done.returncode == 1, done.stdout + done.stderr
    assert saved_verdicts(tmp_path / "out") == {"build": "passed", "update": "FAILED"}
    assert "ValueError: backend='misspelt'" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("FAILED: 1 of 2 stages passed; failed: update; 5 more were not")


def passes(machine):
    return Findings("right")


def raises(machine):
    raise AssertionError("wrong weights")


def dies(machine):
    os.kill(os.getpid(), signal.SIGKILL)


def exits_quietly(machine):
    sys.exit(0)


def declines(machine):
    raise CannotRun("no cuDNN")


def is_slow(machine):
    return Findings(targets=[Target("ahead", met=True), Target("80% of a copy", met=False)])


def hangs_with_a_child(machine):
    child = subprocess.Popen(["sleep", "100"])
    print(child.pid)
    child.wait()


@pytest.mark.parametrize(
    ("work", "needs", "verdict", "told", "word", "status"),
    [
        (passes, {}, Verdict.PASSED, "right", "PASSED: 2 of 2", 0),
        (raises, {}, Verdict.FAILED, "wrong weights", "FAILED: 1 of 2", 1),
        (dies, {}, Verdict.FAILED, "died with status -9", "FAILED: 1 of 2", 1),
        (exits_quietly, {}, Verdict.FAILED, "died with status 0", "FAILED: 1 of 2", 1),
        (is_slow, {}, Verdict.MISSED, "MISSED: 80% of a copy", "MISSED A TARGET: 1 of 2", 3),
        (declines, {}, Verdict.NOT_RUN, "no cuDNN", "INCOMPLETE: 1 of 2", 0),
        (passes, {"cards": 2}, Verdict.NOT_RUN, "needs 2 cards", "INCOMPLETE: 1 of 2", 0),
        (passes, {"gigabytes": 30}, Verdict.NOT_RUN, "needs 30 GB", "INCOMPLETE: 1 of 2", 0),
        (passes, {"backend": "cuda"}, Verdict.NOT_RUN, "cuda backend was not built", "INCOMPLETE: 1 of 2", 0),
    ],
)
def test_the_report_tells_what_happened(tmp_path, work, needs, verdict, told, word, status):
    results = [
        Result("earlier", Verdict.PASSED, Findings()),
        run_stage(Stage("it", work, 60, **needs), ONE_CARD, tmp_path, "fork"),
    ]
    assert saved_verdicts(tmp_path) == {"it": verdict}
    conclusion, actual_status = report.conclude(results, ONE_CARD)
    assert conclusion.startswith(word)
    assert actual_status == status
    assert told in report.render(results, ONE_CARD, "", conclusion)


def test_a_build_alone_is_no_success_when_nothing_else_could_run():
    results = [Result("build", Verdict.PASSED, Findings()), Result("replicas", Verdict.NOT_RUN, Findings())]
    assert report.conclude(results, ONE_CARD)[1] == 1


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_hung_stage_is_killed_with_its_children(tmp_path):
    result = run_stage(Stage("it", hangs_with_a_child, seconds=2), ONE_CARD, tmp_path, "fork")
    assert result.verdict == Verdict.TIMED_OUT
    assert report.conclude([result], ONE_CARD)[1] == 1
    child, deadline = int((tmp_path / "it.log").read_text()), time.monotonic() + 10
    while is_running(child):
        assert time.monotonic() < deadline, "the child outlived its stage"
        time.sleep(0.05)


def fails_on_the_last_rank(device, backend):
    assert dist.get_rank() == 0, "planted"


def has_a_rank_that_fails(machine):
    return Ranks([0, 0], "gloo").run([fails_on_the_last_rank], dataclasses.replace(machine, rehearsal=True))


def test_a_check_that_fails_on_one_rank_fails_a_spawned_stage(tmp_path):
    """Spawned, as on a GPU. The rehearsal forks."""
    result = run_stage(Stage("it", has_a_rank_that_fails, 120), ONE_CARD, tmp_path)
    assert result.verdict == Verdict.FAILED
    assert "fails_on_the_last_rank (triton): AssertionError: planted" in result.findings.summary


@pytest.mark.parametrize(("ours", "met"), [(10.5, [True, True]), (11.5, [False, True]), (12, [False, False])])
def test_the_update_is_judged_against_a_copy_and_against_torch(ours, met):
    times = {"Ours, triton backend": ours, update.MOVER: 10, update.TORCH: 12}
    rows = [{"Work": "fp32", "Contestant": name, "ms": Timing(ms, 0, 1)} for name, ms in times.items()]
    assert [target.met for target in speed.update_targets(rows)] == met


@pytest.mark.parametrize(("lead", "met"), [(1.2, True), (0.9, False)])
def test_8_bit_state_is_judged_against_fp32_moments(lead, met):
    leads = {low_bit.OURS: 1.0, low_bit.WIDE: lead}
    rows = [{"Work": "bf16", "Contestant": name, "Time over 8-bit": each} for name, each in leads.items()]
    assert [target.met for target in speed.low_bit_targets(rows)] == [met]


def test_a_build_that_leaves_no_extension_fails(tmp_path, monkeypatch):
    """setup.py only warns when a compiler is missing."""
    (tmp_path / "setup.py").write_text("")
    monkeypatch.setattr(build, "ROOT", tmp_path)
    with pytest.raises(RuntimeError, match="the cuda extension did not build"):
        build.build(dataclasses.replace(ONE_CARD, backends=("triton", "cuda")))
