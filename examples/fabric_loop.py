"""A Lightning Fabric loop with sharded AdamW. Running it again resumes from its checkpoint.

python examples/fabric_loop.py FILE
"""

import argparse
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch import nn

from fused_dist_adam import AdamW

MICROBATCHES = 2

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    accelerator = "gpu" if torch.cuda.device_count() >= 2 else "cpu"
    fabric = Fabric(accelerator=accelerator, devices=2, strategy="ddp", precision="bf16-true")
    fabric.launch()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
    model, optimizer = fabric.setup(model, AdamW(model.parameters(), lr=1e-2))  # which converts the model to bf16
    state = {"model": model, "optimizer": optimizer}
    if args.file.exists():
        fabric.load(args.file, state)

    torch.manual_seed(fabric.global_rank)
    losses = []
    for _ in range(args.steps):
        for index in range(MICROBATCHES):
            points = torch.randn(32, 8, device=fabric.device)
            with fabric.no_backward_sync(model, enabled=index < MICROBATCHES - 1):
                loss = nn.functional.mse_loss(model(points), points.sin())
                fabric.backward(loss / MICROBATCHES)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    fabric.save(args.file, state)  # on all ranks
    fabric.print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
