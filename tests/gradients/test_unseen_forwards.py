"""Without a wrapper, the script runs a model with buffers in another way than by calling it."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from fused_dist_adam import AdamW
from tests.gradients.test_buffers import Routed, Scaled
from tests.gradients.test_without_wrapper import matches_ddp, usual
from tests.harness import HYPER, Net, WithCodebook, batch, new_model, rank

UNSEEN = {
    "a method": lambda model: model.forward,
    "a compiled function": lambda model: torch.compile(lambda x: model(x), backend="eager", fullgraph=True),
}


def balance(model, forward, optimizer, no_sync):
    for step in range(3):
        forward(batch(step)).backward()
        dist.all_reduce(model.counts)
        model.bias.data -= 0.1 * (model.counts - model.counts.mean()).sign()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("how", UNSEEN)
def test_buffers_that_differ_raise_before_any_update_and_the_advice_works(ranks, how):
    def without_advice():
        model = new_model(Routed)
        with pytest.raises(RuntimeError, match=r"Call model\(x\).*Compile the model itself.*broadcast_buffers=False"):
            balance(model, UNSEEN[how](model), AdamW(model.parameters()), None)
        torch.testing.assert_close([*model.parameters()], [*new_model(Routed).parameters()], rtol=0, atol=0)

    def compiled(model, forward, *others):
        balance(model, torch.compile(model, backend="eager") if forward is model else forward, *others)

    def unseen(model, forward, *others):
        balance(model, UNSEEN[how](model) if forward is model else forward, *others)

    ranks(2).run(without_advice)
    ranks(2).run(lambda: matches_ddp(compiled, Routed))
    ranks(2).run(lambda: matches_ddp(unseen, Routed, ddp={"broadcast_buffers": False}, broadcast_buffers=False))


@pytest.mark.parametrize("how", UNSEEN)
def test_constant_buffers_and_norm_layers_match_ddp(ranks, how):
    def script(model, forward, optimizer, no_sync):
        forward = UNSEEN[how](model) if forward is model else forward
        usual(model, forward, optimizer, None)
        model.eval()
        with torch.no_grad():
            return forward(batch(9))

    ranks(2).run(lambda: matches_ddp(script, lambda: WithCodebook("never")))


def test_a_reentrant_checkpoint_of_the_whole_model_raises_and_the_advice_works(ranks):
    def without_advice():
        model = new_model(Routed)
        optimizer = AdamW(model.parameters())
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            balance(model, lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True), optimizer, None)

    def with_advice(model, forward, *others):
        checkpointed = functools.partial(checkpoint, model, use_reentrant=False)
        balance(model, checkpointed if forward is model else forward, *others)

    ranks(2).run(without_advice)
    ranks(2).run(lambda: matches_ddp(with_advice, Routed))


@pytest.mark.parametrize("cause", ["seen at first", "an edit", "frozen statistics", "grad_sync", "a dropped wrapper"])
def test_every_way_to_different_buffers_raises(ranks, cause):
    def script():
        model = new_model(lambda: WithCodebook("never" if cause in ("an edit", "frozen statistics") else "in place"))
        wrappers = [DDP(model)] if cause == "a dropped wrapper" else []
        optimizer, forward = AdamW(model.parameters()), model if wrappers else model.forward
        wrappers.clear()
        if cause == "seen at first":
            usual(model, model, optimizer, None)
            model.how = "never"
        elif cause in ("an edit", "frozen statistics"):
            usual(model.train(cause == "an edit"), forward, optimizer, None)
            (model.codebook if cause == "an edit" else model.norm.running_mean).data.add_(rank())
        if cause == "grad_sync":
            with optimizer.no_sync():
                forward(batch(0)).backward()
            optimizer.grad_sync()
        else:
            forward(batch(0)).backward()
        with pytest.raises(RuntimeError, match="did not see the model being called"):
            optimizer.step()

    ranks(2).run(script)


def test_a_part_without_weights_matches_ddp_if_it_is_called_and_raises_otherwise(ranks):
    def train(kind, call=lambda part: part):
        quantizer, net = new_model(lambda: (Scaled(), Net()), seed=rank())
        quantizer.layer = nn.Identity()
        model = nn.ModuleList([quantizer, net]) if kind is AdamW else DDP(nn.Sequential(quantizer, net))
        forward = (lambda x: net(call(quantizer)(x))) if kind is AdamW else model
        optimizer = kind(model.parameters(), **HYPER, **{"model": [quantizer, net]} if kind is AdamW else {})
        with torch.no_grad():
            net(quantizer.eval()(batch(0, of=0)))
        model.train()
        usual(model, forward, optimizer, None)
        return [*model.parameters()]

    def script():
        torch.testing.assert_close(train(AdamW), train(torch.optim.AdamW))
        with pytest.raises(RuntimeError, match="did not see the model being called"):
            train(AdamW, UNSEEN["a method"])

    ranks(2).run(script)


def test_one_forward_may_have_several_backward_passes(ranks):
    def script():
        results = []
        for passes in (1, 2):
            model = new_model(WithCodebook)
            optimizer = AdamW(model.parameters(), **HYPER)
            for step in range(3):
                loss = model(batch(step)) / passes
                for _ in range(passes):
                    loss.backward(retain_graph=True)
                optimizer.step()
                optimizer.zero_grad()
            results.append([*model.parameters()])
        torch.testing.assert_close(*results)

    ranks(2).run(script)


def test_a_second_module_around_the_same_layers_need_not_be_called(ranks):
    def make():
        model = nn.Sequential(Scaled(), Net())
        others.append(nn.Sequential(*model, nn.Sigmoid()))
        return model

    others = []
    ranks(2).run(lambda: matches_ddp(usual, make))


@pytest.mark.parametrize("loop", ["usual", "retained", "critic twice", "summed"])
def test_a_gan_in_a_container_raises_and_with_the_advice_matches_a_wrapper_for_each_half(ranks, loop):
    def train(kind, names_halves=False):
        gan = nn.ModuleList(halves := new_model(lambda: [Scaled(), Scaled()], seed=rank()))
        generator, critic = halves if kind is AdamW else map(DDP, halves)
        options = {"model": halves} if names_halves else {}
        of_generator, of_critic = (kind(half.parameters(), **HYPER, **options) for half in halves)
        for step in range(3):
            if loop == "critic twice":
                with torch.no_grad():
                    fake = generator(batch(step + 9))
                of_critic.zero_grad()
                critic(fake).square().mean().backward()
                of_critic.step()
            fake = generator(batch(step))
            of_critic.zero_grad()
            critic(fake.detach()).square().mean().backward()
            of_critic.step()
            of_generator.zero_grad()
            critic(fake).mean().backward(retain_graph=loop == "retained")
            of_generator.step()
            for buffer in gan.buffers() if loop == "summed" else ():
                dist.all_reduce(buffer)
                buffer /= 2
        return [*gan.parameters()]

    def script():
        with pytest.raises(RuntimeError, match="list those in model="):
            train(AdamW)
        torch.testing.assert_close(train(AdamW, names_halves=True), train(torch.optim.AdamW))

    ranks(2).run(script)
