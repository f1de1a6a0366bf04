"""Runs checks on a process for each rank. A check takes a device and a backend's name, and raises if it fails."""

import dataclasses
import itertools
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.gpu.stage import Findings
from fused_dist_adam import DistributedFusedAdam


@dataclasses.dataclass(frozen=True)
class Ranks:
    cards: list[int]  # the card of each rank
    group: str | None = None  # the process group's backend
    select_device: bool = True
    pose_as_hosts: bool = False  # NCCL refuses two ranks on one card, unless it takes them to be on different hosts

    def run(self, checks, machine, seconds=None):
        """Run every check with every backend. Raise if one fails on any rank, or if they outlast `seconds`."""
        with tempfile.TemporaryDirectory() as folder:
            # Pickled here, so that a rehearsal's forks notice what could not be sent to a spawned process.
            arguments = pickle.dumps((self, checks, machine)), f"file://{folder}/store"
            method = "fork" if machine.rehearsal else "spawn"
            ranks = torch.multiprocessing.start_processes(
                _run_rank, arguments, len(self.cards), join=False, start_method=method
            )
            start = time.monotonic()
            try:
                while not ranks.join(timeout=1):
                    if seconds and time.monotonic() - start > seconds:
                        raise TimeoutError(f"still running after {seconds} s")
            finally:
                for process in ranks.processes:
                    process.kill()
        where = f"{len(self.cards)} {self._backend(machine)} ranks" if self.group else "one process"
        if self.group and len(self.cards) == 1:
            where = f"one {self._backend(machine)} rank, so no traffic"
        return Findings(f"checks: {len(checks)}; backends: {', '.join(machine.backends)}; {where}")

    def _backend(self, machine):
        return "gloo" if self.group and machine.rehearsal else self.group

    def _join(self, rank, machine, store):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if self.group == "nccl" and machine.rehearsal:
            os.environ["FUSED_DIST_ADAM_TRANSPORT"] = "native"  # the code that NCCL runs
        if self.pose_as_hosts:
            os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1")
        dist.init_process_group(self._backend(machine), store, timedelta(seconds=60), len(self.cards), rank)
        DistributedFusedAdam._always_shard = True  # or a single GPU would never see buckets


def _run_rank(rank, pickled, store):
    ranks, checks, machine = pickle.loads(pickled)
    device = torch.device("cpu") if machine.rehearsal else torch.device("cuda", ranks.cards[rank])
    torch.set_num_threads(1)
    if device.type == "cuda" and ranks.select_device:
        torch.cuda.set_device(device)
    if ranks.group:
        ranks._join(rank, machine, store)
    failed = []
    for backend, check in itertools.product(machine.backends, checks):
        name = f"{check.__name__} ({backend})"
        if rank == 0:
            print(name, flush=True)
        try:
            check(device, backend)
        except Exception as error:
            traceback.print_exc()
            failed.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:120]}")
            if len(ranks.cards) > 1:  # the ranks are out of step
                break
    if failed:
        raise AssertionError("; ".join(failed))
    if ranks.group:
        dist.destroy_process_group()
