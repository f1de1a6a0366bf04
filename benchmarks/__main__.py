"""Run the benchmarks. A full-size run on the CPU also rewrites the tables in docs/, and the charts."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from . import (
    curves,
    device_work,
    fsdp,
    headline,
    host_cost,
    hosts,
    loss,
    low_bit,
    megatron_step,
    memory,
    muon,
    muon_curves,
    muon_work,
    overlap,
    scaling,
    step,
    update,
    wrapper,
)
from .common import new_parser
from .gpu import command, speed
from .publish import publish

DOCS = Path(__file__).parents[1] / "docs"
SCRIPTS = {
    "headline": headline.run,
    "update": update.run,
    "low_bit": low_bit.run,
    "memory": memory.run,
    "curves": curves.run,
    "step": step.run,
    "muon": muon.run,
    "muon_work": muon_work.run,
    "muon_curves": muon_curves.run,
    "wrapper": wrapper.run,
    "fsdp": fsdp.run,
    "hosts": hosts.run,
    "overlap": overlap.run,
    "host_cost": host_cost.run,
    "device_work": device_work.run,
    "scaling": scaling.run,
    "loss": loss.run,
    "megatron_step": lambda device, tiny: [megatron_step.compare(device, tiny, torch.float32)],  # bf16 takes minutes
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run and publish only these (default: all)")
    command.add_arguments(parser)
    options = parser.parse_args(arguments)
    if options.device == "cuda" or options.rehearse:
        sys.exit(command.run(parser, options, lambda machine: speed.STAGES))
    if unknown := [name for name in options.names if name not in SCRIPTS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(SCRIPTS)}")
    failed = []
    for name in options.names or SCRIPTS:
        start = time.monotonic()
        try:
            reports = SCRIPTS[name]("cpu", options.tiny)
            if not options.tiny:
                publish(reports, DOCS)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
