"""Looking for the model keeps nothing alive, misses nothing, and mistakes nothing for it."""

import contextlib
import copy
import gc
import pickle
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from fused_dist_adam import AdamW
from tests.harness import HYPER, assert_same_training, batch, new_model, rank
from tests.ranks import Ranks


@contextlib.contextmanager
def collector_off():
    gc.disable()
    try:
        yield
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("wrap", [False, True])
def test_del_frees_an_object_while_the_collector_is_off(ranks, frozen, wrap):
    def script():
        with collector_off():
            model, other = DDP(new_model()) if wrap else new_model(), nn.Linear(1, 1)
            reference = weakref.ref(other)
            if frozen:
                gc.freeze()
            young = nn.Identity()
            optimizer = AdamW(model.parameters())
            model(batch(0)).backward()
            optimizer.step()
            del other
            assert reference() is None
            listed = set(map(id, gc.get_objects()))
            assert id(young) in listed and (id(model) in listed) != frozen

    ranks(2).run(script)


@pytest.mark.parametrize("kept_in", ["a variable", "a module"])
def test_a_wrapper_that_is_frozen_before_the_optimizer_is_built(ranks, kept_in):
    def script():
        model = new_model()
        reference = DDP(copy.deepcopy(model))
        expected = torch.optim.AdamW(reference.parameters(), **HYPER)
        with pytest.MonkeyPatch.context() as patch:
            holder = types.ModuleType("the_script")
            holder.wrapper = DDP(model)
            if kept_in == "a module":
                patch.setitem(sys.modules, "the_script", holder)
                holder = weakref.proxy(holder)
            gc.freeze()
            optimizer = AdamW(model.parameters(), **HYPER)
            holder.wrapper(batch(0)).backward()
            optimizer.step()
        reference(batch(0)).backward()
        expected.step()
        assert_same_training(model, optimizer, reference, expected)

    ranks(2).run(script)


@pytest.mark.parametrize("compiled", ["the wrapper", "a function around it"])
def test_a_frozen_wrapper_counts_when_it_is_compiled(ranks, compiled):
    def script():
        wrapper = DDP(new_model())
        forward = torch.compile(wrapper if compiled == "the wrapper" else lambda x: wrapper(x) * 2, backend="eager")
        gc.freeze()
        optimizer = AdamW(wrapper.parameters())
        forward(batch(0)).backward()
        optimizer.step()
        assert type(wrapper.module.layers[0].bias.grad) is torch.Tensor
        torch.compiler.reset()

    ranks(2).run(script)


@pytest.mark.parametrize("kind", ["a copy", "unpickled", "one layer"])
def test_a_model_is_found_under_gc_freeze(ranks, kind):
    def script():
        model = new_model(lambda: nn.Linear(2, 2), seed=rank())
        if kind != "one layer":
            model = copy.deepcopy(model) if kind == "a copy" else pickle.loads(pickle.dumps(model))
        gc.freeze()
        AdamW([model.weight])
        return model.bias

    assert torch.equal(*ranks(2).run(script))


@pytest.mark.slow
def test_a_model_that_was_frozen_before_the_import_raises_and_the_advice_works():
    def script():
        model = nn.Linear(2, 2)
        gc.freeze()
        from fused_dist_adam import AdamW

        nn.init.constant_(model.bias, torch.distributed.get_rank())
        with pytest.raises(ValueError, match="Pass it as model="):
            AdamW([model.weight])
        AdamW([model.weight], model=model)
        return model.bias.tolist()

    with contextlib.closing(Ranks(2)) as fresh:
        assert fresh.run(script) == [[0, 0]] * 2


def test_a_frozen_model_is_checked_and_its_dropped_wrapper_is_not_used(ranks):
    def script():
        model = new_model()
        wrapper = DDP(model)
        wrapper.cycle = [wrapper]
        gc.freeze()
        del wrapper
        biases = [param for param in model.parameters() if param.ndim == 1]
        with pytest.raises(ValueError, match="same order"):
            AdamW(biases[::-1] if rank() else biases)
        optimizer = AdamW(model.parameters())
        model(batch(0)).backward()
        optimizer.step()
        assert "sharded" in repr(biases[0].grad)

    ranks(2).run(script)
