"""Each expert resumes with its own state. The reference is one process that trains all experts with torch's AdamW."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor, Shard

from fused_dist_adam import AdamW, AdamW8bit
from tests.checkpoint.harness import assert_identical, on_all
from tests.experts.test_training import mesh_of
from tests.harness import HYPER, TINY_BUCKETS, rank, world


def new_expert(index, dtype, width=9, more_rows=3):
    generator = torch.Generator().manual_seed(index)
    shapes = {"weight": (40 + more_rows * index, width), "scale": (), "bias": (5,)}
    return nn.ParameterDict({key: torch.randn(shape, generator=generator).to(dtype) for key, shape in shapes.items()})


class Model(nn.Module):
    """It holds the experts `indices` of two. With `global_names`, they are named after their index."""

    def __init__(self, indices, global_names=False, dtype=torch.float32, more_rows=3):
        super().__init__()
        self.indices, self.dense = indices, nn.Parameter(torch.ones(30, 11, dtype=dtype))
        names = indices if global_names else range(len(indices))
        experts = (new_expert(index, dtype, more_rows=more_rows) for index in indices)
        self.experts = nn.ModuleDict(dict(zip(map(str, names), experts, strict=True)))

    def forward(self, step):
        """All means over ranks are exact. Expert 1 is idle in step 1."""
        loss = pull(self.dense, step)
        for index, expert in zip(self.indices, self.experts.values(), strict=True):
            if (index, step) != (1, 1):
                loss = loss + sum(pull(param, 10 * step + index) for param in expert.values()) / len(self.indices)
        return loss


def pull(param, seed):
    return (param * torch.randint(1, 9, param.shape, generator=torch.Generator().manual_seed(seed)) / 16).sum()


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def build(names="local", kind=AdamW, dtype=torch.float32, more_rows=3, **options):
    model = Model([rank() % 2], names == "global", dtype, more_rows)
    named = list(model.named_parameters())
    params = [param for _, param in named] if names is None else named
    group = mesh_of(world() // 2, 2).get_group("dp")
    groups = [{"params": params[:1]}, {"params": params[1:], "process_group": group}]
    return model, kind(groups, **HYPER | TINY_BUCKETS | options, model=model)


def reference(steps):
    model = Model([0, 1])
    return train(model, torch.optim.AdamW(model.parameters(), **HYPER), range(steps))


def assert_follows_reference(model, optimizer, steps):
    whole, theirs = reference(steps)
    expected = [whole.dense, *whole.experts[str(rank() % 2)].values()]
    for ours, other in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(ours, other)
        with optimizer.full_state(ours) as state:
            torch.testing.assert_close(state, theirs.state[other])


def test_the_whole_form_joins_the_experts_and_has_a_step_count_for_each(ranks):
    def script():
        model, optimizer = build()
        optimizer.load_state_dict(optimizer.state_dict())  # as Accelerate does
        train(model, optimizer, range(3))
        saved, (whole, theirs), norms = optimizer.state_dict(), reference(3), optimizer.state_norms()
        assert not any("process_group" in group for group in saved["param_groups"])
        for row, (key, param) in enumerate(model.experts["0"].items(), 1):
            entries = [theirs.state[expert[key]] for expert in whole.experts.values()]
            joined = {item: torch.cat([torch.atleast_1d(each[item]) for each in entries]) for item in entries[0]}
            torch.testing.assert_close(saved["state"][row], joined)
            torch.testing.assert_close(norms[param]["exp_avg"], joined["exp_avg"].norm())
        torch.testing.assert_close(norms[model.dense]["exp_avg"], theirs.state[whole.dense]["exp_avg"].norm())
        optimizer.consolidate_state_dict(to=3)
        if rank() == 3:
            assert_identical(optimizer.state_dict(), saved)
        with optimizer.full_state(weight := model.experts["0"]["weight"]) as state:
            state["exp_avg"][:2] *= 1 - rank() % 2
        saved = copy.deepcopy(saved)
        saved["state"][3]["exp_avg"][40:42] = 0
        assert_identical(optimizer.state_dict(), saved)
        with pytest.raises(ValueError, match="different edits"), optimizer.full_state(weight) as state:
            state["exp_avg"] += rank() == 3

    ranks(4).run(script)


def test_one_ranks_edit_of_a_loaded_dict_raises_on_all(ranks):
    def script():
        model, optimizer = train(*build(), range(2))
        optimizer.load_state_dict(saved := optimizer.state_dict())
        if rank() == 1:
            saved["state"][0]["exp_avg"].zero_()
        with pytest.raises(RuntimeError, match=r"is a copy.*load_state_dict"):
            train(model, optimizer, [2])

    ranks(4).run(script, timeout=40)


@pytest.mark.parametrize("names", [None, "local", "global"])
def test_each_expert_resumes_on_fewer_replicas(ranks, tmp_path, names):
    def begin():
        model, optimizer = train(*build(names, sharded_checkpoints=True), range(3))
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path / "sharded")
        dcp.async_save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / "helper").result()
        return on_all(optimizer.state_dict(sharded=False)), model.state_dict()

    def resume(saved):
        for form in ("whole", "sharded", "helper"):
            model, optimizer = build(names, lr=1.0, sharded_checkpoints=True)
            model.load_state_dict(saved[rank()][1])
            if form == "helper":
                dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / form)
                set_optimizer_state_dict(model, optimizer, state)
            elif form == "sharded":
                dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path / form)
                optimizer.load_state_dict(state)
            else:
                optimizer.load_state_dict(saved[0][0])
            assert_follows_reference(*train(model, optimizer, [3]), 4)

    ranks(2).run(resume, ranks(4).run(begin))


@pytest.mark.slow
def test_experts_with_8_bit_state_and_master_weights_resume_bitwise(ranks, tmp_path):
    def script():
        first, *others = runs = [build(kind=AdamW8bit, dtype=torch.bfloat16) for _ in range(3)]
        train(*first, range(3))
        dcp.save(first[1].state_dict(sharded=True), checkpoint_id=tmp_path)
        dcp.load(state := others[0][1].state_dict(sharded=True), checkpoint_id=tmp_path)
        for (model, optimizer), saved in zip(others, (state, first[1].state_dict()), strict=True):
            model.load_state_dict(first[0].state_dict())
            optimizer.load_state_dict(saved)
        results = [(model.state_dict(), optimizer.state_dict()) for model, optimizer in (train(*r, [3]) for r in runs)]
        assert_identical(results[1:], [results[0]] * 2)

    ranks(4).run(script)


@pytest.mark.slow
def test_each_ranks_own_file_of_torchs_adamw_loads_and_rank_0s_on_all_does_not(ranks):
    def script():
        whole, theirs = reference(1)
        model, optimizer = build(None)

        def file_of(index, keys=("bias", "scale", "weight")):
            expert = whole.experts[str(index)]
            saved = torch.optim.AdamW([{"params": [whole.dense]}, {"params": [expert[key] for key in keys]}], **HYPER)
            saved.state = {param: theirs.state[param] for group in saved.param_groups for param in group["params"]}
            return saved.state_dict()

        assert list(model.experts["0"]) == ["bias", "scale", "weight"]
        for ours, other in zip(
            model.parameters(), [whole.dense, *whole.experts[str(rank() % 2)].values()], strict=True
        ):
            ours.data.copy_(other)
        optimizer.load_state_dict(file_of(rank() % 2))
        assert_follows_reference(*train(model, optimizer, [1, 2]), 3)
        groups = [{"params": [model.dense]}, {"params": [model.experts["0"]["bias"]]}]
        optimizer = AdamW(groups, model=model, also_reduce=())
        with pytest.raises(ValueError, match="were given the same state"):
            optimizer.load_state_dict(saved := file_of(0, ["bias"]))
        with pytest.raises(ValueError, match="were given different state"):
            optimizer.load_state_dict(file_of(rank() // 2, ["bias"]))
        saved["state"][1] = {key: value.repeat(2) for key, value in saved["state"][1].items()}
        optimizer.load_state_dict(saved)
        assert_identical(optimizer.state_dict()["state"][1], saved["state"][1])

    ranks(4).run(script)


def test_experts_that_cannot_be_joined_need_names_of_their_own(ranks, tmp_path):
    def start(name):
        param = nn.Parameter(torch.ones(3, 4 + rank()))
        optimizer = AdamW([{"params": [(name, param)], "process_group": dist.new_subgroups(1)[0]}])
        optimizer.load_state_dict(optimizer.state_dict())
        return param, optimizer

    def script():
        for name in ("expert", f"expert{rank()}"):
            param, optimizer = start(name)
            pull(param, rank()).backward()
            optimizer.step()
            for sharded in (False, True) if name == "expert" else ():
                with pytest.raises(ValueError, match=r"cannot hold them all.*a name of its own"):
                    optimizer.state_dict(sharded=sharded)
        dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
        other, resumed = start(name)
        dcp.load(state := resumed.state_dict(sharded=True), checkpoint_id=tmp_path)
        resumed.load_state_dict(state)
        assert_identical(dict(resumed.state[other]), dict(optimizer.state[param]))

    ranks(2).run(script)


@pytest.mark.slow
def test_dtensor_experts_resume_on_another_mesh(ranks, tmp_path):
    def start(expert_ranks):
        mesh, whole = mesh_of(world() // expert_ranks, expert_ranks), torch.ones(5, 7, 11)
        own = whole.chunk(expert_ranks)[mesh["ep"].get_local_rank()].clone()
        experts = DTensor.from_local(own, mesh["ep"], [Shard(0)], shape=whole.shape, stride=whole.stride())
        params = [nn.Parameter(torch.ones(30, 11)), nn.Parameter(experts)]
        return params, AdamW(params, **HYPER | TINY_BUCKETS, device_mesh=mesh)

    def begin():
        (dense, experts), optimizer = start(2)
        (pull(dense, 0) + pull(experts.to_local(), rank() % 2)).backward()
        optimizer.step()
        dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
        saved, norms = optimizer.state_dict(), optimizer.state_norms()
        parts = [nn.Parameter(torch.ones(rows, 7, 11)) for rows in (3, 2)]
        gradient = torch.cat([torch.autograd.grad(pull(part, seed), part)[0] for seed, part in enumerate(parts)])
        torch.testing.assert_close(saved["state"][1]["exp_avg"], 0.1 * gradient / 2)
        torch.testing.assert_close(norms[experts]["exp_avg"], saved["state"][1]["exp_avg"].norm())
        with optimizer.full_state(experts) as state:
            assert_identical(state, saved["state"][1])
        optimizer.consolidate_state_dict(to=1)
        if rank() == 1:
            assert_identical(optimizer.state_dict(), saved)
        if rank() % 2:  # as if these experts had been idle
            optimizer.state[experts]["step"].zero_()
        with pytest.raises(dcp.CheckpointException, match=r"different numbers of steps.*to torch\.save"):
            dcp.save(optimizer.state_dict(sharded=True), checkpoint_id=tmp_path / "uneven")
        optimizer.load_state_dict(saved | {"state": saved["state"] | {1: saved["state"][1] | {"step": steps}}})
        torch.save(optimizer.state_dict(sharded=False), tmp_path / f"{rank()}.pt")
        _, resumed = start(2)
        resumed.load_state_dict(torch.load(tmp_path / f"{rank()}.pt"))
        assert_identical(resumed.state_dict()["state"][1]["step"], steps)
        return saved

    def resume(saved):
        _, optimizer = start(world())
        dcp.load(state := optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
        optimizer.load_state_dict(state)
        assert_identical(optimizer.state_dict(), saved)

    steps = torch.tensor([1.0, 0.0])
    ranks(2).run(resume, ranks(4).run(begin)[0])


@pytest.mark.parametrize("advice", ["names", "keys"])
@pytest.mark.slow
def test_saving_the_models_experts_under_one_name_raises_and_the_advice_works(ranks, tmp_path, advice):
    def script():
        model, _optimizer = train(*build(), range(1))
        with pytest.raises(dcp.CheckpointException, match=r"different values under the key 'model\.experts\.0"):
            dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "lost")
        names, key = ("global", "model") if advice == "names" else ("local", f"model{rank() % 2}")
        (model, _), (resumed, _) = train(*build(names), range(1)), build(names)
        dcp.save({key: model.state_dict()}, checkpoint_id=tmp_path / "whole")
        dcp.load({key: resumed.state_dict()}, checkpoint_id=tmp_path / "whole")
        assert_identical(resumed.state_dict(), model.state_dict())

    ranks(4).run(script)


@pytest.mark.parametrize("advice", ["a file for each part", "copies"])
def test_one_ranks_experts_beside_the_state_of_all_raise_and_the_advice_works(ranks, tmp_path, advice):
    def script():
        model, optimizer = train(*build(more_rows=0), range(3))
        saved = optimizer.state_dict()
        if rank() < 2:
            torch.save(model.state_dict(), tmp_path / f"model{rank()}.pt")
        dist.barrier()
        model, optimizer = build(more_rows=0)
        optimizer.load_state_dict(saved)
        model.load_state_dict(torch.load(tmp_path / "model0.pt"))
        with pytest.raises(RuntimeError, match="all ranks now have the same"):
            train(model, optimizer, [3])
        optimizer.zero_grad()
        if advice == "copies":
            optimizer.param_groups[1]["fused_dist_adam_experts_differ"] = False
            train(model, optimizer, [3])
            assert optimizer.state[model.dense]["step"] == 4
        else:
            model.load_state_dict(torch.load(tmp_path / f"model{rank() % 2}.pt"))
            train(model, optimizer, [3])
            whole = Model([0, 1], more_rows=0)
            train(whole, torch.optim.AdamW(whole.parameters(), **HYPER), range(4))
            torch.testing.assert_close(model.experts["0"].state_dict(), whole.experts[str(rank() % 2)].state_dict())

    ranks(4).run(script)


def test_experts_that_were_still_equal_at_the_save_resume(ranks):
    def script():
        model, optimizer = build(more_rows=0, lr=0.0)
        model.experts["0"].load_state_dict(new_expert(0, torch.float32).state_dict())
        keys = [set(group) for group in optimizer.param_groups]
        saved = train(model, optimizer, range(3))[1].state_dict()
        assert [set(group) for group in saved["param_groups"]] == keys
        optimizer.load_state_dict(saved)
        optimizer.param_groups[1]["lr"] = 0.1
        return train(model, optimizer, [3])[0].experts["0"]["bias"]

    assert not torch.equal(*ranks(4).run(script)[:2])
