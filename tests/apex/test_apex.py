"""Scripts written for Apex's DistributedFusedAdam."""

import pytest
import torch
from torch import nn

from fused_dist_adam import DistributedFusedAdam
from tests.harness import HYPER, batch, compare, new_model, rank, train


def is_ours(run):
    return isinstance(run.optimizer, DistributedFusedAdam)


def test_positional_arguments_follow_apex_when_the_third_is_a_bool():
    param = nn.Parameter(torch.ones(3))
    optimizer = DistributedFusedAdam([param], 0.1, False, (0.5, 0.75), 0.0, False, 0.25, device="cpu")
    param.grad = torch.full((3,), 0.75)
    optimizer.step()  # g = 1 with L2 decay, so m = 0.5 and v = 0.25, and no correction applies
    torch.testing.assert_close(param, torch.full((3,), 0.9))
    assert list(optimizer.parameters()) == [param]


def test_hints_warn_once_and_a_wrong_device_raises():
    with pytest.warns(UserWarning, match="has no effect") as caught:
        compare(train, nccl_ub=True, contiguous_param_buffer=True)
    hints = [str(warning.message).split("=")[0] for warning in caught if warning.category is UserWarning]
    assert hints == ["contiguous_param_buffer", "nccl_ub"]
    with pytest.raises(ValueError, match="Move the model"):
        DistributedFusedAdam(new_model().parameters(), device="cuda")


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"dtype": torch.float16, "with_scaled_states": True},
        {"dtype": torch.bfloat16, "with_scaled_states": True},
        {"param_sync_dtype": torch.int64},
        {"param_sync_dtype": torch.float64, "grad_sync_dtype": torch.float64},
    ],
    ids=str,
)
def test_state_and_wire_dtypes(ranks, world, options):
    def script():
        ours = compare(lambda run: train(run, clip=10), tolerance=2e-3 if "dtype" in options else 2e-5, **options)
        assert {info.state["exp_avg"].dtype for info in ours.optimizer._engine.infos} == {
            options.get("dtype", torch.float32)
        }

    ranks(world).run(script)


def test_scaled_state_tracks_fp32_where_plain_fp16_underflows(ranks):
    def moved(**options):
        param = nn.Parameter(torch.zeros(1000))
        optimizer = DistributedFusedAdam([param], lr=0.01, **options)
        for step in range(30):
            noise = torch.randn(1000, generator=torch.Generator().manual_seed(step + 100 * rank()))
            (param * (1 + noise) * 1e-5).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return param.detach()

    def script():
        exact = moved()
        plain, scaled = (moved(dtype=torch.float16, with_scaled_states=flag) for flag in (False, True))
        assert (scaled - exact).norm() < 0.002 * exact.norm() < 0.002 * (plain - exact).norm()

    ranks(2).run(script)


@pytest.mark.filterwarnings("ignore:init_params_bucket")
@pytest.mark.parametrize("world", [1, 2])
def test_init_params_sets_dtypes_for_any_subset(ranks, world):
    def script(run):
        layers, optimizer = run.model.layers, run.optimizer
        if is_ours(run):
            optimizer.init_params(reversed(list(layers[2].parameters())), dtype=torch.float32)
            optimizer.init_params_bucket(layers[0].weight, dtype=torch.float16, grad_sync_dtype=torch.bfloat16)
            optimizer.init_params([layers[1].bias])
            optimizer.init_params(dtype=torch.bfloat16)
            optimizer.init_param_buffer()
            dtypes = [optimizer.state[p]["exp_avg"].dtype for p in run.model.parameters()]
            half, brain, full = torch.float16, torch.bfloat16, torch.float32
            assert dtypes == [half, brain, brain, full, full, full, brain, brain]
        return train(run, clip=10)

    ranks(world).run(lambda: compare(script, tolerance=2e-3, bucket_cap_mb=1) and None)


