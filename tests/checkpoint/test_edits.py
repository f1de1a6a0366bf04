"""Under torch's optimizers an edit of `state_dict()` changes the state. Ours reaches it too, or raises."""

import copy
import gc
import io
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from fused_dist_adam import AdamW
from fused_dist_adam.checkpoint import traces
from tests.checkpoint.harness import Odd, assert_identical, snapshot, train
from tests.checkpoint.test_saved_is_live import build
from tests.harness import HYPER
from tests.ranks import _context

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
ALL_EDITS = [*EDITS.values(), lambda entry: setattr(entry["step"], "data", torch.tensor(0.0))]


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


@pytest.mark.parametrize("edit", ALL_EDITS)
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


@pytest.mark.parametrize("edit", ALL_EDITS)
def test_an_edit_in_a_dict_of_an_earlier_step_raises(edit):
    model, optimizer = build("fp32", 2)
    saved = optimizer.state_dict()
    train(model, optimizer, [2, 3])
    edit(saved["state"][0])
    with refusal():
        optimizer.step()


def test_new_data_for_a_tensor_whose_dict_is_gone_already_raises():
    _, optimizer = build("fp32", 2)
    optimizer.state_dict()["state"][0]["step"].data = torch.tensor(0.0)
    with refusal():
        optimizer.step()


@pytest.mark.parametrize("key", ["step", "exp_avg"])
def test_new_data_for_a_view_of_the_state_reaches_it_or_raises(key):
    model, optimizer = build("fp32", 2)
    value = (saved := optimizer.state_dict(sharded=True))["state"]["prime"][key]
    value.data = torch.zeros_like(value)
    if key == "step":
        with refusal():
            optimizer.step()
        optimizer.load_state_dict(saved)
    assert not optimizer.state[model.prime][key].any()


@pytest.mark.parametrize("use", [lambda saved: saved["state"][0]["exp_avg"].share_memory_(), dict.clear])
def test_another_thread_may_share_or_drop_a_dict_while_it_is_being_compared(use):
    optimizer = build("fp32", 2)[1]
    saved, sum_of = optimizer.state_dict(), traces.sum_of
    other = threading.Thread(target=use, args=(saved,))

    def slowly(part):
        address = part.data_ptr()
        if part.shape == (211,) and other.ident is None:
            other.start()
            other.join(0.2)
        assert part.data_ptr() == address  # or freed memory would be read
        return sum_of(part)

    with mock.patch.object(traces, "sum_of", slowly):
        optimizer.step()
    other.join()
    optimizer.step()


def large():
    """Its state dict takes 4 MiB, and has been kept for a step."""
    optimizer = AdamW([weight := torch.nn.Parameter(torch.ones(2**19))])
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    saved = optimizer.state_dict()
    optimizer.step()
    return optimizer, saved


def test_a_large_dict_that_is_kept_is_seldom_read():
    optimizer, saved = large()
    with mock.patch.object(traces, "sum_of", wraps=traces.sum_of) as read:
        for _ in range(20):
            optimizer.step()
    assert 0 < sum(call.args[0].nbytes for call in read.call_args_list) <= 21 * 2**20
    assert saved["state"][0]["step"] == 1


@pytest.mark.parametrize("then", ["steps", "drop", "save", "sharded save", "another load"])
def test_one_element_written_through_numpy_in_a_large_old_dict_is_found(then):
    optimizer, saved = large()
    saved["state"][0]["exp_avg"].numpy()[12345] = 0
    if then == "drop":
        saved.clear()
    if then == "another load":
        optimizer.step()
        optimizer.load_state_dict(large()[1])
    with refusal():
        if then.endswith("save"):
            optimizer.state_dict(sharded=then != "save")
        for _ in range({"steps": 4, "save": 0}.get(then, 1)):
            optimizer.step()


def _end_with(ending, log):
    global kept
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    optimizer, kept = large()
    if ending.startswith("alias"):
        kept = kept["state"][0]["exp_avg"].data
        kept.zero_()
    if ending.startswith("data"):
        kept["state"][0]["exp_avg"].data.zero_()
    optimizer.step()
    if ending == "an edit after the last step":
        kept["state"][0]["exp_avg"].zero_()
    if ending == "data, then loaded":
        optimizer.load_state_dict(kept)
    if ending.endswith("all is dropped"):
        del optimizer, kept
        gc.collect()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("data", 1),
        ("data, then all is dropped", 1),
        ("alias, then all is dropped", 1),
        ("data, then loaded", 0),
        ("an edit after the last step", 0),
    ],
)
def test_a_write_that_no_step_has_found_fails_the_process_at_exit(tmp_path, ending, status):
    process = _context.Process(target=_end_with, args=(ending, tmp_path / "log"))
    process.start()
    process.join(90)
    process.kill()
    assert (process.exitcode, "is a copy" in (tmp_path / "log").read_text()) == (status, bool(status))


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


@pytest.mark.parametrize("edit", ["in place", "data"])
def test_an_edit_in_a_dict_that_has_been_loaded_already_raises_too(edit):
    _, optimizer = build("fp32", 2)
    optimizer.load_state_dict(saved := optimizer.state_dict())
    EDITS[edit](saved["state"][0])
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


@pytest.mark.parametrize("given", [lambda tensor: tensor, torch.detach])
def test_torchs_optimizer_may_load_our_dict_and_train_on_beside_ours(given):
    model, optimizer = build("fp32", 2)
    other = Odd(torch.float32, 1)
    other.load_state_dict(model.state_dict())
    reference = torch.optim.AdamW(other.named_parameters(), **HYPER)
    reference.load_state_dict(tree_map_only(torch.Tensor, given, saved := optimizer.state_dict()))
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
