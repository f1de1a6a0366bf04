"""The rest of `torch.optim.Optimizer`'s behaviour."""

import copy
import dataclasses
import inspect
import pickle
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fused_dist_adam
from fused_dist_adam.options import Options
from tests.harness import HYPER, batch, compare, new_model, rank, train

SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.5),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o, total_iters=2),
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.5),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 3),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.1, 2),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 6),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
}


@pytest.mark.parametrize("name", sorted(set(lr_scheduler.__all__) - {"LRScheduler"}))
def test_every_scheduler(check, name):
    def script(run):
        scheduler = SCHEDULERS[name](run.optimizer)
        for _ in range(4):
            train(run, 1)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        return scheduler.get_last_lr()

    check(script)


@pytest.mark.parametrize("world", [1, 2])
def test_closures_hooks_and_a_tensor_lr(check, world):
    def script(run):
        calls, optimizer = [], run.optimizer
        optimizer.param_groups[0]["lr"] = lr = torch.tensor(0.02)
        optimizer.register_step_pre_hook(lambda *_: calls.append(0))
        optimizer.register_step_post_hook(lambda *_: calls.append(1))

        def closure():
            optimizer.zero_grad()
            run.backward(loss := run.model(batch(len(calls))))
            return loss

        losses = []
        for _ in range(3):
            with torch.no_grad():
                losses.append(optimizer.step(closure))
            lr.mul_(0.5)
        return losses, calls

    check(script, world=world, params=nn.Module.named_parameters)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    "edit",
    [
        lambda optimizer, param: optimizer.state.clear(),
        lambda optimizer, param: optimizer.state.pop(param),
        lambda optimizer, param: optimizer.state[param].clear(),
        lambda optimizer, param: setattr(optimizer, "state", type(torch.optim.SGD([param]).state)(dict)),
        lambda optimizer, param: optimizer.state[param]["exp_avg"].mul_(3),
        lambda optimizer, param: optimizer.state[param].update(exp_avg=torch.ones_like(param)),
        lambda optimizer, param: optimizer.state[param]["step"].fill_(50),
    ],
)
def test_edits_of_the_state_take_effect(check, world, edit):
    def script(run):
        train(run, 2)
        edit(run.optimizer, run.model.layers[1].weight)
        return train(run, 2)

    check(script, world=world)


def test_parameters_swapped_in_a_group_are_followed_alone_and_refused_when_sharded(ranks):
    def script(run):
        train(run, 1)
        run.model.layers[0].bias = run.optimizer.param_groups[0]["params"][1] = nn.Parameter(torch.ones(13))
        return train(run, 2)

    def sharded():
        with pytest.raises(RuntimeError, match="add_param_group"):
            compare(script)

    compare(script)
    ranks(2).run(sharded)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_torchs_keywords_and_defaults(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    defaults = {key: value.default for key, value in theirs.items() if key != "params"}
    ours = getattr(fused_dist_adam, name)
    assert list(inspect.signature(ours).parameters)[:6] == list(theirs)[:6]
    expected = getattr(torch.optim, name)(new_model().parameters()).defaults
    for optimizer in (ours(new_model().parameters(), **defaults), ours(new_model().parameters(), fused=True)):
        assert optimizer.defaults | {"fused": None} == expected | {"bias_correction": True}
        assert repr(optimizer).startswith(f"{name} (\nParameter Group 0")
    assert optimizer.param_groups[0]["fused"] is True and "fused" in inspect.signature(ours).parameters
    with pytest.raises(ValueError, match="differentiable"):
        ours(new_model().parameters(), differentiable=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_local_optimizer_can_be_copied(clone):
    def script(run):
        train(run, 2)
        run.model, run.optimizer = clone((run.model, run.optimizer))
        return train(run, 2)

    compare(script)


def test_a_sharded_optimizer_refuses_pickling(ranks):
    def script():
        with pytest.raises(RuntimeError, match="state_dict"):
            pickle.dumps(fused_dist_adam.AdamW(new_model().parameters()))

    ranks(2).run(script)


def test_a_scheduler_stepped_on_one_rank_is_refused(ranks):
    def script():
        ours = compare(train)
        ours.optimizer.param_groups[0]["lr"] = HYPER["lr"] / (1 + rank())
        with pytest.raises(RuntimeError, match="scheduler on all ranks"):
            train(ours, 1)

    ranks(2).run(script)


def test_one_process_keeps_plain_gradients_and_the_users_memory():
    model = new_model()
    addresses = [p.data_ptr() for p in model.parameters()]
    optimizer = fused_dist_adam.AdamW(model.parameters())
    model(batch(0)).backward()
    optimizer.step()
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert all(type(p.grad) is torch.Tensor and not p._post_accumulate_grad_hooks for p in model.parameters())
    assert optimizer.state[model.layers[0].weight]["exp_avg"].shape == (13, 13)


def test_phases_and_buckets_have_profiler_ranges(ranks):
    def script():
        ours = compare(train, params=nn.Module.named_parameters)
        with torch.profiler.profile() as profile:
            train(ours, 1)
        return {event.name.removeprefix("fused_dist_adam::") for event in profile.events()}

    phases = {f"{phase} bucket of layers.2.bias" for phase in ("reduce", "update", "gather")} | {"finish round"}
    assert phases <= ranks(2).run(script)[0]


@pytest.mark.slow
def test_importing_the_package_loads_no_framework():
    frameworks = "transformers", "accelerate", "lightning", "megatron", "nemo", "triton"
    code = f"import sys, fused_dist_adam; print([name for name in {frameworks} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "[]"


def test_every_keyword_is_in_the_signature_and_the_docstring():
    kind = fused_dist_adam.DistributedFusedAdam
    parameters = inspect.signature(kind).parameters
    described = re.findall(r"^    (\w+): ", inspect.getdoc(kind), re.MULTILINE)
    assert list(parameters) == described
    options = [field for field in dataclasses.fields(Options) if field.name != "low_bit"]  # the class sets that
    assert {field.name: field.default for field in options}.items() <= {
        name: parameter.default for name, parameter in parameters.items()
    }.items()
    assert list(inspect.signature(kind.step).parameters) == ["self", "closure", "apex"]
