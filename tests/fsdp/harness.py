"""One model under FSDP2, to be trained with our optimizers and with torch's AdamW."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.harness import HYPER, new_model

CLIP = 0.05
MICROBATCHES = 2
LAYOUTS = {
    "fsdp": lambda ranks: {"dp": ranks},
    "columns": lambda ranks: {"dp": ranks},
    "hsdp": lambda ranks: {"replicate": 2, "dp": ranks // 2},
    "tp": lambda ranks: {"dp": ranks // 2, "tp": 2},
}


def net():
    """13 rows do not divide, nor the 11 that tensor parallelism leaves. The last layer has empty shards."""
    return nn.Sequential(
        nn.Linear(8, 13), nn.LayerNorm(13), nn.Linear(13, 22), nn.Tanh(), nn.Linear(22, 12), nn.Linear(12, 1)
    )


@functools.cache
def mesh_of(layout):
    axes = LAYOUTS[layout](dist.get_world_size())
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def build(kind, layout="fsdp", dtype=torch.float32, ignore=False, policy=None, **options):
    model, mesh = new_model(net).to(dtype), mesh_of(layout)
    settings = {"mesh": mesh["dp"] if layout == "tp" else mesh} | ({"mp_policy": policy} if policy else {})
    if layout == "tp":
        parallelize_module(model, mesh["tp"], {"2": ColwiseParallel(), "4": RowwiseParallel()})
    if layout == "columns":
        settings["shard_placement_fn"] = lambda param: Shard(1) if param.shape[1:] in ((8,), (12,)) else None
    if ignore:
        settings["ignored_params"] = set(model[1].parameters())
    for module in (model[0], model[2], model):
        fully_shard(module, **settings)
    model.copies = 2 if layout == "tp" else 1  # consecutive ranks that see the same data
    model.input_dtype = dtype
    return model, kind(model.parameters(), **HYPER | options)


def backward(model, step):
    """Every layout sees the same 8 samples in each microbatch."""
    for index in range(MICROBATCHES):
        model.set_requires_gradient_sync(index == MICROBATCHES - 1)
        data = torch.randn(8, 8, generator=torch.Generator().manual_seed(10 * step + index))
        mine = data.chunk(dist.get_world_size() // model.copies)[dist.get_rank() // model.copies]
        (model(mine.to(model.input_dtype)).float() - 1).square().mean().backward()


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach().clone()


def clip_by_hand(model, optimizer):
    """Torch's function cannot mix meshes, nor DTensors and plain tensors."""
    norm = torch.cat([whole(param.grad).flatten().float() for param in model.parameters()]).norm()
    for param in model.parameters():
        param.grad.mul_(min(1, CLIP / (norm.item() + 1e-6)))
    return norm


def clip_stock(model, optimizer):
    return whole(nn.utils.clip_grad_norm_(model.parameters(), CLIP))


def clip_ours(model, optimizer):
    return optimizer.clip_grad_norm(CLIP)


def train(model, optimizer, steps=range(3), clip=clip_by_hand):
    norms = []
    for step in steps:
        backward(model, step)
        norms.append(clip(model, optimizer))
        optimizer.step()
        optimizer.zero_grad()
    assert all(norm is None or norm > CLIP for norm in norms)
    return norms


def outcome(model, optimizer):
    """Whole weights, step counts and moments."""
    if isinstance(optimizer, torch.optim.AdamW):
        entries = optimizer.state_dict()["state"]
    else:
        entries = optimizer.state_dict(sharded=False)["state"]
    return {
        "weights": [whole(param) for param in model.parameters()],
        "state": {row: {key: whole(value) for key, value in entry.items()} for row, entry in entries.items()},
    }


def assert_matches(actual, expected):
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=1e-5, atol=1e-6)
    assert actual["state"].keys() == expected["state"].keys()
    for row, entry in expected["state"].items():
        for key, value in entry.items():
            torch.testing.assert_close(actual["state"][row][key], value, rtol=0, atol=1e-4 * value.abs().max().item())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
