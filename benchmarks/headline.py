"""The README's ratios, each as the median of five runs, since one run's ratio moves by about a tenth."""

from __future__ import annotations

import functools
import statistics
import sys
from contextlib import ExitStack

import torch

from . import host_cost, step, trainers, update
from .common import Job, Report, parse_arguments
from .gpt2 import TINY, Shape

_FASTEST, _LEANEST = "DDP with fused AdamW", "ZeroRedundancyOptimizer"  # of the peers in step.py


def _whole_step(tiny: bool) -> dict[str, float]:
    shape = TINY if tiny else Shape(8, 704, 8192)
    contestants = {step.OURS: trainers.ours, _FASTEST: trainers.ddp, _LEANEST: trainers.zero_redundancy}
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(Job(trainers.Trainer, contestant, shape, "cpu", fresh=not tiny))
            for name, contestant in contestants.items()
        }
        times = {name: timing.median for name, timing in step.time_steps(jobs, 32, 2 if tiny else 21, 2).items()}
        peaks = {name: max(job.call("peak_bytes")) for name, job in jobs.items()}
    return {
        "The whole step: speed over the fastest peer": min(times[_FASTEST], times[_LEANEST]) / times[step.OURS],
        "Its peak memory over the leanest peer's": peaks[step.OURS] / min(peaks[_FASTEST], peaks[_LEANEST]),
    }


def _bf16_update(tiny: bool) -> dict[str, float]:
    contestants = {"Ours": functools.partial(update.ours, backend="cpu", clip=True)}
    sizes, rounds = ([5000] * 2, 2) if tiny else ([10**6] * 64, 21)
    rows = update.race(
        "", contestants | {update.TORCH: update.torch_with_masters}, sizes, torch.bfloat16, "cpu", rounds
    )
    return {"The bf16 update with clipping: speed over torch's": rows[1]["Time over ours"]}


def _host_time(tiny: bool) -> dict[str, float]:
    few, many = (row["Ours over DDP"] for row in host_cost.rows(tiny))
    return {"The host's time over DDP's, with few buckets": few, "The same with an 8B model's buckets": many}


def run(device: str, tiny: bool) -> list[Report]:
    if device != "cpu":
        sys.exit("FAILED: this benchmark runs on the CPU only")
    runs = [_whole_step(tiny) | _bf16_update(tiny) | _host_time(tiny) for _ in range(1 if tiny else 5)]
    rows = [
        {
            "Ratio": name,
            "Median": statistics.median(one[name] for one in runs),
            "Each run": ", ".join(f"{one[name]:.2f}" for one in runs),
        }
        for name in runs[0]
    ]
    return [Report("headline", f"{len(runs)} runs.", rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
