"""Checkpoints under FSDP2: through torch's helpers, to and from torch's AdamW, and between layouts."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from fused_dist_adam import AdamW, AdamW8bit
from tests.fsdp.harness import assert_identical, assert_matches, backward, build, net, outcome, train
from tests.harness import HYPER, new_model

pytestmark = pytest.mark.slow


def save(model, optimizer, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return model, optimizer


@pytest.mark.parametrize(("first", "second"), [(("fsdp", 2), ("tp", 4)), (("tp", 4), ("columns", 2))])
def test_a_run_moves_between_torchs_adamw_and_ours_on_other_ranks(ranks, tmp_path, first, second):
    def begin():
        for name, kind in (("ours", AdamW), ("torch", torch.optim.AdamW)):
            run = build(kind, first[0])
            train(*run, range(2))
            save(*run, tmp_path / name)
        train(*run, [2])
        return outcome(*run)

    def resume(expected):
        for name, kind in (("ours", AdamW), ("torch", AdamW), ("ours", torch.optim.AdamW)):
            run = load(*build(kind, second[0], lr=1.0), tmp_path / name)
            train(*run, [2])
            assert_matches(outcome(*run), expected)

    ranks(second[1]).run(resume, ranks(first[1]).run(begin)[0])


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit])
def test_bf16_weights_resume_bitwise_and_keep_their_masters_on_other_ranks(ranks, tmp_path, kind):
    def begin():
        run = build(kind, dtype=torch.bfloat16)
        train(*run, range(2))
        save(*run, tmp_path)
        saved, resumed = outcome(*run), load(*build(kind, dtype=torch.bfloat16), tmp_path)
        for each in (run, resumed):
            train(*each, [2])
        assert_identical(outcome(*resumed), outcome(*run))
        return saved

    def move(saved):
        found = outcome(*load(*build(kind, dtype=torch.bfloat16), tmp_path))
        for row, entry in saved["state"].items():
            assert_identical(found["state"][row]["master_param"], entry["master_param"])
            for key in ("step", "exp_avg", "exp_avg_sq"):  # other elements share an 8-bit block now
                tolerance = 0.05 * entry[key].abs().max().item() if kind is AdamW8bit else 0
                torch.testing.assert_close(found["state"][row][key], entry[key], rtol=0, atol=tolerance)

    ranks(4).run(move, ranks(2).run(begin)[0])


@pytest.mark.parametrize(
    "options",
    [{"full_state_dict": True}, {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True}],
)
def test_torchs_whole_form_loads(ranks, options):
    def script():
        run, (model, optimizer) = (build(AdamW, dtype=torch.bfloat16) for _ in range(2))
        train(*run, [0])
        state = get_optimizer_state_dict(*run, options=StateDictOptions(**options))
        model.load_state_dict(run[0].state_dict())
        set_optimizer_state_dict(model, optimizer, state, options=StateDictOptions(**options))
        assert_identical(outcome(model, optimizer), outcome(*run))

    ranks(2).run(script)


def test_our_whole_form_moves_to_and_from_a_run_without_fsdp(ranks):
    def script():
        run = build(AdamW, "tp")
        train(*run, [0])
        expected = outcome(*run)["state"]
        plain = AdamW(new_model(net).parameters(), **HYPER)
        plain.load_state_dict(run[1].state_dict(sharded=False))
        model, optimizer = build(AdamW, "tp")
        optimizer.load_state_dict(plain.state_dict())
        assert_identical(outcome(model, optimizer)["state"], expected)
        optimizer.consolidate_state_dict(to=3)
        if dist.get_rank() == 3:
            assert_identical(optimizer.state_dict()["state"], expected)
        else:
            with pytest.raises(RuntimeError, match="has put the state on rank 3"):
                optimizer.state_dict()

    ranks(4).run(script)


def test_a_checkpoint_that_is_bad_on_one_replica_changes_nothing_anywhere(ranks):
    def script():
        model, optimizer = build(AdamW, "hsdp")
        blank = optimizer.state_dict(sharded=False)
        train(model, optimizer, [0])
        before = outcome(model, optimizer)
        blank["state"][0]["step"] += dist.get_rank() // 2
        with pytest.raises(ValueError, match="different step counts"):
            optimizer.load_state_dict(blank)
        if dist.get_rank() == 3:
            del blank["state"][1]["exp_avg"]
        with pytest.raises(ValueError, match="has no 'exp_avg'"):
            optimizer.load_state_dict(blank)
        assert_identical(outcome(model, optimizer), before)

    ranks(4).run(script)


def test_a_load_that_reached_only_copies_of_8_bit_state_is_refused(ranks, tmp_path):
    def script():
        model, optimizer = build(AdamW8bit)
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
        train(model, optimizer, [0])
        dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path)
        backward(model, 1)
        with pytest.raises(RuntimeError, match=r"Pass that dict to optimizer\.load_state_dict"):
            optimizer.step()
        optimizer.load_state_dict(state)
        optimizer.step()

    ranks(2).run(script)


@pytest.mark.parametrize(
    "edit",
    [
        lambda value: value.zero_(),
        lambda value: value.to_local().zero_(),
        lambda value: value.data.zero_(),
        lambda value: torch._foreach_zero_([value]),
    ],
)
def test_an_edit_of_8_bit_moments_in_a_state_dict_raises_until_it_is_loaded(ranks, edit):
    def script():
        model, optimizer = build(AdamW8bit)
        train(model, optimizer, [0])
        edit((state := optimizer.state_dict())["state"][0]["exp_avg"])
        with pytest.raises(RuntimeError, match=r"is a copy.*load_state_dict"):
            optimizer.step()
        optimizer.load_state_dict(state)
        optimizer.step()
        assert not outcome(model, optimizer)["state"][0]["exp_avg"].any()

    ranks(2).run(script)


@pytest.mark.parametrize(("kind", "dtype"), [(AdamW8bit, torch.float32), (AdamW, torch.bfloat16)])
def test_a_state_dict_with_decoded_copies_cannot_be_saved_after_a_step(ranks, tmp_path, kind, dtype):
    def script():
        run = build(kind, dtype=dtype)
        train(*run, [0])
        held, expected = run[1].state_dict(), outcome(*run)["state"]
        kept = copy.deepcopy(held)
        train(*run, [1])
        for saving in (copy.deepcopy, lambda state: torch.save(state, io.BytesIO())):
            with pytest.raises(RuntimeError, match="out of date"):
                saving(held)
        with pytest.raises(dcp.CheckpointException, match="out of date"):
            dcp.save(held, checkpoint_id=tmp_path)
        run[1].load_state_dict(kept)
        assert_identical(outcome(*run)["state"][0]["exp_avg"], expected[0]["exp_avg"])

    ranks(2).run(script)


@pytest.mark.filterwarnings("ignore:offload_state")
@pytest.mark.parametrize(("kind", "options"), [(AdamW, {}), (AdamW, {"offload_state": True}), (AdamW8bit, {})])
def test_a_dtensor_that_is_put_into_the_state_stays_current_or_raises(ranks, kind, options):
    def script():
        model, optimizer = build(kind, **options)
        train(model, optimizer, [0])
        entry = optimizer.state[model[0].weight]
        assert (entry["exp_avg"].to("meta") is entry["exp_avg"]) == bool(options)
        entry["exp_avg"] = given = torch.zeros_like(model[0].weight, dtype=torch.float64)
        train(model, optimizer, [1])
        expected = outcome(model, optimizer)["state"][0]["exp_avg"]
        assert_identical(entry["exp_avg"].full_tensor(), expected)
        if kind is AdamW and not options:
            assert_identical(given.full_tensor(), expected)
        else:
            with pytest.raises(RuntimeError, match="was copied into the optimizer's state"):
                given.zero_()

    ranks(2).run(script)
