"""What scripts do between forward and step."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS, Net, batch, compare, decay_groups, new_model, rank, train, world


def record_reductions(optimizer, log):
    transport = optimizer._engine.domain.transport
    reduce = transport.reduce
    transport.reduce = lambda *args: (log.append("reduce"), reduce(*args))[1]


@pytest.mark.parametrize("groups", [nn.Module.parameters, decay_groups])
@pytest.mark.parametrize("overlap", [True, False])
def test_the_first_reduction_starts_before_backward_ends(ranks, groups, overlap):
    def script():
        model, log = new_model(lambda: Net(width=64, depth=8)), []
        optimizer = fused_dist_adam.AdamW(groups(model), bucket_cap_mb=17 / 1024, overlap_grad_sync=overlap)
        record_reductions(optimizer, log)
        for layer in model.layers:
            layer.weight.register_hook(lambda grad: log.append("layer"))
        held = []
        model.layers[0].weight.register_hook(lambda grad: held.append(optimizer.memory_report()["gradients"]))
        for step in range(2):
            log.clear()
            model(batch(step, 64)).backward()
            assert log[: log.index("reduce")].count("layer") <= 2 if overlap else log.index("reduce") == 8
            optimizer.zero_grad()
        whole = sum(p.nbytes for p in model.parameters())
        assert (held[-1] < 0.7 * whole) == overlap

    ranks(2).run(script)


def test_ranks_run_layers_in_different_orders(check, mode):
    def loss(run, step):
        return run.model(batch(step), [(index * (-1) ** rank() + step) % 4 for index in range(4)])

    check(lambda run: train(run, loss=loss), world=3, grad_mode=mode)


@pytest.mark.parametrize(
    "skips",
    [lambda step: True, lambda step: rank() == 1, lambda step: step % 2 == 0, lambda step: (step + rank()) % 2],
    ids=["everywhere", "on one rank", "on alternate steps", "by turns"],
)
def test_a_skipped_branch(check, mode, skips):
    def script(run):
        run.model.layers[0].bias.requires_grad_(False)
        return train(run, 4, loss=lambda run, step: run.model(batch(step), [0, 1, 3] if skips(step) else None))

    check(script, world=4, distributed_size=2, grad_mode=mode)


@pytest.mark.parametrize("zero", [True, False])
@pytest.mark.slow
def test_a_branch_that_rests_is_not_sent_until_it_wakes(ranks, mode, zero):
    def script(run):
        norms, log, counts = [], [], []
        ours = hasattr(run.optimizer, "no_sync")
        if ours:
            record_reductions(run.optimizer, log)
        for step in range(7):
            log.clear()
            run.backward(run.model(batch(step), None if step == 0 or (step == 5 and rank()) else [0, 1]))
            counts.append(len(log))
            norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.5))
            run.optimizer.step()
            if zero:
                run.optimizer.zero_grad()
        assert not ours or mode == "full" or counts == [4, 4, 4, 2, 2, 4, 4]
        return norms

    ranks(2).run(lambda: compare(script, grad_mode=mode) and None)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"average_grad_sync": False}], ids=str)
@pytest.mark.parametrize("outside", [[], [1], [3]])
def test_a_shared_layer_under_checkpointing_counts_each_use(check, mode, reentrant, options, outside):
    def loss(run, step):
        x = batch(step).requires_grad_()
        for index in (0, 1, 2, 1):
            x = checkpoint(lambda x, index=index: run.model.layers[index](x).tanh(), x, use_reentrant=reentrant)
        summing = "average_grad_sync" in options and hasattr(run.optimizer, "no_sync")
        return run.model(x, outside) / (world() if summing else 1)

    check(lambda run: train(run, loss=loss), grad_mode=mode, **options)


def test_a_function_that_runs_several_backward_passes_of_its_own(check, mode):
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layers):
            ctx.x, ctx.layers = x.detach(), layers
            return sum(layer(x) for layer in layers)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.x.clone().requires_grad_()
            for layer in ctx.layers:
                with torch.enable_grad():
                    layer(x).backward(grad)
            return x.grad, None

    def loss(run, step):
        return Reversible.apply(run.model.layers[0](batch(step)), run.model.layers[1:]).square().mean()

    check(lambda run: train(run, loss=loss), grad_mode=mode)


@pytest.mark.parametrize("no_sync", [True, False])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_two_then_one_then_three_microbatches(check, mode, no_sync, size):
    def script(run):
        norms = []
        for step, count in enumerate((2, 1, 3)):
            for micro in range(count):
                order = [0, 1, 2, 3] if micro == 0 else [0, 1 + (rank() + micro) % 2]
                run.backward(run.model(batch(10 * step + micro), order), sync=not no_sync or micro == count - 1)
            norms.append(run.clip(0.05))
            run.optimizer.step()
            run.optimizer.zero_grad()
        return norms

    check(script, world=4, distributed_size=size, grad_mode=mode)


def test_a_step_after_no_sync_reduces_first(check, mode):
    def script(run):
        for step in range(2):
            run.backward(run.model(batch(step)), sync=not hasattr(run.optimizer, "no_sync"))
            run.optimizer.step()
            run.model.zero_grad()

    check(script, grad_mode=mode)


def test_the_norm_between_two_backwards_is_fresh(check, mode):
    def script(run):
        norms = []
        for step in range(3):
            run.backward(run.model(batch(step)))
            norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.5) if step else run.clip(0.1))
        run.optimizer.step()
        return norms

    check(script, grad_mode=mode)


@pytest.mark.slow
@pytest.mark.parametrize("sync", [True, False])
def test_512_equal_bf16_gradients_sum_exactly(ranks, sync):
    def script():
        param = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        optimizer = fused_dist_adam.AdamW([param])
        for _ in range(512):
            with torch.enable_grad() if sync else optimizer.no_sync():
                (param * 1.0078125).sum().backward()
        assert optimizer.full_grad(param).tolist() == [516.0] * 3

    ranks(2).run(script)


@pytest.mark.parametrize(
    "zero",
    [
        lambda run: run.model.zero_grad(),
        lambda run: run.model.zero_grad(set_to_none=False),
        lambda run: run.optimizer.zero_grad(set_to_none=False),
        lambda run: [p.grad.data.zero_() for p in run.model.layers[0].parameters()],
        lambda run: None,
    ],
    ids=["model", "model to zeros", "optimizer to zeros", "one layer", "never"],
)
def test_each_way_of_zeroing(check, mode, zero):
    def script(run):
        norms = []
        for step in range(4):
            run.backward(run.model(batch(step), [0, 1] if step == 2 else None))
            norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.5))
            run.optimizer.step()
            zero(run)
        run.optimizer.step()
        return norms

    check(script, grad_mode=mode)


class Fail(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise MemoryError("out of memory")


def failing_loss(model, after):
    return model(Fail.apply(model.layers[0](batch(9))), range(1, 1 + after))


@pytest.mark.parametrize("zero", ["optimizer", "model", "model to zeros"])
@pytest.mark.parametrize("static", [False, True])
def test_backward_raises_on_all_ranks_and_the_script_goes_on(check, mode, zero, static):
    def script(run):
        norms = train(run, 1)
        loss = failing_loss(run.model, after=2 + rank())
        with pytest.raises(MemoryError):
            loss.backward()
        (run.optimizer if zero == "optimizer" else run.model).zero_grad(set_to_none=zero != "model to zeros")
        return norms + train(run, 2)

    check(script, grad_mode=mode, static_graph=static)


def test_backward_raises_on_one_rank_and_the_others_hear_of_it(check, mode):
    def script(run):
        if hasattr(run.optimizer, "no_sync"):
            with pytest.raises((MemoryError, RuntimeError), match="out of memory" if rank() else "on another rank"):
                (failing_loss(run.model, after=2) if rank() else run.model(batch(0))).backward()
            run.optimizer.zero_grad()
        return train(run)

    check(script, grad_mode=mode)


def test_stepping_on_what_a_failed_backward_left_is_refused(ranks):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters(), **TINY_BUCKETS)
        with pytest.raises(MemoryError):
            failing_loss(model, after=3).backward()
        for use in (model.layers[3].bias.grad.norm, optimizer.step, model(batch(0)).backward):
            with pytest.raises(RuntimeError, match="left over from a backward that raised"):
                use()

    ranks(2).run(script)


@pytest.mark.parametrize("ranks_in_job", [1, 2])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.slow
def test_a_group_added_mid_run(check, mode, ranks_in_job, static):
    def script(run):
        run.model.layers[2:].requires_grad_(False)
        norms = train(run, 2)
        run.optimizer.add_param_group({"params": run.model.layers[2:].requires_grad_().parameters(), "lr": 0.02})
        return norms + train(run, 2)

    options = {"grad_mode": mode, "static_graph": static}
    check(script, world=ranks_in_job, params=lambda model: model.layers[:2].parameters(), **options)


@pytest.mark.parametrize("ranks_in_job", [1, 2])
def test_a_weight_unfrozen_and_another_frozen_mid_run(check, mode, ranks_in_job):
    def make():
        model = Net()
        model.layers[1].requires_grad_(False)
        return model

    def script(run):
        norms = train(run, 2)
        run.model.layers[1].requires_grad_(True)
        run.model.layers[3].requires_grad_(False)
        return norms + train(run, 3, loss=lambda run, step: run.model(batch(step), [0, 2] if rank() else None))

    check(script, world=ranks_in_job, make=make, grad_mode=mode)


def test_frozen_weights_get_no_state(ranks):
    def script():
        model = new_model(lambda: Net(width=64))
        model.layers[1:].requires_grad_(False)
        assert fused_dist_adam.AdamW(model.parameters()).memory_report()["moments"] <= 8 * 65 * 64 / 2 + 512

    ranks(2).run(script)


@pytest.mark.slow
def test_five_optimizers_built_and_dropped_leave_nothing(ranks, mode):
    def script():
        model, remains = new_model(), []
        gc.disable()  # dropping the last reference must be enough
        try:
            for step in range(5):
                optimizer = fused_dist_adam.AdamW(model.parameters(), grad_mode=mode, overlap_param_sync=True)
                optimizer.attach(model)
                optimizer.zero_grad(set_to_none=step % 2 == 0)
                model(batch(step)).backward()
                optimizer.step()
                remains += [weakref.ref(optimizer._engine.domain), weakref.ref(optimizer._engine.infos[0])]
            del optimizer
            assert not any(reference() for reference in remains)
        finally:
            gc.enable()
        assert not any(p._post_accumulate_grad_hooks or p._backward_hooks for p in model.parameters())
        assert not any(module._forward_pre_hooks for module in model.modules())
        model.zero_grad()
        model(batch(0)).backward()
        assert all(type(p.grad) is torch.Tensor for p in model.parameters())

    ranks(2).run(script)


@pytest.mark.slow
def test_an_older_optimizer_of_the_same_parameters_refuses_to_step(ranks):
    def script():
        model = new_model()
        older, newer = (fused_dist_adam.AdamW(model.parameters()) for _ in range(2))
        model(batch(0)).backward()
        newer.step()
        with pytest.raises(RuntimeError, match="a newer optimizer"):
            older.step()

    ranks(2).run(script)


def test_two_optimizers_can_share_full_gradients(check):
    def script(run):
        if hasattr(run.optimizer, "no_sync"):
            second = fused_dist_adam.AdamW(run.model.layers[0].parameters(), **HYPER, grad_mode="external")
        else:
            second = torch.optim.AdamW(run.model.layers[0].parameters(), **HYPER)
        for step in range(3):
            run.backward(run.model(batch(step)))
            second.step()
            run.optimizer.step()
            run.optimizer.zero_grad()

    check(script, grad_mode="full")


def test_two_optimizers_can_share_a_wrappers_gradients(ranks):
    def script():
        models = new_model(), new_model()
        for kind, model in zip((fused_dist_adam.AdamW, torch.optim.AdamW), models, strict=True):
            wrapper = nn.parallel.DistributedDataParallel(model)
            optimizers = [kind(part.parameters(), **HYPER) for part in (model, model.layers[0])]
            for step in range(3):
                wrapper(batch(step)).backward()
                for optimizer in optimizers:
                    optimizer.step()
                model.zero_grad()
        torch.testing.assert_close(*(model.state_dict() for model in models))

    ranks(2).run(script)


def test_gradient_penalties_and_partial_backwards(check, mode):
    def script(run):
        for step in range(3):
            loss = run.model(batch(step))
            grads = torch.autograd.grad(loss, list(run.model.parameters()), create_graph=True)
            run.backward(loss + sum(grad.square().sum() for grad in grads), retain_graph=True)
            run.backward(loss, inputs=list(run.model.layers[1].parameters()))
            run.optimizer.step()
            run.optimizer.zero_grad()

    check(script, grad_mode=mode)


def test_assigned_gradients_need_grad_sync(check, mode):
    def script(run):
        for step in range(3):
            params = list(run.model.parameters())
            for param, grad in zip(params, torch.autograd.grad(run.model(batch(step)), params), strict=True):
                param.grad = grad if rank() == 0 or step else None
            if hasattr(run.optimizer, "no_sync"):
                with pytest.raises(RuntimeError, match="grad_sync"):
                    run.optimizer.step()
            run.grad_sync()
            run.grad_sync()
            run.clip(0.05)
            run.optimizer.step()
            run.optimizer.zero_grad()

    check(script, grad_mode=mode)


def test_a_changed_graph_is_refused_under_static_graph(ranks, mode):
    def script():
        ours = compare(train, static_graph=True, grad_mode=mode)
        before = [p.detach().clone() for p in ours.model.parameters()]
        ours.model(batch(0), [0, 1] if rank() else None).backward()
        with pytest.raises(RuntimeError, match="static_graph"):
            ours.optimizer.step()
        assert all(map(torch.equal, before, ours.model.parameters()))

    ranks(2).run(script)


def test_zeroing_on_one_rank_only_is_refused(ranks):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model(batch(0)).backward()
        if rank() == 0:
            model.zero_grad()
        with pytest.raises(RuntimeError, match="which parameters have gradients"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="reset on some ranks"):
            model(batch(1)).backward()

    ranks(2).run(script)
