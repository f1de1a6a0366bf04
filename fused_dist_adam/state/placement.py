"""Which elements of each parameter a rank updates, and how the other ranks get the result.

Note [Moved weights]
--------------------
Kernels and gathers work on `info.weight`, in a bucket that no script can reach. The parameter sees that memory through
a storage object of its own, which the script can replace (`p.data = ...`) or redirect (`share_memory_()`). Torch would
then update the new memory, and leave the old alone. So before a step, tensors that the script still holds on the old
memory are given a copy. If nothing else uses the new memory, the parameter moves back into its bucket. Otherwise it is
*mirrored*: it stays where it is, and is copied into the bucket before each update and out of it afterwards.
"""

from __future__ import annotations

import abc
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._platform import glibc, torch_private
from .._platform.storage_views import give_private_copy, with_own_storage
from ..comm.transport import Contents, Grads, Region, Transport
from ..errors import Warnings
from ..plan.layout import BucketLayout, Fragment, Item, plan_buckets
from .param_info import ParamInfo

_FIRST_BATCH, _BATCH_GROWTH, _LARGEST_BATCH = 2, 4, 64  # in messages


class Message:
    """A run of a bucket that travels in one collective. Most buckets are one message."""

    def __init__(self, index: int, contents: Contents, weights: Tensor, own: Tensor) -> None:
        self.index = index  # within the bucket
        self.contents = contents
        self.weights = weights
        self.own = own  # this rank's shard of `weights`


class Bucket:
    """One flat allocation of weights, of which its parameters are views. Building it moves its parameters there."""

    def __init__(self, layout: BucketLayout, infos: Mapping[int, ParamInfo]) -> None:
        self.layout = layout
        self.rows = [member.row for member in layout.members]
        self.infos = [infos[row] for row in self.rows]
        self.home = self.infos[0].home
        rank, transport = self.home.topology.shard_rank, self.home.transport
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
            _move_into_bucket(info)

    def cut(self, message: Message, tensors: Grads) -> Grads:
        """Given a dense tensor for each parameter, return what lies of each in `message`."""
        if len(self.messages) == 1 or tensors[0] is None:
            return tensors
        start = message.index * self.layout.message_numel
        return [self.infos[0].in_memory_order(tensors[0])[start : start + self.layout.message_numel]]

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


def _move_into_bucket(info: ParamInfo) -> None:
    """Copy the parameter into its place in a bucket, and point it there."""
    assert info.weight is not None
    view = info.unflatten(with_own_storage(info.weight) if info.numel else info.weight.clone())
    current = info.data.detach()
    view.copy_(current.clone() if current.untyped_storage() is info.lent else current)
    info.data.data, info.lent = view, view.untyped_storage()


class Batch(NamedTuple):
    """Fragments that are updated in one launch, and the gathers that can start after it."""

    name: str
    fragments: list[tuple[ParamInfo, int]]  # each as an index into its parameter's `fragments`
    gathers: list[Gather]


class Placement(abc.ABC):
    """There is one for a process on its own, one for buckets of ours, and in the Megatron plugin one for Megatron's."""

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []  # ours, in the order of reduction
        self.bucket_of: dict[int, Bucket] = {}  # by row
        self.reorderings = 0
        self.mirrored: list[ParamInfo] = []  # see Note [Moved weights]

    def reorder(self, buckets: Sequence[Bucket]) -> None:
        listed = set(buckets)
        self.buckets[:] = [*buckets, *(bucket for bucket in self.buckets if bucket not in listed)]
        self.reorderings += 1

    @abc.abstractmethod
    def place(self, infos: Sequence[ParamInfo]) -> None:
        """Set `weight` and `fragments` of each. All ranks pass the same."""

    def unplace(self, infos: Sequence[ParamInfo]) -> set[ParamInfo]:
        """Undo `place`. Returns those that have lost their place, which may be more."""
        return {info for info in infos if info.is_placed}

    def has_moved(self, info: ParamInfo) -> bool:
        """Whether the script has given the parameter other memory, so that an update of `weight` would miss it."""
        data = info.data
        if info.weight is None or not info.numel:
            return False
        return data.data_ptr() != info.weight.data_ptr() or data.stride() != info.strides

    @abc.abstractmethod
    def follow(self, moved: Sequence[ParamInfo]) -> ParamInfo | None:
        """Make an update of `weight` reach the parameters that have moved. Returns one for which that is impossible."""

    def batches(self, infos: Sequence[ParamInfo], overlaps_forward: bool) -> list[Batch]:
        """The order of an update. With `overlaps_forward`, each bucket's gather can be waited for on its own."""
        return [Batch("", [(info, index) for info in infos for index in range(len(info.fragments))], [])]

    @abc.abstractmethod
    def gather(self) -> None:
        """Give every rank the others' fragments of the weights, and wait for that."""


