"""`grad_mode="sharded"` under a DistributedDataParallel wrapper, against that wrapper with torch's AdamW."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parallel.distributed import _MixedPrecision

import fused_dist_adam
from fused_dist_adam._platform import discovery
from fused_dist_adam.gradients.handle import GradHandle
from tests.harness import (
    HYPER,
    TINY_BUCKETS,
    Net,
    assert_replicas_equal,
    assert_same_training,
    batch,
    logged,
    new_model,
    rank,
)


@pytest.fixture(autouse=True)
def no_wrapper_outlives_a_test(ranks):
    """One that did would leak its model, and change what later tests on these ranks are warned of."""

    def count():
        gc.collect()
        return len(discovery.ddp_wrappers())

    before = ranks(2).run(count)
    yield
    assert max(ranks(2).run(count)) <= max(before)


def sharded(params, **options):
    return fused_dist_adam.AdamW(params, **HYPER | TINY_BUCKETS | {"grad_mode": "sharded"} | options)


def pair_of(wrapped_first=True, make=Net, wrapping=None, **options):
    """Ours and the reference, each as a wrapper and its optimizer."""
    model = new_model(make)
    reference = DDP(copy.deepcopy(model), **wrapping or {})
    wrapper = DDP(model, **wrapping or {}) if wrapped_first else None
    optimizer = sharded(model.parameters(), **options)
    wrapper = wrapper or DDP(model, **wrapping or {})
    return (wrapper, optimizer), (reference, torch.optim.AdamW(reference.parameters(), **HYPER))


def train(wrapper, *optimizers, steps=range(3), order=None):
    norms = []
    for step in steps:
        for microbatch in range(step % 3):
            with wrapper.no_sync():
                wrapper(batch(10 * step + microbatch), order).backward()
        wrapper(batch(step), order).backward()
        norms.append(nn.utils.clip_grad_norm_(wrapper.parameters(), 0.05))
        for optimizer in optimizers:
            optimizer.step()
        wrapper.zero_grad(set_to_none=step != 1)
    return norms


def assert_same_weights(wrapper, reference):
    torch.testing.assert_close(wrapper.state_dict(), reference.state_dict(), rtol=2e-5, atol=2e-5)
    assert_replicas_equal(wrapper)


@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.parametrize(
    "wrapping",
    [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}, {"static_graph": True}],
    ids=str,
)
def test_it_matches_the_wrapper_in_either_order_of_construction(ranks, wrapped_first, wrapping):
    def script():
        warnings.simplefilter("error", UserWarning)
        ours, theirs = pair_of(wrapped_first, wrapping=wrapping)
        assert not isinstance(ours[0].reducer, dist.Reducer)
        order = [0, 1 + rank()] if "find_unused_parameters" in wrapping else None
        torch.testing.assert_close(train(*ours, order=order), train(*theirs, order=order))
        assert_same_training(*ours, *theirs)
        ours[0](batch(0)).backward()
        assert all(isinstance(param.grad, GradHandle) for param in ours[0].parameters())

    ranks(2).run(script)


@pytest.mark.parametrize("shard_accumulation", [False, True])
def test_no_sync_holds_gradients_back_unless_it_is_overruled(ranks, shard_accumulation):
    def script():
        ours, theirs = pair_of(make=lambda: Net(13, 4), shard_accumulation=shard_accumulation, bucket_cap_mb=1)
        torch.testing.assert_close(train(*ours), train(*theirs))
        assert_same_training(*ours, *theirs)
        wrapper, optimizer = ours
        before = optimizer.memory_report()["gradients"]
        with wrapper.no_sync(), logged() as lines:
            wrapper(batch(0)).backward()
        whole = sum(param.nbytes for param in wrapper.parameters())
        assert optimizer.memory_report()["gradients"] - before == (0 if shard_accumulation else whole)
        assert any("all-reduce" in line for line in lines) == shard_accumulation

    ranks(2).run(script)


def test_the_reducer_is_freed_and_a_dry_run_on_one_rank_sends_nothing(ranks):
    def script():
        wrapper = DDP(new_model(), gradient_as_bucket_view=True)
        wrapper(batch(0)).backward()
        buckets = torch.multiprocessing.reductions.StorageWeakRef(next(wrapper.parameters()).grad.untyped_storage())
        wrapper.zero_grad()
        assert not buckets.expired()
        optimizer = sharded(wrapper.parameters())
        assert buckets.expired()
        for step in range(2):
            if rank() == 0:
                wrapper.module(batch(0)).backward()
            optimizer.zero_grad()
            train(wrapper, optimizer, steps=[step])
        assert_replicas_equal(wrapper)

    ranks(2).run(script)


def test_buffers_are_still_broadcast_and_other_parameters_get_plain_gradients(ranks):
    class Normed(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(13)

        def forward(self, x, order=None):
            return super().forward(self.norm(x), order)

    def script():
        warnings.simplefilter("error", UserWarning)
        runs = []
        for kind in (sharded, lambda params: torch.optim.AdamW(params, **HYPER)):
            wrapper = DDP(new_model(Normed, seed=rank()))
            matrices = [param for param in wrapper.parameters() if param.ndim == 2]
            adam = kind([param for param in wrapper.parameters() if param.ndim != 2])
            norms = train(wrapper, torch.optim.SGD(matrices, lr=1.0), adam, steps=range(4))
            adam.add_param_group({"params": [matrices.pop(1)]})
            norms += train(wrapper, torch.optim.SGD(matrices, lr=1.0), adam)
            wrapper.eval()(batch(0)).backward()
            assert all(type(param.grad) is torch.Tensor for param in matrices)
            runs.append((norms, wrapper.state_dict(), [param.grad for param in matrices]))
        torch.testing.assert_close(*runs)

    ranks(2).run(script)


@pytest.mark.parametrize("second_mode", ["sharded", "auto"])
def test_two_optimizers_share_a_wrapper_and_one_is_dropped(ranks, second_mode):
    def script():
        runs = []
        for kind in (sharded, lambda params, **options: torch.optim.AdamW(params, **HYPER)):
            wrapper = DDP(new_model())
            params = list(wrapper.parameters())
            first, second = kind(params[:2], overlap_grad_sync=False), kind(params[2:6], grad_mode=second_mode)
            train(wrapper, first, second, torch.optim.SGD(params[6:], lr=1.0))
            del first
            gc.collect()
            train(wrapper, second, torch.optim.SGD(params[:2] + params[6:], lr=1.0))
            runs.append(wrapper)
        assert_same_weights(*runs)

    ranks(2).run(script)


@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.parametrize("how", ["dropped", "kept", "auto", "static"])
def test_a_later_optimizer_gets_the_reducer_back(ranks, wrapped_first, how):
    def script():
        wrapping = {"static_graph": how == "static"}
        (wrapper, optimizer), (reference, expected) = pair_of(wrapped_first, wrapping=wrapping)
        train(wrapper, optimizer)
        train(reference, expected)
        if how in ("dropped", "static"):
            gone, optimizer = weakref.ref(optimizer), None
            assert gone() is None
        later = (fused_dist_adam.AdamW if how == "auto" else torch.optim.AdamW)(wrapper.parameters(), **HYPER)
        train(wrapper, later)
        train(reference, torch.optim.AdamW(reference.parameters(), **HYPER))
        assert isinstance(wrapper.reducer, dist.Reducer)
        if how == "kept":
            with pytest.warns(UserWarning, match="has ended"):
                train(wrapper, optimizer)
            train(reference, expected)
        assert_same_weights(wrapper, reference)

    ranks(2).run(script)


def test_a_new_optimizer_or_a_new_wrapper_carries_on(ranks):
    def script():
        (wrapper, first), (reference, expected) = pair_of()
        train(wrapper, first)
        second = sharded(wrapper.parameters())
        second.load_state_dict(first.state_dict())
        train(wrapper, second)
        wrapper = DDP(wrapper.module)
        train(wrapper, second)
        for _ in range(3):
            train(reference, expected)
        assert_same_training(wrapper, second, reference, expected)

    ranks(2).run(script)


def test_copies_of_the_wrapper_are_ordinary_wrappers(ranks):
    def script():
        ours, theirs = pair_of(wrapped_first=False)
        file = io.BytesIO()
        torch.save(ours[0], file)
        assert b"fused_dist_adam" not in file.getvalue()
        copies = copy.deepcopy(ours[0]), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        train(*ours)
        train(*theirs)
        for wrapper in copies:
            train(wrapper, torch.optim.AdamW(wrapper.parameters(), **HYPER))
        for wrapper in (ours[0], *copies):
            assert_same_weights(wrapper, theirs[0])

    ranks(2).run(script)


@pytest.mark.compiled
def test_a_compiled_wrapper(ranks):
    class Wide(Net):
        def forward(self, x, order):
            return super().forward(x.repeat(1, 40), order)

    def script():
        (wrapper, optimizer), theirs = pair_of(False, lambda: Wide(520, 3), {"bucket_cap_mb": 1}, bucket_cap_mb=1)
        graphs = []
        compiled = torch.compile(wrapper, backend=lambda graph, inputs: graphs.append(graph) or graph)
        torch.testing.assert_close(train(compiled, optimizer), train(*theirs), rtol=1e-4, atol=0)
        assert_same_training(wrapper, optimizer, *theirs)
        assert len(graphs) > 1  # Dynamo still splits the model, so that gradients arrive during backward
        torch.compiler.reset()

    ranks(2).run(script)


@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.slow
def test_what_only_the_wrappers_reducer_can_do_is_refused_by_name(ranks, wrapped_first):
    def hooked(model):
        wrapper = DDP(model)
        wrapper.register_comm_hook(None, fp16_compress_hook)
        return wrapper

    def built_in(model):
        wrapper = DDP(model)
        wrapper._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return wrapper

    def delayed(model):
        first, *_, last = model.named_parameters()
        return DDP(model, delay_all_reduce_named_params=[last], param_to_hook_all_reduce=first[1])

    def sparse(model):
        model.table = nn.Embedding(3, 3, sparse=True)
        return DDP(model)

    def script():
        cases = {"fp16_compress_hook": hooked, "FP16_COMPRESS": built_in, "delay_all_reduce_named_params": delayed}
        cases |= {"sparse=True in 'table'": sparse}
        if not wrapped_first:  # torch itself needs a GPU for it
            cases["mixed_precision"] = lambda model: DDP(model, mixed_precision=_MixedPrecision(torch.bfloat16))
        for name, wrap in cases.items():
            model = new_model()
            params = list(model.parameters())
            built = wrap(model) if wrapped_first else sharded(params)
            with pytest.raises(ValueError, match=name):
                sharded(params) if wrapped_first else wrap(model)
            assert not wrapped_first or isinstance(built.reducer, dist.Reducer)
            if params[0]._backward_hooks:  # torch's delayed all-reduce ties the wrapper to it for good
                params[0]._backward_hooks.clear()
        (wrapper, _), _ = kept = pair_of(wrapped_first)
        with pytest.raises(ValueError, match="join"), wrapper.join():
            pass
        train(*kept[0])
        with pytest.raises(ValueError, match="average_grad_sync"):
            pair_of(wrapped_first, average_grad_sync=False)

    ranks(2).run(script)


def test_shard_accumulation_is_never_ignored(ranks):
    def script():
        model = new_model()
        with pytest.raises(ValueError, match='pass grad_mode="sharded"'):
            fused_dist_adam.AdamW(model.parameters(), shard_accumulation=True)
        optimizer = sharded(model.parameters(), shard_accumulation=True)
        model(batch(0)).backward()
        with pytest.warns(UserWarning, match="no effect without"):
            optimizer.step()

    ranks(2).run(script)


def test_an_optimizer_that_is_older_than_the_process_group_takes_over_at_its_first_step(ranks):
    def script():
        model = new_model()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist.distributed_c10d._world, "default_pg", None)
            optimizer = sharded(model.parameters())
        wrapper, reference = DDP(model), DDP(copy.deepcopy(model))
        expected = torch.optim.AdamW(reference.parameters(), **HYPER)
        torch.testing.assert_close(train(wrapper, optimizer), train(reference, expected))
        assert_same_training(wrapper, optimizer, reference, expected)
        assert not isinstance(wrapper.reducer, dist.Reducer)

    ranks(2).run(script)


def test_two_wrappers_of_one_optimizer_may_each_have_their_own_backward(ranks):
    def run(kind):
        both = nn.ModuleList(DDP(new_model(seed=seed)) for seed in range(2))
        params = list(both.parameters())
        optimizers = torch.optim.SGD(params[::2], lr=1.0), kind(params[1::2])
        for step in range(2):
            for loss in [wrapper(batch(step)) for wrapper in both]:
                loss.backward()
            nn.utils.clip_grad_norm_(params, 0.05)
            for optimizer in optimizers:
                optimizer.step()
            both.zero_grad()
        return both

    ranks(2).run(lambda: assert_same_weights(run(sharded), run(lambda params: torch.optim.AdamW(params, **HYPER))))


def test_no_sync_holds_back_on_a_rank_whose_last_backward_missed_a_wrapper(ranks):
    def script():
        both = nn.ModuleList(DDP(new_model(seed=seed)) for seed in range(2))
        optimizer = sharded(both.parameters())
        sum([wrapper(batch(0)) for wrapper in both][: 1 + rank()]).backward()
        with both[0].no_sync(), logged() as lines:
            both[0](batch(1)).backward()
        assert not any("all-reduce" in line for line in lines)
        optimizer.grad_sync()
        optimizer.step()
        assert_replicas_equal(both)

    ranks(2).run(script)


def test_a_class_that_joins_two_optimizers_keeps_the_takeover(ranks):
    class Both(torch.optim.Optimizer):
        def __init__(self, *optimizers):
            super().__init__([p for each in optimizers for group in each.param_groups for p in group["params"]], {})
            self.optimizers = optimizers

        def step(self):
            for each in self.optimizers:
                each.step()

    def script():
        wrappers = DDP(new_model()), DDP(new_model())
        for wrapper, kind in zip(wrappers, (lambda params: torch.optim.AdamW(params, **HYPER), sharded), strict=True):
            first, *rest = wrapper.parameters()
            train(wrapper, Both(torch.optim.SGD([first], lr=1.0), kind(rest)))
        assert not isinstance(wrappers[1].reducer, dist.Reducer)
        assert_same_weights(*wrappers)

    ranks(2).run(script)


def test_a_layer_that_is_unfrozen_after_wrapping_is_reduced(ranks):
    def script():
        model, reference = new_model(), DDP(new_model(), find_unused_parameters=True)
        model.layers[0].requires_grad_(False)
        wrapper = DDP(model)
        runs = (wrapper, sharded(model.parameters())), (reference, torch.optim.AdamW(reference.parameters(), **HYPER))
        for run in runs:
            train(*run, order=[1, 2, 3])
            run[0].requires_grad_()
            train(*run)
        assert_same_training(*runs[0], *runs[1])

    ranks(2).run(script)


def test_fp16_weights_train_with_a_scaler_and_can_be_handed_back(ranks):
    def script():
        wrapper, reference = DDP(new_model().half()), DDP(new_model().half().float())
        optimizer = sharded(wrapper.parameters())
        for model, adam in ((wrapper, optimizer), (reference, torch.optim.AdamW(reference.parameters(), **HYPER))):
            scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
            for step in range(3):
                scaler.scale(model(batch(step)) * (torch.inf if (step, rank()) == (1, 1) else 1)).backward()
                scaler.step(adam)
                scaler.update()
                model.zero_grad()
            assert scaler.get_scale() == 32
            train(model, torch.optim.SGD(model.parameters(), lr=1.0))
        torch.testing.assert_close(wrapper.state_dict(), reference.state_dict(), rtol=0, atol=2e-3, check_dtype=False)
        assert isinstance(wrapper.reducer, dist.Reducer)
        assert_replicas_equal(wrapper)

    ranks(2).run(script)
