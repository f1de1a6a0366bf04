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

from .common import peak_bytes, reset_peak, timed
from .gpt2 import GPT2, Shape

Step = Callable[[Tensor], Tensor]  # from tokens to loss

LR = 1e-4
MAX_NORM = 1.0
_BATCHES = 4  # few, so that the loss falls and tells optimizers apart


def ours(model: GPT2, **options: Any) -> Step:
    from fused_dist_adam import DistributedFusedAdam

    optimizer = DistributedFusedAdam(_groups(model), lr=LR, **options)
    if options.get("overlap_param_sync"):
        optimizer.attach(model)
    return StockLoop(model, optimizer)


def ddp(model: GPT2, **options: Any) -> Step:
    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
    return StockLoop(wrapper, torch.optim.AdamW(_groups(model), lr=LR, fused=True))


def zero_redundancy(model: GPT2) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        _groups(model), torch.optim.AdamW, parameters_as_bucket_view=True, lr=LR, fused=True
    )
    return StockLoop(wrapper, optimizer)


def fsdp2(model: GPT2) -> Step:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(model.tokens.weight.device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return StockLoop(model, torch.optim.AdamW(_groups(model), lr=LR, fused=True))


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
        self,
        contestant: Callable[..., Step],
        shape: Shape,
        device: str,
        options: Mapping[str, Any] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports much of torch
        self._baseline = peak_bytes(device)
        torch.manual_seed(0)
        with torch.device(device):
            self._model = GPT2(shape).to(dtype)
        if device == "cuda":  # a 16-bit model was first built in fp32, which is not the memory in question
            torch.cuda.empty_cache()
            reset_peak(device)
        self._step = contestant(self._model, **(options or {}))
        self._shape = shape
        self._device = device
        self._losses: list[float] = []

    def step(self, tokens: int) -> float:
        """Train on that many tokens a rank, and return the seconds that it took."""
        (batch,), loss = self._next_batches(tokens, 1), []
        dist.barrier()
        seconds = timed(lambda: loss.append(self._step(batch)), self._device)
        self._losses.append(loss[0].item())
        return seconds

    def steady_step(self, tokens: int, steps: int) -> float:
        """The mean seconds of that many steps in a row, after one that is not timed.

        The timed span begins as it ends, with whatever a step leaves running, so work cannot hide between two calls.
        """
        first, *batches = self._next_batches(tokens, 1 + steps)
        dist.barrier()
        losses = [self._step(first).detach()]
        seconds = timed(lambda: losses.extend(self._step(batch).detach() for batch in batches), self._device)
        self._model.state_dict()  # waits for the last gathers, which would otherwise run into another contestant's turn
        self._losses += [loss.item() for loss in losses]
        return seconds / steps

    def check_sharded_updates(self) -> None:
        """Raise unless our optimizer has taken every step, and holds only this rank's share of the moments."""
        (optimizer,) = self._step.optimizers
        counts = {int(state["step"]) for state in optimizer.state.values()}
        if max(counts) != len(self._losses):
            raise RuntimeError(f"the optimizer counted {max(counts)} of {len(self._losses)} steps")
        share = optimizer.memory_report()["moments"] / (8 * self._shape.parameters)
        if not 0.5 < share * dist.get_world_size() < 1.5:
            raise RuntimeError(f"one of {dist.get_world_size()} ranks holds {share:.0%} of the moments")

    def losses(self) -> list[float]:
        return self._losses

    def peak_bytes(self) -> int:
        return peak_bytes(self._device)

    def growth(self) -> int:
        """The peak, less what the process held before it built the model."""
        return self.peak_bytes() - self._baseline

    def _next_batches(self, tokens: int, count: int) -> list[Tensor]:
        length, batches = min(tokens, self._shape.context), []
        for step in range(len(self._losses), len(self._losses) + count):
            generator = torch.Generator().manual_seed(dist.get_rank() * _BATCHES + step % _BATCHES)
            batches.append(torch.randint(self._shape.vocabulary, (tokens // length, length + 1), generator=generator))
        return [batch.to(self._device) for batch in batches]


def _groups(model: nn.Module) -> list[dict[str, Any]]:
    return [
        {"params": [param for param in model.parameters() if param.ndim > 1], "weight_decay": 0.1},
        {"params": [param for param in model.parameters() if param.ndim == 1], "weight_decay": 0.0},
    ]


class StockLoop:
    def __init__(self, model: nn.Module, *optimizers: torch.optim.Optimizer) -> None:
        self.model, self.optimizers = model, optimizers

    def __call__(self, tokens: Tensor) -> Tensor:
        loss = self.model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss
