"""A state machine plays random scripts on real ranks, against real DDP with torch's optimizers.

`RANDOM_SCRIPTS=5000` draws that many new scripts, in place of the few fixed ones.
"""

import copy
import functools
import itertools
import os
import sys
import types
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_dist_adam
from tests.harness import (
    HYPER,
    Net,
    WithCodebook,
    assert_same_training,
    batch,
    decay_groups,
    impatient,
    new_model,
    rank,
    with_own_layer,
)

SCRIPTS = int(os.environ.get("RANDOM_SCRIPTS", 0))
MOST_RANKS = 4
OWN, SECOND = 2, 3  # the layers that each rank may have its own of, and that a second optimizer may hold
layers = st.integers(0, 3)


class Pair:
    """Both trainings, on one rank. Each method does the same to both."""

    def __init__(self, attach, buffers, second, own, takes_over, **options):
        self.model, self.own = new_model(WithCodebook if buffers else Net, seed=rank()), own
        if own:
            with_own_layer(self.model, OWN)
        self.reference = DistributedDataParallel(copy.deepcopy(self.model), find_unused_parameters=True)
        self.models = self.model, self.reference.module
        held = slice(SECOND if second else None)
        self.optimizer = fused_dist_adam.AdamW(
            decay_groups(self.model.layers[held]), **HYPER, overlap_param_sync=attach, **options
        )
        self.optimizer.attach(self.model)
        self.optimizers = [self.optimizer], [torch.optim.AdamW(decay_groups(self.models[1].layers[held]), **HYPER)]
        for model, optimizers, kind in zip(self.models, self.optimizers, (fused_dist_adam, torch.optim), strict=True):
            if second == "sgd":
                optimizers.append(torch.optim.SGD(model.layers[SECOND].parameters(), lr=0.05))
            elif second:
                optimizers.append(
                    kind.AdamW(model.layers[SECOND].parameters(), **HYPER, **options if kind is not torch.optim else {})
                )
        self.forward = DistributedDataParallel(self.model, find_unused_parameters=True) if takes_over else self.model
        self.syncers = (
            [self.forward] if takes_over else [each for each in self.optimizers[0] if hasattr(each, "no_sync")]
        )
        self.batches = 0

    def shared(self, model, first=0, last=4):
        return nn.ModuleList(model.layers[at] for at in range(first, last) if not (self.own and at == OWN))

    def backward(self, orders, sync, communicates):
        self.batches += 1
        order = [0, OWN] if self.own and set(orders[rank()]) == {OWN} else orders[rank()]  # or DDP itself would hang
        for module, syncers in ((self.forward, self.syncers), (self.reference, [self.reference])):
            with ExitStack() as stack:
                for syncer in () if sync else syncers:
                    stack.enter_context(syncer.no_sync())
                calls = itertools.count(rank() % len(order), -1)  # each rank has it behind another layer
                for layer in getattr(module, "module", module).layers if communicates else ():
                    stack.enter_context(layer.register_forward_hook(functools.partial(put_collective, calls)))
                module(batch(self.batches), order).backward()

    def zero(self, layer, set_to_none):
        for model, optimizers in zip(self.models, self.optimizers, strict=True):
            for each in optimizers if layer is None else [model.layers[layer]]:
                each.zero_grad(set_to_none)

    def scale(self, layer, factor):
        for model in self.models:
            for param in model.layers[layer].parameters():
                if param.grad is not None:
                    param.grad.mul_(factor)

    def clip(self, first, norm_type):
        norms = [nn.utils.clip_grad_norm_([*self.shared(m, first).parameters()], 0.3, norm_type) for m in self.models]
        torch.testing.assert_close(*norms, rtol=1e-4, atol=1e-6)

    def edit(self, layer):
        for model in self.models:
            model.layers[layer].weight.data.mul_(0.9)

    def edit_buffer(self, editor):
        for model in self.models:
            if hasattr(model, "codebook") and editor in (None, rank()):
                model.codebook.mul_(0.5)

    def step(self, clip):
        for ours, theirs in zip(*(model.layers[:SECOND].parameters() for model in self.models), strict=True):
            torch.testing.assert_close(self.optimizer.full_grad(ours), theirs.grad, rtol=1e-4, atol=1e-5)
        if clip:
            ours, theirs = (self.shared(model, last=SECOND).parameters() for model in self.models)
            self.optimizer.clip_grad_norm(0.2, ours)
            nn.utils.clip_grad_norm_(theirs, 0.2)
        for optimizer in (*self.optimizers[0], *self.optimizers[1]):
            optimizer.step()
        if clip:  # our factor lasts for one step, where torch's changes the gradients
            self.zero(None, set_to_none=True)

    def verify(self):
        for ours, theirs in zip(*self.optimizers, strict=True):
            if not isinstance(ours, torch.optim.SGD):
                assert_same_training(self.model, ours, self.reference, theirs, 1e-4, self.shared(self.model))


