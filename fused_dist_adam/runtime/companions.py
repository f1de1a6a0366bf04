"""Parameters of another optimizer, whose gradients this one averages into ordinary `.grad` tensors.

Note [Companions]
-----------------
They are those of `also_reduce`, and the other parameters of a wrapper that was taken over. Their rows follow the
optimizer's own, and their buckets take turns with its buckets in one schedule. So they overlap backward too, and all
ranks launch everything in one order.

A launch moves the gradients out of `.grad` into one flat tensor, which is all-reduced in place. At the end of the round
`.grad` becomes a view of it. So no second copy is held, and backward never has to wait to bound its memory. A gradient
that is part averaged and part local, as when accumulating, is simply averaged again.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform.cuda import StreamOrder
from ..comm import collectives
from ..comm.transport import Wait
from ..domain import Domain
from ..errors import Problem
from ..gradients.aliases import Watched, is_slice, report_edits, watch
from ..gradients.handle import GradHandle
from ..gradients.status import RoundStatus, Sent
from ..options import Options
from ..state.param_info import ParamInfo

_LABEL = "another optimizer's gradients"
_ALIGNMENT = 64  # elements; a GPU's matrix kernels are slower on unaligned operands


def describe(params: Sequence[Tensor], first_row: int = 0) -> list[ParamInfo]:
    infos = []
    for row, param in enumerate(params, first_row):
        try:
            infos.append(ParamInfo(row, 0, None, param, Options()))
        except ValueError as error:
            raise ValueError(
                f"this optimizer cannot average the gradient of another one's parameter: {error}. Or leave the "
                'reduction to DistributedDataParallel, with grad_mode="auto"'
            ) from None
        infos[-1].label = f"another optimizer's parameter of shape {list(param.shape)}"
    return infos


@dataclass(eq=False)
class _Member:
    info: ParamInfo
    offset: int = 0  # in its bucket
    given: Callable[[], Tensor | None] = lambda: None  # the view that the last round left in `.grad`
    has_arrived: bool = False  # autograd has added to `.grad` since then
    watched: Watched | None = None  # see Note [Aliased gradients]

    def holds_view(self) -> bool:
        grad = self.info.param.grad
        return grad is not None and grad is self.given()


@dataclass(eq=False)
class WholeBucket:
    dtype: torch.dtype
    is_frozen: bool
    members: list[_Member] = field(default_factory=list)
    numel: int = 0
    flat: Tensor | None = None  # from its launch to the end of the round
    name: str = _LABEL

    @property
    def rows(self) -> list[int]:
        return [member.info.row for member in self.members]


class Companions:
    def __init__(self, domain: Domain, params: Sequence[Tensor], status: RoundStatus) -> None:
        self.first_row = len(domain.infos)
        self.infos = describe(params, self.first_row)
        self._domain = domain
        self._status = status
        self._members = [_Member(info) for info in self.infos]
        self._streams = StreamOrder(domain.device)
        self._waits: list[Wait] = []
        self.buckets = self._lay_out()

    def note_arrival(self, row: int, syncing: bool) -> None:
        member = self._members[row - self.first_row]
        param = member.info.param
        self._streams.follow()
        member.has_arrived, member.watched = True, None
        if syncing and (grad := param.grad) is not None and grad is not member.given():
            if is_slice(grad):
                param.grad = grad = grad.clone()
            member.watched = watch(row, grad)

    def has_local(self, row: int) -> bool:
        member = self._members[row - self.first_row]
        return member.info.param.grad is not None and (member.has_arrived or not member.holds_view())

    def pack(self, bucket: WholeBucket, sent: Sent) -> Callable[[], None]:
        """Take the bucket's gradients. Returns the start of their all-reduce, which the caller runs in its turn."""
        self._streams.follow()
        if self._status.has_failed:  # the collective must still run, but `.grad` may belong to the next backward
            flat = self._allocate(bucket, torch.zeros)
        else:
            flat = bucket.flat = self._fill(bucket, sent)
        sent.last = bucket
        return functools.partial(self._start, flat)

    def drain(self) -> None:
        self._streams.follow()
        while self._waits:
            self._waits.pop(0)()
        self._streams.reset()

    def conclude(self, used: Collection[int]) -> None:
        for bucket in self.buckets:
            flat, bucket.flat = bucket.flat, None
            for member in bucket.members:
                if flat is not None and member.info.row in used:
                    member.info.param.grad = grad = member.info.as_gradient(self._part(flat, member))
                    member.given = weakref.ref(grad)

    def spoil(self) -> None:
        for bucket in self.buckets:
            bucket.flat = None
        for member in self._members:
            member.watched = None

    def _lay_out(self) -> list[WholeBucket]:
        """From the last parameter to the first, which is the likely order of their gradients."""
        domain = self._domain
        total = sum(info.data.nbytes for info in (*domain.infos, *self.infos))
        cap = domain.options.bucket_bytes(domain.device, domain.topology.size, total)
        buckets: list[WholeBucket] = []
        filling: dict[tuple[torch.dtype, bool], WholeBucket] = {}
        for member in reversed(self._members):
            param, numel = member.info.param, member.info.numel
            key = param.grad_dtype or param.dtype, not param.requires_grad
            if key not in filling or (filling[key].numel + numel) * key[0].itemsize > cap:
                filling[key] = WholeBucket(*key)
                buckets.append(filling[key])
            bucket = filling[key]
            member.offset = bucket.numel + -bucket.numel % _ALIGNMENT
            bucket.numel = member.offset + numel
            bucket.members.append(member)
        return buckets

    def _allocate(self, bucket: WholeBucket, make: Callable[..., Tensor]) -> Tensor:
        with torch.inference_mode(False):
            return make(bucket.numel, dtype=bucket.dtype, device=self._domain.device)

    def _fill(self, bucket: WholeBucket, sent: Sent) -> Tensor:
        """A late gradient is added to the bucket's first result, which is the same on all ranks."""
        lasting = None if bucket.flat is not None else self._lasting(bucket)
        flat = lasting if bucket.flat is None else bucket.flat
        used, members, grads = [], [], []
        for member in bucket.members:
            info, grad = member.info, member.info.param.grad
            if grad is None:
                continue
            if problem := _problem_of(info, grad):
                self._status.report(problem, info.row)
                continue
            used.append(info)
            if lasting is None or grad is not member.given():
                members.append(member)
                grads.append(info.local_gradient(grad))
        overwrites = flat is None and sum(info.numel for info in used) == bucket.numel
        flat = self._allocate(bucket, torch.empty if overwrites else torch.zeros) if flat is None else flat
        self._streams.protect(grads)
        if grads:
            targets = [member.info.unflatten(self._part(flat, member)) for member in members]
            (torch._foreach_copy_ if overwrites else torch._foreach_add_)(targets, grads)
        for info in used:
            sent.used.add(info.row)
            info.param.grad = None  # or autograd could add to memory that is being reduced
        report_edits([member.watched for member in bucket.members], self._status)
        for member in bucket.members:
            member.has_arrived, member.watched = False, None
        return flat.div_(self._domain.topology.size)

    def _lasting(self, bucket: WholeBucket) -> Tensor | None:
        """The last round's flat tensor, if the script has kept all its views in `.grad`. A CUDA graph relies on it."""
        given = [member for member in bucket.members if member.given is not _Member.given]
        if not given or not all(member.holds_view() and not member.info.is_dtensor for member in given):
            return None
        grad = given[0].info.param.grad
        assert grad is not None
        flat = grad.new_empty(0).set_(grad.untyped_storage())
        is_intact = flat.numel() == bucket.numel and all(
            each.info.param.grad.data_ptr() == self._part(flat, each).data_ptr()  # type: ignore[union-attr]
            for each in given
        )
        return flat if is_intact else None

    def _part(self, flat: Tensor, member: _Member) -> Tensor:
        return flat[member.offset : member.offset + member.info.numel]

    def _start(self, flat: Tensor) -> None:
        """Without a group of all ranks, the sum takes two steps. See Note [One order across groups]."""
        topology, sequencer = self._domain.topology, self._domain.transport.sequencer
        self._streams.follow()
        first, *others = topology.groups
        if others and sequencer is not None:
            finish, others = sequencer.run(lambda: topology.all_reduce(flat, dist.ReduceOp.SUM, _LABEL)), []
        else:
            finish = collectives.all_reduce(flat, dist.ReduceOp.SUM, first, _LABEL).wait

        def wait() -> None:  # it keeps `flat` alive, even after a failure
            finish()
            for group in others:
                collectives.all_reduce(flat, dist.ReduceOp.SUM, group, _LABEL).wait()

        self._waits.append(wait)


def _problem_of(info: ParamInfo, grad: Tensor) -> Problem | None:
    if isinstance(grad, GradHandle):
        return Problem.STALE
    if grad.layout != torch.strided:
        return Problem.SPARSE_COMPANION
    return Problem.CONVERTED if info.was_converted() else None
