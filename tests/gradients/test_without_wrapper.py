"""Without a wrapper, the optimizer does all that DDP would. Each script runs both ways."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from fused_dist_adam import AdamW
from tests.harness import (
    HYPER,
    TINY_BUCKETS,
    Net,
    WithCodebook,
    assert_replicas_equal,
    batch,
    new_model,
    rank,
)


def matches_ddp(script, make=Net, own=lambda model: model.parameters(), ddp=(), **options):
    """`script(model, forward, optimizer, no_sync)` may return values, which must match too."""
    results = []
    for is_ours in (False, True):
        model = new_model(make, seed=rank())
        forward = model if is_ours else DDP(model, find_unused_parameters=True, **dict(ddp))
        kind, extra = (AdamW, TINY_BUCKETS | options) if is_ours else (torch.optim.AdamW, {})
        optimizer = kind(own(model), **HYPER, **extra)
        returned = script(model, forward, optimizer, (optimizer if is_ours else forward).no_sync)
        results.append([returned, *model.parameters()])
    torch.testing.assert_close(*results)


def usual(model, forward, optimizer, no_sync):
    for step in range(4):
        forward(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("habit", ["steps first", "starts later", "accumulates"])
def test_sgd_holds_one_layer(ranks, mode, habit):
    def script(model, forward, optimizer, no_sync):
        for step in range(4):
            if step == (2 if habit == "starts later" else 0):
                sgd = torch.optim.SGD(model.layers[0].parameters(), lr=0.1)
            if habit == "accumulates":
                with no_sync():
                    forward(batch(step + 9)).backward()
            forward(batch(step)).backward()
            if habit != "starts later" or step >= 2:
                sgd.step()
                sgd.zero_grad()
            optimizer.step()
            optimizer.zero_grad()

    ranks(2).run(lambda: matches_ddp(script, own=lambda model: model.layers[1:].parameters(), grad_mode=mode))


def test_a_layer_that_is_unfrozen_later_for_sgd_is_averaged(ranks):
    def script():
        model = new_model(seed=rank())
        model.layers[0].requires_grad_(False)
        optimizer = AdamW(model.layers[1:].parameters())
        usual(model, model, optimizer, None)
        sgd, before = torch.optim.SGD(model.layers[0].requires_grad_().parameters()), model.layers[0].weight.clone()
        model(batch(0)).backward()
        sgd.step()
        assert not torch.equal(before, model.layers[0].weight)
        assert_replicas_equal(model)

    ranks(2).run(script)


def test_two_of_ours_and_sgd_share_a_model_and_one_rank_skips_all_of_one(ranks):
    def script(model, forward, optimizer, no_sync):
        second = type(optimizer)(model.layers[1].parameters(), **HYPER)
        optimizers = optimizer, second, torch.optim.SGD(model.layers[2:].parameters(), lr=0.1)
        for step in range(4):
            forward(batch(step), [[1, 2], [0], [3]][step % 3] if rank() else None).backward()
            for each in optimizers:
                each.step()
                each.zero_grad()

    ranks(2).run(lambda: matches_ddp(script, own=lambda model: model.layers[0].parameters()))


@pytest.mark.parametrize("then", ["reduced by the other's backward", "zeroed"])
def test_one_rank_alone_holds_back_gradients_of_a_second_optimizer(ranks, mode, then):
    def script(model, forward, optimizer, no_sync):
        options = {"grad_mode": mode} if isinstance(optimizer, AdamW) else {}
        second = type(optimizer)(model.layers[3].parameters(), **HYPER, **options)
        with no_sync(), getattr(second, "no_sync", no_sync)():
            forward(batch(0), [0, 3] if rank() else [0]).backward()
        with getattr(second, "no_sync", nullcontext)() if then == "zeroed" else nullcontext():
            forward(batch(1), [0]).backward()
        norm = None if then == "zeroed" else nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.zero_grad()
        second.zero_grad()
        usual(model, forward, optimizer, None)
        return norm

    ranks(2).run(lambda: matches_ddp(script, WithCodebook, lambda model: model.layers[:3].parameters()), timeout=20)


def test_an_empty_also_reduce_leaves_other_trainable_parameters_alone(ranks):
    def script():
        model = new_model(seed=rank())
        optimizer = AdamW(model.layers[1:].parameters(), also_reduce=())
        usual(model, model, optimizer, None)
        assert torch.equal(model.layers[0].weight, new_model(seed=rank()).layers[0].weight)
        torch.optim.SGD(model.layers[0].parameters()).step()
        return model.layers[0].weight.grad

    assert not torch.equal(*ranks(2).run(script))


def test_frozen_weights_of_any_layout_and_type_get_the_first_ranks_values(ranks):
    def script():
        model = new_model()
        model.conv = nn.Conv2d(3, 4, 2).requires_grad_(False).to(memory_format=torch.channels_last)
        model.table = nn.Parameter(torch.zeros(50, 7), requires_grad=False)
        model.table[-1] = rank()
        model.codes = nn.Parameter(torch.full((3,), rank(), dtype=torch.uint8), requires_grad=False)
        model.register_buffer("expanded", torch.tensor([rank()]).expand(4, 3))
        model.register_buffer("flag", torch.tensor(bool(rank())))
        nn.init.constant_(model.conv.weight[1:], rank())
        nn.init.constant_(model.conv.weight[:1], 3), nn.init.constant_(model.conv.bias, rank())
        usual(model, model, AdamW(model.layers.parameters()), None)
        assert_replicas_equal(model)
        assert not (model.table.any() or model.expanded.any() or model.flag)

    ranks(2).run(script)


@pytest.mark.parametrize("fix", ["wrapper", "copy"])
def test_dropping_the_optimizer_for_sgd_raises_and_the_advice_works(ranks, fix):
    def script():
        model = new_model()
        usual(model, model, AdamW(model.parameters()), None)
        with pytest.raises(RuntimeError, match="Wrap the model in DistributedDataParallel"):
            usual(model, model, torch.optim.SGD(model.parameters()), None)
        model.zero_grad()
        model = DDP(model) if fix == "wrapper" else copy.deepcopy(model)
        usual(model, model, torch.optim.SGD(model.parameters()), None)
        return next(model.parameters()).detach()

    assert torch.equal(*ranks(2).run(script)) == (fix == "wrapper")


def test_a_layer_that_is_added_later_for_sgd_raises_and_the_advice_works(ranks):
    def script():
        model = new_model()
        optimizer = AdamW(model.parameters())
        usual(model, model, optimizer, None)
        model.layers.append(nn.Linear(13, 13))
        sgd = torch.optim.SGD(model.layers[4].parameters())
        with pytest.raises(RuntimeError, match="the parameter is newer"):
            usual(model, model, sgd, None)
        model.zero_grad()
        optimizer = AdamW(model.layers[:4].parameters())
        usual(model, model, sgd, None)
        assert_replicas_equal(model)

    ranks(2).run(script)


def test_a_wrapper_that_is_dropped_before_training_leaves_its_job(ranks):
    def script():
        model = new_model(lambda: WithCodebook("never"))
        wrapper = DDP(model)
        optimizer, sgd = AdamW(model.layers[1:].parameters()), torch.optim.SGD(model.layers[0].parameters(), lr=0.1)
        del wrapper
        optimizer.register_step_pre_hook(lambda *args: sgd.step() or sgd.zero_grad())
        usual(model, model, optimizer, None)
        assert_replicas_equal(model)
        model.codebook += rank()
        model.eval()(batch(0))
        return model.codebook

    assert torch.equal(*ranks(2).run(script))


@pytest.mark.parametrize("wrap", [False, True])
def test_a_group_is_added_between_backward_and_step(ranks, wrap):
    def script():
        results = []
        for kind, options in ((torch.optim.AdamW, {}), (AdamW, {"grad_mode": "sharded"})):
            model = new_model()
            forward = DDP(model) if wrap or not options else model
            optimizer = kind(model.layers[1:].parameters(), **HYPER, **options)
            for step in range(3):
                model.zero_grad()
                forward(batch(step)).backward()
                if step == 1:
                    optimizer.add_param_group({"params": model.layers[0].parameters()})
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
            results.append([*model.parameters()])
        torch.testing.assert_close(*results)

    ranks(2).run(script)


def test_backward_with_a_graph_raises_where_gradients_would_lose_it(ranks):
    def script():
        model = new_model()
        optimizer = AdamW(model.parameters(), grad_mode="full")
        with pytest.raises(RuntimeError, match=r"take them from torch\.autograd\.grad"):
            model(batch(0)).backward(create_graph=True)
        optimizer.zero_grad()
        grads = torch.autograd.grad(model(batch(0)), [*model.parameters()], create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        optimizer.step()
        assert_replicas_equal(model)

    ranks(2).run(script)


@pytest.mark.parametrize("change", ["a load on one rank", "a seed for each rank", "a frozen base on one rank"])
def test_weights_that_differ_since_the_constructor_raise_and_the_advice_works(ranks, change):
    def script(follows_advice):
        model = new_model()
        model.layers[0].requires_grad_(False)
        changed = model.layers[0 if change == "a frozen base on one rank" else 1]
        optimizer = None if follows_advice else AdamW(model.layers[1:].parameters())
        if change == "a seed for each rank" or not rank():
            changed.weight.data[-1, -1] = rank() + 1
        usual(model, model, optimizer or AdamW(model.layers[1:].parameters()), None)
        assert_replicas_equal(model)
        assert changed.weight[-1, -1].round() == 1

    def without_advice():
        with pytest.raises(RuntimeError, match="before building the optimizer"):
            script(False)

    ranks(2).run(without_advice)
    ranks(2).run(script, True)


@pytest.mark.parametrize("wrapped", [False, True])
def test_sam_perturbs_the_weights_by_each_ranks_own_gradient_as_the_advice_says(ranks, wrapped):
    def sam(model, forward, optimizer, no_sync):
        for step in range(2):
            with no_sync():
                forward(batch(step)).backward()
            with torch.no_grad():
                before = [param.clone() for param in model.parameters()]
                for param in model.parameters():
                    param.add_(param.grad / param.grad.norm(), alpha=0.05)
            optimizer.zero_grad()
            forward(batch(step)).backward()
            for param, values in zip(model.parameters(), before, strict=True):
                param.data.copy_(values)
            optimizer.step()
            optimizer.zero_grad()

    def script():
        with pytest.raises(RuntimeError, match='as in SAM, pass grad_mode="full", or "auto" under a DDP wrapper'):
            matches_ddp(sam)
        if not wrapped:
            return matches_ddp(sam, grad_mode="full")
        models = new_model(), new_model()
        for kind, model in zip((AdamW, torch.optim.AdamW), models, strict=True):
            sam(model, wrapper := DDP(model), kind(model.parameters(), **HYPER), wrapper.no_sync)
        torch.testing.assert_close(*(model.state_dict() for model in models))

    ranks(2).run(script)


@pytest.mark.parametrize("first", [0, 300, 990])
def test_rows_of_a_gradient_that_one_rank_keeps_zeroing_are_found(ranks, first):
    def script():
        model = DDP(nn.Embedding(1000, 16))
        optimizer = AdamW(model.parameters())
        with pytest.raises(RuntimeError, match="edit, scale and clip gradients alike"):
            for _ in range(30):
                model(torch.arange(1000)).sum().backward()
                model.module.weight.grad[first : first + 10] *= rank()
                optimizer.step()
                optimizer.zero_grad()

    ranks(2).run(script)


def test_the_first_backward_passes_over_weights_that_are_freed_or_being_gathered(ranks):
    def script():
        first, second, frozen = model = nn.ModuleList([new_model(), new_model(), new_model().requires_grad_(False)])
        of_first, of_second = (
            AdamW(first.parameters()),
            AdamW(second.parameters(), overlap_param_sync=True, model=model),
        )
        frozen.layers[0].weight.untyped_storage().resize_(0)
        usual(model, second, of_second, None)
        usual(model, first, of_first, None)
        assert_replicas_equal(model[:2])

    ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "gloo"})


def test_forward_may_change_weights_by_its_ranks_data(ranks):
    def script():
        model = new_model(lambda: nn.Sequential(nn.Embedding(4, 13, max_norm=1), Net()))
        model.usage = nn.Parameter(torch.zeros(4), requires_grad=False)
        optimizer = AdamW(model.parameters())
        model.usage[rank()] += 1
        usual(model, lambda x: model(torch.tensor([rank()])), optimizer, None)
        return model.usage.tolist()

    assert ranks(2).run(script) == [[1, 0, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize("remedy", ["wrapper first", "model=", "a load", "a second wrapper"])
def test_a_later_wrapper_for_only_a_part_raises_and_the_advice_works(ranks, remedy):
    def train(kind, remedy):
        trunk, head = model = new_model(lambda: nn.ModuleList([nn.Linear(13, 13), Net()]), seed=rank())
        wrapper = DDP(trunk) if remedy == "wrapper first" else None
        optimizer = kind(trunk.parameters(), **HYPER, **{"model": trunk} if (kind, remedy) == (AdamW, "model=") else {})
        if remedy == "a load":
            head.load_state_dict(new_model(seed=7).state_dict())
        forward = nn.Sequential(wrapper or DDP(trunk), DDP(head) if remedy == "a second wrapper" else head)
        usual(model, forward, optimizer, None)
        return [*model.parameters()]

    def script():
        with pytest.raises(RuntimeError, match="Build the wrapper before the optimizer"):
            train(AdamW, None)
        torch.testing.assert_close(train(AdamW, remedy), train(torch.optim.AdamW, remedy))

    ranks(2).run(script)


def test_a_step_after_the_parameters_were_replaced_raises(ranks):
    def script():
        model = new_model()
        optimizer = AdamW(model.parameters())
        optimizer.step()  # as Lightning does in an epoch that it skips
        model.load_state_dict(new_model().state_dict(), assign=True)
        with pytest.raises(RuntimeError, match="build the optimizer afterwards"):
            usual(model, model, optimizer, None)

    ranks(2).run(script)
