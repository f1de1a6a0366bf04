"""Weights, gradients and state whose memory a script moves, resizes or replaces, on all ranks or on one."""

import io
import weakref
from collections import defaultdict
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import fused_dist_adam
from tests.harness import Ours, attached, batch, compare, new_model, rank, train

MOMENTS = ("exp_avg", "exp_avg_sq")

pytestmark = pytest.mark.slow


def moments(run):
    return [run.optimizer.state[param][key] for param in run.model.parameters() for key in MOMENTS]


def free_and_refill(tensors):
    saved = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    decoys = [torch.full(values.shape, 7.0) for values in saved]  # they take the memory that was freed
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.untyped_storage().resize_(values.nbytes)
        tensor.copy_(values)
    return decoys


def clone_data(run):
    for entry in run.optimizer.state.values():
        for tensor in entry.values():
            tensor.data = tensor.data.clone()


def round_trip(run):
    for entry in run.optimizer.state.values():
        for key in entry:
            entry[key] = entry[key].to("cpu", torch.float64, copy=True)
        for key in entry:
            entry[key] = entry[key].float()


def clone_weights(run):
    for param in run.model.parameters():
        param.data = param.data.clone()


MOVES = {
    "resized": lambda run: free_and_refill(moments(run)),
    "data cloned": clone_data,
    "replaced": round_trip,
    "state shared": lambda run: [t.share_memory_() for e in run.optimizer.state.values() for t in e.values()] and None,
    "model shared": lambda run: run.model.share_memory() and None,
    "weights cloned": clone_weights,
}


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize(("world", "movers"), [(1, [0]), (2, [0, 1]), (2, [1])], ids=["alone", "all", "one rank"])
def test_training_goes_on_in_the_new_memory(check, name, world, movers):
    def script(run):
        norms, held = train(run, 2), None
        for _ in range(2):
            decoys = MOVES[name](run) if rank() in movers else None
            held = held or moments(run)
            norms += train(run, 2)
            assert all(bool((decoy == 7).all()) for decoy in decoys or ())
            (moments(run) if name == "replaced" else held)[2].zero_()  # a later edit must not be lost
        return norms + train(run, 1)

    check(script, world=world)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("options", [{}, {"capturable": True}], ids=str)
def test_entries_that_are_swapped(check, world, options):
    def script(run):
        train(run, 2)
        first, second, third = (run.optimizer.state[layer.weight] for layer in run.model.layers[:3])
        first["step"], second["step"] = second["step"].add_(3), first["step"]
        third["exp_avg"], third["exp_avg_sq"] = third["exp_avg_sq"], third["exp_avg"].abs_()
        return train(run, 2)

    check(script, world=world, **options)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("repeated", ["in one entry", "in two entries", "as a view", "step"])
def test_one_tensor_for_two_values_is_refused_and_the_advice_works(check, world, repeated):
    def script(run):
        train(run, 2)
        first, second = (run.optimizer.state[layer.weight] for layer in run.model.layers[:2])
        entry, key = (first, "exp_avg_sq") if repeated == "in one entry" else (second, "exp_avg")
        source, key = ("step", "step") if repeated == "step" else ("exp_avg", key)
        first[source] = torch.ones(() if repeated == "step" else (13, 13))
        entry[key] = first[source][:] if repeated == "as a view" else first[source]
        run.backward(run.model(batch(2)))
        if hasattr(run.optimizer, "no_sync"):
            with pytest.raises(RuntimeError, match=r"would update it twice.* clone\(\)"):
                run.optimizer.step()
        entry[key] = entry[key].clone()
        run.optimizer.step()
        run.optimizer.zero_grad()
        return train(run, 2)

    check(script, world=world)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("helper", ["by type", "pytree"])
def test_an_entry_that_a_helper_rebuilds_keeps_its_values(check, world, helper):
    def script(run):
        train(run, 2)
        for param, entry in list(run.optimizer.state.items()):
            if helper == "by type":  # as Accelerate's `send_to_device` and Lightning's `move_data_to_device` do
                run.optimizer.state[param] = type(entry)({key: 2 * value for key, value in entry.items()})
            else:
                run.optimizer.state[param] = tree_map_only(torch.Tensor, lambda value: 2 * value, entry)
        return train(run, 2)

    check(script, world=world)


@pytest.mark.parametrize("world", [1, 2])
def test_state_that_is_moved_to_the_host_is_freed_at_once(ranks, world):
    def script():
        run = compare(train)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in moments(run)]
        for entry in run.optimizer.state.values():
            for key in entry:
                entry[key] = entry[key].to("cpu", copy=True)
        assert not any(storage() is not None for storage in storages)
        assert run.optimizer.memory_report()["moments"] == 0

    ranks(world).run(script)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("what", ["state", "gradient"])
