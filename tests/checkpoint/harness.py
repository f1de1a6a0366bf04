"""A model with awkward tensors, trained on gradients that do not depend on the number of ranks."""

import io

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS

PRECISIONS = {
    "fp32": (torch.float32, {}),
    "remainders": (torch.bfloat16, {}),
    "bf16 with a copy": (torch.bfloat16, {"store_params": True}),
    "bf16 alone": (torch.bfloat16, {"store_params": False}),
    "fp16": (torch.float16, {}),
    "fp64": (torch.float64, {}),
    "bf16 state": (torch.float32, {"dtype": torch.bfloat16}),
    "scaled state": (torch.bfloat16, {"dtype": torch.float16, "with_scaled_states": True, "amsgrad": True}),
    "narrow wire": (torch.float32, {"param_sync_dtype": torch.bfloat16}),
    "mixed": (None, {"amsgrad": True}),
}


class Odd(nn.Module):
    """With `dtype=None`, fp32 and bf16 weights alternate."""

    def __init__(self, dtype=torch.float32, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        shapes = {"prime": [211], "cube": [5, 7, 3], "empty": [0, 3], "scalar": [], "image": [3, 5, 4, 7]}
        for index, (name, shape) in enumerate((shapes | {"turned": [17, 11], "large": [37, 31]}).items()):
            value = torch.randn(shape, generator=generator).to(dtype or (torch.float32, torch.bfloat16)[index % 2])
            value = value.contiguous(memory_format=torch.channels_last) if name == "image" else value
            self.register_parameter(name, nn.Parameter(value.t() if name == "turned" else value))

    def forward(self, step):
        """The gradients are multiples of 1/16 that all ranks share, so their mean is exact on 1, 2 or 4."""
        generator = torch.Generator().manual_seed(step)
        return sum((p * torch.randint(-8, 9, p.shape, generator=generator) / 16).sum() for p in self.parameters())


def build(precision="fp32", seed=0, named=False, **options):
    dtype, keywords = PRECISIONS[precision]
    model = Odd(dtype, seed)
    params = model.named_parameters() if named else model.parameters()
    return model, fused_dist_adam.DistributedFusedAdam(params, **HYPER | TINY_BUCKETS | keywords | options)


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(precision="fp32", steps=3, **options):
    model, optimizer = build(precision, **options)
    train(model, optimizer, range(steps))
    return model, optimizer


def to_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def snapshot(model, optimizer):
    return from_bytes(to_bytes({"model": model.state_dict(), "optimizer": optimizer.state_dict(sharded=False)}))


def save_sharded(model, optimizer, folder):
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(sharded=True)}, checkpoint_id=folder)


def load_sharded(model, optimizer, folder):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(sharded=True)}
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def assert_identical(actual, expected, path=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_identical(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_identical(actual[index], item, f"{path}/{index}")
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected), path
    else:
        assert actual == expected, path


def on_all(value):
    """The first rank's `value`."""
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]
