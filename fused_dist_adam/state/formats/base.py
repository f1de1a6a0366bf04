"""What a format of optimizer state has to say about itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._platform.cuda import is_asynchronous
from ...kernels import Precision

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # Adam's
MASTER = "master_param"
# Elements converted at once, which bounds the temporaries. A GPU needs many to outweigh the cost of its launches.
_CPU_RUN, _GPU_RUN = 2**16, 2**22

Stored = Mapping[str, Tensor]  # one fragment's flat tensors, by their keys in `optimizer.state`
Copy = Callable[[Tensor, Tensor], object]  # like `Tensor.copy_`, but it may finish later


class Field(NamedTuple):
    """One stored tensor."""

    dtype: torch.dtype
    operand: str  # the attribute of `kernels.Operands` that it is passed as
    length: Callable[[int], int] | None = None  # for a fragment of so many elements, if it is not one for each
    planes: int = 1  # a fragment's part is so many equal runs, each of which covers all its elements


class StateFormat:
    """How a parameter's moments, or its master weight, lie in memory.

    A format stores *fields*, which the kernels work on. They stand for *values*: plain floats, one for each element,
    under torch's keys. Checkpoints hold values, so any format loads the checkpoint of any other.

    This class stores each value as it is, under its own key. Its subclasses encode them.
    """

    is_plain = True

    def __init__(self, value_dtype: torch.dtype = torch.float32) -> None:
        self.value_dtype = value_dtype

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        """The tensors that hold the values of `keys`."""
        return {key: Field(self.value_dtype, key) for key in keys}

    def is_zero(self, stored: Stored) -> bool:
        """Whether all values are zero. `stored` has only this format's fields."""
        return not any(map(torch.count_nonzero, stored.values()))

    def can_adopt(self, entry: Mapping[str, Any], is_in_order: Callable[[Tensor], bool]) -> bool:
        """Whether what a script has left in `optimizer.state[p]` keeps its meaning when it is copied into the fields.

        `is_in_order` says whether a tensor's elements lie in the order of the weight's.
        """
        return True

    def reset(self, key: str, field: Tensor, weights: Callable[[], Tensor]) -> None:
        """Put a field into its state before the first step. `weights` returns this rank's elements of the weight."""
        field.zero_()

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        """Decode one value of a fragment into `out`, through `copy`. `weights` returns the fragment's weights."""
        copy(out, stored[key])

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        """Encode some or all values of a fragment. They may be on any device, or be the stored tensors themselves."""
        for key, value in values.items():
            stored[key].copy_(value)


class StateSchema:
    """What an update rule stores for each parameter, beside the step count and the master weight that all rules have.

    A *moment* is any value that a rule keeps for each element, such as Adam's `exp_avg`. It starts at zero.
    """

    moments: tuple[str, ...] = ()  # all that a parameter can have. It always has the first
    squares: tuple[str, ...] = ()  # those of them that cannot be negative

    def moments_of(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """Those that the parameters of a group have, with its present settings."""
        return self.moments

    def format(self, precision: Precision) -> StateFormat:
        """How they are stored. It may raise a `ValueError`, whose text follows the parameter's name."""
        if precision.is_coded or precision.scaled:
            raise ValueError("has an update rule without 8-bit or scaled state; give it to an optimizer without that")
        return StateFormat(precision.state)


def runs(numel: int, device: torch.device) -> Iterator[slice]:
    """Cut a fragment into the parts that `device` converts at once."""
    length = _GPU_RUN if is_asynchronous(device) else _CPU_RUN
    return (slice(start, start + length) for start in range(0, numel, length))
