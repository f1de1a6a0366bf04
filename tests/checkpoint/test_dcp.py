"""The ways to drive `torch.distributed.checkpoint`."""

import copy
import threading
from multiprocessing.reduction import ForkingPickler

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

from fused_dist_adam import DistributedFusedAdam
from tests.checkpoint.harness import (
    Odd,
    assert_identical,
    build,
    load_sharded,
    save_sharded,
    snapshot,
    train,
    trained,
)
from tests.harness import HYPER, TINY_BUCKETS

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_sharded_dict_needs_no_other_rank_and_holds_the_live_moments(ranks):
    def script():
        model, optimizer = trained()
        if dist.get_rank() == 0:
            (box, *_) = optimizer.state_dict(sharded=True)["state"][6]["exp_avg"].boxes.values()
            assert box.data_ptr() == optimizer.state[model.large]["exp_avg"].data_ptr()

    ranks(2).run(script, timeout=60)


@pytest.mark.parametrize("stager", ["default", "the writer's"])
def test_async_save_keeps_the_state_of_its_moment_while_training_goes_on(ranks, stager, tmp_path):
    def script():
        model, optimizer = trained("mixed")
        expected = snapshot(model, optimizer)
        released = threading.Event()

        class Waiting(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                released.wait()
                return super().create_local_plan()

        writer = dcp.FileSystemWriter(tmp_path)
        where = {"checkpoint_id": tmp_path} if stager == "default" else {"storage_writer": writer}
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(sharded=True)}
        saving = dcp.async_save(state, planner=Waiting(), **where)
        train(model, optimizer, [3])
        released.set()
        saving.result()
        load_sharded(model, optimizer, tmp_path)
        assert_identical(snapshot(model, optimizer), expected)

    ranks(2).run(script)


def test_a_sharded_dict_can_go_to_the_process_of_async_save():
    _, optimizer = trained("remainders")
    saved = optimizer.state_dict()
    sent = ForkingPickler.loads(ForkingPickler.dumps(copy.deepcopy(optimizer.state_dict(sharded=True))))
    optimizer.state.clear()
    optimizer.load_state_dict(sent)
    assert_identical(optimizer.state_dict(), saved)


@pytest.mark.parametrize("sharded", [False, True])
def test_dcp_fills_a_new_optimizer_that_is_passed_as_it_is(ranks, sharded, tmp_path):
    def script():
        model, optimizer = trained("mixed", sharded_checkpoints=sharded)
        expected = snapshot(model, optimizer)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
        model, optimizer = build("mixed", seed=1, lr=1.0, sharded_checkpoints=sharded)
        dcp.load({"optimizer": optimizer, "model": model}, checkpoint_id=tmp_path)
        assert_identical(snapshot(model, optimizer), expected)

    ranks(2).run(script)


@pytest.mark.parametrize(
    ("precision", "keywords", "options"),
    [
        ("mixed", {}, {}),
        ("mixed", {"sharded_checkpoints": True}, {}),
        ("mixed", {"sharded_checkpoints": True}, {"full_state_dict": True}),
        ("mixed", {"sharded_checkpoints": True, "named": True}, {"cpu_offload": True}),
        ("fp16", {"sharded_checkpoints": True, "named": True}, {"flatten_optimizer_state_dict": True}),
    ],
)
def test_torchs_helpers_round_trip_without_counting_a_step(ranks, precision, keywords, options, tmp_path):
    def script():
        settings = StateDictOptions(**options)
        model, optimizer = trained(precision, **keywords)
        expected = snapshot(model, optimizer)
        dcp.save(get_optimizer_state_dict(model, optimizer, options=settings), checkpoint_id=tmp_path)
        model, optimizer = build(precision, lr=1.0, **keywords)
        state = get_optimizer_state_dict(model, optimizer, options=settings)
        assert not any(entry["step"] for entry in optimizer.state.values())
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, state, options=settings)
        model.load_state_dict(expected["model"])
        assert_identical(snapshot(model, optimizer), expected)

    ranks(2).run(script)
    assert "state.large.exp_avg" in dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata


def test_torchs_helpers_broadcast_a_whole_state_from_rank_0(ranks):
    def script():
        model = Odd(None)
        optimizer = DistributedFusedAdam(model.parameters(), amsgrad=True)
        train(model, optimizer, range(2))
        expected = snapshot(model, optimizer)
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_optimizer_state_dict(model, optimizer, options=options)
        optimizer = DistributedFusedAdam(model.parameters(), amsgrad=True)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(model, optimizer, state, options=options)
        assert_identical(snapshot(model, optimizer), expected)

    ranks(2).run(script)


