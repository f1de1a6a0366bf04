"""Megatron-Bridge's `pretrain()` on a GPT and made-up tokens, with one line that swaps the optimizer.

It takes Bridge's overrides:

    torchrun --nproc-per-node 8 examples/megatron_bridge.py optimizer.distributed_size=4 checkpoint.save=gpt
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config as bridge
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from torch import Tensor

from fused_dist_adam.integrations.megatron.bridge import enable

SEQUENCE = 8
VOCABULARY = 64


@dataclasses.dataclass
class Counting(bridge.DatasetProvider):
    """Sequences that count upwards from anywhere."""

    seq_length: int = SEQUENCE

    def build_datasets(self, context: bridge.DatasetBuildContext) -> tuple[Tensor, None, None]:
        starts = 7 * torch.arange(context.train_samples)
        return (starts[:, None] + torch.arange(self.seq_length + 1)) % VOCABULARY, None, None


def recipe() -> bridge.ConfigContainer:
    """Any of Bridge's own recipes can stand here."""
    return bridge.ConfigContainer(
        model=GPTModelProvider(
            num_layers=2,
            hidden_size=32,
            num_attention_heads=4,
            seq_length=SEQUENCE,
            vocab_size=VOCABULARY,
            transformer_layer_spec=local_layer_spec,
        ),
        train=bridge.TrainingConfig(train_iters=100, micro_batch_size=1, global_batch_size=8),
        validation=bridge.ValidationConfig(eval_iters=0, eval_interval=1000),
        optimizer=bridge.OptimizerConfig(lr=1e-2, min_lr=1e-3, clip_grad=0.5, use_distributed_optimizer=True),
        ddp=bridge.DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
        ),
        scheduler=bridge.SchedulerConfig(start_weight_decay=0.1, end_weight_decay=0.1),
        dataset=Counting(dataloader_type="single", num_workers=0),
        tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCABULARY),
        checkpoint=bridge.CheckpointConfig(save_interval=50),
        logger=bridge.LoggerConfig(log_interval=1),
        mixed_precision="bf16_mixed",
    )


def loss_and_report(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    loss = losses.mean()
    return loss, {"lm loss": loss.detach().clone()}


def forward_step(batches: Iterator[Tensor], model: torch.nn.Module) -> tuple[Tensor, Any]:
    tokens = next(batches).cuda()
    positions = torch.arange(SEQUENCE, device=tokens.device)
    future = (positions > positions[:, None])[None, None]
    return model(tokens[:, :-1], positions[None], future, labels=tokens[:, 1:]), loss_and_report


def main(overrides: Sequence[str]) -> None:
    config = recipe()
    enable(config)
    pretrain(process_config_with_overrides(config, cli_overrides=list(overrides)), forward_step)


if __name__ == "__main__":
    main(sys.argv[1:])
