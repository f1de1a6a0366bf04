"""An Accelerate loop with sharded state and gradients. Running it again resumes from its checkpoint.

torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py FOLDER
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from fused_dist_adam import AdamW

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
torch.manual_seed(0)
points = torch.randn(512, 8)
loader = torch.utils.data.DataLoader(list(zip(points, points.sin(), strict=True)), batch_size=16)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
optimizer = AdamW(model.parameters(), lr=1e-2, model=model, grad_mode="sharded")
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
accelerator.register_for_checkpointing(schedule)

if (args.folder / "optimizer.bin").exists():
    accelerator.load_state(args.folder, map_location="cpu")  # keeps the whole state off the GPUs
for epoch in range(schedule.last_epoch, args.epochs):
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(x), y)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    schedule.step()
    accelerator.save_state(args.folder)  # on all ranks
    accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
accelerator.end_training()
