"""A rank's part of the state never passes for the whole."""

import copy
import io
import warnings

import pytest
import torch

import fused_dist_adam
from tests.harness import compare, train

pytestmark = pytest.mark.slow

WHOLE_USES = {
    "indexing": lambda part: part[:1],
    "resetting rows": lambda part: part.__setitem__([0], 0),
    "index_fill_": lambda part: part.index_fill_(0, torch.tensor([0]), 0),
    "a norm": lambda part: part.norm(),
    "norms of a list": lambda part: torch._foreach_norm([part]),
    "a mean of roots": lambda part: part.data.abs().sqrt().mean(),
    "a reshape": lambda part: part.view(1, -1),
    "a softmax": lambda part: part.softmax(0),
    "a mask": lambda part: part.mul_(torch.arange(len(part)) % 2),
    "a comparison": lambda part: torch.equal(part, part.abs()),
    "numpy": lambda part: part.numpy(),
    "saving": lambda part: torch.save({"part": part}, io.BytesIO()),
}


@pytest.mark.parametrize("use", WHOLE_USES)
def test_taking_a_part_for_the_whole_is_refused_and_to_local_means_the_part(ranks, use):
    def script():
        run = compare(train)
        part = run.optimizer.state[run.model.layers[0].weight]["exp_avg"]
        plain = torch.zeros(part.shape).copy_(part)
        with pytest.raises(RuntimeError, match=r"full_state.*to_local"):
            WHOLE_USES[use](part)
        assert torch.equal(part.to_local(), plain)
        torch.testing.assert_close(WHOLE_USES[use](part.to_local()), WHOLE_USES[use](plain), rtol=0, atol=0)
        torch.testing.assert_close(torch.zeros(part.shape).copy_(part), plain, rtol=0, atol=0)

    ranks(2).run(script)


@pytest.mark.parametrize("kind", [fused_dist_adam.AdamW, fused_dist_adam.AdamW8bit])
def test_a_script_that_picks_the_moments_by_their_shape_finds_the_parts(ranks, kind):
    def script():
        weight = torch.nn.Parameter(torch.ones(64, 32))
        optimizer = kind([weight])
        weight.sum().backward()
        optimizer.step()
        entry = optimizer.state[weight]
        assert [key for key, value in entry.items() if weight.shape != value.size()] == ["step"]
        for value in (value for value in entry.values() if value.shape == weight.shape):
            assert value.shape == (1024,) != (32, 64) != value.shape
            assert value.ndim == value.dim() == 2 and {value.shape} == {(1024,)} and (2,) + value.shape == (2, 1024)  # noqa: RUF005
            assert type(copy.copy(value.shape)) is torch.Size
            value.zero_()
        assert not any(optimizer.state_norms()[weight].values())

    ranks(2).run(script)


def test_elementwise_work_on_a_part_is_silent(ranks):
    def script():
        run = compare(train)
        entry = run.optimizer.state[run.model.layers[0].weight]
        part = entry["exp_avg"]
        with warnings.catch_warnings(action="error"):
            part.mul_(0.5).clamp_(-1, 1).add_(entry["exp_avg_sq"].sqrt())
            torch._foreach_mul_([part], 2)
            entry["exp_avg"] = torch.zeros_like(part).to("cpu", copy=True)
            assert len(part) == part.numel() == part.shape[0] and part.nbytes and f"{part!r}" and part.new_zeros(3).ndim
            copy.deepcopy(entry), float(entry["step"])
            train(run, 1)
            run.optimizer.load_state_dict(run.optimizer.state_dict())
            run.optimizer.state_dict(sharded=True)

    ranks(2).run(script)


def test_the_part_of_another_rank_or_parameter_is_refused(ranks):
    def script():
        first, second = params = [torch.nn.Parameter(torch.ones(shape)) for shape in ((16, 32), (32, 16))]
        optimizer = fused_dist_adam.AdamW([{"params": [param]} for param in params])
        with pytest.raises(RuntimeError, match=r"optimizer\.state_dict"):
            torch.save(optimizer.state[first], io.BytesIO())
        with pytest.raises(RuntimeError, match="needs the whole tensor"):
            torch.distributed.broadcast(optimizer.state[first]["exp_avg"], 0)
        optimizer.state[first] = copy.deepcopy(optimizer.state[second])
        (first.sum() + second.sum()).backward()
        with pytest.raises(RuntimeError, match="nor this rank's part"):
            optimizer.step()

    ranks(2).run(script)
