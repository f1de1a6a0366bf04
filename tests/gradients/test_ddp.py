"""Scripts that keep their DistributedDataParallel wrapper."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS, assert_replicas_equal, assert_same_training, batch, new_model, rank


@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}, {"static_graph": True}],
    ids=str,
)
@pytest.mark.slow
def test_the_wrapper_reduces_once_and_state_is_sharded(ranks, wrapped_first, options):
    def script():
        model = new_model()
        reference = DDP(copy.deepcopy(model), **options)
        expected = torch.optim.AdamW(reference.parameters(), **HYPER)
        wrapper = DDP(model, **options) if wrapped_first else None
        optimizer = fused_dist_adam.AdamW(model.parameters(), **HYPER, **TINY_BUCKETS)
        wrapper = wrapper or DDP(model, **options)
        optimizer._engine.domain.transport.reduce = None
        for step in range(3):
            order = [0, 1 + rank()] if "find_unused_parameters" in options else None
            for module, each in ((reference, expected), (wrapper, optimizer)):
                if step:
                    with module.no_sync():
                        module(batch(step + 10), order).backward()
                module(batch(step), order).backward()
                nn.utils.clip_grad_value_(module.parameters(), 0.1)
                each.step()
                each.zero_grad(set_to_none=step != 1)
        assert_same_training(model, optimizer, reference, expected)
        assert optimizer.state[model.layers[0].weight]["exp_avg"].numel() < 13 * 13

    ranks(2).run(script)


@pytest.mark.slow
def test_a_wrapper_over_a_subgroup_needs_process_group(ranks):
    def script():
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        model = new_model(seed=rank() % 2)
        before = copy.deepcopy(model.state_dict())
        wrapper = DDP(model, process_group=group)
        with pytest.raises(ValueError, match="process_group"):
            fused_dist_adam.AdamW(model.parameters())
        torch.testing.assert_close(model.state_dict(), before)
        optimizer = fused_dist_adam.AdamW(model.parameters(), process_group=group)
        wrapper(batch(0)).backward()
        optimizer.step()

        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        wrapper = DDP(model, process_group=group)
        with pytest.raises(ValueError, match="process_group"):
            wrapper(batch(0)).backward()

    ranks(4).run(script)


@pytest.mark.parametrize("kind", ["outside", "unfrozen"])
@pytest.mark.slow
def test_parameters_that_the_wrapper_does_not_reduce_are_refused(ranks, kind):
    def script():
        model, outside = new_model(), nn.ParameterList([extra := nn.Parameter(torch.ones(()))])
        model.layers[0].bias.requires_grad_(kind != "unfrozen")
        wrapper = DDP(model)
        optimizer = fused_dist_adam.AdamW([*model.parameters(), *outside])
        model.requires_grad_()
        (wrapper(batch(0)) * (extra if kind == "outside" else 1)).backward()
        with pytest.raises(RuntimeError, match="does not reduce"):
            optimizer.step()

    ranks(2).run(script)


@pytest.mark.parametrize("how", ["bare model", "no_sync", "external"])
def test_gradients_that_nothing_has_reduced_are_refused(ranks, how):
    def script():
        model = new_model()
        wrapper = DDP(model)
        optimizer = fused_dist_adam.AdamW(model.parameters(), grad_mode="external" if how == "external" else "auto")
        before = copy.deepcopy(model.state_dict())
        with wrapper.no_sync():
            (wrapper if how == "no_sync" else model)(batch(0)).backward()
        with pytest.raises(RuntimeError, match="gradients differ between the ranks"):
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), before)

    ranks(2).run(script)


@pytest.mark.parametrize(
    "edit",
    [
        torch.Tensor.sign_,
        lambda grad: grad.mul_(torch.rand_like(grad) > 0.1),
        lambda grad: grad.add_(torch.randn_like(grad)),
    ],
    ids=["unreduced signs", "dropout", "noise"],
)
def test_gradients_that_differ_but_have_the_same_norm_are_refused(ranks, edit):
    def script():
        optimizer = fused_dist_adam.AdamW([weight := nn.Parameter(torch.ones(64, 64))], grad_mode="external")
        torch.manual_seed(rank() * (edit is torch.Tensor.sign_))
        grad = torch.randn(64, 64)
        torch.manual_seed(rank() + 2)
        weight.grad = edit(grad).div_(grad.norm())
        with pytest.raises(RuntimeError, match="gradients differ between the ranks"):
            optimizer.step()

    ranks(2).run(script)


@pytest.mark.parametrize("how", ["one row", "through .data", "clip"])
@pytest.mark.parametrize("grad_mode", ["auto", "full"])
def test_one_edit_of_any_gradient_on_one_rank_is_refused(ranks, grad_mode, how):
    def script():
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))
        forward = DDP(model) if grad_mode == "auto" else model
        optimizer = fused_dist_adam.AdamW(model.parameters(), grad_mode=grad_mode)
        for layer in model:
            forward(torch.randn(4, 64)).square().sum().backward()
            if how == "clip":
                optimizer.clip_grad_norm(1e-9 * (1 + rank()), layer.weight)
            elif rank() == 1:
                grad = layer.weight.grad.data if how == "through .data" else layer.weight.grad
                grad[grad.norm(dim=1).argmax()] = 0
            with pytest.raises(RuntimeError, match="gradients differ between the ranks"):
                optimizer.step()
            optimizer.zero_grad()

    ranks(2).run(script)


def test_gradients_that_differ_by_rounding_are_accepted(ranks):
    def script():
        wrapper = DDP(new_model())
        optimizer = fused_dist_adam.AdamW(wrapper.parameters())
        wrapper(batch(0)).backward()
        torch._foreach_mul_([param.grad for param in wrapper.parameters()], 1 + 1e-6 * rank())
        optimizer.step()
        assert_replicas_equal(wrapper)

    ranks(2).run(script)


@pytest.mark.slow
def test_a_dry_run_on_one_rank_leaves_gradients_to_the_wrapper(ranks):
    def script():
        wrapper = DDP(new_model())
        optimizer = fused_dist_adam.AdamW(wrapper.parameters())
        if rank() == 0:
            wrapper.module(batch(0)).backward()
        optimizer.zero_grad()
        wrapper(batch(1)).backward()
        optimizer.step()
        assert_replicas_equal(wrapper)

    ranks(2).run(script)


def test_a_wrapper_that_comes_after_the_first_backward_is_refused(ranks):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model(batch(0)).backward()
        optimizer.zero_grad()
        wrapper = DDP(model)
        with pytest.raises(RuntimeError, match="wrap the model before the first"):
            wrapper(batch(1)).backward()

    ranks(2).run(script)


@pytest.mark.slow
def test_join_and_contradicting_options_are_refused(ranks):
    def script():
        wrapper = DDP(new_model())
        optimizer = fused_dist_adam.AdamW(wrapper.parameters())
        with pytest.raises(RuntimeError, match="same number of batches"), wrapper.join():
            wrapper(batch(0)).backward()
            optimizer.step()
        for options in ({"grad_mode": "full"}, {"average_grad_sync": False}):
            wrapper = DDP(new_model())
            optimizer = fused_dist_adam.AdamW(wrapper.parameters(), **options)
            with pytest.raises(RuntimeError, match="drop one"):
                wrapper(batch(0)).backward()

    ranks(2).run(script)


@pytest.mark.parametrize("wrapped", [True, False])
def test_an_optimizer_built_before_the_process_group(ranks, wrapped):
    def script():
        model = new_model()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist.distributed_c10d._world, "default_pg", None)
            optimizer = fused_dist_adam.AdamW(model.parameters(), **HYPER)
        reference = DDP(copy.deepcopy(model))
        expected = torch.optim.AdamW(reference.parameters(), **HYPER)
        for module in (reference, wrapper := DDP(model) if wrapped else model):
            module(batch(0)).backward()
        if not wrapped:
            with pytest.raises(RuntimeError, match="init_process_group"):
                optimizer.step()
            return
        optimizer.step()
        expected.step()
        assert_same_training(wrapper, optimizer, reference, expected)

    ranks(2).run(script)
