"""A whole training step with clipping, against DDP, ZeroRedundancyOptimizer, FSDP2 and DeepSpeed: time and memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import ExitStack

import torch

from . import trainers
from .common import Job, Report, Timing, interleave, parse_arguments, require_agreement
from .gpt2 import TINY, Shape

OURS = "Ours"
OURS_GLOO = "Ours, gloo only"
FLOOR = "Forward and backward only"
LOSS_TOLERANCE = 5e-3


def time_steps(jobs: Mapping[str, Job], tokens: int, rounds: int, warmup: int) -> dict[str, Timing]:
    steps = {name: functools.partial(job.slowest, "step", tokens) for name, job in jobs.items()}
    timings = interleave(steps, rounds, warmup)
    losses = {name: job.call("losses") for name, job in jobs.items() if name != FLOOR}
    require_agreement("losses", losses, LOSS_TOLERANCE)
    return timings


def run(device: str, tiny: bool) -> list[Report]:
    on_cpu = device == "cpu"
    shape = TINY if tiny else Shape(8, 704, 8192) if on_cpu else Shape(12, 768, 16384)
    ranks = 2 if on_cpu else torch.cuda.device_count()
    light, heavy = (32, 512) if on_cpu else (256, 2048)
    rounds = (2, 1) if tiny else (41, 3) if on_cpu else (21, 9)
    contestants = {
        OURS: trainers.ours,
        OURS_GLOO: trainers.ours,
        "DDP with fused AdamW": trainers.ddp,
        "ZeroRedundancyOptimizer": trainers.zero_redundancy,
        "FSDP2": trainers.fsdp2,
        "DeepSpeed ZeRO-2": trainers.deepspeed_zero2,
        FLOOR: trainers.no_optimizer,
    }
    if not on_cpu:
        del contestants[OURS_GLOO]
    if tiny or not on_cpu:  # its first run compiles for minutes, and the GPU half needs no package but torch
        del contestants["DeepSpeed ZeRO-2"]
    with ExitStack() as stack:
        jobs = {}
        for name, contestant in contestants.items():
            env = {"FUSED_DIST_ADAM_TRANSPORT": "gloo" if name == OURS_GLOO else "auto"}
            job = Job(trainers.Trainer, contestant, shape, device, ranks=ranks, device=device, env=env, fresh=not tiny)
            jobs[name] = stack.enter_context(job)
        light_timings = time_steps(jobs, light, rounds[0], warmup=2)
        peaks = {name: max(job.call("peak_bytes")) for name, job in jobs.items()}
        growths = {name: max(job.call("growth")) for name, job in jobs.items()}
        heavy_timings = time_steps(jobs, heavy, rounds[1], warmup=1)

    def times(timings: Mapping[str, Timing], name: str) -> dict[str, object]:
        return {"Contestant": name, "ms": timings[name], "Time over ours": timings[name].median / timings[OURS].median}

    rows = [
        {
            **times(light_timings, name),
            "Peak MB a rank": round(peak / 1e6),
            "Peak over ours": peak / peaks[OURS],
            "Bytes a parameter": growths[name] / shape.parameters,
        }
        for name, peak in peaks.items()
    ]
    caption = f"{shape}, fp32, {ranks} ranks of one {'thread' if on_cpu else 'GPU'}, {light} tokens a rank"
    return [
        Report("step", f"{caption}, {rounds[0]} rounds.", rows).show(),
        Report(
            "heavy-step",
            f"The same with {heavy:,} tokens a rank, {rounds[1]} rounds.",
            [times(heavy_timings, name) for name in jobs],
        ).show(),
    ]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
