"""Two hosts on one machine, joined by a link whose rate can be limited and whose bytes the kernel counts.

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .common import Job, Report, fork_jobs_directly

_LINK = "link0"


def on_two_hosts(module: str, device: str, tiny: bool) -> Report:
    """Call `measure(link, tiny)` of that module of this package, in a new process on the first host."""
    if device != "cpu":
        sys.exit("FAILED: this benchmark runs on the CPU only, since NCCL would not use the link between the hosts")
    code = f"from {__package__} import network, {module}; network._on_first_host({module}.measure, {tiny})"
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", code]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
    return pickle.loads(output)


class Link:
    """The link as the first host sees it. It starts without a limit."""

    def __init__(self, second_host: int) -> None:
        self._hosts = os.getpid(), second_host  # a process in each namespace

    def job(self, *args: Any, ranks: int, fresh: bool) -> Job:
        """A `Job` with the first half of its ranks on this host, and the rest on the other."""
        prepare = functools.partial(_enter_host, self._hosts[1], ranks // 2)
        return Job(*args, ranks=ranks, env={"GLOO_SOCKET_IFNAME": _LINK}, prepare=prepare, fresh=fresh)

    @contextmanager
    def limited(self, megabits: int, burst_kb: int) -> Iterator[None]:
        """Limit each direction to that many Mbit/s. After a pause, `burst_kb` may pass at once."""
        self._on_both(f"tc qdisc add dev {_LINK} root tbf rate {megabits}mbit burst {burst_kb}kb limit 64mb")
        try:
            yield
        finally:
            self._on_both(f"tc qdisc del dev {_LINK} root")

    def bytes_during(self, function: Callable[[], object]) -> tuple[int, int]:
        """What this host receives and what it sends during the call, headers included."""
        received, sent = _counters()
        function()
        received_after, sent_after = _counters()
        return received_after - received, sent_after - sent

    def _connect(self) -> None:
        subprocess.run(
            f"ip link add name {_LINK} type veth peer name {_LINK} netns {self._hosts[1]}".split(), check=True
        )
        self._on_both("ip link set dev lo up")
        self._on_both(f"ip address add 10.0.0.{{host}}/24 dev {_LINK}")
        self._on_both(f"ip link set dev {_LINK} up")

    def _on_both(self, command: str) -> None:
        for number, pid in enumerate(self._hosts, start=1):
            subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", *command.format(host=number).split()], check=True)


def _on_first_host(measure: Callable[[Link, bool], Report], tiny: bool) -> None:
    if tiny:
        fork_jobs_directly()
    hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # keeps the second host until its input closes
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        link = Link(holder.pid)
        link._connect()
        pickle.dump(measure(link, tiny), sys.stdout.buffer)


def _enter_host(second_host: int, ranks_per_host: int, rank: int) -> None:
    if rank >= ranks_per_host:
        with open(f"/proc/{second_host}/ns/net", "rb") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):  # os.setns needs Python 3.12
                raise OSError(ctypes.get_errno(), "could not enter the second host's namespace")


def _counters() -> tuple[int, int]:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    counters = next(line.split(":")[1].split() for line in lines if line.strip().startswith(f"{_LINK}:"))
    return int(counters[0]), int(counters[8])
