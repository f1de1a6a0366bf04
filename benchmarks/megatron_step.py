"""A training step of Megatron's GPTModel, with Megatron's DistributedOptimizer and with our plugin.

On the CPU, Megatron runs under the patches in tests/integrations/megatron/on_cpu.py, so start it from the repository.
"""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .common import Job, Report, Timing, interleave, parse_arguments, peak_bytes, require_agreement, timed

OURS = "Our plugin"
THEIRS = "Megatron's DistributedOptimizer"
VOCABULARY = 8192
WARMUP = 2


class Trainer:
    """One rank. The gather is not overlapped, so that the optimizer's time includes it."""

    def __init__(self, contestant: str, layers: int, width: int, tokens: int, dtype: torch.dtype, device: str) -> None:
        if device == "cpu":
            from tests.integrations.megatron import on_cpu

            on_cpu.install()
        from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.pipeline_parallel import get_forward_backward_func
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.module import Float16Module

        from fused_dist_adam.integrations import megatron as plugin

        parallel_state.initialize_model_parallel()
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        precision = {"bf16": dtype == torch.bfloat16, "params_dtype": dtype}
        config = TransformerConfig(
            num_layers=layers,
            hidden_size=width,
            num_attention_heads=8,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            finalize_model_grads_func=distributed.finalize_model_grads,
            **precision,
        )
        module = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, tokens).to(device)
        ddp_config = distributed.DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True, grad_reduce_in_fp32=True
        )
        module = Float16Module(config, module) if config.bf16 else module
        self._model = distributed.DistributedDataParallel(config, ddp_config, module)
        self._optimizer = (plugin if contestant == OURS else optimizer).get_megatron_optimizer(
            optimizer.OptimizerConfig(lr=1e-4, use_distributed_optimizer=True, **precision), [self._model]
        )
        if contestant != OURS and isinstance(self._optimizer.optimizer, torch.optim.AdamW):
            for group in self._optimizer.optimizer.param_groups:  # without Apex or Transformer Engine it is unfused
                group["fused"] = True
        generator = torch.Generator().manual_seed(dist.get_rank())
        self._tokens = torch.randint(VOCABULARY, (1, tokens + 1), generator=generator).to(device)
        self._schedule = get_forward_backward_func()
        self._device = device
        self._losses: list[float] = []
        self._updates: list[float] = []

    def step(self) -> float:
        passes = timed(self._forward_and_backward, self._device)
        self._updates.append(timed(self._optimizer.step, self._device))
        return passes + self._updates[-1]

    def losses(self) -> list[float]:
        return self._losses

    def updates(self) -> list[float]:
        return self._updates[WARMUP:]

    def parameters(self) -> int:
        return sum(param.numel() for param in self._model.parameters())

    def inner_optimizer(self) -> str:
        kind = type(self._optimizer.optimizer)
        fused = "fused " if self._optimizer.optimizer.param_groups[0].get("fused") else ""
        return f"{kind.__module__.split('.')[0]}'s {fused}{kind.__name__}"

    def peak_bytes(self) -> int:
        return peak_bytes(self._device)

    def _forward_and_backward(self) -> None:
        self._model.zero_grad_buffer()
        self._optimizer.zero_grad()
        self._losses += self._schedule(
            forward_step_func=_forward,
            data_iterator=iter([self._tokens]),
            model=self._model,
            num_microbatches=1,
            seq_length=self._tokens.shape[1] - 1,
            micro_batch_size=1,
        )


def _forward(batches: Iterator[Tensor], model: torch.nn.Module) -> tuple[Tensor, Any]:
    tokens = next(batches)
    positions = torch.arange(tokens.shape[1] - 1, device=tokens.device)
    future = (positions > positions[:, None])[None, None]
    losses = model(tokens[:, :-1], positions[None], future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), losses.mean().item())


def compare(device: str, tiny: bool, dtype: torch.dtype) -> Report:
    on_cpu = device == "cpu"
    layers, width, tokens = (1, 32, 8) if tiny else (6, 640, 32) if on_cpu else (12, 1024, 512)
    ranks, rounds = 2 if on_cpu else torch.cuda.device_count(), 2 if tiny else 13
    env = {"TORCHDYNAMO_DISABLE": "1"} if on_cpu else {}

    def seconds(job: Job) -> float:
        return max(job.call("step"))

    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                Job(Trainer, name, layers, width, tokens, dtype, device, ranks=ranks, device=device, env=env)
            )
            for name in (OURS, THEIRS)
        }
        steps = interleave({name: functools.partial(seconds, job) for name, job in jobs.items()}, rounds, WARMUP)
        losses = {name: job.call("losses") for name, job in jobs.items()}
        require_agreement("losses", losses, 5e-3 if dtype == torch.float32 else 5e-2)
        rows = [
            {
                "Contestant": name,
                "Step, ms": steps[name],
                "Time over ours": steps[name].median / steps[OURS].median,
                # The rank that arrives last does not wait for the others.
                "optimizer.step(), ms": Timing.of([min(times) for times in zip(*job.call("updates"), strict=True)]),
                "Peak MB a rank": round(max(job.call("peak_bytes")) / 1e6),
            }
            for name, job in jobs.items()
        ]
        parameters, inner = jobs[THEIRS].call("parameters")[0], jobs[THEIRS].call("inner_optimizer")[0]
    kind = "fp32" if dtype == torch.float32 else "bf16"
    caption = (
        f"megatron-core {importlib.metadata.version('megatron-core')} with {inner}, a GPTModel of "
        f"{parameters / 1e6:.1f}M parameters, {kind}, {ranks} ranks of one {'thread' if on_cpu else 'GPU'}, "
        f"{tokens} tokens a rank, {rounds} rounds."
    )
    return Report(f"megatron-{kind}", caption, rows).show()


def run(device: str, tiny: bool) -> list[Report]:
    return [compare(device, tiny, dtype) for dtype in ([torch.bfloat16] if tiny else [torch.float32, torch.bfloat16])]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
