"""Ranks check in through their group's store before a collective, so that a call on one rank alone can give up."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup, Store

from .._platform import torch_private
from ..comm.topology import Topology
from ..errors import warn_caller

WARN_AFTER = timedelta(seconds=30)
_LONGEST_PAUSE = 0.2  # seconds
_SAVING_ALONE = (
    ". To save from one rank, first call optimizer.consolidate_state_dict() on all; under Hugging Face's Trainer, use "
    "fused_dist_adam.integrations.huggingface"
)


def meet(groups: Sequence[ProcessGroup], method: str, timeout: timedelta) -> None:
    """Return once every rank of `groups` has called `method`. After a timeout the groups are as they were."""
    start = time.monotonic()
    advice = "Each rank holds a part of the state, so all must call it" + _SAVING_ALONE * (method == "state_dict")
    # A restarted job may find the counts of the one that died.
    key = f"fused_dist_adam/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{method}"
    warned = False
    for group in groups:
        store, size = torch_private.store_of(group), group.size()
        count = store.add(key, 1)
        complete = -(-count // size) * size  # the count runs on from one meeting to the next
        try:
            while count < complete and (waited := time.monotonic() - start) < timeout.total_seconds():
                if not warned and waited >= WARN_AFTER.total_seconds():
                    warned = True
                    warn_caller(f"optimizer.{method}() is still waiting for other ranks. {advice}")
                time.sleep(min(0.001 + waited / 20, _LONGEST_PAUSE))
                count = int(store.get(key))
        finally:
            if count < complete:
                count = _withdraw(store, key, complete)
        if count < complete:
            raise RuntimeError(
                f"{complete - count} of {size} ranks did not call optimizer.{method}() within "
                f"checkpoint_timeout={timeout}. {advice}"
            )


@contextmanager
def raising_together(groups: Sequence[ProcessGroup], device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for group in groups:
            stack.enter_context(Topology(group, None, group, device).raising_together())
        yield


def _withdraw(store: Store, key: str, complete: int) -> int:
    """Take this rank off the count, unless the last one has just arrived. Returns the count before that."""
    count = store.add(key, -1) + 1
    return store.add(key, 1) if count >= complete else count
