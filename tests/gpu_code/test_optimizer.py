"""The optimizer's own host code drives the compiled kernels. The stand-in refuses any other device or stream."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

from fused_dist_adam import DistributedFusedAdam
from fused_dist_adam.kernels import gpu
from fused_dist_adam.kernels.table import UPDATE_CHUNK

from . import ptx
from .stand_in.nccl import Job
from .stand_in.triton_driver import Driver

BACKENDS = ["triton", "cuda"]

pytestmark = pytest.mark.compiled


class Sharded(DistributedFusedAdam):
    _always_shard = True


def new_params(*numels, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(numel, generator=generator).to(dtype)) for numel in numels]


def backward(params, step):
    sum((param * torch.linspace(-1, 2 + step, len(param)).bfloat16()).sum() for param in params).backward()


def test_50_scheduler_steps_with_a_float_int_or_tensor_lr_compile_nothing(device):
    ours = new_params(100, 50, 3)
    theirs = [nn.Parameter(param.detach().double()) for param in ours]

    def groups(params, dtype):
        rates = 0.1, 1, torch.tensor(0.1, dtype=dtype)
        return [{"params": [param], "lr": lr} for param, lr in zip(params, rates, strict=True)]

    with Driver(device) as driver:
        optimizer = DistributedFusedAdam(groups(ours, torch.float32), weight_decay=0.1)
        reference = torch.optim.AdamW(groups(theirs, torch.float64), weight_decay=0.1)
        # Triton would specialise an integer argument on 1 and on multiples of 16.
        factors = [lambda step: 0.95**step, lambda step: (1, 0, 16, 2)[step % 4], lambda step: 1 - step / 50]
        schedulers = [torch.optim.lr_scheduler.LambdaLR(each, factors) for each in (optimizer, reference)]
        compiled = driver.compiled
        device.launches.clear()
        for step in range(50):
            for params, scheduler in zip((ours, theirs), schedulers, strict=True):
                backward(params, step)
                scheduler.optimizer.step()
                scheduler.optimizer.zero_grad()
                scheduler.step()
        assert [type(group["lr"]) for group in optimizer.param_groups] == [float, int, torch.Tensor]
        assert optimizer.backend == "triton" and driver.compiled == compiled
    assert device.launches == ["update_kernel"] * 50
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_addresses_are_uploaded_only_when_a_gradient_has_moved(start, device, backend):
    start(backend)
    params = new_params(100, 50)
    optimizer = DistributedFusedAdam(params, backend=backend)
    uploads = []
    for step in range(4):
        if step == 3:
            params[1].grad = params[1].grad.clone()
        device.uploads.clear()
        backward(params, step)
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        uploads.append(len(device.uploads))
    assert uploads == [4 + 2, 0, 0, 2]  # each kernel has two fixed tables, and one of addresses


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_sharded_steps_match_float64_with_wide_stores_and_no_upload(start, device, backend, dtype):
    start(backend)
    ours = new_params(UPDATE_CHUNK + 1024, 7, 1024, 2048, dtype=dtype)
    theirs = [nn.Parameter(param.detach().double()) for param in ours]
    reference = torch.optim.AdamW(theirs, lr=0.1, weight_decay=0.1)

    def train(rank):
        optimizer = Sharded(ours, lr=0.1, weight_decay=0.1, backend=backend, bucket_cap_mb=2**-6)
        for step in range(3):
            device.uploads.clear()
            device.stored.clear()
            for params, stepper in (ours, optimizer), (theirs, reference):
                backward(params, step)
                nn.utils.clip_grad_norm_(params, 1.0)
                stepper.step()
                stepper.zero_grad()
            assert bool(device.uploads) == (step == 0)
        return [optimizer.state[param]["exp_avg_sq"] for param in ours]

    (squares,) = Job(1).run(train)
    torch.testing.assert_close(ours, theirs, rtol=torch.finfo(dtype).eps, atol=1e-6, check_dtype=False)
    expected = [reference.state[param]["exp_avg_sq"] for param in theirs]
    torch.testing.assert_close(squares, expected, rtol=1e-5, atol=0, check_dtype=False)
    # Every tensor is aligned in its bucket, even behind the one of 7 elements.
    fp32_tensors = 3 if dtype == torch.float32 else 2
    assert device.stored[16] >= 4 * fp32_tensors * (sum(map(len, ours)) - 7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_launch_that_does_not_select_the_tensors_device_is_caught(start, backend):
    start(backend)
    params = new_params(3)
    optimizer = DistributedFusedAdam(params, backend=backend)
    backward(params, 0)
    with (
        mock.patch.object(gpu, "selected", lambda device: contextlib.nullcontext()),
        pytest.raises((ptx.Fault, RuntimeError), match=r"with GPU 0 current|runtime refused the launch"),
    ):
        optimizer.step()
