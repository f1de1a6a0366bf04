"""Ways in which `torch.distributed.checkpoint` would save or load a part of the state without a word."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fused_dist_adam import AdamW
from tests.checkpoint.harness import assert_identical, build, train, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("through_helpers", [False, True])
def test_a_whole_dict_that_is_only_filled_raises_and_the_advice_works(ranks, tmp_path, size, through_helpers):
    def script():
        def dict_of(model, optimizer):
            return get_optimizer_state_dict(model, optimizer) if through_helpers else optimizer.state_dict()

        model, optimizer = trained()
        dcp.save(dict_of(model, optimizer), checkpoint_id=tmp_path)
        other, resumed = trained(steps=1)
        other.load_state_dict(model.state_dict())
        dcp.load(filled := dict_of(other, resumed), checkpoint_id=tmp_path)
        for call in (resumed.step, resumed.state_dict):
            with pytest.raises(RuntimeError, match=r"Pass that dict to optimizer\.load_state_dict"):
                call()
        set_optimizer_state_dict(other, resumed, filled) if through_helpers else resumed.load_state_dict(filled)
        train(model, optimizer, [3])
        train(other, resumed, [3])
        assert_identical([other.state_dict(), resumed.state_dict()], [model.state_dict(), optimizer.state_dict()])

    ranks(size).run(script)


def test_a_whole_dict_that_dcp_finds_nothing_for_may_be_dropped(tmp_path):
    model, optimizer = trained()
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    wanted = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(wanted, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    train(model, optimizer, [3])
    assert_identical(optimizer.state_dict(), trained(steps=4)[1].state_dict())


def single(name="weight", steps=0, kind=AdamW, **options):
    """One tensor of which every rank has a part, so that no key is missing from what one rank writes."""
    model = nn.ParameterDict({"weight": torch.ones(64, 64)})
    optimizer = kind([(name, model["weight"])], **options)
    for _ in range(steps):
        model["weight"].square().sum().backward()
        optimizer.step()
    return model, optimizer


def load(optimizer, folder, partial=False):
    state = optimizer.state_dict(sharded=True)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
    optimizer.load_state_dict(state)
    return optimizer.state_dict(sharded=False)["state"]


def test_one_rank_cannot_save_its_part_as_the_whole(ranks, tmp_path):
    def script():
        _, split = single(steps=1)
        _, replicated = single(steps=1, distributed_size=1)
        if dist.get_rank() == 0:
            with pytest.raises(dcp.CheckpointException, match="saving alone"):
                dcp.save(split.state_dict(sharded=True), checkpoint_id=tmp_path / "split", no_dist=True)
            dcp.save(replicated.state_dict(sharded=True), checkpoint_id=tmp_path / "whole", no_dist=True)
        dist.barrier()
        assert_identical(load(single()[1], tmp_path / "whole"), split.state_dict()["state"])

    ranks(2).run(script)


def test_a_save_without_collectives_loads_only_into_its_own_layout(ranks, tmp_path):
    def script():
        _, optimizer = single(steps=1)
        dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path, use_collectives=False)
        dist.barrier()
        assert_identical(load(single()[1], tmp_path), optimizer.state_dict()["state"])
        with pytest.raises(dcp.CheckpointException, match="holds only a part"):
            load(single(distributed_size=1)[1], tmp_path)

    ranks(2).run(script)


def test_the_prefixes_of_wrappers_do_not_reach_the_keys(tmp_path):
    _, optimizer = single("_orig_mod.module.weight", steps=1)
    dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
    for name in ("weight", "module.weight"):
        assert_identical(load(single(name)[1], tmp_path), optimizer.state_dict()["state"])


@pytest.mark.parametrize("form", ["sharded", "whole", "copied"])
def test_a_partial_load_from_a_folder_with_other_names_is_refused(ranks, tmp_path, form):
    def script():
        dcp.save(get_optimizer_state_dict(*single(steps=5)), checkpoint_id=tmp_path)
        model, optimizer = single("renamed")
        state = optimizer.state_dict(sharded=form != "whole")
        state = copy.deepcopy(state) if form == "copied" else state
        dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        with pytest.raises(ValueError, match=r"(has not filled the state of|has no) parameter 'renamed'"):
            optimizer.load_state_dict(state)
        state["state"] = {key: {} for key in state["state"]}
        state["param_groups"][0] |= {"params": list(state["state"]), "param_names": ["renamed"]}
        optimizer.load_state_dict(state)
        model["weight"].sum().backward()
        optimizer.step()
        assert optimizer.state[model["weight"]]["step"] == 1

    ranks(2).run(script)


def test_a_group_that_was_not_added_again_is_missed(tmp_path):
    _, optimizer = single(steps=1)
    optimizer.add_param_group({"params": [("late", nn.Parameter(torch.ones(3)))]})
    dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="2 parameter groups and the optimizer 1"):
        load(single()[1], tmp_path)


def test_a_group_that_is_taken_out_on_purpose_loads_by_the_advice():
    (_, optimizer), (_, smaller) = single(steps=1), single()
    expected = optimizer.state_dict()["state"]
    optimizer.add_param_group({"params": [("late", nn.Parameter(torch.ones(3)))]})
    saved = optimizer.state_dict()
    del saved["state"][saved["param_groups"].pop()["params"][0]]
    with pytest.raises(ValueError, match="delete the key 'fused_dist_adam_groups'"):
        smaller.load_state_dict(saved)
    del saved["param_groups"][0]["fused_dist_adam_groups"]
    smaller.load_state_dict(saved)
    torch.testing.assert_close(smaller.state_dict()["state"], expected, rtol=0, atol=0)


def test_torchs_helper_does_not_drop_a_frozen_parameters_state_silently():
    options = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(*trained(), options=options)
    model, _ = build()
    model.large.requires_grad_(False)
    optimizer = AdamW(model.parameters())
    set_optimizer_state_dict(model, optimizer, state, options=options)
    train(model, optimizer, [3])
    with pytest.raises(RuntimeError, match=r"was not passed on.*optimizer\.state\[param\] = {}"):
        train(model.requires_grad_(), optimizer, [4])
    optimizer.state[model.large] = {}
    optimizer.step()
    assert optimizer.state[model.large]["step"] == 1 and optimizer.state[model.cube]["step"] == 5


def test_only_a_copy_of_a_sharded_dict_returns_to_an_earlier_state():
    model, optimizer = trained("scaled state")
    expected, kept = optimizer.state_dict(), optimizer.state_dict(sharded=True)
    copied = copy.deepcopy(kept)
    train(model, optimizer, [3])
    with pytest.raises(ValueError, match="out of date"):
        optimizer.load_state_dict(kept)
    optimizer.load_state_dict(copied)
    for index, entry in optimizer.state_dict()["state"].items():
        for key in ("step", "exp_avg"):
            assert_identical(entry[key], expected["state"][index][key])


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_sharded_checkpoint_moves_to_and_from_torch(ranks, ours_first, tmp_path):
    def script():
        kinds = [{"kind": torch.optim.AdamW}, {"sharded_checkpoints": True}][:: -1 if ours_first else 1]
        dcp.save(get_optimizer_state_dict(*single(steps=3, **kinds[0])), checkpoint_id=tmp_path)
        model, optimizer = single(**kinds[1])
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, state)
        loaded = optimizer.state_dict() if ours_first else optimizer.state_dict(sharded=False)
        torch.testing.assert_close(loaded["state"], single(steps=3, kind=torch.optim.AdamW)[1].state_dict()["state"])

    ranks(2).run(script)
