"""Random mixtures of forwards, on all ranks or on one, and of edits to buffers, against real DDP.

`RANDOM_SCRIPTS=5000` draws that many new scripts, in place of the few fixed ones.
"""

import os
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

from fused_dist_adam import AdamW
from tests.harness import HYPER, WithCodebook, batch, impatient, new_model, rank

SCRIPTS = int(os.environ.get("RANDOM_SCRIPTS", 0))
WORLD = 3
SHORT_WHILE = 0.05

ON_ALL = ["teacher", "validation", "edit", "edit by the first", "edit by the last", "sum", "barrier", "no_sync pass"]
ON_ONE = ["sample", "evaluation", "evaluation with gradients", "try", "delay"]
INSIDE_A_STEP = ["teacher", "validation", "second forward", "evaluation", "sample", "delay"]
NEVER_REFUSED = {"teacher", "second forward", "no_sync pass", "barrier", "delay"}


def steps_of(before, inside):
    return st.lists(st.tuples(st.lists(before, max_size=3), st.lists(inside, max_size=2)), min_size=2, max_size=3)


def run(is_ours, how, steps, loner, overlaps):
    """Returns the outputs of the forwards that all ranks ran, and the weights."""
    model = new_model(lambda: WithCodebook(how, depth=1), seed=rank())
    forward = model if is_ours else DistributedDataParallel(model)
    optimizer = (AdamW if is_ours else torch.optim.AdamW)(
        model.parameters(), **HYPER, **{"overlap_param_sync": True} if is_ours and overlaps else {}
    )
    if is_ours and overlaps:
        optimizer.attach(model)
    batches, outputs = map(batch, range(100)), []

    def act(action):
        x, loss = next(batches), 0
        if action in ("teacher", "validation"):
            with torch.no_grad():
                output = forward.train(action == "teacher")(x)
            # After a forward without gradients, DDP leaves each rank the norm layer's statistics of its own batch.
            outputs.extend([output] if action == "teacher" or not rank() else [])
        elif action == "second forward":
            loss = forward(x)
        elif action == "no_sync pass":
            with (optimizer if is_ours else forward).no_sync():
                forward(x).backward()
        elif action in ("edit", {0: "edit by the first", WORLD - 1: "edit by the last"}.get(rank())):
            (model.codebook.data if how == "through data" else model.codebook).mul_(0.5).add_(1)
        elif action == "sum":
            dist.all_reduce(model.codebook)
        elif action == "barrier":
            dist.barrier()
        elif action == "delay" and rank() == loner:
            time.sleep(3 * SHORT_WHILE * is_ours)
        elif action in ON_ONE and rank() == loner:
            with nullcontext() if action in ("try", "evaluation with gradients") else torch.no_grad():
                model.train(action in ("sample", "try"))(x)
        forward.train()
        return loss

    for before, inside in steps:
        for action in before:
            act(action)
        loss = forward(next(batches)) + sum(map(act, inside))
        outputs.append(loss.detach())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs, [*model.parameters()]


def compare(*script):
    """Returns whether ours has refused the script."""
    expected = run(False, *script)
    try:
        actual = run(True, *script)
    except RuntimeError as error:
        assert "run a forward on different values of the model's buffers" in str(error)
        return True
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    return False


def scripts(before, inside):
    fixed = {"derandomize": not SCRIPTS, "max_examples": SCRIPTS or 20, "phases": [Phase.generate]}
    drawn = given(
        how=st.sampled_from(["never", "in place", "through data", "replaced"]),
        steps=steps_of(st.sampled_from(before), st.sampled_from(inside)),
        loner=st.sampled_from([0, WORLD - 1]),
        overlaps=st.booleans(),
    )
    return lambda check: settings(deadline=None, **fixed)(drawn(check))()


@pytest.mark.slow
@pytest.mark.timeout(300 + 5 * SCRIPTS)
def test_ranks_that_do_everything_together_match_ddp(ranks):
    @scripts(ON_ALL, ["teacher", "validation", "second forward"])
    def check(how, steps, loner, overlaps):
        overlaps = overlaps and how != "through data"  # such edits show too late for that, and are refused
        print(how, steps, overlaps)  # a failure on the ranks is reported without hypothesis's notes
        assert not any(ranks(WORLD).run(compare, how, steps, loner, overlaps))


@pytest.mark.slow
@pytest.mark.timeout(300 + 5 * SCRIPTS)
def test_with_a_rank_that_goes_its_own_way_all_match_ddp_or_all_raise(ranks):
    @scripts(ON_ALL + 2 * ON_ONE, INSIDE_A_STEP)
    def check(how, steps, loner, overlaps):
        print(how, steps, loner, overlaps)
        refusals = ranks(WORLD).run(impatient(lambda: compare(how, steps, loner, overlaps), SHORT_WHILE), timeout=100)
        print(refusals)
        actions = {action for step in steps for part in step for action in part}
        assert len(set(refusals)) == 1 and not (refusals[0] and actions <= NEVER_REFUSED)
