"""Decides when each bucket of gradients is launched. It deals in integers, so a test can play it for many ranks.

Note [One order]
----------------
Ranks pair up their collectives by position, so all must launch the same buckets in the same order, whichever gradients
each of them gets and in whatever order. The order therefore depends only on arguments that all ranks have agreed on.
What a rank sees of its own backward decides only *when* it launches the next bucket.

Note [Followers]
----------------
Experts get their gradients between the model's own all-to-alls, and a rank may skip one that has no tokens. If their
buckets went when full, the ranks would launch them at different points among those all-to-alls. So such a bucket is a
*follower*: it goes just before the next other bucket in the order, full or not. If that was too early, it moves back.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence

_IDLE_ROUNDS = 2  # a bucket that is unused this long is left out; a branch that runs on alternate steps stays in
_WIDE_ROUNDS = 2  # a bucket that did not fit the narrow wire stays off it this long
_NOTHING = -1


class Schedule:
    """Buckets are numbered as they are added, and parameters by their rows."""

    def __init__(self) -> None:
        self.order: list[int] = []
        self.late: set[int] = set()  # rows that got a gradient after their bucket's launch, or have no bucket to launch
        self.counts_arrivals = False  # expect as many gradients of each parameter as the round before had
        self.never_wait = False  # see Note [Running ahead]
        self.wide_rounds: list[int] = []  # of each bucket, still to come; see Note [Narrow wire]
        self._rows: list[Sequence[int]] = []
        self._is_split: list[bool] = []
        self._at_end: set[int] = set()
        self._followers: set[int] = set()
        self._bucket_of: dict[int, int] = {}
        self._idle_rounds: Counter[int] = Counter()  # by bucket, since any rank last used it
        self.last_arrivals: list[int] = []  # the rows that got gradients on this rank in the round before, in order
        self.last_counts: Counter[int] = Counter()  # of those
        self.begin()

    def add_bucket(self, rows: Sequence[int], is_split: bool, at_end: bool = False, follows: bool = False) -> None:
        """`rows` are in the likely order of their gradients. With `at_end`, it waits for the end of backward."""
        bucket = len(self._rows)
        self._bucket_of.update(dict.fromkeys(rows, bucket))
        self.order.append(bucket)
        self._rows.append(rows)
        self._is_split.append(is_split)
        self.wide_rounds.append(1)  # until its gradients have been seen
        if at_end:
            self._at_end.add(bucket)
        if follows:
            self._followers.add(bucket)

    def begin(self) -> None:
        """Start a round, or go back to its start."""
        self.buckets = [each for each in self.order if self._idle_rounds.get(each, 0) < _IDLE_ROUNDS]
        if self._at_end:
            self.buckets.sort(key=self._at_end.__contains__)
        self.late = set()
        self.arrivals: list[int] = []
        self._counts: Counter[int] = Counter()
        self._waiting = deque(self.buckets)
        self._is_waiting = set(self.buckets)
        self._undecided: list[int] | None = None  # rows of the next bucket that may still get a gradient
        self._awaited = _NOTHING  # the one of them that is known to be coming
        self._lacks_gradient = False  # some row of the next bucket will go without one

    def arrive(self, row: int) -> bool:
        """Note a gradient. Returns whether `release` may now have something."""
        self.arrivals.append(row)
        self._counts[row] += 1
        if self._bucket_of.get(row) not in self._is_waiting:
            self.late.add(row)
        return self._awaited in (row, _NOTHING) or self.counts_arrivals

    def release(self, can_arrive: Callable[[int], bool]) -> Iterator[tuple[int, bool]]:
        """The buckets that need no more gradients, each with whether its launch may wait for earlier reductions.

        Waiting bounds the memory in flight. `can_arrive` tells whether backward will reach a row.

        Note [Running ahead]
        --------------------
        A rank that skips a branch launches that branch's buckets at once, long before its peers. If it then waited for
        them, it might never reach a collective that they need first, such as SyncBatchNorm's. So it must not wait for a
        bucket that lacked a gradient. A rank may also sit in such a collective before its first gradient, where the
        peers must not wait for it. Only `never_wait` covers that, at the cost of memory. It is set once the model
        is known to have collectives; until then, see Note [Waits that can be given up] in runtime/pipeline.py.
        """
        may_wait = not self.never_wait
        while (leader := self._next_leader()) != _NOTHING and self._is_full(leader, can_arrive):
            is_ahead = self._lacks_gradient
            self._undecided, self._awaited, self._lacks_gradient = None, _NOTHING, False
            while leader in self._is_waiting:
                self._is_waiting.remove(bucket := self._waiting.popleft())
                yield bucket, may_wait and not (is_ahead and self._is_split[bucket])  # it would wait for itself
            may_wait = may_wait and not is_ahead

    def rest(self) -> list[int]:
        """Take the buckets that are left when backward ends."""
        rest, self._waiting, self._is_waiting = list(self._waiting), deque(), set()
        return rest

    def likely_questions(self) -> list[int]:
        """The rows that `release` will ask about if the gradients come in the usual order: one for each bucket."""
        return [self._rows[bucket][-1] for bucket in self._waiting]

    def unscheduled(self, rows: int) -> set[int]:
        """Those of the first `rows` rows that have no bucket in this round."""
        if len(self.buckets) == len(self._rows) and len(self._bucket_of) == rows:
            return set()
        return set(range(rows)).difference(*map(self._rows.__getitem__, self.buckets))

    def buckets_of(self, rows: Collection[int]) -> list[int]:
        wanted = {self._bucket_of[row] for row in rows}
        return [bucket for bucket in self.order if bucket in wanted]

    def order_of_filling(self) -> list[int]:
        """The buckets by their last gradient in this round, and then those that had none."""
        backwards = dict.fromkeys(self._bucket_of[row] for row in reversed(self.arrivals) if row in self._bucket_of)
        return [*reversed(backwards), *(bucket for bucket in self.order if bucket not in backwards)]

    def reorder(self, order: Sequence[int]) -> None:
        self.order = list(order)

    def delay_followers(self, late: Collection[int]) -> None:
        """Move the followers that have any of these rows behind the next other bucket."""
        moving = self._followers.intersection(map(self._bucket_of.get, late))
        order, held = list[int](), list[int]()
        for bucket in self.order:
            (held if bucket in moving else order).append(bucket)
            if bucket not in self._followers:
                order, held = order + held, []
        self.order = order + held

    def conclude(self, used: Collection[int], wide: Collection[int], for_good: bool) -> None:
        """Take the rows that had a gradient on any rank, and a wide one. With `for_good`, no later round differs."""
        if self.arrivals and self.arrivals != self.last_arrivals:
            self.last_arrivals, self.last_counts = self.arrivals, Counter(self.arrivals)
        if for_good or any(self.wide_rounds):
            self.wide_rounds = [1 if for_good else max(left - 1, 0) for left in self.wide_rounds]
        for row in wide:
            self.wide_rounds[self._bucket_of[row]] = _WIDE_ROUNDS
        busy = set(map(self._bucket_of.get, used))
        for bucket in busy.intersection(self._idle_rounds):
            del self._idle_rounds[bucket]
        for bucket in set(self.order).difference(busy):
            self._idle_rounds[bucket] += _IDLE_ROUNDS if for_good else 1

    def _next_leader(self) -> int:
        for bucket in self._waiting:
            if bucket not in self._followers:
                return _NOTHING if bucket in self._at_end else bucket
        return _NOTHING

    def _is_full(self, bucket: int, can_arrive: Callable[[int], bool]) -> bool:
        """The row that is likely to come last is asked about first: by its arrival, the others are usually in."""
        if self._undecided is None:
            self._undecided = list(self._rows[bucket])
        while self._undecided:
            row = self._undecided[-1]
            arrivals = self._counts.get(row, 0)
            if self.counts_arrivals and self.last_counts:
                is_due = arrivals < self.last_counts[row]
            else:
                is_due = not arrivals and can_arrive(row)
            if is_due:
                self._awaited = row
                return False
            self._lacks_gradient = self._lacks_gradient or not arrivals
            self._undecided.pop()
        return True


class Backlog:
    """Counts how many messages a rank launches as each bucket fills up.

    Note [Backlog]
    --------------
    At most `pipeline_size` messages are in flight, since each needs memory. A large parameter is many messages, and to
    launch them all at once would mean waiting for its own first ones, with nothing to compute meanwhile. So each bucket
    that fills up launches at most `pipeline_size` messages, and the rest go into a backlog that later buckets work off.
    The backlog keeps gradients alive, so `limit` is the number of messages in the largest bucket.

    How many messages are *due* depends only on which buckets have filled, so it is the same on all ranks. A rank waits
    only when a message is due. One that has run ahead and launched everything therefore never waits for a message that
    is still in its peers' backlog.
    """

    def __init__(self, depth: int) -> None:
        self.limit = 0
        self._depth = depth
        self._added = self._due = self._launched = 0

    def add(self, messages: int, may_wait: bool) -> int:
        """A bucket has filled up. Returns how many messages to launch now."""
        self._added += messages
        if self._due + self._depth >= self._added:
            self._due = self._added
        else:
            self._due = max(self._due + self._depth, self._added - self.limit)
        count = (self._due if may_wait else self._added) - self._launched
        if count <= 0:
            return 0
        self._launched += count
        return count

    def reset(self) -> None:
        self._added = self._due = self._launched = 0
