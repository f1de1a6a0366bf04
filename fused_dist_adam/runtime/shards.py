"""This rank's lasting part of the summed gradients, and the reductions on their way into it.

Note [Rounded shards]
---------------------
With 8-bit state, the shard of a bf16 gradient is bf16. Each message is summed over all ranks in an fp32 buffer, and
rounded once. A further backward must not be added in bf16, so the bucket's shard is then widened to fp32, until it has
gone without that for a while. A gradient's first sum is rounded even then, so that the width changes no result.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc, torch_private
from .._platform.cuda import is_capturing
from ..comm import collectives
from ..comm.transport import Buffer, Grads
from ..comm.waits import Deadline, Wait, done
from ..domain import Domain
from ..gradients.aliases import Watched, report_edits
from ..state.param_info import ParamInfo
from ..state.placement import Bucket, Message
from .round import Rounds

_STAYS_WIDE = 3  # gradients


class Shards:
    def __init__(self, domain: Domain, rounds: Rounds) -> None:
        self.domain = domain
        self.rounds = rounds
        self.between_replicas: deque[Reduction] = deque()  # summed over the shard group, and not yet over the replicas
        self._of_bucket: dict[Bucket, Tensor] = {}
        self._reductions: dict[Bucket, list[Reduction]] = {}  # one for each message, used again in every round
        self._of_row: dict[int, Tensor] = {}
        self._wide: dict[Bucket, int] = {}  # rounded shards that are fp32, and for how many more gradients
        self._dtypes: tuple[int, list[torch.dtype]] = -1, []  # for a version of `domain`
        self._parts: tuple[int, list[Tensor | None]] = -1, []  # the same
        self._first_sums: list[ParamInfo] = []  # in buckets that are being added to, so they are rounded afterwards

    @property
    def nbytes(self) -> int:
        """Of the shards, and of the local gradients that wait to be sent."""
        ours = (each for each in self.rounds.pipeline.queued if type(each) is Reduction and each.domain is self.domain)
        queued = {id(grad): grad.nbytes for each in ours for grad in each.grads if grad is not None}
        return sum(shards.nbytes for shards in self._of_bucket.values()) + sum(queued.values())

    def dtype_of(self, bucket: Bucket) -> torch.dtype:
        return torch.bfloat16 if bucket.rounds_gradients and bucket not in self._wide else bucket.precision.grad

    def dtypes(self) -> list[torch.dtype]:
        """By row."""
        domain = self.domain
        if self._dtypes[0] != domain.version:
            buckets = domain.placement.bucket_of
            dtypes = [self.dtype_of(buckets[i.row]) if i.is_placed else i.precision.grad for i in domain.infos]
            self._dtypes = domain.version, dtypes
        return self._dtypes[1]

    def parts(self) -> list[Tensor | None]:
        """`of_param` by row."""
        domain = self.domain
        if self._parts[0] != domain.version:
            parts = [self.of_param(info) if info.is_placed and info.home.is_reduced else None for info in domain.infos]
            self._parts = domain.version, parts
        return self._parts[1]

    def of_bucket(self, bucket: Bucket) -> Tensor:
        """The shards of the bucket's messages, end to end."""
        return self._of_bucket[bucket] if bucket in self._of_bucket else self._allocate(bucket, self.dtype_of(bucket))

    def widen(self, bucket: Bucket) -> None:
        """Call this before adding to the bucket's shards. See Note [Rounded shards]."""
        if self.dtype_of(bucket) != bucket.precision.grad:
            if self._is_captured():
                raise RuntimeError(
                    "accumulating widens AdamW8bit's gradient shards, whose addresses a CUDA graph holds. Run the same "
                    "accumulation eagerly just before the capture"
                )
            narrow = self.of_bucket(bucket)
            self._allocate(bucket, bucket.precision.grad).copy_(narrow)
            self.domain.version += 1
        if bucket.rounds_gradients:
            self._wide[bucket] = _STAYS_WIDE

    def of_param(self, info: ParamInfo) -> Tensor:
        """The parameter's fragments, end to end."""
        if info.row not in self._of_row:
            self.of_bucket(self.domain.placement.bucket_of[info.row])
        return self._of_row[info.row]

    def start_sum(self, bucket: Bucket, info: ParamInfo) -> None:
        """Prepare for a first gradient, in a bucket whose other members are added to."""
        self.of_param(info).zero_()
        if bucket.rounds_gradients:
            self._first_sums.append(info)

    def free(self) -> None:
        """Their next use allocates them again."""
        self._of_bucket, self._reductions, self._of_row, self._parts = {}, {}, {}, (-1, [])

    def reductions(
        self, bucket: Bucket, grads: Grads, watched: Sequence[Watched | None], wire: torch.dtype, add: bool
    ) -> list[Reduction]:
        """They sum one local gradient for each member over all ranks, onto the shards if `add` is true."""
        if not add and bucket in self._wide:
            self._narrow_in_time(bucket)
        if bucket not in self._reductions:
            self.of_bucket(bucket)
        reductions, first = self._reductions[bucket], grads[0]
        is_private = reductions[0].may_be_in_place and _is_private(first, wire)
        for reduction in reductions:
            reduction.grads, reduction.wire, reduction.adds = grads, wire, add
            reduction.is_in_place = is_private and reduction.may_be_in_place
        reduction.watched = watched
        return reductions

    def drain(self) -> None:
        while self.between_replicas:
            self.between_replicas[0].finish_between_replicas(None)
        while self._first_sums:
            part = self.of_param(self._first_sums.pop())
            part.copy_(part.bfloat16())

    def _allocate(self, bucket: Bucket, dtype: torch.dtype) -> Tensor:
        layout = bucket.layout
        with torch.inference_mode(False):
            shards = glibc.lasting_zeros(layout.messages * layout.shard_numel, dtype, self.domain.device)
        self._of_bucket[bucket], self._parts = shards, (-1, [])
        pairs = zip(bucket.messages, shards.split(layout.shard_numel), strict=True)
        self._reductions[bucket] = [Reduction(self, bucket, message, shard) for message, shard in pairs]
        for info in bucket.infos:
            start = info.fragments[0].offset if info.fragments else 0
            self._of_row[info.row] = shards[start : start + info.owned]
        return shards

    def _is_captured(self) -> bool:
        return self.domain.is_in_a_graph or is_capturing(self.domain.device)

    def _narrow_in_time(self, bucket: Bucket) -> None:
        self._wide[bucket] -= 1
        if self._wide[bucket] <= 0 and not self._is_captured():
            self._allocate(bucket, torch.bfloat16)
            del self._wide[bucket]
            self.domain.version += 1


