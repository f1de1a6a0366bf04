"""A second update rule, beside Adam in one optimizer: SGD with momentum, in plain torch operations."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fused_dist_adam
from fused_dist_adam.rules import RULE_KEY, RULES
from fused_dist_adam.rules.base import Rule

SGD = {"lr": 0.05, "momentum": 0.9}
ADAM = {"lr": 0.01, "eps": 0.01}


class Momentum(Rule):
    hyperparameters = ("lr", "momentum")
    moments = ("momentum_buffer",)

    def numbers(self, group):
        return group["lr"], group["momentum"]

    def coefficients(self, constants, steps, active, grad_scale, dtype):
        scale = torch.ones_like(steps) * (1 if grad_scale is None else grad_scale)
        return torch.stack([*constants, active, scale], dim=1).to(dtype)

    def bind(self, pieces, device, backends):
        def update(grads, coefficients):
            for piece, grad in zip(pieces, grads, strict=True):
                lr, momentum, active, scale = coefficients[piece.info.row]
                if active:
                    own = grad.as_strided(piece.weights.shape, (1,), grad.storage_offset() + piece.grad_offset)
                    piece.weights.sub_(lr * piece.stored["momentum_buffer"].mul_(momentum).add_(own * scale))

        return [(update, pieces)]


@contextlib.contextmanager
def registered():
    with mock.patch.dict(RULES, sgd=Momentum()):
        yield


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 3))


def new_optimizer(model, **options):
    groups = [{"params": [*model[0].parameters()], RULE_KEY: "sgd", **SGD}, {"params": [*model[2].parameters()]}]
    return fused_dist_adam.AdamW(groups, **ADAM, **options)


def train(model, optimizers, steps, rank=0, world=1):
    for step in steps:
        batch = torch.randn(4, 20, generator=torch.Generator().manual_seed(step))
        model(batch.chunk(world)[rank]).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:offload_state=True saves no memory")
@pytest.mark.parametrize(
    ("sharded", "options"), [(False, {}), (True, {"bucket_cap_mb": 0.001}), (False, {"offload_state": True})]
)
@pytest.mark.slow
def test_a_group_with_another_rule_trains_as_torch_does_and_resumes(ranks, tmp_path, sharded, options):
    def script():
        with registered():
            train_and_resume()

    def train_and_resume():
        rank, reference = dist.get_rank(), new_model()
        sgd = torch.optim.SGD(reference[0].parameters(), **SGD)
        adam = torch.optim.AdamW(reference[2].parameters(), **ADAM)
        train(reference, [sgd, adam], range(4))

        first = new_model()
        optimizer = new_optimizer(first, **options)
        train(first, [optimizer], range(2), rank, 2)
        model = new_model()
        model.load_state_dict(first.state_dict())
        resumed = new_optimizer(model, **options)
        saved = optimizer.state_dict(sharded=sharded)
        if sharded:
            dcp.save(saved, checkpoint_id=tmp_path)
            dcp.load(saved := resumed.state_dict(sharded=True), checkpoint_id=tmp_path)
        resumed.load_state_dict(saved)
        train(model, [resumed], range(2, 4), rank, 2)

        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        state, theirs = resumed.state_dict()["state"], sgd.state[reference[0].weight]
        torch.testing.assert_close(state[0], {"step": torch.tensor(4.0), **theirs})
        torch.testing.assert_close(state[2], adam.state[reference[2].weight])
        norms = resumed.state_norms()[model[0].weight]
        torch.testing.assert_close(norms, {"momentum_buffer": theirs["momentum_buffer"].norm()})

    ranks(2).run(script)


@registered()
def test_a_checkpoint_of_another_rule_is_refused():
    model, other = new_model(), new_model()
    mixed = new_optimizer(model)
    plain = fused_dist_adam.AdamW([{"params": other[index].parameters()} for index in (0, 2)])
    train(model, [mixed], [0])
    train(other, [plain], [0])
    with pytest.raises(ValueError, match="group 0 of the checkpoint has another update rule, 'sgd'"):
        plain.load_state_dict(mixed.state_dict())
    with pytest.raises(ValueError, match="has no 'momentum_buffer'"):
        mixed.load_state_dict(plain.state_dict())
    assert copy.deepcopy(mixed).state_dict()["state"][0].keys() == {"step", "momentum_buffer"}


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match=r"update rule 'sgd', but this release knows only \['adam', 'muon'\]"):
        new_optimizer(new_model())


def test_a_step_with_a_new_learning_rate_launches_about_ten_operations():
    class Count(TorchDispatchMode):
        names = ()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.names += () if func.is_view else (str(func),)
            return func(*args, **(kwargs or {}))

    model = new_model()
    optimizer = fused_dist_adam.AdamW([{"params": [param]} for param in model.parameters()], backend="cpu")
    train(model, [optimizer], range(2))
    model(torch.ones(20)).sum().backward()
    optimizer.param_groups[0]["lr"] /= 2
    with Count() as count:
        optimizer.step()
    assert len([name for name in count.names if name.startswith("aten")]) <= 12, count.names
