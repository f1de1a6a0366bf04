"""The device buffers through which state that lives on the host passes to be updated.

Note [Staged state]
-------------------
The update is cut into *windows* that each fit a buffer. The host queues three things for a window, and waits for none:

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

from .._platform import copies

BUFFERS = 3


class Staging:
    """For one device."""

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
