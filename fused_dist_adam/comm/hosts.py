"""Exchanges of a few numbers that the ranks' hosts know, and need to know of each other.

Note [Between the hosts]
------------------------
Which parameters got gradients, and whether anything is wrong, is known without asking a GPU. NCCL would queue those
numbers behind all of backward, and the host would have to wait for the GPU to read them. So they travel over gloo.
Gloo connects each member of a group to every other, and its latency grows with the group. The ranks are therefore
arranged in a grid with short axes, and an exchange runs along each axis in turn.

Where gloo cannot connect, the numbers go through the GPUs after all, and the host waits for its own.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from .._platform import torch_private
from .._platform.cuda import is_capturing
from ..errors import warn_caller
from . import collectives
from .notes import CAUSES, START_OF_STEP, follow, summary
from .pending import UNUSED_TAG, blocks_host
from .topology import Topology
from .waits import Wait, one_by_one

GRAD_SYNC = "grad_sync()"

_CALLS = (START_OF_STEP, GRAD_SYNC)
_CHECK_IN_LENGTH = 32
_WIDEST_AXIS = 8
_TIME_TO_CONNECT = timedelta(seconds=30)
_CANNOT_CONNECT = (
    "gloo cannot connect the ranks, so the host waits for its GPU in each backward and each step, which is right but "
    "slower. Set GLOO_SOCKET_IFNAME to an interface that joins the hosts. Gloo said, on "
)
_CPU = torch.device("cpu")
_DTYPES = {np.dtype(np.int32): torch.int32, np.dtype(np.float64): torch.float64}


class Hosts:
    def __init__(self, topology: Topology, name: str) -> None:
        """It is collective. `name` is a hexadecimal number, the same on all ranks."""
        self.identity = int(name, 16)  # optimizers share their groups, so it tells the calls of two apart
        self.groups, self._device = topology.groups, _CPU
        self._lines: dict[ProcessGroup, list[int]] = {}
        if not all(map(carries_host_memory, self.groups)):
            self._lines, failure = connect(topology)
            if failure:
                self._device = topology.device or _CPU
                warn_caller(_CANNOT_CONNECT + failure)
            else:
                self.groups = list(self._lines)

    @property
    def can_exchange(self) -> bool:
        """False while a CUDA graph is captured, if the numbers would have to go through the GPUs."""
        return self._device is _CPU or not is_capturing(self._device)

    def has_lost_a_peer(self) -> bool:
        """Whether a connection is closed, on which gloo refuses a receive at once. It never waits."""
        try:
            for group in filter(blocks_host, self.groups):
                for peer in set(range(group.size())) - {group.rank()}:
                    collectives.receive(torch.zeros(1, device=_CPU), peer, UNUSED_TAG, group, "a sign of life")
        except RuntimeError:
            return True
        return False

    def maximum(self, values: np.ndarray, label: str) -> None:
        """Replace each of `values` by the largest that any rank has."""
        self.maximum_later(values, label)()

    def maximum_later(self, values: np.ndarray, label: str) -> Wait:
        """As `maximum`, once the result is called. That can be given up, and taken up again."""
        return one_by_one(self._along_each_axis(values, label))

    def _along_each_axis(self, values: np.ndarray, label: str) -> Iterator[Wait]:
        host = as_tensor(values)
        sent = host if self._device is _CPU else host.to(self._device)
        for group in self.groups:
            yield collectives.all_reduce(sent, dist.ReduceOp.MAX, group, label).wait
        if sent is not host:
            host.copy_(sent.cpu())

    def check_in(self, numbers: Sequence[float], call: str) -> list[float]:
        """As `maximum`, at the start of a call that a rank may have skipped.

        Gloo pairs collectives by their kind and their count, and does not compare sizes. An all-reduce here could meet
        the one that ends a peer's next backward, and gloo would abort the process or mix their bytes. So this is an
        all-gather, which backward uses only once all ranks are in it: the ranks wait instead, and the wait is reported.
        It has one size, and starts with the call, so that ranks in two different calls raise at once.
        """
        values = np.zeros(_CHECK_IN_LENGTH)
        values[: 1 + len(numbers)] = _CALLS.index(call), *numbers
        if self._device is _CPU and all(map(blocks_host, self.groups)):
            for group in self.groups:
                values = self._by_all_gather(group, values, call)
        else:
            self.maximum(values, call)
        return values[1 : 1 + len(numbers)].tolist()

    def _by_all_gather(self, group: ProcessGroup, mine: np.ndarray, call: str) -> np.ndarray:
        rows = np.empty((group.size(), len(mine)))
        collectives.all_gather(as_tensor(rows), as_tensor(mine), group, call).wait()
        calls = rows[:, 0].tolist()
        if len(set(calls)) > 1:
            ranks = self._lines.get(group) or dist.get_process_group_ranks(group)
            places = {rank: f"at {_CALLS[int(index)]}" for rank, index in zip(ranks, calls, strict=True)}
            raise RuntimeError(f"the ranks are out of step:\n{summary(places, ranks, 0)}\n{CAUSES}")
        return rows.max(0)


def carries_host_memory(group: ProcessGroup) -> bool:
    return torch_private.backend_for(group, _CPU) is not None


def axes(ranks: Sequence[int], position: int) -> list[list[int]]:
    """Arrange `ranks` in a grid, and return its lines through the one at `position`."""
    lines, stride = [], 1
    while (left := len(ranks) // stride) > 1:
        widths = [width for width in range(2, left + 1) if left % width == 0]
        width = max((width for width in widths if width <= _WIDEST_AXIS), default=widths[0])
        first = position - position // stride % width * stride
        lines.append(list(ranks[first : first + width * stride : stride]))
        stride *= width
    return lines


def connect(topology: Topology) -> tuple[dict[ProcessGroup, list[int]], str | None]:
    """New gloo groups along this rank's axes, each with its ranks. If any rank cannot connect: none, and the reason."""
    me, like, groups, failure = dist.get_rank(), topology.groups[0], {}, None
    ranks, names = zip(*topology.gather_objects((me, secrets.token_hex(8))), strict=True)
    try:
        for line in axes(ranks, topology.rank):
            prefix = f"fused_dist_adam/{names[0]}/hosts/{line[0]}-{line[1]}"
            group = torch_private.new_gloo_group(like, prefix, line.index(me), len(line), _TIME_TO_CONNECT)
            follow(group, like)
            groups[group] = line
    except RuntimeError as error:
        failure = f"rank {me}: {str(error).partition(chr(10))[0]}"
    failure = next(filter(None, topology.gather_objects(failure)), None)
    return {} if failure else groups, failure


def as_tensor(values: np.ndarray) -> torch.Tensor:
    return torch.frombuffer(values, dtype=_DTYPES[values.dtype])
