"""Keeps a model's buffers equal to the first rank's, as DDP does.

DDP broadcasts them at the start of each forward, so a rank that evaluates alone has to go round the wrapper. Without a
wrapper there is no way round. So they are broadcast when a backward has been reduced, where all ranks take part anyway.
That is enough for the statistics of normalization layers, which they do not read in training mode. A model that reads
buffers also broadcasts before each forward that trains, in case they have changed since. That is one with gradients, in
training mode or in the mode of the latest backward. A rank that a script has left under `eval()` learns only from its
backward that it was training, and then joins the broadcasts that the others are waiting in.

A buffer that a later backward has yet to read, as that of a GAN's generator after the discriminator's, must keep its
values. It is put off until the next round, or at most until the optimizers have stepped.
"""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Sized
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._platform import module_calls, process_groups, torch_private
from ..comm.broadcast import first_ranks_values, plain_parts
from ..errors import Problem, error_for
from .coordinator import Member
from .first_forwards import LABEL, FirstForwards, fingerprint

_IN_FORWARD = f"{LABEL}, in a forward that a rank may run alone only under no_grad()"
_Slot = tuple[dict[str, Tensor | None], str]  # a table and a name, since a forward may replace a buffer


class _Moment(enum.Enum):
    BEFORE_FIRST_FORWARD = enum.auto()
    BEFORE_FORWARD = enum.auto()
    AFTER_FORWARD = enum.auto()  # of a rank under `eval()`
    AFTER_ROUND = enum.auto()
    AFTER_STEP = enum.auto()


class _Facts(NamedTuple):
    """What the ranks tell each other before a broadcast. Each learns the largest that any has."""

    sizes: int  # a hash
    minus_sizes: int
    is_needed: int
    is_late: int
    is_on_time: int
    has_changed: int  # since the last broadcast, on a rank where that would make a late one wrong
    steps: int  # by which buffers that are in use are put off
    is_training: int  # as opposed to `eval()`
    forwards: int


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
        self._forwards = self._skipped = 0  # since the last round: those with a broadcast, and later ones without
        self._usual_forwards = 0  # with a broadcast, before the last round, on the rank that had most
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

    def before_backward(self, member: Member) -> None:
        for each in self._first_forwards:
            each.before_backward()
        owed, self._skipped = 0 if self._forwards or self._first_forwards else self._skipped, 0
        for _ in range(min(owed, self._usual_forwards)):
            self._broadcast(member, self._slots, _Moment.AFTER_FORWARD)

    def after_round(self, member: Member) -> None:
        assert member.rounds is not None
        if self._structure != self._structure_now():
            self._list()
        if self._slots and self._round != (round := (member.rounds.position, member.rounds.count)):
            first, self._round, self._is_due, self._first_forwards = self._first_forwards, round, True, []
            self._trains_in_eval = (root := self.root()) is not None and not root.training
            self._listen()
            self._broadcast(member, self._slots, _Moment.AFTER_ROUND)
            self._forwards = self._skipped = 0
            have_agreed = [each.finish(member.domain) for each in first]
            if first and not have_agreed[not self._trains_in_eval]:
                raise error_for(Problem.UNSHARED_BUFFERS.code(), ())

    def after_step(self, member: Member) -> None:
        if self._put_off:
            self._steps_left -= 1
            if self._steps_left <= 0:
                self._broadcast(member, self._put_off, _Moment.AFTER_STEP)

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
        if not torch.is_grad_enabled() or torch_private.in_backward():
            return
        if self._structure is None:
            self._list()
        member = next((each for each in reversed(self._live_members()) if each.is_active), None)
        may_train = root.training or self._trains_in_eval or self._first_forwards
        if member is None or not (may_train and (read := self._read_now())):
            self._skipped += 1
            return
        is_due, self._is_due = self._is_due and not member.held_back, member.syncing
        self._forwards, self._skipped = self._forwards + is_due, 0
        if is_due and self._first_forwards:
            broadcast = functools.partial(self._broadcast, member, self._slots, _Moment.BEFORE_FIRST_FORWARD)
            self._first_forwards[root.training].before_forward(_parts(read), broadcast)
        elif is_due:
            self._broadcast(member, self._slots, _Moment.BEFORE_FORWARD)

    def _broadcast(self, member: Member, slots: list[_Slot], moment: _Moment) -> None:
        domain, put_off = member.domain, list[_Slot]()
        parts = _parts(slots)
        versions = [(id(each), 0 if each.is_inference() else each._version) for each in _buffers(slots)]
        has_changed, is_late = versions != self._versions, moment is _Moment.AFTER_FORWARD
        # Before a forward, a broadcast would queue behind the gathers that it is to overlap.
        is_certain = moment is not _Moment.BEFORE_FORWARD or not domain.options.gathers_overlap_forward
        sizes = hash(tuple((part.itemsize, *part.shape) for part in parts)) % 2**30
        facts = _Facts(
            sizes=sizes,
            minus_sizes=-sizes,
            is_needed=(is_certain or has_changed) and not is_late,
            is_late=is_late,
            is_on_time=not is_late,
            has_changed=has_changed and (is_late or domain.topology.rank == 0),
            steps=len(self._live_members()) if moment is _Moment.AFTER_ROUND and _any_is_in_use(slots) else 0,
            is_training=not self._trains_in_eval,
            forwards=self._forwards,
        )
        if domain.hosts.can_exchange:
            label = _IN_FORWARD if moment is _Moment.BEFORE_FORWARD else LABEL
            domain.hosts.maximum(numbers := np.array(facts, np.int32), label)
            facts = _Facts(*numbers.tolist())
            if facts.sizes != -facts.minus_sizes:
                raise error_for(Problem.UNEVEN_BUFFERS.code(), ())
            if facts.is_late and facts.is_on_time and facts.has_changed:
                raise error_for(Problem.UNEVEN_MODES.code(), ())
            if moment is _Moment.AFTER_ROUND:
                self._trains_in_eval, self._usual_forwards = not facts.is_training, facts.forwards
            if facts.steps:
                in_use = np.array([_any_is_in_use([slot]) for slot in slots], np.int32)
                domain.hosts.maximum(in_use, LABEL)
                put_off, parts = [*itertools.compress(slots, in_use)], _parts([*itertools.compress(slots, 1 - in_use)])
                self._steps_left = self._steps_left if self._put_off else facts.steps
        self._versions, self._put_off = [] if put_off else versions, put_off
        with torch.no_grad():
            for batch in first_ranks_values(domain.topology, parts if facts.is_needed else (), LABEL):
                if domain.topology.rank:
                    with torch.inference_mode():  # which may write to any tensor
                        torch._foreach_copy_([part for part, _ in batch], [theirs for _, theirs in batch])


def may_read_buffers(module: nn.Module) -> bool:
    """In training mode, and not counting those of its children. Torch's own normalization layers do not."""
    if not hasattr(module, "track_running_stats"):
        return True
    return not inspect.getattr_static(type(module), "forward").__module__.startswith("torch.")


def _any_is_in_use(slots: list[_Slot]) -> bool:
    """By a graph that has saved it, or a view of it."""
    return any(map(torch_private.is_entangled, _buffers(slots)))


def _buffers(slots: list[_Slot]) -> list[Tensor]:
    return [buffer for table, name in slots if name in table and (buffer := table[name]) is not None]


def _parts(slots: list[_Slot]) -> list[Tensor]:
    return [part for buffer in _buffers(slots) for part in plain_parts(buffer)]
