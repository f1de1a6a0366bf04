"""AdamW under FSDP2. Running it again resumes from its checkpoint, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp.py FOLDER
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from fused_dist_adam import AdamW

MICROBATCHES = 2

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)).to(device, torch.bfloat16)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = AdamW(model.parameters(), lr=1e-2)  # after fully_shard. It keeps fp32 masters of the bf16 weights

    if (args.folder / ".metadata").exists():
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=args.folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    torch.manual_seed(dist.get_rank())
    losses = []
    for _ in range(args.steps):
        for index in range(MICROBATCHES):
            model.set_requires_gradient_sync(index == MICROBATCHES - 1)
            points = torch.randn(32, 8, device=device, dtype=torch.bfloat16)
            loss = nn.functional.mse_loss(model(points), points.sin())
            (loss / MICROBATCHES).backward()
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=args.folder)
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    dist.destroy_process_group()
