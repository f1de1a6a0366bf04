"""Choose a backend that works on every rank, by trying it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from .interface import Backend, Column, Formula, Master, Operands, Precision, Span
from .native import CpuBackend, CudaBackend
from .precision import new_scales
from .table import MASTER_DTYPES, SUM_VECTOR
from .torch_backend import TorchBackend

_NAMES = ("triton", "cuda", "cpu", "torch")
_AUTO_ORDER = {"cuda": ("triton", "cuda", "torch"), "cpu": ("cpu", "torch")}
_NO_FLOAT64 = "only the torch backend computes in float64"
_FP32 = Precision(torch.float32, torch.float32, torch.float32, Master.NONE, torch.float32)

_announced: set[tuple[str, str]] = set()  # fallbacks that this process has warned about


class Backends:
    """The kernel backend for each device. fp64 parameters get their own, so that they do not slow the rest."""

    def __init__(self, name: str, agree: Callable[[str | None], list[str | None]]) -> None:
        """The arguments are those of `select_backend`."""
        self._name = name
        self._agree = agree
        self._chosen: dict[tuple[torch.device, bool], Backend] = {}
        self._tried: dict[tuple[torch.device, bool], dict[Precision, None]] = {}

    @property
    def name(self) -> str:
        return self._chosen[min(self._chosen, key=lambda key: key[1])].name

    def prepare(self, uses: Collection[tuple[torch.device, Precision]]) -> None:
        """Make sure that all ranks can run these combinations. It is collective when one of them is new."""
        wanted = {key: dict(tried) for key, tried in self._tried.items()}
        for device, precision in uses:
            wanted.setdefault((device, _has_float64(precision)), {})[precision] = None
        for key, precisions in wanted.items():
            if precisions != self._tried.get(key):
                self._chosen[key] = select_backend(self._name, key[0], precisions, self._agree)
                self._tried[key] = precisions

    def get(self, device: torch.device, precision: Precision) -> Backend:
        return self._chosen[device, _has_float64(precision)]

    def prepare_sum(self, parts: Tensor, first: int, out: Tensor) -> Callable[[], None]:
        """See `Backend.prepare_sum`."""
        backend = self._chosen.get((out.device, out.dtype == torch.float64)) or self._chosen[out.device, True]
        return backend.prepare_sum(parts, first, out)


def _has_float64(precision: Precision) -> bool:
    return torch.float64 in (precision.param, precision.grad, precision.state)


def select_backend(
    name: str,
    device: torch.device,
    precisions: Collection[Precision],
    agree: Callable[[str | None], list[str | None]] = lambda problem: [problem],
) -> Backend:
    """Return the backend `name`, or under "auto" the fastest one that runs `precisions` on every rank.

    `agree` is a collective: it takes this rank's problem with a candidate, if any, and returns every rank's.
    """
    if name != "auto" and name not in _NAMES:
        raise ValueError(f"backend={name!r} is unknown; use one of {['auto', *_NAMES]}")
    lost: list[str] = []
    for candidate in _AUTO_ORDER.get(device.type, ("torch",)) if name == "auto" else (name,):
        backend, problem = _attempt(candidate, device, precisions)
        problems = agree(problem)
        if all(problem is None for problem in problems):
            assert backend is not None
            _announce_fallback(backend, device, lost)
            return backend
        if name != "auto" or _NO_FLOAT64 not in problems:
            lost.append(_explain(candidate, problems))
    hint = "" if name == "auto" else ' backend="auto" picks one that works.'
    raise RuntimeError(" ".join(lost) + hint)


def backend_status() -> dict[str, str]:
    """Try each backend on this machine, and describe the outcome in a line."""
    cpu = torch.device("cpu")
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else cpu
    status = {}
    for name in _NAMES:
        backend, problem = _attempt(name, cpu if name == "cpu" else gpu, [_FP32])
        status[name] = f"unavailable: {problem}" if backend is None else f"available: {backend}"
    return status


def _attempt(name: str, device: torch.device, precisions: Collection[Precision]) -> tuple[Backend | None, str | None]:
    if name != "torch" and any(map(_has_float64, precisions)):
        return None, _NO_FLOAT64
    try:
        backend = _load(name, device)
        for precision in precisions:
            _probe(backend, device, precision)
        _probe_sum(backend, device)
    except Exception as error:  # compilers and drivers fail in many ways, and the other ranks wait for our answer
        return None, str(error).strip() or type(error).__name__
    return backend, None


def _load(name: str, device: torch.device) -> Backend:
    if name == "triton":
        from .triton_backend import TritonBackend  # Triton is slow to import, and may be missing

        return TritonBackend(device)
    if name == "cuda":
        return CudaBackend(device)
    if name == "cpu":
        return CpuBackend(device)
    return TorchBackend()


def _probe(backend: Backend, device: torch.device, precision: Precision) -> None:
    """Run the update and the norm on scratch tensors, so that a failure shows before it can touch the user's state."""

    def filled(value: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full((1,), value, dtype=dtype, device=device)

    master_dtype = MASTER_DTYPES[precision.master]
    fragment = Operands(
        row=0,
        precision=precision,
        grad_offset=0,
        param=filled(3, precision.param),
        exp_avg=filled(0, precision.state),
        exp_avg_sq=filled(0, torch.uint8 if precision.is_coded else precision.state),
        master=None if master_dtype is None else filled(0, master_dtype),
        scales=new_scales(1, device) if precision.scaled else None,
        headers=filled(0, torch.int32) if precision.is_coded else None,
    )
    grad = filled(2, precision.grad)
    ones = torch.ones(1, len(Column), dtype=torch.float32, device=device)
    backend.prepare_update([fragment], device)([grad], ones)
    norms = backend.prepare_norm([Span(0, precision.grad, 0, 1)], 1, device)([grad])
    # For Adam g = 2 + 3, so m = 5, v = 25 and w = 3 - 5 / (5 + 1).
    expected = {Formula.ADAM: 13 / 6, Formula.MOMENTUM: 2, Formula.DESCENT: 3 - 2}[precision.formula]
    if not abs(fragment.param.item() - expected) < 0.02 or norms.flatten().tolist() != [4, 2]:
        raise RuntimeError(f"its self-test gave a wrong result for {precision}")


def _probe_sum(backend: Backend, device: torch.device) -> None:
    """One kernel serves every dtype, so after this nothing compiles during backward."""
    parts = torch.full((3, SUM_VECTOR), 2, dtype=torch.bfloat16, device=device)
    for _ in range(2):  # Triton launches it another way once it is compiled
        out = torch.zeros(SUM_VECTOR, dtype=torch.float32, device=device)
        backend.prepare_sum(parts, 1, out)()
        if out.tolist() != [6] * SUM_VECTOR:
            raise RuntimeError("its self-test gave a wrong sum")


def _explain(name: str, problems: list[str | None]) -> str:
    ranks = [rank for rank, problem in enumerate(problems) if problem is not None]
    where = "" if len(ranks) == len(problems) else f" on rank {ranks[0]}"
    return f"The {name} backend is unavailable{where}: {problems[ranks[0]]}."


def _announce_fallback(backend: Backend, device: torch.device, lost: list[str]) -> None:
    if not lost or (device.type, backend.name) in _announced:
        return
    _announced.add((device.type, backend.name))
    cost = ", which is not fused and is several times slower" if backend.name == "torch" else ""
    warnings.warn(
        f"fused_dist_adam is using the {backend.name} backend{cost}. {' '.join(lost)} "
        f'Pass backend="{backend.name}" to accept this without a warning.',
        RuntimeWarning,
        stacklevel=3,
    )
