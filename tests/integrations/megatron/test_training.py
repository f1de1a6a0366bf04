"""A real GPTModel trains as with Megatron's own optimizers, with two or more microbatches a step."""

import itertools

import pytest
import torch
import torch.distributed as dist

from tests.integrations.megatron.compare import (
    EXPERTS,
    assert_same_records,
    assert_same_weights,
    assert_trains_as_megatron,
    job,
    state_elements,
)

SEQUENCE_PARALLEL = {"sequence_parallel": True}
LAYOUTS = {
    "dp": {},
    "tp": {"tp": 2},
    "sequence": {"tp": 2, "model": SEQUENCE_PARALLEL},
    "pp": {"pp": 2},
    "interleaved": {"pp": 2, "chunks": 2},
    "tp-pp": {"tp": 2, "pp": 2},
    "experts": {"ep": 2, "model": EXPERTS},
}

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("distributed", [True, False], ids=["distributed", "plain"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_losses_norms_and_weights_are_megatrons(ranks, layout, dtype, distributed):
    def run():
        subject = assert_trains_as_megatron({}, dtype=dtype, distributed=distributed, **LAYOUTS[layout])
        tied = [weight for name, weight in subject.weights().items() if name.endswith(TIED)]
        return subject.chunks[0].tp_group.rank(), tied

    copies = ranks(4).run(run)
    for (tp_rank, first), (other_tp_rank, second) in itertools.combinations(copies, 2):
        assert tp_rank != other_tp_rank or torch.equal(first[0], second[0])


TIED = ("word_embeddings.weight", "output_layer.weight")
SETTINGS = {
    "no-overlap": {"overlap": False},
    "bf16-gradients": {"dtype": torch.bfloat16, "ddp": {"grad_reduce_in_fp32": False}},
    "fp32-masters": {"dtype": torch.bfloat16, "optimizer": {"store_param_remainders": False}},
    "per-token-loss": {"pp": 2, "model": {"calculate_per_token_loss": True}},
    "l2-without-clipping": {"optimizer": {"decoupled_weight_decay": False, "clip_grad": 0.0, "adam_beta2": 0.9}},
    "decoupled-lr": {"pp": 2, "optimizer": {"decoupled_lr": 3e-2}},
    "no-overrides": {"arguments": {"config_overrides": {}}},
    "constant-loss-scale": {"optimizer": {"loss_scale": 64.0}},
    "megatrons-instances": {"instances": 2},
    "experts-with-tp": {"tp": 2, "ep": 2, "model": {**EXPERTS, **SEQUENCE_PARALLEL, "expert_tensor_parallel_size": 1}},
    "frozen-layer": {"freeze": lambda name: "layers.0" in name},
    "gather-overlaps-step": {
        "pp": 2,
        "chunks": 2,
        "ddp": {"align_param_gather": True},
        "optimizer": {"overlap_param_gather_with_optimizer_step": True},
    },
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_megatrons_settings_are_honoured(ranks, setting):
    ranks(4).run(lambda: assert_trains_as_megatron({}, **SETTINGS[setting]) and None)


@pytest.mark.parametrize("distributed", [True, False], ids=["distributed", "plain"])
@pytest.mark.parametrize(("layout", "size"), [("dp", 4), ("dp", 2), ("dp", 1), ("tp", 1), ("experts", 2)])
def test_distributed_size_ranks_share_one_copy_of_the_state(ranks, layout, size, distributed):
    def run():
        subject = assert_trains_as_megatron({"distributed_size": size}, distributed=distributed, **LAYOUTS[layout])
        weights = torch.cat([w.flatten() for name, w in subject.weights().items() if "local_experts" not in name])
        return state_elements(subject.optimizer), sum(p.numel() for p in subject.parameters().values()), weights

    held, totals, weights = zip(*ranks(4).run(run), strict=True)
    assert sum(held) == sum(totals) // size
    assert max(held) < 1.25 * totals[0] / size
    assert torch.equal(weights[0], weights[2])


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, {"overlap": False, "ddp": {"average_in_collective": True}}),
        (1, SETTINGS["gather-overlaps-step"]),
    ],
    ids=["averaged-without-overlap", "interleaved"],
)
def test_replicas_follow_megatrons_ways_of_reducing(ranks, size, settings):
    ranks(4).run(lambda: assert_trains_as_megatron({"distributed_size": size}, **settings) and None)


def test_the_shard_group_is_cut_from_the_data_parallel_group_and_not_from_global_ranks(ranks):
    def run():
        subject = assert_trains_as_megatron({"distributed_size": 2}, steps=2, tp=2)
        return dist.get_process_group_ranks(
            subject.chunks[0].bucket_groups[0].intra_distributed_optimizer_instance_group
        )

    pool = ranks(8)
    assert pool.run(run) == [[0, 2], [1, 3]] * 2 + [[4, 6], [5, 7]] * 2
    pool.close()


