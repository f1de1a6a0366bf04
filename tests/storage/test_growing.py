"""A parameter that gets another shape after the optimizer was built."""

import copy

import pytest
import torch

import fused_dist_adam
from tests.harness import HYPER, Net, Ours, assert_same_training, batch, compare, new_model, rank, train

pytestmark = pytest.mark.slow


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = torch.nn.Embedding(10, 13), Net()

    def grow(self, rows=7):
        weight = self.embedding.weight
        weight.data = torch.cat([weight.data, batch(0, of=0).repeat(2, 1)[:rows]])

    def forward(self, x):
        return self.body(x + self.embedding.weight[-5:])


@pytest.mark.parametrize("then", ["train", "save", "load", "add a group"])
@pytest.mark.parametrize(("world", "size"), [(1, 1), (2, 2), (4, 2)])
def test_an_embedding_grows_before_the_first_step(check, mode, world, size, then):
    def script(run):
        run.model.grow()
        if then == "save":
            run.optimizer.load_state_dict(run.optimizer.state_dict())
        elif then == "load":
            trained = compare(train, make=lambda: copy.deepcopy(run.model)).optimizer.state_dict()
            run.optimizer.load_state_dict(trained)
        elif then == "add a group":
            run.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(3))]})
        return train(run)

    check(script, world, make=Tokens, grad_mode=mode, distributed_size=size, bucket_cap_mb=1)


def test_an_embedding_grows_before_the_model_is_wrapped(ranks):
    def run():
        runs = []
        for kind in (fused_dist_adam.AdamW, torch.optim.AdamW):
            model = new_model(Tokens)
            optimizer = kind(model.parameters(), **HYPER)
            model.grow()
            wrapper = torch.nn.parallel.DistributedDataParallel(model)
            for step in range(3):
                wrapper(batch(step)).backward()
                optimizer.step()
                optimizer.zero_grad()
            runs += model, optimizer
        assert_same_training(*runs)

    ranks(2).run(run)


@pytest.mark.parametrize(("steps", "rows"), [(0, (0, 7)), (0, (6, 7)), (1, (7, 7))])
def test_an_embedding_that_grows_unevenly_or_too_late_is_refused_on_all_ranks(ranks, mode, steps, rows):
    def run():
        ours = Ours(new_model(Tokens), lambda model: model.parameters(), {"grad_mode": mode})
        train(ours, steps)
        ours.model.grow(rows[rank()])
        with pytest.raises(RuntimeError, match="changed its dtype, device, shape"):
            train(ours, 1)

    ranks(2).run(run)
