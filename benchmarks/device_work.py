"""What a steady step would launch on a GPU, counted on a CPU. It involves no timing, so it repeats exactly.

One rank of torch's `fake` group of 8 trains a bf16 model on NCCL's code path. The model has Llama-3-8B's 291 tensors
with each dimension divided by 64. Bucket sizes are divided by 64 squared, so their number is that of the real model.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import fused_dist_adam
from fused_dist_adam.kernels import Column, table
from fused_dist_adam.kernels.fused import NormLaunch, SumLaunch, UpdateLaunch
from fused_dist_adam.kernels.native import CpuBackend
from fused_dist_adam.kernels.table import FragmentField, SpanField

from .common import Job, Report, parse_arguments

RANKS = 8
TORCH, OURS, COLLECTIVES = "torch", "ours", "collectives"
_SHRINK = 64
MATRICES = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
_LAYER = [*MATRICES, (4096,), (4096,)]
_NO_LAUNCH = ("empty", "new_empty", "lift_fresh", "_local_scalar_dense", "_unsafe_view", "_record_function")
_ONLY_WRITE = ("copy_", "zero_", "fill_")  # their target


@dataclass
class Work:
    """Both are keyed by whose operation it is, and its name."""

    launches: Counter[tuple[str, str]] = field(default_factory=Counter)
    nbytes: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, whose: str, name: str, nbytes: int, launches: int = 1) -> None:
        self.launches[whose, name] += launches
        self.nbytes[whose, name] += nbytes


class _TorchOperations(TorchDispatchMode):
    """Counts each operation that is no view as one launch, which reads its arguments and writes its result."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a gradient handle; the operations that it stands for come back here
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func.namespace == "c10d":
            self._work.add(COLLECTIVES, name, 0)
        elif not func.is_view and not name.startswith(_NO_LAUNCH):
            touched = tree_leaves((args, kwargs, None if name.endswith(_ONLY_WRITE) else result))
            self._work.add(TORCH, name, sum(tensor.nbytes for tensor in touched if torch.is_tensor(tensor)))
        return result


def _update_bytes(launch: UpdateLaunch) -> int:
    """The gradient is read; the weight and its state are read and written. Scales and headers are left out."""
    precision, master = launch.precision, table.MASTER_DTYPES[launch.precision.master]
    members = launch.chunks[:, 0].unique()
    fragments = launch.fragments[members]
    active = (launch.grads[members] != 0) & (launch.coefficients[fragments[:, FragmentField.ROW], Column.ACTIVE] != 0)
    moments = 2 + (fragments[:, FragmentField.MAX_EXP_AVG_SQ] != 0)
    written = precision.param.itemsize + (master.itemsize if master else 0) + moments * precision.state.itemsize
    return int((active * fragments[:, FragmentField.NUMEL] * (precision.grad.itemsize + 2 * written)).sum())


def _norm_bytes(launch: NormLaunch) -> int:
    itemsizes = torch.where(launch.spans[:, SpanField.DTYPE] == table.DTYPE_CODES[torch.float32], 4, 2)
    return int(((launch.tensors != 0) * launch.spans[:, SpanField.NUMEL] * itemsizes).sum())


def _sum_bytes(launch: SumLaunch) -> int:
    return launch.parts.nbytes + launch.out.nbytes


@contextlib.contextmanager
def counting() -> Iterator[Work]:
    """Count this thread's work. Our kernels do not pass through torch, so their launches are read one by one."""
    work = Work()

    def counted(name: str, bytes_of: Callable[[Any], int], launches: int = 1) -> Any:
        run = getattr(CpuBackend, f"launch_{name}")

        def count_and_run(backend: CpuBackend, launch: Any) -> None:
            with _disable_current_modes():
                work.add(OURS, name, bytes_of(launch), launches)
            run(backend, launch)

        return mock.patch.object(CpuBackend, f"launch_{name}", count_and_run)

    with (
        counted("update", _update_bytes),
        counted("norm", _norm_bytes, launches=2),  # on a GPU, a second kernel adds up the chunks
        counted("sum", _sum_bytes),
        _TorchOperations(work),
    ):
        yield work


class Subject:
    def __init__(self, layers: int) -> None:
        shapes = [(128256, 4096), *_LAYER * layers, (4096,), (128256, 4096)]
        self._params = [
            nn.Parameter(torch.randn([size // _SHRINK for size in shape], dtype=torch.bfloat16)) for shape in shapes
        ]

    def count(self) -> tuple[Work, int]:
        """Return what the optimizer adds to a bare backward, and the number of parameters."""
        floor = self._fifth_step(None)
        groups = [{"params": [param for param in self._params if param.ndim == ndim]} for ndim in (2, 1)]
        work = self._fifth_step(fused_dist_adam.AdamW(groups, bucket_cap_mb=256 / _SHRINK**2, backend="cpu"))
        return Work(work.launches - floor.launches, work.nbytes - floor.nbytes), sum(map(torch.numel, self._params))

    def _fifth_step(self, optimizer: torch.optim.Optimizer | None) -> Work:
        for _ in range(5):
            loss = torch.stack([(param * param).sum() for param in self._params]).sum()
            with counting() as work:
                loss.backward()
                if optimizer is not None:
                    nn.utils.clip_grad_norm_(self._params, 1.0, foreach=True)  # as on a GPU
                    optimizer.step()
            for param in self._params:
                param.grad = None
        return work


def run(device: str, tiny: bool) -> list[Report]:
    if device != "cpu":
        sys.exit("FAILED: this benchmark runs on the CPU only, where it counts what a GPU would be given")
    layers = 1 if tiny else 32
    with Job(Subject, layers, ranks=RANKS, env={"FUSED_DIST_ADAM_TRANSPORT": "native"}, fresh=False, fake=True) as job:
        ((work, numel),) = job.call("count")

    def row(title: str, keys: list[tuple[str, str]]) -> dict[str, Any]:
        launches, nbytes = (sum(counts[key] for key in keys) for counts in (work.launches, work.nbytes))
        return {"Work": title, "Launches": launches, "Bytes a parameter": nbytes / numel if nbytes else None}

    torchs, ours, collectives = (
        [key for key, _ in work.launches.most_common() if key[0] == whose] for whose in (TORCH, OURS, COLLECTIVES)
    )
    rows = [
        row("**Torch's operations**", torchs),
        *(row(f"of which `{key[1]}`", [key]) for key in torchs[:3]),
        *(row(f"Our {key[1]} kernel", [key]) for key in ours),
        row("**All but the collectives**", torchs + ours),
        row("Collectives", collectives),
        *(row(f"of which `{key[1].strip('_')}`", [key]) for key in collectives),
    ]
    caption = f"One step with clipping; {len(_LAYER) * layers + 3} bf16 tensors, one rank of {RANKS} on one host."
    return [Report("device-work", caption, rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
