"""Runs that began with bitsandbytes, torchao or DeepSpeed. The real libraries write the checkpoints."""

import copy
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import fused_dist_adam
from fused_dist_adam.checkpoint.foreign import CONVERT_DEEPSPEED
from fused_dist_adam.integrations.deepspeed import read_state_dict
from tests.checkpoint.harness import from_bytes, to_bytes
from tests.harness import HYPER, TINY_BUCKETS, decay_groups, new_model
from tests.integrations.trainers import test_huggingface

pytestmark = pytest.mark.framework


def net():
    """Both libraries quantize the first weight, and leave the small tensors in fp32."""
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 3))


def loss(model, step):
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(step))
    return (model(x.to(next(model.parameters()).dtype)).float() - 1).square().mean()


def train(model, optimizer, steps):
    with torch.compiler.set_stance("force_eager"):  # torchao would compile its update
        for step in steps:
            loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()


def flat_weights(model):
    return torch.cat([getattr(p, "full_tensor", p.detach)().detach().flatten().float() for p in model.parameters()])


def their_optimizer(library, name):
    import bitsandbytes.optim
    import torchao.optim

    return getattr({"bitsandbytes": bitsandbytes.optim, "torchao": torchao.optim}[library], name)


def assert_next_update_is_theirs(model, optimizer, reference, theirs, tolerance=1e-4):
    """Both start from the same decoded moments, and round only what they store."""
    before = flat_weights(reference)
    train(model, optimizer, [3])
    train(reference, theirs, [3])
    update, expected = flat_weights(model) - before, flat_weights(reference) - before
    assert (update - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("bitsandbytes", "AdamW"),
        ("bitsandbytes", "AdamW8bit"),
        ("torchao", "AdamW8bit"),
        ("torchao", "AdamW4bit"),
        ("torchao", "AdamWFp8"),
    ],
)
def test_a_run_goes_on_from_their_state_dict(pair, library, name):
    def script():
        start = new_model(net)
        first = their_optimizer(library, name)(decay_groups(start), **HYPER)
        train(start, first, range(3))
        file = to_bytes(first.state_dict())
        for kind, shard, tolerance in [("AdamW", False, 1e-4), ("AdamW", True, 1e-4), ("AdamW8bit", False, 0.05)]:
            model, reference = copy.deepcopy(start), copy.deepcopy(start)
            theirs = their_optimizer(library, name)(decay_groups(reference), **HYPER)
            theirs.load_state_dict(from_bytes(file))
            options = {} if shard and fully_shard(model) else TINY_BUCKETS
            optimizer = getattr(fused_dist_adam, kind)(decay_groups(model), **options)
            optimizer.load_state_dict(from_bytes(file))
            assert_next_update_is_theirs(model, optimizer, reference, theirs, tolerance)

    pair.run(script, timeout=280)


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_our_adam_goes_on_with_the_weight_decay_of_their_adam(pair, library):
    def script():
        reference = new_model(net)
        theirs = their_optimizer(library, "Adam8bit")(reference.parameters(), **HYPER)
        train(reference, theirs, range(3))
        model = copy.deepcopy(reference)
        optimizer = fused_dist_adam.Adam(model.parameters())
        optimizer.load_state_dict(from_bytes(to_bytes(theirs.state_dict())))
        assert_next_update_is_theirs(model, optimizer, reference, theirs)

    pair.run(script, timeout=280)


def test_a_run_under_fsdp2_goes_on_from_each_ranks_state_dict_of_torchao(pair):
    def script():
        reference, model = (fully_shard(new_model(net)) for _ in range(2))
        theirs = their_optimizer("torchao", "AdamW8bit")(reference.parameters(), **HYPER)
        train(reference, theirs, range(3))
        model.load_state_dict(reference.state_dict())
        optimizer = fused_dist_adam.AdamW(model.parameters())
        optimizer.load_state_dict(theirs.state_dict())
        assert_next_update_is_theirs(model, optimizer, reference, theirs)

    pair.run(script, timeout=280)


