"""The stage that compiles the kernels' extensions in the source tree, so that nothing need be installed."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from .stage import Findings, Machine, Stage

ROOT = Path(__file__).parents[2]


def is_built(backend: str) -> bool:
    """Whether its extension is newer than the source. Triton compiles on first use, and has none."""
    if backend not in ("cpu", "cuda"):
        return True
    built = ROOT / f"fused_dist_adam/kernels/_{backend}.abi3.so"
    return built.exists() and all(path.stat().st_mtime <= built.stat().st_mtime for path in ROOT.glob("csrc/*"))


def build(machine: Machine) -> Findings:
    if all(map(is_built, machine.backends)):
        return Findings("nothing needed building")
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=ROOT, check=False)
    for backend in machine.backends:
        if not is_built(backend):
            raise RuntimeError(f"the {backend} extension did not build; install its compiler, or pass --backend triton")
    return Findings("built the extensions")


BUILD = Stage("build", build, seconds=360, gigabytes=0)
