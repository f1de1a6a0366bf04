"""Real gloo processes that stay alive between tests."""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import pytest

GROUP_TIMEOUT = timedelta(seconds=90)
_GRACE = 10  # seconds that the other ranks get after one has failed

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "cloudpickle"])


def _serve(rank, size, store, pipe, env):
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=GROUP_TIMEOUT)
    gc.freeze()  # keeps each collection below quick
    collected, modules = time.monotonic(), len(sys.modules)
    with contextlib.suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            try:
                function, args, kwargs, variables = cloudpickle.loads(message)
                with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
                    for name, value in variables.items():
                        patch.setenv(name, value)
                    reply = cloudpickle.dumps((True, function(*args, **kwargs)))
            except BaseException:
                reply = cloudpickle.dumps((False, traceback.format_exc()))
            function = args = kwargs = None
            if time.monotonic() - collected > 1:  # optimizers left in cycles hold on to their process groups
                gc.collect()
                if len(sys.modules) > modules + 100:  # a framework was imported, and would slow every collection
                    gc.freeze()
                    modules = len(sys.modules)
                collected = time.monotonic()
            pipe.send_bytes(reply)


class Ranks:
    """`run(function, ...)` calls a function, which may be a closure, on every rank and returns the results."""

    def __init__(self, size, env=None):
        self.size = size
        self._env = env or {}
        self._workers = []
        self._folder = None

    def run(self, function, *args, timeout=150, env=None, **kwargs):
        if not self._workers:
            self._start()
        message = cloudpickle.dumps((function, args, kwargs, env or {}))
        try:
            for _, pipe in self._workers:
                pipe.send_bytes(message)
            replies = self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise
        failures = [f"rank {rank}: {value}" for rank, (passed, value) in sorted(replies.items()) if not passed]
        if failures or len(replies) < self.size:
            self.close()  # the ranks may be out of step
            silent = [f"rank {rank} did not answer" for rank in range(self.size) if rank not in replies]
            pytest.fail("\n".join(failures + silent), pytrace=False)
        return [replies[rank][1] for rank in range(self.size)]

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []
        if self._folder is not None:
            self._folder.cleanup()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = rank, self.size, f"{self._folder.name}/store", theirs, self._env
            process = _context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def _collect(self, deadline):
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        replies = {}
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    replies[rank] = cloudpickle.loads(pipe.recv_bytes())
                except EOFError:
                    replies[rank] = False, "its process died"
                if not replies[rank][0]:
                    deadline = min(deadline, time.monotonic() + _GRACE)
        return replies
