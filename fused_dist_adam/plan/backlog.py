"""How many messages a rank has launched, and has waited for, at each point of backward.

Note [Backlog]
--------------
At most `pipeline_size` messages are in flight, since each needs a buffer. A large parameter is many messages, and to
launch them all at once would mean waiting for its own first ones, with nothing to compute meanwhile. So each bucket
that fills up launches at most `pipeline_size` messages, and the rest go into a backlog that later buckets work off. The
backlog holds on to gradients, so it is limited to the messages of the largest bucket.

How many messages are *due* depends only on which buckets have filled, so it is the same on all ranks. A rank waits only
when a message is due. One that has run ahead and launched everything therefore never waits for a message that its peers
still hold back. See Note [Running ahead] in schedule.py.
"""

from __future__ import annotations


class Backlog:
    """It counts messages from the start of a round."""

    def __init__(self, depth: int) -> None:
        self.limit = 0
        self._depth = depth
        self._added = self._due = self._launched = 0

    def add(self, messages: int, may_wait: bool) -> int:
        """A bucket has filled up. Returns how many messages to launch now."""
        self._added += messages
        self._due = max(min(self._due + self._depth, self._added), self._added - self.limit)
        count = max(0, (self._due if may_wait else self._added) - self._launched)
        self._launched += count
        return count

    def reset(self) -> None:
        self._added = self._due = self._launched = 0