def put_collective(calls, layer, args, output):
    if next(calls) == 0:
        output.register_hook(lambda grad: dist.barrier(sys.modules["_kept_between_calls"].group))


def play(action, *args, **kwargs):
    kept = sys.modules.setdefault("_kept_between_calls", types.ModuleType("kept"))
    if action == "start":
        kept.group = vars(kept).get("group") or dist.new_group()  # DDP's own collectives use the world's
        kept.pair = impatient(lambda: Pair(*args, **kwargs))()
    elif action == "end":
        vars(kept).pop("pair").verify()
    else:
        getattr(kept.pair, action)(*args)


@pytest.mark.timeout(300 + 5 * SCRIPTS)
@pytest.mark.parametrize("scripts", [4, pytest.param(SCRIPTS or 12, marks=pytest.mark.slow, id="many")])
def test_random_scripts_match_ddp(ranks, scripts):
    class Script(RuleBasedStateMachine):
        world = None
        synced = True

        def everywhere(self, *args, **kwargs):
            print(self.world, args, kwargs)  # a failure on the ranks is reported without hypothesis's notes
            ranks(self.world).run(play, *args, **kwargs)

        @initialize(
            world_and_size=st.sampled_from([(4, 4), (4, 2), (4, 1), (3, 3), (3, 1)]),
            grad_mode=st.sampled_from(["sharded", "sharded", "full", "takeover"]),
            attach=st.booleans(),
            buffers=st.booleans(),
            second=st.sampled_from([None, "sgd", "ours"]),
            own=st.booleans(),
            bucket_cap_mb=st.sampled_from([1 / 4096, 1 / 512, 1]),
            overlap_grad_sync=st.booleans(),
        )
        def start(self, world_and_size, grad_mode, **options):
            self.world, size = world_and_size
            options |= {"takes_over": grad_mode == "takeover", "grad_mode": grad_mode.replace("takeover", "sharded")}
            self.everywhere("start", distributed_size=size, **options)

        @rule(
            orders=st.lists(st.lists(layers, min_size=1, max_size=4), min_size=MOST_RANKS, max_size=MOST_RANKS),
            sync=st.booleans(),
            communicates=st.sampled_from([False, False, True]),
        )
        def backward(self, orders, sync, communicates):
            self.everywhere("backward", orders, sync, communicates)
            self.synced = sync

        @rule(order=st.lists(layers, min_size=1, max_size=4), step=st.booleans())
        def backward_alike(self, order, step):
            self.backward([order] * MOST_RANKS, sync=True, communicates=False)
            if step:
                self.step(clip=False)

        @precondition(lambda self: self.synced)  # DDP itself raises if a gradient that it has seen goes missing
        @rule(layer=st.none() | layers, set_to_none=st.booleans())
        def zero(self, layer, set_to_none):
            self.everywhere("zero", layer, set_to_none)

        @rule(layer=layers, factor=st.sampled_from([0.5, -1.0, 0.0, 3.0]))
        def scale(self, layer, factor):
            self.everywhere("scale", layer, factor)

        @precondition(lambda self: self.synced)
        @rule(first=layers, norm_type=st.sampled_from([2.0, torch.inf]))
        def clip(self, first, norm_type):
            self.everywhere("clip", first, norm_type)

        @rule(layer=layers)
        def edit(self, layer):
            self.everywhere("edit", layer)

        @precondition(lambda self: self.synced)
        @rule(editor=st.sampled_from([None, 0, 1]))
        def edit_buffer(self, editor):
            self.everywhere("edit_buffer", editor)

        @precondition(lambda self: self.synced)
        @rule(clip=st.booleans())
        def step(self, clip):
            self.everywhere("step", clip)

        def teardown(self):
            if self.world and sys.exception() is None:
                self.everywhere("end")

    chosen = settings(max_examples=scripts, stateful_step_count=20, derandomize=not SCRIPTS, phases=[Phase.generate])
    run_state_machine_as_test(Script, settings=chosen)
