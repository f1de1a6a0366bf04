"""What the plugin cannot honour is refused by name, on every rank, before anything changes."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.integrations.megatron.compare import job

pytestmark = pytest.mark.framework


def prepare(**model):
    from tests.integrations.megatron import training

    chunks = training.build_model(**model)
    return training.optimizer_config(chunks), chunks


def set_on_rank_1(config, chunk, owner, name, value):
    if dist.get_rank() == 1:
        setattr({"optimizer": config, "ddp": chunk.ddp_config, "model": chunk.config}[owner], name, value)


def build(*args, **kwargs):
    from fused_dist_adam.integrations.megatron import get_megatron_optimizer

    return get_megatron_optimizer(*args, **kwargs)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("optimizer", "optimizer", "sgd"),
        ("optimizer", "lr", None),
        ("optimizer", "optimizer_cpu_offload", True),
        ("optimizer", "optimizer_cuda_graph", True),
        ("optimizer", "reuse_grad_buf_for_mxfp8_param_ag", True),
        ("optimizer", "chunked_optimizer_state_offload", True),
        ("optimizer", "embedding_min_norm", 0.1),
        ("optimizer", "dsa_indexer_clip_grad", 0.0),
        ("optimizer", "main_params_dtype", torch.float16),
        ("optimizer", "exp_avg_dtype", torch.uint8),
        ("optimizer", "use_distributed_optimizer", False),
        ("optimizer", "overlap_param_gather_with_optimizer_step", True),
        ("optimizer", "use_sharp", True),
        ("ddp", "fp8_param_gather", True),
        ("ddp", "use_megatron_fsdp", True),
        ("ddp", "num_distributed_optimizer_instances", 2),
        ("ddp", "reduce_scatter_with_fp32_accumulation", True),
        ("ddp", "nccl_ub", True),
        ("model", "fp8_param", True),
        ("model", "gtp_weight_remat_size", 2),
    ],
    ids=str,
)
def test_a_setting_on_one_rank_is_refused_by_name_on_all(ranks, owner, name, value):
    def run():
        config, chunks = prepare(overlap=False)
        set_on_rank_1(config, chunks[0], owner, name, value)
        with pytest.raises(ValueError, match=name):
            build(config, chunks, distributed_size=1)

    ranks(2).run(run)


def test_wrong_arguments_name_their_fix(ranks):
    def run():
        config, chunks = prepare(tp=2, freeze=lambda name: "final_layernorm" in name)
        with pytest.raises(ValueError, match=r"does not divide the 2 data-parallel ranks .* \[1, 2\]"):
            build(config, chunks, distributed_size=4)
        with pytest.raises(ValueError, match="param_group_process_group has 2 of the 4 ranks"):
            build(config, chunks, param_group_process_group=chunks[0].tp_group)
        for size in (0, 2.0, True, "2"):
            with pytest.raises(ValueError, match="must be a positive integer"):
                build(config, chunks, distributed_size=size)
        with pytest.raises(ValueError, match="different values of distributed_size"):
            build(config, chunks, distributed_size=1 + dist.get_rank() // 2)
        with pytest.raises(TypeError, match=r"pass \[model\]"):
            build(config, chunks[0])
        with pytest.raises(TypeError, match=r"GPTModel; wrap each in megatron\.core\.distributed"):
            build(config, [chunks[0].module])
        with pytest.raises(TypeError, match="OptimizerConfig first"):
            build(chunks, config)
        build(config, chunks)
        chunks[0].requires_grad_()
        with pytest.raises(ValueError, match=r"final_layernorm.* unfreeze it before wrapping"):
            build(config, chunks)

    ranks(4).run(run)


def test_what_cannot_work_later_is_refused_too(ranks):
    def run():
        subject = job({})
        subject.train(1)
        with pytest.raises(ValueError, match="--ckpt-format torch_dist"):
            subject.optimizer.save_parameter_state("unused")
        with pytest.raises(NotImplementedError, match="offload_to_cpu"):
            subject.optimizer.offload_to_cpu()
        for optimizer in (subject.optimizer, *subject.optimizer.chained_optimizers):
            with pytest.raises(NotImplementedError, match=r"Call get_grad_norm\(\)"):
                optimizer.get_main_grads_for_grad_norm()
        with pytest.raises(ValueError, match="not in model_sharded_state_dict"):
            subject.optimizer.sharded_state_dict(subject.chunks[0].state_dict())
        with pytest.raises(ValueError, match="fsdp_dtensor"):
            subject.sharded_state(False, {"distrib_optim_sharding_type": "fsdp_dtensor"})
        subject.chunks[0].config.finalize_model_grads_func = None
        subject.backward()
        with pytest.raises(RuntimeError, match="still being reduced"):
            subject.update()
        subject.chunks[0].finish_grad_sync()
        for param in subject.parameters().values():
            param.data = param.data.clone()
        with pytest.raises(RuntimeError, match="has moved"):
            subject.update()

    ranks(2).run(run)


@pytest.mark.parametrize("distributed", [True, False], ids=["distributed", "plain"])
def test_a_second_optimizer_takes_the_model_over(ranks, distributed):
    def run():
        expected, subject = job(distributed=distributed), job({"distributed_size": 1}, distributed=distributed)
        first = subject.optimizer
        subject.optimizer = build(first.config, subject.chunks)
        subject.scheduler.optimizer = subject.optimizer
        subject.scheduler.step(0)
        assert subject.train(2)[1][:3] == pytest.approx(expected.train(2)[1][:3], rel=1e-5)
        with pytest.raises(RuntimeError, match="newer optimizer"):
            first.step()

    ranks(2).run(run)


def test_megatrons_own_optimizer_is_refused_on_buckets_that_have_smaller_groups(ranks):
    def run():
        subject = job({"distributed_size": 1})
        from tests.integrations.megatron.training import megatron_optimizers

        with pytest.raises(RuntimeError, match="Build the model and its DistributedDataParallel again"):
            megatron_optimizers.get_megatron_optimizer(subject.optimizer.config, subject.chunks)
        assert subject.train(2)[1][:3] == pytest.approx(job().train(2)[1][:3], rel=1e-5)

    ranks(2).run(run)


def test_without_megatron_the_import_names_the_extra():
    script = "import sys; sys.modules['megatron.core'] = None; import fused_dist_adam.integrations.megatron"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=False)
    assert "pip install 'fused_dist_adam[megatron]'" in result.stderr
