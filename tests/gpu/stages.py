"""The stages of the suite. Each runs in processes of its own, since a CUDA error spoils the process that meets it."""

import dataclasses
import functools
import itertools
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from fused_dist_adam import DistributedFusedAdam
from fused_dist_adam.kernels import select_backend

from . import kernels, training
from .variants import MAIN, OTHERS


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    checks: list[Callable]  # each takes a device and a backend's name
    devices: list[torch.device]  # one for each rank
    group: str | None = None  # the process group's backend
    select_device: bool = True


def update_kernel(device, name):
    cases = [*kernels.EDGES, kernels.Case(1_000_003 if device.type == "cuda" else 10_003)]
    for precision in MAIN + OTHERS:
        backend = select_backend(name, device, [precision])
        kernels.assert_same_bits(*(kernels.check_update(backend, device, precision, cases) for _ in range(2)))


def norm_kernel(device, name):
    backend = select_backend(name, device, MAIN[:1])
    long = 20_000_003 if device.type == "cuda" else 50_003  # more chunks than one pass of the second kernel adds up
    first, second = (kernels.check_norm(backend, device, long) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def huge_tensor(device, name):
    """It takes 16 GiB of GPU memory."""
    numel = (2**31 if device.type == "cuda" else 2**15) + 5000
    kernels.check_far_end(select_backend(name, device, MAIN[:1]), device, numel)


def plan(devices):
    """`devices` are the GPUs present, or the CPU for a rehearsal."""
    first, on_gpu = devices[0], devices[0].type == "cuda"
    grouped = training.ANYWHERE + training.IN_A_GROUP
    native = "nccl" if on_gpu else "gloo"
    stages = [
        # On the last GPU while the first is current, so that a launch which follows the current device fails.
        Stage("kernels", [update_kernel, norm_kernel, huge_tensor], devices[-1:], select_device=False),
        Stage("no process group", training.ANYWHERE + training.WITHOUT_GLOO, [first]),
        Stage("a rank for each device", grouped + training.WITHOUT_GLOO, devices, native),
        Stage("ranks sharing a device", grouped + training.WITH_PEERS, [first] * (4 if on_gpu else 2), "gloo"),
    ]
    if len(devices) > 1:
        stages.append(Stage("without set_device", [training.fp32], devices, native, select_device=False))
    return stages


def run(stage, backends, seconds):
    """Raise if a check fails on any rank, or if the stage outlasts `seconds`."""
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(_run_rank, stage=stage, backends=backends, store=f"file://{folder}/store")
        torch.multiprocessing.set_forkserver_preload(["torch._dynamo"])
        method = "spawn" if stage.devices[0].type == "cuda" else "forkserver"  # which saves a rehearsal the imports
        ranks = torch.multiprocessing.start_processes(work, nprocs=len(stage.devices), join=False, start_method=method)
        deadline = time.monotonic() + seconds
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"still running after {seconds:.0f} s")
        finally:
            for process in ranks.processes:
                process.kill()


def _run_rank(rank, stage, backends, store):
    device = stage.devices[rank]
    torch.set_num_threads(1)
    if device.type == "cuda" and stage.select_device:
        torch.cuda.set_device(device)
    if stage.group:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        size = len(stage.devices)
        dist.init_process_group(stage.group, store, timedelta(seconds=60), world_size=size, rank=rank)
        DistributedFusedAdam._always_shard = True  # or a single GPU would never see buckets
    failed = []
    for backend, check in itertools.product(backends, stage.checks):
        if rank == 0:
            print(f"  {backend}: {check.__name__}", flush=True)
        try:
            check(device, backend)
        except Exception:
            if len(stage.devices) > 1:  # the ranks are out of step
                raise
            traceback.print_exc()
            failed.append(f"{backend}: {check.__name__}")
    if failed:
        raise AssertionError(", ".join(failed))
    if stage.group:
        dist.destroy_process_group()
