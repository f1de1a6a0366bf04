"""What a round asks of each domain whose gradients we reduce."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..gradients.base import Gradients
from .pipeline import Transfer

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
    """A bucket is any object with `rows`, `messages` and a `name`. Rows count from the start of the domain."""

    rounds: Rounds

    def __init__(self, domain: Domain, member: Member) -> None:
        super().__init__(domain)
        assert member.rounds is not None
        self.rounds = member.rounds
        self.member: Member = weakref.proxy(member)
        self.first_row = 0  # of this domain among all those of the round
        self.in_round = False  # whether a round is running that reduces this domain
        self.was_in_a_round = False
        self.is_dropped = False  # its optimizer is gone, so it only sends zeros until the other ranks know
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
        """Return the messages that reduce the bucket's local gradients, and note those in `sent`."""

    @abc.abstractmethod
    def send_zeros(self, bucket: Any, may_narrow: bool) -> Sequence[Transfer]:
        """The same collectives as `send`, for the sake of the other ranks. They touch no gradient."""

    def drain(self) -> None:
        """All messages have finished. Complete whatever they have started."""
        return

    def measure(self) -> None:
        """Run any collectives that follow the last reduction."""
        return

    @abc.abstractmethod
    def conclude(self, used: Collection[int]) -> None:
        """The round has succeeded, and these rows had a gradient on some rank."""

    @abc.abstractmethod
    def spoil(self) -> None:
        """The round has failed, so the gradients are incomplete. It must not communicate."""
