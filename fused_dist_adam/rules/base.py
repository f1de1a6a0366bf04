"""What an update rule, such as Adam, has to provide.

Each parameter group has one rule. Everything else is the same for all rules: the reduction of gradients, the step
counts, the master weights, offloading, the gather of the new weights, and checkpoints.

A step never waits for the device, so a rule turns its hyperparameters into kernel arguments in three stages:

1. `numbers` reads them from a group.
2. `constants` computes, on the host, all that is the same for a whole group.
3. `coefficients` adds, on the device, what only the device knows: step counts, the clip factor, and whether to skip.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..domain import Domain
from ..kernels import Backend, Backends, Precision, Update
from ..options import Options, require_flag
from ..plan.layout import Fragment
from ..state.formats import StateSchema, Stored
from ..state.param_info import ParamInfo
from ..state.placement import Batch

Number = float | Tensor  # a tensor is 0-dim and fp64, and stands for a hyperparameter that is on a GPU


class Piece(NamedTuple):
    """A fragment of a parameter, with all that its update works on."""

    info: ParamInfo
    fragment: Fragment
    stored: Stored  # its state, on the parameter's device
    precision: Precision  # with the dtype that its gradient has in this step
    grad_offset: int  # where it starts in the memory of its gradient tensor, in elements
    direction: Tensor | None = None  # Muon's: the memory through which its update passes from one kernel to the next

    @property
    def weights(self) -> Tensor:
        assert self.info.weight is not None
        return self.info.weight[self.fragment.start : self.fragment.stop]

    def cut(self, start: int, stop: int, stored: Stored) -> Piece:
        """A run of its elements, whose state is `stored`."""
        whole = self.fragment
        part = whole._replace(start=whole.start + start, stop=whole.start + stop, offset=whole.offset + start)
        direction = None if self.direction is None else self.direction[start:stop]
        return Piece(self.info, part, stored, self.precision, self.grad_offset + start, direction)


Launch = Callable[[Sequence[Tensor | None], Mapping["Rule", Tensor]], None]  # takes all gradients and all coefficients
Task = Sequence[Piece] | Launch  # pieces stand for the launches that `Rule.bind` makes of them


class Schedule(NamedTuple):
    """One rule's work in a step."""

    tasks: Sequence[Sequence[Task]]  # for each batch, what has to be done before its gathers start
    nbytes: int = 0  # of the buffers that the tasks hold


class Rule(StateSchema, abc.ABC):
    """One instance serves all optimizers, so it keeps nothing. `StateSchema` is where it describes its state."""

    hyperparameters: tuple[str, ...]  # the keys of a group on which all ranks must agree
    flags: tuple[str, ...] = ()  # those of them that are true or false
    needs_step = True  # whether the update depends on the step count, so that a checkpoint must have it

    def validate(self, group: Mapping[str, Any], options: Options) -> None:
        """Raise `ValueError` for a group that cannot work. It runs when one is added or loaded."""
        self.validate_flags(group, options)
        if group.get("differentiable"):
            raise ValueError(
                "differentiable=True cannot work, since the update is not traced by autograd; use torch.optim"
            )

    def validate_flags(self, group: Mapping[str, Any], options: Options) -> None:
        """The part of `validate` that runs before every step. It must not read a tensor."""
        for name in self.flags:
            require_flag(name, group.get(name))

    def check_parameter(self, info: ParamInfo, group: Mapping[str, Any]) -> None:
        """Raise `ValueError` for a parameter that cannot be in this valid group."""

    def bound_to(self, group: Mapping[str, Any]) -> tuple[float, ...]:
        """The hyperparameters that `schedule` builds into its tasks. A change of one has it called again."""
        return ()

    @abc.abstractmethod
    def numbers(self, group: Mapping[str, Any]) -> Sequence[Any]:
        """All hyperparameters of a group, flat: numbers, bools, or tensors of one element."""

    def constants(self, numbers: Sequence[Number]) -> Sequence[Number]:
        """What `coefficients` needs of a group. Use only arithmetic that works on both floats and tensors."""
        return numbers

    @abc.abstractmethod
    def coefficients(
        self, constants: Tensor, steps: Tensor, active: Tensor, grad_scale: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Return the second argument of this step's `Update`s.

        Args:
            constants: An fp64 `[constants, parameters]` matrix, which may be overwritten. It has zeros for the
                parameters of other rules.
            steps: Each parameter's step count, with this step included.
            active: Whether each parameter is updated. The others and their state must stay exactly as they are.
            grad_scale: The factor for all gradients, or one for each.
            dtype: fp32, or fp64 if any parameter or state is.
        """

    def precisions(self, precision: Precision) -> Sequence[Precision]:
        """Those of the kernels that update a parameter of this one."""
        return [precision]

    def schedule(self, domain: Domain, batches: Sequence[Batch], pieces: Sequence[Sequence[Piece]]) -> Schedule:
        """Order the work on this rank's `pieces` of each batch. By default each element is updated on its own."""
        return Schedule([[own] for own in pieces])

    @abc.abstractmethod
    def bind(
        self, pieces: Sequence[Piece], device: torch.device, backends: Backends
    ) -> Iterable[tuple[Update, Sequence[Piece]]]:
        """Prepare the launches for some pieces on one device. Each comes with the pieces whose gradients it takes.

        A launch is used for many steps. It writes the weights, and the master weights where `stored` has them.
        """


def by_backend(pieces: Sequence[Piece], device: torch.device, backends: Backends) -> dict[Backend, list[Piece]]:
    served: dict[Backend, list[Piece]] = {}
    for piece in pieces:
        served.setdefault(backends.get(device, piece.precision), []).append(piece)
    return served
