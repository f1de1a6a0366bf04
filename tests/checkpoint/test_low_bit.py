"""`AdamW8bit` saves plain fp32 values, in the format that `AdamW` saves."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as helpers

from fused_dist_adam import AdamW, AdamW8bit
from tests.harness import HYPER
from tests.optimizer.test_low_bit import BF16, build, trained

from . import test_fixtures as fixtures
from .harness import Odd, assert_identical, load_sharded, save_sharded, snapshot, train


def load(model, optimizer, saved):
    optimizer.load_state_dict(saved["optimizer"])  # first, so that it cannot rely on the model's weights
    model.load_state_dict(saved["model"])
    return model, optimizer


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["fp32 and bf16", "fp16"])
def test_a_run_that_is_saved_and_resumed_on_other_shards_keeps_its_bits(ranks, tmp_path, dtype):
    def first_part():
        save_sharded(*trained(dtype, steps=3), tmp_path)

    def second_part():
        model, optimizer = build(dtype, seed=1, bucket_cap_mb=1 / 256)
        load_sharded(model, optimizer, tmp_path)
        train(model, optimizer, range(3, 6))
        return snapshot(model, optimizer)

    ranks(2).run(first_part)
    last = load(*build(dtype, seed=2), ranks(4).run(second_part)[3])
    train(*last, range(6, 9))
    assert_identical(snapshot(*last), snapshot(*trained(dtype, steps=9)))


@pytest.mark.parametrize("options", [{}, {"store_params": True}], ids=["remainders", "copy"])
def test_adamw_loads_every_value_and_hands_it_back(options):
    saved = snapshot(*trained())
    wide = snapshot(*load(*build(kind=AdamW, seed=1, **options), saved))
    assert_identical(wide, saved)
    assert_identical(snapshot(*load(*build(seed=2), wide)), saved)


def test_torchs_adamw_takes_the_same_next_step():
    model, optimizer = trained(torch.float32)
    other = Odd(seed=1)
    theirs = load(other, torch.optim.AdamW(other.parameters()), snapshot(model, optimizer))
    for each in (model, optimizer), theirs:
        train(*each, [4])
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("source", ["torch", "remainders", "copy"])
def test_wider_state_is_rounded_to_the_nearest_code(source):
    if source == "torch":
        model = Odd()
        optimizer = torch.optim.AdamW(model.parameters(), **HYPER)
        train(model, optimizer, range(4))
    else:
        model, optimizer = trained(kind=AdamW, store_params=source == "copy" or None)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    loaded = snapshot(*load(*build(model.large.dtype, seed=1), saved))["optimizer"]["state"]
    for index, exact in saved["optimizer"]["state"].items():
        torch.testing.assert_close(loaded[index]["exp_avg_sq"], exact["exp_avg_sq"], rtol=2**-5, atol=0)
        assert ((loaded[index]["exp_avg"] - exact["exp_avg"]).abs() <= exact["exp_avg_sq"].sqrt() / 11).all()
        torch.testing.assert_close(loaded[index].get("master_param"), exact.get("master_param"), rtol=2**-15, atol=0)


def test_masters_near_a_tie_go_with_the_weights_that_the_model_has():
    """Just under a tie, rounding to 24 bits must not reach it. At a tie, the model has rounded to even."""
    masters = torch.tensor([0x3F807FF0, 0x3F808000, 0x3F818000], dtype=torch.int32).view(torch.float32)
    param = torch.nn.Parameter(masters.to(BF16))
    optimizer = AdamW8bit([param], lr=0)
    saved = optimizer.state_dict()
    saved["state"][0] |= {"step": 1, "master_param": masters}
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["state"][0]["master_param"].view(torch.int32).tolist() == [
        0x3F807F00,
        0x3F808000,
        0x3F818000,
    ]
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert torch.equal(param, masters.to(BF16))


def test_an_infinite_moment_loads_as_nan_and_reaches_its_weight():
    saved = snapshot(*trained())
    saved["optimizer"]["state"][0]["exp_avg_sq"][7] = torch.inf
    model, optimizer = load(*build(), saved)
    train(model, optimizer, [4])
    assert model.prime.isnan().nonzero().tolist() == [[7]]


def test_amsgrads_checkpoint_and_moments_that_the_codes_cannot_hold_are_refused():
    model, optimizer = trained(torch.float32)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="amsgrad=True is not supported with 8-bit"):
        optimizer.load_state_dict(trained(kind=AdamW, amsgrad=True)[1].state_dict())
    saved = trained(torch.float32, steps=1)[1].state_dict()
    saved["state"][6]["exp_avg_sq"][::2, 3] = 0
    with pytest.raises(ValueError, match="8-bit state cannot hold the moments that parameter 6"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(model, optimizer), before)


def test_torchs_helpers_carry_the_state(ranks):
    def script():
        source, target = trained(sharded_checkpoints=True), build(sharded_checkpoints=True)
        target[0].load_state_dict(source[0].state_dict())
        helpers.set_optimizer_state_dict(*target, helpers.get_optimizer_state_dict(*source))
        assert_identical(snapshot(*target)["optimizer"]["state"], snapshot(*source)["optimizer"]["state"])

    ranks(2).run(script)


def test_state_that_was_loaded_before_the_process_group_existed_is_sharded_later(ranks):
    saved, expected = snapshot(*trained(steps=2)), snapshot(*trained(steps=4))

    def script():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist.distributed_c10d._world, "default_pg", None)
            model, optimizer = load(*build(seed=1), saved)
        with warnings.catch_warnings(action="ignore"):  # that the first engine still holds the weights
            optimizer.grad_sync()  # the first call that sees the group
        train(model, optimizer, [2, 3])
        assert optimizer.distributed_size == 2
        assert_identical(snapshot(model, optimizer), expected)

    ranks(2).run(script)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_pickled_or_copied_optimizer_goes_on_bitwise(clone):
    model, optimizer = clone(trained(None, steps=2))
    train(model, optimizer, [2, 3])
    assert type(optimizer) is AdamW8bit
    assert_identical(snapshot(model, optimizer), snapshot(*trained(None, steps=4)))


def test_the_codes_in_a_released_pickle_keep_their_meaning():
    """A pickle holds codes and not values. This one was written after two steps. Never write it again."""
    model, optimizer = torch.load(fixtures.FIXTURES / "8-bit/adamw8bit.pt", weights_only=False)
    fixtures.train(model, optimizer, [2])
    reference = fixtures.new_model(torch.float32)
    theirs = torch.optim.AdamW(reference.parameters(), **fixtures.SETTINGS | {"amsgrad": False})
    fixtures.train(reference, theirs, range(3))
    for index, entry in optimizer.state_dict()["state"].items():
        weight, exact = entry.get("master_param", list(model.values())[index]), theirs.state_dict()["state"][index]
        torch.testing.assert_close(weight, list(reference.values())[index], rtol=0, atol=fixtures.SETTINGS["lr"] / 10)
        for key in "exp_avg", "exp_avg_sq":
            assert (entry[key] - exact[key]).norm() < 0.05 * exact[key].norm()


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_step_after_dcp_load_alone_is_refused(ranks, tmp_path, steps_before):
    def script():
        dcp.save({"optimizer": trained(steps=2)[1].state_dict(sharded=True)}, checkpoint_id=tmp_path)
        model, optimizer = build()
        train(model, optimizer, range(5, 5 + steps_before))  # other moments, and perhaps the checkpoint's step count
        state = {"optimizer": optimizer.state_dict(sharded=True)}
        dcp.load(state, checkpoint_id=tmp_path)
        with pytest.raises(RuntimeError, match=r"Pass that dict to optimizer.load_state_dict"):
            optimizer.step()
        optimizer.load_state_dict(state["optimizer"])
        train(model, optimizer, [2])

    ranks(2).run(script)