def test_context_parallel_ranks_belong_to_the_shard_group(ranks):
    def run():
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.transformer import TransformerConfig

        from fused_dist_adam.integrations.megatron import get_megatron_optimizer
        from tests.integrations.megatron import training

        training.arrange(cp=2)  # attention over a split sequence needs Transformer Engine, so the model is one layer
        config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=4, context_parallel_size=2)
        torch.manual_seed(0)
        layer, whole = torch.nn.Linear(32, 32, bias=False), torch.nn.Linear(32, 32, bias=False)
        whole.load_state_dict(layer.state_dict())
        chunk = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), layer)
        optimizer = get_megatron_optimizer(training.optimizer_config([chunk], clip_grad=0.0), [chunk])
        inputs = torch.randn(4, 3, 32)
        chunk(inputs[dist.get_rank()]).square().mean().backward()
        chunk.finish_grad_sync()
        optimizer.step()
        whole(inputs).square().mean().backward()
        torch.optim.AdamW(whole.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1).step()
        torch.testing.assert_close(layer.weight, whole.weight)
        return state_elements(optimizer)

    assert ranks(4).run(run) == [256] * 4


@pytest.mark.parametrize("distributed", [True, False], ids=["distributed", "plain"])
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_every_stage(ranks, distributed):
    def train(ours):
        scaling = {"initial_loss_scale": 256.0, "hysteresis": 1, "loss_scale_window": 2}
        subject = job(ours, scaling, pp=2, dtype=torch.float16, distributed=distributed)
        records = subject.train(1)
        before = subject.weights()
        last = subject.parameters().get("0.module.module.decoder.final_layernorm.weight")
        hook = last.register_hook(lambda grad: grad * torch.inf) if dist.get_rank() == 3 else None
        assert subject.train(1)[0][1:] == (False, None, None)
        assert subject.optimizer.get_loss_scale().item() == 128
        torch.testing.assert_close(subject.weights(), before, rtol=0, atol=0)
        if hook is not None:
            hook.remove()
        records += subject.train(3)
        assert subject.optimizer.get_loss_scale().item() == 256
        return records, subject.weights()

    def run():
        (records, weights), (expected, expected_weights) = train({}), train(None)
        assert_same_records(records, expected, torch.float16)
        assert_same_weights(weights, expected_weights)

    ranks(4).run(run)


def test_a_stage_with_nothing_to_train_follows_the_others(ranks):
    def run():
        def freeze(name):
            return dist.get_rank() >= 2 or "word_embeddings" in name

        subject = job({}, pp=2, freeze=freeze, overlap=False, model={"finalize_model_grads_func": _finish})
        before = subject.weights()
        norms = [norm for _, _, norm, _ in subject.train(2)]
        return norms, any(not torch.equal(before[name], after) for name, after in subject.weights().items())

    norms, moved = zip(*ranks(4).run(run), strict=True)
    assert moved == (True, True, False, False)
    assert min(norms[0]) > 0
    assert all(other == norms[0] for other in norms)


def _finish(chunks, *args, **kwargs):
    for chunk in chunks:
        chunk.finish_grad_sync()


def test_process_groups_may_be_passed_and_the_map_of_groups_dumped(ranks, tmp_path):
    def run():
        from megatron.core.process_groups_config import ProcessGroupCollection
        from torch.distributed import checkpoint

        reference = job(tp=2, distributed=False, arguments={"dump_param_to_param_group_map": f"{tmp_path}/theirs"})
        arguments = {
            "pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
            "use_gloo_process_groups": False,
            "dump_param_to_param_group_map": f"{tmp_path}/ours",
        }
        assert_same_records(job({}, tp=2, distributed=False, arguments=arguments).train(2), reference.train(2))
        maps = []
        for name in ("ours", "theirs"):
            maps.append(dict.fromkeys(checkpoint.FileSystemReader(tmp_path / name).read_metadata().state_dict_metadata))
            checkpoint.load(maps[-1], checkpoint_id=tmp_path / name)
        assert maps[0] == maps[1]
        assert set(maps[0].values()) == {0, 1}

    ranks(4).run(run)


def test_a_loop_may_run_the_phases_of_a_step_itself(ranks):
    def run():
        expected, subject = job(), job({})
        norm = expected.train(1)[0][2]
        subject.backward()
        with pytest.raises(RuntimeError, match="prepare_grads"):
            subject.optimizer.step_with_ready_grads()
        assert not subject.optimizer.prepare_grads()
        assert subject.optimizer.get_grad_norm() == pytest.approx(norm, rel=1e-5)
        assert subject.optimizer.clip_grad_norm(0.5) == pytest.approx(norm, rel=1e-5)
        assert subject.optimizer.get_grad_norm() == pytest.approx(0.5, rel=1e-5)
        assert subject.optimizer.step_with_ready_grads()
        assert_same_weights(subject.weights(), expected.weights())

    ranks(4).run(run)


def test_timers_run_and_moments_may_be_bf16(ranks):
    def run():
        from megatron.core.timers import Timers

        from fused_dist_adam.integrations.megatron import get_megatron_optimizer

        expected, subject = job(dtype=torch.bfloat16), job({}, dtype=torch.bfloat16)
        settings, timers = subject.optimizer.config, Timers(log_level=1, log_option="max")
        settings.timers = timers
        settings.exp_avg_dtype = settings.exp_avg_sq_dtype = torch.bfloat16  # its constructor wants Transformer Engine
        subject.optimizer = subject.scheduler.optimizer = get_megatron_optimizer(settings, subject.chunks)
        subject.scheduler.step(0)
        assert_same_records(subject.train(3), expected.train(3), torch.bfloat16)
        assert {state["exp_avg_sq"].dtype for state in subject.optimizer.optimizer.state.values()} == {torch.bfloat16}
        assert timers("optimizer-inner-step").elapsed() > 0

    ranks(2).run(run)
