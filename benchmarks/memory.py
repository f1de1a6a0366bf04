"""The bytes a parameter that a rank holds for bf16 weights: as the optimizer counts them, and as the kernel does."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

import fused_dist_adam

from .common import Job, Report, parse_arguments, peak_bytes, reset_peak

SET_UPS = {  # the class, backward passes a step, whether they use no_sync, and whether DDP wraps the model
    "AdamW": ("AdamW", 1, False, False),
    "AdamW8bit": ("AdamW8bit", 1, False, False),
    "AdamW8bit, accumulating": ("AdamW8bit", 2, False, False),
    "AdamW8bit, under no_sync": ("AdamW8bit", 2, True, False),
    "AdamW8bit, under DDP": ("AdamW8bit", 1, False, True),
}
RANKS = 2


class Subject:
    def __init__(self, device: str) -> None:
        self._device = device

    def measure(self, set_up: str, layers: int, width: int) -> dict[str, float]:
        self._train(set_up, 2, 32)  # loads the code, which is no part of the figure
        reset_peak(self._device)
        before = peak_bytes(self._device)
        report, held = self._train(set_up, layers, width)
        count = layers * width * width
        figures = {
            "Counted": report["total"] - report["buffers"],
            "Buffers": report["buffers"],
            "Real, after a step": held[1] - before,
            "Real peak": held[0] - before,
        }
        return {name: nbytes / count for name, nbytes in figures.items()}

    def _train(self, set_up: str, layers: int, width: int) -> tuple[dict[str, int], tuple[int, int]]:
        kind, passes, holds_back, is_wrapped = SET_UPS[set_up]
        like: dict[str, Any] = {"device": self._device, "dtype": torch.bfloat16}
        torch.manual_seed(0)  # or a rank keeps the values that the broadcast overwrites, until the first backward
        model: nn.Module = nn.Sequential(*(nn.Linear(width, width, bias=False, **like) for _ in range(layers)))
        if is_wrapped:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = getattr(fused_dist_adam, kind)(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            for left in reversed(range(passes)):
                with optimizer.no_sync() if holds_back and left else nullcontext():
                    model(torch.ones(1, width, **like)).sum().backward()
            optimizer.step()
        peak = peak_bytes(self._device)
        reset_peak(self._device)
        return optimizer.memory_report(), (peak, peak_bytes(self._device))


def measure(set_up: str, layers: int, width: int, device: str = "cpu") -> dict[str, float]:
    with Job(Subject, device, ranks=RANKS, device=device) as job:
        return max(job.call("measure", set_up, layers, width), key=lambda figures: figures["Real peak"])


def run(device: str, tiny: bool) -> list[Report]:
    layers, width = (2, 64) if tiny else (192, 1024)
    rows = [{"Set-up": name, **measure(name, layers, width, device)} for name in list(SET_UPS)[: 1 if tiny else None]]
    caption = f"Bytes a parameter on the larger of {RANKS} ranks, for {layers} bf16 matrices of {width} x {width}."
    return [Report("memory", caption, rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
