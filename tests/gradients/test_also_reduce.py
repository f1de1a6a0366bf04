"""Beside another optimizer, against torch's AdamW with gradients that are averaged by hand."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import fused_dist_adam
from tests.harness import (
    HYPER,
    TINY_BUCKETS,
    Net,
    Ours,
    Reference,
    assert_replicas_equal,
    batch,
    logged,
    new_model,
    rank,
)


def theirs_of(model):
    return [layer.weight for layer in model.layers[:-1]]


def ours_of(model):
    return [param for param in model.parameters() if all(param is not other for other in theirs_of(model))]


def beside(script, make=Net, other=lambda params: torch.optim.SGD(params, lr=1.0), tolerance=2e-5, **options):
    """`script(run)` also steps `run.other`. SGD, unlike Muon, shows a wrong factor in a gradient."""
    warnings.simplefilter("error", UserWarning)
    model = new_model(make, seed=rank())
    runs = (
        Ours(model, ours_of, options | {"also_reduce": iter(theirs_of(model))}),
        Reference(new_model(make), ours_of, {}),
    )
    results = []
    for run in runs:
        run.other = other(theirs_of(run.model))
        results.append((script(run), run.model.state_dict()))
    torch.testing.assert_close(*results, rtol=10 * tolerance, atol=tolerance, check_dtype=False)
    assert_replicas_equal(model)


def train(run, steps=4, loss=lambda run, step: run.model(batch(step))):
    seen = []
    for step in range(steps):
        for microbatch in range(step % 3):
            run.backward(loss(run, step + 10), sync=bool(microbatch))
        run.backward(loss(run, step))
        seen.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05))
        seen.append([param.grad is None for param in run.model.parameters()])
        run.other.step()
        run.optimizer.step()
        run.model.zero_grad(set_to_none=step != 1)
    return seen


@pytest.mark.parametrize("transport", ["auto", "gloo", "native"])
@pytest.mark.parametrize(("world", "size"), [(2, 2), (2, 1), (4, 2)])
def test_gradients_are_averaged_under_one_clip(ranks, mode, transport, world, size):
    options = {"grad_mode": mode, "distributed_size": size}
    ranks(world).run(lambda: beside(train, **options), env={"FUSED_DIST_ADAM_TRANSPORT": transport})


@pytest.mark.parametrize("wrapping", [None, "auto", "sharded"])
def test_muon_with_and_without_a_wrapper(ranks, wrapping):
    def script():
        results = []
        for is_ours in (True, False):
            net = new_model()
            model = DDP(net) if wrapping or not is_ours else net
            options = {"grad_mode": wrapping} if wrapping else {"also_reduce": theirs_of(net)}
            kind = fused_dist_adam.AdamW if is_ours else torch.optim.AdamW
            optimizers = (
                torch.optim.Muon(theirs_of(net), lr=0.02),
                kind(ours_of(net), **HYPER, **options if is_ours else {}),
            )
            norms = []
            for step in range(3):
                model(batch(step)).backward()
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_replicas_equal(net)
            results.append((norms, net.state_dict()))
        torch.testing.assert_close(*results, rtol=2e-3, atol=1e-3)  # Muon rounds its gradients to bf16

    ranks(2).run(script)


def branches(run, step):
    return run.model(batch(step), [[0], [3, 1], [2, 1, 0, 3], [1]][(step + rank()) % 4] if step % 10 < 5 else [2, 3])


def reentrant(run, step):
    x = batch(step).requires_grad_()
    for index in (0, 1, 0, 2, 3, 1)[: 4 + 2 * (step % 2)]:
        x = checkpoint(run.model.layers[index], x, use_reentrant=True).tanh()
    return x.square().mean()


@pytest.mark.parametrize(
    "loss", [branches, reentrant, lambda run, step: run.model(batch(step), [0, 3] if step % 10 < 3 else None)]
)
def test_unused_and_late_gradients(ranks, mode, loss):
    ranks(2).run(lambda: beside(lambda run: train(run, 7, loss), grad_mode=mode))


def test_all_ranks_launch_in_one_order_and_during_backward(ranks):
    class Headed(Net):
        """The head is many messages, which a rank that skips it launches sooner than one that does not."""

        def __init__(self):
            super().__init__()
            self.head = nn.Linear(13, 400)

        def forward(self, x, skips):
            for layer in self.layers:
                x = layer(x).tanh()
            return (x if skips else self.head(x)).square().mean()

    def script():
        model = new_model(Headed)
        optimizer = fused_dist_adam.AdamW(ours_of(model), also_reduce=theirs_of(model), bucket_cap_mb=0.001)
        for step in range(3):
            optimizer.zero_grad()
            with logged() as lines:
                model(batch(step), skips=step == 2 and rank() == 0).backward()
        return [line.partition(": ")[2] for line in lines if line.startswith("#")]

    def overlaps():
        model = new_model(lambda: Net(13, 6))
        optimizer = fused_dist_adam.AdamW(ours_of(model), also_reduce=theirs_of(model), bucket_cap_mb=1e-4)
        for step in range(2):
            x = batch(step).requires_grad_()
            x.register_hook(lambda grad: lines.append("the input"))
            with logged() as lines:
                model(x).backward()
            optimizer.zero_grad()
        return sum("another optimizer" in line for line in lines[: lines.index("the input")])

    first, second = ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})
    assert first == second and sum("another optimizer" in line for line in first) == 3
    assert min(ranks(2).run(overlaps)) >= 3


def test_a_step_after_no_sync_reduces_first_and_static_graphs_work(ranks):
    def script(run):
        for step in range(3):
            run.backward(run.model(batch(step)), sync=isinstance(run, Reference))
            run.other.step()
            run.optimizer.step()
            run.model.zero_grad()

    ranks(2).run(lambda: (beside(script), beside(train, static_graph=True)))


def clip(params, scaler, stepper):
    nn.utils.clip_grad_norm_(params, 0.05)


def unscale(params, scaler, stepper):
    scaler.unscale_(stepper)


def replace(params, scaler, stepper):
    params[0].grad = params[0].grad.clamp(-0.01, 0.01)


@pytest.mark.parametrize("edit", [clip, unscale, replace])
@pytest.mark.parametrize(("mode", "is_ours"), [("sharded", False), ("full", False), ("full", True)])
def test_an_edit_of_gradients_that_are_held_back_raises_unless_the_script_syncs(ranks, edit, mode, is_ours):
    def script():
        model = new_model()
        ours = fused_dist_adam.AdamW(ours_of(model), also_reduce=theirs_of(model), grad_mode=mode)
        stepper = ours if is_ours else torch.optim.SGD(theirs_of(model))
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=edit is unscale)

        def step(before=lambda: None, after=lambda: None):
            for microbatch in range(2):
                with ours.no_sync():
                    scaler.scale(model(batch(microbatch))).backward()
            before()
            edit(stepper.param_groups[0]["params"], scaler, stepper)
            after()
            scaler.step(stepper)
            scaler.update()
            model.zero_grad()

        warnings.simplefilter("error", UserWarning)
        step(before=ours.grad_sync)
        step(after=ours.grad_sync)
        with pytest.raises(RuntimeError, match="before it was averaged"):
            step()
        assert_replicas_equal(model)

    ranks(2).run(script)


def test_an_edit_through_data_of_any_held_back_gradient_is_refused_in_any_step(ranks):
    def script():
        model = new_model()
        params = [*model.parameters()]
        model.scale = nn.Parameter(torch.ones((), dtype=torch.float64))  # which has no kernel of the optimizer's
        optimizer = fused_dist_adam.AdamW(params, grad_mode="full")
        for step in range(12):
            model.zero_grad()
            with optimizer.no_sync():
                (model(batch(step)) * model.scale).backward()
            if step < 11:
                optimizer.step()
        max(model.parameters(), key=torch.numel).grad.data.clamp_(max=0)
        with pytest.raises(RuntimeError, match="before it was averaged"):
            optimizer.step()

    ranks(2).run(script)


def test_our_zero_grad_leaves_the_others_gradients_to_be_reduced(ranks, mode):
    def script(run):
        for step in range(3):
            run.backward(run.model(batch(step)), sync=isinstance(run, Reference))
            run.optimizer.zero_grad(set_to_none=step != 1)
            run.other.step()
            run.other.zero_grad()
        return train(run)

    ranks(2).run(lambda: beside(script, grad_mode=mode))


def test_a_class_that_holds_ours_and_updates_the_rest_itself_finds_reduced_gradients(ranks):
    class Both(torch.optim.Optimizer):
        def __init__(self, params, adam):
            super().__init__(params, {})
            self.adam = adam

        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad)
            self.adam.step()

    def script(run):
        both = Both(theirs_of(run.model), run.optimizer)
        for step in range(2):
            run.backward(run.model(batch(step)), sync=isinstance(run, Reference))
            both.step()
            run.model.zero_grad()

    ranks(2).run(lambda: beside(script))


def test_gradients_that_are_zeroed_in_place_keep_their_memory(ranks):
    def script():
        model = new_model()
        optimizer, addresses = fused_dist_adam.AdamW(ours_of(model), also_reduce=theirs_of(model)), []
        for step in range(3):
            model(batch(step)).backward()
            addresses.append([param.grad.data_ptr() for param in theirs_of(model)])
            optimizer.step()
            model.zero_grad(set_to_none=False)
        assert addresses == addresses[:1] * 3

    ranks(2).run(script)


def test_an_overflow_on_one_rank_skips_the_other_optimizer_on_all(ranks):
    def script(run):
        scaler, scales = torch.amp.GradScaler("cpu", init_scale=64.0), []
        for step in range(3):
            loss = (
                run.model(batch(step))
                + (torch.inf if (step, rank()) == (1, 1) else 0) * run.model.layers[0].weight.sum()
            )
            run.backward(scaler.scale(loss))
            for optimizer in (run.other, run.optimizer):
                scaler.step(optimizer)
            scaler.update()
            run.model.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [64, 32, 32]

    ranks(2).run(lambda: beside(script))


def test_training_goes_on_after_a_backward_that_raised_and_after_unfreezing(ranks, mode):
    def fail(grad):
        raise ArithmeticError

    def make():
        model = Net()
        model.layers[1].weight.requires_grad_(False)
        return model

    def script(run):
        train(run, 2)
        x = batch(0).requires_grad_()
        x.register_hook(fail)
        with pytest.raises(ArithmeticError):
            run.backward(run.model(x))
        run.optimizer.zero_grad()
        run.other.zero_grad()
        run.model.requires_grad_()
        return train(run)

    ranks(2).run(lambda: beside(script, make, grad_mode=mode))


def test_a_parameter_that_is_not_listed_stays_local(ranks):
    def script():
        model = new_model(seed=rank())
        local, *listed = theirs_of(model)
        optimizer = fused_dist_adam.AdamW(ours_of(model), also_reduce=listed, **TINY_BUCKETS)
        model(batch(0)).backward()
        optimizer.step()
        return [each.tolist() for each in (local, local.grad, listed[0], listed[0].grad)]

    first, second = ranks(2).run(script)
    assert [one == other for one, other in zip(first, second, strict=True)] == [False, False, True, True]


def test_bad_lists_are_refused_on_all_ranks_with_nothing_changed(ranks):
    def script():
        model = new_model(seed=rank())
        before, theirs = copy.deepcopy(model.state_dict()), theirs_of(model)
        cases = [
            (TypeError, "pass a list", {"also_reduce": set(theirs) if rank() else theirs}),
            (TypeError, "pass a list", {"also_reduce": theirs[0]}),
            (TypeError, "list parameters", {"also_reduce": [{"params": theirs}]}),
            (ValueError, "own parameters", {"also_reduce": model.parameters()}),
            (ValueError, "differ in also_reduce", {"also_reduce": theirs[: rank()]}),
            (ValueError, "complex", {"also_reduce": [nn.Parameter(torch.ones(1, dtype=torch.cfloat))]}),
            (ValueError, "external", {"also_reduce": theirs, "grad_mode": "external"}),
            (ValueError, "average_grad_sync", {"also_reduce": theirs, "average_grad_sync": False}),
        ]
        for kind, message, options in cases:
            with pytest.raises(kind, match=message):
                fused_dist_adam.AdamW(ours_of(model), **options)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    ranks(2).run(script)


@pytest.mark.parametrize("message", ["not that of also_reduce", "already reduces", "sparse gradient"])
def test_gradients_that_cannot_be_averaged_are_refused(ranks, message):
    def script():
        model, table = new_model(), nn.Embedding(2, 1, sparse="sparse" in message)
        wrapper = DDP(model) if "not that" in message else model
        optimizers = [fused_dist_adam.AdamW(model.parameters(), also_reduce=table.parameters())]
        if "already" in message:
            optimizers.insert(0, fused_dist_adam.AdamW(table.parameters()))
            optimizers[1] = fused_dist_adam.AdamW(model.parameters(), also_reduce=table.parameters())
        with pytest.raises(RuntimeError, match=message):
            (wrapper(batch(0)) * table(torch.tensor(0)).sum()).backward()

    ranks(2).run(script)


def test_in_one_process_it_changes_nothing_and_pickles():
    model = new_model()
    optimizer = fused_dist_adam.AdamW(ours_of(model), also_reduce=theirs_of(model), **HYPER)
    twin, restored = pickle.loads(pickle.dumps((model, optimizer)))
    for each, stepper in ((model, optimizer), (twin, restored)):
        each(batch(0)).backward()
        stepper.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(theirs_of(model)[0], theirs_of(new_model())[0])
