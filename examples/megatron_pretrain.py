"""Megatron's `pretrain()` on a GPT and made-up tokens, with one line that swaps the optimizer.

It needs megatron-core 0.19 or later, and takes all of Megatron's flags:

    torchrun --nproc-per-node 8 examples/megatron_pretrain.py --distributed-size 4 \\
        --num-layers 4 --hidden-size 256 --num-attention-heads 8 --seq-length 128 --max-position-embeddings 128 \\
        --micro-batch-size 2 --global-batch-size 32 --train-iters 100 --lr 1e-3 --eval-iters 0 --eval-interval 1000 \\
        --tokenizer-type NullTokenizer --vocab-size 1024 --bf16 --use-distributed-optimizer \\
        --overlap-grad-reduce --overlap-param-gather
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, global_vars, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from torch import Tensor

import fused_dist_adam.integrations.megatron


class Counting(torch.utils.data.Dataset[Tensor]):
    """Sequences that count upwards from anywhere."""

    def __init__(self, samples: int) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> Tensor:
        return (torch.arange(get_args().seq_length + 1) + 7 * index) % get_args().vocab_size


def datasets(samples: Sequence[int], vp_stage: int | None = None) -> tuple[Counting, None, None]:
    return Counting(samples[0]), None, None


datasets.is_distributed = True  # every rank reads its own batches


def loss_and_report(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    loss = losses.mean()
    return loss, {"lm loss": loss.detach().clone()}


def forward_step(batches: Iterator[Tensor], model: torch.nn.Module) -> tuple[Tensor, Any]:
    tokens = next(batches).cuda()
    positions = torch.arange(tokens.shape[1] - 1, device=tokens.device)
    future = (positions > positions[:, None])[None, None]
    return model(tokens[:, :-1], positions[None], future, labels=tokens[:, 1:]), loss_and_report


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--distributed-size", type=int, help="data-parallel ranks that share one copy of the state")
    return parser


def main() -> None:
    args = parse_and_validate_args(extra_args_provider=add_flags)
    fused_dist_adam.integrations.megatron.enable(distributed_size=args.distributed_size)
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    if hasattr(global_vars, "set_run_config"):  # from 0.21, Megatron leaves this to the script
        global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
