"""`AdamW8bit` against the reference backend, which runs on the CPU and in one process. Every rank runs each check."""

import contextlib
import copy
import gc

import torch
from torch import nn

from fused_dist_adam import AdamW8bit

from .training import SETTINGS, _captured, _host_may_not_wait


class _Alone(AdamW8bit):
    _standalone = True


class Run:
    """Its gradients are multiples of 1/16 that all ranks share, so their mean is exact."""

    def __init__(self, device, backend, kind=AdamW8bit, **options):
        generator, large = torch.Generator().manual_seed(0), 300_007 if torch.cuda.is_available() else 3007
        shapes = [(large, torch.bfloat16), (77, torch.bfloat16), (5000, torch.float32)]
        self.params = [
            nn.Parameter(torch.randn(numel, generator=generator).to(device, dtype)) for numel, dtype in shapes
        ]
        self.grads = [torch.zeros_like(param) for param in self.params]
        self.options = {**SETTINGS, "backend": backend, "bucket_cap_mb": large / 2**20, **options}
        self.optimizer = kind(self.params, **self.options)

    def draw(self, index):
        generator = torch.Generator().manual_seed(index)
        for grad in self.grads:
            grad.copy_(torch.randint(-8, 9, grad.shape, generator=generator) / 16)

    def step(self):
        sum((param * grad).sum() for param, grad in zip(self.params, self.grads, strict=True)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, indices):
        for index in indices:
            self.draw(index)
            self.step()
        return self

    def compare(self, steps):
        """A GPU's `pow` may give a bias correction another last bit, which can move a weight, but never a moment."""
        reference = Run(torch.device("cpu"), "torch", _Alone).train(range(steps))
        ours, theirs = (run.optimizer.state_dict()["state"] for run in (self, reference))
        for row, (param, expected) in enumerate(zip(self.params, reference.params, strict=True)):
            weights = ours[row].pop("master_param", param.cpu()), theirs[row].pop("master_param", expected)
            torch.testing.assert_close(*weights, rtol=2**-14, atol=1e-6)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def training_and_resuming(device, backend):
    run = Run(device, backend).train(range(2))
    saved, run.params = run.optimizer.state_dict(), copy.deepcopy(run.params)
    run.optimizer = AdamW8bit(run.params, **run.options)
    run.optimizer.load_state_dict(saved)
    run.train(range(2, 4)).compare(4)


def no_host_sync(device, backend):
    run = Run(device, backend, static_graph=True).train(range(2))
    run.draw(2)
    with _host_may_not_wait(device):
        run.step()
    run.compare(3)


def replays_draw_new_noise(device, backend):
    with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else contextlib.nullcontext():
        run = Run(device, backend, capturable=True).train(range(3))
        replay = _captured(device, run.step)
        for index in range(3, 5):
            run.draw(index)
            replay()
        run.compare(5)
    del replay
    gc.collect()  # NCCL cannot shut down while a graph holds its collectives


CHECKS = [training_and_resuming, no_host_sync, replays_draw_new_noise]
