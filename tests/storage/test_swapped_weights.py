"""`model.to()` swaps the contents of a tensor subclass, and of any weight if torch is told to."""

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
        model.to("cpu").load_state_dict(model.state_dict())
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


def test_swapped_fp16_weights_keep_their_fp32_gradients(ranks):
    def script():
        model = new_model().half()
        _optimizer = AdamW(model.parameters(), grad_mode="full")
        swap_all(model)
        model(batch(0)).backward()
        assert {param.grad.dtype for param in model.parameters()} == {torch.float32}

    ranks(2).run(script)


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
