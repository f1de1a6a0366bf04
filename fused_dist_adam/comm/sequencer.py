"""Runs collectives that depend on each other in a fixed order, without holding up backward.

Note [One order across groups]
------------------------------
With replicas, a bucket is reduce-scattered in the shard group, and the result is all-reduced in the replica group. NCCL
can deadlock if two ranks launch on their groups in different orders. So the second collective cannot wait for a
convenient moment, which each rank would find at another point of its backward: it is launched straight after the first.
It has to wait for the first, and backward must not, since its peers may be far behind. A sequencer does that waiting.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from .pending import MOMENT
from .waits import Deadline, Wait, done

_BLOCKING_BACKENDS = ("gloo", "mpi", "ucc")  # on a CPU their waits block the thread


class Sequencer:
    """Runs jobs one after another, each after all that the caller did before. This one runs them on the spot."""

    def run(self, job: Callable[[], None]) -> Wait:
        job()
        return done


class _OnStream(Sequencer):
    """The host launches at once, and only a side stream waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)

    def run(self, job: Callable[[], None]) -> Wait:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            job()
        finished = self._stream.record_event()

        def finish(deadline: Deadline | None = None, /) -> None:
            if deadline is not None:
                deadline.poll(finished.query)
            torch.cuda.current_stream(self._device).wait_event(finished)

        return finish


class _OnThread(Sequencer):
    """A CPU's counterpart of the side stream."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "fused_dist_adam")

    def run(self, job: Callable[[], None]) -> Wait:
        future = self._thread.submit(job)

        def finish(deadline: Deadline | None = None, /) -> None:
            while deadline is not None and not wait([future], MOMENT.total_seconds()).done:
                deadline.check()
            future.result()

        return finish


@functools.cache
def sequencer_for(device: torch.device, backend: str | None) -> Sequencer:
    """All optimizers share it, since they may share their groups."""
    if device.type == "cuda":
        return _OnStream(device)
    return _OnThread() if backend in _BLOCKING_BACKENDS else Sequencer()


os.register_at_fork(after_in_child=sequencer_for.cache_clear)  # a child has none of the threads
