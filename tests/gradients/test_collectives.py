"""Other collectives in backward, while the ranks take different paths through the model."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS, Net, batch, compare, impatient, logged, new_model, rank, train, world

pytestmark = pytest.mark.slow


class MeanOverRanks(torch.autograd.Function):
    """Communicates in backward, as SyncBatchNorm does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        total = grad.clone()
        dist.all_reduce(total)
        return total / world()


@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("before", [True, False])
def test_a_collective_in_backward_while_one_rank_skips_a_branch(ranks, mode, transport, size, before):
    def loss(run, step):
        x = run.model.layers[0](batch(step))
        x = MeanOverRanks.apply(x) if before else x
        for layer in run.model.layers[1:-1] if rank() != step else ():
            x = x + layer(x).tanh()
        x = x if before else MeanOverRanks.apply(x)
        return run.model.layers[-1](x).square().mean()

    def script():
        compare(lambda run: train(run, loss=loss), lambda: Net(depth=10), distributed_size=size, grad_mode=mode)

    ranks(4).run(impatient(script), env={"FUSED_DIST_ADAM_TRANSPORT": transport})


def crossed(model, x, communicates=True):
    """Odd and even ranks run the halves of the model in different orders, with a collective between them."""
    first, second = (model.layers[:6], model.layers[6:])[:: 1 if rank() % 2 else -1]
    x = nn.Sequential(*first)(x)
    return nn.Sequential(*second)(MeanOverRanks.apply(x) if communicates else x).square().mean()


@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
@pytest.mark.parametrize(("size", "start", "static"), [(4, 0, False), (2, 0, True), (2, 2, False)])
def test_ranks_run_layers_in_different_orders_around_a_collective(ranks, mode, transport, size, start, static):
    """It first runs in step `start`, where it costs one wait that is given up. Later steps know of it."""

    def steps(run):
        for step in range(start + 2):
            for microbatch in range(1 if static else 2):
                with logged() as lines:
                    run.backward(crossed(run.model, batch(2 * step + microbatch), step >= start))
                assert step <= start or not any("gave up" in line for line in lines)
            run.optimizer.step()
            run.optimizer.zero_grad()

    def script():
        compare(steps, lambda: Net(depth=12), distributed_size=size, grad_mode=mode, static_graph=static)

    ranks(4).run(impatient(script), env={"FUSED_DIST_ADAM_TRANSPORT": transport}, timeout=60)


@pytest.mark.parametrize("average", [True, False])
def test_late_gradients_of_reentrant_checkpoints_while_a_peer_is_in_a_collective(ranks, mode, average):
    """The checkpoints begin in the third step, and use a layer twice, so the buckets have gone without them."""

    def loss(run, step):
        x = run.model.layers[0](batch(step))
        x = x if rank() else MeanOverRanks.apply(x)
        for layer in (run.model.layers[at] for at in (1, 1, 2)):
            x = checkpoint(layer, x, use_reentrant=True) if step > 1 else layer(x)
        x = run.model.layers[3](x)
        is_summed = not average and hasattr(run.optimizer, "no_sync")
        return (MeanOverRanks.apply(x) if rank() else x).square().mean() / (2 if is_summed else 1)

    def script():
        kind = {} if average else {"average_grad_sync": False}
        compare(lambda run: train(run, 4, loss=loss), grad_mode=mode, **kind)

    ranks(2).run(impatient(script), timeout=20)


def test_one_rank_enters_a_collective_before_the_first_gradient_of_two_optimizers(ranks):
    def script():
        results = []
        for kind, options in ((torch.optim.AdamW, {}), (fused_dist_adam.AdamW, TINY_BUCKETS)):
            model = new_model()
            optimizers = [kind(half.parameters(), **HYPER, **options) for half in (model.layers[:2], model.layers[2:])]
            for step in range(3):
                x = batch(step).requires_grad_()
                (MeanOverRanks.apply(model(x)) if rank() else late_mean(model, x)).backward()
                for param in () if options else model.parameters():
                    dist.all_reduce(param.grad.div_(2))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append([*model.parameters()])
        torch.testing.assert_close(*results)

    def late_mean(model, x):
        return model(x * MeanOverRanks.apply(torch.ones((), requires_grad=True)))

    ranks(2).run(impatient(script), timeout=60)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_slow_rank_costs_memory_for_one_backward_and_only_where_there_is_room(ranks, has_room):
    def steps(run):
        train(run, 2)
        if not hasattr(run.optimizer, "memory_report"):
            return train(run, 1) + train(run, 1)
        store, key = dist.group.WORLD.get_group_store(), f"overdue, room {has_room}"
        if rank():
            store.wait([key])
        room = mock.patch("fused_dist_adam.runtime.round.has_room", lambda *arguments: store.set(key, "") or has_room)
        with logged() as lines, room:
            norms = train(run, 1)
        assert rank() or any("gave up" in line for line in lines) == has_room
        assert not any("collectives of its own" in line for line in lines)
        assert run.optimizer.memory_report()["buffers"] <= 3 * 1024  # of nine for all gradients
        return norms + train(run, 1)

    def script():
        compare(steps, lambda: Net(depth=12))

    ranks(2).run(impatient(script), env={"FUSED_DIST_ADAM_TRANSPORT": "native"})


