"""The flat storage of the weights, and the parameters' views of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .._platform.storage_views import with_own_storage
from ..comm.transport import Contents, Grads, Region, Transport
from ..plan.layout import BucketLayout
from .param_info import ParamInfo


class Message:
    """A run of a bucket that travels in one collective. Most buckets are one message."""

    def __init__(self, index: int, contents: Contents, weights: Tensor, own: Tensor) -> None:
        self.index = index  # within the bucket
        self.contents = contents
        self.weights = weights
        self.own = own  # this rank's shard of `weights`


class Bucket:
    """One allocation of weights. Building it moves its parameters there."""

    def __init__(self, layout: BucketLayout, infos: Mapping[int, ParamInfo], rank: int, transport: Transport) -> None:
        self.layout = layout
        self.rows = [member.row for member in layout.members]
        self.infos = [infos[row] for row in self.rows]
        self.name = f"bucket of {self.infos[0].name or f'parameter {self.rows[0]}'}"  # for logs and the profiler
        self.precision = self.infos[0].precision
        self.wire_dtype = self.infos[0].wire_dtype
        # See Note [Rounded shards] in runtime/shards.py.
        self.rounds_gradients = self.infos[0].shard_dtype != self.precision.grad
        self.narrows_weights = self.precision.rounding != self.precision.param  # for the gather: `param_sync_dtype`
        self.weights = transport.new_weights(layout.numel, self.precision.param)
        self.messages = [
            Message(index, self._contents(index), weights, weights.view(layout.shards, -1)[rank])
            for index, weights in enumerate(self.weights.view(layout.messages, -1))
        ]
        for info, member in zip(self.infos, layout.members, strict=True):
            info.weight = self.weights[member.offset : member.offset + member.numel]
            info.fragments = layout.fragments(member, rank)
            move_into_bucket(info)

    def cut(self, message: Message, tensors: Grads) -> Grads:
        """Given a dense tensor for each parameter, return what lies of each in `message`."""
        if len(self.messages) == 1 or tensors[0] is None:
            return tensors
        start = message.index * self.layout.message_numel
        return [self.infos[0].in_memory_order(tensors[0])[start : start + self.layout.message_numel]]

    def let_go(self) -> None:
        """Keep only what a reduction needs."""
        self.weights = self.weights.new_empty(0)
        for message in self.messages:
            message.weights = message.own = self.weights

    def _contents(self, message: int) -> Contents:
        layout = self.layout
        if layout.messages == 1:
            pairs = zip(layout.members, self.infos, strict=True)
            regions = [Region(member.offset, member.numel, info.shape, info.strides) for member, info in pairs]
        else:
            left = self.infos[0].numel - message * layout.message_numel
            regions = [Region.flat(0, max(0, min(layout.message_numel, left)))]
        return Contents(regions, layout.message_numel, self.name)


class Gather(NamedTuple):
    """The all-gather of one or more messages, in one launch."""

    bucket: Bucket  # of the first message
    first: Message
    wholes: list[Tensor]  # each message's `weights`
    owns: list[Tensor]  # and its `own`


def move_into_bucket(info: ParamInfo) -> None:
    """Copy the parameter into its place in a bucket, and point it there."""
    assert info.weight is not None
    view = info.unflatten(with_own_storage(info.weight) if info.numel else info.weight.clone())
    current = info.data.detach()
    view.copy_(current.clone() if current.untyped_storage() is info.lent else current)
    info.data.data, info.lent = view, view.untyped_storage()