def test_a_step_on_freed_memory_is_refused_on_all_ranks(ranks, world, what):
    def script():
        run = compare(train, grad_mode="full")
        run.backward(run.model(batch(0)))
        weight = run.model.layers[1].weight
        tensor = run.optimizer.state[weight]["exp_avg"] if what == "state" else weight.grad
        before, values = weight.detach().clone(), tensor.clone()
        if rank() == 0:
            tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=r"parameter 2 .* has been freed"):
            run.optimizer.step()
        assert torch.equal(weight, before)
        tensor.untyped_storage().resize_(values.nbytes)
        tensor.copy_(values)
        run.optimizer.step()
        assert not torch.equal(weight, before)

    ranks(world).run(script)


def test_weights_that_are_freed_and_refilled_in_one_process():
    def script(run):
        norms = train(run, 2)
        decoys = free_and_refill([param.data for param in run.model.parameters()])
        norms += train(run, 2)
        return norms, decoys

    run = compare(script)
    run.backward(run.model(batch(0)))
    run.model.layers[0].bias.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        run.optimizer.step()


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_and_loading_while_an_ema_is_swapped_in(ranks, world, dtype):
    def script():
        results = []
        for swaps in (False, True):
            model = new_model().to(dtype)
            optimizer = fused_dist_adam.AdamW(model.parameters())
            ema = [torch.full_like(param, 3) for param in model.parameters()]
            for step in range(3):
                model(batch(step)).backward()
                optimizer.step()
                optimizer.zero_grad()
                trained = [param.data for param in model.parameters()]
                for param, data in zip(model.parameters(), ema if swaps else trained, strict=True):
                    param.data = data
                saved = optimizer.state_dict()
                optimizer.load_state_dict(saved)
                for param, data in zip(model.parameters(), trained, strict=True):
                    param.data = data
            assert all(bool((data == 3).all()) for data in ema)
            results.append((model.state_dict(), saved["state"] if world > 1 or dtype == torch.float32 else {}))
        torch.testing.assert_close(*results, rtol=0, atol=0)

    ranks(world).run(script)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_updates_the_tensor_that_was_swapped_in_and_leaves_the_other(check, world, overlap):
    def script(run):
        train(run, 1)
        weight = run.model.layers[1].weight
        aside, other = weight.data, weight.data * 2
        weight.data = other
        train(run, 2)
        seen = [aside.clone(), other.clone()]
        weight.data = aside
        train(run, 1)
        del aside
        train(run, 1)
        return seen, other

    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_") and world > 1:  # this torch cannot, and we say so
        with pytest.raises(pytest.fail.Exception, match="which a step would overwrite"):
            check(script, world=world)
    else:
        check(attached(script), world=world, overlap_param_sync=overlap)


def test_weights_in_shared_memory_stay_there(ranks):
    def script(run):
        train(run, 1)
        run.model.share_memory()
        train(run, 2)
        assert all(param.is_shared() for param in run.model.parameters())

    ranks(2).run(lambda: compare(script) and None)


@pytest.mark.parametrize("world", [1, 2])
def test_a_key_of_the_scripts_own_stays_in_the_state(check, world):
    def script(run):
        run.optimizer.state["samples"] = 30
        train(run, 1)
        run.optimizer.state[run.model.layers[0].bias].clear()
        train(run, 1)
        return run.optimizer.state["samples"]

    check(script, world=world)


def test_the_model_is_shared_while_it_has_gradients(check):
    def script(run):
        train(run, 1)
        run.backward(run.model(batch(0)))
        run.model.share_memory()
        return train(run)

    check(script)


def test_a_new_optimizer_is_saved_after_one_rank_has_moved_its_state(check):
    def script(run):
        if rank():
            round_trip(run)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        return train(run)

    check(script, checkpoint_timeout=timedelta(seconds=5))


def test_state_can_be_freed_after_it_was_read_whole(check):
    def script(run):
        norms = train(run)
        if isinstance(run, Ours):
            with run.optimizer.full_state(run.model.layers[0].weight):
                pass
        free_and_refill(moments(run))
        return norms + train(run)

    check(script)


def set_entries_aside(run):
    saved = {param: run.optimizer.state.pop(param) for param in run.model.parameters()}
    yield
    run.optimizer.state.update(saved)


def set_the_table_aside(run):
    saved, run.optimizer.state = run.optimizer.state, defaultdict(dict)
    yield
    run.optimizer.state = saved


