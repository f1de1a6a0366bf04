"""To and from torch's optimizers, and from Apex."""

import copy

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import fused_dist_adam
from fused_dist_adam.options import KERNEL_CHOICES
from tests.checkpoint.harness import (
    Odd,
    assert_identical,
    build,
    from_bytes,
    load_sharded,
    save_sharded,
    snapshot,
    to_bytes,
    train,
    trained,
)
from tests.harness import HYPER
from tests.harness import train as train_net


def torch_run(kind=torch.optim.AdamW, steps=3, **options):
    model = Odd()
    optimizer = kind(model.parameters(), **HYPER | options)
    train(model, optimizer, range(steps))
    return model, optimizer


def assert_follows(model, optimizer, reference, reference_optimizer):
    train(model, optimizer, range(3, 6))
    train(reference, reference_optimizer, range(3, 6))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], reference_optimizer.state_dict()["state"])


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}])
def test_torch_adamw_goes_on_from_our_state(ranks, steps, options):
    def script():
        model, optimizer = trained(steps=steps, **options)
        model = copy.deepcopy(model)
        other = torch.optim.AdamW(model.parameters(), lr=1.0)
        other.load_state_dict(optimizer.state_dict())
        assert_follows(model, other, *torch_run(steps=steps, **options))

    ranks(2).run(script)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {"fused": False}), (torch.optim.Adam, {}), (torch.optim.AdamW, {"amsgrad": True})],
)
def test_we_go_on_from_torchs_state(ranks, kind, options):
    def script():
        reference, theirs = torch_run(kind, **options)
        model, optimizer = build(seed=1, lr=1.0)
        model.load_state_dict(reference.state_dict())
        optimizer.load_state_dict(theirs.state_dict())
        assert_follows(model, optimizer, reference, theirs)

    ranks(2).run(script)


def test_our_adamw_stays_decoupled_as_torchs_does():
    saved = torch_run(torch.optim.Adam)[1].state_dict()
    for kind in (torch.optim.AdamW, fused_dist_adam.AdamW):
        optimizer = kind(Odd().parameters())
        optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["decoupled_weight_decay"] is True


def test_a_parameter_that_torch_never_stepped_starts_afresh():
    saved = torch_run()[1].state_dict()
    del saved["state"][0]
    model, optimizer = trained()
    optimizer.load_state_dict(saved)
    assert optimizer.state[model.prime]["step"] == 0 and not optimizer.state[model.prime]["exp_avg"].any()
    assert optimizer.state[model.cube]["step"] == 3


def in_apex_format(saved):
    keys = ("lr", "bias_correction", "betas", "eps", "weight_decay", "params")
    state = {
        index: {"param": entry["master_param"], "exp_avg": entry["exp_avg"], "exp_avg_sq": entry["exp_avg_sq"]}
        for index, entry in saved["state"].items()
    }
    groups = [{key: group[key] for key in keys} for group in saved["param_groups"]]
    return {"format": 2, "param_groups": groups, "state": {"step": 3, **state}}


@pytest.mark.parametrize("precision", ["remainders", "fp16"])
def test_we_go_on_from_apexs_format_2(ranks, precision):
    def script():
        saved = snapshot(*trained(precision))
        model, optimizer = build(precision, seed=1, lr=1.0)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(in_apex_format(saved["optimizer"]))
        train(model, optimizer, range(3, 6))
        assert_identical(snapshot(model, optimizer), snapshot(*trained(precision, steps=6)))

    ranks(2).run(script)


def test_two_groups_and_a_scheduler_load_twice_from_one_dict(ranks):
    def script():
        def make(lr):
            model = Odd()
            params = list(model.parameters())
            optimizer = fused_dist_adam.AdamW([{"params": params[:2]}, {"params": params[2:], "eps": lr}], lr=lr)
            return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def run(model, optimizer, schedule, steps):
            for step in steps:
                train(model, optimizer, [step])
                schedule.step()

        parts = make(0.1)
        run(*parts, range(2))
        saved = [copy.deepcopy(part.state_dict()) for part in parts]
        pristine = copy.deepcopy(saved)
        run(*parts, range(2, 4))
        expected = snapshot(*parts[:2])
        parts = make(0.7)
        for _ in range(2):
            for part, state in zip(parts, saved, strict=True):
                part.load_state_dict(state)
            run(*parts, range(2, 4))
            assert_identical(snapshot(*parts[:2]), expected)
        assert_identical(saved, pristine)

    ranks(2).run(script)


def test_a_tensor_learning_rate_stays_the_scripts_tensor():
    rate = torch.tensor(0.5)
    _, optimizer = build(lr=rate)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(trained(lr=0.25)[1].state_dict())
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.25 and saved["param_groups"][0]["lr"] == 0.5


def test_groups_that_share_a_tensor_learning_rate_each_get_their_own():
    def make(lr):
        first, *rest = Odd().parameters()
        return fused_dist_adam.AdamW([{"params": [first]}, {"params": rest}], lr=lr)

    saved = make(0.25).state_dict()
    saved["param_groups"][1]["lr"] = 0.125
    optimizer = make(torch.tensor(0.5))
    optimizer.load_state_dict(saved)
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.25, 0.125]


def test_a_new_optimizers_round_trip_keeps_its_master_weights():
    model, optimizer = build("fp16")
    optimizer.load_state_dict(from_bytes(to_bytes(optimizer.state_dict())))
    assert torch.equal(optimizer.state_dict()["state"][0]["master_param"], model.prime.float())


