"""The steady path is taken, gives the general path's bits, and gives way to it."""

import logging
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_dist_adam
from fused_dist_adam.steady import SteadyPath
from tests.harness import HYPER, TINY_BUCKETS, Net, Ours, batch, logged, new_model, rank, train


def eventful_run(dtype, seed, **options):
    """Mostly ordinary steps, between which a script does the things that the guards are there for."""
    run, draw, norms = Ours(new_model().to(dtype), nn.Module.parameters, options), random.Random(seed), []
    weight, kept = run.model.layers[1].weight, []
    for step in range(40):
        event = draw.randrange(14)
        if event == 0:
            run.backward(run.model(batch(100 + step)), sync=draw.random() < 0.5)
        elif event == 1:
            weight.data = weight.data.clone()
        elif event == 2:
            weight.requires_grad_(not weight.requires_grad)
        run.backward(run.model(batch(step), [0, 3] if event == 3 and rank() else None))
        if event == 4:
            kept.append(run.model.layers[0].weight.grad)
        norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05) if step % 2 else run.clip(0.05))
        run.optimizer.step()
        if event != 5:
            (run.model if event == 6 else run.optimizer).zero_grad(set_to_none=event != 7)
    return norms, list(run.model.parameters()), run.optimizer.state_dict()["state"]


@pytest.mark.parametrize("world", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16])
def test_both_paths_give_the_same_bits(ranks, world, dtype, mode):
    def script():
        results, counts = [], []
        for enabled in (True, False):
            with pytest.MonkeyPatch.context() as patch, logged() as lines:
                patch.setattr(SteadyPath, "enabled", enabled)
                results.append(eventful_run(dtype, seed=1, grad_mode=mode))
            counts.append(sum("took the steady path" in line for line in lines))
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert counts[0] > 5 and counts[1] == 0

    ranks(world).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})


def test_an_ordinary_loop_is_steady_from_its_second_step_and_the_log_says_what_was_decided(ranks):
    def script():
        group = dist.new_group()  # so that no optimizer of an earlier test is in the round
        with logged(logging.INFO) as lines:
            train(Ours(new_model(), nn.Module.parameters, {"process_group": group}), 4)
        return lines

    lines = ranks(2).run(script)[1]
    assert lines == [
        "model: searched the process and found Net; pass model= to name it instead",
        "parameters: 8 tensors of 728 elements, on cpu",
        "kernel: cpu",
        "groups: rank 1 shards with ranks [0, 1]; replicas are [1]",
        "buckets: 4, in 4 messages of up to 0.000977 MiB",
        "transport: shared",
        'gradients: grad_mode="sharded", reduced by this optimizer',
        "step 2 took the steady path",
    ]


@pytest.mark.parametrize(
    "keep",
    [lambda grad, spare: grad, lambda grad, spare: grad.detach(), lambda grad, spare: setattr(spare, "grad", grad)],
    ids=["the handle", "an alias", "as another tensor's gradient"],
)
@pytest.mark.slow
def test_a_handle_is_used_again_unless_the_script_has_kept_it(ranks, keep):
    def script():
        run = Ours(new_model(), nn.Module.parameters, {})
        first, second = (layer.weight for layer in run.model.layers[:2])
        train(run, 2)
        run.backward(run.model(batch(0)))
        spare = torch.empty_like(first)
        kept, second.grad.mark = keep(first.grad, spare), True
        run.optimizer.zero_grad()
        run.backward(run.model(batch(1)))
        assert second.grad.mark and first.grad.norm() > 0
        with pytest.raises(RuntimeError, match="no longer exists"):
            (spare.grad if kept is None else kept).norm()

    ranks(2).run(script)


def test_a_small_gradient_that_a_later_hook_overwrites_was_copied(check):
    def script(run):
        def loss(run, step):
            hidden = run.model.layers[0](batch(step)[:1])
            hidden.register_hook(torch.neg_ if hasattr(run.optimizer, "no_sync") else torch.neg)
            return (hidden + run.model.layers[1].bias[None]).square().mean()

        return train(run, 4, loss=loss)

    check(script, bucket_cap_mb=1)


def test_a_gradient_that_is_late_on_one_rank_leaves_the_others_share_in_the_sum(check, mode):
    """Under a reentrant checkpoint a rank expects the gradients of the round before."""

    def loss(run, step):
        x = batch(step).requires_grad_()
        for index in range(4) if rank() == 0 or step % 2 else (0, 3):
            x = checkpoint(lambda x, index=index: x + run.model.layers[index](x).tanh(), x, use_reentrant=True)
        return x.square().mean()

    check(lambda run: train(run, 4, loss=loss), grad_mode=mode)


@pytest.mark.slow
def test_500_groups_need_about_as_many_collectives_as_2(ranks):
    def collectives(count):
        params = list(new_model(lambda: Net(width=4, depth=250)).parameters())
        groups = [{"params": params[index::count], "lr": 0.01 * 0.99**index} for index in range(count)]
        optimizer = fused_dist_adam.AdamW(groups, **HYPER | TINY_BUCKETS | {"bucket_cap_mb": 2**-5})
        for _ in range(2):
            with logged() as lines:
                sum(param.sum() for param in params).backward()
                optimizer.step()
                optimizer.zero_grad()
        dist.barrier()
        return sum(line.startswith("#") for line in lines)

    for few, many in ranks(2).run(
        lambda: (collectives(2), collectives(500)), env={"FUSED_DIST_ADAM_TRANSPORT": "native"}
    ):
        assert 4 < many <= few + 2
