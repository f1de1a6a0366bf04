"""What the benchmarks share: interleaved timing, reports, memory readings, and jobs of real ranks."""

from __future__ import annotations

import argparse
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=280)
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp"]  # loaded once, before the forks

_fork_method = "forkserver"


@dataclass(frozen=True)
class Timing:
    """Milliseconds. The spread is half the distance between the quartiles."""

    median: float
    spread: float
    samples: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else [*seconds] * 3
        return cls(1e3 * median, 1e3 * (high - low) / 2, len(seconds))

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        return f"{self.median:,.{digits}f} ± {self.spread:,.{digits}f}"


def timed(function: Callable[[], object], device: str = "cpu") -> float:
    """The seconds that one call takes, including the work that it leaves on a GPU."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def interleave(contestants: Mapping[str, Callable[[], float]], rounds: int, warmup: int = 2) -> dict[str, Timing]:
    """Call each contestant once a round, so that drift hits all alike. A call returns the seconds that it took."""
    names = list(contestants)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(warmup + rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(contestants[name]())
    return {name: Timing.of(samples[warmup:]) for name, samples in seconds.items()}


def require_agreement(what: str, results: Mapping[str, Any], tolerance: float) -> None:
    """A time counts only if the contestant did the same work. `results` holds numbers, lists or tensors."""
    (first, expected), *others = ((name, torch.as_tensor(value).double()) for name, value in results.items())
    for name, value in others:
        difference = (value - expected).abs().max().item()
        if not difference <= tolerance:
            raise RuntimeError(f"the {what} of {name!r} and {first!r} differ by {difference:.3g}, over {tolerance}")


@dataclass
class Report:
    """One table. A row maps column titles to text, numbers or timings."""

    name: str
    caption: str
    rows: list[dict[str, Any]]
    hardware: str = field(default_factory=lambda: hardware())
    curves: dict[str, list[tuple[str, list[int], list[float]]]] = field(default_factory=dict)  # by panel: name, x, y

    def markdown(self) -> str:
        lines = [list(self.rows[0]), ["---"] * len(self.rows[0]), *(map(_cell, row.values()) for row in self.rows)]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"{self.caption}\n\n{table}"

    def json(self) -> str:
        return json.dumps(asdict(self))

    def show(self) -> Report:
        print(f"\n{self.markdown()}\n\n{self.json()}", flush=True)
        return self


def _cell(value: object) -> str:
    return "" if value is None else f"{value:,.2f}" if isinstance(value, float) else str(value)


def hardware() -> str:
    cpus = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in cpus if line.startswith("model name")), platform.machine())
    gpus = f", {torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{len(os.sched_getaffinity(0))} cores of {model}{gpus}, torch {torch.__version__}"


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tiny", action="store_true", help="check that the script runs; the figures mean nothing")
    return parser


def parse_arguments(description: str | None, arguments: Sequence[str] | None = None) -> argparse.Namespace:
    options = new_parser(description).parse_args(arguments)
    if options.device == "cuda":
        require_gpu()
    return options


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit(
            f"FAILED: this needs a GPU, and torch {torch.__version__} sees no GPU. `make check-gpu-code` needs none."
        )


def peak_bytes(device: str = "cpu") -> int:
    """This rank's peak memory: torch's allocations on a GPU, or else its proportional set size (PSS).

    The kernel keeps a high-water mark only of the resident size, so the excess of that over today's is added to today's
    PSS. Library code is split between the job's ranks, and not with other processes that happen to map it too.
    """
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    lines = (Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()).splitlines()
    kb = {line.split(":")[0]: int(line.split()[1]) for line in lines if line.endswith(" kB")}
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return 1024 * (kb["Pss_Anon"] + kb["Pss_Shmem"] + kb["RssFile"] // ranks + kb["VmHWM"] - kb["VmRSS"])


def reset_peak(device: str = "cpu") -> None:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is still resident would hide what comes next
        Path("/proc/self/clear_refs").write_text("5")


def fork_jobs_directly() -> None:
    """Fork jobs from this process, which saves a fork server's imports. It must not use CUDA or autograd before."""
    global _fork_method
    _fork_method = "fork"
    for module in _SLOW_IMPORTS:
        importlib.import_module(module)
    gc.freeze()


