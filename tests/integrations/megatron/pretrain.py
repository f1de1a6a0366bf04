"""What needs megatron-core 0.19 or later: the real `pretrain()`, and newer settings. Pytest runs it only when named."""

import contextlib
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.integrations.megatron import on_cpu
from tests.integrations.megatron.compare import assert_same_records, assert_same_weights, job
from tests.ranks import Ranks

EXAMPLE = Path(__file__).parents[3] / "examples" / "megatron_pretrain.py"
FLAGS = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8
    --micro-batch-size 1 --global-batch-size 8 --train-iters 6 --lr 1e-2 --adam-eps 1e-3 --clip-grad 0.5
    --eval-iters 0 --eval-interval 100 --log-interval 1 --log-params-norm --log-num-zeros-in-grad
    --tokenizer-type NullTokenizer --vocab-size 64 --make-vocab-size-divisible-by 8 --num-workers 0
    --hidden-dropout 0 --attention-dropout 0 --use-cpu-initialization --transformer-impl local
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm --no-bias-gelu-fusion
    --no-bias-dropout-fusion --no-rope-fusion --no-one-logger --no-load-rng --no-save-rng --rerun-mode disabled
    --distributed-backend gloo --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
"""

pytestmark = pytest.mark.framework


def run_example(flags, ours):
    """Returns the loss, or 0 before the last stage, the gradient norm and the weights' norm of each iteration."""
    on_cpu.install()
    from megatron.core import num_microbatches_calculator, parallel_state, rerun_state_machine
    from megatron.training import global_vars, training

    from fused_dist_adam.integrations import megatron as plugin

    records = []

    def train_step(*args, step=training.train_step, **kwargs):
        assert type(args[3]).__module__.startswith("fused_dist_adam" if ours else "megatron")
        result = step(*args, **kwargs)
        records.append((float(result[0].get("lm loss", 0)), float(result[5])))
        return result

    def params_norm(model, calculate=training.calc_params_l2_norm, **kwargs):
        with mock.patch.object(torch.Tensor, "float", side_effect=AssertionError("a weight was copied to fp32")):
            records[-1] += (calculate(model, **kwargs),)
        return records[-1][-1]

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
        on_cpu.pretend_to_pretrain(patch)
        patch.setattr(sys, "argv", [str(EXAMPLE), *FLAGS.split(), *flags.split()])
        patch.setattr(training, "train_step", train_step)
        patch.setattr(training, "calc_params_l2_norm", params_norm)
        patch.setattr(training, "get_megatron_optimizer", training.get_megatron_optimizer)  # undoes enable()
        if not ours:
            patch.setattr(plugin, "enable", lambda **kwargs: None)
        try:
            runpy.run_path(str(EXAMPLE))["main"]()
        finally:
            global_vars.destroy_global_vars()
            num_microbatches_calculator.destroy_num_microbatches_calculator()
            rerun_state_machine.destroy_rerun_state_machine()
            parallel_state.destroy_model_parallel()
    return records


@pytest.fixture(scope="module")
def pretrain():
    pool = Ranks(4, {"TORCHDYNAMO_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"})

    def run(flags, ours=True):
        records = torch.tensor(pool.run(run_example, flags, ours, timeout=280))
        return torch.stack([records[..., 0].sum(0) / records[..., 0].count_nonzero(0), *records[0, :, 1:].T], dim=1)

    run.pool = pool
    yield run
    pool.close()


@pytest.fixture(scope="module")
def reference(pretrain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatrons")
    records = pretrain(f"--save {folder} --save-interval 3 --dist-ckpt-optim-fully-reshardable", ours=False)
    assert len(records) == 6
    return folder, records


def assert_same(records, expected):
    torch.testing.assert_close(records, expected, rtol=1e-2, atol=0)
    torch.testing.assert_close(records[:, 2], expected[:, 2], rtol=5e-4, atol=0)  # finer than one step's change


def test_one_line_gives_megatrons_run_which_resumes_with_model_parallelism(pretrain, reference, tmp_path):
    _, expected = reference
    records = pretrain(f"--distributed-size 2 --save {tmp_path} --save-interval 3")
    assert_same(records, expected)
    assert torch.equal(pretrain(f"--distributed-size 2 --load {tmp_path} --ckpt-step 3"), records[3:])
    sizes = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    assert_same(pretrain(f"{sizes} --load {tmp_path} --ckpt-step 3"), expected[3:])


def test_a_run_of_megatrons_own_optimizer_continues(pretrain, reference):
    folder, expected = reference
    assert_same(pretrain(f"--load {folder} --ckpt-step 3"), expected[3:])


def test_the_legacy_checkpoint_format_is_refused_before_training(pretrain, tmp_path):
    def run():
        with pytest.raises(ValueError, match="use --ckpt-format torch_dist"):
            run_example(f"--save {tmp_path} --save-interval 3 --ckpt-format torch", ours=True)

    pretrain.pool.run(run)


@pytest.mark.xfail(version("megatron-core") == "0.19.2", reason="its own --use-sharp fails an assertion", strict=True)
def test_sharp_is_refused_with_smaller_shard_groups(pretrain):
    def run():
        on_any_device = mock.patch.object(
            dist, "barrier", lambda device_ids=None, wait=dist.barrier, **rest: wait(**rest)
        )
        with on_any_device, pytest.raises(ValueError, match="use_sharp=True is not supported with distributed_size"):
            run_example("--use-sharp --distributed-size 2", ours=True)

    pretrain.pool.run(run)


def test_separate_clipping_and_the_skip_threshold_are_megatrons(pretrain):
    def train(ours):
        from tests.integrations.megatron import training

        def set_apart(name, param):
            if "mlp" in name:
                param.grad_norm_group = "mtp"

        training.forget_arrangement()
        subject = job(ours, {"clip_grad": 0.1}, pp=2, tag=set_apart)
        records = subject.train(2)
        apart = float(subject.optimizer.grad_norms_by_group["mtp"])
        subject.optimizer.config.grad_norm_skip_threshold = 1e-3
        records += subject.train(1)
        assert [record[1] for record in records] == [True, True, False]
        return [(loss, success, float(norm), zeros) for loss, success, norm, zeros in records], apart, subject.weights()

    def run():
        (records, apart, weights), (expected, expected_apart, expected_weights) = train({}), train(None)
        assert_same_records(records, expected)
        assert apart == pytest.approx(expected_apart, rel=1e-5)
        assert_same_weights(weights, expected_weights)

    pretrain.pool.run(run)
