import pytest
import torch
from torch import nn

import fused_dist_adam
from tests.harness import HYPER
from tests.integrations.trainers.harness import CLIP, assert_identical, assert_matches, new_net, outcome, run_example

AS_UNDER_TORCHRUN = {"TORCHELASTIC_RUN_ID": "test"}
MICROBATCHES = 2

pytestmark = pytest.mark.framework


class WithMasters(torch.optim.AdamW):
    """Torch's AdamW on fp32 copies of the weights as they are at the first step."""

    masters = None

    def step(self):
        params = self.param_groups[0]["params"]
        self.masters = self.masters or [param.detach().float() for param in params]
        for master, param in zip(self.masters, params, strict=True):
            master.grad = param.grad.float()
        self.param_groups[0]["params"] = self.masters
        super().step()
        self.param_groups[0]["params"] = params
        for master, param in zip(self.masters, params, strict=True):
            param.data.copy_(master)


def set_up(kind, precision="32-true", devices=2):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=devices, strategy="ddp" if devices > 1 else "auto", precision=precision)
    fabric.launch()
    model = new_net()
    return fabric, *fabric.setup(model, kind(model.parameters(), **HYPER))


def train(fabric, model, optimizer, steps):
    for step in steps:
        for index in range(MICROBATCHES):
            points = torch.randn(8, 8, generator=torch.Generator().manual_seed(10 * step + index))
            points = points.chunk(fabric.world_size)[fabric.global_rank]
            with fabric.no_backward_sync(model, enabled=index < MICROBATCHES - 1):
                fabric.backward(nn.functional.mse_loss(model(points), points.sin()))
        assert fabric.clip_gradients(model, optimizer, max_norm=CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
    return outcome(model, optimizer.optimizer) if type(optimizer.optimizer) is not WithMasters else None


def resumed(path, *arguments, **options):
    fabric, model, optimizer = run = set_up(*arguments, **options)
    fabric.load(path, {"model": model, "optimizer": optimizer})
    return run


def save(fabric, model, optimizer, path):
    fabric.save(path, {"model": model, "optimizer": optimizer})


def test_it_matches_torchs_adamw_and_resumes_on_another_number_of_ranks(pair, tmp_path):
    def begin():
        expected, ours = train(*set_up(torch.optim.AdamW), range(4)), set_up(fused_dist_adam.AdamW)
        train(*ours, range(2))
        save(*ours, tmp_path / "two")
        assert ours[2].distributed_size == 2
        assert_matches(train(*ours, [2, 3]), expected)
        assert_matches(train(*resumed(tmp_path / "two", torch.optim.AdamW), [2, 3]), expected)
        return expected

    expected = pair.run(begin, env=AS_UNDER_TORCHRUN, timeout=280)[0]
    alone = resumed(tmp_path / "two", fused_dist_adam.AdamW, devices=1)
    train(*alone, [2])
    save(*alone, tmp_path / "one")

    def end():
        assert_matches(train(*resumed(tmp_path / "one", fused_dist_adam.AdamW), [3]), expected)

    pair.run(end, env=AS_UNDER_TORCHRUN)


def test_bf16_true_gets_master_weights_of_the_converted_model(pair):
    def script():
        reference = set_up(WithMasters, "bf16-true")
        train(*reference, range(3))
        found = train(*set_up(fused_dist_adam.AdamW, "bf16-true"), range(3))
        masters = [entry["master_param"] for entry in found["state"].values()]
        torch.testing.assert_close(masters, reference[2].optimizer.masters, rtol=0, atol=1e-6)
        torch.testing.assert_close(found["weights"], dict(reference[1].state_dict()))

    pair.run(script, env=AS_UNDER_TORCHRUN, timeout=280)


@pytest.mark.parametrize("kind", [fused_dist_adam.AdamW, fused_dist_adam.AdamW8bit])
def test_bf16_true_resumes_exactly(pair, tmp_path, kind):
    def script():
        run = set_up(kind, "bf16-true")
        save(*run, tmp_path / "new")
        saved = train(*run, range(2))
        save(*run, tmp_path / "trained")
        expected = train(*run, [2])
        assert_identical(train(*resumed(tmp_path / "trained", kind, "bf16-true"), [2]), expected)
        assert_identical(train(*resumed(tmp_path / "new", kind, "bf16-true"), range(3)), expected)
        return saved

    saved = pair.run(script, env=AS_UNDER_TORCHRUN, timeout=280)[0]
    assert_identical(train(*resumed(tmp_path / "trained", kind, "bf16-true", devices=1), []), saved)


def test_a_group_can_be_added_through_fabrics_wrapper(pair):
    def run(kind):
        fabric, model, optimizer = set_up(lambda params, **options: kind(list(params)[:2], **options))
        optimizer.add_param_group({"params": list(model.parameters())[2:], "lr": 0.02})
        return train(fabric, model, optimizer, range(2))

    pair.run(lambda: assert_matches(run(fused_dist_adam.AdamW), run(torch.optim.AdamW)), env=AS_UNDER_TORCHRUN)


def test_the_example_trains_and_resumes(pair, tmp_path):
    def script():
        first, second = (run_example("fabric_loop.py", tmp_path / "last", "--steps", steps) for steps in (15, 1))
        assert second["losses"][0] < 0.6 * first["losses"][0]
        return float(second["optimizer"].state[second["model"].module[0].weight]["step"])

    assert pair.run(script, env=AS_UNDER_TORCHRUN, timeout=280) == [16] * 2