@pytest.mark.parametrize("where", ["backward", "forward"])
def test_only_a_collective_in_backward_lifts_the_memory_bound(ranks, where):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        x = batch(0).requires_grad_()
        with logged() as lines:
            loss = model(MeanOverRanks.apply(x) if where == "backward" else x)
            dist.barrier()
            loss.backward()
        optimizer.step()
        return any("collectives of its own" in line for line in lines)

    assert ranks(2).run(script) == [where == "backward"] * 2


def test_two_optimizers_on_one_model_while_one_rank_skips_layers(ranks):
    def script():
        results = []
        for kind in (torch.optim.AdamW, fused_dist_adam.AdamW):
            model = new_model(lambda: Net(depth=8))
            ours = kind is fused_dist_adam.AdamW
            module = model if ours else nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            halves = (model.layers[:4], model.layers[4:])
            optimizers = [kind(half.parameters(), **HYPER, **TINY_BUCKETS if ours else {}) for half in halves]
            for step in range(3):
                module(batch(step), [0, 3, 7] if rank() == step else None).backward()
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append([norm, *model.parameters()])
        torch.testing.assert_close(*results)

    ranks(2).run(script)


def halves():
    return nn.ModuleList(nn.Sequential(*(nn.Linear(13, 13, bias=False) for _ in range(3))) for _ in range(2))


@pytest.mark.parametrize("transport", ["gloo", "native"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("static", [False, True], ids=["one round", "taking turns"])
def test_two_optimizers_on_one_given_group_whose_layers_the_ranks_run_in_different_orders(
    ranks, mode, transport, reentrant, static
):
    def loss(model, step):
        x = batch(step).requires_grad_()
        for half in (model[rank()], model[1 - rank()]):
            x = checkpoint(half, x, use_reentrant=True) if reentrant else half(x)
        return x.square().mean()

    def script():
        model, expected = new_model(halves), new_model(halves)
        options = {"process_group": dist.group.WORLD, "grad_mode": mode, "bucket_cap_mb": 0.001, "pipeline_size": 8}
        optimizers = [
            fused_dist_adam.AdamW(half.parameters(), **HYPER, **options, static_graph=static) for half in model
        ]
        optimizers.append(torch.optim.AdamW(expected.parameters(), **HYPER))
        warnings.simplefilter("error", UserWarning)
        with pytest.warns(UserWarning, match="cannot share their launches") if static else contextlib.nullcontext():
            for step in range(3):
                loss(model, step).backward()
                loss(expected, step).backward()
                for param in expected.parameters():
                    dist.all_reduce(param.grad.div_(2))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())

    ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": transport})


@pytest.mark.parametrize("older", ["not reached", "held back", "replaced"])
@pytest.mark.parametrize("static", [False, True], ids=["one round", "taking turns"])
def test_an_optimizer_overlaps_while_an_older_one_on_its_group_sends_nothing(ranks, older, static):
    def script():
        warnings.simplefilter("error", UserWarning)
        model, options = new_model(halves), {"process_group": dist.group.WORLD, "bucket_cap_mb": 0.001}
        first = fused_dist_adam.AdamW(model[older == "replaced"].parameters(), **options, static_graph=static)
        second = fused_dist_adam.AdamW(model[1].parameters(), **options)
        x = batch(0).requires_grad_()
        x.register_hook(lambda grad: lines.append("the input"))
        with logged() as lines, first.no_sync() if older == "held back" else contextlib.nullcontext():
            model[1](model[0](x) if older == "held back" else x).sum().backward()
        second.step()
        return any(line.startswith("#") for line in lines[: lines.index("the input")])

    assert all(ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"}))


def test_one_rank_skips_a_weight_that_fills_many_buckets(check, mode):
    def make():
        return nn.ModuleList([nn.Linear(13, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)])

    def loss(run, step):
        first, branch, head = run.model
        x = first(batch(step))
        return head(MeanOverRanks.apply(x if rank() == step else branch(x))).square().mean()

    check(lambda run: train(run, loss=loss), make=make, grad_mode=mode)


class CpuSyncBatchNorm(nn.SyncBatchNorm):
    """Torch's own runs only on a GPU."""

    def forward(self, x):
        return MeanOverRanks.apply(x)


@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
@pytest.mark.parametrize("head", [False, True], ids=["the branch ends the model", "the head is registered before it"])
def test_sync_batch_norm_beside_a_long_branch_that_one_rank_skips(ranks, mode, transport, head):
    def make():
        model = Net(depth=20)
        model.norm = CpuSyncBatchNorm(13, affine=False)
        return model

    def loss(run, step):
        x = run.model.layers[0](batch(step))
        x = x if head else run.model.norm(x)
        for layer in run.model.layers[5:] if rank() != step else ():
            x = x + layer(x).tanh()
        return run.model(run.model.norm(x) if head else x, range(1, 5) if head else ())

    def script():
        compare(lambda run: train(run, loss=loss), make, grad_mode=mode)

    ranks(2).run(impatient(script), env={"FUSED_DIST_ADAM_TRANSPORT": transport}, timeout=60)
