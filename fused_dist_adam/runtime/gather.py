"""The all-gathers that follow an update, and the waits for them.

Note [Early uses]
-----------------
When gathers outlast `step()`, a module waits for its own weights (overlap.py). But a script may hold references of its
own, as a moving average does. So until its gather has been waited for, a parameter has a class that waits on any use.
Nothing can do that for another tensor on the same memory, so `step()` waits for such weights. An extension may read a
tensor without asking its class; if that leads to a gradient, it raises.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import SharedWaits
from ..comm.waits import Wait, followed_by
from ..domain import Domain
from ..errors import Problem
from ..state.placement import Bucket, Gather

_deferring: weakref.WeakSet[Gathers] = weakref.WeakSet()
_NO_VALUES = (Tensor.grad, Tensor.requires_grad)  # what a training loop reads of an unused weight


class _Arriving:
    """See Note [Early uses]. Waiting gives the tensor its own class back, which then serves the call."""

    __slots__ = ()

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owner = getattr(function, "__self__", None)
        if any(owner is attribute for attribute in _NO_VALUES):
            with torch_private.as_plain_tensors():
                return function(*args)
        _wait_for_all()
        return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        _wait_for_all()
        return self.__deepcopy__(memo)


@functools.cache
def _arriving(kind: type) -> type:
    return type(kind)(kind.__name__, (_Arriving, kind), {"__slots__": ()})


def _wait_for_all() -> None:
    for gathers in list(_deferring):
        gathers.wait_for([bucket.rows[0] for bucket in gathers.pending])


class Gathers:
    """`pending` lists each gather under its first bucket. One that spans buckets never outlasts `step()`."""

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._bucket_of = domain.placement.bucket_of
        self.pending: dict[Bucket, list[Wait]] = {}
        self._watched: dict[Bucket, list[Tensor]] = {}  # the tensors that are `_Arriving`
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

    def outlast_step(self) -> None:
        """See Note [Early uses]."""
        infos = [info for bucket in self.pending for info in bucket.infos]
        self.wait_for([info.row for info in infos if not torch_private.is_alone_on_its_storage(info.data)])
        _deferring.add(self)
        for bucket in self.pending:
            self._watched[bucket] = tensors = [each for info in bucket.infos for each in (info.param, info.data)]
            for tensor in tensors:
                if not issubclass(type(tensor), _Arriving):
                    tensor.__class__ = _arriving(type(tensor))

    def wait_for(self, rows: Iterable[int]) -> None:
        self._waits.follow()
        for row in rows:
            if (bucket := self._bucket_of.get(row)) in self.pending:
                with torch.no_grad():
                    self._wait(bucket)
                self._waits.record()

    def finish_last_steps(self) -> None:
        """Wait for those that a whole step has left, so that all parameters have their own class again."""
        if self._watched:
            self.finish()

    def finish(self) -> None:
        self._waits.follow()
        if self.pending:
            with torch.no_grad():
                while self.pending:
                    self._wait(next(iter(self.pending)))

    def _wait(self, bucket: Bucket) -> None:
        with torch_private.profiled("gather", bucket.name):
            waits = self.pending[bucket]
            while waits:  # a wait that is interrupted stays pending
                waits[0]()
                del waits[0]
            for tensor in self._watched.get(bucket, ()):
                if issubclass(type(tensor), _Arriving):
                    tensor.__class__ = type(tensor).__bases__[1]
            self._watched.pop(bucket, None)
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

        def widen() -> None:
            if updated is None:
                message.weights.copy_(wire)
            else:
                for row, (offset, length, *_) in zip(bucket.rows, message.contents.regions, strict=True):
                    weights = message.weights[offset : offset + length]
                    weights.copy_(torch.where(updated[row], wire[offset : offset + length], weights))
            transport.pool.give_back(buffer)

        return followed_by(gathered, widen)
