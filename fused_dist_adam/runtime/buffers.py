"""Keeps a model's buffers equal to the first rank's, as DDP does.

DDP broadcasts them at the start of each forward, so a rank that evaluates alone has to go round the wrapper. Without a
wrapper there is no way round. So they are broadcast when a backward has been reduced, where all ranks take part anyway.
That is enough for the statistics of normalization layers, which they do not read in training mode. A model that reads
buffers also broadcasts before each forward that trains, in case they have changed since. That is one with gradients, in
training mode or in the mode of the latest backward.

A buffer that a later backward has yet to read, as that of a GAN's generator after the discriminator's, must keep its
values. It is put off until the next round, or at most until the optimizers have stepped.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sized

import numpy as np
import torch
from torch import Tensor, nn

from .._platform import module_calls, process_groups, torch_private
from ..comm.broadcast import first_ranks_values, plain_parts
from ..errors import Problem, error_for
from .coordinator import Member
from .first_forwards import LABEL, FirstForwards, fingerprint

_Slot = tuple[dict[str, Tensor | None], str]  # a table and a name, since a forward may replace a buffer


class Buffers:
    """Those of one module. The optimizers that train it on the same ranks share this object."""

    def __init__(self, root: nn.Module, ranks: Collection[int]) -> None:
        self.root, self.ranks = weakref.ref(root), ranks
        self._members: list[weakref.ref[Member]] = []
        self._tables: list[Sized] = []  # of the buffers and the children of all modules
        self._children: list[dict[str, nn.Module | None]] = []  # of those that have any
        self._structure: object = None  # when the slots were listed
        self._slots: list[_Slot] = []
        self._read_slots: list[_Slot] = []  # those that any forward may read
        self._norms: list[tuple[nn.Module, list[_Slot]]] = []  # these read theirs only under `eval()`
        self._trains_in_eval = False
        self._put_off: list[_Slot] = []
        self._steps_left = 0  # until those are broadcast anyway
        self._is_due = True  # false after a forward under `no_sync`, as in DDP
        self._round: object = None  # after which they were last broadcast
        self._versions: list[tuple[int, int]] = []
        self._first_forwards: list[FirstForwards] = []  # under `eval()` and `train()`, until the first round

    def serve(self, member: Member, number: int, find_own: Callable[[list[nn.Module]], Collection[int]]) -> None:
        """This is that `number` among the member's models. `find_own` gives the ids of the buffers to leave out."""
        self._find_own = find_own
        self._list()
        if member not in self._live_members():
            self._members.append(weakref.ref(member))
            self._is_due = True
            if not process_groups.is_fake(member.domain.topology.groups[0]):
                at_start = fingerprint(_parts(self._read_now()))
                self._first_forwards = [FirstForwards(member.domain, f"{number}/{mode}", at_start) for mode in (0, 1)]

    def outdate(self) -> None:
        """List them again before their next use. To look at the model now would wait for its gathers."""
        self._structure = None

    def before_backward(self) -> None:
        for each in self._first_forwards:
            each.before_backward()

    def after_round(self, member: Member) -> None:
        assert member.rounds is not None
        if self._structure != self._structure_now():
            self._list()
        if self._slots and self._round != (round := (member.rounds.position, member.rounds.count)):
            first, self._round, self._is_due, self._first_forwards = self._first_forwards, round, True, []
            self._trains_in_eval = (root := self.root()) is not None and not root.training
            self._listen()
            self._broadcast(member, self._slots, is_certain=True, may_put_off=True)
            have_agreed = [each.finish(member.domain) for each in first]
            if first and not have_agreed[not self._trains_in_eval]:
                raise error_for(Problem.UNSHARED_BUFFERS.code(), ())

    def after_step(self, member: Member) -> None:
        if self._put_off:
            self._steps_left -= 1
            if self._steps_left <= 0:
                self._broadcast(member, self._put_off, is_certain=True)

    def _live_members(self) -> list[Member]:
        return [member for reference in self._members if (member := reference()) is not None]

    def _list(self) -> None:
        if (root := self.root()) is None:
            return
        modules, own = list(root.modules()), self._find_own([root])
        self._slots, self._read_slots, self._norms = [], [], []
        tables, children = [*map(torch_private.buffer_table, modules)], [*map(torch_private.child_table, modules)]
        self._tables, self._children = [*tables, *children], list(filter(None, children))
        self._structure = self._structure_now()
        for module, table in zip(modules, tables, strict=True):
            slots = [(table, name) for name, buffer in table.items() if id(buffer) not in own]
            self._slots += slots
            if may_read_buffers(module):
                self._read_slots += slots
            elif slots:
                self._norms.append((module, slots))
        self._listen()

    def _structure_now(self) -> object:
        """No Python code runs for each module that has no children."""
        children = itertools.chain.from_iterable([table.values() for table in self._children])
        return sum(map(len, self._tables)), list(map(id, children))

    def _listen(self) -> None:
        if self._slots and (root := self.root()) is not None:
            module_calls.listen(root, self._before_forward)

    def _read_now(self) -> list[_Slot]:
        return self._read_slots + [slot for norm, slots in self._norms if not norm.training for slot in slots]

    def _before_forward(self, root: nn.Module) -> None:
        may_train = root.training or self._trains_in_eval or self._first_forwards
        if not (may_train and torch.is_grad_enabled()) or torch_private.in_backward():
            return
        if self._structure is None:
            self._list()
        member = next((each for each in reversed(self._live_members()) if each.is_active), None)
        if member is None or not (read := self._read_now()):
            return
        is_due, self._is_due = self._is_due and not member.held_back, member.syncing
        if is_due and self._first_forwards:
            broadcast = functools.partial(self._broadcast, member, self._slots, is_certain=True)
            self._first_forwards[root.training].before_forward(_parts(read), broadcast)
        elif is_due:  # a broadcast would queue behind the gathers that this forward is to overlap
            self._broadcast(member, self._slots, is_certain=not member.domain.options.gathers_overlap_forward)

    def _broadcast(self, member: Member, slots: list[_Slot], is_certain: bool, may_put_off: bool = False) -> None:
        """Unless it `is_certain`, only if a buffer has a new version on some rank."""
        domain, put_off = member.domain, list[_Slot]()
        parts = _parts(slots)
        versions = [(id(each), 0 if each.is_inference() else each._version) for each in _buffers(slots)]
        is_needed = is_certain or versions != self._versions
        if domain.hosts.can_exchange:
            sizes = hash(tuple((part.itemsize, *part.shape) for part in parts)) % 2**30
            steps = len(self._live_members()) if may_put_off and _any_is_in_use(slots) else 0
            numbers = np.array([sizes, -sizes, is_needed, steps, not self._trains_in_eval], np.int32)
            domain.hosts.maximum(numbers, LABEL)
            if numbers[0] != -numbers[1]:
                raise error_for(Problem.UNEVEN_BUFFERS.code(), ())
            is_needed, self._trains_in_eval = bool(numbers[2]), not numbers[4]
            if numbers[3]:
                in_use = np.array([_any_is_in_use([slot]) for slot in slots], np.int32)
                domain.hosts.maximum(in_use, LABEL)
                put_off, parts = [*itertools.compress(slots, in_use)], _parts([*itertools.compress(slots, 1 - in_use)])
                self._steps_left = self._steps_left if self._put_off else int(numbers[3])
        self._versions, self._put_off = [] if put_off else versions, put_off
        with torch.no_grad():
            for batch in first_ranks_values(domain.topology, parts if is_needed else (), LABEL):
                if domain.topology.rank:
                    with torch.inference_mode():  # which may write to any tensor
                        torch._foreach_copy_([part for part, _ in batch], [theirs for _, theirs in batch])


def may_read_buffers(module: nn.Module) -> bool:
    """In training, and not counting those of its children."""
    return not hasattr(module, "track_running_stats")


def _any_is_in_use(slots: list[_Slot]) -> bool:
    """By a graph that has saved it, or a view of it."""
    return any(map(torch_private.is_entangled, _buffers(slots)))


def _buffers(slots: list[_Slot]) -> list[Tensor]:
    return [buffer for table, name in slots if name in table and (buffer := table[name]) is not None]


def _parts(slots: list[_Slot]) -> list[Tensor]:
    return [part for buffer in _buffers(slots) for part in plain_parts(buffer)]
