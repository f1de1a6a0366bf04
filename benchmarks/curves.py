"""Held-out loss with 8-bit and with fp32 state: the demo's GPT from scratch, and a fine-tuned distilgpt2.

muon_curves.py trains other optimizers on the same text.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fused_dist_adam

from .common import Job, Report, parse_arguments

STATES = {"fp32": "AdamW", "8-bit": "AdamW8bit"}
PRETRAINED = "distilbert/distilgpt2"
_CONTEXT = 64
_POINTS = 10
_HELD_OUT = 10  # every tenth stretch of the text


class Task(NamedTuple):
    name: str
    is_pretrained: bool
    steps: int
    lr: float
    batch: int  # sequences on each rank
    held_out: int  # the same


TASKS = (
    Task("The demo's GPT", False, 1000, 3e-3, 12, 256),
    Task("distilgpt2", True, 100, 1e-4, 2, 24),
)


class Training:
    """A seed sets the first weights of a new model, and the order of the batches."""

    dtype = torch.bfloat16

    def __init__(self, task: Task, device: str) -> None:
        self._task, self._device = task, device
        text = "\n".join(dict.fromkeys(line for topic in topics.values() for line in topic.splitlines()))
        tokens = list(text.encode())
        if task.is_pretrained:
            from transformers import AutoTokenizer

            tokens = AutoTokenizer.from_pretrained(PRETRAINED, model_max_length=len(text))(text).input_ids
        stretches = torch.tensor(tokens).unfold(0, 4 * _CONTEXT, 4 * _CONTEXT)
        is_held_out = torch.arange(len(stretches)) % _HELD_OUT == 0
        self._train, held_out = stretches[~is_held_out].flatten(), stretches[is_held_out].flatten()
        sequences = held_out.unfold(0, _CONTEXT + 1, _CONTEXT)[dist.get_rank() :: dist.get_world_size()]
        self._held_out = sequences[:: max(1, len(sequences) // task.held_out)][: task.held_out]

    def start(self, kind: str, seed: int) -> None:
        def factor(step: int) -> float:
            return min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / self._task.steps))

        torch.manual_seed(seed)
        model, self._logits = self._new_model()
        self._model = model.to(self._device, self.dtype).eval()  # without dropout
        self._optimizers = self._new_optimizers(kind, model)
        self._schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, factor) for optimizer in self._optimizers]
        self._draws = torch.Generator().manual_seed(1000 * seed + dist.get_rank())

    def train(self, steps: int) -> float:
        """Returns the held-out loss afterwards."""
        for _ in range(steps):
            starts = torch.randint(len(self._train) - _CONTEXT, (self._task.batch, 1), generator=self._draws)
            self._loss(self._train[starts + torch.arange(_CONTEXT + 1)]).backward()
            self._clip()
            for optimizer, schedule in zip(self._optimizers, self._schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        with torch.no_grad():
            return sum(len(part) * self._loss(part).item() for part in self._held_out.split(8)) / len(self._held_out)

    def _new_optimizers(self, kind: str, model: nn.Module) -> list[Any]:
        return [getattr(fused_dist_adam, kind)(model.parameters(), lr=self._task.lr, weight_decay=0.1)]

    def _clip(self) -> None:
        self._optimizers[0].clip_grad_norm(1.0)

    def _new_model(self) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
        if self._task.is_pretrained:
            from transformers import AutoModelForCausalLM

            pretrained = AutoModelForCausalLM.from_pretrained(PRETRAINED)
            return pretrained, lambda tokens: pretrained(tokens, use_cache=False).logits
        from examples.train_gpt import GPT

        model = GPT(layers=4, width=128, context=_CONTEXT)
        return model, model

    def _loss(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self._device)
        return F.cross_entropy(self._logits(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())


def curve(job: Job, task: Task, kind: str, seed: int, points: int) -> tuple[list[int], list[float]]:
    """Train once, and return the held-out loss at so many evenly spaced steps."""
    job.call("start", kind, seed)
    losses = [statistics.mean(job.call("train", task.steps // points)) for _ in range(points)]
    return [task.steps // points * (point + 1) for point in range(points)], losses


def last_losses(curves: Sequence[tuple[str, list[int], list[float]]], name: str) -> dict[str, str]:
    last = [losses[-1] for each, _, losses in curves if each == name]
    return {"Each seed": ", ".join(f"{loss:.4f}" for loss in last), "Mean": f"{statistics.mean(last):.4f}"}


def run(device: str, tiny: bool) -> list[Report]:
    tasks, seeds, points = ([Task("Tiny", False, 2, 3e-3, 1, 1)], 2, 2) if tiny else (TASKS, 3, _POINTS)
    rows, curves = [], {}
    for task in tasks:
        with Job(Training, task, device, device=device, fresh=False) as job:
            for state, kind in STATES.items():
                for seed in range(seeds):
                    curves.setdefault(task.name, []).append((f"{state} state", *curve(job, task, kind, seed, points)))
                each = last_losses(curves[task.name], f"{state} state")
                rows.append({"Model": task.name, "Steps": f"{task.steps:,}", "State": state, **each})
    caption = "The held-out loss at the end, with bf16 weights on 2 ranks."
    return [Report("curves", caption, rows, curves=curves).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
