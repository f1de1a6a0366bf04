"""Clipping, loss scaling, and what else scripts do to `p.grad`."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS, assert_replicas_equal, batch, new_model, rank, train

MODES = [{}, {"grad_mode": "full"}, {"capturable": True}]


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("unscale", [True, False])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("world", [1, 4])
def test_an_overflow_in_one_shard_skips_the_step_on_all(check, options, unscale, bad, world):
    def script(run):
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2), []
        weight = run.model.layers[1].weight
        for step in range(5):
            with torch.autocast("cpu", torch.bfloat16):
                loss = run.model(batch(step))
            run.backward(scaler.scale(loss + weight[7, 3] * (bad if step == 1 and rank() == world - 1 else 0)))
            if unscale:
                scaler.unscale_(run.optimizer)
                seen.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05))
            before = weight.detach().clone()
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
            assert torch.equal(before, weight) == (step == 1)
            seen.append(scaler.get_scale())
        return seen

    check(script, world=world, distributed_size=min(world, 2), tolerance=2e-4, **options)


@pytest.mark.parametrize("world", [1, 2])
def test_fp16_weights_train_under_grad_scaler(ranks, world, mode):
    def script():
        model, scaler, losses = new_model().half(), torch.amp.GradScaler("cpu", init_scale=2.0**20), []
        optimizer = fused_dist_adam.AdamW(model.parameters(), lr=0.01, grad_mode=mode, **TINY_BUCKETS)
        for _ in range(20):
            losses.append(model(batch(0)))
            scaler.scale(losses[-1]).backward()
            scaler.unscale_(optimizer)
            optimizer.clip_grad_norm(1.0)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() < 2**20
        assert losses[-1] < losses[0] / 3
        assert optimizer.state[model.layers[0].weight]["master_param"].dtype == torch.float32
        assert_replicas_equal(model)

    ranks(world).run(script)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_norm_of_ones_is_the_root_of_their_count(ranks, mode, size):
    def script():
        params = [nn.Parameter(torch.zeros(numel)) for numel in (1000, 21, 3)]
        optimizer = fused_dist_adam.AdamW(params, distributed_size=size, grad_mode=mode, **TINY_BUCKETS)
        sum(param.sum() for param in params).backward()
        assert optimizer.grad_norm() == 32
        assert nn.utils.get_total_norm([param.grad for param in params]) == pytest.approx(32)

    ranks(4).run(script)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("norm_type", [2, math.inf])
@pytest.mark.parametrize("clipper", ["ours", "foreach", "loop"])
def test_clipping_subsets(check, mode, world, norm_type, clipper):
    def script(run):
        seen = []
        for step in range(3):
            run.backward(run.model(batch(step)))
            for part, limit in ((run.model.layers[:2], 0.02), (run.model.layers[1:], 0.03)):
                params = list(part.parameters())
                if clipper == "ours":
                    seen.append(run.clip(limit, parameters=params, norm_type=norm_type))
                else:
                    seen.append(nn.utils.clip_grad_norm_(params, limit, norm_type, foreach=clipper == "foreach"))
            seen += [run.grad(param) for param in run.model.parameters()]
            run.optimizer.step()
            run.optimizer.zero_grad()
        return seen

    check(script, world=world, grad_mode=mode)


def test_logging_norms_on_one_rank(check):
    def script(run):
        run.backward(run.model(batch(0)))
        grad, seen = run.model.layers[1].weight.grad, []
        if rank() == 0:
            seen = [grad.norm(), grad.data.norm(2), grad.detach().norm(math.inf), torch.norm(grad, p="fro")]
            seen += [torch.linalg.norm(grad), torch.linalg.vector_norm(grad, dtype=torch.float64, keepdim=True)]
            assert f"{grad}{grad!r}" and grad.shape == (13, 13)
        run.optimizer.step()
        return seen

    check(script)


def test_scaling_gradients_by_hand(check, mode):
    def script(run):
        params = list(run.model.parameters())
        for step in range(2):
            run.backward(run.model(batch(step)), sync=False)
            for param in params:
                param.grad /= 3
            run.backward(run.model(batch(step + 5)))
            params[0].grad.data /= 2
            params[1].grad.mul_(torch.tensor([-4.0]))
            torch._foreach_div_([p.grad for p in params[2:4]], [2, 8])
            torch._foreach_mul_([p.grad for p in params], 0.5)
            run.optimizer.step()
            run.model.zero_grad()

    check(script, grad_mode=mode)


def test_full_gradients_can_be_edited(check):
    def script(run):
        for step in range(3):
            run.backward(run.model(batch(step)))
            nn.utils.clip_grad_value_(run.model.parameters(), 0.1)
            layer = run.model.layers[0]
            layer.weight.grad[0] = 0
            layer.bias.grad = layer.bias.grad.sign()
            run.optimizer.step()
            run.model.zero_grad(set_to_none=step == 0)

    check(script, grad_mode="full")


def test_what_needs_the_elements_raises_and_names_the_way_out(ranks):
    uses = [
        lambda p: p.grad + 1,
        lambda p: p.grad.add_(p),
        lambda p: p.grad.mul_(p.detach()),
        lambda p: p.detach().add_(p.grad),
        lambda p: p.detach().mul_(p.grad),
        lambda p: p.detach().copy_(p.grad),
        lambda p: p.grad.clone(),
        lambda p: p.grad.double().tolist(),
        lambda p: p.grad[0],
        lambda p: p.grad.numpy(),
        lambda p: p.grad.tolist(),
        lambda p: p.grad.data_ptr(),
        lambda p: p.grad.norm(1),
        lambda p: p.grad.norm(dim=0),
        lambda p: p.grad.isnan().nonzero(),
        lambda p: setattr(p.grad, "data", torch.zeros_like(p)),
        lambda p: pickle.dumps(p.grad),
        lambda p: copy.deepcopy(p.grad),
        lambda p: torch.distributed.all_reduce(p.grad),
        lambda p: nn.utils.clip_grad_value_([p], 0.1),
        lambda p: torch.optim.SGD([p]).step(),
        lambda p: torch.optim.SGD([p], foreach=True).step(),
    ]

    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model(batch(0)).backward()
        weight = model.layers[0].weight
        before = optimizer.full_grad(weight), weight.detach().clone()
        for use in uses:
            with pytest.raises(RuntimeError, match=r'full_grad.*grad_mode="full"'):
                use(weight)
        torch.testing.assert_close((optimizer.full_grad(weight), weight), before, rtol=0, atol=0)

    ranks(2).run(script)


def test_unreduced_and_outdated_gradients_have_no_norm(ranks):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        with optimizer.no_sync():
            model(batch(0)).backward()
        with pytest.raises(RuntimeError, match="grad_sync"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        old = model.layers[0].weight.grad
        model.zero_grad()
        model(batch(0)).backward()
        with pytest.raises(RuntimeError, match="no longer exists"):
            old.norm()
        model.layers[0].weight.grad = old
        with pytest.raises(RuntimeError, match="no longer exists"):
            optimizer.step()

    ranks(2).run(script)


@pytest.mark.parametrize("world", [1, 2])
def test_a_clip_factor_does_not_outlive_a_skipped_step(check, mode, world):
    def script(run):
        for zero in (run.optimizer.zero_grad, run.model.zero_grad):
            run.backward(run.model(batch(0)))
            run.clip(1e-4)
            zero()
            run.backward(run.model(batch(1)))
            run.clip(0.5)
            run.optimizer.step()
            zero()
        return train(run, 1)

    check(script, world=world, grad_mode=mode)


def test_editing_a_plain_gradient_after_our_clip_is_refused():
    model = new_model()
    optimizer = fused_dist_adam.AdamW(model.parameters(), **HYPER)
    model(batch(0)).backward()
    optimizer.clip_grad_norm(0.01)
    model.layers[0].bias.grad.add_(1)
    with pytest.raises(RuntimeError, match="Clip last"):
        optimizer.step()
