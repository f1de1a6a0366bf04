"""How far narrow state strays from torch's fp32 AdamW over a long run, on gradients that are built to be hard for it.

Each row of the parameter gets one kind of gradient. All have a mean of about a tenth of their noise.
"""

import functools

import pytest
import torch
from torch import nn

from fused_dist_adam import AdamW, AdamW8bit

STEADY, FADING, UNEVEN, RARE, TINY, IDLE = range(6)
SHAPE = (6, 1024)
SEED = 0
FORMATS = {"8-bit": AdamW8bit, "bf16": functools.partial(AdamW, dtype=torch.bfloat16)}

pytestmark = pytest.mark.slow


@functools.cache
def gradients():
    generator = torch.Generator().manual_seed(SEED)
    sizes = torch.empty(SHAPE).log_normal_(0, 0.5, generator=generator) / 1000
    sizes[UNEVEN] /= 3000 ** torch.rand(SHAPE[1], generator=generator)
    sizes[RARE, 1::2] /= 333
    sizes[TINY] /= 1e5  # about eps
    means = torch.randn(SHAPE, generator=generator) / 10
    stream = (torch.randn(1500, *SHAPE, generator=generator) + means) * sizes
    stream[300:, FADING] /= 10
    stream[:, RARE, 1::2] *= torch.rand(1500, SHAPE[1] // 2, generator=generator) < 1 / 50
    stream[100:, IDLE, 1::4] = stream[:, IDLE, 3::4] = 0
    return stream.bfloat16()


@functools.cache
def walk(kind, beta2):
    """From zero: the final weights, those after 500 steps, and the largest single update."""
    param = nn.Parameter(torch.zeros(SHAPE))
    optimizer, largest = kind([param], lr=1e-3, betas=(0.9, beta2), weight_decay=0), 0.0
    for count, grad in enumerate(gradients(), 1):
        param.grad, before = grad.float(), param.detach().clone()
        optimizer.step()
        largest = max(largest, (param.detach() - before).abs().max().item())
        if count == 500:
            early = param.detach().clone()
    return param.detach(), early, largest


def error(actual, exact):
    return ((actual - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


def bias(actual, exact):
    return ((actual * exact).sum(dim=-1) / exact.square().sum(dim=-1) - 1).abs().max()


@pytest.mark.parametrize("beta2", [0.95, 0.999])
@pytest.mark.parametrize("name", FORMATS)
def test_the_summed_update_stays_near_that_of_fp32_moments(name, beta2):
    (final, early, largest), (exact, _, exact_largest) = walk(FORMATS[name], beta2), walk(torch.optim.AdamW, beta2)
    assert error(final, exact) < 0.10 and bias(final, exact) < 0.04
    assert largest < 1.5 * exact_largest
    assert (final - early)[IDLE, 1::2].abs().max() < 0.01 * 1e-3, "weights without gradients have drifted"


def test_a_24_bit_weight_keeps_updates_that_are_far_below_its_last_bit():
    start = torch.randn(SHAPE, generator=torch.Generator().manual_seed(SEED)) / 50
    start[FADING] += 1
    start = start.bfloat16()
    moved = []
    for kind, param in (AdamW8bit, nn.Parameter(start.clone())), (torch.optim.AdamW, nn.Parameter(start.float())):
        optimizer = kind([param], lr=1e-5, betas=(0.9, 0.95), weight_decay=0.1)
        for grad in gradients()[:500]:
            param.grad = grad.to(param.dtype)
            optimizer.step()
        moved.append(optimizer.state_dict()["state"][0].get("master_param", param.detach()) - start)
    ours, exact = moved
    assert error(ours[STEADY], exact[STEADY]) < 0.08
    assert bias(ours[FADING], exact[FADING]) < 0.10  # weights near 1
    assert bias(ours[IDLE, 3::4], exact[IDLE, 3::4]) < 0.10  # weight decay alone
