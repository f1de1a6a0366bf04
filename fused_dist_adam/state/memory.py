"""The memory of the state's tensors: their parameters' device, or pinned memory on the host.

Note [Staged state]
-------------------
State that lives on the host is updated in *windows*, each of which fits a buffer on the device. The host queues three
things for a window, and waits for none:

    upload stream     wait until the buffer's previous window has left; copy the state in
    current stream    wait for that copy; run the usual kernel on the buffer
    download stream   wait for that kernel; copy the state out

With three buffers in rotation, one window arrives and one leaves while a third is updated. The weights are complete
after the kernel, so neither their gather nor the next forward waits for a download. A window always uses the same
buffer, so its next upload comes after its last download. Anything else that touches the state calls `finish` first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform import copies, glibc
from .._platform.cuda import is_asynchronous
from .._platform.storage_views import has_memory
from .param_info import ParamInfo

BUFFERS = 3


class Staging:
    """The buffers on one device through which state that lives on the host passes to be updated."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runtime = copies.runtime(device)
        self._uploads, self._downloads = self._runtime.Stream(device), self._runtime.Stream(device)
        self._buffers: list[Tensor] = []
        self._vacated: list[Any] = []  # for each buffer, the event after which it may be overwritten
        self._is_busy = False  # copies have been queued since the host last waited
        self._is_mid_window = False  # between `bring` and `send_back`, where no event covers the buffer

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def reserve(self, sizes: Sequence[int]) -> list[Tensor]:
        """Prepare for windows of so many bytes, in place of any earlier ones. Returns the buffer of each."""
        self.release()
        buffers = [
            torch.empty(max(sizes[first::BUFFERS]), dtype=torch.uint8, device=self._device)
            for first in range(min(BUFFERS, len(sizes)))
        ]
        for buffer in buffers:
            copies.keep_until_done(buffer, self._uploads)
            copies.keep_until_done(buffer, self._downloads)
        # The allocator hands out memory that work which is queued on the current stream may still use.
        self._vacated = [self._runtime.current_stream(self._device).record_event()] * len(buffers)
        self._buffers = buffers
        return [buffers[window % BUFFERS] for window in range(len(sizes))]

    def release(self) -> None:
        self.finish()
        self._buffers = []

    def bring(self, window: int, staged: list[Tensor], stored: list[Tensor]) -> None:
        """Have the host's tensors `stored` in their places `staged` for the next kernel on the current stream."""
        if self._is_mid_window:  # the last step was interrupted
            self.finish()
        self._is_busy = self._is_mid_window = True
        self._uploads.wait_event(self._vacated[window % BUFFERS])
        with self._runtime.stream(self._uploads):
            copies.start(staged, stored)
        self._runtime.current_stream(self._device).wait_event(self._uploads.record_event())

    def send_back(self, window: int, staged: list[Tensor], stored: list[Tensor]) -> None:
        """Copy the other way, after the kernels that have been queued."""
        self._downloads.wait_event(self._runtime.current_stream(self._device).record_event())
        with self._runtime.stream(self._downloads):
            copies.start(stored, staged)
        self._vacated[window % BUFFERS] = self._downloads.record_event()
        self._is_mid_window = False

    def finish(self) -> None:
        """Wait until the host's tensors are up to date, and no copy reads them."""
        if self._is_mid_window:
            self._runtime.synchronize(self._device)
        elif self._is_busy:
            self._downloads.synchronize()
        self._is_busy = self._is_mid_window = False


class StateMemory:
    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host
        with torch.inference_mode(False):
            self.moves = torch.zeros((), dtype=torch.int64, device="cpu")  # counts offloads and reloads
        self._stagings: dict[torch.device, Staging] = {}
        # Host tensors from the last offload, by row and key. They are kept for the next, since pinning memory is slow.
        self._spare: dict[tuple[int, str], Tensor] = {}

    @property
    def staging_bytes(self) -> int:
        return sum(staging.nbytes for staging in self._stagings.values())

    @property
    def spare_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._spare.values())

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A new tensor of state, for a parameter on `device`."""
        if self.on_host:
            return copies.pinned_empty(numel, dtype, device)
        return glibc.on_huge_pages(torch.empty(numel, dtype=dtype, device=device))

    def can_keep(self, tensor: Tensor, device: torch.device) -> bool:
        """Whether `tensor` lies where `empty` would put it."""
        return copies.is_pinned(tensor, device) if self.on_host else tensor.device == device

    def staging(self, device: torch.device) -> Staging:
        if device not in self._stagings:
            self._stagings[device] = Staging(device)
        return self._stagings[device]

    def finish_copies(self) -> None:
        """Call this before the host reads or writes the state. See Note [Staged state]."""
        for staging in self._stagings.values():
            staging.finish()

    def release_staging(self) -> None:
        for staging in self._stagings.values():
            staging.release()

    def copy_across(self, infos: Sequence[ParamInfo]) -> list[dict[str, Tensor]]:
        """Return complete copies of each parameter's state in the other memory. The state itself stays as it is."""
        self.finish_copies()
        others = [{key: self._counterpart(info, key) for key in info.state} for info in infos]
        try:
            for info, other in zip(infos, others, strict=True):
                copies.start(list(other.values()), list(info.state.values()))
        finally:
            for device in {info.device for info in infos}:
                copies.runtime(device).current_stream(device).synchronize()
        return others

    def switch(self, infos: Sequence[ParamInfo], others: Sequence[dict[str, Tensor]]) -> None:
        """Make the result of `copy_across` the state."""
        self.moves += 1
        leaving = [info for info in infos if self.on_host and is_asynchronous(info.device)]
        self._spare = {(info.row, key): tensor.detach() for info in leaving for key, tensor in info.state.items()}
        self.on_host = not self.on_host
        for info, other in zip(infos, others, strict=True):
            info.state = other

    def _counterpart(self, info: ParamInfo, key: str) -> Tensor:
        tensor, spare = info.state[key], self._spare.get((info.row, key))
        if self.on_host:
            return torch.empty_like(tensor, device=info.device)
        if spare is not None and (spare.shape, spare.dtype) == (tensor.shape, tensor.dtype) and has_memory(spare):
            return spare
        return copies.pinned_empty(tensor.numel(), tensor.dtype, info.device)
