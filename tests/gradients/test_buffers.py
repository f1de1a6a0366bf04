"""Without a wrapper, the model's buffers follow the first rank's, as under DDP."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import AdamW
from tests.gradients.test_without_wrapper import matches_ddp, usual
from tests.harness import (
    HYPER,
    Net,
    WithCodebook,
    assert_replicas_equal,
    batch,
    new_model,
    rank,
)


def take_step(forward, optimizer, no_sync, x, extra, passes):
    """`passes` says whether the `extra` batch is used, and how."""
    if passes == "no_sync":
        with no_sync():
            forward(extra).backward()
    (forward(x) + (forward(extra) if passes == "two forwards" else 0)).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("how", ["in place", "through data", "replaced"])
@pytest.mark.parametrize("loop", ["usual", "two forwards", "no_sync", "edited by rank 0", "evaluated by rank 0"])
def test_forward_reads_a_buffer_that_it_updates(ranks, how, loop):
    def script(model, forward, optimizer, no_sync):
        for step in range(4):
            take_step(forward, optimizer, no_sync, batch(step), batch(step + 9), loop)
            if not rank() and step == 2 and loop == "edited by rank 0":
                model.codebook += 1
            if not rank() and loop == "evaluated by rank 0":
                model.eval()(batch(0))
                model.train()
        with torch.no_grad():
            return forward.eval()(batch(0))

    ranks(2).run(lambda: matches_ddp(script, lambda: WithCodebook(how), overlap_param_sync=how == "replaced"))


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_reads_a_buffer_that_each_rank_edits_before_each_forward(ranks, how):
    def script(model, forward, optimizer, no_sync):
        if forward is model and how == "wrapped":
            forward = torch.compile(model, backend="eager", fullgraph=True)
        elif forward is model:
            model.compile(backend="eager", fullgraph=True)
        for step in range(3):
            model.codebook += batch(step)[0]
            forward(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    ranks(2).run(lambda: matches_ddp(script, WithCodebook))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ["torch's", "the script's"])
def test_each_call_of_a_compiled_model_counts_once(ranks, when, kind):
    def script():
        results = []
        for optimizer in (torch.optim.AdamW, AdamW):
            model = new_model(lambda: nn.Sequential(WithCodebook()) if kind == "torch's" else WithCodebook())
            forward = torch.compile(model, backend="eager", fullgraph=True) if when == "before" else None
            optimizer = optimizer(model.parameters(), **HYPER)
            forward = forward if when == "before" else torch.compile(model, backend="eager", fullgraph=True)
            forward = forward if isinstance(optimizer, AdamW) else nn.parallel.DistributedDataParallel(model)
            for step in range(3):
                with torch.no_grad():
                    teacher = forward(batch(step + 9))
                (teacher * forward(batch(step)) + forward(batch(7))).backward()
                optimizer.step()
                optimizer.zero_grad()
            results.append([*model.parameters()])
        torch.compiler.reset()
        torch.testing.assert_close(*results)

    ranks(2).run(script)


class Scaled(nn.Module):
    """Backward reads the buffer too."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(13, 13)
        self.register_buffer("scale", torch.ones(13))

    def forward(self, x):
        x = self.layer(x)
        self.scale.lerp_(x.detach().abs().mean(0), 0.5)
        return x * self.scale


@pytest.mark.parametrize("new", ["module", "buffer"])
def test_a_buffer_that_appears_in_mid_run_is_broadcast(ranks, new):
    def script():
        model = new_model()
        model.register_buffer("first", torch.tensor(0))
        model.extra, optimizer = nn.Identity(), AdamW(model.parameters())
        usual(model, model, optimizer, None)
        if new == "module":
            model.extra = nn.Identity()
            model.extra.register_buffer("mask", torch.tensor(rank()))
        else:
            model.register_buffer("mask", torch.tensor(rank()))
        usual(model, model, optimizer, None)
        assert [*model.buffers()] == [0, 0]

    ranks(2).run(script)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["scripted", "traced", "shortened"])
def test_the_whole_of_an_unusual_model_is_found(ranks, kind):
    def make():
        model = nn.Sequential(nn.Linear(13, 13).requires_grad_(False), nn.BatchNorm1d(13), Scaled(), nn.Tanh())
        if kind == "shortened":
            del model[-1]
            return model
        return torch.jit._script.script(model) if kind == "scripted" else torch.jit._trace.trace(model[:2], batch(0))

    def script(model, forward, optimizer, no_sync):
        usual(model, lambda x: forward(x).sin().mean(), optimizer, None)
        with torch.no_grad():
            return forward.eval()(batch(0))

    ranks(2).run(lambda: matches_ddp(script, make, lambda model: [p for p in model.parameters() if p.requires_grad]))


@pytest.mark.slow
def test_a_module_around_the_model_on_one_rank_raises_and_the_advice_works(ranks):
    def script():
        model = new_model(WithCodebook)
        exported = None if rank() else nn.Sequential(model, nn.Sigmoid())
        with pytest.raises(ValueError, match="all ranks call as model="):
            AdamW(model.parameters())
        usual(model, model, AdamW(model.parameters(), model=model), None)
        assert_replicas_equal(exported or model)

    ranks(2).run(script, timeout=60)


def test_broadcast_buffers_false_leaves_them_local(ranks):
    ranks(2).run(lambda: matches_ddp(usual, WithCodebook, ddp={"broadcast_buffers": False}, broadcast_buffers=False))


