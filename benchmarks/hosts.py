"""What `distributed_size` is for: two hosts of two ranks, joined by a slow link."""

from __future__ import annotations

import functools
from contextlib import ExitStack

from fused_dist_adam.planning import Cluster

from . import trainers
from .common import Report, parse_arguments
from .gpt2 import TINY, Shape
from .network import Link, on_two_hosts
from .step import time_steps

GIGABITS = 1
TOKENS = 32
CLUSTER = Cluster(world_size=4, ranks_per_node=2, backend="gloo")


def run(device: str, tiny: bool) -> list[Report]:
    return [on_two_hosts("hosts", device, tiny).show()]


def measure(link: Link, tiny: bool) -> Report:
    shape, rounds = (TINY, 2) if tiny else (Shape(4, 448, 8192), 7)
    costs = {str(cost.size): cost for cost in CLUSTER.costs(shape.parameters, "fp32")}
    with link.limited(1000 * GIGABITS, burst_kb=1024), ExitStack() as stack:
        jobs = {}
        for name, cost in costs.items():
            arguments = trainers.Trainer, trainers.ours, shape, "cpu", {"distributed_size": cost.size}
            jobs[name] = stack.enter_context(link.job(*arguments, ranks=CLUSTER.world_size, fresh=not tiny))
        timings = time_steps(jobs, TOKENS, rounds, warmup=2)
        rows = [
            {
                "`distributed_size`": name,
                "MB across the link": sum(link.bytes_during(functools.partial(job.call, "step", TOKENS))) / 1e6,
                "MB that `plan` calculates": CLUSTER.world_size * costs[name].between_nodes / 1e6,
                "ms": timings[name],
                "Peak MB a rank": round(max(job.call("peak_bytes")) / 1e6),
            }
            for name, job in jobs.items()
        ]
    caption = f"{shape}, fp32, {TOKENS} tokens a rank, a link of {GIGABITS} Gbit/s each way, {rounds} rounds."
    return Report("hosts", caption, rows)


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
