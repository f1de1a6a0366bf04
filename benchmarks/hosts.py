"""What `distributed_size` is for: two hosts of two ranks, joined by a slow link.

The hosts are network namespaces inside a user namespace, so this needs no privileges and leaves nothing behind. It
needs util-linux and iproute2.
"""

from __future__ import annotations

import ctypes
import functools
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from fused_dist_adam.planning import Cluster

from . import trainers
from .common import Job, Report, parse_arguments
from .gpt2 import TINY, Shape
from .step import time_steps

GIGABITS = 1
TOKENS = 32
CLUSTER = Cluster(world_size=4, ranks_per_node=2, backend="gloo")
_LINK = "link0"


def run(device: str, tiny: bool) -> list[Report]:
    if device != "cpu":
        sys.exit("FAILED: this benchmark runs on the CPU only, since NCCL would not use the link between the hosts")
    code = f"import pickle, sys, {__package__}.hosts as h; pickle.dump(h.on_first_host({tiny}), sys.stdout.buffer)"
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", code]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
    return [pickle.loads(output).show()]


def on_first_host(tiny: bool) -> Report:
    shape, rounds = (TINY, 2) if tiny else (Shape(4, 448, 8192), 7)
    costs = {str(cost.size): cost for cost in CLUSTER.costs(shape.parameters, "fp32")}
    with ExitStack() as stack:
        prepare = functools.partial(_enter_host, _start_second_host(stack))
        jobs = {}
        for name, cost in costs.items():
            arguments = trainers.ours, shape, "cpu", {"distributed_size": cost.size}
            env = {"GLOO_SOCKET_IFNAME": _LINK}
            job = Job(trainers.Trainer, *arguments, ranks=CLUSTER.world_size, env=env, prepare=prepare, fresh=not tiny)
            jobs[name] = stack.enter_context(job)
        timings = time_steps(jobs, TOKENS, rounds, warmup=2)
        rows = []
        for name, job in jobs.items():
            before = _link_bytes()
            job.call("step", TOKENS)
            rows.append(
                {
                    "`distributed_size`": name,
                    "MB across the link": (_link_bytes() - before) / 1e6,
                    "MB that `plan` calculates": CLUSTER.world_size * costs[name].between_nodes / 1e6,
                    "ms": timings[name],
                    "Peak MB a rank": round(max(job.call("peak_bytes")) / 1e6),
                }
            )
    caption = f"{shape}, fp32, {TOKENS} tokens a rank, a link of {GIGABITS} Gbit/s each way, {rounds} rounds."
    return Report("hosts", caption, rows)


def _start_second_host(stack: ExitStack) -> int:
    """Return the id of a process that holds its namespace until its input closes."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    holder.stdout.readline()
    subprocess.run(f"ip link add name {_LINK} type veth peer name {_LINK} netns {holder.pid}".split(), check=True)
    for number, pid in enumerate((os.getpid(), holder.pid), start=1):
        for step in (
            "ip link set dev lo up",
            f"ip address add 10.0.0.{number}/24 dev {_LINK}",
            f"ip link set dev {_LINK} up",
            f"tc qdisc add dev {_LINK} root tbf rate {GIGABITS}gbit burst 1mb limit 64mb",
        ):
            subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", *step.split()], check=True)
    return holder.pid


def _enter_host(second_host: int, rank: int) -> None:
    if rank >= CLUSTER.ranks_per_node:
        with open(f"/proc/{second_host}/ns/net", "rb") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):  # os.setns needs Python 3.12
                raise OSError(ctypes.get_errno(), "could not enter the second host's namespace")


def _link_bytes() -> int:
    """What the kernel has counted in both directions, headers included."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    counters = next(line.split(":")[1].split() for line in lines if line.strip().startswith(f"{_LINK}:"))
    return int(counters[0]) + int(counters[8])


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
