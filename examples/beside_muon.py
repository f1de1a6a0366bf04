"""Muon for the hidden matrices and sharded AdamW for the rest, under one clip.

torchrun --standalone --nproc-per-node 2 examples/beside_muon.py [--wrap]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fused_dist_adam import AdamW

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wrap", action="store_true", help="keep a DistributedDataParallel wrapper")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if not dist.is_initialized():
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)).to(device)
hidden = [net[2].weight]
rest = [param for name, param in net.named_parameters() if name != "2.weight"]

muon = torch.optim.Muon(hidden, lr=0.02)
model: nn.Module = net
if args.wrap:
    model = DistributedDataParallel(net)
    adam = AdamW(rest, lr=1e-2, grad_mode="sharded")  # it averages the wrapper's other gradients too
else:
    adam = AdamW(rest, lr=1e-2, also_reduce=hidden)

losses = []
for _ in range(args.steps):
    points = torch.randn(64, 8, device=device)
    loss = nn.functional.mse_loss(model(points), points.sin())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in (muon, adam):
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.detach())
if dist.get_rank() == 0:
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
dist.destroy_process_group()
