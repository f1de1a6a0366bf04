"""`Muon` and `MuonAdamW` train as torch's optimizers do under DDP, with each of the engine's options."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import AdamW, Muon, MuonAdamW
from fused_dist_adam.kernels import newton_schulz as kernel
from tests.harness import assert_replicas_equal, logged, new_model, rank

from .harness import (
    ADAM,
    CLIP,
    MUON,
    ROUNDING,
    SHARED,
    SMALL_BUCKETS,
    Net,
    Ours,
    Torchs,
    assert_identical,
    assert_near,
    assert_same_training,
    descend,
    matrices,
    new_params,
    newton_schulz,
    noise,
    samples,
    train,
)

BF16, FP16 = torch.bfloat16, torch.float16
SHAPES = [(24, 24), (51, 24), (3, 5), (24, 51), (24, 24), (40, 70)]


class Alone(Muon):
    _standalone = True


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_it_trains_as_torchs_muon_and_adamw_do_under_ddp(ranks, world):
    ranks(world).run(lambda: assert_same_training(train(Ours()), train(Torchs())))


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (4, {"distributed_size": 2}),
        (3, {"distributed_size": 1}),
        (2, {"grad_mode": "full"}),
        (2, {"wrap": True}),
        (2, {"wrap": True, "grad_mode": "sharded"}),
        (2, {"backend": "torch"}),
        (2, {"bucket_cap_mb": None}),
        (2, {"dtype": torch.float64}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_way_to_shard_and_reduce_gives_the_same_training(ranks, world, options):
    ranks(world).run(lambda: assert_same_training(train(Ours(**options)), train(Torchs())))


@pytest.mark.parametrize("transport", ["gloo", "native"])
@pytest.mark.slow
def test_on_each_transport(ranks, transport):
    env = {"FUSED_DIST_ADAM_TRANSPORT": transport}
    ranks(3).run(lambda: assert_same_training(train(Ours()), train(Torchs())), env=env)


@pytest.mark.parametrize("products", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "weight_decay": 2.0},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5)},
        {"ns_steps": 0, "eps": 100.0, "lr": torch.tensor(0.03)},
    ],
    ids=str,
)
def test_in_one_process_it_takes_torchs_arguments_and_gives_its_results(settings, products):
    shapes = [*SHAPES, (200, 210), (3, 1100)] if products == "fp32" else SHAPES  # past one band, and one panel
    ours, theirs = new_params(shapes), new_params(shapes)
    optimizer, reference = Muon(ours, **settings), torch.optim.Muon(theirs, **settings)
    assert reference.defaults.items() <= optimizer.defaults.items()
    with mock.patch.object(kernel, "has_bf16_products", lambda device: products == "bf16"):
        descend(optimizer, ours, range(2))
    descend(reference, theirs, range(2))
    assert_near(ours, theirs, ROUNDING, new_params(shapes))
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(optimizer.state[mine]["momentum_buffer"], reference.state[other]["momentum_buffer"])


@pytest.mark.parametrize(("world", "size"), [(2, 2), (4, 4), (4, 2), (2, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_equal_gradients_give_the_bits_of_one_process(ranks, world, size, dtype):
    def script():
        results = []
        for kind, options in (Muon, {"distributed_size": size, **SMALL_BUCKETS}), (Alone, {}):
            params = new_params(SHAPES, dtype)
            with mock.patch.object(kernel.NewtonSchulz, "largest_batch", 1):  # batches may round otherwise
                descend(optimizer := kind(params, **options), params, range(2))
            results.append((params, optimizer.state_dict()["state"]))
        assert_identical(*results)

    ranks(world).run(script)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.slow
def test_a_16_bit_model_keeps_updates_that_its_weights_cannot_hold(ranks, dtype):
    def script():
        ours, theirs = new_params(SHAPES, dtype), new_params(SHAPES)
        optimizer = Muon(ours, lr=1e-4, **SMALL_BUCKETS)
        descend(optimizer, ours, range(3))
        descend(torch.optim.Muon(theirs, lr=1e-4), theirs, range(3))
        masters = [entry["master_param"] for entry in optimizer.state_dict()["state"].values()]
        assert_near(masters, theirs, ROUNDING, new_params(SHAPES))
        torch.testing.assert_close(ours, [master.to(dtype) for master in masters])

    ranks(2).run(script)


@pytest.mark.parametrize("options", [{"dtype": BF16}, {"param_sync_dtype": BF16}], ids=str)
@pytest.mark.slow
def test_narrow_momentum_and_narrow_gathers(ranks, options):
    def script():
        ours, theirs = new_params(SHAPES), new_params(SHAPES)
        descend(optimizer := Muon(ours, **options, **SMALL_BUCKETS), ours, range(3))
        descend(torch.optim.Muon(theirs), theirs, range(3))
        saved = optimizer.state_dict()["state"]
        weights = [saved[row].get("master_param", param) for row, param in enumerate(ours)]
        assert_near(weights, theirs, ROUNDING, new_params(SHAPES))
        assert_replicas_equal(nn.ParameterList(ours))

    ranks(2).run(script)


@pytest.mark.parametrize("no_sync", [True, False])
@pytest.mark.slow
def test_accumulation_orthogonalizes_the_whole_reduced_sum_once(ranks, no_sync):
    ranks(2).run(lambda: assert_same_training(*(train(run, micro=3, no_sync=no_sync) for run in (Ours(), Torchs()))))


@pytest.mark.slow
def test_a_matrix_without_a_gradient_stays_as_it_is(ranks):
    def skip(step):
        return step == 1 or (step == 2 and rank() == 0)

    ranks(2).run(lambda: assert_same_training(*(train(run, range(4), skip=skip) for run in (Ours(), Torchs()))))


@pytest.mark.parametrize("capturable", [False, True], ids=["the host skips", "the device skips"])
@pytest.mark.slow
def test_an_fp16_overflow_on_one_rank_skips_the_step_and_spares_the_momentum(ranks, capturable):
    def run(steps):
        ours = Ours(FP16, capturable=capturable)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, backoff_factor=1 - 2**-30)
        for step in steps:
            loss = ours.model(samples(step))
            scaler.scale(loss * (1e9 if step == 9 and rank() == 1 else 1)).backward()
            scaler.unscale_(ours.optimizer)
            nn.utils.clip_grad_norm_(ours.model.parameters(), CLIP)
            scaler.step(ours.optimizer)
            scaler.update()
            ours.optimizer.zero_grad()
        return ours

    def script():
        spoiled, clean = run([0, 9, 1, 2]), run(range(3))
        assert_identical([spoiled.weights(), spoiled.momenta()], [clean.weights(), clean.momenta()])
        assert_same_training(spoiled, train(Torchs(FP16)), FP16)

    ranks(2).run(script)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("option", ["offload_state", "overlap_param_sync"])
@pytest.mark.slow
def test_offloading_and_gather_overlap_change_no_bit(ranks, option, dtype):
    def script():
        plain, ours = train(Ours(dtype)), train(Ours(dtype, **{option: True}))
        assert (ours.optimizer.memory_report()["moments"] == 0) == (option == "offload_state")
        assert bool(ours.optimizer._engine.gathers.pending) == (option == "overlap_param_sync")
        assert_identical(ours.model.state_dict(), plain.model.state_dict())
        assert_identical(ours.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])

    ranks(3).run(script)


@pytest.mark.slow
def test_one_rank_alone_may_offload_and_that_frees_the_waves_buffers(ranks):
    def script():
        ours = train(Ours(BF16), [0])
        if rank() == 0:
            before = ours.optimizer.memory_report()["buffers"]
            waves = ours.optimizer._engine.domain.state.launches.nbytes
            ours.optimizer.offload()
            assert 0 < waves <= before - ours.optimizer.memory_report()["buffers"]
        train(ours, [1])
        ours.optimizer.reload()
        assert_identical(train(ours, [2]).weights(), train(Ours(BF16)).weights())

    ranks(2).run(script)


@pytest.mark.parametrize("size", [4, 2])
def test_ranks_that_hold_nothing_and_own_nothing_keep_in_step(ranks, size):
    def script():
        ours, theirs = new_params([(3, 5), (0, 4)]), new_params([(3, 5)])
        descend(Muon(ours, distributed_size=size), ours, range(2))
        descend(torch.optim.Muon(theirs), theirs, range(2))
        assert_near(ours[:1], theirs, ROUNDING, new_params([(3, 5)]))

    ranks(4).run(script)


def test_each_matrix_is_orthogonalized_on_one_rank_of_all_replicas(ranks):
    def script():
        params, seen, run = new_params([(16, 16)] * 8), [], kernel.NewtonSchulz.__call__
        with mock.patch.object(kernel.NewtonSchulz, "__call__", lambda self: (seen.extend(self.matrices), run(self))):
            descend(Muon(params, distributed_size=2), params, [0])
        return len(seen)

    assert ranks(4).run(script) == [2] * 4


@pytest.mark.slow
def test_muon_stands_beside_our_adamw_under_one_clip(ranks):
    def script():
        ours = Ours.__new__(Ours)
        ours.model = ours.forward = model = new_model(Net)
        biases = {"params": [param for param in model.parameters() if param.ndim == 1], "weight_decay": 0.0}
        ours.optimizer = Muon(matrices(model), **SHARED, **MUON, **SMALL_BUCKETS)
        ours.optimizers = [ours.optimizer, AdamW([{"params": [model.head.weight]}, biases], **SHARED, **ADAM)]
        ours.weights = lambda: list(model.parameters())
        assert_same_training(train(ours), train(Torchs()))

    ranks(2).run(script)


def test_settings_that_change_in_mid_run_take_effect(ranks):
    def script():
        results = []
        for kind in Muon, torch.optim.Muon:
            *params, late = all_params = new_params(SHAPES)
            params[0].requires_grad_(False)
            optimizer = kind(params, lr=0.01)
            descend(optimizer, params, [0])
            params[0].requires_grad_(True)
            optimizer.add_param_group({"params": [late], "momentum": 0.5})
            descend(optimizer, all_params, [1])
            optimizer.param_groups[0].update(lr=0.02, momentum=0.8, ns_steps=1, adjust_lr_fn="match_rms_adamw")
            descend(optimizer, all_params, [2])
            results.append(all_params)
        assert_near(*results, ROUNDING, new_params(SHAPES))

    ranks(2).run(script)


POLAR = [(8.2051, -22.9019, 16.4607), (4.0669, -2.8612, 0.5184), (1.875, -1.25, 0.375)]
# The shape, the options, how the parameter lies in memory, and how to cut a tensor of its shape into its matrices.
LAYOUTS = {
    "equal splits": ((48, 40), {"row_splits": 3}, None, lambda t: t.chunk(3)),
    "grouped queries": ((49, 21), {"row_splits": [35, 7, 7]}, None, lambda t: t.split([35, 7, 7])),
    "experts": ((5, 30, 11), {"extra_dims": "batch"}, None, torch.unbind),
    "gated experts": ((3, 22, 31), {"extra_dims": "batch", "row_splits": 2}, None, lambda t: t.view(6, 11, 31)),
    "convolution": ((12, 6, 3, 3), {"extra_dims": "flatten"}, None, lambda t: [t.flatten(1)]),
    "channels last": ((12, 6, 3, 3), {"extra_dims": "flatten"}, (0, 2, 3, 1), lambda t: [t.flatten(1)]),
    "transposed": ((51, 24), {}, (1, 0), lambda t: [t]),
    "transposed experts": ((5, 30, 11), {"extra_dims": "batch"}, (0, 2, 1), torch.unbind),
    "a list of rounds": ((24, 51), {"ns_coefficients": POLAR, "ns_steps": 3}, None, lambda t: [t]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_matrix_of_a_parameter_gets_its_own_singular_values_and_rate(ranks, name):
    shape, options, order, cut = LAYOUTS[name]

    def script():
        for kind in Muon, Alone:
            param = nn.Parameter(torch.zeros(shape) if order is None else torch.empty_permuted(shape, order).zero_())
            descend(kind([param], lr=1.0, adjust_lr_fn="spectral_unclamped", **options, **SMALL_BUCKETS), [param], [0])
            rounds = [options["ns_coefficients"]] if "ns_coefficients" in options else []
            grads = cut(noise(shape, 0))
            expected = [-newton_schulz(each, *rounds) * (each.shape[0] / each.shape[1]) ** 0.5 for each in grads]
            assert_near(cut(param.detach().contiguous()), expected, ROUNDING)

    ranks(3).run(script)


def test_a_matrix_with_gaps_is_updated_where_it_lies():
    whole, (theirs,) = torch.zeros(24, 60), new_params([(24, 30)])
    ours = nn.Parameter(whole[:, ::2].copy_(theirs.detach()))
    descend(Muon([ours]), [ours], range(2))
    descend(torch.optim.Muon([theirs]), [theirs], range(2))
    assert_near([whole[:, ::2]], [theirs], ROUNDING, new_params([(24, 30)]))
    assert not whole[:, 1::2].any()


def test_a_step_under_autocast_gives_the_same_bits():
    with torch.autocast("cpu", FP16):
        descend(Muon(ours := new_params(SHAPES)), ours, [0])
    descend(Muon(plain := new_params(SHAPES)), plain, [0])
    assert_identical(ours, plain)


def test_later_steps_take_the_steady_path(ranks):
    def script():
        ours = Ours(process_group=dist.new_group())
        with logged() as lines:
            train(ours, range(4))
        assert any("step 4 took the steady path" in line for line in lines), lines

    ranks(2).run(script)


def test_a_copy_goes_on_as_the_original_does_and_a_dropped_one_is_freed():
    model = new_model(Net)
    optimizer = MuonAdamW(model)
    descend(optimizer, list(model.parameters()), [0])
    other, its_optimizer = copy.deepcopy((model, optimizer))
    descend(optimizer, list(model.parameters()), [1])
    descend(its_optimizer, list(other.parameters()), [1])
    assert_identical(other.state_dict(), model.state_dict())
    launches = weakref.ref(optimizer._engine.domain.state.launches)
    gc.disable()
    try:
        del optimizer
        assert launches() is None
    finally:
        gc.enable()
