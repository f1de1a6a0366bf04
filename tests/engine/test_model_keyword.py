"""`model=` names the model, so that nothing has to be searched for."""

import contextlib
import copy
import gc
import pickle
import subprocess
import sys
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from fused_dist_adam import Adam, AdamW, AdamW8bit, DistributedFusedAdam
from fused_dist_adam.models import Models
from tests.harness import HYPER, TINY_BUCKETS, assert_same_training, batch, logged, new_model, rank


def counting_searches():
    """Python has two ways to list the heap."""
    searches = types.SimpleNamespace(count=0)

    def counted(name):
        def search(*arguments):
            searches.count += 1
            return function(*arguments)

        function = getattr(gc, name)
        return search

    @contextlib.contextmanager
    def counting():
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(sys.modules, "torch.distributed.pipelining.stage", raising=False)  # stages are searched for
            for name in ("get_objects", "get_referrers"):
                patch.setattr(gc, name, counted(name))
            yield

    return searches, counting()


def train(model, optimizer, steps=2):
    for step in range(steps):
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("grad_mode", ["auto", "sharded"])
@pytest.mark.parametrize("wrap", ["never", "before", "before, and passed", "after", "after, in a parent"])
def test_a_named_model_trains_as_under_ddp_without_a_search(ranks, wrap, grad_mode):
    def script():
        model = new_model()
        reference = DDP(copy.deepcopy(model))
        expected = torch.optim.AdamW(reference.parameters(), **HYPER)
        train(reference, expected)
        AdamW((_first := nn.Linear(1, 1)).parameters())  # the first optimizer of a process also checks torch
        gc.collect()  # graphs of earlier tests
        searches, counting = counting_searches()
        with counting, logged() as lines:
            outer = DDP(model) if wrap.startswith("before") else model
            named = outer if wrap.endswith("passed") else model
            optimizer = AdamW(model.parameters(), model=named, grad_mode=grad_mode, **HYPER)
            if wrap.startswith("after"):
                outer = DDP(nn.Sequential(model) if wrap.endswith("parent") else model)
            train(outer, optimizer)
        assert searches.count == 0
        assert any("DistributedDataParallel" in line for line in lines) == (wrap != "never")
        assert_same_training(model, optimizer, reference, expected)

    ranks(2).run(script)


def test_without_it_one_search_finds_the_model_and_says_so(ranks):
    def script():
        AdamW((_first := nn.Linear(1, 1)).parameters())
        gc.collect()
        model = copy.deepcopy(new_model())  # torch's hooks do not see a copy
        searches, counting = counting_searches()
        with counting, logged() as lines:
            train(model, AdamW(model.parameters()))
        assert searches.count == 1
        assert sum("searched the process and found Net;" in line for line in lines) == 1

    ranks(2).run(script)


def test_a_copied_wrapper_is_found_from_the_model_inside(ranks):
    def script():
        reference = DDP(new_model())
        wrapper = copy.deepcopy(reference)
        expected = torch.optim.AdamW(reference.parameters(), **HYPER)
        optimizer = AdamW(wrapper.parameters(), model=wrapper.module, **HYPER)
        train(reference, expected)
        train(wrapper, optimizer)
        assert_same_training(wrapper, optimizer, reference, expected)

    ranks(2).run(script)


@pytest.mark.slow
def test_a_wrapper_that_is_older_than_the_import_is_found():
    program = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        from fused_dist_adam.models import Models
        assert Models().wrappers(wrapper.parameters()) == [wrapper]
    """
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_named_wrapper_can_be_dropped(ranks):
    def script():
        model = new_model()
        wrapper = torch.compile(DDP(model), backend="eager")
        optimizer, reference = AdamW(model.parameters(), model=wrapper), weakref.ref(wrapper._orig_mod)
        assert optimizer._engine.domain.models.roots(model.parameters()) == [model]
        del wrapper
        model(batch(0)).backward()
        assert reference() is None and "sharded" in repr(model.layers[0].bias.grad)

    ranks(2).run(script)


def test_every_named_module_is_kept_equal(ranks):
    def script():
        model, other = new_model(), nn.Identity()
        other.register_buffer("noise", torch.full((3,), rank()))
        train(model, AdamW(model.parameters(), model=[model, other]))
        assert not other.noise.any()

    ranks(2).run(script)


def test_a_named_model_needs_no_attach_for_overlapped_gathers(ranks):
    def script():
        model = new_model()
        reference = DDP(copy.deepcopy(model))
        expected = torch.optim.AdamW(reference.parameters(), **HYPER)
        train(reference, expected, 3)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "overlap_param_sync")
            named = [model, nn.Identity()]
            optimizer = AdamW(model.parameters(), model=named, overlap_param_sync=True, **HYPER | TINY_BUCKETS)
            train(model, optimizer, 3)
        assert type(vars(model.layers[-1])["_parameters"]) is not dict  # it is still to wait for its weights
        assert_same_training(model, optimizer, reference, expected)

    ranks(2).run(script)


@pytest.mark.parametrize("kind", [DistributedFusedAdam, Adam, AdamW, AdamW8bit])
def test_bad_input_names_the_fix(kind):
    model, scale = new_model(), nn.Parameter(torch.ones(()))
    for bad in ("model", model.parameters(), [model, scale], model.state_dict(), type(model)):
        with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module or a list"):
            kind(model.parameters(), model=bad)
    with pytest.raises(ValueError, match="model= is empty"):
        kind(model.parameters(), model=[])
    params = [*model.named_parameters(), ("scale", scale)]
    with pytest.raises(ValueError, match=r"'scale' is not a parameter of .* nn\.ParameterList"):
        kind(params, model=model)
    assert len(kind(params, model=[model, nn.ParameterList([scale])]).param_groups[0]["params"]) == 9


def test_a_wrong_model_on_one_rank_raises_on_all(ranks):
    def script():
        model, head = new_model(), nn.Linear(2, 2)
        for wrong, error in ((copy.deepcopy(model), ValueError), ("model", TypeError)):
            with pytest.raises(error, match="model="):
                AdamW(model.parameters(), model=wrong if rank() else model)
        optimizer = AdamW(model.parameters(), model=model)
        with pytest.raises(ValueError, match="Register it there"):
            optimizer.add_param_group({"params": head.parameters()})
        model.head = head
        optimizer.add_param_group({"params": head.parameters()})
        assert len(optimizer.param_groups) == 2

    ranks(2).run(script)


def test_a_pickle_leaves_the_model_out():
    model = new_model()
    model.unpicklable = lambda: None
    optimizer = AdamW(model.parameters(), model=model)
    train(model, optimizer)
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(optimizer)).state_dict()["state"], optimizer.state_dict()["state"]
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_reentrant_checkpoint_is_noticed_while_its_graph_lives(reentrant):
    gc.collect()
    loss = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert Models().may_be_reentrant() == reentrant
    del loss
    assert not Models().may_be_reentrant()


def test_a_compiled_forward_may_still_build_modules():
    layers = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    compiled = torch.compile(lambda x: nn.Sequential(*layers[1:])(x), fullgraph=True, backend="eager")
    assert compiled(torch.ones(2)).equal(layers[1:](torch.ones(2)))
