"""The example under Megatron-Bridge's real `pretrain()`. Pytest runs this only when named: `make test-bridge`."""

import copy
import functools
import multiprocessing
import runpy
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from tests.integrations.megatron.compare import assert_same_weights
from tests.ranks import Ranks

EXAMPLE = Path(__file__).parents[3] / "examples" / "megatron_bridge.py"
SHIM = "tests.integrations.megatron.bridge_on_cpu"
# Adam hides a wrong factor in the gradient, unless eps is about as large as the gradient.
OVERRIDES = """
    train.train_iters=6 checkpoint.save_interval=3 optimizer.adam_eps=1e-3 logger.log_params_norm=true
    dist.distributed_backend=gloo dataset.pin_memory=false checkpoint.async_save=false checkpoint.load_rng=false
    model.use_cpu_initialization=true model.hidden_dropout=0.0 model.attention_dropout=0.0
    model.masked_softmax_fusion=false model.gradient_accumulation_fusion=false model.persist_layer_norm=false
    model.bias_activation_fusion=false model.bias_dropout_fusion=false model.apply_rope_fusion=false
    model.cross_entropy_loss_fusion=false
"""
FP32 = "mixed_precision=null model.bf16=false model.params_dtype=torch.float32"
CLIP = 0.5  # the example's

pytestmark = pytest.mark.framework


class Run(NamedTuple):
    records: torch.Tensor  # for each iteration: the loss, or 0 before the last stage, and the two norms
    weights: dict
    state_bytes: int  # on this rank


def state_bytes(optimizer):
    if hasattr(optimizer, "memory_report"):  # its `state` shows remainders and 8-bit moments as fp32
        return sum(optimizer.memory_report()[key] for key in ("moments", "master_weights"))
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


def example():
    __import__(SHIM)
    return runpy.run_path(str(EXAMPLE))


def run_example(overrides, ours):
    main = example()["main"]
    from megatron.bridge.training import initialize, train
    from megatron.bridge.training.utils import checkpoint_utils, train_utils

    checkpoint_utils.read_train_state.cache_clear()  # the previous run has advanced the cached object
    records, seen = [], {}

    def train_step(*args, step=train.train_step, **kwargs):
        seen["model"], seen["optimizer"] = args[2:4]
        assert type(args[3]).__module__.startswith("fused_dist_adam" if ours else "megatron")
        result = step(*args, **kwargs)
        records.append([float(result[0].get("lm loss", 0)), float(result[5])])
        return result

    def params_norm(*args, **kwargs):
        with mock.patch.object(torch.Tensor, "float", side_effect=AssertionError("a weight was copied to fp32")):
            records[-1].append(train_utils.calc_params_l2_norm(*args, **kwargs))
        return records[-1][-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "train_step", train_step)
        patch.setattr(train, "calc_params_l2_norm", params_norm)
        if not ours:
            patch.setitem(main.__globals__, "enable", lambda config: None)
        try:
            main([*OVERRIDES.split(), *overrides.split()])
        finally:
            initialize.destroy_global_state()
    optimizer = seen["optimizer"]
    return Run(
        torch.tensor(records),
        {name: param.detach().clone() for name, param in seen["model"][0].named_parameters()},
        sum(state_bytes(link.optimizer) for link in optimizer.chained_optimizers),
    )


@pytest.fixture(scope="module")
def ranks():
    """Bridge takes long to import, so the process that the ranks are forked from does it once for all."""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "pytest", "cloudpickle", SHIM])
    pools = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        patch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield lambda size: pools.setdefault(size, Ranks(size))
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="module")
def pretrain(ranks):
    @functools.cache
    def run(size, overrides="", ours=True):
        """Rank 0's run, with the loss of the last stage."""
        runs = ranks(size).run(run_example, overrides, ours, timeout=280)
        losses = torch.stack([each.records[:, 0] for each in runs])
        runs[0].records[:, 0] = losses.sum(0) / losses.count_nonzero(0)
        return runs[0]

    return run


