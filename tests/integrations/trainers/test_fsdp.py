"""Hugging Face's three ways to FSDP2, each against the same run with torch's AdamW."""

import contextlib
import functools
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.tensor import DTensor

import fused_dist_adam
from fused_dist_adam.engine import validate
from tests.harness import HYPER
from tests.integrations.trainers import test_huggingface
from tests.integrations.trainers.harness import CLIP, assert_identical, assert_matches, new_loader, new_net

pytestmark = pytest.mark.framework

FORMS = ["FULL_STATE_DICT", "SHARDED_STATE_DICT"]


@contextlib.contextmanager
def fsdp_on_cpus():
    """Accelerate picks FSDP only on accelerators, so this makes that choice for it."""
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    construct = AcceleratorState.__init__

    def choose(self, *args, fsdp_plugin=None, **kwargs):
        construct(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with mock.patch.object(AcceleratorState, "__init__", choose), mock.patch.dict(os.environ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def outcome(model, optimizer):
    optimizer = getattr(optimizer, "optimizer", optimizer)
    assert all(isinstance(param, DTensor) for group in optimizer.param_groups for param in group["params"])
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return {"weights": weights, "state": state["state"]}


def fit_trainer(folder, form, resume=None, **keywords):
    with fsdp_on_cpus():
        arguments = {"fsdp": True, "fsdp_config": {"state_dict_type": form}, "max_steps": 5}
        trainer = test_huggingface.new_trainer(folder, arguments=arguments, **keywords)
        trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-3"))
        dist.barrier()
        ours = fused_dist_adam.MuonAdamW if keywords.get("muon") else fused_dist_adam.AdamW
        assert keywords.get("sharded", True) == isinstance(trainer.optimizer.optimizer, ours)
        return outcome(trainer.model, trainer.optimizer)


@pytest.mark.parametrize("form", FORMS)
def test_the_trainer_matches_and_resumes_its_own_run_and_the_plain_trainers(pair, tmp_path, form):
    def script():
        expected = fit_trainer(tmp_path / "torch", form, sharded=False)
        whole = fit_trainer(tmp_path / "ours", form)
        assert_matches(whole, expected)
        assert_identical(fit_trainer(tmp_path / "resumed", form, tmp_path / "ours"), whole)
        assert_matches(fit_trainer(tmp_path / "switched", form, tmp_path / "torch"), expected)

    pair.run(script, timeout=280)


def test_the_trainer_drops_the_whole_weights_before_the_first_forward(pair, tmp_path):
    def script():
        with fsdp_on_cpus():
            arguments = {"fsdp": True, "max_steps": 1, "save_strategy": "no"}
            trainer = test_huggingface.new_trainer(tmp_path, arguments=arguments, low_bit=True)
            whole, alive = weakref.ref(trainer.model.lm_head.weight), []
            trainer.model.register_forward_pre_hook(lambda *_: alive.append(whole() is not None))
            trainer.train()
        assert alive == [False, False]

    pair.run(script, timeout=280)


def test_the_trainer_refuses_the_first_fsdp(pair, tmp_path):
    def script():
        with fsdp_on_cpus(), pytest.raises(ValueError, match="only FSDP2"):
            arguments = {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}}
            test_huggingface.new_trainer(tmp_path, arguments=arguments)

    pair.run(script, timeout=280)


def fit_accelerate(kind, epochs, form=FORMS[0], save=None, resume=None):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    with fsdp_on_cpus():
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=form)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, fsdp_plugin=plugin)
        net = new_net()
        optimizer = kind(net.parameters(), **HYPER)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, loader, schedule = accelerator.prepare(net, optimizer, new_loader(), schedule)
        if resume:
            accelerator.load_state(resume)
        for _ in range(epochs):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.mse_loss(model(x), y))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), CLIP)
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
        if save:
            accelerator.save_state(save)
            accelerator.wait_for_everyone()
        return outcome(model, optimizer)


