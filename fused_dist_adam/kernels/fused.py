"""The host side of the three fused backends, which differ only in how they launch a kernel over the tables."""

from __future__ import annotations

import abc
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import gpu, table
from .interface import Addressed, Column, Norm, Operands, Precision, Span, Update


class UpdateLaunch(NamedTuple):
    precision: Precision
    fragments: Tensor
    chunks: Tensor
    grads: Tensor  # addresses
    coefficients: Tensor


class NormLaunch(NamedTuple):
    spans: Tensor
    chunks: Tensor
    tensors: Tensor  # addresses
    partials: Tensor  # scratch, 16 bytes a chunk
    result: Tensor


class SumLaunch(NamedTuple):
    parts: Tensor
    out: Tensor
    device: torch.device
    arguments: tuple[int, ...]


class FusedBackend(abc.ABC):
    """Launches have at least one chunk, and come with their device selected."""

    name: str

    @abc.abstractmethod
    def launch_update(self, launch: UpdateLaunch) -> None: ...

    @abc.abstractmethod
    def launch_norm(self, launch: NormLaunch) -> None: ...

    @abc.abstractmethod
    def launch_sum(self, launch: SumLaunch) -> None: ...

    def prepare_update(self, fragments: Sequence[Operands], device: torch.device) -> Update:
        return _Update(self, fragments, gpu.resolve(device))

    def prepare_norm(self, spans: Sequence[Span], rows: int, device: torch.device) -> Norm:
        return _Norm(self, spans, rows, gpu.resolve(device))

    def prepare_sum(self, parts: Tensor, first: int, out: Tensor) -> Callable[[], None]:
        launch = SumLaunch(parts, out, out.device, table.sum_arguments(parts, first, out))
        return partial(self._sum, launch) if out.numel() else lambda: None

    def _sum(self, launch: SumLaunch) -> None:
        with gpu.selected(launch.device):
            self.launch_sum(launch)


class _Update:
    def __init__(self, backend: FusedBackend, fragments: Sequence[Operands], device: torch.device) -> None:
        self._backend = backend
        self._device = device
        self._operands = tuple(fragments)  # the table holds only their addresses
        self._rows = max((fragment.row + 1 for fragment in fragments), default=0)
        self._chunks = {key: _upload_once(chunks, device) for key, chunks in table.update_chunks(fragments).items()}
        self._fragments = _upload_once(table.fragment_table(fragments, device), device)
        self._grads = _Addresses(len(fragments), device)

    def __call__(self, grads: Sequence[Tensor | None], coefficients: Tensor) -> None:
        if not self._chunks:
            return
        coefficients = self._checked(coefficients)
        with gpu.selected(self._device):
            addresses = self._grads.of(grads)
            for precision, chunks in self._chunks.items():
                self._backend.launch_update(UpdateLaunch(precision, self._fragments, chunks, addresses, coefficients))

    def _checked(self, coefficients: Tensor) -> Tensor:
        shape = coefficients.shape
        if coefficients.device != self._device or shape[1:] != (len(Column),) or shape[0] < self._rows:
            raise ValueError(
                f"coefficients must be [{self._rows} or more, {len(Column)}] on {self._device}, "
                f"not {list(shape)} on {coefficients.device}"
            )
        return coefficients.float().contiguous()


class _Norm:
    def __init__(self, backend: FusedBackend, spans: Sequence[Span], rows: int, device: torch.device) -> None:
        self._backend = backend
        self._device = device
        self._rows = rows
        self._spans = _upload_once(table.span_table(spans, rows), device)
        self._chunks = _upload_once(table.norm_chunks(spans), device)
        self._tensors = _Addresses(len(spans), device)

    def __call__(self, tensors: Sequence[Tensor | None]) -> Tensor:
        result = torch.zeros(2, self._rows, dtype=torch.float64, device=self._device)
        if self._chunks.numel():
            partials = result.new_empty(self._chunks.shape)
            with gpu.selected(self._device):
                addresses = self._tensors.of(tensors)
                self._backend.launch_norm(NormLaunch(self._spans, self._chunks, addresses, partials, result))
        return result


class _Addresses:
    """The addresses of a list of tensors, on the device. They are uploaded again only when one has changed."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count = count
        self._device = device
        self._latest: tuple[list[int], Tensor] | None = None
        self._captured: list[Tensor] = []  # a CUDA graph reads these at every replay

    def of(self, tensors: Sequence[Tensor | None]) -> Tensor:
        try:  # the usual case, without a loop in Python
            addresses = tensors.addresses if type(tensors) is Addressed else list(map(Tensor.data_ptr, tensors))  # type: ignore[arg-type]
        except TypeError:
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if len(addresses) != self._count:
            raise ValueError(f"expected {self._count} tensors, got {len(addresses)}")
        capturing = gpu.is_capturing(self._device)
        if self._latest is not None and (self._latest[0] is addresses or self._latest[0] == addresses):
            if capturing:
                self._captured.append(self._latest[1])
            return self._latest[1]
        uploaded, staging = gpu.upload(torch.frombuffer(array("q", addresses), dtype=torch.int64), self._device)
        if capturing:  # the copy has only been recorded, so eager calls cannot use it
            self._captured += [uploaded, staging]
        else:
            self._latest = (addresses, uploaded)
        return uploaded


def _upload_once(host_table: Tensor, device: torch.device) -> Tensor:
    with gpu.selected(device):
        if gpu.is_capturing(device):
            raise RuntimeError("kernel tables cannot be built while a CUDA graph is captured; run one step before it")
        return host_table.to(device)  # blocking, so that it is ready for whichever stream steps later
