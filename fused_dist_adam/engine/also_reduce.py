"""What happens to the parameters of `also_reduce` at construction: they are validated, compared and made equal."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

from torch import Tensor

from .._platform import fsdp
from ..comm.groups import GroupArguments
from ..domain import Domain
from ..runtime.whole import describe_companions
from . import validate


def listed(
    given: Iterable[Tensor | tuple[str, Tensor]], own: Iterable[Tensor], grad_mode: str, averages: bool
) -> list[Tensor]:
    """Like an optimizer's own parameters, they may come with names."""
    if isinstance(given, Tensor | set | frozenset | dict | str) or not isinstance(given, Iterable):
        raise TypeError(
            f"also_reduce takes another optimizer's parameters in one order on all ranks, not a "
            f"{type(given).__name__}; pass a list"
        )
    params = [item[1] if isinstance(item, tuple) and len(item) == 2 else item for item in given]
    ours = set(map(id, own))
    for index, param in enumerate(params):
        if not isinstance(param, Tensor) or not param.is_leaf:
            raise TypeError(f"also_reduce[{index}] is a {type(param).__name__} that is no parameter; list parameters")
        if id(param) in ours:
            raise ValueError(
                f"also_reduce[{index}] is one of this optimizer's own parameters; list only those of the other one"
            )
    if params and (sharded := fsdp.sharded_ids() | fsdp.gathered_ids()) and not sharded.isdisjoint(map(id, params)):
        raise ValueError(
            "also_reduce lists a parameter that fully_shard has sharded, and FSDP2 already averages its gradient; "
            "leave it out"
        )
    if params and grad_mode == "external":
        raise ValueError(
            'also_reduce has this optimizer reduce gradients, which grad_mode="external" forbids; drop one'
        )
    if params and not averages:
        raise ValueError("also_reduce averages gradients, but average_grad_sync=False asks for sums; drop one")
    return list({id(param): param for param in params}.values())


def check(domain: Domain, params: Sequence[Tensor]) -> None:
    """It is collective, also on a rank that has listed nothing."""
    topology = domain.topology
    try:
        infos = describe_companions(params)
        validate.check_distributable(infos, domain.device, topology)
        facts, error = [(info.shape, info.dtype, info.order) for info in infos], ""
    except ValueError as found:
        facts, error = [], str(found)
    reports = topology.gather_objects((hashlib.sha256(repr(facts).encode()).digest(), len(facts), error))
    for rank, (_, _, message) in enumerate(reports):
        if message:
            raise ValueError(f"in also_reduce, on rank {rank} of the group: {message}")
    for rank, (digest, count, _) in enumerate(reports):
        if digest != reports[0][0]:
            raise ValueError(
                f"the data-parallel ranks differ in also_reduce: the first lists {reports[0][1]} parameters, and rank "
                f"{rank} of the group {count}, or they differ in shape or dtype. List the same ones in the same order"
            )


def check_is_alone(arguments: GroupArguments) -> None:
    """For an optimizer that reduces nothing."""
    if arguments.participants().is_distributed:
        raise RuntimeError(
            "also_reduce cannot work, since this optimizer reduces no gradients itself, as under fully_shard. Drop it, "
            "and have those parameters reduced as the others are"
        )


def broadcast(domain: Domain, params: Sequence[Tensor]) -> None:
    """Averaged gradients keep weights equal only if they start equal."""
    validate.broadcast_weights(domain.topology, describe_companions(params))
