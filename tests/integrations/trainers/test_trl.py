"""The recipe for TRL's GRPO, against TRL's own trainer with torch's AdamW."""

import json
import runpy

import pytest
import torch
import torch.distributed as dist

from tests.integrations.trainers.harness import EXAMPLES, assert_identical, assert_matches, outcome, run_example

pytestmark = pytest.mark.framework


def save_tiny_policy(folder):
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate(["<end>", *"0123456789 +=abcdefgh"])}
    characters = Tokenizer(models.BPE(vocabulary, []))
    characters.decoder = decoders.Fuse()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, pad_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    if dist.get_rank() == 0:
        PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>").save_pretrained(folder)
    dist.barrier()


def new_trainer(tmp_path, name, options=None, **arguments):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    recipe = runpy.run_path(str(EXAMPLES / "trl_grpo.py"))
    settings = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "max_steps": 4, "save_steps": 2, "num_generations": 2}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_completion_length": 4}
    settings |= {"use_cpu": True, "bf16": False, "disable_tqdm": True}
    kind, keywords = (recipe["ShardedGRPOTrainer"], {"optimizer_options": options}) if options else (GRPOTrainer, {})
    return kind(
        model=str(tmp_path / "policy"),
        reward_funcs=recipe["share_of_digits"],
        args=GRPOConfig(tmp_path / name, **settings | arguments),
        train_dataset=Dataset.from_dict({"prompt": [f"{a} + 1 =" for a in range(10)] * 2}),
        **keywords,
    )


def fit(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    dist.barrier()
    return outcome(trainer.model, trainer.optimizer)


@pytest.mark.parametrize("steps_per_generation", [2, 1], ids=["between steps", "between microbatches"])
def test_it_generates_without_the_state_matches_and_resumes(pair, tmp_path, steps_per_generation):
    def script():
        save_tiny_policy(tmp_path / "policy")
        arguments, options = {"steps_per_generation": steps_per_generation}, {"grad_mode": "sharded"}
        expected = fit(new_trainer(tmp_path, "torch", **arguments))
        assert all(entry["exp_avg"].any() for entry in expected["state"].values())

        trainer, has_state = new_trainer(tmp_path, "ours", options, **arguments), {True: set(), False: set()}

        def look(*_):
            has_state[torch.is_grad_enabled()].add(trainer.optimizer.optimizer.memory_report()["moments"] > 0)

        trainer.model.model.embed_tokens.register_forward_pre_hook(look)
        whole = fit(trainer)
        assert has_state == {True: {True}, False: {False}}
        assert_matches(whole, expected)
        resumed = fit(new_trainer(tmp_path, "resumed", options, **arguments), tmp_path / "ours" / "checkpoint-2")
        assert_identical(resumed, whole)

    pair.run(script, timeout=280)


def test_the_example_trains_and_resumes_and_trl_still_loads_its_own_files(pair, tmp_path):
    def script():
        save_tiny_policy(tmp_path / "policy")
        for steps in (1, 2):
            trainer = run_example("trl_grpo.py", tmp_path / "policy", tmp_path / "run", "--steps", steps)["trainer"]
            dist.barrier()
        assert trainer.optimizer.state_dict()["state"][0]["step"] == 2
        checkpoint, trainer.use_adaptive_entropy = tmp_path / "run" / "checkpoint-2", True
        if dist.get_rank() == 0:
            (checkpoint / "entropy_ctrl_state.json").write_text(
                json.dumps({"entropy_coef": 7, "last_world_entropy": 1})
            )
        dist.barrier()
        trainer._load_optimizer_and_scheduler(str(checkpoint))
        assert trainer.entropy_coef == 7

    pair.run(script, timeout=280)
