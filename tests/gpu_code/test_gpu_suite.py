"""`make test-gpu` never runs in CI, so its code is rehearsed here."""

import os
import subprocess
import sys

from .stand_in.cuda import ROOT


def run_suite(tmp_path, *arguments):
    (tmp_path / "pytest.py").write_text("raise ImportError('a GPU machine need not have pytest')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, "-m", "tests.gpu", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=295)


def test_it_fails_without_a_gpu(tmp_path):
    done = run_suite(tmp_path)
    assert done.returncode == 1
    assert "sees no GPU" in done.stderr


def test_it_passes_a_rehearsal_on_the_cpu(tmp_path):
    done = run_suite(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "graph_capture" in done.stdout
    assert "a rehearsal" in done.stdout.splitlines()[-1]
