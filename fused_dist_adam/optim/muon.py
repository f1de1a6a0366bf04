"""`Muon`, with torch's own signature and defaults, and `MuonAdamW`, which takes a whole model. See docs/muon.md."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR
from torch.optim.optimizer import Optimizer, ParamsT

from .._platform import patches
from ..options import read_numbers
from ..rules import RULE_KEY, RULES
from .base import ShardedOptimizer
from .muon_groups import Head, groups_of

Coefficients = tuple[float, float, float] | Sequence[tuple[float, float, float]]
_NS_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(ShardedOptimizer):
    """`torch.optim.Muon`, sharded. Each matrix is orthogonalized on one rank.

    Args:
        params: Matrices, named matrices or parameter groups, as for `torch.optim`.
        lr: The learning rate, as a number or a tensor.
        weight_decay: Decoupled, and by the rate before its adjustment.
        momentum: The decay rate of the running mean of the gradients.
        nesterov: Look ahead along that mean.
        ns_coefficients: The three of the Newton-Schulz iteration, or a list with three for each round.
        eps: The least norm by which a matrix is divided.
        ns_steps: The number of rounds.
        adjust_lr_fn: How a matrix's shape scales its rate: `"original"` (or None), `"match_rms_adamw"` or
            `"spectral_unclamped"`.
        row_splits: Orthogonalize parts of each matrix separately, as for a fused QKV projection: a number of equal
            parts, or the rows of each.
        extra_dims: For parameters of more than two dimensions. `"batch"` takes the last two as a matrix, as in a stack
            of experts. `"flatten"` takes all but the first as the columns, as in a convolution.
        **options: The keywords of `DistributedFusedAdam` that concern neither Adam nor Apex, such as `model`,
            `distributed_size` and `offload_state`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = _NS_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        row_splits: int | Sequence[int] | None = None,
        extra_dims: str | None = None,
        **options: Any,
    ) -> None:
        given = locals()
        defaults = {name: given[name] for name in RULES["muon"].hyperparameters} | {RULE_KEY: "muon"}
        self._construct(lambda: Optimizer.__init__(self, params, defaults), **options)

    def _append_group(self, group: dict[str, Any]) -> None:
        super()._append_group(group)
        _read_lists(group)


class MuonAdamW(ShardedOptimizer):
    """Muon for a model's hidden matrices and AdamW for the rest, in one sharded optimizer.

    Args:
        params: A model, whose parameters it divides between the two, and logs. Or parameter groups, each with
            `use_muon=True` or `False`.
        lr: The learning rate of both. With the default `adjust_lr_fn`, one that suits AdamW carries over.
        betas: AdamW's.
        eps: AdamW's. Muon's groups get `ns_eps` as theirs.
        weight_decay: Of both. A model's vectors get none.
        head: With a model, its output layer, which goes to AdamW: modules, parameters, or a list of them. `()` says
            that it has none. Default: find it, or raise.
        ns_eps: `Muon`'s `eps`.
        **options: As for `Muon`, which also explains the other arguments.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[dict[str, Any]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        head: Head | None = None,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = _NS_COEFFICIENTS,
        ns_eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        extra_dims: str | None = None,
        **options: Any,
    ) -> None:
        given = locals() | {"row_splits": None, "amsgrad": False, "maximize": False}
        given |= {"decoupled_weight_decay": True, "bias_correction": True}
        names = (*RULES["muon"].hyperparameters, *RULES["adam"].hyperparameters, "ns_eps")
        defaults = {name: given[name] for name in names}

        def set_up() -> None:
            if isinstance(params, nn.Module):
                Optimizer.__init__(self, groups_of(params, head, extra_dims), defaults)
            elif head is None:
                Optimizer.__init__(self, params, defaults)
            else:
                raise ValueError("head= is for a model, but groups were passed; put it in one with use_muon=False")

        if isinstance(params, nn.Module) and options.get("model") is None:
            options["model"] = params
        _follow_cycled_momentum()
        self._construct(set_up, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _follow_cycled_momentum()
        super().__setstate__(state)

    def _append_group(self, group: dict[str, Any]) -> None:
        if isinstance(group, dict):  # torch refuses anything else
            if type(group.get("use_muon")) is not bool:
                raise ValueError(
                    "MuonAdamW takes the model itself, or groups that each have use_muon=True or use_muon=False, such "
                    'as [{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}]'
                )
            own, other = ("muon", "adam") if group["use_muon"] else ("adam", "muon")
            if group["use_muon"] and "eps" not in group:
                group["eps"] = group.pop("ns_eps", self.defaults["ns_eps"])
            # As in torch, each group gets all defaults. So only another value shows that the script means it, and not
            # even that in a copy of a live group, which has an optimizer's defaults and whatever its scheduler wrote.
            is_copy = group.get(RULE_KEY) == own
            idle = set() if is_copy else {*RULES[other].hyperparameters} - {*RULES[own].hyperparameters}
            for name in sorted(group.keys() & {*idle, "ns_eps"}):
                if _plain(group[name]) != _plain(self.defaults[name]):
                    beside = " and its own eps" if name == "ns_eps" and group["use_muon"] else ""
                    raise ValueError(
                        f"{name} has no effect in a group with use_muon={group['use_muon']}{beside}; drop it"
                    )
            group[RULE_KEY] = own
        super()._append_group(group)
        _read_lists(group)
        del group["ns_eps"]  # which a script might edit in vain


@functools.cache
def _follow_cycled_momentum() -> None:
    """These schedulers write the momentum to `betas` in all groups, if the optimizer's defaults have that key."""

    def get_lr(run: Callable[[], Any], self: Any) -> Any:
        rates = run()
        for group in self.optimizer.param_groups if self.cycle_momentum and self.use_beta1 else ():
            if group.get(RULE_KEY) == "muon":
                group["momentum"] = group["betas"][0]
        return rates

    for scheduler in (CyclicLR, OneCycleLR):
        patches.wrap(scheduler, "get_lr", get_lr)


def _read_lists(group: dict[str, Any]) -> None:
    """These shape the work of a step, so the host must be able to read them."""
    group.update({name: _plain(group[name]) for name in ("ns_coefficients", "ns_steps", "row_splits")})
    if isinstance(splits := group["row_splits"], tuple):  # text such as "[16, 8]" is read as floats
        group["row_splits"] = tuple(int(each) if type(each) is float and each.is_integer() else each for each in splits)


def _plain(value: Any) -> Any:
    """Python's numbers and tuples, for those of a configuration file, of numpy or of torch."""
    value = read_numbers(value.tolist() if hasattr(value, "tolist") else value)
    return tuple(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