def test_a_run_goes_on_from_torchaos_dcp_folder_once_it_is_one_file(pair, tmp_path):
    def script():
        reference, model = (fully_shard(new_model(net)) for _ in range(2))
        theirs = their_optimizer("torchao", "AdamW8bit")(reference.parameters(), **HYPER)
        train(reference, theirs, range(3))
        dcp.save(get_optimizer_state_dict(reference, theirs), checkpoint_id=tmp_path / "folder")
        dcp_to_torch_save(tmp_path / "folder", file := tmp_path / str(dist.get_rank()))
        model.load_state_dict(reference.state_dict())
        optimizer = fused_dist_adam.AdamW(model.parameters())
        optimizer.load_state_dict(torch.load(file))
        assert_next_update_is_theirs(model, optimizer, reference, theirs)

    pair.run(script, timeout=280)


@pytest.mark.parametrize("name", ["Lion", "AdEMAMix", "LAMB"])
def test_bitsandbytes_other_optimizers_are_refused(pair, name):
    def script():
        model = new_model(net)
        theirs = their_optimizer("bitsandbytes", name)(model.parameters())
        train(model, theirs, [0])
        with pytest.raises(ValueError, match=r"not Adam or AdamW|betas"):
            fused_dist_adam.AdamW(model.parameters()).load_state_dict(theirs.state_dict())

    pair.run(script, timeout=280)


def under_deepspeed(model, groups, stage, zero=None, **config):
    import deepspeed

    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}, "gradient_clipping": 0}
    config["zero_optimization"] |= {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5} | (zero or {})
    optimizer = torch.optim.AdamW(groups, **HYPER)
    # It would compile its own collectives for CPUs, and falls back on gloo's without them.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]


def follow_the_advice(error, folder):
    """Run the command that the error gives."""
    _, _, module, *arguments = re.search("`(.*)`", str(error))[1].replace("FOLDER/global_stepN", str(folder)).split()
    if dist.get_rank() == 0:
        with mock.patch.object(sys, "argv", [module, *arguments, "--num_extract_workers=1", "--num_merge_workers=1"]):
            runpy.run_module(module, run_name="__main__")
    dist.barrier()


@pytest.mark.parametrize(("stage", "dtype"), [(1, torch.float32), (2, torch.bfloat16), (3, torch.float32)], ids=str)
def test_a_zero_folder_is_named_and_loads_after_the_conversion_that_the_error_gives(pair, tmp_path, stage, dtype):
    def step(engine, index):
        engine.backward(loss(engine, index))
        engine.step()

    def weights(engine, tag):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        engine.save_checkpoint(tmp_path, tag)
        return get_fp32_state_dict_from_zero_checkpoint(tmp_path, tag)

    def script():
        reference = new_model(net).to(dtype)
        engine = under_deepspeed(reference, decay_groups(reference), stage, bf16={"enabled": dtype == torch.bfloat16})
        for index in range(3):
            step(engine, index)
        before = weights(engine, "global_step3")
        step(engine, 3)
        expected = weights(engine, "global_step4")

        folder, model = tmp_path / "global_step3", new_model(net).to(dtype)
        model.load_state_dict(before)
        optimizer = fused_dist_adam.AdamW(decay_groups(model)[::-1], **TINY_BUCKETS)
        file = torch.load(min(folder.glob("*optim_states.pt")), weights_only=False)
        part = file["optimizer_state_dict"]
        for saved in (part.get("base_optimizer_state") or part["optimizer_state_dict"], part, file):
            with pytest.raises(ValueError, match="DeepSpeed ZeRO") as error:
                optimizer.load_state_dict(saved)
        with pytest.raises(ValueError, match="ds_to_universal"):
            read_state_dict(folder, model, optimizer)
        follow_the_advice(error.value, folder)
        converted = f"{folder}_universal"
        with pytest.raises(ValueError, match=r"no parameter '0\.0\.bias'"):
            read_state_dict(converted, nn.Sequential(model), optimizer)
        with pytest.raises(ValueError, match="build the same groups"):
            read_state_dict(converted, model, torch.optim.AdamW(model.parameters()))

        optimizer.load_state_dict(read_state_dict(converted, model, optimizer))
        train(model, optimizer, [3])
        state = optimizer.state_dict()["state"]
        position = {param: index for index, param in enumerate(optimizer.parameters())}
        for name, param in model.named_parameters():
            master = state[position[param]].get("master_param", param.detach())
            torch.testing.assert_close(master - before[name], expected[name] - before[name], rtol=1e-3, atol=1e-6)

    pair.run(script, timeout=280)


