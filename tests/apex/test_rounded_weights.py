"""A narrow `param_sync_dtype` without master weights: as in Apex, each step starts from the rounded weights."""

import pytest
import torch

from tests.checkpoint.harness import Odd, build, train
from tests.harness import HYPER, assert_replicas_equal


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("wire", [torch.bfloat16, torch.float16])
def test_it_trains_as_adamw_that_rounds_after_each_step(ranks, backend, wire):
    def script():
        with pytest.warns(UserWarning, match="smaller than that rounding is lost"):
            model, optimizer = build(param_sync_dtype=wire, store_params=False, backend=backend)
        reference = Odd()
        theirs = torch.optim.AdamW(reference.parameters(), **HYPER)
        for step in range(4):
            train(model, optimizer, [step])
            train(reference, theirs, [step])
            for param in reference.parameters():
                param.data.copy_(param.data.to(wire))
        ours, expected = (torch.cat([p.detach().flatten() for p in each.parameters()]) for each in (model, reference))
        assert (ours != expected).float().mean() < 0.01  # those within rounding of a tie
        assert optimizer.memory_report()["master_weights"] == 0
        assert_replicas_equal(model)

    script()
    ranks(2).run(script)