class Job:
    """Fresh processes of one thread each, in a process group, that build `factory(*args)` and then wait for calls.

    Contestants in jobs of their own share no allocator, and can still take turns. `factory` and `prepare` must be
    importable; `prepare(rank)` runs before the group is made. Without `fresh` the processes are forks, which start
    sooner but share pages, so that their memory readings mean nothing.

    With `fake` only the first rank exists, in torch's `fake` group, whose collectives send and sum nothing. Its gathers
    repeat this rank's own input, so every peer seems to agree with it, and trained weights mean nothing.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        *args: Any,
        ranks: int = 2,
        device: str = "cpu",
        env: Mapping[str, str] | None = None,
        prepare: Callable[[int], None] | None = None,
        fresh: bool = True,
        fake: bool = False,
    ) -> None:
        context = multiprocessing.get_context("spawn" if fresh or device == "cuda" else _fork_method)
        multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
        self._folder = tempfile.TemporaryDirectory()
        self._workers = []
        backend = "fake" if fake else "nccl" if device == "cuda" else "gloo"
        for rank in range(1 if fake else ranks):
            ours, theirs = context.Pipe()
            setting = rank, ranks, device, backend, f"file://{self._folder.name}/store", dict(env or {}), prepare, fresh
            process = context.Process(target=_serve, args=(theirs, factory, args, *setting))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of the built object on all ranks, and return their results."""
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        for pipe in waiting:
            pipe.send((method, args))
        results: list[Any] = [None] * len(waiting)
        while waiting:
            ready = wait(list(waiting), TIMEOUT.total_seconds())
            if not ready:
                raise RuntimeError(f"ranks {list(waiting.values())} did not answer within {TIMEOUT}")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    passed, results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    passed, results[rank] = False, "its process died"
                if not passed:
                    raise RuntimeError(f"rank {rank} failed: {results[rank]}")
        return results

    def slowest(self, method: str, *args: Any) -> float:
        """Call a method that returns seconds. A step lasts as long as its slowest rank."""
        return max(self.call(method, *args))

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *error: object) -> None:
        for process, _ in self._workers:
            process.kill()
        for process, pipe in self._workers:
            process.join()
            pipe.close()
        self._folder.cleanup()


def _serve(
    pipe: Connection,
    factory: Callable[..., Any],
    args: Sequence[Any],
    rank: int,
    ranks: int,
    device: str,
    backend: str,
    store: str,
    env: Mapping[str, str],
    prepare: Callable[[int], None] | None,
    fresh: bool,
) -> None:
    if not fresh:
        gc.freeze()  # or each scan of the heap would visit, and so copy, all that the fork has inherited
    os.dup2(2, 1)  # keeps the libraries' chatter out of the reports
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env})
    try:
        if prepare is not None:
            prepare(rank)
        torch.set_num_threads(1)
        if device == "cuda":
            torch.cuda.set_device(rank)
        if backend == "fake":
            from torch.testing._internal.distributed.fake_pg import FakeStore  # the import registers the backend

            dist.init_process_group(backend, store=FakeStore(), world_size=ranks, rank=rank)
        else:
            dist.init_process_group(backend, store, TIMEOUT, ranks, rank)
        subject = factory(*args)
        while True:
            method, arguments = pipe.recv()
            pipe.send((True, getattr(subject, method)(*arguments)))
    except EOFError:
        pass
    except Exception:
        pipe.send((False, traceback.format_exc()))
        time.sleep(TIMEOUT.total_seconds())  # until the job is closed, so that the peers' errors do not bury this one