@pytest.mark.parametrize("form", FORMS)
def test_prepare_matches_and_resumes_exactly(pair, tmp_path, form):
    def script():
        whole = fit_accelerate(fused_dist_adam.AdamW, 2, form)
        assert_matches(whole, fit_accelerate(torch.optim.AdamW, 2, form))
        fit_accelerate(fused_dist_adam.AdamW, 1, form, save=tmp_path)
        assert_identical(fit_accelerate(fused_dist_adam.AdamW, 1, form, resume=tmp_path), whole)

    pair.run(script, timeout=280)


def test_prepare_takes_a_model_that_is_still_where_the_backend_cannot_send_it(pair):
    """On GPUs the model stays on the CPU, which NCCL does not serve, until `prepare` shards it."""

    def script():
        with mock.patch.object(validate, "can_carry", return_value=False):
            found = fit_accelerate(fused_dist_adam.AdamW, 1)
        assert_matches(found, fit_accelerate(torch.optim.AdamW, 1))

    pair.run(script, timeout=280)


def test_prepare_does_not_lose_a_loaded_state_or_ignore_an_option(pair):
    def loaded(params, **options):
        optimizer = fused_dist_adam.AdamW(params, **options)
        saved = optimizer.state_dict()
        for entry in saved["state"].values():
            entry["step"] = torch.tensor(5.0)
        optimizer.load_state_dict(saved)
        return optimizer

    def script():
        with pytest.raises(RuntimeError, match=r"Load the checkpoint after .* prepare"):
            fit_accelerate(loaded, 1)
        with pytest.raises(ValueError, match=r"grad_mode='sharded' does not apply"):
            fit_accelerate(functools.partial(fused_dist_adam.AdamW, grad_mode="sharded"), 1)

    pair.run(script, timeout=280)


def save_tiny_mixture(folder):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 31, "hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    config = Qwen3MoeConfig(num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2, **sizes)
    Qwen3MoeForCausalLM(config).save_pretrained(folder)
    dist.barrier()


def load_sharded(folder, experts):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    return AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(fsdp_size=2, ep_size=experts)
    ).train()


@pytest.mark.parametrize("experts", [1, 2], ids=["fsdp", "with expert parallelism"])
def test_a_model_that_from_pretrained_has_sharded_matches_and_resumes(pair, tmp_path, experts):
    def fit(kind, steps, start="start", save=None):
        from transformers.distributed.checkpoint import load_optimizer_distributed, save_optimizer_distributed

        model = load_sharded(tmp_path / start, experts)
        optimizer = kind(model.parameters(), **HYPER)
        if steps[0]:
            load_optimizer_distributed(model, optimizer, str(tmp_path / start / "optimizer"))
        for step in steps:
            tokens = torch.randint(31, (2, 6), generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if save:
            model.save_pretrained(tmp_path / save)
            save_optimizer_distributed(model, optimizer, str(tmp_path / save / "optimizer"))
            dist.barrier()
        return outcome(model, optimizer)

    def script():
        save_tiny_mixture(tmp_path / "start")
        whole = fit(fused_dist_adam.AdamW, range(4))
        assert_matches(whole, fit(torch.optim.AdamW, range(4)))
        fit(fused_dist_adam.AdamW, range(2), save="half")
        assert_identical(fit(fused_dist_adam.AdamW, range(2, 4), start="half"), whole)

    pair.run(script, timeout=280)


def test_the_trainer_trains_such_a_model_with_a_layer_that_was_added_to_it(pair, tmp_path):
    def fit(sharded):
        model = load_sharded(tmp_path / "start", 2)
        torch.manual_seed(0)
        attention = model.model.layers[0].self_attn
        attention.o_proj = nn.Sequential(attention.o_proj, adapter := nn.Linear(16, 16))
        arguments = {"save_strategy": "no", "max_steps": 3}
        trainer = test_huggingface.new_trainer(tmp_path, sharded, arguments, model=model)
        trainer.train()
        return adapter.state_dict(), model.model.embed_tokens.weight.full_tensor()

    def script():
        save_tiny_mixture(tmp_path / "start")
        torch.testing.assert_close(fit(True), fit(False))

    pair.run(script, timeout=280)
