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
from ..state.placement import Bucket, Gather


class Gathers:
    """`pending` lists each gather under its first bucket. One that spans buckets never outlasts `step()`."""

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._bucket_of = domain.placement.bucket_of
        self.pending: dict[Bucket, list[Wait]] = {}
        self._versions: dict[Bucket, list[int]] = {}
        self.may_outlast_step = domain.options.gathers_overlap_forward
        self._waits = SharedWaits(domain.device)

    def note_gradient(self, row: int) -> None:
        """A weight that has a gradient was used in forward, and so must have had the other ranks' updates by then."""
        if self.pending and self._bucket_of.get(row) in self.pending:
            self._domain.report(Problem.STALE_WEIGHTS, row)

    def start(self, gathers: Sequence[Gather], updated: Tensor | None) -> None:
        """`updated` says for each row whether the step has changed the parameter. None stands for all."""
        self._waits.reset()
        for gather in gathers:
            bucket = gather.bucket
            if bucket.narrows_weights:
                waits = [self._start_narrow(gather, updated)]
            else:
                waits = bucket.home.transport.gather_many(gather.wholes, gather.owns, bucket.name)
            self.pending.setdefault(bucket, []).extend(waits)

    def watch_for_edits(self) -> None:
        """Note the weights' versions. A gather would overwrite an edit everywhere but in this rank's own fragment."""
        self._versions = {bucket: [info.param._version for info in bucket.infos] for bucket in self.pending}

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
                    self._domain.report(Problem.STALE_WEIGHTS, info.row)
        with torch_private.profiled("gather", bucket.name):
            waits = self.pending[bucket]
            while waits:  # a wait that is interrupted stays pending
                waits[0]()
                del waits[0]
            del self.pending[bucket]

    def _start_narrow(self, gather: Gather, updated: Tensor | None) -> Wait:
        """Gather in `param_sync_dtype`. Updated weights are already rounded to it; the others must keep their bits."""
        bucket, message = gather.bucket, gather.first
        transport, topology = bucket.home.transport, bucket.home.topology
        numel, dtype = message.weights.numel(), bucket.precision.rounding
        buffer = transport.pool.take(numel * dtype.itemsize)
        wire = buffer.flat(numel, dtype)
        own = wire.view(topology.shards, -1)[topology.shard_rank].copy_(message.own)
        gathered = transport.gather(wire, own, bucket.name)

        def wait() -> None:
            gathered()
            if updated is None:
                message.weights.copy_(wire)
            else:
                for row, (offset, length, *_) in zip(bucket.rows, message.contents.regions, strict=True):
                    weights = message.weights[offset : offset + length]
                    weights.copy_(torch.where(updated[row], wire[offset : offset + length], weights))
            transport.pool.give_back(buffer)

        return wait
