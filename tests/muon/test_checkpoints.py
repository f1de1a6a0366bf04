"""Muon's state resumes on any number of ranks, and moves to and from torch's."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from fused_dist_adam import AdamW, Muon, MuonAdamW
from tests.harness import new_model, rank

from .harness import (
    ADAM,
    MUON,
    ROUNDING,
    SHARED,
    SMALL_BUCKETS,
    Net,
    Ours,
    Torchs,
    assert_identical,
    assert_near,
    assert_same_training,
    descend,
    matrices,
    new_params,
    train,
)

SHAPES = [(24, 24), (51, 24), (3, 5)]


def steps(run, indices):
    descend(run.optimizer, list(run.model.parameters()), indices)
    return run


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "dcp"])
@pytest.mark.slow
def test_state_saved_on_four_ranks_resumes_bitwise_on_two_and_on_one(ranks, tmp_path, sharded):
    def outcome(run):
        return run.weights(), run.momenta()

    def save():
        run = steps(Ours(torch.bfloat16, distributed_size=2), range(2))
        saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict(sharded=sharded)}
        if sharded:
            dcp.save(saved, checkpoint_id=tmp_path)
        elif rank() == 0:
            torch.save(saved, tmp_path / "whole.pt")
        return outcome(steps(run, [2]))

    def resume():
        run = Ours(torch.bfloat16, lr=1.0, ns_steps=1, bucket_cap_mb=None)
        if sharded:
            saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict(sharded=True)}
            dcp.load(saved, checkpoint_id=tmp_path)
        else:
            saved = torch.load(tmp_path / "whole.pt", weights_only=True)
        run.model.load_state_dict(saved["model"])
        run.optimizer.load_state_dict(saved["optimizer"])
        return outcome(steps(run, [2]))

    expected = ranks(4).run(save)[0]
    for world in 2, 1:
        weights, momenta = ranks(world).run(resume)[0]
        assert_identical(momenta, expected[1])
        torch.testing.assert_close(weights, expected[0], rtol=0, atol=2e-3)  # another batch may round otherwise


def test_a_run_moves_from_torchs_muon_to_ours_and_back(ranks):
    def script():
        theirs, params = new_params(SHAPES), new_params(SHAPES)
        settings = {"lr": 0.01, "momentum": 0.8, "ns_steps": 4}
        descend(torch.optim.Muon(theirs, **settings), theirs, range(3))
        optimizer = torch.optim.Muon(params, **settings)
        descend(optimizer, params, [0])
        for step, kind in (1, lambda params: Muon(params, **SMALL_BUCKETS)), (2, torch.optim.Muon):
            saved, params = optimizer.state_dict(), copy.deepcopy(params)
            optimizer = kind(params)
            optimizer.load_state_dict(saved)
            descend(optimizer, params, [step])
        assert_near(params, theirs, ROUNDING, new_params(SHAPES))

    ranks(2).run(script)


@pytest.mark.slow
def test_the_states_of_torchs_two_optimizers_join_as_the_docs_say(ranks):
    def script():
        theirs, ours = train(Torchs(), range(2)), Ours()
        ours.model.load_state_dict(theirs.model.state_dict())
        twins = dict(zip(theirs.model.parameters(), ours.model.parameters(), strict=True))
        for old in theirs.optimizers:
            for param, entry in old.state.items():
                with ours.optimizer.full_state(twins[param]) as state:
                    state.update(entry)
        assert_same_training(train(ours, [2]), train(theirs, [2]))

    ranks(2).run(script)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.slow
def test_torchs_checkpoint_helpers(ranks, flatten):
    def script():
        first, second, options = steps(Ours(), [0]), Ours(), StateDictOptions(flatten_optimizer_state_dict=flatten)
        saved = get_optimizer_state_dict(first.model, first.optimizer, options=options)
        second.model.load_state_dict(first.model.state_dict())
        set_optimizer_state_dict(second.model, second.optimizer, saved, options=options)
        assert_identical(steps(second, [1]).weights(), steps(first, [1]).weights())

    ranks(2).run(script)


def test_full_state_edits_the_momentum_and_state_norms_measures_it(ranks):
    def script():
        run = train(Ours(), [0])
        matrix = matrices(run.model)[1]
        with run.optimizer.full_state(matrix) as state:
            state["momentum_buffer"].fill_(0.5)
        assert run.optimizer.state_norms()[matrix] == {"momentum_buffer": pytest.approx(0.5 * matrix.numel() ** 0.5)}

    ranks(3).run(script)


def test_a_pickle_names_the_public_class_and_goes_on():
    model = new_model(Net)
    optimizer = MuonAdamW(model, **SHARED | MUON | ADAM)
    descend(optimizer, list(model.parameters()), [0])
    data = pickle.dumps((model, optimizer))
    assert b"optim.muon" not in data
    other, restored = pickle.loads(data)
    restored.add_param_group({"params": [("late", *new_params([(4, 4)]))], "use_muon": True})
    descend(optimizer, list(model.parameters()), [1])
    descend(restored, list(other.parameters()), [1])
    assert_identical(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        (torch.optim.AdamW, Muon, "has no 'momentum_buffer'"),
        (AdamW, Muon, "has no 'momentum_buffer'"),
        (lambda params: torch.optim.SGD(params, momentum=0.9), Muon, "another kind of optimizer"),
        (Muon, AdamW, "another update rule"),
        (torch.optim.Muon, AdamW, "another kind of optimizer"),
    ],
)
def test_another_optimizers_checkpoint_is_refused(saver, loader, message):
    descend(optimizer := saver(params := new_params(SHAPES)), params, [0])
    with pytest.raises(ValueError, match=message):
        loader(new_params(SHAPES)).load_state_dict(optimizer.state_dict())


def test_a_checkpoint_whose_splits_do_not_fit_changes_nothing(ranks):
    def script():
        optimizer = Muon(new_params(SHAPES))
        saved = optimizer.state_dict()
        saved["param_groups"][0] |= {"row_splits": 2, "lr": 1.0}
        with pytest.raises(ValueError, match="row_splits=2 does not divide the 51 rows"):
            optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["lr"] == 1e-3
        dist.barrier()

    ranks(2).run(script)
