"""The command line that both commands share: choose the stages, run them in turn, and print the report."""

from __future__ import annotations

import argparse
import dataclasses
import math
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..common import fork_jobs_directly, require_gpu
from . import report
from .build import BUILD, ROOT, is_built
from .runner import run_stage
from .stage import Machine, Stage, Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rehearse", action="store_true", help="run the GPU stages on the CPU, to test the stages themselves")
    add("--backend", action="append", help="run only this kernel backend on the GPU; may be repeated")
    add("--out", type=Path, default=ROOT / "gpu-results", help="the folder for the GPU stages' results and logs")


def run(parser: argparse.ArgumentParser, options: argparse.Namespace, plan: Callable[[Machine], list[Stage]]) -> int:
    """Run the stages of `plan` that `options.names` asks for, or all, after the build. Returns the exit status."""
    machine = _machine(options)
    stages = [BUILD, *plan(machine)]
    names = [stage.name for stage in stages]
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(names)}")
    chosen = [stage for stage in stages if stage is BUILD or stage.name in (options.names or names)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("FAILED: terminated"))  # lets the runner kill the current stage
    return _run_all(chosen, machine, options.out, left_out=len(stages) - len(chosen))


def _machine(options: argparse.Namespace) -> Machine:
    if options.rehearse:
        fork_jobs_directly()
        return Machine(4, math.inf, tuple(options.backend or ["cpu"]), rehearsal=True, tiny=True)
    require_gpu()
    backends = options.backend or (["triton"] if torch.version.hip else ["triton", "cuda"])
    cards = torch.cuda.device_count()
    free_gb = min(torch.cuda.mem_get_info(index)[0] for index in range(cards)) / 1e9
    return Machine(cards, free_gb, tuple(backends), tiny=options.tiny)


def _run_all(stages: Sequence[Stage], machine: Machine, folder: Path, left_out: int) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.md").unlink(missing_ok=True)
    setting, results = report.describe(machine), []
    for stage in stages:
        print(f"{stage.name} (at most {stage.seconds:.0f} s): ", end="", flush=True)
        result = run_stage(stage, machine, folder, "fork" if machine.rehearsal else "spawn")  # CUDA forbids a fork
        failed = result.verdict in (Verdict.FAILED, Verdict.TIMED_OUT)
        print(f"{result.verdict}; see {folder / stage.name}.log" if failed else result.verdict, flush=True)
        results.append(result)
        if stage is BUILD:
            machine = dataclasses.replace(machine, backends=tuple(filter(is_built, machine.backends)))
        conclusion, status = report.conclude(results, machine, left_out)
        if stage is not stages[-1]:  # saved all the same, in case the machine is taken away
            conclusion = f"UNFINISHED: the run got as far as {stage.name}"
        text = report.render(results, machine, setting, conclusion)
        (folder / "report.md").write_text(text)
    print(f"\nSaved in {folder / 'report.md'}:\n\n{text}", end="")
    return status
