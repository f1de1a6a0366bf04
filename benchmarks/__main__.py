"""Run the benchmarks. A full-size run on the CPU also rewrites the tables in docs/benchmarks.md, and the chart."""

from __future__ import annotations

import subprocess
import sys
import time
import traceback
from pathlib import Path

from . import hosts, loss, scaling, step, update
from .common import parse_arguments
from .publish import publish

ROOT = Path(__file__).parents[1]
SCRIPTS = {"cpu": [update, step, hosts, scaling, loss], "cuda": [update, step]}


def main() -> None:
    options = parse_arguments(__doc__)
    if options.device == "cuda":  # builds the CUDA extension in place, so that nothing need be installed
        subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=ROOT, check=True)
    failed = []
    for script in SCRIPTS[options.device]:
        start = time.monotonic()
        try:
            reports = script.run(options.device, options.tiny)
            if options.device == "cpu" and not options.tiny:
                publish(reports, ROOT / "docs")
        except Exception:
            traceback.print_exc()
            failed.append(script.__name__)
        print(f"{script.__name__} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