def edit_an_entry_of_its_own(run):
    param = run.model.layers[0].weight
    run.optimizer.state[param] = entry = dict(run.optimizer.state[param])
    yield
    entry["exp_avg"] = torch.zeros_like(entry["exp_avg"])


def clear_a_table_of_its_own(run):
    run.optimizer.state = table = defaultdict(dict, run.optimizer.state)
    yield
    table.clear()


def edit_and_read_a_moment_of_its_own(run):
    param = run.model.layers[0].weight
    entry = run.optimizer.state[param]
    entry["exp_avg"] = whole = torch.ones_like(param)
    yield
    entry["exp_avg_sq"].add_(whole.square())
    whole.mul_(0.5)


def edit_a_count_of_its_own(run):
    run.optimizer.state[run.model.layers[0].weight]["step"] = step = torch.tensor(7.0)
    yield
    assert step == 8
    step.zero_()


@pytest.mark.parametrize(
    "habit",
    [
        set_entries_aside,
        set_the_table_aside,
        edit_an_entry_of_its_own,
        clear_a_table_of_its_own,
        edit_a_count_of_its_own,
        edit_and_read_a_moment_of_its_own,
    ],
)
@pytest.mark.parametrize(("world", "stays_put"), [(1, False), (2, False), (2, True)])
def test_what_the_script_holds_across_a_step_acts_as_in_torch(check, habit, world, stays_put):
    def script(run):
        norms = train(run)
        for _ in habit(run):
            norms += train(run, 1)
        return norms + train(run, 2)

    check(script, world, capturable=stays_put)


@pytest.mark.parametrize("fix", ["clone", "drop"])
def test_a_view_of_a_buffer_that_would_go_stale_is_refused_and_the_advice_works(check, fix):
    def script(run):
        train(run)
        state, buffer = run.optimizer.state[run.model.layers[0].weight], torch.ones(2, 13, 13)
        state["exp_avg"], state["exp_avg_sq"] = buffer
        run.backward(run.model(batch(0)))
        if isinstance(run.optimizer, fused_dist_adam.AdamW):
            held = buffer if rank() else None
            del buffer
            with pytest.raises(RuntimeError, match=r"Put a clone\(\)"):
                run.optimizer.step()
            if fix == "clone":
                state["exp_avg"], state["exp_avg_sq"] = (torch.ones(2, 13, 13)[0].clone() for _ in range(2))
            else:
                del held
        run.optimizer.step()
        run.optimizer.zero_grad()
        return train(run, 2)

    check(script, 2)


@pytest.mark.parametrize("how", ["data", "set_", "a step count"])
def test_other_ways_to_share_memory_that_would_go_stale_are_refused(ranks, how):
    def script():
        run = compare(train)
        state, held = run.optimizer.state[run.model.layers[0].weight], torch.ones(13, 13)
        if how == "data":
            state["exp_avg"].data = held
        elif how == "set_":
            state["exp_avg"].set_(held)
        else:
            state["step"] = held[0, 0]
        with pytest.raises(RuntimeError, match=r"Put a clone\(\)"):
            train(run, 1)

    ranks(2).run(script)


@pytest.mark.parametrize("source", ["numpy", "torch.load"])
def test_a_numpy_array_behind_the_state_is_refused_and_the_advice_works_but_a_loaded_tensor_is_taken(check, source):
    def script(run):
        train(run)
        state, array, file = run.optimizer.state[run.model.layers[0].weight], np.ones((13, 13), "f"), io.BytesIO()
        torch.save(torch.ones(13, 13), file)
        state["exp_avg"] = torch.from_numpy(array) if source == "numpy" else torch.load(io.BytesIO(file.getvalue()))
        run.backward(run.model(batch(0)))
        if isinstance(run.optimizer, fused_dist_adam.AdamW) and source == "numpy":
            with pytest.raises(RuntimeError, match=r"NumPy array.*Put a clone\(\)"):
                run.optimizer.step()
            state["exp_avg"] = torch.from_numpy(array).clone()
        run.optimizer.step()
        run.optimizer.zero_grad()
        return train(run, 2)

    check(script, 2)


@pytest.mark.parametrize("bucket_cap_mb", [1 / 1024, 1])
def test_whole_values_that_the_script_does_not_hold_are_taken(check, bucket_cap_mb):
    def script(run):
        train(run)
        for param in run.model.parameters():
            run.optimizer.state[param]["exp_avg"], run.optimizer.state[param]["exp_avg_sq"] = torch.ones(
                2, *param.shape
            )
            run.optimizer.state[param]["step"] = count = torch.tensor(5)
        norms = train(run, 1)
        count.zero_()
        return norms + train(run, 1)

    check(script, 2, bucket_cap_mb=bucket_cap_mb)