@pytest.fixture(scope="module")
def reference(pretrain, tmp_path_factory):
    """Bridge's own choice, which without Transformer Engine is torch's AdamW, over 4 microbatches a step."""
    folder = tmp_path_factory.mktemp("bridges")
    run = pretrain(2, f"checkpoint.save={folder} checkpoint.dist_ckpt_optim_fully_reshardable=true", ours=False)
    assert len(run.records) == 6
    assert (run.records[:, 1] > CLIP).all()
    return folder, run


def assert_same(records, expected):
    torch.testing.assert_close(records, expected, rtol=1e-2, atol=0)
    torch.testing.assert_close(records[:, 2], expected[:, 2], rtol=5e-4, atol=0)  # finer than one step's change


def resuming(folder):
    return f"checkpoint.load={folder} checkpoint.ckpt_step=3"


def test_in_fp32_it_accumulates_and_clips_as_torchs_adamw(pretrain):
    expected, run = pretrain(2, FP32, ours=False), pretrain(2, FP32)
    assert (expected.records[:, 1] > CLIP).all()
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    torch.testing.assert_close(run.records[:, :2], expected.records[:, :2], rtol=2e-5, atol=0)
    assert_same_weights(run.weights, expected.weights)


def test_one_line_gives_bridges_run_which_resumes_on_other_ranks(pretrain, reference, tmp_path):
    _, expected = reference
    run = pretrain(2, f"checkpoint.save={tmp_path}")
    assert_same(run.records, expected.records)
    assert torch.equal(pretrain(2, resuming(tmp_path)).records, run.records[3:])

    on_four = pretrain(4, f"{resuming(tmp_path)} optimizer.distributed_size=2")
    assert_same(on_four.records, expected.records[3:])
    assert on_four.state_bytes == run.state_bytes  # half of the state, not a quarter

    sizes = "model.tensor_model_parallel_size=2 model.pipeline_model_parallel_size=2"
    assert_same(pretrain(4, f"{resuming(tmp_path)} {sizes}").records, expected.records[3:])


def test_a_run_of_bridges_own_optimizer_continues(pretrain, reference):
    folder, expected = reference
    assert_same(pretrain(2, resuming(folder)).records, expected.records[3:])


def test_without_the_distributed_optimizer_it_still_shards_and_resumes(pretrain, reference, tmp_path):
    _, expected = reference
    plain = "optimizer.use_distributed_optimizer=false ddp.use_distributed_optimizer=false"
    plain += " ddp.overlap_param_gather=false"
    run = pretrain(2, f"{plain} checkpoint.save={tmp_path}")
    assert_same(run.records, expected.records)
    assert run.state_bytes < 6 * sum(weight.numel() for weight in run.weights.values())  # of 10 unsharded
    assert_same(pretrain(1, f"{plain} {resuming(tmp_path)}").records, expected.records[3:])


def test_experts_resume_on_other_ranks_with_bridges_default_checkpoint_settings(pretrain, tmp_path):
    """As when a script builds the config class itself, without `enable()`."""
    experts = "model.num_moe_experts=4 model.moe_ffn_hidden_size=32 model.expert_model_parallel_size=2"
    experts += " model.add_bias_linear=false checkpoint.dist_ckpt_optim_fully_reshardable=false"
    expected = pretrain(2, experts, ours=False)
    assert_same(pretrain(2, f"{experts} checkpoint.save={tmp_path}").records, expected.records)
    assert_same(pretrain(4, f"{experts} {resuming(tmp_path)}").records, expected.records[3:])


def test_8_bit_state_is_smaller_follows_the_run_and_resumes(pretrain, tmp_path):
    wide = "model.hidden_size=128 model.ffn_hidden_size=512"  # small parameters keep fp32 state
    full, run = pretrain(2, wide), pretrain(2, f"{wide} optimizer.low_bit=true checkpoint.save={tmp_path}")
    assert run.state_bytes < 0.5 * full.state_bytes
    torch.testing.assert_close(run.records, full.records, rtol=5e-2, atol=0)
    assert_same(pretrain(1, f"{wide} optimizer.low_bit=true {resuming(tmp_path)}").records, run.records[3:])


