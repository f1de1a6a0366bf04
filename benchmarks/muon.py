"""A whole training step with Muon and AdamW, against torch's under DDP and ZeroRedundancyOptimizer: time and memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import trainers
from .common import Job, Report, interleave, parse_arguments, require_agreement
from .gpt2 import GPT2, TINY, Shape
from .step import LOSS_TOLERANCE, OURS
from .trainers import LR, StockLoop

DDP = "DDP with torch's Muon and fused AdamW"
ZERO = "ZeroRedundancyOptimizer around both"
ADAMW = "Our AdamW alone"
MUON = {"weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}


def divide(model: nn.Module) -> tuple[list[Tensor], list[dict[str, object]]]:
    """Muon's matrices and AdamW's groups, for a GPT whose head is its embedding."""
    hidden = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    rest = [param for param in model.parameters() if all(param is not matrix for matrix in hidden)]
    decays = {2: 0.1, 1: 0.0}
    return hidden, [{"params": [p for p in rest if p.ndim == ndim], "weight_decay": decays[ndim]} for ndim in decays]


def give_torch_our_precision(device: torch.device) -> None:
    """On a CPU without bf16 instructions we multiply in fp32, and round each product. Make torch's Muon do so too.

    Its own bf16 products take tens of times as long there, which has nothing to do with sharding.
    """
    from fused_dist_adam.kernels.newton_schulz import has_bf16_products

    def rounded(values: Tensor) -> Tensor:
        return values.copy_(values.bfloat16())

    def orthogonalize(grad: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
        (a, b, c), is_tall = coefficients, grad.shape[0] > grad.shape[1]
        x = grad.to(torch.bfloat16, copy=True)
        x = x.div_(x.norm().clamp(min=eps)).float()
        x = x.T if is_tall else x
        for _ in range(steps):
            gram = rounded(x @ x.T)
            x = rounded(torch.addmm(x, rounded(torch.addmm(gram, gram, gram, beta=b, alpha=c)), x, beta=a))
        return x.T if is_tall else x

    if not has_bf16_products(device):
        namespace = torch.optim.Muon.__init__.__globals__
        assert "_zeropower_via_newtonschulz" in namespace
        namespace["_zeropower_via_newtonschulz"] = orthogonalize


def ours(model: GPT2) -> trainers.Step:
    from fused_dist_adam import MuonAdamW

    return StockLoop(model, MuonAdamW(model, lr=LR, head=model.tokens))


def ddp(model: GPT2) -> trainers.Step:
    give_torch_our_precision(model.tokens.weight.device)
    wrapper, (hidden, rest) = DistributedDataParallel(model, gradient_as_bucket_view=True), divide(model)
    return StockLoop(wrapper, torch.optim.Muon(hidden, lr=LR, **MUON), torch.optim.AdamW(rest, lr=LR, fused=True))


def zero_redundancy(model: GPT2) -> trainers.Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    give_torch_our_precision(model.tokens.weight.device)
    wrapper, (hidden, rest) = DistributedDataParallel(model, gradient_as_bucket_view=True), divide(model)
    sharded = functools.partial(ZeroRedundancyOptimizer, parameters_as_bucket_view=True, lr=LR)
    return StockLoop(wrapper, sharded(hidden, torch.optim.Muon, **MUON), sharded(rest, torch.optim.AdamW, fused=True))


def run(device: str, tiny: bool) -> list[Report]:
    on_cpu = device == "cpu"
    shape = TINY if tiny else Shape(8, 704, 8192) if on_cpu else Shape(12, 768, 16384)
    ranks, tokens = (2, 32) if on_cpu else (torch.cuda.device_count(), 2048)
    rounds = 2 if tiny else 9 if on_cpu else 21
    contestants = {OURS: ours, DDP: ddp, ZERO: zero_redundancy, ADAMW: trainers.ours}
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                Job(trainers.Trainer, each, shape, device, ranks=ranks, device=device, fresh=not tiny)
            )
            for name, each in contestants.items()
        }
        steps = {name: functools.partial(job.slowest, "step", tokens) for name, job in jobs.items()}
        timings = interleave(steps, rounds, warmup=2)
        losses = {name: job.call("losses") for name, job in jobs.items() if name != ADAMW}
        require_agreement("losses", losses, LOSS_TOLERANCE)
        peaks = {name: max(job.call("peak_bytes")) for name, job in jobs.items()}
    rows = [
        {
            "Contestant": name,
            "ms": timings[name],
            "Time over ours": timings[name].median / timings[OURS].median,
            "Peak MB a rank": round(peak / 1e6),
            "Peak over ours": peak / peaks[OURS],
        }
        for name, peak in peaks.items()
    ]
    caption = f"{shape}, fp32, {ranks} ranks of one {'thread' if on_cpu else 'GPU'}, {tokens:,} tokens a rank"
    return [Report("muon-step", f"{caption}, {rounds} rounds.", rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
