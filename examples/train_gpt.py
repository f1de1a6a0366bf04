"""Train a small GPT on bytes of text, with sharded AdamW or Muon.

    torchrun --standalone --nproc-per-node 2 examples/train_gpt.py

Batches depend only on the step, so the run is the same on any number of ranks. With --checkpoint, running the
command again resumes it, on any number of ranks.
"""

from __future__ import annotations

import argparse
import functools
import logging
import math
import os
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from fused_dist_adam import AdamW, AdamW8bit, MuonAdamW

BYTES = 256
Optimizer = AdamW | MuonAdamW


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int, vocabulary: int = BYTES) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.layers = nn.Sequential(*(Layer(width, heads=width // 32) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for param in self.parameters():
            if param.ndim > 1:
                nn.init.normal_(param, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(tokens))

    def body(self, tokens: Tensor) -> Tensor:
        return self.layers(self.tokens(tokens) + self.positions[: tokens.shape[1]])

    def head(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(x), self.tokens.weight)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")


def summed_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


def compile_in_parts(model: GPT) -> Callable[[Tensor], Tensor]:
    """Return `summed_loss` of this model, compiled.

    A compiled graph delivers all its gradients at once. With a graph for each block, one block's are reduced while the
    next computes. The head shares its graph with the loss, so that the logits are never stored in fp32.
    """
    for layer in model.layers:
        layer.compile()
    head_loss = torch.compile(lambda x, targets: cross_entropy(model.head(x), targets))
    return lambda tokens: head_loss(model.body(tokens[:, :-1]), tokens[:, 1:])


def parse_arguments(ranks: int) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own reference manual")
    parser.add_argument("--distributed-size", type=positive, help="ranks that share one copy of the state")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--global-batch", type=positive, default=24, help="sequences a step, over all ranks")
    parser.add_argument("--micro-batch", type=positive, default=12, help="most sequences in one forward pass")
    parser.add_argument("--context", type=positive, default=64)
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--width", type=positive, default=128, help="a multiple of 32")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw", help="Muon takes the matrices")
    parser.add_argument("--state", choices=["fp32", "8bit"], default="fp32", help="of the optimizer")
    parser.add_argument("--compile", action="store_true", help="compile each block, and the head with its loss")
    parser.add_argument(
        "--log-level", type=str.upper, choices=["DEBUG", "INFO", "WARNING"], help="of the optimizer, on the first rank"
    )
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="save here, and resume from here")
    parser.add_argument("--save-every", type=positive, metavar="STEPS", help="default: 100")
    args = parser.parse_args()
    if args.save_every and not args.checkpoint:
        parser.error("--save-every needs --checkpoint")
    if args.checkpoint and args.checkpoint.exists() and not args.checkpoint.is_dir():
        parser.error(f"--checkpoint {args.checkpoint} is not a folder")
    if args.optimizer == "muon" and args.state == "8bit":
        parser.error("--optimizer muon has no --state 8bit")
    if args.width % 32:
        parser.error(f"--width {args.width} is not a multiple of 32, the width of an attention head")
    if args.global_batch < ranks:
        parser.error(f"--global-batch {args.global_batch} leaves some of the {ranks} ranks without a sequence")
    try:
        args.data = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(args.data) <= args.context:
        parser.error(f"--text has {len(args.data)} bytes, but --context {args.context} needs more")
    return args


def start_ranks() -> torch.device:
    """Use a GPU for each rank if there are enough, and the CPU if there are none."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return device


def show_optimizer_log(level: str) -> None:
    """INFO says what the optimizer has decided, and DEBUG which path each step took."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s %(levelname)s: %(message)s"))
    logger = logging.getLogger("fused_dist_adam")
    logger.addHandler(handler)
    logger.setLevel(level)


def new_optimizer(model: GPT, args: argparse.Namespace) -> Optimizer:
    options = {
        "lr": args.lr,
        "betas": (0.9, 0.95),
        "distributed_size": args.distributed_size,
        "bucket_cap_mb": 0.5,  # the model is so small that the default would put it in one bucket
        "overlap_param_sync": not args.compile,
    }
    if args.optimizer == "muon":
        return MuonAdamW(model, weight_decay=0.1, head=model.tokens, **options)
    named = list(model.named_parameters())
    groups = [
        {"params": [(name, p) for name, p in named if p.ndim > 1], "weight_decay": 0.1},
        {"params": [(name, p) for name, p in named if p.ndim == 1], "weight_decay": 0.0},
    ]
    return (AdamW8bit if args.state == "8bit" else AdamW)(groups, model=model, **options)


def global_batch(data: Tensor, step: int, args: argparse.Namespace) -> Tensor:
    starts = torch.randint(
        len(data) - args.context, (args.global_batch, 1), generator=torch.Generator().manual_seed(step)
    )
    return data[starts + torch.arange(args.context + 1)].long()


