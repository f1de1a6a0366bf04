"""`AdamW8bit` as a script uses it. Its checkpoints are in checkpoint/test_low_bit.py."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import AdamW, AdamW8bit
from tests.checkpoint.harness import Odd, assert_identical, snapshot, train
from tests.harness import HYPER, TINY_BUCKETS, Net, Reference, assert_replicas_equal, batch, new_model, rank

BF16 = torch.bfloat16


def build(dtype=BF16, kind=AdamW8bit, seed=0, **options):
    model = Odd(dtype, seed)
    return model, kind(model.parameters(), **HYPER | TINY_BUCKETS | options)


def trained(dtype=BF16, steps=4, **options):
    model, optimizer = build(dtype, **options)
    train(model, optimizer, range(steps))
    return model, optimizer


def test_it_has_the_signature_of_adamw():
    assert inspect.signature(AdamW8bit) == inspect.signature(AdamW)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (None, {}),
        (torch.float16, {"maximize": True}),
        (BF16, {"backend": "torch", "grad_mode": "full"}),
        (BF16, {"store_params": True, "capturable": True}),
        (torch.float32, {"param_sync_dtype": BF16}),
    ],
    ids=["fp32 and bf16", "fp16", "torch backend", "copy", "narrow gathers"],
)
def test_any_number_of_shards_gives_the_bits_of_one_process(ranks, dtype, options):
    alone = snapshot(*trained(dtype, **options))

    def script():
        for size in 1, 2, 4:
            assert_identical(snapshot(*trained(dtype, distributed_size=size, **options)), alone)

    ranks(4).run(script)


def test_bf16_moments_do_not_depend_on_the_shards_either(ranks):
    def run():
        model = Odd()
        optimizer = AdamW(model.parameters(), dtype=BF16, amsgrad=True, **TINY_BUCKETS)
        train(model, optimizer, range(3))
        return snapshot(model, optimizer)

    assert_identical(ranks(2).run(run)[1], run())


@pytest.mark.parametrize("wrapped", [False, True], ids=["sharded", "under DDP"])
def test_accumulating_scaling_clipping_and_skipping_follow_torchs_adamw(ranks, wrapped):
    def script():
        net, start = new_model(), new_model()
        model = nn.parallel.DistributedDataParallel(net) if wrapped else net
        optimizer = AdamW8bit(net.parameters(), **HYPER | TINY_BUCKETS)
        reference = Reference(new_model(), Net.parameters, {})
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for step in range(6):
            factor = torch.inf if step == 2 and rank() == 0 else 1.0
            with (model if wrapped else optimizer).no_sync():
                scaler.scale(model(batch(2 * step))).backward()
            scaler.scale(model(batch(2 * step + 1)) * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step != 2:
                reference.backward(reference.model(batch(2 * step)) + reference.model(batch(2 * step + 1)))
                reference.clip(0.05)
                reference.optimizer.step()
                reference.optimizer.zero_grad()
        ours, exact, first = (
            nn.utils.parameters_to_vector(each.parameters()) for each in (net, reference.model, start)
        )
        assert 0 < (ours - exact).norm() < 0.03 * (exact - first).norm() and scaler.get_scale() == 32
        assert_replicas_equal(net)

    ranks(2).run(script)


def test_a_weight_comes_to_rest_after_its_gradient_stops_beside_active_neighbours():
    weight = nn.Parameter(torch.zeros(512))
    optimizer = AdamW8bit([weight], betas=(0.999, 0.9999), weight_decay=0)
    weight.grad = torch.ones(512)
    optimizer.step()
    with optimizer.full_state(weight) as state:  # as it is long after the gradient has stopped: one code from zero
        state["exp_avg"].fill_(1 / 64)[::32] = 1
        state["exp_avg_sq"].fill_(1)
    weight.grad.zero_()[::32] = 1
    for _ in range(1000):
        optimizer.step()
    with optimizer.full_state(weight) as state:
        quiet = state["exp_avg"][weight.grad == 0]
    assert float(quiet.mean()) == pytest.approx(0.999**1000 / 64, rel=0.25)


def test_a_bf16_weight_has_3_and_an_eighth_bytes_of_state(ranks):
    def script():
        optimizer = AdamW8bit([nn.Parameter(torch.ones(2**16, dtype=BF16))])
        report = optimizer.memory_report()
        return report["moments"], report["master_weights"]

    assert ranks(2).run(script) == [(2.125 * 2**15, 2**15)] * 2


def test_full_state_and_state_norms_show_values_and_take_an_edit_of_one_moment(ranks):
    def script():
        model, optimizer = trained()
        before = optimizer.state_dict()["state"][6]
        norms = optimizer.state_norms()[model.large]
        torch.testing.assert_close(norms, {key: before[key].norm() for key in ("exp_avg", "exp_avg_sq")})
        with optimizer.full_state(model.large) as state:
            assert_identical(state, {key: before[key] for key in ("step", "exp_avg", "exp_avg_sq")})
            state["exp_avg_sq"] *= 16  # the first moment's codes are relative to it
        assert_identical(optimizer.state_dict()["state"][6], before | {"exp_avg_sq": 16 * before["exp_avg_sq"]})

    ranks(2).run(script)


def test_an_edit_that_the_codes_cannot_hold_is_refused_and_changes_nothing():
    model, optimizer = trained()
    before, entry = snapshot(model, optimizer), optimizer.state[model.prime]
    with pytest.raises(ValueError, match="zero exp_avg too"), optimizer.full_state(model.prime) as state:
        state["exp_avg_sq"][::2] = 0
    with pytest.raises(ValueError, match="zero exp_avg too"):
        entry["exp_avg_sq"][::2] = 0
    assert_identical(snapshot(model, optimizer), before)
    entry["exp_avg_sq"] = entry["exp_avg_sq"] * (torch.arange(211) % 2)
    with pytest.raises(RuntimeError, match="zero exp_avg too"):
        train(model, optimizer, [4])
    entry["exp_avg"][::2] = 0
    optimizer.step()
    assert entry["exp_avg"][1::2].any()


def test_copied_tensors_are_taken_over_and_a_cleared_state_starts_afresh():
    (model, optimizer), untouched = trained(torch.float32), trained(torch.float32, steps=5)
    for entry in optimizer.state.values():
        entry.update(copy.deepcopy(dict(entry)))
    train(model, optimizer, [4])
    assert_identical(snapshot(model, optimizer), snapshot(*untouched))
    optimizer.state.clear()
    fresh = untouched[0], AdamW8bit(untouched[0].parameters(), **HYPER)
    for each in (model, optimizer), fresh:
        train(*each, [5, 6])
    assert_identical(snapshot(model, optimizer), snapshot(*fresh))


REFUSED = {
    "amsgrad=True is not supported with 8-bit": {"amsgrad": True},
    "dtype chooses a format": {"dtype": BF16},
    "dtype chooses a format for": {"dtype": torch.float32},
    "with_scaled_states chooses a format": {"with_scaled_states": True},
}


def test_what_one_rank_asks_and_8_bits_cannot_do_is_refused_on_all(ranks):
    def script():
        for message, options in REFUSED.items():
            with pytest.raises(ValueError, match=message):
                AdamW8bit(Odd().parameters(), **options if rank() else {})
        with pytest.raises(ValueError, match=r"'prime' is float64"):
            AdamW8bit(Odd(torch.float64).named_parameters())
        with pytest.raises(ValueError, match="differ in option low_bit"):
            build(kind=AdamW8bit if rank() else AdamW)
        model, optimizer = build()
        with pytest.raises(ValueError, match="dtype chooses a format"):
            optimizer.init_params(dtype=torch.float32 if rank() else None)
        with pytest.raises(ValueError, match="amsgrad=True"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))], "amsgrad": True})
        before = snapshot(model, optimizer)
        optimizer.param_groups[0]["amsgrad"] = rank() == 1
        with pytest.raises((ValueError, RuntimeError), match="amsgrad=True" if rank() else "ranks disagree"):
            train(model, optimizer, [0])
        optimizer.param_groups[0]["amsgrad"] = False
        assert_identical(snapshot(model, optimizer)["model"], before["model"])
        dist.barrier()

    ranks(2).run(script)
