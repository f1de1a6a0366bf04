"""`grad_mode="sharded"` under each trainer, against that trainer with torch's AdamW. All clip and accumulate."""

import functools
import itertools

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import fused_dist_adam
from fused_dist_adam.gradients.handle import GradHandle
from tests.harness import assert_replicas_equal
from tests.integrations.trainers import test_accelerate, test_huggingface, test_lightning
from tests.integrations.trainers.harness import assert_matches, new_ranks, outcome

SHARDED = {"grad_mode": "sharded", "bucket_cap_mb": 0.002}

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def trio():
    ranks = new_ranks(3)
    yield ranks
    ranks.close()


def kind_of(options):
    return torch.optim.AdamW if options is None else functools.partial(fused_dist_adam.AdamW, **options)


def under_trainer(options, folder, resume):
    keywords = {"sharded": False} if options is None else {"optimizer_options": options}
    return test_huggingface.fit(folder, resume and resume / "checkpoint-3", **keywords)[0]


def under_accelerate(options, folder, resume):
    result, norms = test_accelerate.fit(kind_of(options), 1, save=folder, resume=resume)
    return result | {"norms": norms}


def under_lightning(options, folder, resume):
    return test_lightning.fit(kind_of(options), 2 if resume else 1, folder, resume and resume / "epoch=0.ckpt")[0]


@pytest.mark.parametrize("fit", [under_trainer, under_accelerate, under_lightning])
def test_it_matches_torchs_adamw_and_resumes_on_three_ranks(pair, trio, tmp_path, fit):
    def run(name, options, resume=None):
        """Also returns the kinds of gradient that the steps found, and the rounds of reduction for each step."""
        kinds, rounds = set(), []

        def look(optimizer, args, kwargs):
            kinds.update(type(param.grad) for group in optimizer.param_groups for param in group["params"])
            if options is not None:
                rounds.append(optimizer._engine.router.chosen.rounds.count)

        with register_optimizer_step_post_hook(look):
            result = fit(options, tmp_path / name, resume and tmp_path / resume)
        assert kinds == {torch.Tensor if options is None else GradHandle}
        assert options is None or rounds[1] - rounds[0] == 1 + options.get("shard_accumulation", False)
        return result

    def check(actual, expected):
        assert_matches(actual, expected)
        assert actual.get("norms", []) == pytest.approx(expected.get("norms", []), rel=1e-4)

    def begin():
        expected = run("torch", None)
        check(run("ours", SHARDED), expected)
        check(run("each", SHARDED | {"shard_accumulation": True}), expected)

    pair.run(begin, env=test_lightning.AS_UNDER_TORCHRUN, timeout=280)
    trio.run(
        lambda: check(run("ours on 3", SHARDED, "ours"), run("torch on 3", None, "torch")),
        env=test_lightning.AS_UNDER_TORCHRUN,
        timeout=280,
    )


@pytest.mark.parametrize("options", [SHARDED, SHARDED | {"shard_accumulation": True}], ids=["held back", "reduced"])
def test_the_trainer_retries_with_a_smaller_batch_after_running_out_of_memory_while_accumulating(
    pair, tmp_path, options
):
    def fit(**keywords):
        arguments = {"auto_find_batch_size": True, "per_device_train_batch_size": 3, "max_steps": 3}
        trainer = test_huggingface.new_trainer(tmp_path, arguments=arguments | {"save_strategy": "no"}, **keywords)
        forwards = itertools.count()

        def fail_in_the_second_step(module, args):
            if next(forwards) == 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        trainer.model.register_forward_pre_hook(fail_in_the_second_step)
        trainer.train()
        assert trainer.state.train_batch_size == 2
        return outcome(trainer.model, trainer.optimizer)

    pair.run(lambda: assert_matches(fit(optimizer_options=options), fit(sharded=False)))


def test_lightning_with_muon_and_then_a_fit_with_torchs_adamw(pair):
    def fit(options):
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
                self.net, self.kind = test_lightning.new_net(), kind_of(options)

            def training_step(self, batch):
                self.manual_backward(torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]))
                torch.nn.utils.clip_grad_norm_(self.parameters(), test_lightning.CLIP)
                for optimizer in self.optimizers():
                    optimizer.step()
                    optimizer.zero_grad()

            def configure_optimizers(self):
                first, *rest = self.parameters()
                return [torch.optim.Muon([first], lr=0.01), self.kind(rest, **test_lightning.HYPER)]

        module, trainers = Module(), []
        for _ in range(2):
            quiet = dict.fromkeys(
                ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
            )
            trainers.append(lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=6, **quiet))
            trainers[-1].fit(module, test_lightning.new_loader())
            module.kind = torch.optim.AdamW
        assert_replicas_equal(module)
        return module.state_dict()

    def script():
        torch.testing.assert_close(fit(SHARDED), fit(None), rtol=0, atol=5e-4)  # Muon rounds its gradients to bf16

    pair.run(script, env=test_lightning.AS_UNDER_TORCHRUN)
