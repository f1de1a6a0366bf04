"""A state machine draws what users do between and around steps, and compares 2 or 3 ranks with torch's AdamW.

`ACTION_SCRIPTS=5000` draws that many new scripts, in place of the few fixed ones.
"""

import copy
import os
import sys
import types
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.harness import (
    Net,
    Ours,
    Reference,
    WithCodebook,
    assert_same_training,
    batch,
    new_model,
    rank,
    with_own_layer,
    world,
)
from tests.storage.test_moved_memory import MOMENTS, clone_data, clone_weights, free_and_refill, round_trip

SCRIPTS = int(os.environ.get("ACTION_SCRIPTS", 0))
FIRST_LAYERS, LAYERS = 2, 4
OWN, SECOND = LAYERS, LAYERS + 1  # further layers: each rank's own, and that of a second optimizer
CLOSE = {"rtol": 1e-3, "atol": 1e-4}

pytestmark = pytest.mark.slow


def free_state(run):
    free_and_refill([entry[key] for entry in run.optimizer.state.values() for key in MOMENTS if key in entry])


def clone_gradients(run):
    for param in run.model.parameters():
        if type(param.grad) is torch.Tensor:
            param.grad.data = param.grad.data.clone()


MOVES = {
    "state resized": free_state,
    "state cloned": clone_data,
    "state replaced": round_trip,
    "weights cloned": clone_weights,
    "weights shared": lambda run: run.model.share_memory(),
    "gradients cloned": clone_gradients,
}


class Pair:
    """Both trainings, on one rank. Each method does the same to both."""

    def __init__(self, options, extras=()):
        """`extras` may name "buffers", "second optimizer", "own layer" and "takeover"."""
        model = new_model(lambda: (WithCodebook if "buffers" in extras else Net)(depth=LAYERS + 2))
        model.layers[FIRST_LAYERS:LAYERS].requires_grad_(False)
        if "own layer" in extras:
            with_own_layer(model, OWN)
        self.always = [OWN] * ("own layer" in extras) + [SECOND] * ("second optimizer" in extras)

        def held(model):
            return [p for at in (*range(FIRST_LAYERS), *{OWN} & {*self.always}) for p in model.layers[at].parameters()]

        self.reference = Reference(copy.deepcopy(model), held, options)
        self.ours = Ours(model, held, options)
        self.ours.optimizer.attach(model)
        self.runs = self.ours, self.reference
        for run in self.runs:
            run.second = torch.optim.SGD(run.model.layers[SECOND].parameters(), lr=0.05)
        self.wrapper = DistributedDataParallel(model, find_unused_parameters=True) if "takeover" in extras else None
        self.batches = 0
        self.saved = None
        self.was_synced = True

    def loss(self, run, x, order, sync=True):
        if run is self.ours:
            return (self.wrapper or run.model)(x, [*order, *self.always])
        for buffer in run.model.buffers() if self.was_synced else ():  # as DDP does
            dist.broadcast(buffer, 0)
        self.was_synced = sync
        return run.model(x, [*order, *self.always])

    def shared(self, run):
        return nn.ModuleList(layer for at, layer in enumerate(run.model.layers) if at != OWN)

    def backward(self, orders, sync):
        self.batches += 1
        for run in self.runs:
            with nullcontext() if sync else (self.wrapper or self.ours.optimizer).no_sync():
                run.backward(self.loss(run, batch(self.batches), orders[rank()], sync), sync)

    def zero(self, through, set_to_none):
        for run in self.runs:
            getattr(run, through).zero_grad(set_to_none)
            run.second.zero_grad(set_to_none)

    def clip(self, max_norm):
        norms = [nn.utils.clip_grad_norm_(self.shared(run).parameters(), max_norm) for run in self.runs]
        torch.testing.assert_close(*norms, **CLOSE)

    def step(self):
        for run in self.runs:
            run.optimizer.step()
            run.second.step()

    def skip(self, culprit):
        """One rank's loss overflows, and a GradScaler leaves the step out."""
        for run in self.runs:
            scaler = torch.amp.GradScaler("cpu")
            run.backward(
                scaler.scale(self.loss(run, batch(0), range(LAYERS)) * (torch.inf if rank() == culprit else 1))
            )
            scaler.step(run.optimizer)
        self.zero("optimizer", set_to_none=True)

    def interrupt(self, depths, then_save):
        """Ctrl-C lands in backward, on each rank after so many layers, or not at all."""

        def stop(_):
            raise KeyboardInterrupt

        model, x = self.ours.model, batch(0)
        for depth in range(3, 0, -1):
            if depth == depths[rank()]:
                x.requires_grad_().register_hook(stop)
            x = x + torch.tanh(model.layers[int(depth == 1)](x))  # each rank gets at least one gradient
        with pytest.raises(KeyboardInterrupt if depths[rank()] else RuntimeError):
            x.square().mean().backward()
        if then_save:
            self.save(sharded=False)
        self.zero("optimizer", set_to_none=True)

    def save(self, sharded):
        ours, theirs = self.ours.optimizer.state_dict(sharded), self.reference.optimizer.state_dict()
        for key, entry in () if sharded else theirs["state"].items():
            mine = {name: ours["state"][key][name] for name in entry}
            if OWN in self.always and key // 2 == FIRST_LAYERS:  # the ranks' layers are saved as one tensor
                mine = {name: each.chunk(world())[rank()].view_as(entry[name]) for name, each in mine.items()}
            torch.testing.assert_close(mine, entry, **CLOSE)
        self.saved = copy.deepcopy([(ours, self.ours.model.state_dict()), (theirs, self.reference.model.state_dict())])

    def load(self, from_torch):
        for run, (state, weights) in zip(self.runs, self.saved, strict=True):
            run.optimizer.load_state_dict(copy.deepcopy(self.saved[1][0] if from_torch else state))
            run.model.load_state_dict(weights)

    def edit(self, what, layer):
        for run in self.runs:
            weight = run.model.layers[layer].weight
            if what == "weight":
                weight.data.mul_(0.9)
            elif what == "lr":
                run.optimizer.param_groups[-1]["lr"] *= 0.7
            elif what == "reset":
                run.optimizer.state.pop(weight, None)
            elif what == "rows" and run is self.ours:
                with run.optimizer.full_state(weight) as state:
                    state["exp_avg"][3:9] = 0
            elif entry := run.optimizer.state.get(weight):
                entry["exp_avg"][3:9].zero_() if what == "rows" else entry["exp_avg"].mul_(0.5)

    def move(self, what, movers):
        if rank() in movers:
            MOVES[what](self.ours)

    def offload(self, movers, come_back):
        if rank() in movers:
            self.ours.optimizer.offload()
            if come_back:
                self.ours.optimizer.reload()

    def add_group(self, layer):
        for run in self.runs:
            run.optimizer.add_param_group({"params": run.model.layers[layer].requires_grad_().parameters(), "lr": 0.02})

    def verify(self):
        self.save(sharded=False)
        ours, theirs = self.runs
        assert_same_training(ours.model, ours.optimizer, theirs.model, theirs.optimizer, 2e-4, self.shared(ours))


