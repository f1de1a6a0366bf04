"""Device meshes, tensor parallelism and pipelines, each against one process that sees all the data."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS, Net, compare, new_model, train

STEPS = 3
CLIP = 0.05


@pytest.mark.parametrize("names", [("replicate", "shard"), ("shard", "replicate"), ("dp_shard", "dp_replicate")])
def test_mesh_axes_are_chosen_by_name(ranks, names):
    def script():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        topology = compare(train, device_mesh=mesh).optimizer._engine.topology
        assert topology.shard_group is mesh.get_group(next(name for name in names if "shard" in name))
        assert topology.replicas == 2

    ranks(4).run(script)


@pytest.mark.parametrize(("names", "message"), [(("dp", "pp"), "axis 'pp'"), (None, "no names")])
def test_an_axis_that_is_not_accounted_for_is_refused(ranks, names, message):
    def script():
        with pytest.raises(ValueError, match=message):
            fused_dist_adam.AdamW(Net().parameters(), device_mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=names))

    ranks(4).run(script)


def data(step, replica):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return torch.randn(2, 8, 4, 12, generator=generator)


def in_one_process(model, replicas):
    optimizer, norms = torch.optim.AdamW(model.parameters(), **HYPER), []
    for step in range(STEPS):
        inputs, targets = torch.cat([data(step, replica) for replica in range(replicas)], dim=1)
        nn.functional.mse_loss(model(inputs), targets).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > CLIP
    return norms


def mlp():
    return nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12), nn.Linear(12, 22), nn.Tanh(), nn.Linear(22, 12))


@pytest.mark.parametrize(
    ("replicas", "names", "options"),
    [
        (2, ("dp", "tp"), {}),
        (2, ("tp", "dp"), {}),
        (2, ("dp", "tp"), {"grad_mode": "full"}),
        (2, ("replicate", "tp"), {"static_graph": True}),
        (1, ("dp", "tp"), {}),
    ],
    ids=str,
)
def test_tensor_and_sequence_parallel_weights(ranks, replicas, names, options):
    def script():
        mesh = init_device_mesh("cpu", [2 if name == "tp" else replicas for name in names], mesh_dim_names=names)
        reference, model = new_model(mlp), new_model(mlp)
        expected = in_one_process(reference, replicas)
        plan = {
            "0": ColwiseParallel(output_layouts=Shard(1)),
            "1": SequenceParallel(),
            "2": ColwiseParallel(input_layouts=Shard(1)),
            "4": RowwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tp"], plan)
        optimizer = fused_dist_adam.AdamW(model.parameters(), device_mesh=mesh, **HYPER, **TINY_BUCKETS, **options)
        for step in range(STEPS):
            inputs, targets = data(step, mesh.get_local_rank(next(name for name in names if name != "tp")))
            for half in (slice(4), slice(4, 8)):
                (nn.functional.mse_loss(model(inputs[half]), targets[half]) / 2).backward()
            stock = step == 1 and replicas > 1 and not options
            norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP) if stock else optimizer.clip_grad_norm(CLIP)
            torch.testing.assert_close(norm, expected[step])
            assert optimizer.full_grad(model[2].weight).placements == model[2].weight.placements
            optimizer.step()
            optimizer.zero_grad()
        assert all(isinstance(param, DTensor) for param in model.parameters())
        torch.testing.assert_close([p.full_tensor() for p in model.parameters()], list(reference.parameters()))

    ranks(2 * replicas).run(script)


@pytest.mark.parametrize(
    ("schedule", "stages"),
    [("ScheduleGPipe", 2), ("Schedule1F1B", 2), ("ScheduleInterleaved1F1B", 4), ("ScheduleInterleavedZeroBubble", 4)],
)
def test_pipeline_schedules_reduce_once_a_step(ranks, schedule, stages):
    def make():
        return nn.Sequential(*(nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(stages)))

    def script():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        reference, model, position = new_model(make), new_model(make), mesh.get_local_rank("pp")
        expected = in_one_process(reference, 2)
        mine = model[position::2]
        built = [
            pipelining.PipelineStage(model[index], index, stages, torch.device("cpu"), group=mesh.get_group("pp"))
            for index in range(position, stages, 2)
        ]
        runner = getattr(pipelining, schedule)(built if stages > 2 else built[0], 4, loss_fn=nn.functional.mse_loss)
        optimizer = fused_dist_adam.AdamW(mine.parameters(), device_mesh=mesh["dp"], **HYPER)
        transport, reductions = optimizer._engine.domain.transport, []
        reduce = transport.reduce
        transport.reduce = lambda *args: (reductions.append(args), reduce(*args))[1]
        for step in range(STEPS):
            inputs, targets = data(step, mesh.get_local_rank("dp"))
            with optimizer.no_sync():
                runner.step(inputs) if position == 0 else runner.step(target=targets)
            optimizer.grad_sync()
            torch.testing.assert_close(optimizer.clip_grad_norm(CLIP, across=mesh.get_group("pp")), expected[step])
            optimizer.step()
            optimizer.zero_grad()
        assert len(reductions) == STEPS
        torch.testing.assert_close(list(mine.parameters()), list(reference[position::2].parameters()))
        dist.barrier()

    ranks(4).run(script)
