"""`optimizer.state` and `param_groups` show what a checkpoint holds, and `dcp` leaves nothing half done unnoticed."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from fused_dist_adam import AdamW, AdamW8bit, Muon
from tests.checkpoint.harness import Odd, assert_identical, load_sharded, save_sharded, snapshot, train
from tests.harness import HYPER, TINY_BUCKETS

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMATS = {
    "fp32": (AdamW, torch.float32, {}),
    "remainders": (AdamW, torch.bfloat16, {}),
    "no master": (AdamW, torch.bfloat16, {"store_params": False}),
    "scaled": (AdamW, torch.float16, {"dtype": torch.float16, "with_scaled_states": True, "amsgrad": True}),
    "8-bit": (AdamW8bit, torch.bfloat16, {}),
}
ENCODED = ["remainders", "scaled", "8-bit"]


def build(format, steps=0, seed=0, **options):
    kind, dtype, keywords = FORMATS[format]
    model = Odd(dtype, seed)
    optimizer = kind(model.named_parameters(), **HYPER | TINY_BUCKETS | keywords | options)
    train(model, optimizer, range(steps))
    return model, optimizer


def flattened(optimizer):
    """By parameter name, as frameworks save it that let pipeline stages share a dict."""
    saved, flat = optimizer.state_dict(), {}
    for group in saved["param_groups"]:
        for key, name in zip(group["params"], group["param_names"], strict=True):
            flat |= {f"state.{name}.{item}": value for item, value in saved["state"][key].items()}
            flat |= {f"param_groups.{name}.{item}": group[item] for item in group.keys() - {"params", "param_names"}}
    return flat


def rebuilt(optimizer, flat):
    """The reverse, which learns the keys from the live optimizer."""
    (group,) = optimizer.param_groups
    names = group["param_names"]
    entries = [
        {item: flat[f"state.{name}.{item}"] for item in optimizer.state[param]}
        for name, param in zip(names, group["params"], strict=True)
    ]
    settings = {item: flat[f"param_groups.{names[0]}.{item}"] for item in group.keys() - {"params", "param_names"}}
    return {"state": dict(enumerate(entries)), "param_groups": [settings | {"params": list(range(len(names)))}]}


@pytest.mark.parametrize("format", FORMATS)
def test_a_framework_that_rebuilds_the_dict_from_live_keys_resumes_bitwise(ranks, tmp_path, format):
    def script():
        model, optimizer = build(format, 3, sharded_checkpoints=True)
        for saved in map(optimizer.state_dict, (False, True)):
            assert saved["param_groups"][0].keys() == optimizer.param_groups[0].keys()
            assert [*map(set, saved["state"].values())] == [set(optimizer.state[p]) for p in model.parameters()]
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        dcp.save(flattened(optimizer), checkpoint_id=tmp_path / "framework")
        dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path / "torch")
        first, second = runs = [build(format, seed=1, lr=1.0, sharded_checkpoints=True) for _ in range(2)]
        dcp.load(flat := flattened(first[1]), checkpoint_id=tmp_path / "framework")
        first[1].load_state_dict(rebuilt(first[1], flat))
        dcp.load(flat := get_optimizer_state_dict(*second, options=options), checkpoint_id=tmp_path / "torch")
        set_optimizer_state_dict(*second, flat, options=options)
        for other, _ in runs:
            other.load_state_dict(model.state_dict())
        for run in (*runs, (model, optimizer)):
            train(*run, [3, 4])
        for run in runs:
            assert_identical(snapshot(*run), snapshot(model, optimizer))

    ranks(2).run(script)


@pytest.mark.parametrize("way", ["positions", "names", "helper", "flattened"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_folder_of_torchs_adamw_resumes_with_only_the_import_changed(ranks, tmp_path, way, dtype):
    options = StateDictOptions(flatten_optimizer_state_dict=way == "flattened")

    def start(kind, dtype, seed, **settings):
        model = Odd(dtype, seed)
        return model, kind(model.parameters() if way == "positions" else model.named_parameters(), **settings)

    def state_of(model, optimizer):
        uses_helper = way in ("helper", "flattened")
        state = get_optimizer_state_dict(model, optimizer, options=options) if uses_helper else optimizer.state_dict()
        return {"model": model.state_dict(), "optimizer": state}

    def script():
        reference = start(torch.optim.AdamW, torch.float32, 0, **HYPER)
        train(*reference, range(3))
        dcp.save(state_of(*reference), checkpoint_id=tmp_path)
        train(*reference, [3])
        for sharded in (False, True):
            model, optimizer = start(AdamW, dtype, 1, lr=1.0, sharded_checkpoints=sharded)
            dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path)
            if way in ("helper", "flattened"):
                set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
            else:
                optimizer.load_state_dict(state["optimizer"])
            train(model, optimizer, [3])
            close = {"rtol": 2e-3, "atol": 1e-5, "check_dtype": False} if dtype == torch.float16 else {}
            torch.testing.assert_close(model.state_dict(), reference[0].state_dict(), **close)
            for row, entry in optimizer.state_dict(sharded=False)["state"].items():
                entry.pop("master_param", None)
                torch.testing.assert_close(entry, reference[1].state_dict()["state"][row])

    ranks(2).run(script)


def test_a_folder_of_torchs_muon_resumes_too(ranks, tmp_path):
    def script():
        param = nn.Parameter(torch.ones(40, 20))
        theirs, param.grad = torch.optim.Muon([("weight", param)], lr=0.5), torch.arange(800.0).view(40, 20)
        theirs.step()
        dcp.save(theirs.state_dict(), checkpoint_id=tmp_path)
        ours = Muon([("weight", nn.Parameter(torch.ones(40, 20)))])
        dcp.load(state := ours.state_dict(sharded=True), checkpoint_id=tmp_path)
        ours.load_state_dict(state)
        saved = ours.state_dict()
        assert_identical(saved["state"][0]["momentum_buffer"], theirs.state[param]["momentum_buffer"])
        assert saved["param_groups"][0].keys() == ours.param_groups[0].keys() and ours.param_groups[0]["lr"] == 0.5

    ranks(2).run(script)


def test_a_folder_of_torchs_adamw_with_the_names_in_another_order_is_refused(tmp_path):
    named = [(name, nn.Parameter(torch.ones(3))) for name in "ab"]
    theirs, ours = torch.optim.AdamW(named), AdamW(named[::-1])
    sum(param.sum() for _, param in named).backward()
    theirs.step()
    dcp.save(theirs.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := ours.state_dict(sharded=True), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="no parameter 'b' in its place"):
        ours.load_state_dict(state)
    with pytest.raises(RuntimeError, match="part old and part new"):
        ours.step()


@pytest.mark.parametrize(
    ("format", "fails"), [("8-bit", False), ("remainders", False), ("8-bit", True), ("fp32", True)]
)
def test_after_an_unfinished_dcp_load_nothing_works_but_another_load(ranks, tmp_path, format, fails):
    class Failing(dcp.DefaultLoadPlanner):
        def commit_tensor(self, read_item, tensor):
            if fails and "exp_avg" in read_item.dest_index.fqn:
                raise OSError("the disk has gone")

    def script():
        source, (model, optimizer) = build(format, 3), build(format, 1)
        save_sharded(*source, tmp_path / "good")
        state = {"optimizer": optimizer.state_dict(sharded=True)}
        try:
            dcp.load(state, checkpoint_id=tmp_path / "good", planner=Failing())
        except dcp.CheckpointException:
            assert fails
        for call in (optimizer.state_dict, optimizer.consolidate_state_dict, optimizer.step):
            with pytest.raises(RuntimeError, match=r"dcp\.load.*load_state_dict"):
                call()
        with pytest.raises(dcp.CheckpointException, match="part old and part new"):
            save_sharded(model, optimizer, tmp_path / "bad")
        load_sharded(model, optimizer, tmp_path / "good")
        assert_identical(snapshot(model, optimizer), snapshot(*source))

    ranks(2).run(script)


def test_a_dcp_load_that_finds_a_key_missing_changes_nothing(tmp_path):
    dcp.save({"other": torch.ones(1)}, checkpoint_id=tmp_path)
    run = build("8-bit", 2)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        load_sharded(*run, tmp_path)
    train(*run, [2])
    assert_identical(snapshot(*run), snapshot(*build("8-bit", 3)))


@pytest.mark.parametrize(("format", "shards"), [("fp32", 2), ("fp32", 1), ("8-bit", 2)])
def test_an_edit_after_consolidating_is_saved(ranks, format, shards):
    def script():
        model, optimizer = build(format, 2, distributed_size=shards, checkpoint_timeout=timedelta(seconds=20))
        for row, param in enumerate(model.parameters()):  # rank 0 holds nothing of some
            if row in (1, 3, 6):
                optimizer.consolidate_state_dict()
                optimizer.state[param]["exp_avg"].data.zero_()
                assert not optimizer.state_dict()["state"][row]["exp_avg"].any()
        expected = optimizer.state_dict()
        optimizer.consolidate_state_dict()
        optimizer.offload()  # which is no edit
        if dist.get_rank() == 0:
            assert_identical(optimizer.state_dict(), expected)

    ranks(2).run(script)


def test_two_states_that_differ_in_a_few_elements_cannot_be_saved_under_one_key(ranks, tmp_path):
    def script():
        param = nn.Parameter(torch.ones(640, 10))  # as an embedding of which each stage has used another row
        optimizer = AdamW([param], process_group=dist.new_subgroups(1)[0])
        param.grad = torch.zeros_like(param)
        param.grad[3 + dist.get_rank()] = 1
        optimizer.step()
        with pytest.raises(dcp.CheckpointException, match="give each part its own key"):
            dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)

    ranks(2).run(script)


@pytest.mark.parametrize("sharded", [False, True])
def test_pipeline_stages_without_names_cannot_save_under_one_key(ranks, tmp_path, sharded):
    def script():
        stage, param = dist.get_rank(), nn.Parameter(torch.ones(5, 3))
        optimizer = AdamW([param], process_group=dist.new_subgroups(1)[0])
        param.grad = torch.full_like(param, 1.0 + stage)
        optimizer.step()
        saved = optimizer.state_dict(sharded=sharded)
        for save in (dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()):
            with pytest.raises(dcp.CheckpointException, match="give each part its own key"):
                save({"optimizer": saved}, checkpoint_id=tmp_path)
        dcp.save({f"optimizer{stage}": saved}, checkpoint_id=tmp_path)
        expected = copy.deepcopy(optimizer.state_dict())
        optimizer.state.clear()
        dcp.load({f"optimizer{stage}": optimizer}, checkpoint_id=tmp_path)
        assert_identical(optimizer.state_dict(), expected)

    ranks(2).run(script)


def move_out_and_back(optimizer):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = value.to("cpu", torch.float64).to(value.dtype)


def move_data(optimizer):
    for value in (value for entry in optimizer.state.values() for value in entry.values()):
        value.data = value.data.to("cpu", copy=True)


def set_aside(optimizer):
    optimizer.state.update({param: optimizer.state.pop(param) for param in list(optimizer.state)})


def refill(optimizer):
    for value in (entry[key] for entry in optimizer.state.values() for key in entry.keys() - {"step"}):
        kept = value.clone()
        value.untyped_storage().resize_(0)
        value.untyped_storage().resize_(kept.nbytes)
        value.copy_(kept)


@pytest.mark.parametrize("format", ENCODED)
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.slow
def test_moving_encoded_state_keeps_its_bits(ranks, world, format):
    def script():
        run = build(format, 1)
        for step, move in enumerate((move_out_and_back, move_data, set_aside, refill), 1):
            move(run[1])
            train(*run, [step])
        assert_identical(snapshot(*run), snapshot(*build(format, 5)))

    ranks(world).run(script)


@pytest.mark.parametrize("format", ENCODED)
@pytest.mark.parametrize("world", [1, 2])
def test_scaling_and_zeroing_encoded_state_act_on_its_values(ranks, world, format):
    def script():
        model, optimizer = build(format, 3)
        expected, entry = copy.deepcopy(optimizer.state_dict()["state"]), optimizer.state[model.large]
        entry["exp_avg"].mul_(0.5)
        entry["exp_avg_sq"] = entry["exp_avg_sq"] / 4
        optimizer.state[model.prime]["exp_avg"].to_local().zero_()
        expected[6]["exp_avg"] /= 2
        expected[6]["exp_avg_sq"] /= 4
        expected[0]["exp_avg"].zero_()
        assert_identical(optimizer.state_dict()["state"], expected)

    ranks(world).run(script)


def test_in_one_process_encoded_state_can_be_indexed():
    model, optimizer = build("8-bit", 3)
    expected, entry = optimizer.state_dict()["state"][5], optimizer.state[model.turned]
    assert_identical(dict(entry), expected)
    rows = entry["exp_avg"][:2]
    rows.zero_()
    entry["exp_avg"].T[5] = 0
    found = optimizer.state_dict()["state"][5]["exp_avg"]
    assert not found[:2].any() and not found[:, 5].any() and found[2:].any()
    train(model, optimizer, [3])
    assert torch.equal(rows, optimizer.state_dict()["state"][5]["exp_avg"][:2]) and rows.any()


def test_encoded_state_that_comes_back_to_the_device_is_encoded_at_once():
    model, optimizer = build("8-bit", 3)
    before, entry = optimizer.memory_report()["total"], optimizer.state[model.large]
    values = {key: entry[key].clone() for key in entry.keys() - {"step"}}
    entry.update({key: value.to("meta") for key, value in values.items()})
    assert optimizer.memory_report()["total"] <= before - 3 * model.large.numel()
    for key, value in values.items():
        entry[key] = value
    assert optimizer.memory_report()["total"] == before
    assert_identical(snapshot(model, optimizer), snapshot(*build("8-bit", 3)))
