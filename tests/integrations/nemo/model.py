"""A real ModelPT, with NeMo's telemetry switched off."""

import os

os.environ.pop("RANK", None)  # NeMo starts its OneLogger telemetry if this is 0 when it is imported

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from nemo.core import ModelPT
from nemo.lightning.callback_group import CallbackGroup
from omegaconf import OmegaConf
from torch import nn

import fused_dist_adam.integrations.nemo  # noqa: F401

CallbackGroup.get_instance().callbacks.clear()  # the telemetry's own callback

CONFIG = """
optim_param_groups:
  head: {lr: 3e-2, betas: [0.8, 0.9]}
optim:
  lr: 1e-2
  eps: 1e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  sched: {name: CosineAnnealing, warmup_steps: 1}
"""


class Model(ModelPT):
    def __init__(self, cfg, trainer=None, seed=0):
        super().__init__(cfg, trainer)
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(16, 64), nn.Tanh())
        self.head = nn.Linear(64, 16)
        self._train_dl = torch.utils.data.DataLoader(range(2))

    def training_step(self, batch, index):
        rank = dist.get_rank() if dist.is_initialized() else 0
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(10 * self.global_step + rank))
        return (self.head(self.body(x)) - x).square().mean()

    def setup_training_data(self, train_data_config):
        pass

    def setup_validation_data(self, val_data_config):
        pass

    @classmethod
    def list_available_models(cls):
        return []


def config(optim):
    return OmegaConf.merge(OmegaConf.create(CONFIG), {"optim": OmegaConf.create(optim)})


def trainer(**options):
    """Six steps, in three epochs. Clipping is active throughout."""
    defaults = {"devices": 4, "strategy": "ddp", "enable_checkpointing": False}
    return pl.Trainer(
        accelerator="cpu",
        max_steps=6,
        gradient_clip_val=0.1,
        use_distributed_sampler=False,
        limit_val_batches=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )


def fit(optim, seed=0, save=None, resume=None, **options):
    """`optim` is YAML to add to the `optim:` block."""
    if save is not None:
        saver = pl.callbacks.ModelCheckpoint(save, filename="{step}", save_top_k=-1, save_on_train_epoch_end=True)
        options |= {"callbacks": [saver], "enable_checkpointing": True}
    runner = trainer(**options)
    model = Model(config(optim), runner, seed)
    runner.fit(model, ckpt_path=resume)
    assert runner.global_step == 6
    return model
