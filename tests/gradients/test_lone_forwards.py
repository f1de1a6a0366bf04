"""Without a wrapper, a rank runs a model with buffers alone, or comes to a forward long after the others."""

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

from fused_dist_adam import AdamW
from fused_dist_adam.comm.rendezvous import Rendezvous
from tests.gradients.test_buffers import Scaled, take_step
from tests.gradients.test_without_wrapper import matches_ddp, usual
from tests.harness import (
    WithCodebook,
    assert_replicas_equal,
    batch,
    impatient,
    new_model,
    rank,
)
from tests.ranks import _context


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
        model.eval()(batch(0))
        return model.norm.running_mean

    assert torch.equal(*ranks(2).run(script))


@pytest.mark.parametrize("who", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("passes", ["one", "two forwards", "no_sync"])
def test_ranks_evaluate_alone_and_stay_under_eval(ranks, who, passes):
    def script(model, forward, optimizer, no_sync):
        for step in range(5):
            if step == 2 and rank() in who:
                model.eval()(batch(9))
            if step == 4:
                model.train()
            take_step(forward, optimizer, no_sync, batch(step), batch(step + 10), passes)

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


def test_a_sum_after_another_rank_than_the_first_has_evaluated_alone_raises_and_the_advice_works(ranks):
    def script(model, forward, optimizer, no_sync, follows_advice=True):
        def evaluate():
            if rank():
                with torch.no_grad():
                    impatient(lambda: model.eval()(batch(9)))()
                model.train()

        for step in range(2):
            take_step(forward, optimizer, no_sync, batch(step), None, "one")
            actions = [lambda: dist.all_reduce(model.codebook), evaluate]
            for action in actions if follows_advice else reversed(actions):
                action()

    def without_advice():
        model = new_model(WithCodebook)
        with pytest.raises(RuntimeError, match="do that before a rank runs it alone"):
            script(model, model, AdamW(model.parameters()), None, follows_advice=False)

    ranks(2).run(without_advice, timeout=20)
    ranks(2).run(lambda: matches_ddp(script, WithCodebook), timeout=20)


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
