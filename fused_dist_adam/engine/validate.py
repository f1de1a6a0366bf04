"""What happens to new parameters, and to those of `also_reduce`: they are validated, compared, and made equal."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._platform import fsdp, torch_private
from ..comm import mesh
from ..comm.groups import GroupArguments
from ..comm.topology import Topology
from ..options import Options
from ..rules import rule_of
from ..runtime.whole import describe_companions
from ..state.param_info import ParamInfo, check_disjoint

_T = TypeVar("_T")


def new_infos(
    groups: Sequence[Mapping[str, Any]], first_group: int, existing: Sequence[ParamInfo], options: Options
) -> list[ParamInfo]:
    """Validate the groups from `first_group` on, and return the facts of each of their parameters."""
    infos: list[ParamInfo] = []
    seen, gathered = {id(info.param) for info in existing}, fsdp.gathered_ids()
    for index, group in enumerate(groups[first_group:], first_group):
        rule_of(group).validate(group, options)
        for param, name in zip(group["params"], group.get("param_names") or itertools.repeat(None), strict=False):
            infos.append(ParamInfo(len(existing) + len(infos), index, name, param, options, rule_of(group)))
            if id(param) in seen:
                raise ValueError(f"{infos[-1].label} was passed twice, and would be updated twice; pass it once")
            if id(param) in gathered:  # torch's optimizers accept such a copy, and then train nothing
                raise ValueError(
                    f"{infos[-1].label} is the whole copy that FSDP2 keeps after a forward, and not the sharded "
                    "parameter that gets the gradient. Build the optimizer before the first forward, or call "
                    "model.reshard() first"
                )
            rule_of(group).check_parameter(infos[-1], group)
            seen.add(id(param))
    check_disjoint([*existing, *infos])
    return infos


def check_distributable(infos: Sequence[ParamInfo], everyone: Topology) -> None:
    sharded = fsdp.sharded_ids()
    for info in infos:
        if id(info.param) in sharded:  # it would move into a bucket, where FSDP2 would not see the updates
            raise ValueError(
                f"fully_shard has sharded {info.label}, but this optimizer shards its parameters itself. Build a new "
                "one, and pass that parameter to its constructor"
            )
        if info.device != everyone.device:
            raise ValueError(
                f"{info.label} is on {info.device} and the first parameter on {everyone.device}, but a rank shards "
                "over one device; build an optimizer for each"
            )


def check_ranks_agree(
    everyone: Topology,
    options: Options,
    groups: Sequence[Mapping[str, Any]],
    infos: Sequence[ParamInfo],
    holders: Mapping[int, str],
) -> None:
    """`holders` describes, by row, who holds the parameters that not all ranks do."""
    facts = {f"option {name}": repr(value) for name, value in dataclasses.asdict(options).items()}
    facts["number of parameters"] = str(len(infos))
    for at, group in enumerate(groups):
        facts |= {f"{name} of group {at}": _text(group[name]) for name in rule_of(group).hyperparameters}
    facts |= {f"who holds parameter {info.row}": holders.get(info.row, "all ranks") for info in infos}
    facts |= {f"parameter {info.row}": info.describe(info.row in holders) for info in infos}
    digests = everyone.gather_objects(digest(facts))
    other = next((rank for rank, theirs in enumerate(digests) if theirs != digests[0]), None)
    if other is None:
        return
    both = everyone.gather_objects(facts if everyone.rank in (0, other) else {})
    key = next(key for key in both[0] | both[other] if both[0].get(key) != both[other].get(key))
    name = next((f" ({info.name})" for info in infos if info.name and key.endswith(f"parameter {info.row}")), "")
    raise ValueError(
        f"the data-parallel ranks differ in {key}{name}: the first has {both[0].get(key)}, and rank {other} of the "
        f"group has {both[other].get(key)}. Build the same model and optimizer on all of them. If ranks hold different "
        "parts of a model, pass the ranks that hold the same as process_group, to the constructor or in a group"
    )


def check_rest_agrees(
    everyone: Topology, facts: Sequence[tuple[str, object]], companions: Mapping[str, Tensor]
) -> None:
    """`facts` describe the model's other tensors, by name. It is collective."""
    with everyone.raising_together():
        for name, param in companions.items():
            if describe_companions([param])[0].device != everyone.device:
                raise ValueError(
                    f"{name} is on {param.device}, so this optimizer cannot average its gradient with those on "
                    f"{everyone.device}. Freeze it, give it to a second optimizer of this package that is built first, "
                    "or list the parameters that are to be averaged in also_reduce"
                )
    kinds = [(fact, name in companions and companions[name].requires_grad) for name, fact in facts]
    if len(distinct(everyone, kinds)) > 1:
        first, other, *_ = distinct(everyone, [(name, *kind) for (name, _), kind in zip(facts, kinds, strict=True)])
        pairs = itertools.zip_longest(first, other, fillvalue=("nothing",))
        one, another = next(pair for pair in pairs if pair[0][1:] != pair[1][1:])
        raise ValueError(
            f"the ranks' models differ outside the optimizer: one has {one} where another has {another}, as name, "
            "shapes and whether it is trained. Build the same model on all ranks, or name the part that is the same as "
            "model=. Put tensors that are a rank's own on DDP's ignore list; for buffers, pass broadcast_buffers=False"
        )


