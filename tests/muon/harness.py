"""Trains one model with `MuonAdamW`, and another with torch's Muon and AdamW under DDP."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fused_dist_adam import MuonAdamW
from tests.harness import assert_replicas_equal, new_model, rank, world

# Both rules hide the gradients' scale, unless AdamW's eps is large. Muon's shows in its momentum.
SHARED = {"lr": 0.02, "weight_decay": 0.1}
MUON = {"momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
ADAM = {"eps": 0.01}
SMALL_BUCKETS = {"bucket_cap_mb": 1 / 512}  # they cut through the matrices, and make several waves
CLIP = 0.05
WIDTH = 24
# Five rounds of bf16 products amplify another order of additions to about 2% of an update. A matrix that is cut or put
# together wrongly is off by tens of percent.
ROUNDING = 0.05


class Net(nn.Module):
    """Its hidden matrices are square, tall and wide, and their sizes are no multiple of a shard or of a vector."""

    def __init__(self):
        super().__init__()
        shapes = [(WIDTH, WIDTH), (WIDTH, 51), (51, WIDTH), (WIDTH, WIDTH), (WIDTH, 27)]
        self.hidden = nn.ModuleList(nn.Linear(*shape) for shape in shapes)
        self.head = nn.Linear(27, 32)
        for layer in (*self.hidden, self.head):
            nn.init.orthogonal_(layer.weight)  # so that gradients have full rank, or rounding would be amplified

    def forward(self, batch, skip=False):
        x, target = batch.to(self.head.weight.dtype).split([WIDTH, 32], dim=1)
        for layer in self.hidden:
            x = x if skip and layer is self.hidden[3] else layer(x).tanh()
        return (self.head(x) - target).float().square().mean()


def samples(step, micro=0):
    """A rank's share of 240 samples, so that any number of ranks up to 4 trains on the same."""
    data = torch.randn(240, WIDTH + 32, generator=torch.Generator().manual_seed(10 * step + micro))
    return data.chunk(world())[rank()]


def matrices(model):
    return [layer.weight for layer in model.hidden]


class Ours:
    def __init__(self, dtype=torch.float32, wrap=False, **options):
        self.model = new_model(Net).to(dtype)
        self.forward = DistributedDataParallel(self.model) if wrap else self.model
        self.optimizer = MuonAdamW(self.forward, **SHARED | MUON | ADAM | SMALL_BUCKETS | options)
        self.optimizers = [self.optimizer]
        self.no_sync = self.forward.no_sync if wrap else self.optimizer.no_sync

    def momenta(self):
        found = []
        for matrix in matrices(self.model):
            with self.optimizer.full_state(matrix) as state:
                found.append(state["momentum_buffer"].float())
        return found

    def weights(self):
        """The masters, where there are any."""
        saved = self.optimizer.state_dict(sharded=False)["state"]
        masters = {param: saved[row].get("master_param") for row, param in enumerate(self.optimizer.parameters())}
        return [
            param.detach().clone() if masters[param] is None else masters[param] for param in self.model.parameters()
        ]


class Torchs:
    def __init__(self, dtype=torch.float32, **muon):
        """It trains in fp32, from weights that `dtype` holds."""
        self.model = model = new_model(Net).to(dtype).float()
        self.forward = DistributedDataParallel(model, find_unused_parameters=True) if world() > 1 else model
        self.no_sync = getattr(self.forward, "no_sync", contextlib.nullcontext)
        biases = [param for param in model.parameters() if param.ndim == 1]
        others = [{"params": [model.head.weight]}, {"params": biases, "weight_decay": 0.0}]
        self.optimizers = [
            torch.optim.Muon(matrices(model), **SHARED | MUON | muon),
            torch.optim.AdamW(others, **SHARED | ADAM),
        ]

    def momenta(self):
        return [self.optimizers[0].state[matrix]["momentum_buffer"] for matrix in matrices(self.model)]

    def weights(self):
        return [param.detach().clone() for param in self.model.parameters()]


def train(run, steps=range(3), micro=1, no_sync=True, skip=lambda step: False):
    for step in steps:
        for index in range(micro):
            with run.no_sync() if no_sync and index < micro - 1 else contextlib.nullcontext():
                run.forward(samples(step, index), skip(step)).backward()
        assert nn.utils.clip_grad_norm_(run.model.parameters(), CLIP) > CLIP
        for optimizer in run.optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return run


def assert_near(actual, expected, tolerance, start=None):
    """Each tensor, relative to the norm of its change since `start`."""
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        change = theirs - (0 if start is None else start[index].detach())
        error = ((ours.detach() - theirs).norm() / change.norm()).item()
        assert error <= tolerance, f"tensor {index} of shape {list(theirs.shape)} is off by {error:.2%}"


def assert_same_training(ours, theirs, dtype=torch.float32, tolerance=ROUNDING):
    start = list(new_model(Net).to(dtype).float().parameters())
    assert_near(ours.weights(), theirs.weights(), tolerance, start)
    assert_near(ours.momenta(), theirs.momenta(), tolerance / 2)
    if dist.is_initialized():
        assert_replicas_equal(ours.model)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def newton_schulz(matrix, rounds=((3.4445, -4.7750, 2.0315),) * 5):
    """What the iteration does to the singular values, in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for a, b, c in rounds:
        values = a * values + b * values**3 + c * values**5
    return ((left * values) @ right).float()


def noise(shape, seed):
    """Multiples of 1/16, so that the mean over ranks that all have them is exact."""
    return torch.randint(-32, 33, shape, generator=torch.Generator().manual_seed(seed)) / 16


def descend(optimizer, params, steps):
    """Step along gradients that do not depend on the weights or on the rank."""
    for step in steps:
        sum((param * noise(param.shape, 100 * step + at)).sum() for at, param in enumerate(params)).backward()
        optimizer.step()
        optimizer.zero_grad()


def new_params(shapes, dtype=torch.float32):
    return [nn.Parameter(noise(shape, -1 - at).to(dtype) / 8) for at, shape in enumerate(shapes)]