def test_init_params_refuses_late_or_unequal_calls(ranks):
    def script():
        model = new_model()
        optimizer = DistributedFusedAdam(model.parameters())
        with pytest.raises(ValueError, match="same on all"):
            optimizer.init_params(model.layers[rank()].parameters(), dtype=torch.bfloat16)
        with pytest.raises(ValueError, match="not among"):
            optimizer.init_params([torch.ones(1)] if rank() else [])
        model(batch(0)).backward()
        with pytest.raises(RuntimeError, match="before the first backward"):
            optimizer.init_params(dtype=torch.bfloat16)

    ranks(2).run(script)


class FusedWeightGradient(torch.autograd.Function):
    """Adds the weight's gradient to `main_grad` behind autograd's back, as Transformer Engine does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        ctx.weight.main_grad.numpy()[...] += (grad.t() @ ctx.x).detach().numpy()
        return grad @ ctx.weight, None


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("use", ["main_grad", "as .grad", "copied in"])
def test_gradients_in_the_contiguous_buffer_count_once(check, world, use):
    def backward(run, seed, sync):
        weight, x = run.model.layers[0].weight, batch(seed)
        if is_ours(run) and use == "copied in":
            params = list(run.model.parameters())
            for param, grad in zip(params, torch.autograd.grad(run.model(x @ weight.t()), params), strict=True):
                param.main_grad.add_(grad)
        else:
            fused = is_ours(run) and use == "main_grad"
            run.backward(run.model(FusedWeightGradient.apply(x, weight) if fused else x @ weight.t()), sync)

    def script(run):
        norms = []
        for step in range(3):
            run.optimizer.zero_grad()
            for param in run.model.parameters() if is_ours(run) else ():
                setattr(param, "grad" if use == "as .grad" else "main_grad", run.optimizer.grad_buffer_view(param))
            for micro in range(3):
                backward(run, 3 * step + micro, sync=micro == 2 or step == 1)
            stock = step == 2 and use != "copied in"
            norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05) if stock else run.clip(0.05))
            run.optimizer.step()
        return norms

    check(script, world=world, contiguous_grad_buffer=True)


def test_the_gradient_buffer_is_refused_where_nothing_would_reduce_it(ranks):
    def script():
        model = new_model()
        for options, message in [({}, "contiguous_grad_buffer"), ({"contiguous_grad_buffer": True}, "sharded")]:
            optimizer = DistributedFusedAdam(model.parameters(), grad_mode="external", **options)
            with pytest.raises(RuntimeError, match=message):
                optimizer.grad_buffer_view(model.layers[0].bias)

    ranks(2).run(script)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("unscale_first", [True, False])
def test_grad_scaler_passed_to_the_optimizer(check, world, unscale_first):
    def script(run):
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=256), []
        for step in range(4):
            loss = run.model(batch(step)) * (torch.inf if step == 1 and rank() == 0 else 1)
            run.backward(scaler.scale(loss), sync=not is_ours(run))
            if unscale_first:
                run.optimizer.unscale_grads(grad_scaler=scaler) if is_ours(run) else scaler.unscale_(run.optimizer)
                seen.append(run.clip(0.05).nan_to_num(0, 0))
            run.optimizer.step(grad_scaler=scaler) if is_ours(run) else scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
        return seen, scaler.get_scale()

    check(script, world=world)


def test_unscaling_by_a_given_factor(ranks):
    def script():
        model = new_model()
        optimizer = DistributedFusedAdam(model.parameters(), **HYPER)
        with optimizer.no_sync(greedy_grad_copy=True):
            model(batch(0)).backward()
        before = optimizer.grad_norm(parameters=None, norm_type=2, force=True)
        optimizer.unscale_grads(inv_scale=torch.tensor([0.25]))
        after = optimizer.clip_grad_norm(100)
        assert (after.shape, after.dtype, after) == ((), torch.float32, before / 4)

    ranks(2).run(script)