def check_same_roots(everyone: Topology, roots: Sequence[nn.Module]) -> None:
    """These broadcast their buffers when they are called, so a rank that calls another would hang. It is collective."""
    if len(found := distinct(everyone, [type(root).__name__ for root in roots])) > 1:
        raise ValueError(
            f"the outermost modules around the parameters are {found[0]} on one rank and {found[1]} on another, so the "
            "ranks would broadcast buffers at different times. Pass the module that all ranks call as model="
        )


def distinct(everyone: Topology, value: _T) -> list[_T]:
    """The ranks' different values. If all have the same, only its digest travels."""
    digests = everyone.gather_objects(digest(value))
    if len(set(digests)) == 1:
        return [value]
    is_first = digests.index(digests[everyone.rank]) == everyone.rank
    return [each for boxed in everyone.gather_objects([value] if is_first else []) for each in boxed]


def can_carry(everyone: Topology, device: torch.device) -> bool:
    return all(torch_private.backend_for(group, device) is not None for group in everyone.groups)


def _text(value: object) -> str:
    if isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.numel() > 1):
        return str([_text(item) for item in value])
    return str(float(value) if isinstance(value, Tensor | int | float) else value)


def digest(facts: object) -> str:
    """A short stand-in for plain values, which ranks compare instead of sending them all."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def listed_companions(
    given: Iterable[Tensor | tuple[str, Tensor]] | None, own: Iterable[Tensor], grad_mode: str, averages: bool
) -> list[Tensor] | None:
    """The parameters of `also_reduce`. Like an optimizer's own, they may come with names."""
    if given is None:
        return None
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


def check_companions(topology: Topology, ranks: Sequence[int], params: Sequence[Tensor]) -> None:
    """It is collective, also on a rank that has listed nothing."""
    try:
        infos = describe_companions(params)
        check_distributable(infos, topology)
        for info in (info for info in infos if info.is_dtensor):
            mesh.check_placements(info.param, info.label, set(ranks))
        facts, error = [(info.shape, info.dtype, info.order) for info in infos], ""
    except ValueError as found:
        facts, error = [], str(found)
    reports = topology.gather_objects((digest(facts), len(facts), error))
    for rank, (_, _, message) in enumerate(reports):
        if message:
            raise ValueError(f"in also_reduce, on rank {rank} of the group: {message}")
    for rank, (theirs, count, _) in enumerate(reports):
        if theirs != reports[0][0]:
            raise ValueError(
                f"the data-parallel ranks differ in also_reduce: the first lists {reports[0][1]} parameters, and rank "
                f"{rank} of the group {count}, or they differ in shape or dtype. List the same ones in the same order"
            )


def check_is_alone(arguments: GroupArguments) -> None:
    """Refuse `also_reduce` in a job of several ranks. It is called for an optimizer that reduces nothing."""
    if arguments.participants().is_distributed:
        raise RuntimeError(
            "also_reduce cannot work, since this optimizer reduces no gradients itself, as under fully_shard. Drop it, "
            "and have those parameters reduced as the others are"
        )