def test_numpy_hyperparameters_load_with_weights_only():
    _, optimizer = trained(lr=numpy.float64(0.25), betas=numpy.array([0.5, 0.75]))
    group = from_bytes(to_bytes(optimizer.state_dict()))["param_groups"][0]
    assert (group["lr"], list(group["betas"])) == (0.25, [0.5, 0.75])


def test_torchs_hooks_run_and_the_scripts_own_entries_survive():
    model, optimizer = trained()
    calls = []
    optimizer.state[model.cube]["note"] = "mine"
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"inside": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["inside"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    saved = optimizer.state_dict()
    optimizer.state.clear()
    optimizer.load_state_dict(saved)
    assert calls == ["save", "loaded"]
    assert optimizer.state[model.cube]["note"] == "mine" and optimizer.state[model.cube]["step"] == 3


def test_a_copied_optimizer_saves_its_state():
    model, optimizer = trained("remainders")
    optimizer.consolidate_state_dict()
    assert_identical(snapshot(*copy.deepcopy((model, optimizer))), snapshot(model, optimizer))


def test_a_parameter_with_gaps_keeps_its_state():
    def make():
        param = nn.Parameter(torch.linspace(1, 2, 40).bfloat16().view(5, 8)[:, ::2])
        return param, fused_dist_adam.AdamW([param], **HYPER)

    param, optimizer = make()
    param.square().sum().backward()
    optimizer.step()
    other, loaded = make()
    loaded.load_state_dict(optimizer.state_dict())
    other.data.copy_(param)
    assert_identical(loaded.state_dict(), optimizer.state_dict())


def in_fused_adam_format(saved, step):
    """As Apex's `FusedAdam` saves: a step count in each group, and none for a parameter."""
    keys = ("lr", "betas", "eps", "weight_decay", "params")
    groups = [{"bias_correction": True, "step": step} | {key: g[key] for key in keys} for g in saved["param_groups"]]
    state = {index: {key: entry[key] for key in ("exp_avg", "exp_avg_sq")} for index, entry in saved["state"].items()}
    return {"state": state, "param_groups": groups}


@pytest.mark.parametrize("step", [3, torch.tensor([3], dtype=torch.int32)], ids=["plain", "capturable"])
def test_we_go_on_from_apexs_fused_adam_but_not_from_its_lamb(ranks, step):
    def script():
        reference, theirs = torch_run()
        model, optimizer = build(seed=1, lr=1.0)
        model.load_state_dict(reference.state_dict())
        saved = in_fused_adam_format(theirs.state_dict(), step)
        optimizer.load_state_dict(saved)
        assert "step" not in optimizer.param_groups[0]
        assert_follows(model, optimizer, reference, theirs)
        saved["param_groups"][0] |= {"grad_averaging": True, "max_grad_norm": 1.0}
        with pytest.raises(ValueError, match="another kind of optimizer"):
            optimizer.load_state_dict(saved)

    ranks(2).run(script)


def test_loading_undoes_a_search_for_the_learning_rate(check):
    def script(run):
        saved = copy.deepcopy(run.optimizer.state_dict())
        run.optimizer.param_groups[0]["lr"] = 1e-7
        torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 10)
        run.optimizer.load_state_dict(saved)
        torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: 0.5)
        return train_net(run), run.optimizer.param_groups[0]["lr"]

    check(script)


def test_an_optimizer_without_names_adopts_the_checkpoints(ranks):
    def script():
        saved = torch.optim.AdamW(Odd().named_parameters()).state_dict()
        _, optimizer = build()
        optimizer.load_state_dict(saved)
        assert optimizer.state_dict()["param_groups"][0]["param_names"] == saved["param_groups"][0]["param_names"]
        assert list(optimizer.state_dict(sharded=True)["state"]) == list(range(7))  # as its next run will ask for

    ranks(2).run(script)


def test_items_that_belong_to_no_parameter_are_kept_as_in_torch(ranks, tmp_path):
    def script():
        items = {"samples": 30, "buckets": {"seen": torch.ones(2)}}
        model, optimizer = trained(named=True)
        optimizer.state.update(items)
        theirs, (other, loaded) = torch_run()[1], build(named=True)
        loaded.state["stale"] = 1
        theirs.load_state_dict(from_bytes(to_bytes(optimizer.state_dict())))
        loaded.load_state_dict(theirs.state_dict())
        for each in (theirs, loaded):
            assert_identical({key: value for key, value in each.state.items() if isinstance(key, str)}, items)
        save_sharded(model, optimizer, tmp_path)
        loaded.state.update(samples=0, buckets={"seen": torch.zeros(2)})
        load_sharded(other, loaded, tmp_path)
        assert_identical(loaded.state_dict(), optimizer.state_dict())
        with pytest.raises(ValueError, match="'samples'] cannot be saved"):
            get_optimizer_state_dict(model, optimizer)
        optimizer.state["cube"] = 1
        with pytest.raises(ValueError, match="'cube'] cannot be saved"):
            optimizer.state_dict(sharded=True)
        set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(*trained(named=True)))
        assert optimizer.state["samples"] == 30

    ranks(2).run(script)


def test_torchs_flattened_form_asks_dcp_for_no_kernel_choice(ranks, tmp_path):
    """Checkpoints of earlier releases lack `fused` and the like."""

    def script():
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        first, second = trained(sharded_checkpoints=True), build(sharded_checkpoints=True)
        saved = get_optimizer_state_dict(*first, options=options)
        dcp.save({key: saved[key] for key in saved if not key.endswith(tuple(KERNEL_CHOICES))}, checkpoint_id=tmp_path)
        state = get_optimizer_state_dict(*second, options=options)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(*second, state, options=options)
        assert_identical(second[1].state_dict(sharded=False), first[1].state_dict(sharded=False))

    ranks(2).run(script)
