"""Parameters that FSDP2's `fully_shard` has already sharded.

Note [Pre-sharded parameters]
-----------------------------
FSDP2 reduces the gradients and gathers the weights itself, and reads each rank's shard from memory of its own. So the
engine is that of a single process, whose parameters are the local shards: it has no bucket, no hook and no group, and
Adam's `step()` sends nothing. Only norms, checkpoints and Muon's matrices concern other ranks, and they use the groups
of the parameters' own meshes. Any other parameter of the same optimizer is updated from its `.grad` as it stands, as
torch's AdamW does. If that could let the ranks drift apart, the script has to ask for it with `grad_mode="external"`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._platform import fsdp
from ..comm import mesh
from ..comm.groups import GroupArguments
from ..options import Options
from ..state.param_info import ParamInfo

# The options that concern only the state and the update. Any other must have its default.
_APPLICABLE = {"dtype", "store_params", "store_param_remainders", "with_scaled_states", "low_bit", "backend"}
_APPLICABLE |= {"capturable", "offload_state", "sharded_checkpoints", "checkpoint_timeout"}
_INSTEAD = {
    "distributed_size": "the mesh that fully_shard() gets sets the groups",
    "grad_sync_dtype": "use MixedPrecisionPolicy(reduce_dtype=...)",
    "param_sync_dtype": "use MixedPrecisionPolicy(param_dtype=...)",
    "average_grad_sync": "use the model's set_gradient_divide_factor()",
}


def among(groups: Iterable[Mapping[str, Any]]) -> list[Tensor]:
    """The parameters of `groups` that FSDP2 has sharded."""
    sharded = fsdp.sharded_ids()
    return [param for group in groups for param in group["params"] if id(param) in sharded] if sharded else []


def check_arguments(options: Options, arguments: GroupArguments) -> None:
    refused = dict.fromkeys(arguments.given, _INSTEAD["distributed_size"])
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if (
            field.name not in _APPLICABLE
            and value != field.default
            and (field.name, value) != ("grad_mode", "external")
        ):
            refused[f"{field.name}={value!r}"] = _INSTEAD.get(field.name, "")
    for name, instead in refused.items():
        raise ValueError(
            f"{name} does not apply to parameters that fully_shard has sharded, since FSDP2 reduces their gradients "
            f"and gathers their weights. Drop it{instead and '; '}{instead}"
        )


def admit(infos: Sequence[ParamInfo]) -> None:
    """Adapt the facts of FSDP2's shards. Call this before they are placed."""
    for info in infos:
        if info.is_dtensor:
            info.may_widen = False  # FSDP2 assigns gradients in the weight's own dtype
            start = mesh.origin(info.param) or ()  # so that the shards do not all round with the same noise
            info.first_index = sum(at * stride for at, stride in zip(start, info.param.stride(), strict=False))


def unreduced(infos: Sequence[ParamInfo], options: Options) -> list[ParamInfo]:
    """Those of which several ranks hold a copy, and whose gradients nobody is known to average.

    A DTensor whose mesh has all of FSDP2's ranks is not among them: its gradient's placements say how to sum it.
    """
    if options.grad_mode == "external":
        return []
    sharded = fsdp.sharded_ids()
    groups = mesh.all_groups(info.param for info in infos if id(info.param) in sharded)
    others = (info for info in infos if id(info.param) not in sharded)
    return [info for info in others if not all(info.is_dtensor and mesh.spans(info.param, each) for each in groups)]


def check_frozen(unreduced: Iterable[ParamInfo]) -> None:
    """Without FSDP2 this optimizer would average their gradients, so a script may expect that."""
    for info in unreduced:
        if info.param.requires_grad:
            raise ValueError(
                f"FSDP2 does not manage {info.label}, so neither it nor this optimizer averages that gradient, and "
                "the ranks would drift apart. Shard it with fully_shard, or freeze it. If the script averages the "
                'gradient itself, or each rank is meant to train its own copy, pass grad_mode="external"'
            )
