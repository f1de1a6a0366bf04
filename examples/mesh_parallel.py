"""Sharded Adam beside torch's own parallelism, on 4 ranks.

torchrun --standalone --nproc-per-node 4 examples/mesh_parallel.py {mesh,tensor,pipeline}
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

from fused_dist_adam import AdamW

WIDTH = 32
STEPS = 30


def batches(replica: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(replica)
    for _ in range(STEPS):
        inputs = torch.randn(64, WIDTH, generator=generator).to(device)
        yield inputs, inputs.roll(1, dims=1).sin()


def train(model: nn.Module, optimizer: AdamW, replica: int, device: torch.device) -> Iterator[Tensor]:
    for inputs, targets in batches(replica, device):
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def on_a_mesh(model: nn.Sequential, device: torch.device) -> Iterator[Tensor]:
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    return train(model, AdamW(model.parameters(), lr=0.01, device_mesh=mesh), dist.get_rank(), device)


def tensor_parallel(model: nn.Sequential, device: torch.device) -> Iterator[Tensor]:
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(model, AdamW(model.parameters(), lr=0.01, device_mesh=mesh), mesh.get_local_rank("dp"), device)


def pipelined(model: nn.Sequential, device: torch.device) -> Iterator[Tensor]:
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("pp", "dp"))
    position, stages = mesh.get_local_rank("pp"), mesh.get_group("pp")
    part = model[:2] if position == 0 else model[2:]
    schedule = Schedule1F1B(PipelineStage(part, position, 2, device, group=stages), n_microbatches=4, loss_fn=mse_loss)
    optimizer = AdamW(part.parameters(), lr=0.01, device_mesh=mesh["dp"])
    for inputs, targets in batches(mesh.get_local_rank("dp"), device):
        losses: list[Tensor] = []
        with optimizer.no_sync():
            if position == 0:
                schedule.step(inputs)
            else:
                schedule.step(target=targets, losses=losses)
        optimizer.grad_sync()
        optimizer.clip_grad_norm(1.0, across=stages)
        optimizer.step()
        optimizer.zero_grad()
        if losses:
            yield torch.stack(losses).mean()


def main() -> None:
    kinds = {"mesh": on_a_mesh, "tensor": tensor_parallel, "pipeline": pipelined}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="+", choices=list(kinds))
    args = parser.parse_args()
    if os.environ.get("WORLD_SIZE") != "4":
        parser.error("start this with torchrun on 4 ranks")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for kind in args.kinds:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH)).to(device)
        losses = [loss.item() for loss in kinds[kind](model, device)]
        if dist.get_rank() == 3:
            print(f"{kind}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
