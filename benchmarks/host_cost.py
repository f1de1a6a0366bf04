"""What a step costs the host, on the code path that NCCL takes. On a GPU this is time in which the device can starve.

The model has Llama-3-8B's 291 tensors with each dimension divided by 128, so arithmetic is nearly free. Bucket sizes
are divided by 128 squared, so their number is that of the real model.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fused_dist_adam
from fused_dist_adam.comm.transport import native

from .common import Job, Report, Timing, parse_arguments, require_agreement

FLOOR, OURS, DDP = "floor", "ours", "ddp"
_LAYER = [(32, 32), (8, 32), (8, 32), (32, 32), (112, 32), (112, 32), (32, 112), (32,), (32,)]
_SHRINK = 128**2
_DDP_BUCKET_MB = 50  # as many buckets for these fp32 tensors as its default of 25 gives a bf16 model
_BUCKET_MB = {"The defaults, so only a few": None, "As many as the 8B model has at 256 MiB": 256}


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        shapes = [(1002, 32), *_LAYER * layers, (32,), (1002, 32)]
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.listed = list(self.weights)  # a ParameterList is slow to walk

    def forward(self) -> Tensor:
        total = torch.zeros(())
        for weight in self.listed:
            total = total + weight.mean()
        return total


class Subject:
    """One rank, which holds all the contestants."""

    def __init__(self, layers: int, bucket_mb: float | None) -> None:
        native.COALESCING_BACKENDS.add("gloo")  # as on NCCL; a rare crash of gloo's costs only this run
        self._models = {}
        for name in (FLOOR, OURS, DDP):
            torch.manual_seed(0)
            self._models[name] = Model(layers)
        self._steps = {name: _contestant(name, model, bucket_mb) for name, model in self._models.items()}

    def rounds(self, count: int) -> list[dict[str, float]]:
        """Each contestant's seconds in each round."""
        return [{name: _thread_seconds(step) for name, step in self._steps.items()} for _ in range(count)]

    def check(self) -> None:
        weights = {name: nn.utils.parameters_to_vector(self._models[name].listed).detach() for name in (DDP, OURS)}
        require_agreement("weights", weights, 1e-4)


def _contestant(name: str, model: Model, bucket_mb: float | None) -> Callable[[], None]:
    params = model.listed
    groups = [{"params": [p for p in params if p.ndim > 1]}, {"params": [p for p in params if p.ndim == 1]}]

    def forward_and_backward() -> None:
        model().backward()
        for param in params:
            param.grad = None

    if name == FLOOR:
        return forward_and_backward
    if name == DDP:
        cap = bucket_mb and _DDP_BUCKET_MB / _SHRINK
        forward = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=cap)
        optimizer = torch.optim.AdamW(groups, fused=True)
    else:
        forward, optimizer = model, fused_dist_adam.AdamW(groups, bucket_cap_mb=bucket_mb and bucket_mb / _SHRINK)

    def step() -> None:
        forward().backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)  # as on a GPU
        optimizer.step()
        optimizer.zero_grad()

    return step


def _thread_seconds(step: Callable[[], None]) -> float:
    """The processor time of this thread alone, which leaves out gloo's threads and the waits for the other rank."""
    dist.barrier()
    start = time.thread_time()
    step()
    return time.thread_time() - start


def rows(tiny: bool) -> list[dict[str, Any]]:
    layers, warmup, rounds = (1, 1, 2) if tiny else (32, 5, 20)
    found = []
    for buckets, bucket_mb in _BUCKET_MB.items():
        with Job(Subject, layers, bucket_mb, env={"FUSED_DIST_ADAM_TRANSPORT": "native"}, fresh=not tiny) as job:
            seconds = job.call("rounds", warmup + rounds)[0][warmup:]
            job.call("check")
        ours, ddp = (Timing.of([one[name] - one[FLOOR] for one in seconds]) for name in (OURS, DDP))
        found.append({"Buckets": buckets, "Ours, ms": ours, "DDP, ms": ddp, "Ours over DDP": ours.median / ddp.median})
    return found


def run(device: str, tiny: bool) -> list[Report]:
    if device != "cpu":
        sys.exit("FAILED: this benchmark runs on the CPU only, since on a GPU backward has a thread of its own")
    size = "12 small tensors" if tiny else "291 small tensors, 20 rounds"
    return [Report("host-cost", f"{size}, fp32, 2 ranks of one thread.", rows(tiny)).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
