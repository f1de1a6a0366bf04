"""`model.to()` swaps the contents of a tensor subclass, and of any weight if torch is told to."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from fused_dist_adam import AdamW
from tests.harness import HYPER, TINY_BUCKETS, batch, new_model, rank


def train(model, optimizers, between, forward=None, data=batch):
    for step in range(3):
        between(model)
        (forward or model)(data(step)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def swap_all(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to("cpu")
        if all(param.grad is None for param in model.parameters()):  # torch's load would drop them
            model.load_state_dict(model.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("grad_mode", ["sharded", "full"])
def test_swapped_weights_are_still_averaged_also_those_of_another_optimizer(ranks, grad_mode):
    def script():
        ours, theirs = new_model(seed=rank()), new_model()
        optimizer = AdamW(ours.layers[:2].parameters(), **HYPER, **TINY_BUCKETS, grad_mode=grad_mode)
        train(ours, [optimizer, torch.optim.SGD(ours.layers[2:].parameters(), 0.1)], swap_all)
        optimizer = torch.optim.AdamW(theirs.layers[:2].parameters(), **HYPER)
        train(theirs, [optimizer, torch.optim.SGD(theirs.layers[2:].parameters(), 0.1)], id, DDP(theirs))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    ranks(2).run(script)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_swap_between_two_optimizers_or_before_a_step_changes_nothing(ranks, has_gradients):
    def script():
        weights = []
        for move in (id, swap_all):
            model = new_model()
            train(model, [AdamW(model.parameters(), **HYPER)], id)
            gc.collect()
            move(model)
            both = AdamW(model.layers[0].parameters(), **HYPER), torch.optim.SGD(model.layers[1:].parameters(), 0.1)
            for step, (layers, optimizer) in enumerate(zip(([0], [1, 2, 3]), both, strict=True)):
                model(batch(step), layers).backward()
                if has_gradients and step:
                    move(model)
                optimizer.step()
                optimizer.zero_grad()
            weights.append(model.state_dict())
        torch.testing.assert_close(*weights, rtol=0, atol=0)

    ranks(2).run(script)


@pytest.mark.slow  # importing torchao
def test_a_frozen_float8_weight_is_averaged_once_another_optimizer_trains_it(ranks):
    def script():
        from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Wrapped

        model = new_model()
        inner = model.layers[1].weight.detach()
        model.layers[1].weight = weight = nn.Parameter(Wrapped(inner, None, torch.float8_e4m3fn), requires_grad=False)
        optimizer, before = AdamW(model.layers[0].parameters()), inner.clone()
        train(model, [optimizer, torch.optim.SGD([weight.requires_grad_()], 0.1)], id)
        assert not torch.equal(weight._tensor, before)
        return weight._tensor.detach()

    assert torch.equal(*ranks(2).run(script))


def test_swapped_fp16_weights_keep_their_fp32_gradients(ranks):
    def script():
        model = new_model().half()
        _optimizer = AdamW(model.parameters(), grad_mode="full")
        swap_all(model)
        model(batch(0)).backward()
        assert {param.grad.dtype for param in model.parameters()} == {torch.float32}

    ranks(2).run(script)


@pytest.mark.slow  # importing torchao
@pytest.mark.parametrize("has_base", [False, True])
def test_a_model_with_a_quantized_base_can_be_moved_after_the_optimizer_is_built(ranks, has_base):
    def script():
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        weights = []
        for between in (id, lambda model: model.to("cpu")):
            model = new_model(seed=rank())
            quantize_(model.layers[0].requires_grad_(False), Int8WeightOnlyConfig())
            train(model, [AdamW((model if has_base else model.layers[1:]).parameters(), **HYPER)], between)
            weights.append(model.layers[1:].state_dict())
        torch.testing.assert_close(*weights, rtol=0, atol=0)

    ranks(2).run(script)


def test_a_tensor_parallel_model_can_be_moved_after_the_optimizer_is_built(ranks):
    def script():
        mesh, weights = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), []
        for between in (id, lambda model: model.to("cpu")):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            optimizer = AdamW(model.parameters(), **HYPER, device_mesh=mesh)
            train(model, [optimizer], between, data=lambda step: torch.ones(2, 4) * (step + rank() // 2))
            weights.append([param.full_tensor() for param in model.parameters()])
        torch.testing.assert_close(*weights, rtol=0, atol=0)

    ranks(4).run(script)
