"""Hugging Face's `Trainer` builds `MuonAdamW`, and resumes it."""

import pytest
import torch

from fused_dist_adam import MuonAdamW

from .harness import assert_identical
from .test_fsdp import fit_trainer
from .test_huggingface import fit, new_trainer

pytestmark = pytest.mark.framework


def test_it_takes_the_trainers_settings_and_resumes_bitwise(pair, tmp_path):
    def script():
        keywords = {"muon": True, "optimizer_options": {"momentum": 0.8, "bucket_cap_mb": 0.002}}
        whole, trainer = fit(tmp_path / "whole", **keywords)
        optimizer, names = trainer.optimizer.optimizer, {p: name for name, p in trainer.model.named_parameters()}
        assert type(optimizer) is MuonAdamW
        matrices, embedding, norms = optimizer.param_groups
        assert [names[param].split(".")[-2][-5:] for param in matrices["params"]] == ["_proj"] * 7
        assert (matrices["use_muon"], matrices["momentum"], matrices["weight_decay"]) == (True, 0.8, 0.1)
        assert (embedding["use_muon"], embedding["eps"], norms["weight_decay"]) == (False, 1e-3, 0)
        assert whole["state"][0]["momentum_buffer"].any()
        assert_identical(fit(tmp_path / "resumed", tmp_path / "whole" / "checkpoint-3", **keywords)[0], whole)
        with pytest.raises(ValueError, match="Muon has no 8-bit state"):
            new_trainer(tmp_path, muon=True, low_bit=True)
        with pytest.raises(ValueError, match="muon=True is for the optimizer that the trainer builds"):
            new_trainer(tmp_path, muon=True, optimizer_cls_and_kwargs=(torch.optim.AdamW, {}))

    pair.run(script, timeout=280)


def test_under_fsdp2_it_follows_the_run_under_ddp_and_resumes_bitwise(pair, tmp_path):
    def script():
        form = "SHARDED_STATE_DICT"
        whole = fit_trainer(tmp_path / "whole", form, muon=True)
        assert_identical(fit_trainer(tmp_path / "resumed", form, tmp_path / "whole", muon=True), whole)
        expected, _ = fit(tmp_path / "ddp", arguments={"max_steps": 5}, muon=True)
        torch.testing.assert_close(whole["weights"], expected["weights"], rtol=0, atol=2e-3)

    pair.run(script, timeout=280)
