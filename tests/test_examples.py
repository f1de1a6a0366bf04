import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = ["--steps", "25", "--layers", "1", "--width", "32", "--context", "16", "--global-batch", "7", "--lr", "0.02"]

pytestmark = pytest.mark.slow


def run(ranks, script, *args):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    return subprocess.run(
        [sys.executable, *launcher, EXAMPLES / script, *args], capture_output=True, text=True, timeout=240
    )


def losses(result):
    assert result.returncode == 0, result.stderr
    return [(float(first), float(last)) for first, last in re.findall(r"loss (\S+) -> ([^\s;]+)", result.stdout)]


def test_the_demo_learns_the_same_on_any_number_of_ranks():
    [alone] = losses(run(1, "train_gpt.py", *SMALL))
    result = run(4, "train_gpt.py", *SMALL, "--distributed-size", "2", "--micro-batch", "1")
    assert losses(result) == [pytest.approx(alone, abs=2e-3)]
    assert alone[1] < 0.7 * alone[0]
    assert "backend: cpu" in result.stdout and "with unsharded Adam" in result.stdout


def test_the_demo_trains_through_the_planned_round_and_the_native_kernel():
    size = ["--steps", "6", "--layers", "2", "--context", "16"]  # which still fills several buckets
    result = run(2, "train_gpt.py", *size, "--log-level", "debug")
    assert result.returncode == 0, result.stderr
    paths = re.findall(r"fused_dist_adam \w+: step (\d+) took the (\w+) path", result.stderr)
    assert [int(step) for step, _ in paths] == [1, 2, 3, 4, 5, 6]  # once each, so only the first rank logs
    assert paths[0][1] == "general" and {path for _, path in paths[2:]} == {"steady"}, result.stderr
    assert re.findall(r"round (\d+) followed its plan", result.stderr) == ["2", "3", "4", "5", "6"]
    decided = dict(re.findall(r"fused_dist_adam INFO: (\w+): (.*)", result.stderr))
    assert decided["kernel"] == "cpu" and 'grad_mode="sharded"' in decided["gradients"]
    assert "ranks [0, 1]" in decided["groups"] and decided["transport"]
    assert int(re.match(r"\d+", decided["buckets"])[0]) > 1


def test_the_demo_learns_with_8_bit_state():
    result = run(2, "train_gpt.py", *SMALL, "--state", "8bit", "--dtype", "bfloat16")
    [(first, last)] = losses(result)
    assert last < 0.7 * first
    assert "0.1 MiB, against 0.3 MiB" in result.stdout  # fp32 state would take 0.2


def test_the_demo_learns_with_muon_and_resumes_only_with_it(tmp_path):
    [(first, last)] = losses(run(2, "train_gpt.py", *SMALL, "--optimizer", "muon", "--checkpoint", tmp_path))
    assert last < 0.7 * first
    assert "was trained with --optimizer muon" in run(1, "train_gpt.py", *SMALL, "--checkpoint", tmp_path).stderr


def test_the_demo_explains_a_text_that_is_too_short(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    result = run(1, "train_gpt.py", "--text", tmp_path / "short.txt")
    assert result.returncode == 2 and "--text has 9 bytes" in result.stderr


def test_the_mixture_of_experts_learns():
    [(first, last)] = losses(run(4, "mixture_of_experts.py", "--steps", "40"))
    assert last < 0.8 * first


def test_the_parallel_examples_learn():
    found = losses(run(4, "mesh_parallel.py", "mesh", "tensor", "pipeline"))
    assert len(found) == 3 and all(last < first / 3 for first, last in found)