def test_the_config_keeps_the_recipes_settings_and_survives_yaml(ranks, tmp_path):
    def run():
        config = example()["recipe"]()
        import yaml
        from megatron.bridge.utils.instantiate_utils import instantiate

        from fused_dist_adam.integrations.megatron.bridge import FusedDistAdamConfig, enable

        before = vars(config.optimizer)
        enable(config, distributed_size=4, low_bit=True)
        assert vars(config.optimizer) == {**before, "distributed_size": 4, "low_bit": True}
        config.to_yaml(str(tmp_path / "config.yaml"))
        loaded = instantiate(yaml.safe_load((tmp_path / "config.yaml").read_text())["optimizer"])
        assert type(loaded) is FusedDistAdamConfig
        assert loaded == config.optimizer
        with pytest.raises(ValueError, match="already"):  # its defaults would replace the two settings
            enable(config)

    ranks(1).run(run)


def test_enable_refuses_what_it_cannot_honour_and_changes_nothing(ranks):
    def run():
        config = example()["recipe"]()
        from megatron.bridge.training.config import MegatronMIMOProvider

        from fused_dist_adam.integrations.megatron.bridge import enable

        with pytest.raises(TypeError, match="whole ConfigContainer"):
            enable(config.optimizer)
        theirs = config.optimizer
        config.checkpoint.ckpt_format = "fsdp_dtensor"
        with pytest.raises(ValueError, match="use 'torch_dist'"):
            enable(config)
        assert config.optimizer is theirs
        assert not config.checkpoint.dist_ckpt_optim_fully_reshardable
        config.optimizer = type("Mine", (type(theirs),), {})()
        with pytest.raises(TypeError, match="is a Mine"):
            enable(config)
        config.optimizer, config.model = theirs, MegatronMIMOProvider()
        with pytest.raises(TypeError, match="always builds Megatron's optimizer"):
            enable(config)

    ranks(1).run(run)


def test_our_config_class_is_refused_for_a_mimo_model_without_enable_too(ranks):
    def run():
        config = example()["recipe"]()
        from megatron.bridge.training.config import MegatronMIMOProvider, megatron_mimo_runtime_config_update

        from fused_dist_adam.integrations.megatron.bridge import FusedDistAdamConfig

        config.model, config.optimizer = MegatronMIMOProvider(), FusedDistAdamConfig(lr=0.01)
        with pytest.raises(TypeError, match="always builds Megatron's optimizer"):
            megatron_mimo_runtime_config_update(config)

    ranks(1).run(run)


def test_an_optimizer_config_that_replaces_ours_after_enable_is_refused(ranks, tmp_path):
    def run():
        script = example()
        from megatron.bridge.training.config import runtime_config_update

        from fused_dist_adam.integrations.megatron.bridge import enable

        config = script["recipe"]()
        theirs = config.optimizer
        enable(config)
        for variant in (copy.deepcopy(config), copy.copy(config)):
            variant.optimizer = theirs
            with pytest.raises(TypeError, match=r"replaced .* after enable"):
                script["pretrain"](variant, script["forward_step"])
        enable(variant)
        runtime_config_update(variant)

        path = tmp_path / "overrides.yaml"  # as Bridge writes the section
        path.write_text("optimizer: {_target_: megatron.bridge.training.config.OptimizerConfig, lr: 0.01}")
        with pytest.raises(TypeError, match=r"replaced .* after enable"):
            script["pretrain"](script["process_config_with_overrides"](config, str(path)), script["forward_step"])

    ranks(1).run(run)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.distributed_size=3", "does not divide the 2 data-parallel ranks"),
        ("optimizer.optimizer=sgd", "is not Adam"),
        ("checkpoint.ckpt_format=torch", "use 'torch_dist'"),
    ],
)
def test_a_bad_override_is_refused_on_every_rank(ranks, override, message):
    def run():
        with pytest.raises(ValueError, match=message):
            run_example(override, ours=True)

    ranks(2).run(run)
