from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fused_dist_adam
from tests.harness import logged
from tests.integrations.trainers.harness import CLIP, assert_identical, assert_matches, outcome, run_example

pytestmark = pytest.mark.framework


def new_trainer(folder, sharded=True, arguments=None, **keywords):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    from fused_dist_adam.integrations.huggingface import ShardedTrainer

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=31,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(31, (32, 6))]
    settings = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "adam_beta2": 0.9, "weight_decay": 0.1}
    settings |= {"max_grad_norm": CLIP, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    settings |= {"max_steps": 7, "warmup_steps": 2, "save_steps": 3, "logging_steps": 1}
    args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings | (arguments or {}))
    kind = ShardedTrainer if sharded else Trainer
    keywords.setdefault("model", LlamaForCausalLM(config))
    return kind(args=args, train_dataset=rows, eval_dataset=rows[:4], **keywords)


def fit(folder, resume=None, **keywords):
    trainer = new_trainer(folder, **keywords)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    dist.barrier()
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return outcome(trainer.model, trainer.optimizer) | {"norms": norms}, trainer


@pytest.fixture(scope="module")
def reference(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    return pair.run(lambda: fit(folder, sharded=False)[0], timeout=280)[0], folder


def test_it_matches_the_plain_trainer_and_resumes_exactly(pair, reference, tmp_path):
    expected, _ = reference

    def script():
        whole, trainer = fit(tmp_path / "whole", optimizer_options={"bucket_cap_mb": 0.002})
        assert_matches(whole, expected)
        assert whole["norms"] == pytest.approx(expected["norms"], rel=1e-4) and min(whole["norms"]) > CLIP
        held = sum(entry["exp_avg"].numel() for entry in trainer.optimizer.state.values())
        assert held < trainer.model.num_parameters()
        final = torch.load(tmp_path / "whole" / "checkpoint-7" / "optimizer.pt", weights_only=True)
        assert_identical(final["state"], whole["state"])
        assert_identical(fit(tmp_path / "resumed", tmp_path / "whole" / "checkpoint-3")[0], whole)
        assert_matches(fit(tmp_path / "plain", tmp_path / "whole" / "checkpoint-3", sharded=False)[0], expected)

    pair.run(script)


def test_it_resumes_a_checkpoint_of_the_plain_trainer(pair, reference, tmp_path):
    expected, folder = reference
    pair.run(lambda: assert_matches(fit(tmp_path, folder / "checkpoint-3")[0], expected))


def test_overlap_evaluation_and_keeping_the_best_change_nothing(pair, reference, tmp_path):
    def script():
        arguments = {
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_strategy": "best",
            "metric_for_best_model": "loss",
        }
        options = {"overlap_param_sync": True, "sharded_checkpoints": True}
        trainer = new_trainer(tmp_path, arguments=arguments, optimizer_options=options)
        trainer.train()
        dist.barrier()
        assert trainer._sharded()._engine.overlap.models == [trainer.model]
        state = trainer._sharded().state_dict(sharded=False)["state"]
        assert_matches({"weights": trainer.model.state_dict(), "state": state}, reference[0])
        assert torch.load(tmp_path / "checkpoint-3" / "optimizer.pt", weights_only=True)["state"][0]["step"] == 3

    pair.run(script)


def test_each_node_can_save_its_own_copy(pair, tmp_path):
    def script():
        from transformers import TrainingArguments

        folder = tmp_path / str(dist.get_rank())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TrainingArguments, "local_process_index", 0)  # as on two nodes of one rank
            result, _ = fit(folder, arguments={"save_on_each_node": True, "max_steps": 2})
        saved = torch.load(folder / "checkpoint-2" / "optimizer.pt", weights_only=True)
        assert_identical(saved["state"], result["state"])

    pair.run(script)


def test_settings_that_would_be_ignored_are_refused(pair, tmp_path):
    def script():
        with pytest.raises(ValueError, match='optim="adafactor"'):
            new_trainer(tmp_path, arguments={"optim": "adafactor"}).train()
        given = {"optimizer_cls_and_kwargs": (fused_dist_adam.AdamW, {})}
        with pytest.raises(ValueError, match="given another"):
            new_trainer(tmp_path, optimizer_options={"distributed_size": 1}, **given)
        for name in ("weight_decay", "lr"):
            with pytest.raises(ValueError, match="TrainingArguments"):
                new_trainer(tmp_path, optimizer_options={name: 0.1})

    pair.run(script)


def test_the_trainer_tells_the_optimizer_its_model(pair, tmp_path):
    def script():
        trainer = new_trainer(tmp_path)
        with logged() as lines:
            optimizer = trainer.create_optimizer()
        assert type(optimizer) is fused_dist_adam.AdamW and lines and not any("searched" in line for line in lines)
        with pytest.raises(ValueError, match="passes its own model"):
            new_trainer(tmp_path, optimizer_options={"model": trainer.model})

    pair.run(script)


def test_the_plain_trainer_names_the_integration_instead_of_hanging(pair, tmp_path):
    def script():
        given = fused_dist_adam.AdamW, {"checkpoint_timeout": timedelta(seconds=0.5)}
        arguments = {"max_steps": 1, "save_strategy": "no"}
        trainer = new_trainer(tmp_path, sharded=False, arguments=arguments, optimizer_cls_and_kwargs=given)
        trainer.train()
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"integrations\.huggingface"):
                trainer._save_optimizer_and_scheduler(str(tmp_path))

    pair.run(script)


def test_the_example_trains_and_resumes(pair, tmp_path):
    def script():
        for steps in (2, 3):
            trainer = run_example("hf_trainer.py", tmp_path, "--steps", steps)["trainer"]
            dist.barrier()
        assert trainer.args.world_size == 2 and trainer.optimizer.state_dict()["state"][0]["step"] == 3

    pair.run(script)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
