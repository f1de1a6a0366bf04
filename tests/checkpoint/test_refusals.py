"""Bad checkpoints, and calls that not all ranks make."""

import copy
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from fused_dist_adam import DistributedFusedAdam
from fused_dist_adam.checkpoint import meeting
from tests.checkpoint.harness import Odd, assert_identical, build, snapshot, to_bytes, train, trained

BRIEFLY = timedelta(seconds=2)


def entry(**changes):
    return lambda saved: saved["state"][6].update(changes)


def group(**changes):
    return lambda saved: saved["param_groups"][0].update(changes)


def replaced(make):
    def damage(saved):
        other = make(saved)
        saved.clear()
        saved.update(other)

    return damage


def state_of(kind, model, **options):
    optimizer = kind(model.parameters(), lr=0.1, **options)
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    return optimizer.state_dict()


DAMAGES = [
    (entry(exp_avg=torch.zeros(31, 37)), r"'exp_avg' of parameter 'large' has shape \[31, 37\]"),
    (entry(master_param=torch.zeros(5)), "'master_param' of parameter 'large' has shape"),
    (entry(exp_avg_sq=None), "'exp_avg_sq' of parameter 'large' is a NoneType"),
    (entry(exp_avg=torch.zeros(37, 31, dtype=torch.int16)), "'large' must hold dense floats"),
    (entry(exp_avg=torch.zeros(37, 31, device="meta")), "'large' must hold dense floats"),
    (entry(exp_avg_sq=-torch.ones(37, 31)), "'exp_avg_sq' of parameter 'large' has negative"),
    (entry(max_exp_avg_sq=-torch.ones(37, 31)), "'max_exp_avg_sq' of parameter 'large' has negative"),
    (group(maximize="false"), "maximize='false' must be True or False"),
    (lambda saved: saved["state"].update(head=saved["state"][6]), "state for 'head'"),
    (entry(step=-1), "'step' of parameter 'large'"),
    (entry(step=torch.tensor(torch.nan)), "'step' of parameter 'large'"),
    (lambda saved: saved["state"][6].pop("exp_avg_sq"), "'large' has no 'exp_avg_sq'"),
    (lambda saved: saved["state"].pop(6), "state of parameter 'large' is missing"),
    (lambda saved: saved["state"].update({7: {}}), "state for '7'"),
    (lambda saved: saved["param_groups"].append({"params": []}), "2 parameter groups"),
    (lambda saved: saved["param_groups"][0]["param_names"].__setitem__(6, "head"), "no parameter 'large'"),
    (group(amsgrad=True), "no 'max_exp_avg_sq'"),
    (group(lr=-1.0), "lr=-1.0"),
    (group(fused_dist_adam_format=2), "format 2, .* upgrade"),
    (lambda saved: saved.update(format=3), "format 3"),
    (replaced(lambda _: {"gathered_states": [b""]}), "Apex's format 1"),
    (replaced(lambda saved: {"optimizer": dict(saved)}), r"keys are \['optimizer'\]"),
    (replaced(lambda _: state_of(torch.optim.AdamW, nn.Linear(2, 2))), "another model"),
    (replaced(lambda _: state_of(torch.optim.SGD, Odd(), momentum=0.9)), "another kind of optimizer"),
    (replaced(lambda _: state_of(torch.optim.SGD, Odd())), "another kind of optimizer"),
    (replaced(lambda _: state_of(torch.optim.NAdam, Odd())), "another kind of optimizer"),
]


def refuses_each_damage():
    good = trained("remainders", steps=2, named=True, lr=0.5)[1].state_dict()
    model, optimizer = trained("remainders", named=True)
    before = snapshot(model, optimizer)
    for damage, message in DAMAGES:
        saved = copy.deepcopy(good)
        if not dist.is_initialized() or dist.get_rank() == 1:
            damage(saved)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_identical(snapshot(model, optimizer), before)


def test_a_bad_checkpoint_names_its_fault_and_changes_nothing():
    refuses_each_damage()


def test_a_bad_checkpoint_on_one_rank_raises_on_all(ranks):
    ranks(2).run(refuses_each_damage)


def test_an_empty_entry_starts_a_parameter_afresh():
    model, optimizer = trained()
    saved = optimizer.state_dict()
    saved["state"][6] = {}
    optimizer.load_state_dict(saved)
    assert optimizer.state[model.large]["step"] == 0 and not optimizer.state[model.large]["exp_avg_sq"].any()


