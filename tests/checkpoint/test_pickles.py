"""Pickles that an earlier release wrote. Never write one again: add a folder for each release that changes them.

Each optimizer was pickled together with its model, after two steps of `train`. The expected values come from torch.
"""

import copy
import operator
import pickle
import pickletools
import sys
import types

import pytest
import torch
from torch import nn

import fused_dist_adam
from fused_dist_adam.integrations.nemo import MegatronDistributedFusedAdam
from fused_dist_adam.kernels import torch_backend
from fused_dist_adam.kernels.low_bit import encode_moments
from fused_dist_adam.migrations import pickles

from .test_fixtures import FIXTURES, SETTINGS, new_model, train

releases = pytest.mark.parametrize("release", ["format-1", "release-0.1.0"])


@releases
@pytest.mark.parametrize(
    ("name", "kind", "reference_kind", "tolerance"),
    [
        ("adam", fused_dist_adam.Adam, torch.optim.Adam, 1e-5),
        ("adamw", fused_dist_adam.AdamW, torch.optim.AdamW, 1e-5),
        ("nemo", MegatronDistributedFusedAdam, torch.optim.AdamW, 1e-5),
        # Scaled fp16 moments for the weight, and through init_params() fp32 ones for the bias.
        ("apex", fused_dist_adam.DistributedFusedAdam, torch.optim.AdamW, 1e-3),
    ],
)
def test_a_pickled_optimizer_of_an_earlier_release_trains_on(release, name, kind, reference_kind, tolerance):
    model, optimizer = torch.load(FIXTURES / release / "pickles" / f"{name}.pt", weights_only=False)
    assert type(optimizer) is kind and optimizer.param_groups[0]["fused"] is None
    train(model, optimizer, [2])

    reference = new_model(torch.float32)
    theirs = reference_kind(reference.parameters(), **SETTINGS)
    train(reference, theirs, range(3))
    for index, entry in optimizer.state_dict()["state"].items():
        weight = entry.pop("master_param", list(model.values())[index])
        torch.testing.assert_close(weight, list(reference.values())[index], rtol=tolerance, atol=tolerance / 10)
        torch.testing.assert_close(entry, theirs.state_dict()["state"][index], rtol=tolerance, atol=tolerance / 10)
    assert (optimizer.memory_report()["moments"] < 3 * 4 * 73) == (name == "apex")


def test_a_pickled_adamw8bit_of_an_earlier_release_trains_on_as_if_never_pickled():
    model, optimizer = torch.load(FIXTURES / "release-0.1.0" / "pickles" / "adamw8bit.pt", weights_only=False)
    train(model, optimizer, [2])
    fresh = new_model()
    uninterrupted = fused_dist_adam.AdamW8bit(fresh.parameters(), **SETTINGS | {"amsgrad": False}, backend="torch")
    with pytest.MonkeyPatch.context() as patch:  # that release rounded the first moment with 8 bits of noise
        patch.setattr(torch_backend, "encode_moments", lambda m, v, noise: encode_moments(m, v, noise & ~0xFF | 0x80))
        train(fresh, uninterrupted, range(2))
    train(fresh, uninterrupted, [2])
    assert type(optimizer) is fused_dist_adam.AdamW8bit
    torch.testing.assert_close(model.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], uninterrupted.state_dict()["state"], rtol=0, atol=0)


def our_names(value):
    """The classes of this package that a pickle of `value` names."""
    names = [name for code, name, _ in pickletools.genops(pickle.dumps(value, protocol=2)) if code.name == "GLOBAL"]
    return {name.replace(" ", ".") for name in names if name.startswith("fused_dist_adam")}


@pytest.mark.parametrize(
    "path", ["Adam", "AdamW", "AdamW8bit", "DistributedFusedAdam", "integrations.nemo.MegatronDistributedFusedAdam"]
)
def test_a_new_pickle_names_only_the_public_class(path):
    model = new_model()
    optimizer = operator.attrgetter(path)(fused_dist_adam)(model.parameters())
    optimizer.init_params(model["bias"], grad_sync_dtype=torch.float16)
    optimizer.attach(model)
    train(model, optimizer, [0])
    assert our_names(optimizer) == {f"fused_dist_adam.{path}"}
    assert our_names(model) == {"fused_dist_adam.AttachHook"}


def test_a_copy_keeps_the_dtypes_of_init_params():
    model = new_model()
    optimizer = fused_dist_adam.DistributedFusedAdam(model.parameters())
    optimizer.init_params(model["bias"], dtype=torch.bfloat16)
    other, copied = pickle.loads(pickle.dumps((model, optimizer)))
    assert [copied.state[other[key]]["exp_avg"].dtype for key in ("weight", "bias")] == [torch.float32, torch.bfloat16]


def test_a_pickle_of_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "VERSION", pickles.VERSION + 1)
        data = pickle.dumps(fused_dist_adam.AdamW(new_model().parameters()))
    with pytest.raises(ValueError, match=r"pickled in format \d+.*upgrade fused_dist_adam"):
        pickle.loads(data)


def test_an_old_pickle_opens_after_the_internal_classes_that_it_names_have_gone(monkeypatch):
    for path, name in (("engine.build", "Recipe"), ("comm.groups", "GroupArguments"), ("options", "Options")):
        monkeypatch.setitem(sys.modules, f"fused_dist_adam.{path}", types.ModuleType(name))
    pickles.register({})
    model, optimizer = torch.load(FIXTURES / "release-0.1.0" / "pickles" / "apex.pt", weights_only=False)
    assert optimizer.memory_report()["moments"] < 3 * 4 * 73  # the weight's are fp16
    assert optimizer.grad_buffer_view(model["bias"]).shape == (3,)


@releases
def test_a_pickled_model_of_an_earlier_release_runs_and_trains(release):
    """It was saved on one of two ranks, while attached to an optimizer whose gathers were in flight."""
    saved = torch.load(FIXTURES / release / "pickles" / "attached-model.pt", weights_only=False)
    model, plain = saved["model"], nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    assert model[0]._forward_pre_hooks
    plain.load_state_dict(saved["weights"])
    for each, kind in ((model, fused_dist_adam.AdamW), (plain, torch.optim.AdamW)):
        optimizer = kind(each.parameters())
        each(torch.ones(3)).sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
@pytest.mark.parametrize("kind", [fused_dist_adam.Adam, MegatronDistributedFusedAdam])
def test_a_copy_keeps_every_option_and_the_scripts_items(kind, clone):
    options = {"dtype": torch.float16, "with_scaled_states": True, "store_params": True, "capturable": True}
    options |= {"contiguous_grad_buffer": True, "bias_correction": False, "backend": "torch"}
    model = new_model()
    optimizer = kind(
        model.parameters(), **SETTINGS | options | ({"fused": True} if kind is fused_dist_adam.Adam else {})
    )
    train(model, optimizer, [0])
    optimizer.state["samples"] = 30
    other, copied = clone((model, optimizer))
    assert copied.defaults == optimizer.defaults and copied.state["samples"] == 30
    assert copied._lifecycle.recipe.options == optimizer._lifecycle.recipe.options
    for pair in ((model, optimizer), (other, copied)):
        train(*pair, [1])
    torch.testing.assert_close(copied.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    copied.grad_buffer_view(other["bias"])


def test_a_copy_of_nemos_placeholder_refuses_to_step_too():
    optimizer = MegatronDistributedFusedAdam(new_model().parameters())
    optimizer._is_placeholder = True
    with pytest.raises(RuntimeError, match="before the ranks had started"):
        copy.deepcopy(optimizer).step()
