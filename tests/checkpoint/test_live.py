"""`full_state` and `state_norms`."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fused_dist_adam import AdamW
from tests.checkpoint import test_tensor_parallel as parallel
from tests.checkpoint.harness import Odd, assert_identical, snapshot, train, trained
from tests.harness import HYPER, rank, world


def edit(state):
    if state["exp_avg"].ndim:
        state["exp_avg"][1::2] = 0
    state["exp_avg_sq"] = state["exp_avg_sq"].contiguous() * 4
    state["step"] = torch.tensor(7.0)


def stored_bits(optimizer):
    entries = optimizer.state.values()
    return [(value if key == "step" else value.to_local()).clone() for entry in entries for key, value in entry.items()]


def assert_shows(optimizer, params, expected):
    """`expected` has an entry of a checkpoint for each parameter."""
    norms = optimizer.state_norms()
    for param, entry in zip(params, expected.values(), strict=True):
        entry = {key: value for key, value in entry.items() if key != "master_param"}
        with optimizer.full_state(param) as state:
            assert_identical(state, entry)
        wanted = {key: value.double().norm() for key, value in entry.items() if key != "step"}
        torch.testing.assert_close(norms[param], wanted, check_dtype=False)


def edits_match_torch(**options):
    model, optimizer = trained(amsgrad=True, **options)
    reference = Odd()
    theirs = torch.optim.AdamW(reference.parameters(), **HYPER, amsgrad=True)
    train(reference, theirs, range(3))
    norms = optimizer.state_norms(reversed(list(model.parameters())) if rank() else None)
    for param, other in zip(model.parameters(), reference.parameters(), strict=True):
        expected = theirs.state[other]
        torch.testing.assert_close(norms[param], {key: expected[key].norm() for key in expected if key != "step"})
        with optimizer.full_state(param) as state:
            torch.testing.assert_close(state, expected)
            edit(state)
        edit(expected)
    train(model, optimizer, [3, 4])
    train(reference, theirs, [3, 4])
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"])


def test_edits_match_torch_in_one_process():
    edits_match_torch()


@pytest.mark.parametrize(("size", "shards"), [(2, 1), (2, 2), (4, 2)])
@pytest.mark.slow
def test_edits_match_torch(ranks, size, shards):
    ranks(size).run(edits_match_torch, distributed_size=shards)


@pytest.mark.parametrize("precision", ["remainders", "fp64", "bf16 state", "scaled state"])
def test_every_format_is_read_without_a_change_and_takes_edits(ranks, precision):
    def script():
        model, optimizer = trained(precision)
        before, expected = stored_bits(optimizer), copy.deepcopy(optimizer.state_dict()["state"])
        assert_shows(optimizer, model.parameters(), expected)
        assert_identical(stored_bits(optimizer), before)
        for param, entry in zip(model.parameters(), expected.values(), strict=True):
            with optimizer.full_state(param) as state:
                edit(state)
            edit(entry)
        assert_identical(optimizer.state_dict()["state"], expected)

    script()
    ranks(2).run(script)


def test_dtensors_are_whole(ranks):
    def script(expected):
        mesh = parallel.mesh_of(2)
        model, optimizer = parallel.build(mesh)
        parallel.train(model, optimizer, range(2), mesh)
        assert_shows(optimizer, model, expected)
        for param, entry in zip(model, expected.values(), strict=True):
            with optimizer.full_state(param) as state:
                edit(state)
            edit(entry)
        for param in (model[1], model[3]):
            with pytest.raises(ValueError, match="different edits"), optimizer.full_state(param) as state:
                state["exp_avg"] += mesh["tp"].get_local_rank()
        assert_identical(optimizer.state_dict()["state"], expected)

    ranks(4).run(script, parallel.reference(2)[1]["state"])


def test_an_edit_of_a_new_or_frozen_parameter_is_saved(ranks):
    def script():
        model = Odd()
        model.cube.requires_grad_(False)
        optimizer = AdamW(model.parameters())
        with optimizer.full_state(model.cube) as state:
            assert state["step"] == 0 and not state["exp_avg"].any()
        assert optimizer.state_norms(model.cube)[model.cube]["exp_avg"] == 0 and model.cube not in optimizer.state
        for row, param in enumerate((model.prime, model.cube)):
            with optimizer.full_state(param) as state:
                state["exp_avg"].view(-1)[0] = 1  # in the part of one rank only
            assert optimizer.state_dict()["state"][row]["exp_avg"].sum() == 1
            optimizer.consolidate_state_dict()

    ranks(2).run(script)


BAD_EDITS = [
    (lambda state: state.update(exp_avg=torch.zeros(31, 37)), r"'exp_avg' of parameter 'large' must .* \[37, 31\]"),
    (lambda state: state.update(exp_avg=0), "must stay a plain, dense tensor"),
    (lambda state: state["exp_avg_sq"][0, 0].fill_(-1), "'exp_avg_sq' of parameter 'large' has negative"),
    (lambda state: state.pop("exp_avg"), "must keep the keys"),
    (lambda state: state.update(exp_avg_sqr=0), "must keep the keys"),
    (lambda state: state.update(step=-1), "'step' of parameter 'large' is -1"),
]


def refuses_each_mistake():
    model, optimizer = trained(named=True)
    before, is_last = snapshot(model, optimizer), rank() == world() - 1
    for mistake, message in BAD_EDITS:
        with pytest.raises(ValueError, match=message), optimizer.full_state(model.large) as state:
            state["exp_avg"].zero_()
            if is_last:
                mistake(state)
    error = pytest.raises(KeyError) if is_last else pytest.raises(RuntimeError, match="rank 1 raised KeyError")
    with error, optimizer.full_state(model.large) as state:
        state["exp_avg"].zero_()
        state["typo" if is_last else "step"]
    with pytest.raises(ValueError, match="not among"), optimizer.full_state(torch.ones(1) if is_last else model.large):
        pass
    if world() > 1:
        with pytest.raises(ValueError, match="different edits"), optimizer.full_state(model.large) as state:
            state["exp_avg"] *= rank()
        with pytest.raises(ValueError, match="different parameters"):
            optimizer.state_norms(model.cube if is_last else model.large)
    assert_identical(snapshot(model, optimizer), before)
    with pytest.raises(RuntimeError, match="changed inside full_state"), optimizer.full_state(model.large) as state:
        state["exp_avg"].zero_()
        train(model, optimizer, [3])


def test_a_mistake_raises_on_all_ranks_and_changes_nothing(ranks):
    refuses_each_mistake()
    ranks(2).run(refuses_each_mistake)


def test_a_call_on_one_rank_alone_gives_up(ranks):
    def script():
        model, optimizer = trained(checkpoint_timeout=timedelta(seconds=0.2))
        if rank() == 0:
            with pytest.raises(RuntimeError, match=r"did not call optimizer.state_norms\(\)"):
                optimizer.state_norms()
            with (
                pytest.raises(RuntimeError, match=r"did not call optimizer.full_state"),
                optimizer.full_state(model.cube),
            ):
                pass
        dist.barrier()
        train(model, optimizer, [3])

    ranks(2).run(script)
