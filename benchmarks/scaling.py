"""How the costs grow at ten times the parameters, the tensors, the parameter groups and the ranks."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fused_dist_adam

from .common import Job, Report, Timing, interleave, parse_arguments, peak_bytes, require_agreement, timed

_SETTINGS = {"lr": 1e-3, "weight_decay": 0.1}
_MAX_NORM = 1e9  # costs as much as any other, and lets one tensor be checked on its own
_NATIVE = {"FUSED_DIST_ADAM_TRANSPORT": "native"}  # NCCL's path, on which all traffic passes through the process group
_WORK = {"construct": "Construction", "step": "Step", "save": "Save", "norms": "A loop of `p.grad.norm()`"}

Row = dict[str, Any]


class Subject:
    def __init__(self, tensors: int, numel: int, device: str, groups: int = 1) -> None:
        self._device = device
        self._sizes, self._groups = [8], 1
        self.construct()
        self.step()  # loads the code, which is not the memory in question
        self._baseline = peak_bytes(device)
        self._sizes, self._groups = [numel] * tensors, groups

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

    def norms(self) -> float:
        """What a script does that logs the norm of each gradient."""
        _backward(self._params)
        norms: list[Tensor] = []
        dist.barrier()
        seconds = timed(lambda: norms.extend(param.grad.norm() for param in self._params), self._device)
        self._optimizer.zero_grad()
        expected = 2 * self._params[-1].detach().norm().item()
        require_agreement("norms", {"the formula": expected, "ours": norms[-1].item()}, 1e-3 * expected)
        return seconds

    def collectives(self) -> int:
        """How many one step starts. Each call on a process group is an operator of the `c10d` namespace."""
        self._steps += 1
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            _train(self._params, self._optimizer)
        count = sum(event.name.startswith("c10d::") for event in profile.events())
        if not count:
            raise RuntimeError("the profiler saw no collective, so it cannot count them")
        return count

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
        # Neighbouring tensors share a group, and each group has its own lr, as with a decay from layer to layer. The
        # last group keeps the lr that `check` expects.
        size = len(self._params) // self._groups
        groups = [
            {"params": self._params[start : start + size], "lr": _SETTINGS["lr"] * (start + size) / len(self._params)}
            for start in range(0, len(self._params), size)
        ]
        self._optimizer = fused_dist_adam.DistributedFusedAdam(groups, **_SETTINGS)


def _backward(params: list[nn.Parameter]) -> None:
    torch.stack([param.dot(param) for param in params]).sum().backward()


def _train(params: list[nn.Parameter], optimizer: torch.optim.Optimizer) -> None:
    _backward(params)
    nn.utils.clip_grad_norm_(params, _MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()


def _time(jobs: Mapping[str, Job], method: str, rounds: int) -> dict[str, Timing]:
    return interleave({name: functools.partial(job.slowest, method) for name, job in jobs.items()}, rounds, warmup=1)


def _growth(what: str, timings: Mapping[str, Mapping[str, Timing]], before: str, after: str) -> list[Row]:
    """A row for each method in `timings`, which compares the jobs `before` and `after`."""
    return [
        {
            "Ten times the": f"{what}: {before} to {after}",
            "Work": _WORK[method],
            "Before, ms": timing[before],
            "After, ms": timing[after],
            "Growth": timing[after].median / timing[before].median,
        }
        for method, timing in timings.items()
    ]


def _with_the_model(device: str, ranks: int, tiny: bool) -> tuple[Report, list[Row]]:
    tensors, numel, rounds = (2, 100, 1) if tiny else (400, 10_000, 9)
    cases = [(tensors, numel), (tensors, 10 * numel), (10 * tensors, numel)]
    with ExitStack() as stack:
        jobs = {
            f"{count:,} of {size:,}": stack.enter_context(
                Job(Subject, count, size, device, ranks=ranks, device=device, fresh=not tiny)
            )
            for count, size in cases
        }
        base, larger, more = jobs

        def megabytes() -> dict[str, int]:
            return {name: round(max(job.call("growth")) / 1e6) for name, job in jobs.items()}

        for job in jobs.values():
            job.call("construct")
        steps, peaks = _time(jobs, "step", rounds), megabytes()
        for job in jobs.values():
            job.call("check")
        saves, peaks_with_a_save = _time(jobs, "save", rounds), megabytes()
        norms = _time({name: jobs[name] for name in (base, more)}, "norms", rounds)
        timings = {"construct": _time(jobs, "construct", rounds), "step": steps, "save": saves}
    rows = [
        {
            "Tensors": name,
            "Construction, ms": timings["construct"][name],
            "Step, ms": steps[name],
            "Peak MB": peaks[name],
            "Save, ms": saves[name],
            "Peak MB with a save": peaks_with_a_save[name],
        }
        for name in jobs
    ]
    growth = _growth("Size", timings, base, larger) + _growth("Tensors", {**timings, "norms": norms}, base, more)
    return Report("scaling", f"{ranks} ranks, fp32, {rounds} rounds.", rows), growth


def _with_the_groups(device: str, ranks: int, tiny: bool) -> tuple[Report, list[Row]]:
    counts, numel, rounds = ((1, 2, 20), 100, 1) if tiny else ((2, 50, 500), 1000, 15)
    tensors = counts[-1]
    with ExitStack() as stack:
        jobs = {
            str(count): stack.enter_context(
                Job(Subject, tensors, numel, device, count, ranks=ranks, device=device, env=_NATIVE, fresh=not tiny)
            )
            for count in counts
        }
        timings = {method: _time(jobs, method, rounds) for method in ("construct", "step")}
        collectives = {name: max(job.call("collectives")) for name, job in jobs.items()}
        for job in jobs.values():
            job.call("check")
    fewest, some, most = jobs
    rows = [
        {
            "Groups": name,
            "Construction, ms": timings["construct"][name],
            "Step, ms": timings["step"][name],
            "Collectives a step": collectives[name],
            "Collectives over the first row's": collectives[name] / collectives[fewest],
        }
        for name in jobs
    ]
    caption = f"{tensors} tensors of {numel:,}, {ranks} ranks, fp32, {rounds} rounds."
    return Report("scaling-groups", caption, rows), _growth("Groups", timings, some, most)


def _with_the_ranks(device: str, tiny: bool) -> list[Row]:
    ranks, tensors, numel, rounds = (2, 2, 100, 1) if tiny else (64, 400, 10_000, 15)
    with ExitStack() as stack:
        jobs = {
            str(count): stack.enter_context(
                Job(Subject, tensors, numel, device, ranks=count, device=device, fresh=not tiny, fake=True)
            )
            for count in (ranks, 10 * ranks)
        }
        timings = {method: _time(jobs, method, rounds) for method in ("construct", "step")}
    return _growth("Ranks", timings, *jobs)


def run(device: str, tiny: bool) -> list[Report]:
    ranks = 2 if device == "cpu" else torch.cuda.device_count()
    model, model_growth = _with_the_model(device, ranks, tiny)
    groups, groups_growth = _with_the_groups(device, ranks, tiny)
    caption = "The rows for ranks are from one process in torch's `fake` group: they have no traffic."
    growth = Report("scaling-growth", caption, model_growth + groups_growth + _with_the_ranks(device, tiny))
    return [report.show() for report in (model, groups, growth)]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
