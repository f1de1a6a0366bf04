"""Checks that scripts write by hand on a sharded `p.grad`."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from tests.harness import batch, new_model, rank

CHECKS = [
    lambda g: g.pow(2).sum(),
    lambda g: (g**2).sum().sqrt(),
    lambda g: torch.sum(g * g),
    lambda g: (g.data * g.detach()).sum(),
    lambda g: g.square().sum(dtype=torch.float64),
    lambda g: g.abs().pow(2.0).sum(list(range(g.ndim)), keepdim=True),
    lambda g: g.double().pow(2).sum(),
    lambda g: g.pow(2).double().sum(),
    lambda g: g.float().pow(2).mean(),
    lambda g: g.pow(2).max(),
    lambda g: g.abs().max(),
    lambda g: g.data.abs().amax(),
    lambda g: torch.max(torch.abs(g.detach().to(torch.float64))),
    lambda g: g.flatten().double().norm(),
    lambda g: g.reshape(-1).norm(math.inf),
    lambda g: torch.linalg.norm(g.ravel().double()),
    lambda g: g.contiguous().view(-1).abs().amax(0),
    lambda g: torch.dot(flat := g.flatten(), flat),
    lambda g: (flat := g.flatten().double()) @ flat,
    lambda g: g.isnan().any(),
    lambda g: (g != g).any(),
    lambda g: torch.isfinite(g).all(),
    lambda g: (~g.isfinite()).any(),
    lambda g: g.isfinite().logical_not().flatten().any(),
    lambda g: (g.isnan() | g.isinf()).any(),
    lambda g: torch.logical_or(g.isinf(), g.isnan()).any(),
    lambda g: (~g.isnan() & ~g.isinf()).all(),
    lambda g: g.isnan().any() or g.isinf().any(),
    lambda g: (g == 0).all(),
    lambda g: g.any(),
    lambda g: torch.cat([g.flatten(), torch.ones(2), g.flatten().double()]).norm(),
    lambda g: torch.cat([g.flatten().abs(), g.flatten().abs()]).max(),
]


def gradients(special=(), dtype=torch.float32, memory_format=torch.contiguous_format):
    """An optimizer, its sharded gradient, and the same as a plain tensor. Only rank 1 has the `special` values."""
    param = nn.Parameter(torch.zeros(4, 3, 5, 5, dtype=dtype).to(memory_format=memory_format))
    optimizer = fused_dist_adam.AdamW([param])
    values = torch.randn(300, generator=torch.Generator().manual_seed(rank()))
    if rank() == 1:
        values[: len(special)] = torch.tensor(special)
    local = values.view(param.shape).to(dtype)
    param.backward(local.clone())
    mean = local.float() / 2
    dist.all_reduce(mean)
    return optimizer, param.grad, mean.to(dtype).contiguous(memory_format=memory_format)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"special": [math.nan]},
        {"special": [-math.inf]},
        {"special": [math.inf, math.nan]},
        {"special": [1e20]},
        {"dtype": torch.bfloat16},
        {"memory_format": torch.channels_last},
    ],
    ids=str,
)
def test_checks_on_one_rank_match_torch(ranks, case):
    def script():
        _optimizer, grad, plain = gradients(**case)
        tolerance = 2e-2 if "dtype" in case else 1e-5
        for context in (contextlib.nullcontext, torch.inference_mode) if rank() == 0 else ():
            for index, use in enumerate(CHECKS):
                with context(), mock.patch.object(dist.ProcessGroup, "allreduce", side_effect=AssertionError):
                    actual, expected = use(grad), use(plain)
                assert type(actual) is torch.Tensor
                torch.testing.assert_close(
                    {index: actual},
                    {index: expected},
                    rtol=tolerance,
                    atol=0,
                    equal_nan=True,
                    check_dtype="dtype" not in case,  # norms are at least fp32
                )

    ranks(2).run(script)


def test_an_inf_beside_a_nan_is_not_guessed(ranks):
    def script():
        for special in ([], [math.inf]):
            _optimizer, grad, plain = gradients(special)
            assert grad.isinf().any() == plain.isinf().any()
        _optimizer, grad, _ = gradients([math.nan, math.inf])
        with pytest.raises(RuntimeError, match=r'isfinite.*full_grad.*grad_mode="full"'):
            grad.isinf().any()

    ranks(2).run(script)


def test_expressions_keep_their_value_and_views_follow_the_gradient(check):
    def script(run):
        run.backward(run.model(batch(0)))
        grad = run.model.layers[1].weight.grad
        squares, magnitudes, view = grad**2, grad.abs(), grad.view(-1)
        whole = torch.cat([param.grad.view(-1) for param in run.model.parameters()])
        magnitudes.max().zero_()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
        view.mul_(3)
        seen = [view.norm(), grad.pow(2).sum(), torch.dot(view, grad.flatten())]
        run.optimizer.step()
        run.model.layers[1].zero_grad(set_to_none=False)
        seen += [view.abs().max(), (grad == 0).all()]
        run.optimizer.zero_grad()
        run.backward(run.model(batch(1)))
        return [*seen, squares.sum(), magnitudes.max(), whole.norm()]

    check(script)


@pytest.mark.parametrize("sync", [True, False], ids=["reduced", "held back"])
def test_the_model_can_be_converted_and_converted_back_while_it_has_gradients(check, sync):
    def script(run):
        for step in range(3):
            run.backward(run.model(batch(step)), sync=sync)
            run.model.to("cpu:0").double().float()  # the first makes copies, as a move to another device does
            run.backward(run.model(batch(step + 10)))
            run.optimizer.step()
            run.model.zero_grad()

    check(script)


def test_a_trained_model_can_be_converted_with_its_last_gradients_left_in_it(ranks):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model(batch(0)).backward()
        weight = model.layers[0].weight
        norm, copy = weight.grad.norm(), weight.grad.to("cpu", copy=True)
        weight.grad.mul_(2)
        torch.testing.assert_close(copy.norm(), norm)
        model.bfloat16().share_memory()
        assert weight.grad.dtype == torch.bfloat16
        torch.testing.assert_close(weight.grad.norm(), 2 * norm)
        with pytest.raises(RuntimeError, match="full_grad"):
            weight.grad.to(copy=True).norm()
        del optimizer
        assert model.half().layers[0].weight.dtype == torch.float16

    ranks(2).run(script)


def test_what_the_statistics_cannot_answer_and_edits_of_an_expression_are_refused(ranks):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model(batch(0)).backward()
        weight, other = model.layers[0].weight, model.layers[1].weight.grad
        before = optimizer.full_grad(weight)
        for use in [
            lambda g: g.sum(),
            lambda g: g.max(),
            lambda g: g.abs().mean(),
            lambda g: g.abs().min(),
            lambda g: g.abs().max(0),
            lambda g: g.pow(2).sum(0),
            lambda g: g.pow(2).norm(),
            lambda g: g.pow(2).pow(2),
            lambda g: g.pow(3),
            lambda g: g * other,
            lambda g: g * g.abs(),
            lambda g: g.view(-1, 1) * g.view(1, -1),
            lambda g: torch.dot(g.view(-1), other.view(-1)),
            lambda g: torch.cat([g.view(-1), g.view(-1) ** 2]),
            lambda g: g.half(),
            lambda g: g.view(torch.int32),
            lambda g: g == math.inf,
            lambda g: g.isnan().sum(),
            lambda g: g.isnan().all(),
            lambda g: g.isfinite().any(),
            lambda g: g.isnan() & g.isinf(),
            lambda g: bool(g.abs()[0, 0]),
            lambda g: torch.abs(g, out=torch.empty(13, 13)),
            lambda g: g.abs_(),
            lambda g: g.double().mul_(2),
            lambda g: g.abs().zero_(),
            lambda g: torch._foreach_mul_([g.double()], 2),
            lambda g: g.masked_fill_(g.isnan(), 0),
            lambda g: setattr(g, "data", g.abs()),
            lambda g: setattr(g.abs(), "data", torch.zeros(13, 13)),
        ]:
            with pytest.raises(RuntimeError, match=r'full_grad.*grad_mode="full"'):
                use(weight.grad)
        assert torch.equal(optimizer.full_grad(weight), before)
        weight.grad = weight.grad.abs()
        with pytest.raises(RuntimeError, match="grad_sync"):
            optimizer.step()

    ranks(2).run(script)
