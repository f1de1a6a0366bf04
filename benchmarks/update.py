"""The update alone, in one process: large fp32 tensors, bf16 with masters and clipping, and many small tensors."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fused_dist_adam

from .common import Report, interleave, parse_arguments, require_agreement, timed

Step = Callable[[], object]
Contestant = Callable[[list[nn.Parameter]], Step]

# Adam ignores the scale of a gradient far above eps, so with the usual eps the weights would not show a missed clip.
SETTINGS: dict[str, Any] = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}
TORCH = "torch's fused AdamW"
MOVER = "Only moving the same bytes"


def ours(params: list[nn.Parameter], backend: str, clip: bool) -> Step:
    optimizer = fused_dist_adam.DistributedFusedAdam(params, backend=backend, **SETTINGS)

    def clip_and_step() -> None:
        optimizer.clip_grad_norm(1.0)
        optimizer.step()

    return clip_and_step if clip else optimizer.step


def torch_fused(params: list[nn.Parameter]) -> Step:
    return torch.optim.AdamW(params, fused=True, **SETTINGS).step


def torch_with_masters(params: list[nn.Parameter]) -> Step:
    masters = [nn.Parameter(param.detach().float()) for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    update = torch_fused(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_([master.grad for master in masters], [param.grad for param in params])
        nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        update()
        torch._foreach_copy_(params, masters)

    return step


def deepspeed_cpu(params: list[nn.Parameter]) -> Step:
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # it compiles its kernel with ninja
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return DeepSpeedCPUAdam(params, **SETTINGS).step


def mover(params: list[nn.Parameter]) -> Step:
    """Adam reads four fp32 arrays and writes three. On a GPU, a device copy moves as many bytes."""
    numel = sum(param.numel() for param in params)
    if params[0].is_cuda:
        source, target = params[0].new_ones(2, numel * 7 // 2)
        return lambda: target.copy_(source)
    grads, weights, moments = torch.ones(numel), torch.ones(numel), torch.ones(2 * numel)
    return lambda: (weights.add_(grads), moments.neg_())


def race(
    work: str, contestants: Mapping[str, Contestant], sizes: Sequence[int], dtype: torch.dtype, device: str, rounds: int
) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    weights = [torch.empty(size, dtype=dtype, device=device).uniform_(-0.05, 0.05) for size in sizes]
    grads = [torch.randn_like(weight) for weight in weights]
    calls = 10 if device == "cuda" else 1  # lets the host run ahead of the GPU, as it does in training
    models, steps = {}, {}
    for name, contestant in contestants.items():
        models[name] = [nn.Parameter(weight.clone()) for weight in weights]
        for param, grad in zip(models[name], grads, strict=True):
            param.grad = grad.clone()
        steps[name] = contestant(models[name])

    def seconds(step: Step) -> float:
        return timed(lambda: [step() for _ in range(calls)], device) / calls

    timings = interleave({name: functools.partial(seconds, step) for name, step in steps.items()}, rounds)
    samples = {name: torch.cat([p.detach()[::97] for p in model]) for name, model in models.items() if name != MOVER}
    largest = samples[TORCH].abs().max().item()
    require_agreement("weights", samples, largest * (2**-7 if dtype == torch.bfloat16 else 1e-4))
    slowest_of_ours = max(timing.median for name, timing in timings.items() if name.startswith("Ours"))
    return [
        {"Work": work, "Contestant": name, "ms": timing, "Time over ours": timing.median / slowest_of_ours}
        for name, timing in timings.items()
    ]


def run(device: str, tiny: bool, backends: Sequence[str] = ()) -> list[Report]:
    backends = backends or (["cpu"] if device == "cpu" else ["triton"] if torch.version.hip else ["triton", "cuda"])
    plain, clipping = (
        {f"Ours, {backend} backend": functools.partial(ours, backend=backend, clip=clip) for backend in backends}
        for clip in (False, True)
    )
    peers = {"DeepSpeed's CPUAdam": deepspeed_cpu} if device == "cpu" and not tiny else {}
    large = [5000] * 2 if tiny else [10**6] * (64 if device == "cpu" else 128)
    small = [1000] * (4 if tiny else 4000)
    millions, rounds = f"{sum(large) / 1e6:.0f}M", 2 if tiny else 21
    races = [
        (f"{millions} fp32", {**plain, TORCH: torch_fused, **peers, MOVER: mover}, large, torch.float32),
        (f"{millions} bf16, fp32 masters, clipping", {**clipping, TORCH: torch_with_masters}, large, torch.bfloat16),
        (f"{len(small):,} tensors of 1,000", {**plain, TORCH: torch_fused}, small, torch.float32),
    ]
    rows = [row for entry in races for row in race(*entry, device, rounds)]
    where = f"on {torch.get_num_threads()} threads" if device == "cpu" else "on one GPU"
    return [Report("update", f"One process {where}, {rounds} rounds.", rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
