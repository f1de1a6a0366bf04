"""`low_bit=True`. Megatron's shards need not start at a block of codes, so these runs depend a little on the layout."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fused_dist_adam import AdamW8bit
from tests.integrations.megatron.compare import assert_same_records, job

from .test_checkpoints import mean_records, resume, train_and_save

LOW_BIT = {"low_bit": True}
BF16 = {"dtype": torch.bfloat16}

pytestmark = pytest.mark.framework


def test_it_follows_megatrons_own_optimizer(ranks):
    def script():
        reference, subject = job(), job(LOW_BIT)
        start = flat(reference)
        for each in reference, subject:
            each.train(4)
        assert 0 < (flat(subject) - flat(reference)).norm() < 0.05 * (flat(reference) - start).norm()
        link = subject.optimizer.chained_optimizers[0]
        report, owned = link.optimizer.memory_report(), link._shards.owned
        assert report["moments"] < 2.2 * sum(part.stop - part.start for part in owned)

    def flat(subject):
        return torch.cat([weight.flatten() for weight in subject.weights().values()])

    ranks(2).run(script)


def test_a_cut_between_blocks_changes_no_bit_and_one_through_a_block_stays_within_the_limits(ranks):
    """Megatron cuts through blocks only from eight shards on, so each rank here tries one cut by itself."""

    def script():
        from fused_dist_adam.integrations.megatron.local import LocalAdam
        from tests.optimizer import test_rounding_error as stream

        weights = torch.zeros(stream.SHAPE)
        flat, cut = weights.view(-1), (32, 16)[dist.get_rank()]
        parts = [
            mock.Mock(param=weights, weight=flat[start:stop], start=start, stop=stop)
            for start, stop in [(0, cut), (cut, len(flat))]
        ]
        adam = LocalAdam([{"params": [weights]}], parts, weights.device, low_bit=True)
        weights.main_grad = torch.zeros_like(weights)
        for grad in stream.gradients():
            weights.main_grad.copy_(grad)
            adam.update([True, True], torch.ones(1))
        expected = stream.walk(Alone if cut == 32 else torch.optim.AdamW, 0.999)[0]
        assert stream.error(weights, expected) <= (0 if cut == 32 else 0.10) and stream.bias(weights, expected) < 0.04

    class Alone(AdamW8bit):
        _standalone = True

    ranks(2).run(script)


def test_it_resumes_exactly_and_its_checkpoint_opens_with_fp32_state(ranks, tmp_path):
    expected = ranks(2).run(train_and_save, tmp_path, LOW_BIT, **BF16)
    assert ranks(2).run(resume, tmp_path, LOW_BIT, **BF16) == expected
    assert_same_records(
        mean_records(ranks(2).run(resume, tmp_path, {}, **BF16)), mean_records(expected), torch.bfloat16
    )


def test_another_format_for_the_moments_is_refused(ranks):
    def script():
        from fused_dist_adam.integrations.megatron import get_megatron_optimizer
        from tests.integrations.megatron import training

        chunks = training.build_model()
        config = training.optimizer_config(chunks)
        with pytest.raises(ValueError, match="low_bit='false' must be True or False"):
            get_megatron_optimizer(config, chunks, low_bit="false")
        config.exp_avg_dtype = config.exp_avg_sq_dtype = torch.bfloat16
        with pytest.raises(ValueError, match=r"exp_avg_dtype=torch\.bfloat16 and low_bit=True"):
            get_megatron_optimizer(config, chunks, low_bit=True)

    ranks(2).run(script)
