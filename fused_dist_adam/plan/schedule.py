"""Which bucket is reduced when. It deals in integers only, so a test can play it for many ranks at once.

Note [One order]
----------------
Ranks pair up their collectives by position, so all must launch the same buckets in the same order, whichever gradients
each of them gets and in whatever order. The order therefore changes only in `conclude` and `reorder`, whose arguments
all ranks have agreed on. What a rank sees of its own backward decides only *when* it launches the next bucket.
"""

from __future__ import annotations

from collections import deque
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
        self._rows: list[Sequence[int]] = []
        self._is_split: list[bool] = []
        self._idle_rounds: list[int] = []
        self.wide_rounds: list[int] = []  # of each bucket, still to come; see Note [Narrow wire] in scatter.py
        self._bucket_of: dict[int, int] = {}
        self._previous: dict[int, int] | None = None
        self.begin()

    def add_bucket(self, rows: Sequence[int], is_split: bool, is_idle: bool = False) -> None:
        """`rows` are in the order in which their gradients are likely to come."""
        self._bucket_of.update(dict.fromkeys(rows, len(self._rows)))
        self.order.append(len(self._rows))
        self._rows.append(rows)
        self._is_split.append(is_split)
        self._idle_rounds.append(_IDLE_ROUNDS if is_idle else 0)
        self.wide_rounds.append(1)  # until its gradients have been seen

    def begin(self) -> None:
        self.late = set()
        self.last_taken: int | None = None
        self._waiting = deque(bucket for bucket in self.order if self._idle_rounds[bucket] < _IDLE_ROUNDS)
        self._is_waiting = set(self._waiting)
        self._arrivals: dict[int, int] = {}  # by row, in the order of each row's latest gradient
        self._unsettled: list[int] | None = None  # rows of the next bucket that may still get a gradient
        self._awaited = _NOTHING  # the one of them that is known to be coming
        self._lacks_gradient = False  # some row of the next bucket will go without one

    def arrive(self, row: int) -> bool:
        """Note a gradient. Returns whether `release` may now have something."""
        self._arrivals[row] = self._arrivals.pop(row, 0) + 1
        if self._bucket_of.get(row) not in self._is_waiting:
            self.late.add(row)
        return self._awaited in (row, _NOTHING)

    def arrived_rows(self) -> Collection[int]:
        """Those that autograd has reached on this rank, in this round."""
        return self._arrivals.keys()

    def release(self, can_arrive: Callable[[int], bool]) -> Iterator[tuple[int, bool]]:
        """The buckets that need no more gradients, each with whether its launch may wait for earlier reductions.

        Waiting bounds the memory in flight. `can_arrive` tells whether backward will reach a row.

        Note [Running ahead]
        --------------------
        A rank that skips a branch launches that branch's buckets at once, long before its peers. If it then waited for
        them, it might never reach a collective that they need first, such as SyncBatchNorm's. So it must not wait for a
        bucket that lacked a gradient. A rank may also sit in such a collective before its first gradient, where the
        peers must not wait for it. Only `never_wait` covers that, at the cost of memory.
        """
        may_wait = not self.never_wait
        while self._waiting and self._next_is_full(can_arrive):
            is_ahead = self._lacks_gradient
            bucket = self._take_next()
            yield bucket, may_wait and not (is_ahead and self._is_split[bucket])  # it would wait for itself
            may_wait = may_wait and not is_ahead

    def likely_questions(self) -> list[int]:
        """The rows that `release` will ask about if the gradients come in the usual order: one for each bucket."""
        return [self._rows[bucket][-1] for bucket in self._waiting]

    def rest(self) -> Iterator[int]:
        """The buckets that are left when backward ends."""
        while self._waiting:
            yield self._take_next()

    def put_back(self) -> None:
        """The launch of `last_taken` has failed."""
        assert self.last_taken is not None
        self._waiting.appendleft(self.last_taken)
        self._is_waiting.add(self.last_taken)
        self.last_taken = None

    def is_scheduled(self, row: int) -> bool:
        return row in self._bucket_of and self._idle_rounds[self._bucket_of[row]] < _IDLE_ROUNDS

    def buckets_of(self, rows: Collection[int]) -> list[int]:
        wanted = {self._bucket_of[row] for row in rows}
        return [bucket for bucket in self.order if bucket in wanted]

    def order_of_filling(self) -> list[int]:
        """The buckets by their last gradient in this round, and then those that had none."""
        backwards = dict.fromkeys(self._bucket_of[row] for row in reversed(self._arrivals) if row in self._bucket_of)
        return [*reversed(backwards), *(bucket for bucket in self.order if bucket not in backwards)]

    def reorder(self, order: Sequence[int]) -> None:
        self.order = list(order)

    def conclude(self, used: Collection[int], wide: Collection[int], for_good: bool) -> None:
        """Take the rows that had a gradient on any rank, and a wide one. With `for_good`, no later round differs."""
        self._previous = self._arrivals or self._previous
        busy = set(map(self._bucket_of.get, used))
        self.wide_rounds = [1 if for_good else max(left - 1, 0) for left in self.wide_rounds]
        for row in wide:
            self.wide_rounds[self._bucket_of[row]] = _WIDE_ROUNDS
        rounds = _IDLE_ROUNDS if for_good else 1
        self._idle_rounds = [0 if bucket in busy else idle + rounds for bucket, idle in enumerate(self._idle_rounds)]

    def forget_arrivals(self) -> None:
        self._previous = None

    def _take_next(self) -> int:
        self._unsettled, self._awaited, self._lacks_gradient = None, _NOTHING, False
        bucket = self.last_taken = self._waiting.popleft()
        self._is_waiting.remove(bucket)
        return bucket

    def _next_is_full(self, can_arrive: Callable[[int], bool]) -> bool:
        """The row that is likely to come last is asked about first: by its arrival, the others are usually in."""
        if self._unsettled is None:
            self._unsettled = list(self._rows[self._waiting[0]])
        while self._unsettled:
            row = self._unsettled[-1]
            arrivals = self._arrivals.get(row, 0)
            if self.counts_arrivals and self._previous is not None:
                is_due = arrivals < self._previous.get(row, 0)
            else:
                is_due = not arrivals and can_arrive(row)
            if is_due:
                self._awaited = row
                return False
            self._lacks_gradient = self._lacks_gradient or not arrivals
            self._unsettled.pop()
        return True
