"""Weights, moments and norms against real DDP with torch's optimizers."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_dist_adam
from tests.harness import (
    HYPER,
    TINY_BUCKETS,
    Net,
    assert_replicas_equal,
    assert_same_training,
    batch,
    compare,
    decay_groups,
    new_model,
    rank,
    train,
)

LAYOUTS = [(1, 1), (2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4)]


def against_ddp(name="AdamW", hyper=None, wrap=False, **options):
    hyper = HYPER | (hyper or {})
    model = new_model(lambda: Net(width=29), seed=rank())  # the first rank's weights must win
    reference = DistributedDataParallel(copy.deepcopy(model))
    expected = getattr(torch.optim, name)(decay_groups(reference), **hyper)
    optimizer = getattr(fused_dist_adam, name)(decay_groups(model), **hyper, **TINY_BUCKETS | options)
    module = DistributedDataParallel(model) if wrap else model
    for step in range(4):
        reference(batch(step, 29)).backward()
        module(batch(step, 29)).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        ours = optimizer.clip_grad_norm(0.5) if step % 2 else nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm > 0.5
        torch.testing.assert_close(ours, norm)
        for each in (expected, optimizer):
            each.step()
            each.zero_grad()
    assert_same_training(model, optimizer, reference, expected)
    return optimizer._engine.domain.transport.name


@pytest.mark.parametrize(("world", "size"), LAYOUTS)
@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
def test_every_distributed_size_matches_ddp(ranks, world, size, transport):
    used = ranks(world).run(against_ddp, distributed_size=size, env={"FUSED_DIST_ADAM_TRANSPORT": transport})
    assert set(used) == {transport if size > 1 else "none"}


@pytest.mark.parametrize(("world", "size"), LAYOUTS)
@pytest.mark.parametrize("options", [{"grad_mode": "full"}, {"wrap": True}], ids=str)
def test_plain_gradients_match_ddp(ranks, world, size, options):
    ranks(world).run(against_ddp, distributed_size=size, **options)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"name": "Adam"},
        {"name": "Adam", "hyper": {"decoupled_weight_decay": True}},
        {"hyper": {"amsgrad": True, "betas": (0.5, 0.6)}},
        {"hyper": {"maximize": True}},
        {"backend": "torch"},
        {"overlap_grad_sync": False},
        {"pipeline_size": 1},
        {"bucket_cap_mb": None},
        {"bucket_cap_mb": 1e-6},
        {"static_graph": True},
        {"static_graph": True, "grad_mode": "full"},
        {"capturable": True},
    ],
    ids=str,
)
def test_options_match_ddp(ranks, world, options):
    ranks(world).run(against_ddp, **options)


def test_ready_made_groups_match_ddp(ranks):
    def script():
        shard, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        replica, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        for mode in ("sharded", "full"):
            against_ddp(distributed_process_group=shard, redundant_process_group=replica, grad_mode=mode)

    ranks(4).run(script)


@pytest.mark.parametrize("mode", ["sharded", "full"])
def test_summed_gradients_are_the_mean_times_the_ranks(ranks, mode):
    def script(run):
        scale = 1 / 4 if hasattr(run.optimizer, "no_sync") else 1
        for step in range(2):
            for micro in range(3):
                order = [0, 1, 2, 3] if (micro + rank()) % 2 else [0, 2]
                run.backward(run.model(batch(3 * step + micro), order) * scale, sync=micro != 1)
            run.optimizer.step()
            run.optimizer.zero_grad()

    ranks(4).run(lambda: compare(script, average_grad_sync=False, distributed_size=2, grad_mode=mode) and None)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"store_params": True}),
        (torch.bfloat16, {"grad_mode": "full"}),
        (torch.float16, {}),
        (torch.float32, {"param_sync_dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_narrow_weights_follow_an_fp32_master(ranks, world, dtype, options):
    def script():
        model = new_model().to(dtype)
        masters = [nn.Parameter(p.detach().float().clone()) for p in model.parameters()]
        expected = torch.optim.AdamW(masters, **HYPER | {"lr": 1e-4})
        optimizer = fused_dist_adam.AdamW(model.parameters(), **HYPER | {"lr": 1e-4}, **TINY_BUCKETS, **options)
        for step in range(20):
            model(batch(step)).backward()
            for master, param in zip(masters, model.parameters(), strict=True):
                master.grad = optimizer.full_grad(param).float()
            for each in (expected, optimizer):
                each.step()
                each.zero_grad()
        narrow = options.get("param_sync_dtype", dtype)
        weights, rounded = (torch.cat([p.detach().flatten() for p in ps]) for ps in (model.parameters(), masters))
        assert (weights != rounded.to(narrow).to(dtype)).float().mean() < 0.01  # those within rounding of a tie
        assert_replicas_equal(model)

    ranks(world).run(script)


@pytest.mark.parametrize("wire", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", ["sharded", "full"])
def test_gradients_on_a_narrow_wire_are_close(ranks, wire, mode):
    def script():
        ours = compare(train, grad_sync_dtype=wire, grad_mode=mode, tolerance=1e-3)
        params = list(ours.model.parameters())
        exact = torch.cat([grad.flatten() for grad in torch.autograd.grad(ours.model(batch(0)), params)]).double()
        dist.all_reduce(exact)
        ours.model(batch(0)).backward()
        reduced = torch.cat([ours.grad(param).flatten() for param in params])
        error = (3 * reduced - exact).norm() / exact.norm()
        assert 1 / 16 < error / torch.finfo(wire).eps < 1  # any other wire would be outside

    ranks(3).run(script)


@pytest.mark.parametrize("world", [1, 2])
def test_float64_models_keep_their_precision(ranks, world):
    def script():
        ours = compare(lambda run: train(run, clip=1e9) and None, make=lambda: Net().double(), tolerance=1e-9)
        assert ours.optimizer.backend == "torch"

    ranks(world).run(script)


def test_a_run_repeats_bitwise(ranks):
    def script():
        first, second = (compare(train, distributed_size=2).model for _ in range(2))
        assert all(map(torch.equal, first.parameters(), second.parameters()))

    ranks(4).run(script)