def train_step(loss_of: Callable[[Tensor], Tensor], optimizer: Optimizer, batch: Tensor, micro_batch: int) -> float:
    """Return the mean loss over the whole batch."""
    ranks = dist.get_world_size()
    micro_batches = batch.tensor_split(ranks)[dist.get_rank()].split(micro_batch)
    total = torch.zeros((), device=batch.device)
    for tokens in micro_batches:
        with nullcontext() if tokens is micro_batches[-1] else optimizer.no_sync():
            loss = loss_of(tokens) / batch[:, 1:].numel()
            (loss * ranks).backward()  # gradients are averaged over the ranks
        total += loss.detach()
    optimizer.clip_grad_norm(1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total)
    return total.item()


class Checkpoints:
    """A save gets its name only when it is whole, so the job may be killed at any moment."""

    def __init__(self, args: argparse.Namespace, model: nn.Module, optimizer: Optimizer, schedule: LRScheduler) -> None:
        self.folder = args.checkpoint
        self.model, self.optimizer, self.schedule = model, optimizer, schedule
        self.settings = {name: vars(args)[name] for name in ("global_batch", "context", "layers", "width", "lr")}
        self.settings |= {"dtype": args.dtype, "optimizer": args.optimizer}
        self.settings["text"] = f"with checksum {zlib.crc32(args.data):08x}"

    def save(self, losses: list[float]) -> None:
        unfinished = self.folder / "unfinished"
        if dist.get_rank() == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
        dist.barrier()
        dcp.save(self._state(losses), checkpoint_id=unfinished)
        if dist.get_rank() == 0:
            unfinished.rename(self.folder / f"step-{len(losses)}")
            for old in self._whole()[:-1]:
                shutil.rmtree(old)

    def resume(self) -> list[float]:
        """Load the last whole save, if there is one, and return the loss of each step so far."""
        if not (whole := self._whole()):
            return []
        saved = {"settings": self.settings | {"optimizer": "adamw"}}  # for a save that names none
        dcp.load(saved, checkpoint_id=whole[-1], planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        for name, value in saved["settings"].items():
            if value != self.settings[name]:
                raise SystemExit(f"{whole[-1]} was trained with --{name.replace('_', '-')} {value}; pass the same")
        state = self._state([])
        dcp.load(state, checkpoint_id=whole[-1])
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        if dist.get_rank() == 0:
            print(f"resuming from {whole[-1]}")
        return state["losses"]

    def _state(self, losses: list[float]) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(sharded=True),
            "schedule": self.schedule.state_dict(),
            "losses": losses,
            "settings": dict(self.settings),
        }

    def _whole(self) -> list[Path]:
        saves = [path for path in self.folder.glob("step-*") if path.name.removeprefix("step-").isdigit()]
        return sorted(saves, key=lambda path: int(path.name.removeprefix("step-")))


def print_summary(model: nn.Module, optimizer: Optimizer, losses: list[float]) -> None:
    count = sum(param.numel() for param in model.parameters())
    report = optimizer.memory_report()
    ours = report["total"] - report["buffers"]
    unsharded = 16 * count  # weights, gradients and two moments in fp32; or bf16 pairs, a master and the moments
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    print(f"backend: {optimizer.backend}")
    print(
        f"memory per rank for {count:,} parameters: {ours / 2**20:.1f} MiB, against {unsharded / 2**20:.1f} MiB with "
        f"unsharded Adam; and {report['buffers'] / 2**20:.1f} MiB of buckets in flight"
    )


def main() -> None:
    args = parse_arguments(ranks=int(os.environ.get("WORLD_SIZE", 1)))
    device = start_ranks()
    if args.log_level and dist.get_rank() == 0:
        show_optimizer_log(args.log_level)
    data = torch.frombuffer(bytearray(args.data), dtype=torch.uint8)
    torch.manual_seed(0)
    model = GPT(args.layers, args.width, args.context).to(device, getattr(torch, args.dtype))
    optimizer = new_optimizer(model, args)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / args.steps))
    )
    loss_of = compile_in_parts(model) if args.compile else functools.partial(summed_loss, model)

    checkpoints = Checkpoints(args, model, optimizer, schedule) if args.checkpoint else None
    losses = checkpoints.resume() if checkpoints else []
    remaining = range(len(losses), args.steps)
    progress = tqdm(remaining, initial=len(losses), total=args.steps, unit="step", disable=dist.get_rank() != 0)
    for step in progress:
        started = time.perf_counter()
        batch = global_batch(data, step, args).to(device)
        losses.append(train_step(loss_of, optimizer, batch, args.micro_batch))
        schedule.step()
        speed = batch[:, 1:].numel() / (time.perf_counter() - started)
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
        if checkpoints and (len(losses) % (args.save_every or 100) == 0 or len(losses) == args.steps):
            checkpoints.save(losses)
    optimizer.param_sync()
    if dist.get_rank() == 0:
        print_summary(model, optimizer, losses)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
