"""Optimizers on the same ranks share one round. See Note [One round for all]."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS, Net, WithCodebook, batch, logged, new_model, rank, train
from tests.harness import compare as against_torch

NATIVE = {"FUSED_DIST_ADAM_TRANSPORT": "native"}


def two_nets():
    return nn.ModuleList([Net(), Net()])


def through(net, x):
    for layer in net.layers:
        x = x + layer(x).tanh()
    return x


def average(params):
    """As DDP with `find_unused_parameters=True`."""
    for param in params:
        used = torch.tensor(float(param.grad is not None))
        dist.all_reduce(used)
        if used:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            dist.all_reduce(param.grad.div_(dist.get_world_size()))


def compare(script, **options):
    """`script(model, optimizers, backward)` runs with two of ours, and with two of torch's."""
    model, expected = new_model(two_nets), new_model(two_nets)
    ours = [fused_dist_adam.AdamW(net.parameters(), **HYPER, **TINY_BUCKETS, **options) for net in model]
    with logged() as lines:
        script(model, ours, torch.Tensor.backward)
    theirs = [torch.optim.AdamW(net.parameters(), **HYPER) for net in expected]
    script(expected, theirs, lambda loss: (loss.backward(), average(expected.parameters())))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert not torch.equal(model[0].layers[0].weight, new_model(two_nets)[0].layers[0].weight)
    return lines


def launches(lines):
    return [line.partition(": ")[2] for line in lines if line.startswith("#")]


def test_one_rank_skips_all_parameters_of_one_optimizer_and_all_launch_in_one_order(ranks, mode):
    def script(model, optimizers, backward):
        for step in range(5):
            nets = [model[step % 2]] if rank() == step % 3 else [model[rank()], model[1 - rank()]]
            x = batch(step)
            for net in nets:
                x = through(net, x)
            backward(x.square().mean())
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    first, second = ranks(2).run(lambda: launches(compare(script, grad_mode=mode)), env=NATIVE)
    assert first == second and len(first) > 50


def test_a_gan_sends_only_the_gradients_that_each_backward_has(ranks, mode):
    def script(model, optimizers, backward):
        (generator, critic), (of_generator, of_critic) = model, optimizers
        for step in range(6):
            of_critic.zero_grad()
            backward(critic(through(generator, batch(step)).detach()) - critic(batch(100 + step)))
            of_critic.step()
            of_critic.zero_grad()
            critic.requires_grad_(False)
            backward(-critic(through(generator, batch(step))))
            critic.requires_grad_(True)
            of_generator.step()
            of_generator.zero_grad()

    def last_rounds():
        lines = compare(script, grad_mode=mode)
        starts = [index for index, line in enumerate(lines) if "took the" in line]
        kind = "reduce-scatter" if mode == "sharded" else "all-reduce"
        ends = zip(starts[-3:], starts[-2:], strict=False)
        sent = [sum(kind in line and "bucket" in line for line in launches(lines[a:b])) for a, b in ends]
        return sent, [line for line in lines if line.startswith("round")][-2:]

    for sent, rounds in ranks(2).run(last_rounds, env=NATIVE):
        assert sent[0] == sent[1] <= 8  # one network has 8 tensors
        assert all("followed its plan" in line for line in rounds)


def test_a_gradient_that_waits_for_its_step_outlasts_the_other_optimizers_backward(ranks, mode):
    def script(model, optimizers, backward):
        for step in range(4):
            for net in model:
                backward(net(batch(step)))
                nn.utils.clip_grad_norm_(net.parameters(), 0.05)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    ranks(2).run(lambda: compare(script, grad_mode=mode) and None)


@pytest.mark.slow
def test_an_optimizer_that_one_rank_has_collected_and_another_not_yet(ranks, mode):
    def script(model, optimizers, backward):
        lingering = []
        for step in range(5):
            backward(model[0](batch(step) if step > 1 else through(model[1], batch(step))))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if step == 1:
                lingering += optimizers[1:] if rank() else ()
                del optimizer, optimizers[1]

    ranks(2).run(lambda: compare(script, grad_mode=mode) and None)


def test_a_dropped_optimizer_frees_its_model_while_another_lives(ranks, mode):
    def script():
        model, other = new_model(), new_model()
        optimizers = [fused_dist_adam.AdamW(net.parameters(), grad_mode=mode) for net in (model, other)]
        (model(batch(0)) + other(batch(0))).backward()
        optimizers[1].step()
        info = optimizers[1]._engine.infos[0]
        remains = [weakref.ref(each) for each in (info.param, info.weight, *info.state.values())]
        gc.disable()
        try:
            del info, other, optimizers[1]
            assert not any(reference() is not None for reference in remains)
        finally:
            gc.enable()
        model(batch(1)).backward()
        optimizers[0].step()

    ranks(2).run(script)


def test_an_offloaded_optimizer_stays_off_the_device_while_another_trains(ranks):
    def script():
        model = new_model(two_nets)
        resting, training = (fused_dist_adam.AdamW(net.parameters()) for net in model)
        model[0](batch(0)).backward()
        resting.step()
        resting.zero_grad()
        resting.offload()
        model[1](batch(1)).backward()
        training.step()
        assert resting.memory_report()["gradients"] == 0

    ranks(2).run(script)


