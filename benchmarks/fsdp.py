"""`step()` and clipping on parameters that FSDP2 has sharded, against torch's fused AdamW."""

from __future__ import annotations

import functools

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fused_dist_adam

from .common import Job, Report, interleave, parse_arguments, require_agreement, timed
from .gpt2 import GPT2, TINY, Shape

OURS = "Ours"
CONTESTANTS = {
    OURS: fused_dist_adam.AdamW,
    "Ours, 8-bit": fused_dist_adam.AdamW8bit,
    "Torch's fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
}
LR = 1e-4
MAX_NORM = 1.0
LOSS_TOLERANCE = 2e-2


class Rank:
    """A model for each contestant. Each call runs a real backward, since FSDP2 makes new gradients every time."""

    def __init__(self, shape: Shape, device: str) -> None:
        self._device = device
        mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
        self._runs = {}
        for name, kind in CONTESTANTS.items():
            torch.manual_seed(0)
            model = GPT2(shape).to(device)
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh, reshard_after_forward=False)
            self._runs[name] = model, kind(model.parameters(), lr=LR)
        torch.manual_seed(dist.get_rank())
        self._tokens = torch.randint(shape.vocabulary, (1, 9)).to(device)
        self._losses: dict[str, list[float]] = {name: [] for name in CONTESTANTS}

    def step(self, name: str, clips: bool) -> float:
        model, optimizer = self._runs[name]

        def update() -> None:
            if clips and isinstance(optimizer, fused_dist_adam.AdamW):
                optimizer.clip_grad_norm(MAX_NORM)
            elif clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()

        loss = model(self._tokens)
        loss.backward()
        self._losses[name].append(loss.item())
        dist.barrier()
        seconds = timed(update, self._device)
        optimizer.zero_grad()
        return seconds

    def first_losses(self) -> dict[str, list[float]]:
        return {name: losses[:3] for name, losses in self._losses.items()}

    def state_bytes(self, name: str) -> int:
        optimizer = self._runs[name][1]
        if hasattr(optimizer, "memory_report"):  # its `state` shows 8-bit moments and master weights in fp32
            report = optimizer.memory_report()
            return report["moments"] + report["master_weights"]
        tensors = (tensor for entry in optimizer.state.values() for tensor in entry.values())
        return sum((tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes for tensor in tensors)


def run(device: str, tiny: bool) -> list[Report]:
    on_cpu = device == "cpu"
    ranks = 2 if on_cpu else torch.cuda.device_count()
    large = Shape(4, 512, 8192) if on_cpu else Shape(12, 768, 16384)
    shapes = [TINY] if tiny else [large, Shape(12, 64, 128)]  # the last shows host time
    rounds = 1 if tiny else 9
    rows = []
    for shape in shapes:
        with Job(Rank, shape, device, ranks=ranks, device=device, fresh=False) as job:
            alone, clipped = (
                interleave({name: functools.partial(job.slowest, "step", name, clips) for name in CONTESTANTS}, rounds)
                for clips in (False, True)
            )
            require_agreement("losses", job.call("first_losses")[0], LOSS_TOLERANCE)
            rows += [
                {
                    "Model": str(shape),
                    "Contestant": name,
                    "step(), ms": alone[name],
                    "Time over ours": alone[name].median / alone[OURS].median,
                    "With clipping, ms": clipped[name],
                    "With clipping, over ours": clipped[name].median / clipped[OURS].median,
                    "State, bytes a parameter": max(job.call("state_bytes", name)) / shape.parameters,
                }
                for name in CONTESTANTS
            ]
    caption = f"Under FSDP2, fp32, {ranks} ranks of one {'thread' if on_cpu else 'GPU'}, {rounds} rounds."
    return [Report("fsdp", caption, rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
