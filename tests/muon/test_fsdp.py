"""Parameters that FSDP2 has sharded are orthogonalized as whole matrices."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from fused_dist_adam import Muon, MuonAdamW
from fused_dist_adam._platform import torch_private
from tests.fsdp.harness import build, mesh_of, whole
from tests.harness import new_model

from .harness import (
    ADAM,
    MUON,
    ROUNDING,
    SHARED,
    Net,
    Torchs,
    assert_near,
    new_params,
    newton_schulz,
    noise,
    samples,
    train,
)


@pytest.mark.parametrize(("layout", "world"), [("fsdp", 2), ("hsdp", 4)])
def test_it_trains_and_resumes_as_torch_does_under_ddp(ranks, layout, world):
    def script():
        model, saved = fully_shard(new_model(Net), mesh=mesh_of(layout)), None
        for step in range(3):
            optimizer = MuonAdamW(model, **SHARED | MUON | ADAM, offload_state=step == 1)
            if saved:
                optimizer.load_state_dict(saved)
            model(samples(step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
            saved = optimizer.state_dict(sharded=False)
        weights = list(map(whole, model.parameters()))
        assert_near(weights, train(Torchs()).weights(), ROUNDING, list(new_model(Net).parameters()))
        return weights

    first, *others = ranks(world).run(script)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


class Weighted(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, factors):
        return (self.weight * factors).sum()


@pytest.mark.parametrize(
    ("shape", "dim", "options", "cut"),
    [
        ((3, 20), 0, {}, lambda t: [t]),  # one shard is empty
        ((49, 21), 0, {"row_splits": [35, 7, 7]}, lambda t: t.split([35, 7, 7])),
        ((30, 12), 1, {"row_splits": 2}, lambda t: t.chunk(2)),
        ((5, 12, 20), 0, {"extra_dims": "batch"}, torch.unbind),
        ((3, 12, 20), 1, {"extra_dims": "batch", "row_splits": 3}, lambda t: t.reshape(9, 4, 20)),
        ((3, 12, 20), 2, {"extra_dims": "batch"}, torch.unbind),
        ((10, 8, 3), 1, {"extra_dims": "flatten"}, lambda t: [t.flatten(1)]),
    ],
    ids=lambda value: "" if callable(value) else str(value),
)
def test_shards_along_any_dimension(ranks, shape, dim, options, cut):
    def script():
        model = Weighted(nn.Parameter(torch.zeros(shape)))
        fully_shard(model, mesh=mesh_of("fsdp"), shard_placement_fn=lambda param: Shard(dim))
        optimizer = Muon(model.parameters(), lr=1.0, adjust_lr_fn="spectral_unclamped", **options)
        model(noise(shape, 0)).backward()
        optimizer.step()
        expected = [-newton_schulz(each) * (each.shape[0] / each.shape[1]) ** 0.5 for each in cut(noise(shape, 0))]
        assert_near(cut(whole(model.weight)), expected, ROUNDING)

    ranks(4).run(script)


def test_shards_on_the_host_need_a_backend_that_can_send_them(ranks):
    def script():
        model, policy = Weighted(nn.Parameter(torch.zeros(12, 20))), CPUOffloadPolicy(pin_memory=False)
        fully_shard(model, mesh=mesh_of("fsdp"), offload_policy=policy)
        as_on_nccl_alone = mock.patch.object(torch_private, "backend_for", lambda group, device: None)
        with as_on_nccl_alone, pytest.raises(ValueError, match="CPUOffloadPolicy"):
            Muon(model.parameters())
        optimizer = Muon(model.parameters(), lr=1.0)
        model(noise((12, 20), 0)).backward()
        optimizer.step()
        assert_near([whole(model.weight)], [-newton_schulz(noise((12, 20), 0))], ROUNDING)

    ranks(2).run(script)


def test_tensor_parallelism_is_refused_by_name_with_and_without_fsdp(ranks):
    def script():
        model, _ = build(lambda params, **options: None, "tp")
        with pytest.raises(ValueError, match=r"'2\.weight' is split by tensor parallelism"):
            MuonAdamW(model, head=model[5])
        mesh = mesh_of("tp")
        split = nn.Parameter(distribute_tensor(new_params([(8, 8)])[0].detach(), mesh["tp"], [Shard(0)]))
        with pytest.raises(ValueError, match="is split by tensor parallelism"):
            Muon([split], device_mesh=mesh["dp"])
        dist.barrier()

    ranks(4).run(script)


def test_experts_that_a_dtensor_spreads_whole_are_not_tensor_parallel(ranks):
    def script():
        mesh, shape = mesh_of("tp"), (6, 12, 20)
        experts = nn.Parameter(distribute_tensor(torch.zeros(shape), mesh["tp"], [Shard(0)]))
        optimizer = Muon([experts], lr=1.0, extra_dims="batch", device_mesh=mesh["dp"])
        (experts.to_local() * noise(shape, 0).chunk(2)[mesh["tp"].get_local_rank()]).sum().backward()
        optimizer.step()
        assert_near(whole(experts), [-newton_schulz(each) for each in noise(shape, 0)], ROUNDING)

    ranks(4).run(script)
