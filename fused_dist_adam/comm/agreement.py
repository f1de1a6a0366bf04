"""The exchange at the start of each step, in which all ranks learn whether any of them has found a problem."""

from __future__ import annotations

import multiprocessing.util
import sys
import time
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import download, is_asynchronous, is_capturing
from ..errors import Labelled, Problem, SharedError, call_at_exit, error_for, exit_with
from .hosts import Hosts
from .notes import MEETINGS, START_OF_STEP
from .topology import Topology

_Verdicts = deque[tuple[Tensor, torch.cuda.Event]]  # codes on their way from the GPU, each with the end of its copy

_ROUNDING = 1e-3  # of a fingerprint. Ranks on different hardware may clip by factors that differ in their last bits
_WAIT_AT_EXIT = 60.0  # seconds; a GPU that waits for a dead rank never answers
_IN_A_REPLAY = (
    "fused_dist_adam: the ranks disagree on hyperparameters or gradients in a replayed step. Run it without the CUDA "
    "graph to see the cause"
)


class Agreement:
    """What the hosts know, they exchange among themselves, and all ranks raise at once.

    Some things can be known only to a GPU: a hyperparameter that is a tensor there, whether another party has really
    reduced the gradients, and whether the model's buffers are equal. Those are compared on the GPUs, which then all
    skip the update. The hosts hear of that without waiting, and raise at the end of a later step, in a checkpoint call,
    or else when the process exits. A host takes no part in the replay of a CUDA graph, so there the GPU asserts.
    """

    def __init__(self, topology: Topology, hosts: Hosts, device: torch.device, infos: Sequence[Labelled]) -> None:
        self._topology = topology
        self._hosts = hosts
        self._device = device
        self._infos = infos
        self._arriving: _Verdicts = deque()
        self._at_exit: multiprocessing.util.Finalize | None = None

    def share(
        self,
        code: int,
        device_code: Tensor | None,
        digest: int,
        device_digest: Tensor | None,
        grads: Tensor | None,
        counts: tuple[int, int],
    ) -> Tensor | None:
        """Raise if a rank has a problem's code, or if the digests differ, or `grads`, the gradients' fingerprint,
        or both of `counts`, which are those of `Gradients.count_launches`.

        Returns a 0-dim tensor that is true if the GPUs have found a problem, or `None` if they had none to look for.
        """
        on_device = is_asynchronous(self._device)
        # One maximum over the values and their negations gives both the highest and the lowest of each.
        mine = [hash((self._hosts.identity, digest, device_code is None, device_digest is None, grads is None)) % 2**53]
        mine += [*counts] if grads is None or on_device else [*counts, *grads.tolist()]
        shared: Sequence[float] = [code, *mine, *(-value for value in mine)]
        if self._hosts.can_exchange:
            shared = self._hosts.check_in(shared, START_OF_STEP)
        self._topology.count_step()
        pairs = list(zip(shared[1 : 1 + len(mine)], shared[1 + len(mine) :], strict=True))
        self.raise_own(int(shared[0]))
        if sum(pairs[0]):
            self.raise_own(Problem.DISAGREE.code())
        if sum(pairs[1]) and sum(pairs[2]):
            raise SharedError(f"some ranks have run more backward passes since their last step(). {MEETINGS['step']}")
        if any(sum(pair) > _ROUNDING for pair in pairs[3:]):
            self.raise_own(Problem.NOT_REDUCED.code())
        if device_code is None and device_digest is None and (grads is None or not on_device):
            return None
        return self._share_on_device(device_code, device_digest, grads)

    def raise_own(self, code: int) -> None:
        if code:
            raise error_for(code, self._infos)

    def raise_late(self, code: int) -> None:
        if code:
            raise RuntimeError(f"all ranks skipped an earlier step, because {error_for(code, self._infos)}")

    def wait(self) -> None:
        """Raise what the GPUs have found in earlier steps, even if the host has to wait for them."""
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

    def _share_on_device(self, own_code: Tensor | None, digest: Tensor | None, grads: Tensor | None) -> Tensor:
        mine = torch.cat([part for part in (grads, digest, own_code) if part is not None])
        values = torch.stack([mine, -mine])
        self._topology.all_reduce(values, dist.ReduceOp.MAX, START_OF_STEP)
        spread, of_grads = values.sum(0), 0 if grads is None else len(grads)
        code = (spread[:of_grads] > _ROUNDING).any(0, keepdim=True) * Problem.NOT_REDUCED.code()
        if digest is not None:
            code = torch.where(spread[of_grads] != 0, Problem.DISAGREE.code(), code)
        if own_code is not None:
            code = code.maximum(values[0, -1].to(code.dtype))
            own_code.zero_()
        if is_capturing(self._device):
            torch_private.assert_on_device(code == 0, _IN_A_REPLAY)
        else:
            self._arriving.append(download(code))
            self._at_exit = self._at_exit or call_at_exit(_fail_if_skipped, self._arriving)
        return code[0] != 0


def _fail_if_skipped(verdicts: _Verdicts) -> None:
    if hasattr(sys, "last_value"):  # the script has raised, so its GPU may never answer
        return
    deadline = time.monotonic() + _WAIT_AT_EXIT
    for code, arrived in verdicts:
        while not (is_there := arrived.query()) and time.monotonic() < deadline:
            time.sleep(0.01)
        if is_there and int(code):
            exit_with(f"all ranks skipped one of the last steps, because {error_for(int(code), ())}")
