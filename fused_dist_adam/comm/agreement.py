"""Problems that one rank finds in the middle of training, and that all ranks must raise."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import download, is_asynchronous, is_capturing
from ..storage.param_info import ParamInfo
from .topology import Topology

_ROUNDING = 1e-3
_IN_A_REPLAY = (
    "fused_dist_adam: the ranks disagree on hyperparameters or gradients in a replayed step. Run it without the CUDA "
    "graph to see the cause"
)


class Problem(enum.Enum):
    BACKWARD_FAILED = (
        "backward raised on another rank, so the gradients are incomplete. Call zero_grad() on all ranks to go on"
    )
    SPOILED = "the gradient of {} is left over from a backward that raised. Call zero_grad() on all ranks to go on"
    SPARSE = (
        "{} got a sparse gradient, which Adam does not support. Build the embedding with sparse=False, or give it to "
        "torch.optim.SparseAdam"
    )
    GRAPH_CHANGED = (
        "{} was used differently than in the first backward, which static_graph=True and capturable=True rule out. "
        "Drop that option"
    )
    ASSIGNED = (
        "the .grad of {} is a local tensor that was never reduced over the ranks. Call optimizer.grad_sync() after "
        'assigning gradients and before clipping them, or pass grad_mode="external" if they are already reduced'
    )
    STALE = (
        "the .grad of {} is a sharded gradient that no longer exists: it belongs to an earlier backward, another "
        'parameter or another optimizer. Call zero_grad(); to keep gradients, use full_grad() or grad_mode="full"'
    )
    EDITED_AFTER_CLIP = (
        "the gradient of {} changed after optimizer.clip_grad_norm(), whose factor is applied only in step(). Clip "
        "last, or use torch.nn.utils.clip_grad_norm_"
    )
    CONVERTED = (
        "{} changed its dtype, device, shape or layout after its state was made. Convert the model before building "
        "the optimizer, or build a new one and load this one's state_dict()"
    )
    REGROUPED = (
        "the parameters in optimizer.param_groups were edited after their state was sharded. Use add_param_group(), "
        "or build a new optimizer"
    )
    BAD_STATE = (
        "optimizer.state of {} holds a tensor that has neither the parameter's shape nor the size of this rank's part. "
        "Edit the tensors in place, or use load_state_dict()"
    )
    UNREDUCED_BY_DDP = (
        "{} got a gradient that DistributedDataParallel does not reduce, so the ranks would drift apart. Wrap the "
        "model after adding or unfreezing parameters, or drop the wrapper"
    )
    UNREDUCED = (
        "the gradient of {} is not reduced over the ranks yet, so its norm is unknown. Take it after a backward "
        "outside no_sync() has ended, or call optimizer.grad_sync() on all ranks first"
    )
    UNEVEN_ZEROING = (
        "the gradient of {} was reset on some ranks and kept on others, but each rank holds a part of it. Call "
        "zero_grad() on all ranks"
    )
    DISAGREE = (
        "the ranks disagree on the hyperparameters of this step, or on which parameters have gradients, but each "
        "updates a part of every weight. Step the scheduler on all ranks with the same inputs, and reset .grad on all"
    )
    NOT_REDUCED = (
        "the gradients differ between the ranks, but each rank updates a part of every weight from its own. Run the "
        "last backward before a step through the DistributedDataParallel wrapper and outside its no_sync(), use no "
        "local-SGD hook, and edit gradients alike on all ranks"
    )
    STALE_WEIGHTS = (
        "{} was used before its all-gather had finished, through a reference that attach(model) does not see. Read it "
        "from its module, call optimizer.param_sync() before using it, or drop overlap_param_sync=True"
    )
    SUPERSEDED = (
        "a newer optimizer reduces the gradient of {}, and keeps it to itself. To step one parameter with two "
        'optimizers, pass grad_mode="full" to one and grad_mode="external" to the other'
    )
    OVERWRITTEN = (
        "the gradient of {} was edited in place before it was reduced, by a later hook or autograd.Function whose own "
        "gradient shares its memory. Make that return a new tensor"
    )
    JOINING = (
        "DistributedDataParallel's join() lets ranks stop early, but every rank must take part in a sharded step. "
        "Give all ranks the same number of batches"
    )

    def code(self, row: int = 0) -> int:
        """A positive integer that can travel in a tensor. Zero means no problem."""
        return row * len(Problem) + list(Problem).index(self) + 1


def error_for(code: int, infos: Sequence[ParamInfo]) -> RuntimeError:
    row, kind = divmod(code - 1, len(Problem))
    return RuntimeError(list(Problem)[kind].value.format(infos[row].label))


class Alarm:
    """Shares a problem's code without making the host wait for a GPU.

    On a CPU, all ranks raise at once. On a GPU, the step is skipped on the device of every rank; the rank that found
    the problem raises at once, and the others at the end of the first step after the code has reached their host. The
    host takes no part in the replay of a CUDA graph, so there the device asserts.
    """

    def __init__(self, topology: Topology, device: torch.device, infos: Sequence[ParamInfo]) -> None:
        self._topology = topology
        self._device = device
        self._infos = infos
        self._arriving: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def share(self, code: int, digest: int, device_digest: Tensor, sample: Tensor) -> Tensor | None:
        """Raise, or return a 0-dim tensor that is true if a rank has a problem, or `None` if none can have.

        Ranks whose digests differ have one too, as do those whose `sample` of the gradients differs beyond rounding.
        """
        mine = torch.cat([sample.new_full((1,), digest % 2**53), device_digest, sample])
        values = torch.cat([sample.new_full((1,), code), mine, -mine])
        self._topology.all_reduce(values, dist.ReduceOp.MAX)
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
