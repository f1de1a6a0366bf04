"""The numbers that turn a sum in a shard into the gradient that its handle stands for.

That gradient is `shard * mean * scaling * clip`, with the three factors for each row. So scaling or clipping gradients
touches a few numbers, and the update kernel applies them. They stay on the device, as do the statistics of the shards.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._platform.cuda import Uploads
from ..domain import Domain
from ..state.param_info import ParamInfo
from .norms import Norms, scaled

_SCALING, _CLIP = range(2)


class Factors:
    def __init__(self, domain: Domain, norms: Norms) -> None:
        self._domain = domain
        self._norms = norms
        self._masks = Uploads(torch.bool, domain.device, keep=3)
        self._factors = torch.ones(2, 0, dtype=torch.float64, device=domain.device)
        self._statistics = torch.zeros_like(self._factors)  # of the shards as they are, over all ranks
        self._means = self._factors[0]

    def extend(self) -> None:
        domain = self._domain
        missing = len(domain.infos) - self._factors.shape[1]
        mean = 1 / domain.topology.size if domain.options.average_grad_sync else 1.0
        means = tuple(1.0 if is_divided_first(info, domain) else mean for info in domain.infos)
        with torch.inference_mode(False):
            self._factors = torch.nn.functional.pad(self._factors, (0, missing), value=1)
            self._statistics = torch.nn.functional.pad(self._statistics, (0, missing))
            self._means = Uploads(torch.float64, domain.device).of(means)

    def rescale(self, rows: Sequence[int], factor: Tensor | float) -> None:
        self._factors[_SCALING, self._select(rows)] *= factor

    def forget_scaling(self, row: int) -> None:
        self._factors[_SCALING, row].fill_(1)

    def clip(self, rows: Sequence[int], factor: Tensor) -> None:
        self._factors[_CLIP, self._select(rows)] *= factor

    def forget_clip(self) -> None:
        self._factors[_CLIP].fill_(1)

    def pending(self, row: int) -> Tensor:
        """What the script has asked to multiply the sum by."""
        return self._factors[:, row].prod()

    def set_to_zero(self, row: int) -> None:
        self._factors[:, row].fill_(1)
        self._statistics[:, row].zero_()

    def after_round(self, statistics: Tensor, keep: tuple[bool, ...]) -> None:
        """The shards have new sums. `keep` marks the rows whose factors still apply."""
        self._domain.keep_for_graph(self._factors, self._statistics, self._means)
        if any(keep):
            self._factors.masked_fill_(~self._masks.of(keep), 1)
        else:
            self._factors.fill_(1)
        self._statistics.copy_(statistics)

    def scale(self, has_sum: tuple[bool, ...]) -> Tensor:
        """The product of the factors of each row."""
        self._domain.keep_for_graph(self._factors, self._means)
        scale = self._factors.prod(0) * self._means
        return scale if all(has_sum) else torch.where(self._masks.of(has_sum), scale, 1)

    def statistics(self, rows: Sequence[int], has_sum: tuple[bool, ...]) -> Tensor:
        """Of the gradients of `rows`. One without a sum is zero, whatever its shard holds."""
        chosen = self._select(rows)
        statistics = scaled(self._statistics[:, chosen], self._factors[:, chosen].prod(0) * self._means[chosen])
        return statistics if all(has_sum) else torch.where(self._masks.of(has_sum), statistics, 0)

    def _select(self, rows: Sequence[int]) -> slice | Tensor:
        return slice(rows[0], rows[0] + 1) if len(rows) == 1 else self._norms.indices(rows)


def is_divided_first(info: ParamInfo, domain: Domain) -> bool:
    """Whether the gradient is divided by the number of ranks before it is sent, since their sum could overflow fp16."""
    return info.wire_dtype == torch.float16 and domain.options.average_grad_sync
