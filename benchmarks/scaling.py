"""Construction, step and save at ten times the parameters, and at ten times the tensors."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Mapping
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fused_dist_adam

from .common import Job, Report, Timing, interleave, parse_arguments, peak_bytes, require_agreement, timed

_SETTINGS = {"lr": 1e-3, "weight_decay": 0.1}
_MAX_NORM = 1e9  # costs as much as any other, and lets one tensor be checked on its own


class Subject:
    def __init__(self, tensors: int, numel: int, device: str) -> None:
        self._device = device
        self._sizes = [8]
        self.construct()
        self.step()  # loads the code, which is not the memory in question
        self._baseline = peak_bytes(device)
        self._sizes = [numel] * tensors

    def construct(self) -> float:
        self._optimizer = self._params = None
        gc.collect()
        self._params = [nn.Parameter(self._initial(size)) for size in self._sizes]
        self._steps = 0
        dist.barrier()
        return timed(self._build, self._device)

    def step(self) -> float:
        self._steps += 1
        dist.barrier()
        return timed(lambda: _train(self._params, self._optimizer), self._device)

    def save(self) -> float:
        dist.barrier()
        return timed(lambda: torch.save(self._optimizer.state_dict(), os.devnull), self._device)

    def growth(self) -> int:
        return peak_bytes(self._device) - self._baseline

    def check(self) -> None:
        reference = nn.Parameter(self._initial(self._sizes[-1]))
        optimizer = torch.optim.AdamW([reference], **_SETTINGS)
        for _ in range(self._steps):
            _train([reference], optimizer)
        require_agreement("weights", {"AdamW": reference.detach(), "ours": self._params[-1].detach()}, 1e-5)

    def _initial(self, size: int) -> Tensor:
        return torch.linspace(0.1, 1, size, device=self._device)

    def _build(self) -> None:
        self._optimizer = fused_dist_adam.DistributedFusedAdam(self._params, **_SETTINGS)


def _train(params: list[nn.Parameter], optimizer: torch.optim.Optimizer) -> None:
    torch.stack([param.dot(param) for param in params]).sum().backward()
    nn.utils.clip_grad_norm_(params, _MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()


def _time(jobs: Mapping[str, Job], method: str, rounds: int) -> dict[str, Timing]:
    return interleave({name: functools.partial(job.slowest, method) for name, job in jobs.items()}, rounds, warmup=1)


def run(device: str, tiny: bool) -> list[Report]:
    tensors, numel, rounds = (2, 100, 1) if tiny else (400, 10_000, 3)
    ranks = 2 if device == "cpu" else torch.cuda.device_count()
    cases = [(tensors, numel), (tensors, 10 * numel), (10 * tensors, numel)]
    with ExitStack() as stack:
        jobs = {
            f"{count:,} of {size:,}": stack.enter_context(
                Job(Subject, count, size, device, ranks=ranks, device=device, fresh=not tiny)
            )
            for count, size in cases
        }

        def megabytes() -> dict[str, int]:
            return {name: round(max(job.call("growth")) / 1e6) for name, job in jobs.items()}

        for job in jobs.values():
            job.call("construct")
        columns = {"Step, ms": _time(jobs, "step", rounds), "Peak MB": megabytes()}
        for job in jobs.values():
            job.call("check")
        columns |= {"Save, ms": _time(jobs, "save", rounds), "Peak MB with a save": megabytes()}
        columns = {"Construction, ms": _time(jobs, "construct", rounds), **columns}
    rows = [{"Tensors": name, **{title: column[name] for title, column in columns.items()}} for name in jobs]
    return [Report("scaling", f"{ranks} ranks, fp32, {rounds} rounds.", rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
