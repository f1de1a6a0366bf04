"""`Muon` against torch's, on the same device. Every rank runs each check."""

import contextlib
import copy
import gc

import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import Muon

from . import low_bit
from .training import _captured, _host_may_not_wait

_ROUNDING = 0.05  # of an update's norm: bf16 products amplify another order of additions


class Run(low_bit.Run):
    """The same steps, on matrices."""

    def __init__(self, device, dtype=torch.float32, kind=Muon, **options):
        generator, width = torch.Generator().manual_seed(0), 512 if device.type == "cuda" else 24
        shapes = [(width, width), (3 * width + 1, width), (width, 2 * width), (5, 3)] * 4
        self.device = device
        self.start = [(torch.randint(-8, 9, shape, generator=generator) / 64).to(device) for shape in shapes]
        self.params = [nn.Parameter(start.to(dtype, copy=True)) for start in self.start]
        self.grads = [torch.zeros_like(param) for param in self.params]
        self.options = {"lr": 0.01, **options} | ({"bucket_cap_mb": width**2 / 2**17} if kind is Muon else {})
        self.optimizer = kind(self.params, **self.options)

    def compare(self, steps):
        reference = Run(self.device, kind=torch.optim.Muon).train(range(steps))
        for row, entry in self.optimizer.state_dict()["state"].items():
            expected = reference.params[row].detach()
            weights = entry.get("master_param", self.params[row].detach()).to(self.device)
            assert (weights - expected).norm() <= _ROUNDING * (expected - self.start[row]).norm(), f"matrix {row}"
            momentum = reference.optimizer.state[reference.params[row]]["momentum_buffer"]
            torch.testing.assert_close(entry["momentum_buffer"], momentum.cpu())
        own = torch.cat([param.detach().flatten() for param in self.params])
        dist.broadcast(first := own.clone(), 0)
        assert torch.equal(own, first), "the ranks' weights differ"


def training_and_resuming(device, backend):
    run = Run(device, torch.bfloat16, backend=backend).train(range(2))
    saved, run.params = run.optimizer.state_dict(), copy.deepcopy(run.params)
    run.optimizer = Muon(run.params, **run.options, offload_state=True)
    run.optimizer.load_state_dict(saved)
    run.train(range(2, 4)).compare(4)


def replicas_divide_the_work(device, backend):
    ranks = dist.get_world_size()
    Run(device, backend=backend, distributed_size=1 if ranks % 2 else ranks // 2).train(range(2)).compare(2)


def no_host_sync(device, backend):
    run = Run(device, backend=backend).train(range(2))
    run.draw(2)
    with _host_may_not_wait(device):
        run.step()
    run.compare(3)


def replays(device, backend):
    with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else contextlib.nullcontext():
        run = Run(device, backend=backend, capturable=True).train(range(3))
        replay = _captured(device, run.step)
        for index in range(3, 5):
            run.draw(index)
            replay()
        run.compare(5)
    del replay
    gc.collect()  # NCCL cannot shut down while a graph holds its collectives


CHECKS = [training_and_resuming, replicas_divide_the_work, no_host_sync, replays]