def play(action, *args):
    kept = sys.modules.setdefault("_kept_between_calls", types.ModuleType("kept"))
    if action == "start":
        kept.actions = Pair(*args)
    elif action == "verify":
        vars(kept).pop("actions").verify()
    else:
        getattr(kept.actions, action)(*args)


@pytest.mark.parametrize("between", ["an empty step", "a new group"])
def test_after_no_sync_the_next_forward_reads_this_ranks_own_buffers(ranks, between):
    def script():
        pair = Pair({}, {"buffers"})
        pair.backward([[0], [1]], sync=False)
        pair.zero("optimizer", set_to_none=True)
        pair.step() if between == "an empty step" else pair.add_group(FIRST_LAYERS)
        for _ in range(2):
            pair.backward([[0], [1]], sync=True)
            pair.clip(0.1)
            pair.step()
        pair.verify()

    ranks(2).run(script)


@pytest.mark.timeout(300 + 5 * SCRIPTS)
def test_drawn_actions_match_torch(ranks):
    order = st.lists(st.integers(0, LAYERS - 1), max_size=3).map(lambda rest: [*rest, len(rest) % FIRST_LAYERS])

    class Script(RuleBasedStateMachine):
        transport = world = takes_over = None
        layers = FIRST_LAYERS
        is_synced = True
        saved_layers = None

        def everywhere(self, *args):
            print(self.transport, self.world, args)  # a failure on the ranks is reported without hypothesis's notes
            ranks(self.world).run(play, *args, env={"FUSED_DIST_ADAM_TRANSPORT": self.transport}, timeout=20)

        @initialize(
            transport=st.sampled_from(["shared", "gloo", "native"]),
            grad_mode=st.sampled_from(["sharded", "sharded", "full"]),
            world_and_size=st.sampled_from([(2, 2), (2, 1), (3, 3)]),
            extras=st.sets(st.sampled_from(["buffers", "second optimizer", "own layer", "takeover"])),
            bucket_cap_mb=st.sampled_from([1 / 4096, 1 / 512, 1]),
            overlap_param_sync=st.booleans(),
            amsgrad=st.booleans(),
            offload_state=st.sampled_from([False, False, False, True]),
        )
        def start(self, transport, world_and_size, extras, **options):
            self.transport, (self.world, options["distributed_size"]) = transport, world_and_size
            self.takes_over = "takeover" in extras
            self.everywhere("start", options | ({"grad_mode": "sharded"} if self.takes_over else {}), extras)

        @rule(orders=st.tuples(order, order, order), sync=st.booleans())
        def backward(self, orders, sync):
            self.everywhere("backward", orders, sync)
            self.is_synced = sync

        @rule(layers=order, clip=st.booleans(), zero=st.booleans())
        def train(self, layers, clip, zero):
            self.backward([layers] * 3, sync=True)
            if clip:
                self.clip(0.1)
            self.step()
            if zero:
                self.zero("optimizer", set_to_none=True)

        @precondition(lambda self: self.is_synced)
        @rule(max_norm=st.sampled_from([0.1, 100.0]))
        def clip(self, max_norm):
            self.everywhere("clip", max_norm)

        @precondition(lambda self: self.is_synced)
        @rule()
        def step(self):
            self.everywhere("step")

        @rule(through=st.sampled_from(["optimizer", "model"]), set_to_none=st.booleans())
        def zero(self, through, set_to_none):
            self.everywhere("zero", through, set_to_none)

        @rule(culprit=st.integers(0, 1))
        def skip(self, culprit):
            self.everywhere("skip", culprit)
            self.is_synced = True

        @precondition(lambda self: not self.takes_over)  # it goes round the wrapper
        @rule(depths=st.tuples(st.integers(0, 3), st.integers(0, 3)).filter(any), then_save=st.booleans())
        def interrupt(self, depths, then_save):
            depths = [*depths, depths[0]]
            then_save = then_save and all(depths)
            self.everywhere("interrupt", depths, then_save)
            self.is_synced, self.saved_layers = True, self.layers if then_save else self.saved_layers

        @rule(sharded=st.booleans())
        def save(self, sharded):
            self.everywhere("save", sharded)
            self.saved_layers = self.layers

        @precondition(lambda self: self.saved_layers == self.layers)
        @rule(from_torch=st.booleans())
        def load(self, from_torch):
            self.everywhere("load", from_torch)

        @rule(what=st.sampled_from(["weight", "lr", "reset", "rows", "part"]), layer=st.integers(0, LAYERS - 1))
        def edit(self, what, layer):
            self.everywhere("edit", what, layer % self.layers)

        @rule(what=st.sampled_from(list(MOVES)), movers=st.sampled_from([(0,), (1,), (0, 1)]))
        def move_storage(self, what, movers):
            self.everywhere("move", what, movers)

        @rule(movers=st.sampled_from([(0,), (0, 1)]), come_back=st.booleans())
        def offload(self, movers, come_back):
            self.zero("optimizer", set_to_none=True)
            self.everywhere("offload", movers, come_back)

        @precondition(lambda self: self.layers < LAYERS)
        @rule()
        def add_group(self):
            self.everywhere("add_group", self.layers)
            self.layers += 1

        def teardown(self):
            if self.transport and sys.exception() is None:
                self.everywhere("verify")

    chosen = settings(
        max_examples=SCRIPTS or 12, stateful_step_count=25, derandomize=not SCRIPTS, phases=[Phase.generate]
    )
    run_state_machine_as_test(Script, settings=chosen)


