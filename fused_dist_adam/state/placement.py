"""Which elements of each parameter a rank updates, and how the other ranks get the result.

Note [Moved weights]
--------------------
Kernels and gathers work on `info.weight`, in a bucket that no script can reach. The parameter sees that memory through
a storage object of its own. But a parameter moves there only if nothing else uses the memory that it has: no tensor
such as one of an earlier `model.state_dict()`, no array, other process or CUDA graph. Otherwise it is *mirrored*:
it stays where it is, and is copied into the bucket before each update and out of it afterwards. Each step looks again,
and moves it in once it can. Each rank decides for itself, since the collectives see only the buckets.

The script can also take a parameter out again, by replacing its storage (`p.data = ...`) or redirecting it
(`share_memory_()`). Torch would then update the new memory, and leave the old alone. So before a step, tensors that the
script still holds on the old memory are given a copy, and the parameter is moved back in or mirrored as above.
"""

from __future__ import annotations

import abc
import gc
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._platform import cuda_graphs, glibc, torch_private
from .._platform.cuda import is_asynchronous
from .._platform.storage_views import (
    CAN_GIVE_COPY,
    borrowed,
    give_private_copy,
    is_in_another_process,
    with_own_storage,
)
from ..comm.transport import Contents, Grads, Region, Transport
from ..errors import Problem, Warnings, logger
from ..plan.layout import BucketLayout, Fragment, Item, plan_buckets
from .param_info import ParamInfo, location

_FIRST_BATCH, _BATCH_GROWTH, _LARGEST_BATCH = 2, 4, 64  # in messages


class Message:
    """A run of a bucket that travels in one collective. Most buckets are one message."""

    def __init__(self, index: int, contents: Contents, weights: Tensor, own: Tensor) -> None:
        self.index = index  # within the bucket
        self.contents = contents
        self.weights = weights
        self.own = own  # this rank's shard of `weights`


class Bucket:
    """One flat allocation of weights, of which its parameters are views."""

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


def _in_bucket(info: ParamInfo) -> Tensor:
    assert info.weight is not None
    return info.unflatten(info.weight)


def _move_into_bucket(info: ParamInfo) -> None:
    """Copy the parameter into its place in a bucket, and point it there."""
    assert info.weight is not None
    view = info.unflatten(with_own_storage(info.weight) if info.numel else info.weight.clone())
    current = info.data.detach()
    view.copy_(current.clone() if current.untyped_storage() is info.lent else current)
    info.data.data, info.lent, info.outside = view, view.untyped_storage(), None


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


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
    def follow(self, moved: Sequence[ParamInfo]) -> int:
        """Make an update of `weight` reach the parameters that have moved. Returns a problem's code if it cannot."""

    def update_mirrors(self) -> None:
        """Copy the new weights out to the mirrored parameters, once their gathers have finished."""
        _copy([info.data.data for info in self.mirrored], list(map(_in_bucket, self.mirrored)))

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
        return location(info.data) != info.location

    def follow(self, moved: Sequence[ParamInfo]) -> int:
        for info in moved:
            data = info.data
            if not info.is_dense or data.stride() != info.strides:  # the state is in the old memory order
                return Problem.CONVERTED.code(info.row)
            info.location = location(data)
            if info.is_placed:
                info.weight = info.flatten(data.detach())
        return 0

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
        self.neighbours: Sequence[ParamInfo] = ()  # all of the optimizer's parameters, frozen ones too
        self.may_mirror = True

    def place(self, infos: Sequence[ParamInfo]) -> None:
        by_row = {info.row: info for info in infos}
        if cuda_graphs.any_exists():
            gc.collect()  # the script may have dropped it
        staying = self._held_in_place(infos) if self.may_mirror else set()
        for home in dict.fromkeys(info.home for info in infos):
            items = self._items_of([info for info in infos if info.home is home])
            for layout in plan_buckets(items, home.topology.shards):
                self.buckets.append(bucket := Bucket(layout, by_row))
                self.bucket_of.update(dict.fromkeys(bucket.rows, bucket))
                self._fill(bucket.infos, staying)  # which frees the old memory before the next bucket is allocated
        if staying:
            logger.info("weights: %d stay outside their buckets while something else uses their memory", len(staying))
        glibc.prepare(self._transport.device)

    def unplace(self, infos: Sequence[ParamInfo]) -> set[ParamInfo]:
        dropped = {self.bucket_of[info.row] for info in infos if info.row in self.bucket_of}
        self.buckets[:] = [bucket for bucket in self.buckets if bucket not in dropped]
        homeless = {info for bucket in dropped for info in bucket.infos}
        for info in homeless:
            del self.bucket_of[info.row]
            info.outside = None
        self.mirrored = [info for info in self.mirrored if info not in homeless]
        return homeless

    def follow(self, moved: Sequence[ParamInfo]) -> int:
        left = [(info, info.lent) for info in moved if info.lent is not None and info.is_swapped_out()]
        if left and not CAN_GIVE_COPY:
            return Problem.OLD_DATA_HELD.code(left[0][0].row)
        for info, lent in left:  # all of them first, since one may have been pointed at another's place
            give_private_copy(lent)
            info.lent = None
        self.mirrored = []
        if moved:
            self._fill(moved, self._held_in_place(moved))
        return 0

    def _held_in_place(self, infos: Sequence[ParamInfo]) -> set[ParamInfo]:
        """Those whose memory something else uses, which would miss the updates if they moved."""
        # Parameters may be disjoint views of one storage, as an RNN's are. They do not hold each other in place.
        storages = {info: info.data.untyped_storage() for info in (*infos, *self.neighbours) if info.can_train}
        parameters_on = Counter(map(id, storages.values()))
        not_torchs = set(map(id, borrowed(storages[info] for info in infos if info.numel)))

        def is_held(info: ParamInfo) -> bool:
            storage = storages[info]
            if is_in_another_process(storage):
                return True
            if storage is info.lent:  # it has only changed its strides
                return False
            if cuda_graphs.any_exists() and is_asynchronous(info.device):
                self._warnings.once(
                    "a CUDA graph may read the weights where they are, so they stay there, and the optimizer keeps a "
                    "second copy of them. To save that memory, build the optimizer before capturing any graph"
                )
                return True
            return id(storage) in not_torchs or torch_private.storage_users(storage) > parameters_on[id(storage)]

        return {info for info in infos if info.numel and is_held(info)}

    def _fill(self, infos: Sequence[ParamInfo], staying: Collection[ParamInfo]) -> None:
        """Copy the parameters' values into their buckets, and move in all but those that are `staying`."""
        mirrored = [info for info in infos if info in staying]
        _copy(list(map(_in_bucket, mirrored)), [info.data.detach() for info in mirrored])
        self.mirrored += mirrored
        for info in infos:
            if info not in staying:
                _move_into_bucket(info)
            elif (storage := info.data.untyped_storage()) is not info.lent:
                info.lent, info.outside = None, storage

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
