"""A second memory, and streams that reach it as late or as early as CUDA may.

Tensors from `copies.pinned_empty` are the host's, and all others the device's. A kernel may not be given one of the
host's, and a copy must have an end in each. A stream is a queue. A *late* one runs only as far as somebody waits for
it, and the others run at once. So a missing wait gives wrong numbers, in one of the two arrangements.
"""

import contextlib
import dataclasses
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fused_dist_adam._platform import copies
from fused_dist_adam.kernels import native, table
from fused_dist_adam.rules.launches import BoundBatch

from .nccl import Misuse


def is_on_host(tensor):
    return "is_the_hosts" in vars(tensor.untyped_storage())


class Event:
    def __init__(self, stream):
        self._stream, self._position = stream, len(stream.commands)

    def synchronize(self):
        self._stream.run(self._position)


class Queue:
    def __init__(self, gpu, is_late):
        self.commands = []
        self._gpu, self._is_late, self._done = gpu, is_late, 0
        gpu.queues.append(self)

    def put(self, command, may_run=True):
        self.commands.append(command)
        if may_run and not self._is_late:
            self.run()

    def run(self, until=None):
        while self._done < (len(self.commands) if until is None else until):
            command, self.commands[self._done] = self.commands[self._done], None  # which frees its tensors
            self._done += 1
            command()

    def wait_event(self, event):
        self.put(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        return Event(self)

    def synchronize(self):
        self._gpu.host_waits += 1
        self.run()


class Bus(threading.local):
    """It stands in for `torch.cuda`. Each thread, and so each rank of a `Job`, has streams and counts of its own."""

    def __init__(self, late="copies"):
        """`late` is "copies" or "kernels"."""
        self._late = late
        self.queues = []
        self.compute = self._current = Queue(self, late == "kernels")
        self.host_waits = 0
        self.pinned_bytes = 0  # ever
        self.log = []  # what the host has queued: ("in" or "out", bytes) and ("gather", messages)
        self._is_in_batch = False

    def Stream(self, device):
        return Queue(self, self._late == "copies")

    def current_stream(self, device):
        return self._current

    @contextlib.contextmanager
    def stream(self, queue):
        previous, self._current = self._current, queue
        try:
            yield
        finally:
            self._current = previous

    def synchronize(self, device=None):
        for queue in self.queues:
            queue.synchronize()

    def empty_cache(self):
        pass

    @contextlib.contextmanager
    def connected(self):
        launch, fragment_table, update = native.CpuBackend.launch_update, table.fragment_table, BoundBatch.update

        def queued_launch(*arguments):
            self._current.put(lambda: launch(*arguments))
            if not self._is_in_batch:  # a backend's trial run
                self._current.run()

        def checked_table(fragments, device):
            operands = [getattr(each, field.name) for each in fragments for field in dataclasses.fields(each)]
            if any(isinstance(operand, torch.Tensor) and is_on_host(operand) for operand in operands):
                raise Misuse("a kernel was given the host's memory")
            return fragment_table(fragments, device)

        def update_batch(batch, *arguments):
            self._is_in_batch = True
            try:
                update(batch, *arguments)
            finally:
                self._is_in_batch = False
                self.compute.run()  # torch's own operations are not queued, and from here on they read the weights
            self.log.append(("gather", sum(len(each.wholes) for each in batch.gathers)))

        with (
            mock.patch.object(copies, "runtime", lambda device: self),
            mock.patch.object(copies, "start", self._start_copies),
            mock.patch.object(copies, "pinned_empty", self._pinned),
            mock.patch.object(copies, "is_pinned", lambda tensor, device: is_on_host(tensor)),
            mock.patch.object(native.CpuBackend, "launch_update", queued_launch),
            mock.patch.object(table, "fragment_table", checked_table),
            mock.patch.object(BoundBatch, "update", update_batch),
        ):
            yield self

    def _pinned(self, numel, dtype, device):
        with _disable_current_modes():
            tensor = torch.empty(numel, dtype=dtype)
            tensor.untyped_storage().fill_(0xFF)
        tensor.untyped_storage().is_the_hosts = True
        self.pinned_bytes += tensor.nbytes
        return tensor

    def _start_copies(self, targets, sources):
        pairs = list(zip(targets, sources, strict=True))
        for target, source in pairs:
            if is_on_host(target) == is_on_host(source):
                raise Misuse("a copy has both ends in one memory, or its end on the host is not pinned")
            is_alike = (target.dtype, target.shape) == (source.dtype, source.shape)
            if not (is_alike and target.is_contiguous() and source.is_contiguous()):
                raise Misuse("torch would make this copy through a temporary")
        if pairs:
            self.log.append(("out" if is_on_host(targets[0]) else "in", sum(target.nbytes for target in targets)))
        # Even on a prompt compute stream, only the next kernel or a wait makes a copy happen.
        self._current.put(lambda: [target.copy_(source) for target, source in pairs], self._current is not self.compute)