class LocalPlacement(Placement):
    """This process owns all elements, and updates them where the script put them."""

    def place(self, infos: Sequence[ParamInfo]) -> None:
        for info in infos:
            info.weight = info.flatten(info.data.detach())  # a staging copy, if the parameter has gaps
            info.fragments = [Fragment(0, 0, info.numel, 0)] if info.numel else []

    def has_moved(self, info: ParamInfo) -> bool:
        return info.data.data_ptr() != info.address

    def follow(self, moved: Sequence[ParamInfo]) -> ParamInfo | None:
        for info in moved:
            data = info.data
            if not info.is_dense or data.stride() != info.strides:  # the state is in the old memory order
                return info
            info.address = data.data_ptr()
            if info.is_placed:
                info.weight = info.flatten(data.detach())
        return None

    def gather(self) -> None:
        return


class BucketedPlacement(Placement):
    """Parameters move into flat buckets, of which each rank of the shard group owns an equal part."""

    def __init__(self, transport: Transport, items_of: Callable[[Sequence[ParamInfo]], list[Item]]) -> None:
        """`items_of` says which parameters may share a bucket, and how large that may be."""
        super().__init__()
        self._transport = transport
        self._items_of = items_of
        self._warnings = Warnings()

    def place(self, infos: Sequence[ParamInfo]) -> None:
        by_row = {info.row: info for info in infos}
        for home in dict.fromkeys(info.home for info in infos):
            items = self._items_of([info for info in infos if info.home is home])
            for layout in plan_buckets(items, home.topology.shards):
                self.buckets.append(bucket := Bucket(layout, by_row))
                self.bucket_of.update(dict.fromkeys(bucket.rows, bucket))
        glibc.prepare(self._transport.device)

    def unplace(self, infos: Sequence[ParamInfo]) -> set[ParamInfo]:
        dropped = {self.bucket_of[info.row] for info in infos if info.row in self.bucket_of}
        self.buckets[:] = [bucket for bucket in self.buckets if bucket not in dropped]
        homeless = {info for bucket in dropped for info in bucket.infos}
        for info in homeless:
            del self.bucket_of[info.row]
        return homeless

    def follow(self, moved: Sequence[ParamInfo]) -> ParamInfo | None:
        storages = [info.data.untyped_storage() for info in moved]
        parameters_on = Counter(map(id, storages))
        stay = [
            (storage.device.type == "cpu" and storage.is_shared())  # with other processes
            or (storage is not info.lent and torch_private.storage_users(storage) > parameters_on[id(storage)])
            for info, storage in zip(moved, storages, strict=True)
        ]
        for info in moved:  # all of them first, since one may have been pointed at another's place
            if info.lent is not None and info.is_swapped_out():
                if not give_private_copy(info.lent):
                    self._warnings.once(
                        f"{info.label} was given new storage, and a tensor that the script took from its old `.data` "
                        "is now overwritten. Keep a clone() of it instead, or upgrade torch"
                    )
                info.lent = None
        self.mirrored = list(itertools.compress(moved, stay))
        for info, stays in zip(moved, stay, strict=True):
            if stays:
                assert info.weight is not None
                info.unflatten(info.weight).copy_(info.data)
            else:
                _move_into_bucket(info)
        return None

    def batches(self, infos: Sequence[ParamInfo], overlaps_forward: bool) -> list[Batch]:
        """The reverse of the order of reduction, which is the order in which the next forward needs the weights.

        The first batch is small, so that the links start early. Updating a shard is several times quicker than
        gathering all shards, so each batch can be that much larger than the one before, and still be updated while
        earlier gathers run. Where this thread does the gather's copying itself, a batch is one message, which is then
        still in cache.
        """
        size, most = (_FIRST_BATCH, _LARGEST_BATCH) if self._transport.is_background else (1, 1)
        messages = iter([(bucket, message) for bucket in reversed(self.buckets) for message in bucket.messages])
        batches: list[Batch] = []
        batch_of: dict[tuple[Bucket, int], Batch] = {}
        while members := list(itertools.islice(messages, size)):
            batches.append(Batch(members[0][0].name, [], _coalesce(members, overlaps_forward)))
            batch_of.update(((bucket, message.index), batches[-1]) for bucket, message in members)
            size = min(_BATCH_GROWTH * size, most)
        for info in infos:
            for index, fragment in enumerate(info.fragments):
                batch_of[self.bucket_of[info.row], fragment.message].fragments.append((info, index))
        return batches

    def gather(self) -> None:
        messages = [(bucket.home.transport, message) for bucket in self.buckets for message in bucket.messages]
        for wait in [transport.gather(each.weights, each.own, each.contents.label) for transport, each in messages]:
            wait()


def _coalesce(messages: Sequence[tuple[Bucket, Message]], overlaps_forward: bool) -> list[Gather]:
    """Put as many messages into one launch as are waited for together, and have one dtype."""
    gathers: dict[object, Gather] = {}
    for bucket, message in messages:
        key = message if bucket.narrows_weights else bucket if overlaps_forward else bucket.precision.param
        gather = gathers.setdefault((key, bucket.home), Gather(bucket, message, [], []))
        gather.wholes.append(message.weights)
        gather.owns.append(message.own)
    return list(gathers.values())