@pytest.mark.parametrize("who", [0, 1])
@pytest.mark.parametrize("how", ["never", "in place"])
def test_one_rank_fills_a_buffer_before_the_first_forward(ranks, who, how):
    def script(model, forward, optimizer, no_sync):
        if rank() == who:
            model.codebook.fill_(3)
        usual(model, lambda x: forward(x) + forward(2 * x), optimizer, None)

    ranks(2).run(lambda: matches_ddp(script, lambda: WithCodebook(how)), timeout=20)


@pytest.mark.parametrize("frozen", ["the model", "its norm"])
def test_one_rank_edits_statistics_that_training_reads_under_eval(ranks, frozen):
    def make():
        return nn.Sequential(nn.BatchNorm1d(13), Net())

    def script(model, forward, optimizer, no_sync):
        (model if frozen == "the model" else model[0]).eval()
        for _ in range(2):
            if not rank():
                model[0].running_mean.add_(1)
            usual(model, forward, optimizer, None)

    ranks(2).run(lambda: matches_ddp(script, make), timeout=20)


class Renormalized(nn.BatchNorm1d):
    def forward(self, x):
        return self.running_mean.clone() + super().forward(x)


def test_a_norm_layer_of_the_script_may_read_its_statistics_in_training(ranks):
    def script(model, forward, optimizer, no_sync):
        usual(model, lambda x: forward(x) + forward(2 * x), optimizer, None)

    ranks(2).run(lambda: matches_ddp(script, lambda: nn.Sequential(Renormalized(13, affine=False), Net())))


class Routed(Net):
    """It counts its tokens, and the script balances it by the counts of all ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(13))
        self.register_buffer("bias", torch.zeros(13))

    def forward(self, x):
        self.counts += (x > 0).sum(0)
        return super().forward(x + self.bias)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("when", ["before the step", "after the step"])
def test_the_script_sums_a_buffer_over_the_ranks_between_two_forwards(ranks, when, overlaps):
    def script(model, forward, optimizer, no_sync):
        def balance():
            dist.all_reduce(model.counts)
            model.bias.data -= 0.1 * (model.counts - model.counts.mean()).sign()

        if overlaps and forward is model:
            optimizer.attach(model)
        for step in range(4):
            forward(batch(step)).backward()
            for action in (balance, optimizer.step) if when == "before the step" else (optimizer.step, balance):
                action()
            optimizer.zero_grad()
        return model.counts

    ranks(2).run(lambda: matches_ddp(script, Routed, overlap_param_sync=overlaps))


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("every", [1, 3])
def test_the_script_averages_the_statistics_of_norm_layers(ranks, layers, every):
    def script(model, forward, optimizer, no_sync):
        for step in range(6):
            take_step(forward, optimizer, no_sync, batch(step), None, "one")
            for norm in model[:-1] if (step + 1) % every == 0 else ():
                for statistic in (norm.running_mean, norm.running_var):
                    dist.all_reduce(statistic)
                    statistic.data /= 2
        return [*model.buffers()]

    ranks(2).run(lambda: matches_ddp(script, lambda: nn.Sequential(*map(nn.BatchNorm1d, [13] * layers), Net())))


@pytest.mark.parametrize("teacher", ["first", "last"])
def test_the_model_is_its_own_teacher_under_no_grad(ranks, teacher):
    def script(model, forward, optimizer, no_sync):
        if not rank():
            model.codebook.fill_(3)
        for step in range(3):
            losses = []
            for has_grad in (False, True) if teacher == "first" else (True, False):
                with torch.set_grad_enabled(has_grad):
                    losses.append(forward(batch(step + 9 * has_grad)))
            (losses[0] * losses[1]).backward()
            optimizer.step()
            optimizer.zero_grad()

    ranks(2).run(lambda: matches_ddp(script, WithCodebook))


def test_an_uneven_edit_through_data_under_overlapped_gathers_raises_and_the_advice_works(ranks):
    def script(model, forward, optimizer, no_sync, follows_advice=True):
        if forward is model:
            optimizer.attach(model)
        usual(model, forward, optimizer, None)
        if not rank():
            (model.codebook if follows_advice else model.codebook.data).fill_(3)
        usual(model, forward, optimizer, None)

    def without_advice():
        model = new_model(WithCodebook)
        with pytest.raises(RuntimeError, match=r"without \.data"):
            script(model, model, AdamW(model.parameters(), overlap_param_sync=True), None, follows_advice=False)

    ranks(2).run(without_advice)
    ranks(2).run(lambda: matches_ddp(script, WithCodebook, overlap_param_sync=True))


def test_buffers_that_differ_in_shape_raise_and_the_advice_works(ranks):
    def script():
        model = new_model(WithCodebook)
        model.register_buffer("cache", torch.zeros(2))
        optimizer = AdamW(model.parameters())
        model.cache = torch.zeros(2 + rank())
        with pytest.raises(RuntimeError, match="broadcast_buffers=False"):
            usual(model, model, optimizer, None)
        with pytest.raises(ValueError, match=r"WithCodebook\.cache.*broadcast_buffers=False"):
            AdamW(model.parameters())
        model.zero_grad()
        usual(model, model, AdamW(model.parameters(), broadcast_buffers=False), None)
        assert_replicas_equal(model)

    ranks(2).run(script)
