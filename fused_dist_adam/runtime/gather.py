"""The all-gathers that follow an update, and the waits for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import SharedWaits
from ..comm.transport import Wait
from ..domain import Domain
from ..errors import Problem
from ..state.buckets import Bucket, Message


class Gathers:
    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._bucket_of = domain.placement.bucket_of
        self.pending: dict[Bucket, list[Wait]] = {}
        self._versions: dict[Bucket, list[int]] = {}
        self.may_outlast_step = domain.options.overlap_param_sync and not domain.options.capturable
        self._problem = 0
        self._waits = SharedWaits(domain.device)

    def is_stale(self, row: int) -> bool:
        """Whether this rank still lacks the other ranks' updates of the parameter."""
        return self._bucket_of.get(row) in self.pending

    def start(self, messages: Sequence[tuple[Bucket, Message]], active: Tensor) -> None:
        """`active` says for each row whether the update before it has changed the parameter."""
        self._waits.reset()
        transport = self._domain.transport
        together: dict[torch.dtype, list[Message]] = {}
        for bucket, message in messages:
            if bucket.precision.rounding != bucket.precision.param:
                wait = self._start_narrow(bucket, message, active)
            elif self.may_outlast_step or len(messages) == 1:
                wait = transport.gather(message.weights, message.own, bucket.name)
            else:
                together.setdefault(bucket.precision.param, []).append(message)
                continue
            self.pending.setdefault(bucket, []).append(wait)
        for same in together.values():
            first = messages[0][0]  # step() waits for all of them before anything can ask about one
            waits = transport.gather_many([each.weights for each in same], [each.own for each in same], first.name)
            self.pending.setdefault(first, []).extend(waits)

    def watch_for_edits(self) -> None:
        """A weight that is edited before its gather has ended would keep the edit only in this rank's fragment."""
        self._versions = {bucket: [info.param._version for info in bucket.infos] for bucket in self.pending}

    def take_problem(self) -> int:
        problem, self._problem = self._problem, 0
        return problem

    def wait_for(self, rows: Iterable[int]) -> None:
        self._waits.follow()
        for row in rows:
            if (bucket := self._bucket_of.get(row)) in self.pending:
                with torch.no_grad():
                    self._wait(bucket)
                self._waits.record()

    def finish(self) -> None:
        self._waits.follow()
        if self.pending:
            with torch.no_grad():
                while self.pending:
                    self._wait(next(iter(self.pending)))

    def _wait(self, bucket: Bucket) -> None:
        if versions := self._versions.pop(bucket, None):
            for info, version in zip(bucket.infos, versions, strict=True):
                if info.param._version != version:
                    self._problem = Problem.STALE_WEIGHTS.code(info.row)
        with torch_private.profiled("gather", bucket.name):
            waits = self.pending[bucket]
            while waits:  # a wait that is interrupted stays pending
                waits[0]()
                del waits[0]
            del self.pending[bucket]

    def _start_narrow(self, bucket: Bucket, message: Message, active: Tensor) -> Wait:
        """Gather in `param_sync_dtype`. Updated weights are already rounded to it; the others must keep their bits."""
        transport, topology = self._domain.transport, self._domain.topology
        numel, dtype = message.weights.numel(), bucket.precision.rounding
        buffer = transport.pool.take(numel * dtype.itemsize)
        wire = buffer.flat(numel, dtype)
        own = wire.view(topology.shards, -1)[topology.shard_rank].copy_(message.own)
        gathered = transport.gather(wire, own, bucket.name)

        def wait() -> None:
            gathered()
            for row, (offset, length, *_) in zip(bucket.rows, message.contents.regions, strict=True):
                weights = message.weights[offset : offset + length]
                weights.copy_(torch.where(active[row], wire[offset : offset + length], weights))
            transport.pool.give_back(buffer)

        return wait
