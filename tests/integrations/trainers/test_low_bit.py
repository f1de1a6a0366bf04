"""Each trainer runs `AdamW8bit`, and resumes it bitwise from its own kind of checkpoint."""

import pytest
import torch

from fused_dist_adam import AdamW8bit

from . import test_accelerate, test_huggingface, test_lightning
from .harness import assert_identical

pytestmark = pytest.mark.framework


def test_under_accelerate(pair, tmp_path):
    def script():
        whole, _ = test_accelerate.fit(AdamW8bit, 2)
        test_accelerate.fit(AdamW8bit, 1, save=tmp_path)
        assert_identical(test_accelerate.fit(AdamW8bit, 1, resume=tmp_path)[0], whole)

    pair.run(script, timeout=280)


def test_under_lightning(pair, tmp_path):
    def script():
        whole, _ = test_lightning.fit(AdamW8bit, 2, tmp_path / "whole", precision="bf16-true")
        resumed, _ = test_lightning.fit(AdamW8bit, 2, tmp_path / "again", tmp_path / "whole/epoch=0.ckpt", "bf16-true")
        assert_identical(resumed, whole)

    pair.run(script, env=test_lightning.AS_UNDER_TORCHRUN, timeout=280)


def test_under_huggingfaces_trainer(pair, tmp_path):
    def script():
        whole, trainer = test_huggingface.fit(tmp_path / "whole", low_bit=True)
        assert type(trainer.optimizer.optimizer) is AdamW8bit
        resumed, _ = test_huggingface.fit(tmp_path / "resumed", tmp_path / "whole" / "checkpoint-3", low_bit=True)
        assert_identical(resumed, whole)
        with pytest.raises(ValueError, match="low_bit=True is for the optimizer that the trainer builds"):
            test_huggingface.new_trainer(tmp_path, low_bit=True, optimizer_cls_and_kwargs=(torch.optim.AdamW, {}))

    pair.run(script, timeout=280)
