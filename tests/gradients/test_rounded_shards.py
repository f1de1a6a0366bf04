"""With 8-bit state a bf16 gradient's shard is bf16: summed in fp32, rounded once, and widened to accumulate."""

import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import memory
from fused_dist_adam import AdamW8bit
from tests.harness import TINY_BUCKETS, rank, world

BF16 = torch.bfloat16
SIZES = (4096, 300, 7)  # the first takes several messages

pytestmark = pytest.mark.slow


def gradients(number, of):
    """Small integers times a power of two, so that any sum of them is exact in fp32 but not in bf16."""
    generator = torch.Generator().manual_seed(100 * number + of)
    return [(torch.randint(-255, 256, (size,), generator=generator) / 64).to(BF16) for size in SIZES]


def summed(*numbers):
    parts = [gradients(number, of) for number in numbers for of in range(world())]
    return [sum(grad.float() for grad in grads) for grads in zip(*parts, strict=True)]


def rounded(sums):
    assert not torch.equal(sums[0], sums[0].to(BF16).float())
    return [each.to(BF16).float() for each in sums]


class Run:
    def __init__(self, **options):
        self.params = [nn.Parameter(torch.ones(size, dtype=BF16)) for size in SIZES]
        self.optimizer = AdamW8bit(self.params, **TINY_BUCKETS | options)

    def backward(self, number):
        torch.autograd.backward(self.params, gradients(number, rank()))

    def step_on(self, sums):
        """Returns the bytes of the gradients."""
        means = [each / world() for each in sums]
        torch.testing.assert_close(list(map(self.optimizer.full_grad, self.params)), means, rtol=0, atol=0)
        torch.testing.assert_close(self.optimizer.grad_norm(), torch.cat(means).norm())
        before = self.optimizer.state_dict()["state"][0]["exp_avg"].clone()
        self.optimizer.step()
        moment = self.optimizer.state_dict()["state"][0]["exp_avg"]
        assert (moment - torch.lerp(before, means[0], 0.1)).norm() < 0.05 * moment.norm()  # the kernel read them
        self.optimizer.zero_grad()
        return self.optimizer.memory_report()["gradients"]


@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
@pytest.mark.parametrize("size", [4, 2, 1])
def test_a_sum_is_rounded_once_and_later_ones_are_added_in_fp32(ranks, transport, size):
    def script():
        run = Run(distributed_size=size)
        run.backward(0)
        narrow = run.step_on(rounded(summed(0)))
        assert 2 <= narrow * size / sum(SIZES) < 3

        for _ in range(2):  # the second time the shards are fp32 from the start
            for number in range(3):
                run.backward(number)
            expected = [first + rest for first, rest in zip(rounded(summed(0)), summed(1, 2), strict=True)]
            assert run.step_on(expected) == 2 * narrow

        held = []
        for number in range(3):
            run.backward(number)
            held.append(run.step_on(rounded(summed(number))))
        assert held == [2 * narrow, 2 * narrow, narrow]

    ranks(4).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": transport})


def test_what_no_sync_has_accumulated_is_rounded_once(ranks):
    def script():
        run = Run()
        for _ in range(3):
            with run.optimizer.no_sync():
                run.backward(0)
            run.backward(1)
            assert run.step_on(rounded(summed(0, 1))) < 3 * sum(SIZES) / 2

    ranks(2).run(script)


def test_a_first_sum_is_rounded_beside_gradients_that_are_added_to(ranks):
    def script():
        run = Run(bucket_cap_mb=1)
        for members in slice(1, None), slice(1):
            torch.autograd.backward(run.params[members], gradients(0, rank())[members])
        run.step_on(rounded(summed(0)))

    ranks(2).run(script)


def test_widening_frees_the_narrow_shard_at_once(ranks):
    def script():
        run, seen = Run(), []
        sum(param.sum() for param in run.params).backward()
        narrow = weakref.ref(run.optimizer._engine.router.chosen._shards.parts()[-1].untyped_storage())
        run.params[0].register_hook(lambda _: seen.append(narrow()))
        sum(param.sum() for param in run.params).backward()
        assert seen == [None]

    ranks(2).run(script)


def test_replicas_hold_few_fp32_buffers(ranks):
    def script():
        param = nn.Parameter(torch.ones(2**16, dtype=BF16))
        optimizer = AdamW8bit([param], distributed_size=2, **TINY_BUCKETS)
        param.backward(torch.ones_like(param))
        dist.barrier()
        return optimizer.memory_report()["buffers"]

    assert max(ranks(4).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})) <= 8 * 1024


def test_the_process_holds_what_is_counted():
    figures = memory.measure("AdamW8bit", layers=96, width=1024)
    assert figures["Counted"] == pytest.approx(2 + 5.125 / 2, abs=1e-3)
    assert figures["Counted"] <= figures["Real, after a step"] <= figures["Real peak"] < figures["Counted"] + 0.9
