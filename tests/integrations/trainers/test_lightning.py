import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from tests.harness import HYPER
from tests.integrations.trainers.harness import (
    CLIP,
    assert_identical,
    assert_matches,
    new_loader,
    new_net,
    outcome,
    run_example,
)

AS_UNDER_TORCHRUN = {"TORCHELASTIC_RUN_ID": "test"}

pytestmark = pytest.mark.framework


def fit(kind, epochs, folder, resume=None, precision="32-true", **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_net()

        def training_step(self, batch):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = kind(self.parameters(), **HYPER)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp",
        precision=precision,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=CLIP,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    module = Module()
    trainer.fit(module, new_loader(), ckpt_path=resume)
    assert trainer.world_size == dist.get_world_size()
    return outcome(module, trainer.optimizers[0]), trainer


def test_it_matches_torchs_adamw_and_resumes_exactly(pair, tmp_path):
    def script():
        expected, _ = fit(torch.optim.AdamW, 2, tmp_path / "torch")
        whole, trainer = fit(fused_dist_adam.AdamW, 2, tmp_path / "whole")
        assert_matches(whole, expected)
        trainer.save_checkpoint(tmp_path / "final.ckpt")
        final = torch.load(tmp_path / "final.ckpt", weights_only=True)
        assert_identical(final["optimizer_states"][0]["state"], whole["state"])
        assert_identical(fit(fused_dist_adam.AdamW, 2, tmp_path / "again", tmp_path / "whole/epoch=0.ckpt")[0], whole)
        assert_matches(fit(fused_dist_adam.AdamW, 2, tmp_path / "moved", tmp_path / "torch/epoch=0.ckpt")[0], expected)

    pair.run(script, env=AS_UNDER_TORCHRUN, timeout=280)


def test_bf16_weights_resume_exactly(pair, tmp_path):
    def script():
        whole, _ = fit(fused_dist_adam.AdamW, 2, tmp_path / "whole", precision="bf16-true")
        assert whole["state"][0]["master_param"].dtype == torch.float32
        resumed, _ = fit(fused_dist_adam.AdamW, 2, tmp_path / "again", tmp_path / "whole/epoch=0.ckpt", "bf16-true")
        assert_identical(resumed, whole)

    pair.run(script, env=AS_UNDER_TORCHRUN)


def test_slurms_requeue_signal_inside_a_step_saves_that_step(pair, tmp_path):
    def signalled(*args, **kwargs):
        optimizer = fused_dist_adam.AdamW(*args, **kwargs)
        updater, run = optimizer._engine._updater, optimizer._engine._updater.run

        def update(*args):
            if optimizer._engine.steps_taken == 3:  # the last of the epoch
                signal.raise_signal(signal.SIGUSR1)
            run(*args)

        updater.run = update
        return optimizer

    def script():
        from lightning.pytorch.plugins.environments import SLURMEnvironment
        from lightning.pytorch.trainer.connectors import signal_connector

        with pytest.MonkeyPatch.context() as patch, mock.patch.object(signal_connector, "call", return_value=0):
            rank = dist.get_rank()
            for name, value in {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": rank}.items():
                patch.setenv(f"SLURM_{name}", str(value))
            patch.setenv("SLURM_NODEID", "0")
            patch.setenv("SLURM_JOB_ID", "1")
            whole, _ = fit(signalled, 1, tmp_path / "epochs", plugins=[SLURMEnvironment()], default_root_dir=tmp_path)
        saved = torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)
        assert_identical({"weights": saved["state_dict"], "state": saved["optimizer_states"][0]["state"]}, whole)

    pair.run(script, env=AS_UNDER_TORCHRUN)


def test_the_example_trains_and_resumes(pair, tmp_path):
    def script():
        for epochs in (1, 2):
            trainer = run_example("lightning_module.py", tmp_path, "--epochs", epochs)["trainer"]
            dist.barrier()
        return trainer.ckpt_path is not None, float(trainer.optimizers[0].state_dict()["state"][0]["step"])

    assert pair.run(script, env=AS_UNDER_TORCHRUN) == [(True, 16)] * 2
