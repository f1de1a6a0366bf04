"""One training step of GPT-2 under each contestant. Each runs inside the ranks of a `Job`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .common import peak_bytes, timed
from .gpt2 import GPT2, Shape

Step = Callable[[Tensor], Tensor]  # from tokens to loss

LR = 1e-4
MAX_NORM = 1.0
_BATCHES = 4  # few, so that the loss falls and tells optimizers apart


def ours(model: GPT2, **options: Any) -> Step:
    from fused_dist_adam import DistributedFusedAdam

    return _stock_loop(model, DistributedFusedAdam(_groups(model), lr=LR, **options))


def ddp(model: GPT2) -> Step:
    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _stock_loop(wrapper, torch.optim.AdamW(_groups(model), lr=LR, fused=True))


def zero_redundancy(model: GPT2) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        _groups(model), torch.optim.AdamW, parameters_as_bucket_view=True, lr=LR, fused=True
    )
    return _stock_loop(wrapper, optimizer)


def fsdp2(model: GPT2) -> Step:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(model.tokens.weight.device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return _stock_loop(model, torch.optim.AdamW(_groups(model), lr=LR, fused=True))


def deepspeed_zero2(model: GPT2) -> Step:
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # it compiles its kernels with ninja
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_NORM,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7},
    }
    optimizer = torch.optim.AdamW(_groups(model), lr=LR, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)

    def step(tokens: Tensor) -> Tensor:
        loss = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def no_optimizer(model: GPT2) -> Step:
    def step(tokens: Tensor) -> Tensor:
        loss = model(tokens)
        loss.backward()
        model.zero_grad()
        return loss

    return step


class Trainer:
    def __init__(
        self, contestant: Callable[..., Step], shape: Shape, device: str, options: Mapping[str, Any] | None = None
    ) -> None:
        torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports much of torch
        self._baseline = peak_bytes(device)
        torch.manual_seed(0)
        self._step = contestant(GPT2(shape).to(device), **(options or {}))
        self._shape = shape
        self._device = device
        self._losses: list[float] = []

    def step(self, tokens: int) -> float:
        """Train on that many tokens a rank, and return the seconds that it took."""
        length = min(tokens, self._shape.context)
        generator = torch.Generator().manual_seed(dist.get_rank() * _BATCHES + len(self._losses) % _BATCHES)
        batch = torch.randint(self._shape.vocabulary, (tokens // length, length + 1), generator=generator)
        batch, loss = batch.to(self._device), []
        dist.barrier()
        seconds = timed(lambda: loss.append(self._step(batch)), self._device)
        self._losses.append(loss[0].item())
        return seconds

    def losses(self) -> list[float]:
        return self._losses

    def peak_bytes(self) -> int:
        return peak_bytes(self._device)

    def growth(self) -> int:
        """The peak, less what the process held before it built the model."""
        return self.peak_bytes() - self._baseline


def _groups(model: nn.Module) -> list[dict[str, Any]]:
    return [
        {"params": [param for param in model.parameters() if param.ndim > 1], "weight_decay": 0.1},
        {"params": [param for param in model.parameters() if param.ndim == 1], "weight_decay": 0.0},
    ]


def _stock_loop(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    def step(tokens: Tensor) -> Tensor:
        loss = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step
