"""torchtitan's real trainer and its debug Llama, on CPU ranks.

It stands in for what needs a GPU, which is the attention kernel, and for the data.
"""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention.attention import VarlenInnerAttention
from torchtitan.models.llama3.flavors import build_model_config
from torchtitan.trainer import Trainer

TOKENS = 16  # in each rank's microbatch, which is one document
STEPS = 4


class NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass


class RandomTokens(BaseDataLoader):
    """Every step has the same two documents, however many data-parallel ranks share them."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, **_):
        self.ranks, self.rank, self.served = dp_world_size, dp_rank, 0

    def __iter__(self):
        while True:
            tokens = torch.randint(64, (TOKENS + 1,), generator=torch.Generator().manual_seed(self.served + self.rank))
            self.served += self.ranks
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:],
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state_dict):
        self.served = state_dict["served"]


def attend(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    query, key, value = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options).transpose(0, 1)


@contextlib.contextmanager
def new_trainer(folder, optimizers, dtype="float32", start=None, async_mode="disabled", **parallelism):
    """It saves at steps 2 and 4. `start` is the folder of another run, whose step 2 it resumes."""
    _clear_sharding_prop_cache()  # or DTensors would get the equal meshes of an earlier trainer, which FSDP2 refuses
    layout = ParallelismConfig(enable_sequence_parallel=False, **parallelism)
    model = build_model_config("debugmodel", seq_len=TOKENS, parallelism=layout)
    model.layers, model.local_compile_regions = model.layers[:1], []
    resuming = (
        {"initial_load_path": str(start / "checkpoint" / "step-2"), "initial_load_model_only": False} if start else {}
    )
    config = Trainer.Config(
        dump_folder=str(folder),
        model=model,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        tokenizer=NoTokenizer.Config(),
        dataloader=RandomTokens.Config(),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=optimizers),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2, decay_ratio=0.5),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=2 * TOKENS,
            max_context_length=TOKENS,
            steps=STEPS,
            dtype=dtype,
            mixed_precision_param=dtype,
            disable_cuda_graphs=True,
        ),
        parallelism=layout,
        checkpointer=CheckpointManager.Config(
            interval=2, last_save_model_only=False, keep_latest_k=0, async_mode=async_mode, **resuming
        ),
        activation_remat=None,
        debug=DebugConfig(seed=0, enable_structured_logging=False),
    )
    with (
        mock.patch.object(VarlenInnerAttention, "forward", attend),
        mock.patch("torchtitan.distributed.utils.set_pg_timeouts"),  # the ranks serve other tests
        mock.patch("torchtitan.trainer.time.sleep"),
        contextlib.closing(config.build()) as trainer,
    ):
        for module in trainer.engine.model_parts[0].modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo cannot multiply as it sums
        yield trainer
    dist.barrier()
