"""The update with 8-bit state, against our own with fp32 moments and against bitsandbytes' and torchao's AdamW8bit."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import fused_dist_adam

from .common import Report, interleave, parse_arguments, require_agreement, timed

Contestant = Callable[..., torch.optim.Optimizer]

SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1}
OURS, WIDE = "Ours, 8-bit", "Ours, fp32 moments"
PEERS = {"bitsandbytes' AdamW8bit": "bitsandbytes.optim", "torchao's AdamW8bit": "torchao.optim"}


def peer(module: str, params: list[nn.Parameter], **settings: Any) -> torch.optim.Optimizer:
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or bitsandbytes looks online for a 4-bit kernel, which Adam lacks
    return importlib.import_module(module).AdamW8bit(params, **settings)


def race(
    work: str, contestants: Mapping[str, Contestant], sizes: Sequence[int], dtype: torch.dtype, device: str, rounds: int
) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    weights = [torch.empty(size, dtype=dtype, device=device).uniform_(-0.05, 0.05) for size in sizes]
    grads = [torch.randn_like(weight) for weight in weights]
    calls = 10 if device == "cuda" else 1  # lets the host run ahead of the GPU, as it does in training
    models, optimizers = {}, {}
    for name, contestant in contestants.items():
        models[name] = [nn.Parameter(weight.clone()) for weight in weights]
        for param, grad in zip(models[name], grads, strict=True):
            param.grad = grad.clone()
        optimizers[name] = contestant(models[name], **SETTINGS)

    def seconds(optimizer: torch.optim.Optimizer) -> float:
        return timed(lambda: [optimizer.step() for _ in range(calls)], device) / calls

    timings = interleave({name: functools.partial(seconds, each) for name, each in optimizers.items()}, rounds)
    # Single weights differ by their rounding, so this compares how far each tensor went downhill.
    descents = {
        name: [
            ((w - p.detach()).float() * g.sign()).mean().item() for w, p, g in zip(weights, model, grads, strict=True)
        ]
        for name, model in models.items()
    }
    require_agreement("mean updates", descents, descents[WIDE][0] / 10)
    return [
        {"Work": work, "Contestant": name, "ms": timing, "Time over 8-bit": timing.median / timings[OURS].median}
        for name, timing in timings.items()
    ]


def run(device: str, tiny: bool, backends: Sequence[str] = ()) -> list[Report]:
    backends = backends or (["cpu"] if device == "cpu" else ["triton"] if torch.version.hip else ["triton", "cuda"])
    peers = {name: functools.partial(peer, module) for name, module in PEERS.items() if device == "cpu" and not tiny}
    sizes = [5000] * 2 if tiny else [1_024_000] * (63 if device == "cpu" else 125)  # torchao needs multiples of 256
    rounds, rows = 2 if tiny else 9 if device == "cpu" else 21, []
    for backend in backends:
        ours = {OURS: fused_dist_adam.AdamW8bit, WIDE: fused_dist_adam.AdamW}
        contestants = {name: functools.partial(kind, backend=backend) for name, kind in ours.items()} | peers
        for name, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
            rows += race(
                f"{sum(sizes) / 1e6:.1f}M {name}, {backend} backend", contestants, sizes, dtype, device, rounds
            )
    where = f"on {torch.get_num_threads()} threads" if device == "cpu" else "on one GPU"
    return [Report("low_bit", f"One process {where}, {rounds} rounds.", rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
