"""A checkpoint opens under any layout and master-weight mode."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from fused_dist_adam import DistributedFusedAdam
from fused_dist_adam.kernels.precision import split_master
from tests.checkpoint.harness import (
    assert_identical,
    build,
    load_sharded,
    save_sharded,
    snapshot,
    train,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def from_four(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")

    def save():
        model, optimizer = trained("mixed", distributed_size=2, named=True)
        save_sharded(model, optimizer, folder)
        return snapshot(model, optimizer)

    copies = ranks(4).run(save)
    assert_identical(copies, [copies[0]] * 4)
    return copies[0], folder


def reopen(saved, folder, **options):
    model, optimizer = build("mixed", seed=1, named=True, **options)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_identical(snapshot(model, optimizer), saved)
    model, optimizer = build("mixed", seed=1, named=True, **options)
    load_sharded(model, optimizer, folder)
    assert_identical(snapshot(model, optimizer), saved)


def test_the_gathered_state_is_that_of_one_process(from_four):
    assert_identical(from_four[0], snapshot(*trained("mixed", named=True)))


@pytest.mark.parametrize(("size", "options"), [(3, {"bucket_cap_mb": 0.003}), (4, {}), (4, {"distributed_size": 1})])
def test_saved_on_four_ranks_it_loads_on_others(ranks, from_four, size, options):
    ranks(size).run(reopen, *from_four, **options)


def test_saved_on_four_ranks_it_loads_in_one_process(from_four):
    reopen(*from_four)


def test_replicas_write_each_element_once_under_its_name(from_four):
    saved, folder = from_four
    metadata = dcp.FileSystemReader(folder).read_metadata()
    for name, weight in saved["model"].items():
        key = f"optimizer.state.{name}.exp_avg"
        chunks = metadata.state_dict_metadata[key].chunks
        assert sum(chunk.sizes.numel() for chunk in chunks) == weight.numel()
        assert sum(index.fqn == key for index in metadata.storage_data) == len(chunks)


def test_a_sharded_checkpoint_converts_to_one_file(from_four, tmp_path):
    saved, folder = from_four
    dcp_to_torch_save(folder, tmp_path / "one.pt")
    model, optimizer = build("mixed", named=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(torch.load(tmp_path / "one.pt", weights_only=True)["optimizer"])
    assert_identical(snapshot(model, optimizer), saved)


def test_parameters_in_another_order_are_found_by_name(from_four):
    saved, folder = from_four
    for sharded in (False, True):
        model, _ = build("mixed")
        optimizer = DistributedFusedAdam(list(model.named_parameters())[::-1], amsgrad=True)
        load_sharded(model, optimizer, folder) if sharded else optimizer.load_state_dict(saved["optimizer"])
        for index, param in enumerate(model.parameters()):
            assert torch.equal(optimizer.state[param]["exp_avg"], saved["optimizer"]["state"][index]["exp_avg"])


@pytest.mark.slow
def test_master_weight_modes_read_each_other(ranks, tmp_path):
    def script():
        modes = ("remainders", "bf16 with a copy", "bf16 alone")
        for source in modes:
            model, optimizer = trained(source)
            saved = snapshot(model, optimizer)
            save_sharded(model, optimizer, tmp_path / source)
            for target in sorted(set(modes) - {source}):
                expected = copy.deepcopy(saved)
                for entry, weight in zip(expected["optimizer"]["state"].values(), saved["model"].values(), strict=True):
                    entry.setdefault("master_param", weight.float())
                    if target == "bf16 alone":
                        del entry["master_param"]
                for sharded in (False, True):
                    model, optimizer = build(target, seed=1)
                    if sharded:
                        load_sharded(model, optimizer, tmp_path / source)
                    else:
                        model.load_state_dict(saved["model"])
                        optimizer.load_state_dict(saved["optimizer"])
                    assert_identical(snapshot(model, optimizer), expected, f"{source} to {target}")

    ranks(2).run(script)


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("rounding", ["to even", "away from zero"])
def test_masters_halfway_between_two_bf16_values_load_as_remainders(ranks, rounding, weights_first):
    def script():
        highs = torch.arange(0x3F00, 0x4000, dtype=torch.int32)
        masters = ((highs << 16) | 0x8000).view(torch.float32)
        masters = torch.cat([masters, -masters])
        weights = masters.bfloat16() if rounding == "to even" else split_master(masters)[0]
        param = nn.Parameter(torch.zeros_like(weights))
        optimizer = DistributedFusedAdam([param], lr=0.0)
        saved = optimizer.state_dict()
        saved["state"][0]["master_param"] = masters
        loads = [lambda: param.data.copy_(weights), lambda: optimizer.load_state_dict(saved)]
        for load in loads if weights_first else loads[::-1]:
            load()
        assert torch.equal(optimizer.state_dict()["state"][0]["master_param"], masters)
        param.sum().backward()
        optimizer.step()
        stepped = optimizer.state_dict()["state"][0]["master_param"]
        assert (stepped.view(torch.int32) - masters.view(torch.int32)).abs().max() <= (rounding == "to even")
        assert torch.equal(param, weights)

    ranks(2).run(script)


def test_scaled_state_loads_into_another_layout_within_its_rounding(ranks):
    saved = snapshot(*trained("scaled state"))

    def script():
        model, optimizer = build("scaled state")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"], rtol=2**-11, atol=0)

    ranks(3).run(script)


def test_a_three_element_model_and_a_one_element_group_on_four_ranks(ranks, tmp_path):
    def script():
        def make():
            model = nn.Linear(2, 1)
            return model, DistributedFusedAdam([{"params": [model.weight]}, {"params": [model.bias]}])

        model, optimizer = make()
        for _ in range(2):
            model(torch.ones(2)).backward()
            optimizer.step()
        saved = snapshot(model, optimizer)
        save_sharded(model, optimizer, tmp_path)
        model, optimizer = make()
        load_sharded(model, optimizer, tmp_path)
        assert_identical(snapshot(model, optimizer), saved)
        return [float(entry["step"]) for entry in optimizer.state.values()]

    assert ranks(4).run(script) == [[2, 2]] * 4


def test_an_optimizer_on_ranks_one_and_three_never_needs_the_others(ranks, tmp_path):
    expected = snapshot(*trained())

    def script():
        group = dist.new_group([1, 3])
        if dist.get_rank() not in (1, 3):
            return
        model, optimizer = trained(process_group=group)
        assert_identical(snapshot(model, optimizer), expected)
        dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path, process_group=group)
        train(model, optimizer, [3])
        state = optimizer.state_dict(sharded=True)
        dcp.load(state, checkpoint_id=tmp_path, process_group=group)
        optimizer.load_state_dict(state)
        optimizer.consolidate_state_dict(to=1)
        if dist.get_rank() == 3:
            assert_identical(optimizer.state_dict(), expected["optimizer"])

    ranks(4).run(script)
