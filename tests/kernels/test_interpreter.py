"""Runs this folder's tests again on the Triton kernels, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_triton_kernels_pass_under_the_interpreter():
    folder = Path(__file__).parent
    files = [folder / f"test_{name}.py" for name in ("update", "weights", "norm", "sum", "shapes", "low_bit", "muon")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", *files],
        env=os.environ | {"TRITON_INTERPRET": "1", "KERNEL_TESTS_ON_TRITON": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr  # pytest also fails if it selects nothing
