"""What a round asks of each domain whose gradients we reduce, and how it numbers the rows and buckets of several."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..gradients.base import Gradients
from ..plan.planned import Planner
from ..plan.schedule import Schedule
from .exchange import Agreed
from .pipeline import Pipeline, Transfer

if TYPE_CHECKING:
    from ..domain import Domain
    from .coordinator import Member
    from .round import Rounds


@dataclass
class Sent:
    """The rows that this rank has put into the buckets of a round."""

    used: set[int] = field(default_factory=set)  # it had a gradient
    kept: set[int] = field(default_factory=set)  # a sum from an earlier round is being added to
    wide: set[int] = field(default_factory=set)  # the gradient does not fit the narrow wire
    postponed: set[int] = field(default_factory=set)  # so it was left out, and its bucket has to be sent again

    def __iter__(self) -> Iterator[set[int]]:
        return iter(vars(self).values())


class Reducer(Gradients):
    """A bucket is any object with `rows`, `messages`, a `home` and a `name`. Rows count within the domain."""

    rounds: Rounds

    def __init__(self, domain: Domain, member: Member) -> None:
        super().__init__(domain)
        assert member.rounds is not None
        self.rounds = member.rounds
        self.member: Member = weakref.proxy(member)
        self.first_row = 0  # of this domain among all those of the round
        self.in_round = False  # whether a round is running that reduces this domain
        self.was_in_a_round = False
        self.sent = Sent()

    def sync(self, assigned: bool = False) -> None:
        self.member.sync(assigned)

    @property
    @abc.abstractmethod
    def buckets(self) -> Sequence[Any]: ...

    @abc.abstractmethod
    def place(self, rows: Collection[int]) -> None:
        """Make sure that these rows have buckets. A frozen parameter has none until it first gets a gradient."""

    def reorder(self, buckets: Sequence[Any]) -> None:
        """The ranks have agreed to launch the buckets in this order."""
        return

    @abc.abstractmethod
    def has_local(self, row: int) -> bool:
        """Whether this rank has a gradient that has yet to be reduced."""

    @abc.abstractmethod
    def send(self, bucket: Any, may_narrow: bool) -> Sequence[Transfer]:
        """Return the messages that reduce the bucket's local gradients, and note those in `sent`.

        In a round that has failed, they send zeros for the sake of the other ranks, and touch no gradient.
        """

    def drain(self) -> None:
        """All messages have finished. Complete whatever they have started."""
        return

    def measure(self) -> None:
        """Run any collectives that follow the last reduction."""
        return

    def find_unused_slices(self) -> None:
        """An expert that got no tokens has no gradient, whatever other slices have. It is collective."""
        return

    @abc.abstractmethod
    def conclude(self, used: Collection[int]) -> None:
        """The round has succeeded, and these rows had a gradient on some rank."""

    @abc.abstractmethod
    def spoil(self) -> None:
        """The round has failed, so the gradients are incomplete. It must not communicate."""


class Lineup:
    """The reducers that take part in a round, and what earlier rounds of just these have taught.

    Rows count through the parameters of all their domains, and buckets are numbered across them too.
    """

    def __init__(self, reducers: Sequence[Reducer]) -> None:
        self.reducers = reducers
        self.infos = [info for reducer in reducers for info in reducer.domain.infos]
        self.pipeline = Pipeline(min((reducer.domain.options.pipeline_size for reducer in reducers), default=1))
        self.schedule = Schedule()
        self.planner = Planner(self.schedule)
        self.buckets: list[tuple[Reducer, Any]] = []  # by their numbers in the schedule
        self.ordered = 0  # how many there were when their order was last agreed
        self.static: tuple[set[int], Agreed] | None = None  # what every round uses here, and the first exchange

    def is_of(self, reducers: Sequence[Reducer]) -> bool:
        return reducers == self.reducers and sum(len(each.domain.infos) for each in reducers) == len(self.infos)

    def begin(self) -> None:
        first_row = 0
        for reducer in self.reducers:
            reducer.first_row, reducer.sent, reducer.was_in_a_round = first_row, Sent(), True
            first_row += len(reducer.domain.infos)
        self.add_new_buckets()
        self.pipeline.has_given_up = False
        self.schedule.begin()
        self.planner.begin(None, may_plan=False)

    def add_new_buckets(self) -> None:
        if len(self.buckets) == sum(len(reducer.buckets) for reducer in self.reducers):
            return
        known = {bucket for _, bucket in self.buckets}
        new = [(reducer, bucket) for reducer in self.reducers for bucket in reducer.buckets if bucket not in known]
        # Later optimizers tend to hold later layers, whose gradients come first. See Note [Followers].
        for reducer, bucket in sorted(new, key=lambda pair: (pair[1].home.count > 1, -pair[0].member.position)):
            self.buckets.append((reducer, bucket))
            rows, at_end = (
                [reducer.first_row + row for row in bucket.rows],
                not reducer.domain.options.overlap_grad_sync,
            )
            self.schedule.add_bucket(rows, len(bucket.messages) > 1, at_end, follows=bucket.home.count > 1)

    def reorder(self, order: Sequence[int]) -> None:
        self.schedule.reorder(order)
        for reducer in self.reducers:
            reducer.reorder([bucket for owner, bucket in map(self.buckets.__getitem__, order) if owner is reducer])
        self.ordered = len(self.buckets)

    def sent(self) -> Sent:
        """Of all domains together."""
        if len(self.reducers) == 1:
            return self.reducers[0].sent
        total = Sent()
        for reducer in self.reducers:
            for rows, theirs in zip(total, reducer.sent, strict=True):
                rows.update(reducer.first_row + row for row in theirs)
        return total

    def late(self) -> set[int]:
        """The rows whose gradient on this rank has missed its bucket."""
        late = self.schedule.late | self.sent().postponed
        for reducer, rows in self.split(self.schedule.unscheduled(len(self.infos))):
            late.update(reducer.first_row + row for row in filter(reducer.has_local, rows))
        return late

    def split(self, rows: set[int]) -> Iterator[tuple[Reducer, set[int]]]:
        """Each reducer, with those of `rows` that are in its domain, counted from the start of that."""
        for reducer in self.reducers:
            first, count = reducer.first_row, len(reducer.domain.infos)
            is_all = count == len(self.infos)
            yield reducer, rows if is_all else {row - first for row in rows if first <= row < first + count}
