"""How much of the traffic hides behind compute: two hosts of one rank, on a link as slow as forward and backward."""

from __future__ import annotations

import functools
from contextlib import ExitStack

from . import trainers
from .common import Job, Report, interleave, parse_arguments, require_agreement
from .gpt2 import TINY, Shape
from .network import Link, on_two_hosts
from .step import LOSS_TOLERANCE

OURS = "Ours, `overlap_param_sync=True`"
_BURST_KB = 128  # small beside a bucket, or an idle link would save up time that then passes for overlap
_TINY_MEGABITS = 20  # slow enough that a rehearsal shows whether the limit holds
_STEPS = 2  # timed together, so that a gather which outlasts one step delays the next


def run(device: str, tiny: bool) -> list[Report]:
    return [on_two_hosts("overlap", device, tiny).show()]


def hidden_share(slow_ms: float, free_ms: float, traffic_ms: float) -> float:
    """1 if limiting the link adds nothing to a step, and 0 if it adds all the time that the bytes need on it."""
    return 1 - (slow_ms - free_ms) / traffic_ms


def measure(link: Link, tiny: bool) -> Report:
    shape, tokens, rounds = (TINY, 32, 1) if tiny else (Shape(6, 320, 1024), 256, 5)
    bucket_mb = 4 * shape.parameters / shape.layers / 2**20  # about a block, which is also FSDP2's unit
    contestants = {
        OURS: (trainers.ours, {"bucket_cap_mb": bucket_mb, "overlap_param_sync": True}),
        "Ours": (trainers.ours, {"bucket_cap_mb": bucket_mb}),
        "DDP with fused AdamW": (trainers.ddp, {"bucket_cap_mb": bucket_mb}),
        "FSDP2": (trainers.fsdp2, {}),
    }

    def start(contestant: object, options: dict[str, object]) -> Job:
        return link.job(trainers.Trainer, contestant, shape, "cpu", options, ranks=2, fresh=not tiny)

    def step(job: Job) -> float:
        return job.slowest("steady_step", tokens, _STEPS)

    with start(trainers.no_optimizer, {}) as floor:
        compute = interleave({"floor": functools.partial(step, floor)}, rounds, warmup=1)["floor"]
    # On two ranks, an all-reduce sends 4 bytes a parameter each way, as do a reduce-scatter and an all-gather together.
    megabits = _TINY_MEGABITS if tiny else round(8 * 4 * shape.parameters / 1e3 / compute.median)

    def slow_step(job: Job) -> float:
        with link.limited(megabits, _BURST_KB):
            return step(job)

    def bytes_a_step(job: Job) -> float:
        """In the busier direction. The least of a few counts, since TCP now and then sends a segment twice."""
        two_steps = functools.partial(job.call, "steady_step", tokens, 1)  # one of them is untimed
        return min(max(link.bytes_during(two_steps)) for _ in range(3)) / 2

    with ExitStack() as stack:
        jobs = {name: stack.enter_context(start(*contestant)) for name, contestant in contestants.items()}
        traffic = {name: bytes_a_step(job) for name, job in jobs.items()}  # which also warms them up
        turns = {
            f"{speed} {name}": functools.partial(function, job)
            for name, job in jobs.items()
            for speed, function in (("slow", slow_step), ("free", step))
        }
        timings = interleave(turns, rounds, warmup=0)
        require_agreement("losses", {name: job.call("losses") for name, job in jobs.items()}, LOSS_TOLERANCE)

    def row(name: str) -> dict[str, object]:
        slow, free, traffic_ms = timings[f"slow {name}"], timings[f"free {name}"], 8 * traffic[name] / 1e3 / megabits
        return {
            "Contestant": name,
            "Step, ms": slow,
            "Time over the first row": slow.median / timings[f"slow {OURS}"].median,
            "Step without the limit, ms": free,
            "MB each way": traffic[name] / 1e6,
            "Traffic, ms": round(traffic_ms),
            "Share hidden": hidden_share(slow.median, free.median, traffic_ms),
        }

    caption = (
        f"{shape}, fp32, {tokens} tokens a rank, {rounds} rounds. Forward and backward alone take {compute} ms, "
        f"and the link carries {megabits:,} Mbit/s each way."
    )
    return Report("overlap", caption, [row(name) for name in jobs])


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
