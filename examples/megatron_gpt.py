"""A training loop of your own on Megatron's GPTModel, with tensor parallelism and a checkpoint.

    torchrun --nproc-per-node 8 examples/megatron_gpt.py --tensor-parallel 2 --distributed-size 2 --checkpoint gpt

Run it again, with any other sizes, and it resumes.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from fused_dist_adam.integrations.megatron import get_megatron_optimizer

VOCABULARY, SEQUENCE, MICROBATCH, MICROBATCHES = 64, 16, 4, 2


def build_model(tensor_parallel: int) -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor_parallel,
        finalize_model_grads_func=finalize_model_grads,
    )
    module = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, SEQUENCE).to(torch.cuda.current_device())
    overlapped = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    model = DistributedDataParallel(config, overlapped, module)
    config.no_sync_func = model.no_sync
    return model


def counting(seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(VOCABULARY, (MICROBATCH, 1), generator=generator)
        yield ((starts + torch.arange(SEQUENCE + 1)) % VOCABULARY).cuda()


def forward_step(batches: Iterator[Tensor], model: torch.nn.Module) -> tuple[Tensor, Any]:
    tokens = next(batches)
    positions = torch.arange(SEQUENCE, device=tokens.device)
    future = (positions > positions[:, None])[None, None]
    losses = model(tokens[:, :-1], positions[None], future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def sharded_state(model: Any, optimizer: Any, is_loading: bool) -> dict[str, Any]:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    weights = model.module.sharded_state_dict(metadata=metadata)
    return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, is_loading, metadata=metadata)}


def train(args: argparse.Namespace) -> None:
    parallel_state.initialize_model_parallel(args.tensor_parallel)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    model = build_model(args.tensor_parallel)
    config = OptimizerConfig(lr=1e-2, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, [model], distributed_size=args.distributed_size)
    model.config.grad_scale_func = optimizer.scale_loss

    if args.checkpoint and dist_checkpointing.check_is_distributed_checkpoint(args.checkpoint):
        state = dist_checkpointing.load(sharded_state(model, optimizer, is_loading=True), args.checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    batches = counting(seed=parallel_state.get_data_parallel_rank())
    for step in range(args.steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batches,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=MICROBATCH,
        )
        _, norm, _ = optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {reports[0]['loss']:.3f}, gradient norm {norm:.3f}")

    if args.checkpoint:
        model.start_param_sync(force_sync=True)  # the overlapped gather would only run in the next forward pass
        Path(args.checkpoint).mkdir(exist_ok=True)
        dist_checkpointing.save(sharded_state(model, optimizer, is_loading=False), args.checkpoint)


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--distributed-size", type=int, help="data-parallel ranks that share one copy of the state")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", help="a folder to resume from, if it exists, and to save to")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    args = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("Megatron needs GPUs")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    train(args)
    dist.destroy_process_group()
