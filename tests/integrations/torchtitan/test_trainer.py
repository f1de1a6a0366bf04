"""Our configs under torchtitan's trainer and checkpointer, against its own AdamW."""

import pytest
import torch
from torch.distributed.tensor import DTensor
from torchtitan.components.optim import OptimizersContainer
from torchtitan.components.optim import optimizer as theirs

from fused_dist_adam.integrations import torchtitan as ours
from tests.harness import HYPER
from tests.integrations.torchtitan.on_cpu import new_trainer
from tests.integrations.trainers.harness import new_ranks

pytestmark = pytest.mark.framework

MATRICES = r"layers\..*\.(wqkv|wo|w1|w2|w3|w13)\.weight"


@pytest.fixture(scope="module")
def pair():
    ranks = new_ranks(2)
    yield ranks
    ranks.close()


def configs(name):
    if name == "Muon":
        return [ours.Muon.Config(pattern=MATRICES, lr=0.01), *configs("AdamW")]
    kind = theirs.AdamW if name == "theirs" else getattr(ours, name)
    return [kind.Config(pattern="norm", **HYPER | {"weight_decay": 0.0}), kind.Config(pattern=".*", **HYPER)]


def whole(values):
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    return {key: value.full_tensor() if isinstance(value, DTensor) else value.clone() for key, value in tensors.items()}


def outcome(trainer):
    (model,) = trainer.engine.model_parts
    return whole(model.state_dict()) | whole(trainer.engine.optim.optimizers.state_dict())


def fit(folder, name, **settings):
    with new_trainer(folder, configs(name), **settings) as trainer:
        trainer.train()
        return outcome(trainer)


def load(folder, name, step, **settings):
    """What a new job has after loading, without training."""
    with new_trainer(folder, configs(name), **settings) as trainer:
        trainer.engine.load_checkpoint()
        assert trainer.engine.num_completed_steps == step
        return outcome(trainer)


def assert_close(actual, expected, tolerance):
    for key, value in expected.items():
        scale = value.abs().max().item()
        torch.testing.assert_close(actual[key], value, rtol=0, atol=tolerance * scale, check_dtype=False, msg=key)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_it_matches_torchtitans_adamw_and_continues_its_run(pair, tmp_path):
    def script():
        expected = fit(tmp_path / "theirs", "theirs")
        assert_close(fit(tmp_path / "ours", "AdamW"), expected, 1e-4)
        assert_close(fit(tmp_path / "switched", "AdamW", start=tmp_path / "theirs"), expected, 1e-4)
        assert_close(fit(tmp_path / "back", "theirs", start=tmp_path / "ours"), expected, 1e-4)
        assert_close(fit(tmp_path / "8-bit", "AdamW8bit", start=tmp_path / "theirs"), expected, 0.1)

    pair.run(script, timeout=280)


def test_it_continues_a_bf16_run_of_torchtitans_adamw_which_has_no_master_weights(pair, tmp_path):
    def script():
        fit(tmp_path / "theirs", "theirs", dtype="bfloat16")
        settings = {"dtype": "bfloat16", "start": tmp_path / "theirs"}
        found = load(tmp_path / "ours", "AdamW", 2, **settings)
        assert_close(found, load(tmp_path / "again", "theirs", 2, **settings), 0)
        assert_identical(found["state.lm_head.weight.master_param"], found["lm_head.weight"].float())

    pair.run(script, timeout=280)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("AdamW", "float32"), ("AdamW", "bfloat16"), ("AdamW8bit", "bfloat16"), ("Muon", "bfloat16")],
)
def test_it_resumes_bitwise_and_on_another_mesh(pair, tmp_path, name, dtype):
    def script():
        settings = {"dtype": dtype, "start": tmp_path / "whole"}
        saving = "async" if dtype == "bfloat16" else "disabled"  # in the background, while later steps run
        uninterrupted = fit(tmp_path / "whole", name, dtype=dtype, async_mode=saving)
        assert_identical(fit(tmp_path / "resumed", name, **settings), uninterrupted)
        saved = load(tmp_path / "loaded", name, 2, **settings)
        replicas = {"data_parallel_replicate_degree": 2, "data_parallel_shard_degree": 1}
        for index, mesh in enumerate([replicas, {"tensor_parallel_degree": 2}]):
            moved = load(tmp_path / f"moved {index}", name, 2, **settings | mesh)
            assert_close(moved, saved, 0.05 if name == "AdamW8bit" else 0)  # other elements may share a block there
        assert_close(
            fit(tmp_path / "replicas", name, **settings | replicas), uninterrupted, 0.05 * (name == "AdamW8bit")
        )

    pair.run(script, timeout=280)


def test_pipeline_stages_match_torchtitans_adamw_and_resume(pair, tmp_path):
    def script():
        stages = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2, "pipeline_parallel_schedule": "1F1B"}
        stages["data_parallel_shard_degree"] = 1
        whole = fit(tmp_path / "whole", "AdamW", **stages)
        assert_close(whole, fit(tmp_path / "theirs", "theirs", **stages), 1e-4)
        assert_identical(fit(tmp_path / "resumed", "AdamW", start=tmp_path / "whole", **stages), whole)

    pair.run(script, timeout=280)


def test_muon_matches_torchs_on_the_trainers_gradients(pair, tmp_path):
    def script():
        with new_trainer(tmp_path, configs("Muon")) as trainer:
            muon = trainer.engine.optim.optimizers.optimizers[0]
            params, (group,) = list(muon.parameters()), muon.param_groups
            before = [param.detach().full_tensor() for param in params]
            copies = [[matrix.clone() for matrix in each.view(-1, *each.shape[-2:])] for each in before]
            reference = torch.optim.Muon([matrix for each in copies for matrix in each])

            def follow(*_):
                for param, matrices in zip(params, copies, strict=True):
                    grads = param.grad.full_tensor().view(len(matrices), *matrices[0].shape)
                    for matrix, grad in zip(matrices, grads, strict=True):
                        matrix.grad = grad.clone()
                reference.param_groups[0]["lr"] = group["lr"]
                reference.step()

            muon.register_step_pre_hook(follow)
            trainer.train()
        assert len(params) >= 4
        for param, start, matrices in zip(params, before, copies, strict=True):
            expected = torch.stack(matrices).view(start.shape) - start
            assert (param.detach().full_tensor() - start - expected).norm() < 0.1 * expected.norm()

    pair.run(script, timeout=280)


def test_the_container_can_prepare_it_for_a_cuda_graph_if_it_is_capturable(pair):
    def script():
        config = configs("AdamW")[1]
        model = torch.nn.Linear(2, 2)
        before, config.capturable = model.weight.detach().clone(), True
        container = OptimizersContainer.Config(optimizers=[config]).build(model_parts=[model], enable_cuda_graph=True)
        container.load_state_dict(container.state_dict())
        container.optimizers[0].param_groups[0]["lr"].fill_(0.5)
        model.weight.grad = torch.full((2, 2), 1.0 + torch.distributed.get_rank())
        container.step()
        grad = model.weight.grad
        torch.testing.assert_close(model.weight, before * (1 - 0.5 * 0.1) - 0.5 * grad / (grad + HYPER["eps"]))

    pair.run(script, timeout=280)
