"""The exchange at the start of each step, in which all ranks learn whether any of them has found a problem."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import download, is_asynchronous, is_capturing
from ..errors import Labelled, Problem, error_for
from .check_in import maximum_over_ranks
from .progress import START_OF_STEP
from .topology import Topology

_ROUNDING = 1e-3
_IN_A_REPLAY = (
    "fused_dist_adam: the ranks disagree on hyperparameters or gradients in a replayed step. Run it without the CUDA "
    "graph to see the cause"
)


class Agreement:
    """Shares a problem's code without making the host wait for a GPU.

    On a CPU, all ranks raise at once. On a GPU, the step is skipped on the device of every rank; the rank that found
    the problem raises at once, and the others at the end of the first step after the code has reached their host. The
    host takes no part in the replay of a CUDA graph, so there the device asserts.
    """

    def __init__(self, topology: Topology, device: torch.device, infos: Sequence[Labelled]) -> None:
        self._topology = topology
        self._device = device
        self._infos = infos
        self._arriving: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def share(self, code: int, digest: int, device_digest: Tensor, sample: Tensor) -> Tensor | None:
        """Raise, or return a 0-dim tensor that is true if a rank has a problem, or `None` if none can have.

        Ranks whose digests differ have one too, as do those whose `sample` of the gradients differs beyond rounding.
        """
        # One MAX over the values and their negations gives both the highest and the lowest of each.
        mine = torch.cat([sample.new_full((1,), digest % 2**53), device_digest, sample])
        values = torch.cat([sample.new_full((1,), code), mine, -mine])
        values = maximum_over_ranks(self._topology, values, START_OF_STEP)
        self._topology.count_step()
        highest, negated_lowest = values[1:].view(2, -1)
        spread = highest + negated_lowest
        shared = (spread[2:] > _ROUNDING * highest[2:]).any(0, keepdim=True) * Problem.NOT_REDUCED.code()
        shared = torch.where(spread[:2].any(), Problem.DISAGREE.code(), shared)
        shared = torch.where(values[0] != 0, values[0].long(), shared)
        if not is_asynchronous(self._device):
            self.raise_own(int(shared))
            return None
        if not code and is_capturing(self._device):
            torch_private.assert_on_device(shared == 0, _IN_A_REPLAY)
        elif not code:
            self._arriving.append(download(shared))
        return shared[0] != 0

    def raise_own(self, code: int) -> None:
        if code:
            raise error_for(code, self._infos)

    def raise_late(self, code: int) -> None:
        if code:
            raise RuntimeError(f"all ranks skipped an earlier step, because {error_for(code, self._infos)}")

    def wait(self) -> None:
        """Raise what earlier steps have found, even if the host has to wait for them."""
        while self._arriving:
            code, arrived = self._arriving.popleft()
            arrived.synchronize()
            self.raise_late(int(code))

    def poll(self) -> int:
        """Return the code of an earlier step's problem, if one has reached the host."""
        while self._arriving and not is_capturing(self._device) and self._arriving[0][1].query():
            if code := int(self._arriving.popleft()[0]):
                return code
        return 0