@pytest.mark.parametrize("sharded", [False, True])
def test_torchs_helpers_take_an_optimizer_that_knows_its_parameters_by_other_names(sharded):
    inner, optimizer = trained(named=True, sharded_checkpoints=sharded)
    model, expected = nn.Sequential(inner), optimizer.state_dict(sharded=False)
    state = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    assert "0.large" in state["state"]
    train(inner, optimizer, [3])
    set_optimizer_state_dict(model, optimizer, state)
    assert_identical(optimizer.state_dict(sharded=False), expected)


def test_pipeline_stages_with_named_parameters_save_into_one_dict_and_load_as_one_stage(ranks, tmp_path):
    def stage(names, group=None):
        model = Odd()
        named = [(name, param) for name, param in model.named_parameters() if name in names]
        return model, DistributedFusedAdam(named, process_group=group, **HYPER)

    stages = [["prime", "cube"], ["large"]]

    def script():
        model, optimizer = stage(stages[dist.get_rank()], dist.new_subgroups(1)[0])
        train(model, optimizer, [0])
        dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)

    ranks(2).run(script)
    _, optimizer = stage(stages[0] + stages[1])
    state = optimizer.state_dict(sharded=True)
    dcp.load(state, checkpoint_id=tmp_path)
    optimizer.load_state_dict(state)
    model, expected = stage(stages[0] + stages[1])
    train(model, expected, [0])
    assert_identical(optimizer.state_dict(), expected.state_dict())


def with_a_frozen_weight():
    model = Odd(torch.bfloat16)
    model.large.requires_grad_(False)
    return model, DistributedFusedAdam(model.named_parameters(), **HYPER | TINY_BUCKETS)


def test_a_weight_that_stays_frozen_has_no_entry(ranks, tmp_path):
    def script():
        model, optimizer = with_a_frozen_weight()
        train(model, optimizer, range(2))
        saved = snapshot(model, optimizer)
        assert 6 not in saved["optimizer"]["state"]
        save_sharded(model, optimizer, tmp_path)
        model, optimizer = with_a_frozen_weight()
        load_sharded(model, optimizer, tmp_path)
        assert_identical(snapshot(model, optimizer), saved)
        build("remainders", named=True)[1].load_state_dict(saved["optimizer"])

    ranks(2).run(script)


def test_a_weight_that_was_unfrozen_midway_resumes_or_is_refused_once_it_trains(ranks, tmp_path):
    def script():
        model, optimizer = with_a_frozen_weight()
        train(model, optimizer, [0])
        model.requires_grad_()
        train(model, optimizer, [1])
        saved = snapshot(model, optimizer)
        save_sharded(model, optimizer, tmp_path)
        train(model, optimizer, [2])
        expected = snapshot(model, optimizer)
        for sharded in (False, True):
            model, optimizer = with_a_frozen_weight()
            if sharded:
                load_sharded(model, optimizer, tmp_path)
                train(model, optimizer, [2])
                with pytest.raises(RuntimeError, match="'large', which was not passed on"):
                    train(model.requires_grad_(), optimizer, [3])
                optimizer.zero_grad()
                load_sharded(model.requires_grad_(), optimizer, tmp_path)
            else:
                optimizer.load_state_dict(saved["optimizer"])
                model.load_state_dict(saved["model"])
            train(model.requires_grad_(), optimizer, [2])
            assert_identical(snapshot(model, optimizer), expected)

    ranks(2).run(script)


def test_a_save_straight_after_an_overlapped_step_has_the_new_weights(ranks):
    expected = snapshot(*trained("remainders"))

    def script():
        model, optimizer = build("remainders", overlap_param_sync=True)
        optimizer.attach(model)
        train(model, optimizer, range(3))
        assert_identical(optimizer.state_dict(), expected["optimizer"])

    ranks(2).run(script)


def test_a_number_in_the_entry_of_an_unnamed_parameter_is_loaded(ranks, tmp_path):
    def script():
        model, optimizer = trained()
        optimizer.state[next(model.parameters())]["resets"] = 3
        dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
        other, resumed = build()
        resumed.state[next(other.parameters())]["resets"] = 0
        dcp.load(state := resumed.state_dict(sharded=True), checkpoint_id=tmp_path)
        resumed.load_state_dict(state)
        assert_identical(resumed.state_dict(), optimizer.state_dict())

    ranks(2).run(script)
