"""A model that is converted after its optimizer was built, and before there is any state."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from fused_dist_adam import AdamW, AdamW8bit
from tests.harness import HYPER, TINY_BUCKETS, batch, new_model, rank

CONVERSIONS = {
    "to bf16": (torch.float32, lambda model: model.bfloat16()),
    "to fp32": (torch.bfloat16, lambda model: model.float()),
    "to fp64": (torch.float32, lambda model: model.double()),
    "one layer": (torch.float32, lambda model: model.layers[1].bfloat16()),
}


def train(model, optimizer, steps=2):
    for step in range(steps):
        model(batch(step)).backward()
        optimizer.clip_grad_norm(0.05)
        optimizer.step()
        optimizer.zero_grad()
    return [param.detach().clone() for param in model.parameters()], optimizer.state_dict()["state"]


def new_optimizer(model, kind=AdamW, **options):
    return kind(model.parameters(), **HYPER | TINY_BUCKETS | options)


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("mode", ["auto", "full", "wrapped"])
def test_it_trains_as_if_the_model_had_been_converted_first(ranks, conversion, mode):
    def run(converts_first):
        dtype, convert = CONVERSIONS[conversion]
        model = new_model().to(dtype)
        model.layers[3].bias.requires_grad_(False)
        if converts_first:
            convert(model)
        optimizer = new_optimizer(model, grad_mode="full" if mode == "full" else "auto")
        convert(model)
        return train(DistributedDataParallel(model) if mode == "wrapped" else model, optimizer)

    ranks(2).run(lambda: torch.testing.assert_close(run(False), run(True), rtol=0, atol=0))


@pytest.mark.parametrize("mode", ["sharded", "full"])
def test_zero_grad_and_memory_report_may_come_before_it(ranks, mode):
    def run(model):
        optimizer = new_optimizer(model, grad_mode=mode)
        optimizer.zero_grad()
        optimizer.memory_report()
        return train(model.bfloat16(), optimizer)

    ranks(2).run(lambda: torch.testing.assert_close(run(new_model()), run(new_model().bfloat16()), rtol=0, atol=0))


def test_a_move_to_another_device_gets_a_new_engine_or_an_error(ranks):
    def moved():
        """There is no second device here, so the engine is told that it was built on one."""
        model = new_model()
        optimizer = new_optimizer(model)
        for info in optimizer._engine.infos:
            info.device = torch.device("cpu", 0)
        return model, optimizer, optimizer._engine

    def script():
        model = new_model()
        expected = train(DistributedDataParallel(model), new_optimizer(model))
        model, optimizer, engine = moved()
        torch.testing.assert_close(train(DistributedDataParallel(model), optimizer), expected, rtol=0, atol=0)
        assert optimizer._engine is not engine and optimizer.distributed_size == 2
        with pytest.raises(RuntimeError, match="Move the model before building the optimizer"):
            train(*moved()[:2])

    ranks(2).run(script)


@pytest.mark.parametrize(("steps", "dtypes"), [(0, "float32 bfloat16"), (0, "float16 bfloat16"), (1, "half half")])
def test_a_conversion_that_is_uneven_or_late_is_refused_on_all_ranks(ranks, mode, steps, dtypes):
    def script():
        model = new_model()
        optimizer = new_optimizer(model, grad_mode=mode)
        if steps:
            train(model, optimizer, steps)
        model.to(getattr(torch, dtypes.split()[rank()]))
        with pytest.raises(RuntimeError, match="changed its dtype"):
            train(model, optimizer)

    ranks(2).run(script)


def test_a_conversion_that_the_constructor_would_refuse_is_refused(ranks):
    def script():
        model = new_model()
        optimizer = new_optimizer(model, AdamW8bit)
        with pytest.raises(ValueError, match="is float64"):
            train(model.double(), optimizer)
        model.zero_grad()
        train(model.bfloat16(), optimizer)

    ranks(2).run(script)
