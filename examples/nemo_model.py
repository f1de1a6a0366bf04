"""A NeMo model whose optimizer comes from the `optim:` block of nemo_model.yaml.

    python examples/nemo_model.py --devices 2

It takes GPUs if there are any, and otherwise CPU processes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import lightning.pytorch as pl
import torch
from nemo.core import ModelPT
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn
from torch.utils.data import DataLoader

import fused_dist_adam.integrations.nemo  # noqa: F401  # registers distributed_fused_adam


class Sine(ModelPT):
    def __init__(self, cfg: DictConfig, trainer: pl.Trainer | None = None) -> None:
        super().__init__(cfg, trainer)
        self.net = nn.Sequential(nn.Linear(1, cfg.width), nn.Tanh(), nn.Linear(cfg.width, 1))
        self.setup_training_data(None)

    def training_step(self, x: Tensor, index: int) -> Tensor:
        loss = nn.functional.mse_loss(self.net(x), x.sin())
        if self.global_step % 10 == 0:
            self.print(f"step {self.global_step}: loss {loss.item():.4f}")
        return loss

    def setup_training_data(self, train_data_config: DictConfig | None) -> None:
        self._train_dl = DataLoader(torch.linspace(-3, 3, 4096)[:, None], batch_size=32, shuffle=True)

    def setup_validation_data(self, val_data_config: DictConfig | None) -> None:
        self._validation_dl = None

    @classmethod
    def list_available_models(cls) -> list[object]:
        return []


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=61)
    args = parser.parse_args(arguments)
    pl.seed_everything(0)
    trainer = pl.Trainer(
        devices=args.devices,
        strategy="ddp",
        max_steps=args.steps,
        gradient_clip_val=1.0,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Sine(OmegaConf.load(Path(__file__).with_suffix(".yaml")), trainer))


if __name__ == "__main__":
    main()
