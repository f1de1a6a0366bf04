"""Counts the collectives of the script and its model, against which our waits in backward could deadlock.

See Note [Waits that can be given up] in pipeline.py.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import torch.distributed as dist

from .._platform import process_groups, torch_private

if TYPE_CHECKING:
    from .coordinator import Member


class ScriptCollectives:
    """All that are launched between any two of `ranks`, on groups that none of our `optimizers` uses."""

    def __init__(self, ranks: Collection[int], optimizers: Mapping[int, Member]) -> None:
        self._ranks, self._optimizers = set(ranks), optimizers
        self._groups: list[dist.ProcessGroup] = []
        self._listed_at = 0  # this many groups and optimizers
        self._at_round = 0  # the count, when the latest round was opened
        self._gap = 0  # from the round before to that one
        self._known_gaps = {0}

    def open_round(self) -> None:
        count = self._count()
        self._gap, self._at_round = count - self._at_round, count

    def meet_gap(self) -> bool:
        """Returns whether it is the first time that this many have run from one round to the next."""
        is_new = self._gap not in self._known_gaps
        self._known_gaps.add(self._gap)
        return is_new

    def have_run_in_round(self) -> bool:
        return self._count() != self._at_round

    def _count(self) -> int:
        if self._listed_at != (size := len(live := process_groups.live_groups()) + len(self._optimizers)):
            homes = (home for each in list(self._optimizers.values()) for home in each.domain.homes)
            ours = {group for home in homes for group in home.topology.all_groups}
            shared = [group for group in live if len(self._ranks.intersection(dist.get_process_group_ranks(group))) > 1]
            self._groups, self._listed_at = [group for group in shared if group not in ours], size
        return sum(map(torch_private.collectives_launched, self._groups))