class Reduction:
    """One message's way from local gradients to a sum over all ranks. `Shards.reductions` sets its public fields."""

    def __init__(self, shards: Shards, bucket: Bucket, message: Message, shard: Tensor) -> None:
        self.domain = shards.domain
        self._topology, self._transport = bucket.home.topology, bucket.home.transport
        self.grads: Grads = ()
        self.wire = bucket.wire_dtype
        self.adds = False  # to the sum that the shard holds
        self.is_in_place = False  # the gradient is sent from where it lies, without a copy into a buffer
        self.watched: Sequence[Watched | None] = ()  # gradients that no later message reads
        self._rounds, self._between_replicas = shards.rounds, shards.between_replicas
        self._bucket, self._message, self._shard = bucket, message, shard
        self._has_replicas = self._topology.replica_group is not None
        self._buffer: Buffer | None = None  # where the sum lands, if it is to be added to the shard, or rounded
        self._wait: Wait | None = None
        self._replica_wait: Wait = done
        (first, *others), numel = message.contents.regions, message.contents.numel
        self.may_be_in_place = self._transport.sends_in_place and not others and first.numel == numel

    def start(self) -> None:
        transport, message, streams = self._transport, self._message, self._rounds.streams
        self._partial = self._total = self._shard  # the sum over the shard group; and over all ranks, before rounding
        if self.adds or self._bucket.rounds_gradients:
            numel, dtype = self._shard.numel(), self._bucket.precision.grad
            self._buffer = self._buffer or transport.pool.take(numel * dtype.itemsize)
            self._partial = self._buffer.flat(numel, dtype)
            self._total = self._shard if self.adds else self._partial
        if streams.is_gpu:
            streams.protect(self.grads)
        then, contents = self._after_scatter if self.adds or self._has_replicas else done, message.contents
        if self.is_in_place:
            grad: Any = self.grads[0]
            flat = grad.as_strided((contents.numel,), (1,), grad.storage_offset() + message.index * contents.numel)
            self._wait = transport.reduce_in_place(flat, self._partial, contents.label, then)
            return
        self._wait = transport.reduce(contents, self._bucket.cut(message, self.grads), self.wire, self._partial, then)
        self.grads = ()
        if not transport.reads_late:
            self._check_watched()

    def finish(self, deadline: Deadline | None) -> None:
        if self._wait is not None:
            self._wait(deadline)
            self._wait = None  # it refers to this reduction, and to the gradients
            self._let_go()
        while self._buffer is not None and len(self._between_replicas) > self.domain.options.pipeline_size:
            self._between_replicas[0].finish_between_replicas(deadline)  # each holds a buffer

    def finish_between_replicas(self, deadline: Deadline | None) -> None:
        """This is the oldest of those that wait for their replicas."""
        self._replica_wait(deadline)
        self._replica_wait = done  # it holds its tensors
        self._between_replicas.popleft()
        if (narrowed := self._sent_to_replicas()) is not self._total:
            self._total.copy_(narrowed.clone())
        self._release_buffer()

    def _let_go(self) -> None:
        """The sum over the shard group has arrived."""
        if self._rounds.streams.is_gpu:  # gradients that were sent in place must outlast this stream's wait
            self._rounds.streams.protect(self.grads)
        self.grads = ()
        if self.watched:
            self._check_watched()
        if self._buffer is not None and (self.adds or not self._has_replicas):
            self._release_buffer()
        if self._has_replicas:
            self._between_replicas.append(self)

    def _after_scatter(self) -> None:
        """See Note [One order across groups] in comm/sequencer.py."""
        topology, total = self._topology, self._total
        if self.adds and topology.replica_rank == 0:  # all replicas hold the earlier sum, and it must count once
            total.add_(self._partial)
        elif self.adds:
            total.copy_(self._partial)
        if (group := topology.replica_group) is not None:
            if (sent := self._sent_to_replicas()) is not total:
                sent.copy_(total.to(sent.dtype))
            self._replica_wait = collectives.all_reduce(sent, dist.ReduceOp.SUM, group, self._bucket.name).wait

    def _sent_to_replicas(self) -> Tensor:
        """With a narrow `grad_sync_dtype`, it borrows the front of the sum's memory."""
        total, wire = self._total, self._bucket.wire_dtype
        return total.view(wire)[: total.numel()] if wire.itemsize < total.itemsize else total

    def _release_buffer(self) -> None:
        if self._buffer is not None:
            shard, total = self._shard, self._total
            if not self.adds:  # see Note [Rounded shards]
                shard.copy_(total.bfloat16() if shard.dtype == total.dtype else total)
            self._transport.pool.give_back(self._buffer)
            self._buffer, self._partial, self._total = None, shard, shard

    def _check_watched(self) -> None:
        if not self._rounds.has_failed:
            report_edits(self.watched, self.domain)
        self.watched = ()


def _is_private(grad: Tensor | None, wire: torch.dtype) -> bool:
    """Whether its memory holds just what is to be sent, and no other tensor could edit that meanwhile."""
    is_plain = type(grad) is Tensor and grad.dtype == wire and not grad.is_neg()
    return is_plain and grad is not None and torch_private.is_alone_on_its_storage(grad)
