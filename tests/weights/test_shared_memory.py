"""Weights whose memory something else uses when the optimizer is built, and layouts that change in place."""

import contextlib
import copy
import multiprocessing
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

from fused_dist_adam import AdamW
from fused_dist_adam._platform import cuda_graphs
from fused_dist_adam.state import placement
from tests.harness import Ours, Reference, assert_same_training, batch, compare, new_model, rank, train


def start(model, **options):
    """Our run of `model`, and the reference's run of a copy."""
    reference = Reference(copy.deepcopy(model), nn.Module.parameters, {})
    return Ours(model, nn.Module.parameters, options), reference


def train_both(ours, reference, steps=2):
    torch.testing.assert_close(train(ours, steps), train(reference, steps))
    assert_same_training(ours.model, ours.optimizer, reference.model, reference.optimizer)


def second_copies(run):
    """The bytes of weights that the report counts beyond the buckets."""
    buckets = run.optimizer._engine.domain.placement.buckets
    return run.optimizer.memory_report()["weights"] - sum(bucket.weights.nbytes for bucket in buckets)


@pytest.mark.parametrize("holders", [(0, 1), (1,)], ids=["all ranks", "one rank"])
def test_a_state_dict_from_before_the_optimizer_follows_training_and_costs_memory_only_while_held(ranks, mode, holders):
    def script():
        model = new_model()
        held = model.state_dict() if rank() in holders else {}
        ours, reference = start(model, grad_mode=mode)
        train_both(ours, reference)
        assert all(torch.equal(held[name], model.get_parameter(name)) for name in held)
        assert second_copies(ours) == sum(tensor.nbytes for tensor in held.values())
        del held
        train_both(ours, reference)
        assert second_copies(ours) == 0

    ranks(2).run(script)


def test_an_array_follows_its_weight_and_a_mapped_checkpoint_costs_no_copy(ranks, tmp_path):
    def script():
        model, file = new_model(), tmp_path / f"{rank()}.safetensors"
        save_file(model.state_dict(), file)
        model.load_state_dict(load_file(file), assign=True)
        array = model.layers[0].weight.detach().clone().numpy().copy()
        model.layers[0].weight = nn.Parameter(torch.from_numpy(array))
        ours, reference = start(model)
        train_both(ours, reference)
        assert array.tolist() == model.layers[0].weight.tolist()
        assert second_copies(ours) == array.nbytes

    ranks(2).run(script)


def test_an_actor_that_was_forked_before_the_optimizer_sees_the_updates(ranks):
    def script():
        model = new_model().share_memory()
        weight = model.layers[0].weight.detach().numpy()
        ours_end, actors_end = multiprocessing.Pipe()
        with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):
            actor = multiprocessing.get_context("fork").Process(
                target=lambda seen: actors_end.poll(60) and actors_end.send(seen.tolist()), args=[weight], daemon=True
            )
            actor.start()
        del weight
        train_both(*start(model))
        ours_end.send(None)
        assert ours_end.poll(60) and ours_end.recv() == model.layers[0].weight.tolist()
        actor.join(60)

    ranks(2).run(script)


def test_a_weight_that_was_sent_by_cuda_ipc_before_the_optimizer_stays_where_it_is(ranks):
    def script():
        weight = (model := new_model()).layers[0].weight
        address = weight.data_ptr()
        with contextlib.suppress(RuntimeError):  # what torch.multiprocessing calls; a CPU's storage refuses it
            weight.untyped_storage()._share_cuda_()
        ours, reference = start(model)
        train_both(ours, reference)
        assert weight.data_ptr() == address and second_copies(ours) == weight.nbytes

    ranks(2).run(script)


def test_torchs_cuda_graphs_are_known_from_their_capture_until_their_reset():
    graph, seen = mock.Mock(), []
    for call in torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.reset:
        with contextlib.suppress(TypeError):  # torch's own part needs a real graph
            call(graph)
        seen.append(cuda_graphs.can_replay(weakref.ref(graph)))
    assert seen == [True, False]


def flatten_into_one_storage(model):
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return flat


def test_a_flat_vector_that_the_weights_are_views_of_follows_training(ranks):
    def script():
        flat = flatten_into_one_storage(model := new_model())
        train_both(*start(model))
        assert torch.equal(flat, nn.utils.parameters_to_vector(model.parameters()))

    ranks(2).run(script)


@pytest.mark.parametrize("source", ["flat", "safetensors", "mmap"])
def test_views_of_a_larger_storage_that_nothing_else_uses_cost_no_second_copy(ranks, tmp_path, source):
    def script():
        model, path = new_model(), tmp_path / str(rank())
        if source == "flat":
            flatten_into_one_storage(model)
        elif source == "safetensors":
            save_file(model.state_dict(), path)
            model.load_state_dict(load_file(path), assign=True)
        else:
            torch.save(model.state_dict(), path)
            model.load_state_dict(torch.load(path, mmap=True), assign=True)
        frozen = model.layers[1].bias.requires_grad_(False)
        ours, reference = start(model)
        assert second_copies(ours) == frozen.nbytes
        train_both(ours, reference)

    ranks(2).run(script)


def test_a_save_with_an_ema_swapped_in_keeps_the_masters_of_mirrored_weights(ranks):
    def script():
        model = new_model().bfloat16()
        held = model.state_dict()
        ours = Ours(model, nn.Module.parameters, {})
        train(ours, 2)
        expected = ours.optimizer.state_dict()["state"]
        for param in model.parameters():
            param.data = torch.ones_like(param)
        torch.testing.assert_close(ours.optimizer.state_dict()["state"], expected, rtol=0, atol=0)
        del held

    ranks(2).run(script)


def test_a_torch_that_cannot_spare_old_data_refuses_the_step_until_it_is_cloned(ranks):
    def script(run):
        train(run, 1)
        weight = run.model.layers[1].weight
        aside = weight.data if rank() else weight.data.clone()
        weight.data = weight.data * 2
        run.backward(run.model(batch(1)))
        with mock.patch.object(placement, "CAN_GIVE_COPY", False):
            if isinstance(run, Ours):
                with pytest.raises(RuntimeError, match=r"parameter 2 .* Hold a clone"):
                    run.optimizer.step()
            aside = aside.clone()
            run.optimizer.step()
        return aside

    ranks(2).run(lambda: compare(script) and dist.barrier())


@pytest.mark.parametrize("moment", ["before backward", "before step"])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_a_weight_is_transposed_in_place_after_steady_steps(check, world, set_to_none, moment):
    def script(run):
        weight = run.model.layers[1].weight
        for step in range(7):
            for now in "before backward", "before step":
                if (step, now) == (4, moment):
                    weight.data = weight.data.t()
                run.backward(run.model(batch(step))) if now == "before backward" else run.optimizer.step()
            run.optimizer.zero_grad(set_to_none)

    check(script, world)


def test_a_weight_that_is_reinterpreted_in_place_is_not_updated_as_its_old_dtype():
    weight = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    weight.grad = torch.zeros_like(weight)
    optimizer = AdamW([weight], lr=0.5, weight_decay=1)
    for _ in range(3):
        optimizer.step()
    weight.data = weight.data.view(torch.float16).fill_(1)
    optimizer.step()
    assert weight.tolist() == [0.5] * 4
