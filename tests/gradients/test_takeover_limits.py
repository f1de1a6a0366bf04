"""After a takeover, what DDP reduces is reduced, and what it leaves local stays local or raises."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from fused_dist_adam import AdamW
from tests.harness import HYPER, Net, assert_replicas_equal, batch, new_model, rank
from tests.ranks import Ranks


def sharded(params, **options):
    return AdamW(params, **HYPER, grad_mode="sharded", **options)


class Cut(Net):
    def forward(self, x):
        self.hidden = self.layers[1](self.layers[0](x))  # as an output, DDP might tie it to the loss
        self.cut = self.hidden.detach().requires_grad_()
        return self.layers[3](self.layers[2](self.cut)).square().mean()


@pytest.mark.parametrize("find_unused", [False, True])
def test_one_forward_has_a_backward_for_the_head_and_another_for_the_trunk(ranks, find_unused):
    def script():
        results = []
        for kind in (lambda params: torch.optim.AdamW(params, **HYPER), sharded):
            model = new_model(Cut)
            wrapper = DDP(model, find_unused_parameters=find_unused and kind is sharded)
            optimizers = kind(model.layers[2:].parameters()), torch.optim.SGD(model.layers[:2].parameters(), lr=0.1)
            for step in range(3):
                wrapper(batch(step)).backward()
                model.hidden.backward(model.cut.grad)
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append([norm, *model.parameters()])
        torch.testing.assert_close(*results)

    ranks(2).run(script)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("clips", [False, True])
def test_a_step_after_only_no_sync_passes_raises_and_the_advice_works(ranks, steps_before, clips):
    def script():
        wrapper = DDP(new_model())
        optimizer, sgd = sharded(wrapper.module.layers[1:].parameters()), wrapper.module.layers[0]
        for _ in range(steps_before):
            wrapper(batch(0)).backward()
            optimizer.step()
        with wrapper.no_sync():
            wrapper(batch(1)).backward()
        if clips:
            nn.utils.clip_grad_norm_(sgd.parameters(), 0.01)
        with pytest.raises(RuntimeError, match=r"would leave these gradients local.*grad_sync"):
            optimizer.step()
        optimizer.grad_sync()
        optimizer.step()
        torch.optim.SGD(sgd.parameters()).step()
        assert_replicas_equal(wrapper)

    ranks(2).run(script)


@pytest.mark.parametrize("shard_accumulation", [False, True])
def test_each_rank_fine_tunes_the_bare_module(ranks, shard_accumulation):
    def fine_tune(model):
        model.zero_grad()
        model(batch(1)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    def script():
        wrapper = DDP(new_model(), find_unused_parameters=True)
        optimizer = sharded(wrapper.parameters(), shard_accumulation=shard_accumulation)
        wrapper(batch(0), [0, 1]).backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match="deepcopy"):
            fine_tune(wrapper.module)
        wrapper.zero_grad()
        fine_tune(own := copy.deepcopy(wrapper.module))
        return own.layers[0].weight.detach()

    assert not torch.equal(*ranks(2).run(script))


@pytest.mark.parametrize("reaching", [(0, 1), (1,)], ids=["all ranks", "one rank"])
@pytest.mark.parametrize(("early", "last"), [([0, 2], [1]), ([1, 2], [0])], ids=["older", "newer"])
def test_only_a_microbatch_under_no_sync_reaches_one_of_two_optimizers(ranks, reaching, early, last):
    def script():
        results = []
        for kind in (lambda params: torch.optim.AdamW(params, **HYPER), sharded):
            model = new_model()
            wrapper = DDP(model, find_unused_parameters=True)
            optimizers = [kind(layer.parameters()) for layer in model.layers[:2]]
            optimizers.insert(0, torch.optim.SGD(model.layers[2].parameters(), lr=0.1))
            for step in range(3):
                with wrapper.no_sync():
                    wrapper(batch(step), early if rank() in reaching else last).backward()
                wrapper(batch(step + 3), last).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append(list(model.parameters()))
        torch.testing.assert_close(*results)

    ranks(2).run(script, timeout=60)


def test_one_rank_skips_all_parameters_of_one_of_two_optimizers(ranks):
    def script():
        results = []
        for kind in (lambda params: torch.optim.AdamW(params, **HYPER), sharded):
            wrapper = DDP(model := new_model(), find_unused_parameters=True)
            optimizers = [kind(half.parameters()) for half in (model.layers[:2], model.layers[2:])]
            for step in range(4):
                wrapper(batch(step), [[0, 1], [2]][step % 2] if rank() else None).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append([*model.parameters()])
        torch.testing.assert_close(*results)

    ranks(2).run(script)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [False, True])
def test_rank_0_trains_on_alone_after_the_process_group_is_destroyed(wrap):
    def script():
        model = new_model()
        wrapper = DDP(model) if wrap else model
        old = sharded(model.parameters())
        wrapper(batch(0)).backward()
        old.step()
        old.zero_grad()
        dist.barrier()
        is_first = rank() == 0
        dist.destroy_process_group()
        gc.collect()
        if is_first:
            twins = model, copy.deepcopy(model)
            for each in twins:
                optimizer = torch.optim.AdamW(each.parameters())
                each(batch(1)).backward()
                optimizer.step()
            torch.testing.assert_close(*(each.state_dict() for each in twins))
            with pytest.raises(RuntimeError, match="has been destroyed"):
                old.step()

    own = Ranks(2)
    try:
        own.run(script, timeout=60)
    finally:
        own.close()