def test_ranks_that_read_different_checkpoints_or_none_raise(ranks):
    def script():
        saves = [trained(steps=steps)[1].state_dict() for steps in (1, 2)]
        _, optimizer = build()
        with pytest.raises(ValueError, match="different step counts"):
            optimizer.load_state_dict(saves[dist.get_rank()])
        with pytest.raises(TypeError, match="every rank must read"):
            optimizer.load_state_dict(None if dist.get_rank() else saves[0])
        for to in (2, -1, "0", dist.get_rank()):
            with pytest.raises(ValueError, match="to must be"):
                optimizer.consolidate_state_dict(to)

    ranks(2).run(script)


@pytest.mark.slow
def test_a_call_on_rank_0_alone_warns_then_raises_and_the_job_can_go_on(ranks):
    def script():
        model, optimizer = trained(distributed_size=2, checkpoint_timeout=BRIEFLY)
        saved = trained(distributed_size=2)[1].state_dict()
        if dist.get_rank() == 0:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(meeting, "WARN_AFTER", BRIEFLY / 4)
                warns = pytest.warns(UserWarning, match="still waiting.*consolidate_state_dict")
                with warns, pytest.raises(RuntimeError, match="3 of 4 ranks did not call"):
                    optimizer.state_dict()
        dist.barrier()
        _, optimizer = build(distributed_size=2)  # the same groups, with time to spare
        time.sleep(0.1 * dist.get_rank())
        optimizer.load_state_dict(saved)
        assert_identical(optimizer.state_dict(), saved)
        assert_identical(snapshot(model, optimizer)["optimizer"], saved)

    ranks(4).run(script)


def test_loading_or_consolidating_on_rank_0_alone_raises(ranks):
    def script():
        _, optimizer = trained(checkpoint_timeout=BRIEFLY / 10)
        if dist.get_rank() == 0:
            for call in (optimizer.consolidate_state_dict, lambda: optimizer.load_state_dict({})):
                with pytest.raises(RuntimeError, match="1 of 2 ranks did not call"):
                    call()

    ranks(2).run(script)


def test_before_the_first_step_rank_0_may_save_alone(ranks):
    def script():
        _, optimizer = build("remainders", checkpoint_timeout=BRIEFLY)
        return to_bytes(optimizer.state_dict()) if dist.get_rank() == 0 else None

    assert ranks(2).run(script)[0] is not None


def test_consolidated_state_is_local_until_the_next_step(ranks):
    expected = trained()[1].state_dict()

    def script():
        model, optimizer = trained(sharded_checkpoints=True)
        optimizer.consolidate_state_dict(to=1)
        optimizer.param_groups[0]["lr"] = expected["param_groups"][0]["lr"] = 0.125
        if dist.get_rank() == 1:
            optimizer.state_dict()["state"].clear()
            assert_identical(optimizer.state_dict(), expected)
        else:
            with pytest.raises(RuntimeError, match="on rank 1"):
                optimizer.state_dict()
        train(model, optimizer, [3])
        assert optimizer.state_dict(sharded=False)["state"][0]["step"] == 4

    ranks(2).run(script)


def test_a_sharded_dict_cannot_be_pickled_computed_on_kept_or_moved_to_another_layout(ranks, tmp_path):
    def script():
        model, optimizer = trained("remainders")
        state = optimizer.state_dict(sharded=True)
        with pytest.raises(RuntimeError, match="one rank's part"):
            to_bytes(state)
        with pytest.raises(RuntimeError, match="sharded=False"):
            state["state"][6]["exp_avg"].sum()
        with pytest.raises(ValueError, match="another rank or layout"):
            build("remainders", bucket_cap_mb=1)[1].load_state_dict(state)
        train(model, optimizer, [3])
        with pytest.raises(dcp.CheckpointException, match="out of date"):
            dcp.save(state, checkpoint_id=tmp_path)

    ranks(2).run(script)


def test_the_state_of_a_converted_model_can_be_saved_but_not_loaded(ranks):
    def script():
        model, optimizer = trained("remainders")
        saved = optimizer.state_dict()
        model.float()
        assert_identical(optimizer.state_dict(), saved)
        with pytest.raises(RuntimeError, match="changed its dtype"):
            optimizer.load_state_dict(saved)
        DistributedFusedAdam(model.parameters()).load_state_dict(saved)

    ranks(2).run(script)
