"""Held-out loss of the demo's GPT with our Muon, with torch's, and with AdamW alone.

If the variable MUON_CURVES_CACHE names a folder, each finished run is kept there, and is not repeated.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_dist_adam

from . import curves
from .common import Job, Report, parse_arguments
from .muon import MUON, divide, give_torch_our_precision

KINDS = {"torch": "Torch's Muon with AdamW", "ours": "Our MuonAdamW", "adamw": "AdamW alone"}


class Training(curves.Training):
    dtype = torch.float32  # torch's Muon keeps no master weights

    def _new_optimizers(self, kind: str, model: Any) -> list[Any]:
        lr, (hidden, rest) = self._task.lr, divide(model)
        if kind == "ours":
            return [fused_dist_adam.MuonAdamW(model, lr=lr, head=model.tokens)]
        if kind == "adamw":
            return [fused_dist_adam.AdamW([{"params": hidden}, *rest], lr=lr, weight_decay=0.1, model=model)]
        give_torch_our_precision(hidden[0].device)
        self._logits = DistributedDataParallel(model)
        return [torch.optim.Muon(hidden, lr=lr, **MUON), torch.optim.AdamW(rest, lr=lr, fused=True)]

    def _clip(self) -> None:
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)


def run(device: str, tiny: bool) -> list[Report]:
    task, seeds, points = (curves.Task("Tiny", False, 2, 3e-3, 1, 1), 1, 2) if tiny else (curves.TASKS[0], 3, 10)
    cache, found = None if tiny else os.environ.get("MUON_CURVES_CACHE"), []
    with Job(Training, task, device, device=device, fresh=False) as job:
        for seed in range(seeds):
            for kind, name in KINDS.items():
                file = Path(cache, f"{kind}-{seed}.json") if cache else None
                is_kept = file is not None and file.exists()
                curve = json.loads(file.read_text()) if is_kept else curves.curve(job, task, kind, seed, points)
                if file is not None:
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(json.dumps(curve))
                found.append((name, *curve))
    rows = [{"Optimizer": name, **curves.last_losses(found, name)} for name in KINDS.values()]
    caption = f"The held-out loss after {task.steps:,} steps at one rate, {task.lr}, with fp32 weights on 2 ranks."
    return [Report("muon-curves", caption, rows, curves={task.name: found}).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
