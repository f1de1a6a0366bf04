"""Without a wrapper, the model's buffers follow the first rank's, as under DDP."""

import copy
import functools
import os
import pickle
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel as DDP

from fused_dist_adam import AdamW
from fused_dist_adam.comm.rendezvous import Rendezvous
from tests.gradients.test_without_wrapper import matches_ddp, usual
from tests.harness import (
    HYPER,
    Net,
    WithCodebook,
    assert_replicas_equal,
    batch,
    impatient,
    new_model,
    rank,
)
from tests.ranks import _context


@pytest.mark.parametrize("how", ["in place", "through data", "replaced"])
@pytest.mark.parametrize("loop", ["usual", "two forwards", "no_sync", "edited by rank 0", "evaluated by rank 0"])
def test_forward_reads_a_buffer_that_it_updates(ranks, how, loop):
    def script(model, forward, optimizer, no_sync):
        for step in range(4):
            if loop == "no_sync":
                with no_sync():
                    forward(batch(step + 9)).backward()
            (forward(batch(step)) + (forward(batch(step + 9)) if loop == "two forwards" else 0)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if not rank() and step == 2 and loop == "edited by rank 0":
                model.codebook += 1
            if not rank() and loop == "evaluated by rank 0":
                model.eval()(batch(0))
                model.train()
        with torch.no_grad():
            return forward.eval()(batch(0))

    ranks(2).run(lambda: matches_ddp(script, lambda: WithCodebook(how), overlap_param_sync=how == "replaced"))


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_reads_a_buffer_that_each_rank_edits_after_the_step(ranks, how):
    def script(model, forward, optimizer, no_sync):
        if forward is model and how == "wrapped":
            forward = torch.compile(model, backend="eager", fullgraph=True)
        elif forward is model:
            model.compile(backend="eager", fullgraph=True)
        for step in range(3):
            forward(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            model.codebook += batch(step)[0]

    ranks(2).run(lambda: matches_ddp(script, lambda: WithCodebook("never")))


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


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_gan_in_one_container_matches_a_wrapper_for_each_half(ranks, retain_graph):
    def script():
        results = []
        for kind in (torch.optim.AdamW, AdamW):
            gan = new_model(lambda: nn.ModuleList([Scaled(), Scaled()]), seed=rank())
            generator, critic = gan if kind is AdamW else map(DDP, gan)
            of_generator, of_critic = (kind(half.parameters(), **HYPER) for half in gan)
            for step in range(3):
                fake = generator(batch(step))
                of_critic.zero_grad()
                critic(fake.detach()).square().mean().backward()
                of_critic.step()
                of_generator.zero_grad()
                critic(fake).mean().backward(retain_graph=retain_graph)
                of_generator.step()
            results.append([*gan.parameters()])
        torch.testing.assert_close(*results)

    ranks(2).run(script)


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


def test_one_rank_gives_the_model_its_first_buffer(ranks):
    def script(model, forward, optimizer, no_sync):
        usual(model, forward, optimizer, None)
        if not rank():
            model.register_buffer("cache", torch.ones(2))
        usual(model, forward, optimizer, None)

    ranks(2).run(lambda: matches_ddp(script), timeout=20)


def test_a_late_rank_gets_the_first_ranks_buffers_beside_an_older_optimizer_for_experts(ranks):
    def script():
        model, pair = new_model(WithCodebook), [dist.new_group(each) for each in ([0, 2], [1, 3])][rank() % 2]
        experts = AdamW(model.layers[0].parameters(), process_group=pair, model=model)
        optimizer = AdamW(model.layers[1:].parameters(), model=model)
        optimizer.register_step_post_hook(lambda *arguments: experts.step() or experts.zero_grad())
        usual(model, model, optimizer, None)
        own, store = model.codebook.clone(), pair.get_group_store()
        store.wait(["has gone on"] if rank() == 2 else [])
        with torch.no_grad():
            model.eval()(batch(0))
        store.set("has gone on", "")
        return own, model.codebook

    results = ranks(4).run(impatient(script, 1), timeout=60)
    assert all(torch.equal(read, results[0][0]) for _, read in results)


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_one_rank_exports_a_model_that_has_buffers(ranks):
    def script():
        model = new_model(Scaled)
        optimizer = AdamW(model.parameters())
        usual(model, lambda x: model(x).sum(), optimizer, None)
        if not rank():
            torch.jit._trace.trace(model, batch(0), check_trace=False)
            twin = torch.jit._script.script(copy.deepcopy(model))
            torch.testing.assert_close(torch.jit._script.script(model)(batch(0)), twin(batch(0)))
        usual(model, lambda x: model(x).sum(), optimizer, None)
        assert_replicas_equal(model)

    ranks(2).run(script, timeout=60)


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


def test_one_rank_may_try_the_model_and_it_can_be_copied_and_compiled(ranks):
    def script():
        model = new_model(lambda: WithCodebook("never"))
        optimizer = AdamW(model.parameters())
        if rank():
            model(batch(0))
        usual(model, model, optimizer, None)
        if rank():
            for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                twin(batch(0)).backward()
        usual(model, torch.compile(model, backend="eager", fullgraph=True), optimizer, None)
        return model.norm.running_mean

    assert torch.equal(*ranks(2).run(script))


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


@pytest.mark.parametrize("who", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("passes", ["one", "two forwards", "accumulated"])
def test_ranks_evaluate_alone_and_stay_under_eval(ranks, who, passes):
    def script(model, forward, optimizer, no_sync):
        for step in range(5):
            if step == 2 and rank() in who:
                model.eval()(batch(9))
            if step == 4:
                model.train()
            if passes == "accumulated":
                with no_sync():
                    forward(batch(step + 10)).backward()
            (forward(batch(step)) + (forward(batch(step + 10)) if passes == "two forwards" else 0)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def make():
        model = WithCodebook("never")
        model.norm = nn.Identity()
        return model

    ranks(2).run(lambda: matches_ddp(script, make), timeout=40)


def test_a_buffer_that_changes_while_one_rank_stays_under_eval_raises_and_the_advice_works(ranks):
    def script():
        model = new_model(WithCodebook)
        optimizer = AdamW(model.parameters())
        usual(model, model, optimizer, None)
        model.eval() if rank() else model.codebook.fill_(3)
        with pytest.raises(RuntimeError, match="leave the model in the others' mode"):
            usual(model, model, optimizer, None)
        optimizer.zero_grad()
        usual(model.train(), model, optimizer, None)
        assert_replicas_equal(model)

    ranks(2).run(script, timeout=40)


class Gathering(WithCodebook):
    """As a contrastive loss does, forward sums over the ranks while it trains."""

    def forward(self, x, is_alone=False):
        if not is_alone:
            dist.all_reduce(total := x.clone())
            x = x + total
        return super().forward(x)


@pytest.mark.parametrize("who", [0, 1])
def test_a_rank_stays_under_eval_in_a_model_that_has_collectives(ranks, who):
    def script(model, forward, optimizer, no_sync):
        usual(model, forward, optimizer, None)
        if rank() == who:
            model.eval()(batch(9), is_alone=True)
        usual(model, forward, optimizer, None)

    ranks(2).run(impatient(lambda: matches_ddp(script, lambda: Gathering("never"))), timeout=40)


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


@pytest.mark.parametrize("before", ["a forward on all", "a try on one", "an evaluation on one"])
def test_buffers_are_filled_after_earlier_forwards(ranks, before):
    def script(model, forward, optimizer, no_sync):
        if before == "a forward on all":
            forward(batch(9))
        elif not rank():
            model.train(before == "a try on one")(batch(9))
            model.train()
        dist.barrier()
        if not rank() or before == "a try on one":
            model.codebook.fill_(3)
            time.sleep(0.05)
        usual(model, forward, optimizer, None)

    ranks(2).run(impatient(lambda: matches_ddp(script, lambda: WithCodebook("never")), 1), timeout=40)


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_is_late_for_the_first_of_two_forwards_that_change_a_buffer(ranks, late):
    def script(model, forward, optimizer, no_sync):
        if rank() == 0 == late:
            model.codebook.fill_(3)
        time.sleep(0.3 * (rank() == late))
        usual(model, lambda x: forward(x) + forward(2 * x), optimizer, None)

    ranks(2).run(impatient(lambda: matches_ddp(script, WithCodebook), 0.1 if late else 5), timeout=40)


@pytest.mark.parametrize("who", [0, 1])
def test_one_rank_tries_the_model_while_the_others_wait_for_it(ranks, who):
    def script(model, forward, optimizer, no_sync):
        for _ in range(2):
            for _ in range(3 * (rank() == who)):
                model(batch(0))
            dist.barrier()
            usual(model, forward, optimizer, None)

    ranks(2).run(impatient(lambda: matches_ddp(script, lambda: WithCodebook("never"))), timeout=20)


@pytest.mark.parametrize("mistake", ["a late fill", "a try", "an evaluation of other values", "uneven batches"])
def test_forwards_that_may_have_read_different_buffers_raise_and_the_advice_works(ranks, mistake):
    def script(model, forward, optimizer, no_sync, follows_advice=True):
        store, barrier = dist.group.WORLD.get_group_store(), dist.barrier if follows_advice else lambda: None
        if mistake == "a late fill" and rank():
            store.wait([] if follows_advice else ["has gone on"])
            model.codebook.fill_(3)
        elif mistake == "a late fill" and not follows_advice:
            model.register_forward_hook(lambda *arguments: store.set("has gone on", ""))
        elif mistake == "a try" and not rank():
            impatient(lambda: model(batch(0)))()
        elif mistake == "an evaluation of other values":
            with torch.no_grad():
                forward.eval()(batch(0))
                barrier()
                if not rank():
                    own, model.codebook = model.codebook, model.codebook + 1
                    impatient(lambda: model(batch(1)))()
                    model.codebook = own
            forward.train()
        elif mistake == "uneven batches":
            with torch.no_grad():
                for step in range(2 if follows_advice else 1 + rank()):
                    forward(batch(step))
        barrier()
        usual(model, forward, optimizer, None)

    def without_advice():
        model = new_model(WithCodebook)
        with pytest.raises(RuntimeError, match=r"barrier\(\) before and after.*equally many batches"):
            script(model, model, AdamW(model.parameters()), None, follows_advice=False)

    ranks(2).run(impatient(without_advice), timeout=20)
    ranks(2).run(lambda: matches_ddp(script, WithCodebook), timeout=40)


@pytest.mark.parametrize("is_given", [False, True])
def test_all_ranks_validate_after_the_first_has_edited_a_buffer_and_evaluated_alone(ranks, is_given):
    def script(group, model, forward, optimizer, no_sync):
        usual(model, forward, optimizer, None)
        with torch.no_grad():
            if not rank():
                model.codebook.mul_(2)
                impatient(lambda: model.eval()(batch(0)))()
            dist.barrier(group)
            return forward.eval()(batch(1))

    def run():
        group = dist.new_group() if is_given else None
        matches_ddp(functools.partial(script, group), WithCodebook, process_group=group)

    ranks(2).run(run, timeout=40)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["jacrev", "make_fx", "functional_call", "a worker"])
def test_a_call_that_is_not_the_models_own_forward_asks_no_other_rank(ranks, how):
    def script():
        model = new_model(lambda: WithCodebook("never")).eval()
        optimizer = AdamW(model.parameters())
        usual(model, model, optimizer, None)
        with mock.patch.object(Rendezvous, "attend", side_effect=AssertionError):
            if how == "jacrev":
                torch.func.jacrev(model)(batch(0))
            elif how == "make_fx":
                assert "c10d" not in make_fx(model)(batch(0)).code
            elif how == "functional_call":
                torch.func.functional_call(model, copy.deepcopy(model.state_dict()), batch(0))
            elif not (child := os.fork()):
                try:
                    os._exit(int(model(batch(0)).isnan()))
                finally:
                    os._exit(1)
            else:
                assert os.waitpid(child, 0)[1] == 0
            with pytest.raises(AssertionError):
                model(batch(0))

    ranks(2).run(script, timeout=60)


def _evaluate_last(number, folder, editors, is_late):
    os.dup2(os.open(folder / f"log{number}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=2)
    model, store = new_model(lambda: WithCodebook("never")), dist.group.WORLD.get_group_store()
    optimizer = AdamW(model.parameters())
    usual(model, model, optimizer, None)
    if number in editors:
        model.codebook.add_(1)
    store.wait(["has gone on"] if is_late else [])
    with torch.no_grad():
        impatient(lambda: model.eval()(batch(0)))()
    store.set("has gone on", "")
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("editors", "late", "statuses"), [([0], 0, [1, 0]), ([0], 1, [0, 1]), ([0, 1], 0, [0, 0]), ([1], 1, [0, 0])]
)
def test_a_last_evaluation_on_different_buffers_fails_the_late_rank_at_exit(tmp_path, editors, late, statuses):
    processes = [_context.Process(target=_evaluate_last, args=(n, tmp_path, editors, n == late)) for n in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(90)
        process.kill()
    assert [process.exitcode for process in processes] == statuses
    assert ("different values of the model's buffers" in (tmp_path / f"log{late}").read_text()) == any(statuses)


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