@pytest.mark.parametrize("grad_mode", ["sharded", "full"])
@pytest.mark.parametrize("through", ["model", "optimizer"])
@pytest.mark.parametrize("idle_steps", [0, 3])
def test_a_gradient_that_one_rank_held_back_and_zeroed_is_zero_on_all(ranks, grad_mode, through, idle_steps):
    first_layer = [("backward", ([0], [0]), True), ("step",), ("zero", "optimizer", True)]
    held_back = [("backward", ([0], [1, 0]), False), ("zero", through, False)]
    start = ("start", {"grad_mode": grad_mode, "bucket_cap_mb": 1 / 4096})
    for action in [start, *first_layer * idle_steps, *held_back, *first_layer * 2, ("verify",)]:
        ranks(2).run(play, *action, timeout=60)


@pytest.mark.parametrize("grad_mode", ["sharded", "full"])
def test_a_step_after_the_last_microbatch_failed_on_one_rank_and_all_zeroed(ranks, grad_mode):
    backward = ("backward", ([0], [1, 0]))
    failure = [(*backward, False), ("interrupt", [0, 1], False), ("step",)]
    start = ("start", {"grad_mode": grad_mode, "bucket_cap_mb": 1})
    for action in [start, *failure, (*backward, True), ("step",), *failure, (*backward, True), ("step",), ("verify",)]:
        ranks(2).run(play, *action, timeout=60)
