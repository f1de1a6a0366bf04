"""The stages of `make test-gpu`, the most valuable first. docs/gpu.md says how to run them.

Each has its own processes and a time limit, after which the next one begins. Those in bench-gpu are marked "speed".

    kernels-*           Each backend agrees with float64, and repeats bitwise
    no-group, nccl      Training agrees with torch's AdamW: in one process, and with a rank for each card
    update              Speed. Targets: 90% of a device copy's bandwidth, and ahead of torch's operations
    low-bit             8-bit state has the reference backend's bits
    low-bit-update      Speed. Target: ahead of our own update with fp32 moments
    sharded-step        Speed. One rank of 8 in torch's `fake` group: real kernels, but no traffic and no real weights
    muon, muon-step     Muon agrees with torch's; its speed
    ddp-parity, step    On two cards, gradients agree with DDP's; speed against DDP, ZeroRedundancyOptimizer and FSDP2
    replicas            On four cards, replicas whose ranks skip different layers neither hang nor drift
    gloo                Four gloo ranks on one card
    offload, -nccl      Offloading frees the memory, and gives the same bits with each stream held up in turn
    streams             Uploads, pinned pages and gradients outlast their use on another stream
    interop             cuDNN's LSTM, and a weight sent by CUDA IPC
    huge-tensor         All kernels past 2^31 elements
    no-set-device       Ranks that never call `torch.cuda.set_device`
    sharded-step-nccl   Speed. `sharded-step` with real peers
    nccl-one-card       Two ranks on one card, which NCCL allows only if each has its own NCCL_HOSTID. An experiment
"""

import contextlib
import dataclasses
import functools

import torch
import torch.distributed as dist

from benchmarks.gpu import speed
from benchmarks.gpu.stage import CannotRun, Stage
from fused_dist_adam.kernels import select_backend
from fused_dist_adam.kernels.torch_backend import TorchBackend

from . import interop, kernels, low_bit, muon, offload, parity, streams, training
from .ranks import Ranks
from .variants import CODED, MAIN, MUON, OTHERS

GROUPED = training.ANYWHERE + training.IN_A_GROUP


def update_kernel(device, name):
    cases = [*kernels.EDGES, kernels.Case(1_000_003 if device.type == "cuda" else 10_003)]
    for precision in MAIN + OTHERS + MUON:
        backend = select_backend(name, device, [precision])
        kernels.assert_same_bits(*(kernels.check_update(backend, device, precision, cases) for _ in range(2)))


def low_bit_kernel(device, name):
    cases = [*kernels.EDGES, kernels.Case(1_000_003 if device.type == "cuda" else 10_003)]
    for precision in CODED:
        ours = kernels.check_update(select_backend(name, device, [precision]), device, precision, cases)
        kernels.assert_same_bits(ours, kernels.check_update(TorchBackend(), torch.device("cpu"), precision, cases))


def norm_kernel(device, name):
    backend = select_backend(name, device, MAIN[:1])
    long = 20_000_003 if device.type == "cuda" else 50_003  # more chunks than one pass of the second kernel adds up
    first, second = (kernels.check_norm(backend, device, long) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def sum_kernel(device, name):
    backend, is_gpu = select_backend(name, device, MAIN[:1]), device.type == "cuda"
    kernels.check_sum(backend, device)
    kernels.check_sum(backend, device, [(16, 5, 200_000 if is_gpu else 4160)])
    parts, out = torch.zeros(3, 64, dtype=torch.bfloat16, device=device), torch.zeros(64, device=device)
    torch.get_device_module(device).synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)) if is_gpu else contextlib.nullcontext():
        replay = training._captured(device, lambda: backend.prepare_sum(parts, 2, out)())
        for value in (1, 2):
            parts.fill_(value)
            with training._host_may_not_wait(device):
                replay()
            assert (out == 3 * value).all()


def huge_tensor(device, name):
    """It takes 16 GiB of GPU memory."""
    numel = (2**31 if device.type == "cuda" else 2**15) + 5000
    backend = select_backend(name, device, MAIN[:1])
    kernels.check_far_end(backend, device, numel)
    kernels.check_far_end_of_sum(backend, device, numel)


def bare_all_reduce(device, name):
    """It runs none of our code."""
    ones = torch.ones(1024, device=device)
    dist.all_reduce(ones)
    assert (ones == dist.get_world_size()).all()


def _kernels_of(backend, ranks, machine):
    return ranks.run(
        [update_kernel, low_bit_kernel, norm_kernel, sum_kernel], dataclasses.replace(machine, backends=(backend,))
    )


def nccl_on_one_card(machine):
    ranks = Ranks([0, 0], "nccl", pose_as_hosts=True)
    try:
        ranks.run([bare_all_reduce], machine, seconds=45)
    except Exception as error:
        cause = str(error).strip().splitlines()[-1]
        raise CannotRun(f"NCCL itself does not run two ranks on one card here: {cause}") from error
    return ranks.run(
        GROUPED + parity.WITH_DDP + training.WITH_PEERS + [training.no_host_sync, training.host_runs_ahead], machine
    )


def plan(machine):
    def stage(name, ranks, checks, seconds=180, **needs):
        return Stage(name, functools.partial(ranks.run, checks), seconds, **needs)

    every_card = list(range(machine.ranks))
    # On the last GPU while the first is current, so that a launch which follows the current device fails.
    last_card = Ranks(every_card[-1:], select_device=False)
    shared_card = Ranks([0] * (2 if machine.rehearsal else 4), "gloo")
    return [
        *(
            Stage(f"kernels-{name}", functools.partial(_kernels_of, name, last_card), 180, backend=name)
            for name in machine.backends
        ),
        stage("no-group", Ranks([0]), training.ANYWHERE + training.WITHOUT_GLOO),
        stage("nccl", Ranks(every_card, "nccl"), GROUPED + training.WITHOUT_GLOO),
        speed.BANDWIDTH,
        stage("low-bit", Ranks(every_card, "nccl"), low_bit.CHECKS, 120),
        speed.LOW_BIT,
        speed.SHARDED_STEP,
        stage("muon", Ranks(every_card, "nccl"), muon.CHECKS, 120),
        speed.MUON,
        stage("ddp-parity", Ranks(every_card, "nccl"), parity.WITH_DDP + training.WITH_PEERS, 120, cards=2),
        speed.PEERS,
        stage("replicas", Ranks([0, 1, 2, 3], "nccl"), parity.WITH_REPLICAS, 120, cards=4),
        stage("gloo", shared_card, GROUPED + parity.WITH_DDP + training.WITH_PEERS, gigabytes=8),
        stage("offload", Ranks([0]), offload.CHECKS + offload.IN_ONE_PROCESS),
        stage("offload-nccl", Ranks(every_card, "nccl"), offload.CHECKS),
        stage("streams", Ranks([0]), streams.CHECKS, 60),
        stage("interop", Ranks([0], "nccl"), interop.CHECKS),
        stage("huge-tensor", last_card, [huge_tensor], 120, gigabytes=19),
        stage("no-set-device", Ranks(every_card, "nccl", select_device=False), [training.fp32], 120, cards=2),
        speed.SHARDED_STEP_ON_NCCL,
        Stage("nccl-one-card", nccl_on_one_card, 180),
    ]
