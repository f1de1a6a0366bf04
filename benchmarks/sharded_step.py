"""The sharded step of a large bf16 model, and what the hosts' exchange at the end of each backward costs.

Alone it runs one rank of torch's `fake` group of 8: real kernels and real host time, but no traffic.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack

import torch

from . import trainers
from .common import Job, Report, interleave, parse_arguments, require_agreement
from .gpt2 import TINY, Shape

DEFAULT, STATIC, FLOOR = "Ours", "Ours, `static_graph=True`", "Forward and backward only"
BILLION = Shape(20, 2048, 32768, context=1024)
FAKE_RANKS = 8
_LOSS_TOLERANCE = 0.125  # twice the spacing of bf16 numbers near 10
_STEPS = 3  # timed together, so that the host can run ahead of the GPU as it does in training


def run(device: str, tiny: bool, real_ranks: int | None = None) -> list[Report]:
    """With `real_ranks`, that many ranks communicate, on a device each."""
    large = BILLION if device == "cuda" else Shape(2, 256, 1024)
    shape, batches, rounds = (TINY, (8, 16), 1) if tiny else (large, (256, 2048), 7)
    fake, ranks = real_ranks is None, real_ranks or FAKE_RANKS
    contestants = {
        DEFAULT: (trainers.ours, {}),
        STATIC: (trainers.ours, {"static_graph": True}),
        FLOOR: (trainers.no_optimizer, {}),
    }
    rows = []
    with ExitStack() as stack:
        jobs = {}
        for name, (contestant, options) in contestants.items():
            arguments = trainers.Trainer, contestant, shape, device, options, torch.bfloat16
            jobs[name] = stack.enter_context(Job(*arguments, ranks=ranks, device=device, fresh=not tiny, fake=fake))
        for tokens in batches:
            steps = {name: functools.partial(job.slowest, "steady_step", tokens, _STEPS) for name, job in jobs.items()}
            timings = interleave(steps, rounds, warmup=1)
            rows += [
                {
                    "Tokens a rank": tokens,
                    "Contestant": name,
                    "ms": timings[name],
                    "ms over forward and backward": timings[name].median - timings[FLOOR].median,
                    "ms over static_graph": (
                        timings[DEFAULT].median - timings[STATIC].median if name == DEFAULT else None
                    ),
                    "Peak MB a rank": round(max(job.call("peak_bytes")) / 1e6),
                }
                for name, job in jobs.items()
            ]
        for name in (DEFAULT, STATIC):  # a `fake` group gives no losses to compare, so check that the work was done
            jobs[name].call("check_sharded_updates")
        if not fake:  # only the first steps: attention's backward is not deterministic on a GPU, so runs drift apart
            losses = {name: jobs[name].call("losses")[0][:6] for name in (DEFAULT, STATIC)}
            require_agreement("losses", losses, _LOSS_TOLERANCE)
    group = f"one rank of a `fake` group of {ranks}, so **no traffic**" if fake else f"{ranks} ranks"
    return [Report("sharded-step", f"{shape}, bf16, {group}, {rounds} rounds.", rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
