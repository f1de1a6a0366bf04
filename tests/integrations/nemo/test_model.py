"""A real ModelPT under Lightning, configured from YAML alone."""

import contextlib
import importlib
import io
import multiprocessing
import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]
OURS = "{name: distributed_fused_adam, distributed_size: 2}"

pytestmark = pytest.mark.framework


def fit(*args, **kwargs):
    """Returns the weights, and the first moments that this rank holds."""
    from tests.integrations.nemo.model import fit

    model = fit(*args, **kwargs)
    moments = [state["exp_avg"] for state in model._optimizer.state.values()]
    parts = [each.to_local() if hasattr(each, "to_local") else each for each in moments]  # torch's are plain
    return model.state_dict(), torch.cat([part.flatten() for part in parts])


@pytest.fixture(scope="module")
def adamw(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adamw")
    return folder, *ranks.run(fit, "{name: adamw}", save=folder)[0]


@pytest.mark.parametrize(
    ("options", "shards"),
    [
        ("distributed_size: 2", 2),
        ("lock_timeout: 5, dtype: fp32, bucket_cap_mb: 0.01, checkpoint_timeout: 60", 4),
        ("disable_distributed_parameters: true", 1),
        ("distribute_within_nodes: true, distributed_size: 4", 4),
    ],
)
def test_it_trains_and_clips_as_with_adamw(ranks, adamw, options, shards):
    _, expected, moments = adamw
    results = ranks.run(fit, f"{{name: distributed_fused_adam, {options}}}")
    for weights, _ in results:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
    held = torch.cat([part for _, part in results])
    assert len(held) == len(moments) * 4 // shards
    assert held.square().sum().item() == pytest.approx(moments.square().sum().item() * 4 / shards, rel=1e-4)


def test_it_saves_and_resumes_at_any_size_and_as_adamw(ranks, adamw, tmp_path):
    folder, expected, _ = adamw
    ranks.run(fit, OURS, save=tmp_path)
    saved = tmp_path / "step=2.ckpt"
    for optim, source in [
        (OURS, saved),
        ("{name: distributed_fused_adam}", saved),
        ("{name: adamw}", saved),
        (OURS, folder / "step=2.ckpt"),
    ]:
        torch.testing.assert_close(ranks.run(fit, optim, seed=1, resume=source)[0][0], expected, rtol=0, atol=1e-6)


def test_a_size_that_does_not_divide_stops_the_fit(ranks):
    def run():
        with pytest.raises(ValueError, match=r"distributed_size=3 does not divide the 4 .* \[1, 2, 4\]"):
            fit("{name: distributed_fused_adam, distributed_size: 3}")

    ranks.run(run)


def test_the_example_learns(ranks):
    def run():
        import tests.integrations.nemo.model  # noqa: F401  # switches the telemetry off

        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(ROOT / "examples" / "nemo_model.py"))["main"](["--devices", "4", "--steps", "41"])
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output.getvalue())]

    losses = ranks.run(run)[0]
    assert losses[-1] < losses[0] / 3


def without_ranks():
    from nemo.core.optim import get_optimizer

    from fused_dist_adam.integrations import nemo as plugin
    from tests.integrations.nemo import model

    early, _ = model.Model(model.config(OURS), model.trainer()).setup_optimization()
    with pytest.raises(RuntimeError, match="before the ranks had started"):
        early.step()
    with pytest.raises(ValueError, match="distributed_size=2 does not divide the 1"):
        model.fit(OURS, devices=1, strategy="auto")
    model.fit("{name: distributed_fused_adam, distribute_within_nodes: true}", devices=1, strategy="auto")

    importlib.reload(plugin)  # the name is taken now, as it is when Apex is installed
    assert get_optimizer("distributed_fused_adam").func is plugin.MegatronDistributedFusedAdam


@pytest.mark.usefixtures("ranks")  # whose fork server has imported NeMo
def test_before_the_ranks_start_and_in_one_process():
    process = multiprocessing.get_context("forkserver").Process(target=without_ranks, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
