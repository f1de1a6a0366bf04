"""Each mistake raises on every rank, names its cause, and changes nothing."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam import DistributedFusedAdam
from tests.harness import Net, batch, compare, new_model, rank, train
from tests.ranks import Ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distributed_size": 3}, r"use one of \[1, 2, 4\]"),
        ({"distributed_size": 0}, "positive integer"),
        ({"lr": -1}, "lr=-1"),
        ({"lr": "fast"}, "lr must be a number"),
        ({"lr": 10**400}, "lr must be a number"),
        ({"dtype": "bfloat"}, "dtype='bfloat' is not supported"),
        ({"checkpoint_timeout": 1e308}, "seconds below"),
        ({"average_grad_sync": None}, "average_grad_sync=None must be True or False"),
        ({"adam_w_mode": None}, "adam_w_mode=None must be True or False"),
        ({"bias_correction": None}, "bias_correction=None must be True or False"),
        ({"param_sync_dtype": torch.bfloat16, "store_params": False}, "would be lost"),
        ({"eps": float("nan")}, "eps=nan"),
        ({"betas": (0.9, 1.0)}, "below 1"),
        ({"weight_decay": -0.1}, "weight_decay"),
        ({"maximize": "false"}, "maximize='false' must be True or False"),
        ({"grad_mode": "zero3"}, "grad_mode='zero3'"),
        ({"dtype": torch.int8}, "dtype=torch.int8"),
        ({"bucket_cap_mb": 0}, "bucket_cap_mb"),
        ({"with_scaled_states": True}, "16-bit"),
        ({"store_params": True, "store_param_remainders": True}, "just one"),
        ({"backend": "cuda"}, "cuda backend is unavailable"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_option_on_all_ranks_or_on_one(ranks, options, message):
    def script():
        model = new_model(seed=rank())
        before = [p.detach().clone() for p in model.parameters()]
        with pytest.raises((ValueError, RuntimeError), match=message):
            DistributedFusedAdam(model.parameters(), **options)
        with pytest.raises(ValueError, match=f"{message}|differ in option"):
            DistributedFusedAdam(model.parameters(), **options if rank() == 2 else {})
        assert all(map(torch.equal, before, model.parameters()))

    ranks(4).run(script)


def overlapping():
    storage = torch.ones(10)
    return [nn.Parameter(storage[:6]), nn.Parameter(storage[4:])]


@pytest.mark.filterwarnings("ignore:optimizer contains")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (overlapping, "overlap in memory"),
        (lambda: [nn.Parameter(torch.ones(3))] * 2, "passed twice"),
        (lambda: [nn.Parameter(torch.ones(3, device="meta"))], "meta device"),
        (lambda: nn.LazyLinear(3).parameters(), "materialize"),
        (lambda: [nn.Parameter(torch.ones(3, dtype=torch.complex64))], "complex"),
        (lambda: [nn.Parameter(torch.ones(1).expand(3))], "expanded"),
        (lambda: [], "empty parameter list"),
        (lambda: [{"params": []}], "no parameters"),
        (lambda: Net(width=14).parameters(), r"differ in parameter 0.*\[13, 13\].*\[14, 14\]"),
        (lambda: Net(depth=5).parameters(), "number of parameters"),
        (lambda: Net().bfloat16().parameters(), "bfloat16"),
        (lambda: Net().requires_grad_(False).parameters(), "frozen"),
        (lambda: [{"params": Net().parameters(), "lr": 0.5}], "lr of group 0"),
    ],
)
def test_bad_parameters_on_one_rank(ranks, make, message):
    def script():
        with pytest.raises(ValueError, match=message):
            DistributedFusedAdam(make() if rank() else Net().parameters())

    ranks(2).run(script)


@pytest.mark.parametrize("world", [1, 2])
def test_text_for_a_flag_is_refused_in_a_new_group_and_in_a_step(check, world):
    def script(run):
        run.backward(run.model(batch(9)))
        optimizer, is_last = run.optimizer, rank() == world - 1
        flags = ("maximize", "amsgrad", "decoupled_weight_decay", "bias_correction")
        for flag in flags if hasattr(optimizer, "no_sync") else ():
            message = f"{flag}='false' must be True or False"
            with pytest.raises(ValueError, match=message):
                optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], flag: "false"})
            for is_bad in (True, is_last):
                optimizer.param_groups[0][flag] = "false" if is_bad else optimizer.defaults[flag]
                with pytest.raises(ValueError if is_bad else RuntimeError, match=message if is_bad else "disagree"):
                    optimizer.step()
            optimizer.param_groups[0][flag] = optimizer.defaults[flag]
        optimizer.step()
        optimizer.zero_grad()
        return train(run)

    check(script, world=world)


def test_none_in_a_group_is_refused_for_a_flag_that_is_true_by_default():
    optimizer = DistributedFusedAdam([nn.Parameter(torch.ones(3))], maximize=None)
    for name in ("adam_w_mode", "bias_correction"):
        with pytest.raises(ValueError, match="=None must be True or False"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))], name: None})
    assert len(optimizer.param_groups) == 1


def test_a_bad_group_is_not_added(check):
    def script(run):
        if hasattr(run.optimizer, "no_sync"):
            for group in ({"params": [nn.Parameter(torch.ones(2 + rank()))]}, {"params": [], "lr": -rank()}):
                with pytest.raises(ValueError, match=r"differ|lr=-1"):
                    run.optimizer.add_param_group(group)
        return train(run), len(run.optimizer.param_groups)

    check(script)


@pytest.mark.parametrize("world", [1, 2])
def test_sparse_gradients(ranks, world, mode):
    def script():
        embedding = nn.Embedding(5, 3, sparse=rank() == world - 1)
        optimizer = DistributedFusedAdam(embedding.named_parameters(), grad_mode=mode)
        with pytest.raises(RuntimeError, match="'weight' got a sparse gradient"):
            embedding(torch.tensor([1])).sum().backward()
            optimizer.step()

    ranks(world).run(script)


def test_groups_that_form_no_grid(ranks):
    def script():
        shard, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        crossed, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
        for replica in (crossed, None):
            with pytest.raises(ValueError, match="do not form a grid"):
                DistributedFusedAdam(
                    Net().parameters(), distributed_process_group=shard, redundant_process_group=replica
                )

    ranks(4).run(script)


@pytest.mark.slow
def test_a_size_inside_a_subgroup_needs_the_helper():
    def script():
        group = dist.new_group([0, 1, 3, 4])
        member = rank() != 2
        model = new_model()
        if member:
            with pytest.raises(ValueError, match="new_shard_groups"):
                DistributedFusedAdam(model.parameters(), process_group=group, distributed_size=2)
        shard, replica = fused_dist_adam.new_shard_groups(group if member else None, 2)
        if not member:
            return None
        optimizer = DistributedFusedAdam(model.parameters(), process_group=group, distributed_size=2)
        (model.layers[0].bias.sum() * rank()).backward()
        assert optimizer.full_grad(model.layers[0].bias).tolist() == [2.0] * 13
        return [dist.get_process_group_ranks(each) for each in (shard, replica)]

    pool = Ranks(5)
    try:
        assert pool.run(script)[1:4] == [[[0, 1], [1, 4]], None, [[3, 4], [0, 3]]]
    finally:
        pool.close()


@pytest.mark.parametrize("transport", ["shared", "gloo"])
@pytest.mark.slow
def test_the_others_raise_when_a_rank_is_killed_mid_step(tmp_path, transport):
    def script():
        ours = compare(train)
        if rank() == 1:
            ours.optimizer._engine.gathers.start = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError):
            train(ours)
        (tmp_path / "raised").touch()

    with pytest.raises(pytest.fail.Exception, match="rank 1: its process died"):
        Ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": transport})
    assert (tmp_path / "raised").exists()