def test_a_large_stage_3_run_goes_on_under_fsdp2_with_checkpointed_and_thawed_layers(pair, tmp_path):
    """Stage 3 cuts each group into sub-groups, by default of a billion elements for each rank."""

    def deep():
        return nn.Sequential(*net(), nn.Linear(3, 3))

    def script():
        reference, first = new_model(deep), new_model(deep)
        for each in reference, first:
            each[3].requires_grad_(False)
        engine = under_deepspeed(first, decay_groups(first), 3, zero={"sub_group_size": 1})
        theirs = torch.optim.AdamW(decay_groups(reference), **HYPER)
        train(reference, theirs, range(3))
        for index in range(3):
            engine.backward(loss(engine, index))
            engine.step()
        engine.save_checkpoint(tmp_path, "global_step3")
        follow_the_advice(CONVERT_DEEPSPEED, tmp_path / "global_step3")

        model = copy.deepcopy(reference.requires_grad_())
        model[0] = checkpoint_wrapper(model[0])
        optimizer = fused_dist_adam.AdamW(decay_groups(fully_shard(model)))
        optimizer.load_state_dict(read_state_dict(tmp_path / "global_step3_universal", model, optimizer))
        assert_next_update_is_theirs(model, optimizer, reference, theirs)

    pair.run(script, timeout=280)


def save_as_a_trainer_under_deepspeed(folder):
    """With an optimizer in DeepSpeed's config, all parameters are in one group, and the scheduler knows only that."""
    _, trainer = test_huggingface.fit(folder, sharded=False, arguments={"max_steps": 5})
    checkpoint, model = folder / "checkpoint-3", test_huggingface.new_trainer(folder).model
    engine, tokens = under_deepspeed(model, model.parameters(), 2), torch.arange(6)[None]
    trainer.lr_scheduler = None
    schedule = trainer.create_scheduler(5, engine.basic_optimizer)
    schedule.base_lrs = [trainer.args.learning_rate]
    for _ in range(3):
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        schedule.step()
    engine.save_checkpoint(checkpoint, "global_step3")
    if dist.get_rank() == 0:
        Path(checkpoint, "optimizer.pt").unlink()
        torch.save(schedule.state_dict(), checkpoint / "scheduler.pt")
    dist.barrier()
    return checkpoint


def test_the_trainer_goes_on_with_deepspeeds_state_and_schedule(pair, tmp_path):
    def resume(checkpoint, **arguments):
        arguments = {"max_steps": 5, "save_strategy": "no"} | arguments
        trainer, rates = test_huggingface.new_trainer(tmp_path / "resumed", arguments=arguments), []
        trainer.create_optimizer().register_step_pre_hook(
            lambda optimizer, *_: rates.extend(group["lr"] for group in optimizer.param_groups)
        )
        trainer.train(resume_from_checkpoint=str(checkpoint))
        assert {float(entry["step"]) for entry in trainer.optimizer.state_dict()["state"].values()} == {5}
        assert rates == pytest.approx([0.01 * 2 / 3] * 2 + [0.01 / 3] * 2)

    def delete(remove, path):
        dist.barrier()
        if dist.get_rank() == 0:
            remove(path)
        dist.barrier()

    def script():
        checkpoint = save_as_a_trainer_under_deepspeed(tmp_path)
        with pytest.raises(ValueError, match="ds_to_universal") as error:
            resume(checkpoint)
        follow_the_advice(error.value, checkpoint / "global_step3")
        resume(checkpoint)
        delete(shutil.rmtree, checkpoint / "global_step3")  # to save space
        resume(checkpoint)
        delete(Path.unlink, checkpoint / "scheduler.pt")  # there is none if DeepSpeed's config has a scheduler
        resume(checkpoint)
        with pytest.raises(ValueError, match="lr_scheduler_type"):
            resume(checkpoint, learning_rate=0.001)

    pair.run(script, timeout=280)
