"""A state machine plays random scripts on real ranks, against real DDP with torch's AdamW."""

import copy
import sys
import types
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_dist_adam
from tests.harness import HYPER, assert_same_training, batch, decay_groups, new_model, rank

RANKS = 4
layers = st.integers(0, 3)


class Pair:
    """Both trainings, on one rank. Each method does the same to both."""

    def __init__(self, attach, **options):
        self.model = new_model()
        self.reference = DistributedDataParallel(copy.deepcopy(self.model), find_unused_parameters=True)
        self.models = self.model, self.reference.module
        self.optimizer = fused_dist_adam.AdamW(decay_groups(self.model), **HYPER, overlap_param_sync=attach, **options)
        self.optimizers = self.optimizer, torch.optim.AdamW(decay_groups(self.reference), **HYPER)
        self.optimizer.attach(self.model)
        self.batches = 0

    def backward(self, orders, sync):
        self.batches += 1
        for module, syncer in ((self.model, self.optimizer), (self.reference, self.reference)):
            with nullcontext() if sync else syncer.no_sync():
                module(batch(self.batches), orders[rank()]).backward()

    def zero(self, layer, set_to_none):
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            (optimizer if layer is None else model.layers[layer]).zero_grad(set_to_none)

    def scale(self, layer, factor):
        for model in self.models:
            for param in model.layers[layer].parameters():
                if param.grad is not None:
                    param.grad.mul_(factor)

    def clip(self, first, norm_type):
        torch.testing.assert_close(
            *(nn.utils.clip_grad_norm_(model.layers[first:].parameters(), 0.3, norm_type) for model in self.models),
            rtol=1e-4,
            atol=1e-6,
        )

    def edit(self, layer):
        for model in self.models:
            model.layers[layer].weight.data.mul_(0.9)

    def step(self, clip):
        for ours, theirs in zip(*(model.parameters() for model in self.models), strict=True):
            torch.testing.assert_close(self.optimizer.full_grad(ours), theirs.grad, rtol=1e-4, atol=1e-5)
        if clip:
            self.optimizer.clip_grad_norm(0.2)
            nn.utils.clip_grad_norm_(self.reference.parameters(), 0.2)
        for optimizer in self.optimizers:
            optimizer.step()
            if clip:  # our factor lasts for one step, where torch's changes the gradients
                optimizer.zero_grad()

    def verify(self):
        assert_same_training(self.model, self.optimizer, self.reference, self.optimizers[1], tolerance=1e-4)


def play(action, *args, **kwargs):
    kept = sys.modules.setdefault("_kept_between_calls", types.ModuleType("kept"))
    if action == "start":
        kept.pair = Pair(*args, **kwargs)
    elif action == "end":
        vars(kept).pop("pair").verify()
    else:
        getattr(kept.pair, action)(*args)


@pytest.mark.parametrize("scripts", [4, pytest.param(25, marks=pytest.mark.slow)])
def test_random_scripts_match_ddp(ranks, scripts):
    def everywhere(*args, **kwargs):
        ranks(RANKS).run(play, *args, **kwargs)

    class Script(RuleBasedStateMachine):
        started = False
        synced = True

        @initialize(
            attach=st.booleans(),
            grad_mode=st.sampled_from(["sharded", "sharded", "full"]),
            distributed_size=st.sampled_from([4, 2, 1]),
            bucket_cap_mb=st.sampled_from([1 / 4096, 1 / 512, 1]),
            overlap_grad_sync=st.booleans(),
        )
        def start(self, **options):
            everywhere("start", **options)
            self.started = True

        @rule(
            orders=st.lists(st.lists(layers, min_size=1, max_size=4), min_size=RANKS, max_size=RANKS),
            sync=st.booleans(),
        )
        def backward(self, orders, sync):
            everywhere("backward", orders, sync)
            self.synced = sync

        @rule(order=st.lists(layers, min_size=1, max_size=4), step=st.booleans())
        def backward_alike(self, order, step):
            self.backward([order] * RANKS, sync=True)
            if step:
                self.step(clip=False)

        @precondition(lambda self: self.synced)  # DDP itself raises if a gradient that it has seen goes missing
        @rule(layer=st.none() | layers, set_to_none=st.booleans())
        def zero(self, layer, set_to_none):
            everywhere("zero", layer, set_to_none)

        @rule(layer=layers, factor=st.sampled_from([0.5, -1.0, 0.0, 3.0]))
        def scale(self, layer, factor):
            everywhere("scale", layer, factor)

        @precondition(lambda self: self.synced)
        @rule(first=layers, norm_type=st.sampled_from([2.0, torch.inf]))
        def clip(self, first, norm_type):
            everywhere("clip", first, norm_type)

        @rule(layer=layers)
        def edit(self, layer):
            everywhere("edit", layer)

        @precondition(lambda self: self.synced)
        @rule(clip=st.booleans())
        def step(self, clip):
            everywhere("step", clip)

        def teardown(self):
            if self.started and sys.exception() is None:
                everywhere("end")

    run_state_machine_as_test(Script, settings=settings(max_examples=scripts, stateful_step_count=20))
