"""Run the kernels and the optimizer on the GPUs of this machine. Run it from the root of the repository."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

from . import stages

ROOT = Path(__file__).parents[2]
SECONDS = 285


def build_extension(backend):
    """Build it in the source tree, unless it is there and newer than its source. Returns whether it then is."""
    built = ROOT / f"fused_dist_adam/kernels/_{backend}.abi3.so"

    def is_current():
        return built.exists() and all(path.stat().st_mtime <= built.stat().st_mtime for path in ROOT.glob("csrc/*"))

    if not is_current():
        print("building the extensions", flush=True)
        subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=ROOT, check=False)
    return is_current()


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same checks on the CPU, to test the checks")
    parser.add_argument("--backend", action="append", help="check only this backend; may be repeated")
    arguments = parser.parse_args()
    deadline = time.monotonic() + SECONDS

    if arguments.rehearse:
        devices, backends = [torch.device("cpu")], arguments.backend or ["cpu"]
        subject = "a rehearsal on the CPU, which says nothing about a GPU"
    elif torch.cuda.is_available():
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        backends = arguments.backend or (["triton"] if torch.version.hip else ["triton", "cuda"])
        subject = f"{' and '.join(backends)} on {len(devices)} x {torch.cuda.get_device_name()}"
    else:
        sys.exit(
            f"FAILED: torch {torch.__version__} sees no GPU. `make check-gpu-code` checks what it can without one."
        )

    unbuilt = [backend for backend in backends if backend in ("cpu", "cuda") and not build_extension(backend)]
    failed = [f"the {backend} extension did not build, and --backend leaves it out" for backend in unbuilt]
    backends = [backend for backend in backends if backend not in unbuilt]
    for stage in stages.plan(devices) if backends else ():
        print(f"{stage.name} ({len(stage.devices)} x {stage.group or 'process'})", flush=True)
        try:
            stages.run(stage, backends, deadline - time.monotonic())
        except Exception as error:
            print(error, flush=True)
            failed.append(stage.name)
    if failed:
        sys.exit(f"FAILED: {'; '.join(failed)} ({subject})")
    print(f"PASSED with torch {torch.__version__}: {subject}")


if __name__ == "__main__":
    main()
