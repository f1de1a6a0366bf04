import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from tests.harness import HYPER
from tests.integrations.trainers.harness import (
    CLIP,
    assert_identical,
    assert_matches,
    new_loader,
    new_net,
    outcome,
    run_example,
)

pytestmark = pytest.mark.framework


def fit(kind, epochs, save=None, resume=None, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    net = new_net()
    optimizer = kind(net.parameters(), **HYPER | options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, schedule = accelerator.prepare(net, optimizer, new_loader(), schedule)
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    if resume:
        accelerator.load_state(resume)
    norms = []
    for _ in range(epochs):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), CLIP)))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    return outcome(net, optimizer), norms


def test_it_matches_torchs_adamw_and_resumes_exactly(pair, tmp_path):
    def script():
        expected, expected_norms = fit(torch.optim.AdamW, 2)
        whole, norms = fit(fused_dist_adam.AdamW, 2)
        assert_matches(whole, expected)
        assert norms == pytest.approx(expected_norms, rel=1e-4) and min(norms) > CLIP
        fit(fused_dist_adam.AdamW, 1, save=tmp_path)
        assert_identical(fit(fused_dist_adam.AdamW, 1, resume=tmp_path)[0], whole)
        assert_matches(fit(torch.optim.AdamW, 1, resume=tmp_path)[0], expected)

    pair.run(script, timeout=280)


def test_prepare_takes_an_optimizer_that_is_older_than_the_process_group(pair):
    def script():
        def built_early(params, **options):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(dist.distributed_c10d._world, "default_pg", None)
                optimizer = fused_dist_adam.AdamW(params, **options)
            assert not optimizer._engine.topology.is_distributed
            return optimizer

        assert_matches(fit(built_early, 1)[0], fit(torch.optim.AdamW, 1)[0])

    pair.run(script)


def test_the_example_trains_and_resumes(pair, tmp_path):
    def script():
        for epochs in (1, 2):
            variables = run_example("accelerate_loop.py", tmp_path, "--epochs", epochs)
            dist.barrier()
        return float(variables["optimizer"].state_dict()["state"][0]["step"]), variables["epoch"]

    assert pair.run(script) == [(16, 1)] * 2
