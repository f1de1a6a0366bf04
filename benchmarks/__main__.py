"""Run the benchmarks. A full-size run on the CPU also rewrites the tables in docs/benchmarks.md, and the chart."""

from __future__ import annotations

import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

from . import host_cost, hosts, loss, megatron_step, scaling, step, update
from .common import new_parser
from .publish import publish

ROOT = Path(__file__).parents[1]
GPU_SCRIPTS = {"update": update.run, "step": step.run}
CPU_SCRIPTS = GPU_SCRIPTS | {
    "hosts": hosts.run,
    "host_cost": host_cost.run,
    "scaling": scaling.run,
    "loss": loss.run,
    "megatron_step": lambda device, tiny: [megatron_step.compare(device, tiny, torch.float32)],  # bf16 takes minutes
}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run and publish only these (default: all)")
    options = parser.parse_args()
    scripts = CPU_SCRIPTS if options.device == "cpu" else GPU_SCRIPTS
    if unknown := [name for name in options.names if name not in scripts]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(scripts)}")
    if options.device == "cuda":  # builds the CUDA extension in place, so that nothing need be installed
        subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=ROOT, check=True)
    failed = []
    for name in options.names or scripts:
        start = time.monotonic()
        try:
            reports = scripts[name](options.device, options.tiny)
            if options.device == "cpu" and not options.tiny:
                publish(reports, ROOT / "docs")
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
