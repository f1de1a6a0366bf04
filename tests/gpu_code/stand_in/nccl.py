"""A process group of threads that does the worst that NCCL may do.

A collective fills its outputs with NaN when it starts, and delivers them only in `wait()`. It refuses what NCCL would
get wrong in silence: a buffer that changes in between, ranks whose calls differ, and a collective never waited for.
"""

import contextlib
import ctypes
import gc
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from fused_dist_adam._platform import torch_private
from fused_dist_adam.comm import hosts, poll, waits
from fused_dist_adam.comm.transport import native

from .stream import enqueue

_DTYPES = (torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_thread = threading.local()


class Misuse(AssertionError):
    pass


class _Abandoned(BaseException):
    """Another rank has failed."""


class _Meeting:
    """One collective, as all members of a group see it."""

    def __init__(self, call, size):
        self.call = call
        self.inputs = [None] * size
        self.result = None
        self.ready = threading.Event()


class Job:
    def __init__(self, size, late=True, timeout=100):
        """With `late=False` a collective is complete when its call returns, as a blocking one is."""
        self.size, self.late, self._timeout = size, late, timeout  # seconds
        self.calls = [[] for _ in range(size)]  # for each rank: (group, operation, dtype, elements)
        self.in_flight = [[] for _ in range(size)]
        self._meetings = {}
        self._turn = threading.Lock()  # ranks run one at a time, which spares them a fight for the GIL
        self._errors = []

    def run(self, function):
        """Call `function(rank)` on a thread for each rank, and return the results."""
        results, store = [None] * self.size, dist.HashStore()

        def serve(rank):
            _thread.job, _thread.rank = self, rank
            self._turn.acquire()
            try:
                dist.init_process_group("late", store=store, rank=rank, world_size=self.size)
                results[rank] = function(rank)
                if self.in_flight[rank]:
                    raise Misuse(f"rank {rank} never waited for {self.in_flight[rank][0].call}")
            except BaseException as error:
                self._errors.append(error)
                for meeting in self._meetings.values():
                    meeting.ready.set()
            finally:
                self._turn.release()

        clock = mock.Mock(wraps=time, sleep=self.sleep)
        with _threads_as_ranks(), mock.patch.object(poll, "time", clock), mock.patch.object(waits, "time", clock):
            threads = [threading.Thread(target=serve, args=(rank,), daemon=True) for rank in range(self.size)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        if self._errors:
            raise self._errors[0]
        return results

    def join(self, work, index, values):
        group = work.group
        meeting = self._meetings.setdefault((group.key, index), _Meeting(work.call, group.size()))
        if meeting.call != work.call:
            raise Misuse(f"one rank calls {meeting.call} where another calls {work.call}")
        meeting.inputs[group.rank()] = values
        if all(values is not None for values in meeting.inputs):
            meeting.result = work.combine(torch.stack(meeting.inputs) if torch.is_tensor(values) else meeting.inputs)
            del self._meetings[group.key, index]
        if meeting.result is not None or self._errors:
            meeting.ready.set()
        return meeting

    def _between_turns(self, wait, seconds):
        self._turn.release()
        try:
            return wait(seconds)
        finally:
            self._turn.acquire()

    def sleep(self, seconds):
        """Lets the other ranks run, as when a checkpoint polls the store for them."""
        if self._errors:
            raise _Abandoned
        self._between_turns(time.sleep, seconds)

    def result_of(self, meeting):
        if not meeting.ready.is_set() and not self._between_turns(meeting.ready.wait, self._timeout):
            raise Misuse(f"rank {_thread.rank} waits for {meeting.call}, which another rank does not call")
        if meeting.result is None:
            raise _Abandoned
        return meeting.result


class _Work:
    def __init__(self, group, operation, source, outputs, combine, pick=lambda result: [result]):
        """`combine` takes the stacked inputs of all ranks, and `pick` takes this rank's outputs from its result."""
        if any(not tensor.is_contiguous() or tensor.dtype != source.dtype for tensor in (source, *outputs)):
            raise Misuse(f"NCCL's {operation} needs contiguous tensors of one dtype")
        if source.dtype not in _DTYPES:
            raise Misuse(f"NCCL has no {source.dtype}")
        self.group, self.combine = group, combine
        self.call = self._describe(operation, source)
        self._source, self._outputs, self._pick = source, outputs, pick
        self._job, self._rank = _thread.job, _thread.rank
        enqueue(self._start)

    def wait(self):
        enqueue(self._finish)
        return True

    def is_completed(self):
        return self._meeting.ready.is_set()

    def _describe(self, operation, source):
        """What must be the same on all ranks."""
        return self.group.key, operation, source.dtype, source.numel()

    def _contribution(self):
        return self._source.detach().clone()

    def _start(self):
        values, own = self._contribution(), _read(self._source)
        for output in self._outputs:
            ctypes.memset(output.data_ptr(), 0xFF, output.nbytes)
        if self.call[1] == "all_gather":  # an input within the output may be read meanwhile
            ctypes.memmove(self._source.data_ptr(), own, len(own))
        self._contents = self._read_buffers()
        self._job.calls[self._rank].append(self.call)
        self._job.in_flight[self._rank].append(self)
        self.group.count += 1
        self._meeting = self._job.join(self, self.group.count, values)
        if not self._job.late:
            self._finish()

    def _finish(self):
        if self not in self._job.in_flight[self._rank]:
            return
        result = self._job.result_of(self._meeting)
        if self._read_buffers() != self._contents:
            raise Misuse(f"rank {self._rank} changed a buffer of {self.call} in flight")
        for output, values in zip(self._outputs, self._pick(result), strict=True):
            assert values.nbytes == output.nbytes
            ctypes.memmove(output.data_ptr(), values.data_ptr(), output.nbytes)
        self._job.in_flight[self._rank].remove(self)

    def _read_buffers(self):
        return [_read(tensor) for tensor in (self._source, *self._outputs)]


class _UnevenExchange(_Work):
    """An all-to-all whose parts differ in length. Each rank brings a list of them, which cannot be stacked."""

    def __init__(self, group, incoming, outgoing, incoming_sizes, outgoing_sizes):
        def pick(inputs):
            parts = [theirs[group.rank()] for theirs in inputs]
            if [len(part) for part in parts] != list(incoming_sizes):
                raise Misuse("a rank expects other lengths in an all-to-all than its peers send")
            return [torch.cat(parts)]

        self._sizes = list(outgoing_sizes)
        super().__init__(group, "uneven all_to_all", outgoing, [incoming], lambda inputs: inputs, pick)

    def _describe(self, operation, source):
        return self.group.key, operation, source.dtype, None

    def _contribution(self):
        return self._source.clone().split(self._sizes)


class _Works(list):
    def wait(self):
        for work in self:
            work.wait()


def _read(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _reduction(options):
    if options.reduceOp == dist.ReduceOp.SUM:
        return "sum", lambda inputs: sum(inputs[1:], inputs[0])  # in the order of the ranks, whatever the shape
    assert options.reduceOp == dist.ReduceOp.MAX
    return "max", lambda inputs: inputs.nan_to_num(0, torch.inf, -torch.inf).amax(0)  # NCCL's may drop a NaN


class _Group(dist.ProcessGroup):
    def __init__(self, options, backend_options):
        super().__init__(options.group_rank, options.group_size)
        self.key = options.group_id
        self.count = 0

    def allreduce(self, tensors, options):
        name, combine = _reduction(options)
        return _Work(self, f"all_reduce {name}", tensors[0], tensors, combine)

    def broadcast(self, tensors, options):
        root = options.rootRank
        return _Work(self, f"broadcast from {root}", tensors[0], tensors, lambda inputs: inputs[root])

    def allgather(self, outputs, tensors, options=None):
        return _Work(self, "all_gather", tensors[0], outputs[0], lambda inputs: inputs, torch.unbind)

    def all_gather_single(self, whole, part, options):
        _check_in_place(whole, part, self.rank())
        return _Work(self, "all_gather", part, [whole], lambda inputs: inputs)

    def all_gather_single_coalesced(self, wholes, parts, options):
        return _Works([self.all_gather_single(whole, part, options) for whole, part in zip(wholes, parts, strict=True)])

    def all_to_all_single(self, incoming, outgoing, incoming_sizes, outgoing_sizes, options):
        size, rank = self.size(), self.rank()
        if incoming_sizes:
            return _UnevenExchange(self, incoming, outgoing, incoming_sizes, outgoing_sizes)

        def pick(inputs):
            return [inputs.view(size, size, -1)[:, rank].contiguous()]

        return _Work(self, "all_to_all", outgoing, [incoming], lambda inputs: inputs, pick)

    def reduce_scatter_single(self, part, whole, options):
        _check_in_place(whole, part, self.rank())
        name, combine = _reduction(options)
        size, rank = self.size(), self.rank()
        return _Work(self, f"reduce_scatter {name}", whole, [part], combine, lambda sum: [sum.view(size, -1)[rank]])

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # before torch 2.13
    allgather_into_tensor_coalesced, alltoall_base = all_gather_single_coalesced, all_to_all_single


class _HostGroup(dist.ProcessGroup):
    """A gloo group beside NCCL. Its collectives block the host, and neither a stream nor a graph sees them."""

    def __init__(self, like, name, rank, size, timeout):
        super().__init__(rank, size)
        self.key, self.count = name, 0
        torch_private._unregistered.add(self)

    def allreduce(self, tensors, options):
        assert options.reduceOp == dist.ReduceOp.MAX
        return self._run("all_reduce", tensors[0], tensors[0], lambda inputs: inputs.amax(0))

    def all_gather_single(self, whole, part, options):
        return self._run("all_gather", part, whole, lambda inputs: inputs)

    _allgather_base = all_gather_single

    def _run(self, operation, source, target, combine):
        self.count += 1
        work = SimpleNamespace(group=self, call=(self.key, operation, source.dtype, source.numel()), combine=combine)
        with _disable_current_modes():
            result = _thread.job.result_of(_thread.job.join(work, self.count, source.clone()))
            target.copy_(result.view_as(target))
        return SimpleNamespace(wait=lambda *timeout: True, is_completed=lambda: True)


def _check_in_place(whole, part, rank):
    offset = part.data_ptr() - whole.data_ptr()
    if -part.nbytes < offset < whole.nbytes and offset != rank * part.nbytes:
        raise Misuse("NCCL works in place only at the rank's own position")


class _World(threading.local):
    """What torch.distributed keeps for a process, for each thread."""

    def __init__(self):
        self.default_pg, self.group_count, self.comms = None, 0, []

    def __getattr__(self, table):
        return vars(self).setdefault(table, {})


@contextlib.contextmanager
def _threads_as_ranks():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    gc.freeze()  # each optimizer searches the heap for DistributedDataParallel
    try:
        with (
            mock.patch.object(dist.distributed_c10d, "_world", _World()),
            mock.patch.object(native, "COALESCING_BACKENDS", {"late"}),
            mock.patch.object(hosts, "carries_host_memory", lambda group: False),
            mock.patch.object(torch_private, "new_gloo_group", _HostGroup),
            mock.patch.object(sys, "excepthook", sys.excepthook),  # init_process_group wraps it
        ):
            yield
    finally:
        gc.unfreeze()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
        torch.set_num_threads(threads)


dist.Backend.register_backend("late", _Group, extended_api=True, devices=["cpu"])
