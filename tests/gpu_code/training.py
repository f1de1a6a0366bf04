"""A small training script, for one process or for each rank of a `Job`."""

import contextlib
import copy
import dataclasses

import torch
from torch import nn

from fused_dist_adam import AdamW8bit, DistributedFusedAdam

SETTINGS = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
MAX_NORM = 0.05  # low enough to clip every step
WIDTH = 24


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 200)])

    def forward(self, batch, skip=False):
        first, branch, last = self.layers
        hidden = first(batch).tanh()
        return (last(hidden if skip else branch(hidden).tanh()).float() - 1).square().mean()


with torch.random.fork_rng():
    torch.manual_seed(0)
    _INITIAL = Model()  # the ranks are threads, and cannot each seed the one generator


def new_model(dtype=torch.float32):
    return copy.deepcopy(_INITIAL).to(dtype)


@dataclasses.dataclass(frozen=True)
class Script:
    options: dict = dataclasses.field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    synced: tuple = (True,)  # for each backward of a step, whether it is outside no_sync()
    clip: str | None = None  # "torch" or "optimizer"
    branches: bool = False  # some ranks skip a layer
    low_bit: bool = False

    def with_options(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def batches(self, step, rank):
        is_reduced = self.options.get("grad_mode") == "external"  # equal batches stand in for the other party
        generator = torch.Generator().manual_seed(1000 * step + (0 if is_reduced else rank))
        return torch.randn(len(self.synced), 4, WIDTH, generator=generator).to(self.dtype)

    def skips(self, step, rank):
        return self.branches and (step + rank) % 3 == 0

    def build(self):
        """Each layer gets a bucket of its own, and the last weight gets several."""
        model = new_model(self.dtype)
        kind = AdamW8bit if self.low_bit else DistributedFusedAdam
        optimizer = kind(model.parameters(), **SETTINGS | {"bucket_cap_mb": 2**-8} | self.options)
        if self.options.get("overlap_param_sync"):
            optimizer.attach(model)
        return model, optimizer

    def backward(self, model, optimizer, batches, skip=False):
        for synced, batch in zip(self.synced, batches, strict=True):
            with contextlib.nullcontext() if synced else optimizer.no_sync():
                model(batch, skip).backward()

    def update(self, model, optimizer):
        if self.clip == "torch":
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        elif self.clip == "optimizer":
            optimizer.clip_grad_norm(MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    def train(self, rank, steps=2):
        model, optimizer = self.build()
        for step in range(steps):
            self.backward(model, optimizer, self.batches(step, rank), self.skips(step, rank))
            self.update(model, optimizer)
        return weights(model)

    def reference(self, ranks, steps=2):
        """Torch's AdamW in fp32, on the batches of all ranks."""
        model = new_model(self.dtype).float()
        optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
        for step in range(steps):
            for rank in range(ranks):
                for batch in self.batches(step, rank):
                    (model(batch.float(), self.skips(step, rank)) / ranks).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)


def weights(model):
    return torch.cat([weight.flatten() for weight in model.state_dict().values()]).float()