def test_ranks_that_hold_back_different_optimizers_are_told(ranks):
    def script():
        model = new_model(two_nets)
        optimizers = [fused_dist_adam.AdamW(net.parameters()) for net in model]
        with pytest.raises(RuntimeError, match="disagree on which optimizers"), optimizers[rank()].no_sync():
            (model[0](batch(0)) + model[1](batch(0))).backward()

    ranks(2).run(script, env=NATIVE)


def test_ranks_that_step_two_equal_optimizers_in_different_orders_are_told(ranks):
    def script():
        model = new_model(two_nets)
        optimizers = [fused_dist_adam.AdamW(net.parameters()) for net in model]
        (model[0](batch(0)) + model[1](batch(0))).backward()
        with pytest.raises(RuntimeError, match="step several optimizers in one order"):
            optimizers[rank()].step()
        torch.testing.assert_close(model.state_dict(), new_model(two_nets).state_dict(), rtol=0, atol=0)

    ranks(2).run(script)


def test_an_optimizer_that_was_left_after_a_failed_backward_does_not_trouble_the_next(ranks):
    def script():
        left = new_model()
        optimizer = fused_dist_adam.AdamW(left.parameters(), **TINY_BUCKETS)
        left(batch(0)).backward()
        x = batch(1).requires_grad_()
        x.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            left(x).backward()
        with pytest.raises(RuntimeError, match="left over"):
            optimizer.step()
        against_torch(train)

    ranks(2).run(script)


def test_an_optimizer_that_is_collected_in_the_middle_of_backward(ranks, mode):
    def script():
        model = new_model(WithCodebook)
        optimizers = [fused_dist_adam.AdamW(model.parameters(), grad_mode=mode, **TINY_BUCKETS)]
        if rank():
            model.layers[1].weight.register_hook(lambda grad: optimizers.clear())
        model(batch(0)).backward()
        optimizers.clear()
        against_torch(train)

    ranks(2).run(script)


def test_gradients_that_are_still_local_outlast_the_other_optimizers_backward(ranks, mode):
    def script(model, optimizers, backward):
        is_ours = hasattr(optimizers[0], "no_sync")
        with optimizers[0].no_sync() if is_ours else contextlib.nullcontext():
            model[0](batch(0)).backward()
        model[1](batch(1)).backward()
        for param in model[0].parameters():
            param.grad.mul_(1 + 3 * rank())
        optimizers[0].grad_sync() if is_ours else average(model.parameters())
        for optimizer in optimizers:
            optimizer.step()

    ranks(2).run(lambda: compare(script, grad_mode=mode) and None)


def test_a_backward_that_raises_leaves_the_finished_gradients_of_another_optimizer(ranks, mode):
    def script(model, optimizers, backward):
        backward(model[0](batch(0)))
        if hasattr(optimizers[0], "no_sync"):
            x = batch(1).requires_grad_()
            x.register_hook(lambda grad: grad / (1 / (1 - rank())))
            with pytest.raises(ZeroDivisionError if rank() else RuntimeError):
                model[1](x).backward()
            optimizers[1].zero_grad()
        backward(model[1](batch(1)))
        for optimizer in optimizers:
            optimizer.step()

    ranks(2).run(lambda: compare(script, grad_mode=mode) and None)


@pytest.mark.slow
def test_an_optimizer_that_only_a_reentrant_checkpoint_reaches_and_only_now_and_then(ranks, mode):
    def script(model, optimizers, backward):
        for step in range(6):
            x = batch(step).requires_grad_()
            if step in (1, 2, 5) or (step, rank()) == (4, 1):
                x = checkpoint(through, model[1], x, use_reentrant=True)
            backward(model[0](x))
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    ranks(2).run(lambda: compare(script, grad_mode=mode) and None)


@pytest.mark.parametrize("mode", ["auto", "sharded", "full"])
def test_one_rank_skips_the_optimizer_that_holds_back(ranks, mode):
    def script(model, optimizers, backward):
        is_ours = hasattr(optimizers[0], "no_sync")
        with optimizers[0].no_sync() if is_ours else contextlib.nullcontext():
            backward(model[1](batch(0) if rank() else through(model[0], batch(0))))
        for optimizer in optimizers:
            optimizer.step()

    ranks(2).run(lambda: compare(script, grad_mode=mode) and None)


def test_a_model_can_be_converted_and_wrapped_after_another_optimizers_first_step(ranks):
    def script():
        model, expected = new_model(two_nets), new_model(two_nets)[1].double()
        first, second = (fused_dist_adam.AdamW(net.parameters(), **HYPER) for net in model)
        model[0](batch(0)).backward()
        first.step()
        for net, optimizer in (
            (model[1].double(), second),
            (expected, torch.optim.AdamW(expected.parameters(), **HYPER)),
        ):
            wrapper = nn.parallel.DistributedDataParallel(net)
            wrapper(batch(1)).backward()
            optimizer.step()
        torch.testing.assert_close(model[1].state_dict(), expected.state_dict())

    ranks(2).run(script)


@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
def test_dropping_an_optimizer_completes_its_overlapped_gathers(ranks, transport):
    def script():
        models = [new_model(), new_model()]
        for model, overlaps in zip(models, (False, True), strict=True):
            optimizer = fused_dist_adam.AdamW(model.parameters(), model=model, overlap_param_sync=overlaps, **HYPER)
            model(batch(0)).backward()
            optimizer.step()
            del optimizer
        torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)

    ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": transport})
