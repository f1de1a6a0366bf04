"""Runs one script with our optimizer and with torch's AdamW on gradients averaged over the ranks, and compares."""

import copy
import logging
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam.kernels.precision import decode_moment
from fused_dist_adam.state.formats import MOMENTS

# Adam hides a constant factor in the gradient unless eps is large.
HYPER = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1}
TINY_BUCKETS = {"bucket_cap_mb": 1 / 1024}
TORCH_KEYS = {"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def logged(level=logging.DEBUG):
    """Yields a list that fills with the package's log messages."""
    lines, logger, handler = [], logging.getLogger("fused_dist_adam"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def impatient(script, seconds=0.1):
    """The script gives up its optional waits that soon."""
    return lambda: mock.patch("fused_dist_adam.comm.waits.SHORT_WHILE", seconds)(script)()


class Net(nn.Module):
    """Layers that can run in any order, any number of times, or not at all."""

    def __init__(self, width=13, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.width = width

    def forward(self, x, order=None):
        for index in range(len(self.layers)) if order is None else order:
            x = x + torch.tanh(self.layers[index](x.to(self.layers[index].weight.dtype)))
        return x.float().square().mean()


class WithCodebook(Net):
    """Forward reads a buffer, and updates it from this rank's data."""

    def __init__(self, how="in place", depth=4):
        super().__init__(depth=depth)
        self.how, self.norm = how, nn.BatchNorm1d(13, affine=False)
        self.register_buffer("codebook", torch.randn(13))

    def forward(self, x, order=None):
        x = self.norm(x) + self.codebook
        if self.training and self.how == "replaced":
            self.codebook = 0.5 * x.detach().mean(0) + x[0].detach()
        elif self.training and self.how != "never":
            (self.codebook.data if self.how == "through data" else self.codebook).lerp_(x[0].detach(), 0.5)
        return super().forward(x, order)


def new_model(make=Net, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make()


def with_own_layer(model, index):
    """Give each rank its own values of one layer, and put that on DDP's ignore list."""
    model.layers[index].load_state_dict(new_model(seed=100 + rank()).layers[0].state_dict())
    model._ddp_params_and_buffers_to_ignore = [f"layers.{index}.{name}" for name in ("weight", "bias")]
    return model


def batch(step, width=13, of=None):
    generator = torch.Generator().manual_seed(1000 * step + (rank() if of is None else of))
    return torch.randn(5, width, generator=generator)


def decay_groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]


class Ours:
    def __init__(self, model, params, options):
        self.model = model
        self.optimizer = fused_dist_adam.AdamW(params(model), **HYPER | TINY_BUCKETS | options)

    def backward(self, loss, sync=True, **kwargs):
        with nullcontext() if sync else self.optimizer.no_sync():
            loss.backward(**kwargs)

    def grad_sync(self):
        self.optimizer.grad_sync()

    def clip(self, max_norm, **kwargs):
        return self.optimizer.clip_grad_norm(max_norm, **kwargs)

    def grad(self, param):
        return self.optimizer.full_grad(param)


class Reference:
    """What DDP with `find_unused_parameters=True` does, for scripts that DDP itself refuses."""

    def __init__(self, model, params, options):
        self.model = model
        hyper = {key: value for key, value in (HYPER | options).items() if key in TORCH_KEYS}
        self.optimizer = torch.optim.AdamW(params(model), **hyper)

    def backward(self, loss, sync=True, **kwargs):
        loss.backward(**kwargs)
        if sync:
            self.grad_sync()

    @torch.no_grad()
    def grad_sync(self):
        if world() == 1:
            return
        ignored = getattr(self.model, "_ddp_params_and_buffers_to_ignore", ())
        params = [param for name, param in self.model.named_parameters() if name not in ignored]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        used = torch.tensor([float(p.grad is not None) for p in params])
        flat = torch.cat([used.double(), *(grad.flatten().double() for grad in grads)])
        dist.all_reduce(flat)
        used, *sums = flat.split([len(params), *(p.numel() for p in params)])
        for param, grad, anywhere, total in zip(params, grads, used, sums, strict=True):
            if anywhere:
                param.grad = grad.copy_(total.view(param.shape) / world())

    def clip(self, max_norm, parameters=None, **kwargs):
        return nn.utils.clip_grad_norm_(parameters or self.model.parameters(), max_norm, **kwargs)

    def grad(self, param):
        return None if param.grad is None else param.grad.clone()


def compare(script, make=Net, params=lambda model: model.parameters(), tolerance=2e-5, **options):
    """`script(run)` trains `run.model` and may return values, which must match too. Returns our run."""
    model = new_model(make)
    reference = Reference(copy.deepcopy(model), params, options)
    ours = Ours(model, params, options)
    before = [p.detach().clone() for p in model.parameters()]
    expected, actual = script(reference), script(ours)
    ours.optimizer.param_sync()
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance, check_dtype=False, equal_nan=True)
    assert any(not torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=False))
    assert_same_training(ours.model, ours.optimizer, reference.model, reference.optimizer, tolerance)
    return ours


def assert_same_training(model, optimizer, reference_model, reference_optimizer, tolerance=2e-5, shared=None):
    """`shared` is the part of the model that is the same on all ranks, if not all of it is."""
    infos = {id(info.param): info for info in optimizer._engine.infos}
    for ours, theirs in zip(model.parameters(), reference_model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)
        expected, actual = reference_optimizer.state.get(theirs, {}), optimizer.state.get(ours, {})
        assert float(actual.get("step", 0)) == float(expected.get("step", 0))
        for key in expected.keys() - {"step"}:
            info = infos[id(ours)]
            mine = info.owned_part(info.flatten(expected[key]))
            torch.testing.assert_close(
                moment(info, key), mine, rtol=10 * tolerance, atol=tolerance / 10, check_dtype=False
            )
    assert_replicas_equal(model if shared is None else shared)


def moment(info, key):
    if not info.precision.scaled or not info.fragments:
        return info.state[key]
    parts = info.fragment_states()
    return torch.cat([decode_moment(p[key], p["moment_scales"].view(3, -1)[MOMENTS.index(key)]) for p in parts])


def assert_replicas_equal(model, group=None):
    if world() > 1:
        bits = torch.cat([p.detach().flatten().contiguous().view(torch.uint8) for p in model.parameters() if p.numel()])
        copies = [torch.empty_like(bits) for _ in range(dist.get_world_size(group))]
        dist.all_gather(copies, bits, group)
        assert all(torch.equal(bits, other) for other in copies)


def train(run, steps=3, clip=0.05, loss=lambda run, step: run.model(batch(step))):
    norms = []
    for step in range(steps):
        run.backward(loss(run, step))
        norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), clip))
        run.optimizer.step()
        run.optimizer.zero_grad()
    return norms


def attached(script):
    def run_attached(run):
        if hasattr(run.optimizer, "attach"):
            run.optimizer.attach(run.model)
        return script(run)

    return run_attached
