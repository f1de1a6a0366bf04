"""Under torch's optimizers an edit of `state_dict()` changes the state. Ours reaches it too, or raises."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from tests.checkpoint.harness import Odd, assert_identical, snapshot, train
from tests.checkpoint.test_saved_is_live import build
from tests.harness import HYPER

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

EDITS = {
    "in place": lambda entry: entry["exp_avg"].zero_(),
    "count in place": lambda entry: entry["step"].zero_(),
    "data": lambda entry: entry["exp_avg"].data.zero_(),
    "assignment": lambda entry: entry.update(exp_avg=torch.zeros_like(entry["exp_avg"])),
    "count by assignment": lambda entry: entry.update(step=0),
    "pop and assignment": lambda entry: entry.update(exp_avg=torch.zeros_like(entry.pop("exp_avg"))),
    "clear": lambda entry: entry.clear(),
}


def refusal():
    return pytest.raises(RuntimeError, match=r"is a copy.*load_state_dict.*deepcopy")


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("format", ["fp32", "8-bit"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_a_state_dict_reaches_the_optimizer_or_raises_until_it_is_loaded(ranks, format, sharded, edit):
    def script():
        run, expected = build(format, 2), build(format, 2)
        saved = run[1].state_dict(sharded=sharded)
        for state in (expected[1].state, saved["state"]):
            EDITS[edit](next(iter(state.values())))
        if (format, sharded) != ("fp32", True) or edit.endswith(("assignment", "clear")):  # or it is the live state
            for call in (run[1].step, run[1].state_dict, run[1].consolidate_state_dict):
                with refusal():
                    call()
            run[1].load_state_dict(saved)
        for each in (run, expected):
            train(*each, [2])
        assert_identical(snapshot(*run), snapshot(*expected))

    ranks(2).run(script)


@pytest.mark.parametrize("edit", [*EDITS.values(), lambda entry: setattr(entry["step"], "data", torch.tensor(0.0))])
def test_an_edit_in_a_dict_that_is_dropped_at_once_raises(edit):
    _, optimizer = build("fp32", 2)
    edit(optimizer.state_dict()["state"][0])
    with refusal():
        optimizer.step()


@pytest.mark.parametrize("alias_of", [torch.Tensor.numpy, lambda copy: copy.data])
def test_an_alias_that_outlives_its_copy_may_be_read_but_not_written(alias_of):
    model, optimizer = build("fp32", 2)
    assert alias_of(optimizer.state_dict()["state"][0]["exp_avg"]).any()
    train(model, optimizer, [2])
    alias_of(optimizer.state_dict()["state"][0]["exp_avg"])[0] = 1
    with refusal():
        optimizer.step()


@pytest.mark.parametrize("edit", [EDITS[name] for name in EDITS if name != "data"])
def test_an_edit_in_a_dict_of_an_earlier_step_raises(edit):
    model, optimizer = build("fp32", 2)
    saved = optimizer.state_dict()
    train(model, optimizer, [2])
    edit(saved["state"][0])
    with refusal():
        optimizer.step()


def test_an_edit_in_a_dict_that_one_rank_has_dropped_raises_on_all_unless_it_was_a_deep_copy(ranks):
    def script():
        model, optimizer = build("fp32", 2)
        copy.deepcopy(optimizer.state_dict())["state"][0]["exp_avg"].zero_()
        train(model, optimizer, [2])
        moment = optimizer.state_dict()["state"][0]["exp_avg"]
        memory = StorageWeakRef(moment.untyped_storage())
        if dist.get_rank() == 1:
            moment[:1] = 0
        del moment
        assert memory.expired()
        with pytest.raises(RuntimeError, match=r"is a copy.*deepcopy"):
            train(model, optimizer, [3])

    ranks(2).run(script)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_dict_that_has_been_saved_and_dropped_is_freed_at_once(sharded, tmp_path):
    optimizer = build("8-bit", 2)[1]
    saved = optimizer.state_dict(sharded=sharded)
    dcp.save(saved, checkpoint_id=tmp_path) if sharded else torch.save(saved, tmp_path / "file")
    moment = next(iter(saved["state"].values()))["exp_avg"]
    memory = StorageWeakRef((next(iter(moment.boxes.values())) if sharded else moment).untyped_storage())
    del saved, moment
    gc.collect()
    assert memory.expired()


def test_an_edit_in_a_dict_that_has_been_loaded_already_raises_too():
    _, optimizer = build("fp32", 2)
    optimizer.load_state_dict(saved := optimizer.state_dict())
    saved["state"][0]["exp_avg"].zero_()
    with pytest.raises(RuntimeError, match="is a copy"):
        optimizer.step()


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.bfloat16, torch.Tensor.cpu, lambda value: [value]])
def test_to_convert_a_state_dict_for_saving_is_no_edit(ranks, sharded, convert):
    def script():
        run, expected = build("remainders", 2), build("remainders", 2)
        for entry in run[1].state_dict(sharded=sharded)["state"].values():
            del entry["master_param"]
            entry.update({key: convert(entry[key]) for key in ("exp_avg", "exp_avg_sq")}, step=int(entry["step"]))
        for each in (run, expected):
            train(*each, [2])
        assert_identical(snapshot(*run), snapshot(*expected))

    ranks(2).run(script)


def test_torchs_optimizer_may_load_our_dict_and_train_on_beside_ours():
    model, optimizer = build("fp32", 2)
    other = Odd(torch.float32, 1)
    other.load_state_dict(model.state_dict())
    (reference := torch.optim.AdamW(other.named_parameters(), **HYPER)).load_state_dict(saved := optimizer.state_dict())
    for step in (2, 3):
        train(other, reference, [step])
        train(model, optimizer, [step])
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    assert saved["state"][0]["step"] == 4  # torch has kept that very tensor


@pytest.mark.parametrize("size", [1, 2])
def test_a_script_may_roll_back_by_putting_the_entries_into_the_state(ranks, size):
    def script():
        run, expected = build("fp32", 2), build("fp32", 2)
        saved = run[1].state_dict()
        for each in (run, expected):
            train(*each, [2])
        expected[1].load_state_dict(copy.deepcopy(saved))
        for param, entry in zip(run[1].param_groups[0]["params"], saved["state"].values(), strict=True):
            run[1].state[param] = entry
        for each in (run, expected):
            train(*each, [3, 4])
        assert_identical(snapshot(*run), snapshot(*expected))

    ranks(size).run(script)


def test_an_edit_is_not_forgiven_because_another_optimizer_loads_it():
    model, optimizer = build("fp32", 2)
    EDITS["in place"]((saved := optimizer.state_dict())["state"][0])
    torch.optim.AdamW(model.named_parameters()).load_state_dict(saved)
    with refusal():
        optimizer.step()


def test_a_state_dict_can_be_walked_and_saved_as_plain_data():
    saved, file = build("fp32", 2)[1].state_dict(), io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=True)["state"], saved["state"], rtol=0, atol=0)
    assert type(saved["state"][0]["exp_avg"]) is torch.Tensor and f"{saved['state'][0]['step']:.0f}" == "2"
    assert not tree_map_only(torch.Tensor, torch.zeros_like, saved)["state"][0]["exp_avg"].any()
