"""A backward runs out of memory on some ranks, and the script drops that batch on all and goes on."""

import pytest
import torch

from fused_dist_adam.comm.transport.base import Pool
from tests.harness import Ours, batch, rank, train


def out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def loss_that_fails(run, patch, where):
    x, model = batch(9).requires_grad_(), run.model
    middle = x + torch.tanh(model.layers[0](x))
    loss = model(middle, [1, 2, 3])
    if where == "in our buffers":
        take = Pool.take
        patch.setattr(Pool, "take", lambda *_: patch.setattr(Pool, "take", take) or out_of_memory())
    elif where is not None:
        {"at the start": loss, "midway": middle, "at the end": x}[where].register_hook(out_of_memory)
    return loss


@pytest.mark.parametrize("transport", ["gloo", "native"])
@pytest.mark.parametrize(
    "places",
    [
        ("midway", None),
        ("at the end", None),
        ("in our buffers", None),
        ("at the start", "at the start"),
        ("midway", "at the end"),
    ],
    ids=str,
)
def test_training_goes_on_without_that_batch(check, transport, places):
    def script(run):
        train(run, 2)
        if isinstance(run, Ours):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"of memory|another rank"):
                loss_that_fails(run, patch, places[rank()]).backward()
            run.optimizer.zero_grad()
        return train(run, 2)

    check(script, env={"FUSED_DIST_ADAM_TRANSPORT": transport})


def test_a_rank_that_fails_before_its_first_gradient_hears_of_the_others_in_its_next_backward(check):
    def script(run):
        train(run, 2)
        if isinstance(run, Ours):
            with pytest.raises(torch.OutOfMemoryError):
                loss_that_fails(run, None, "midway" if rank() else "at the start").backward()
            run.optimizer.zero_grad()
            if not rank():
                with pytest.raises(RuntimeError, match="another rank"):
                    run.model(batch(0)).backward()
                run.optimizer.zero_grad()
        return train(run, 2)

    check(script)
