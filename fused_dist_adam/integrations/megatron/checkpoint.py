"""The state in Megatron's fully reshardable format.

Megatron chains up to three optimizers: the first chunk's if its gather overlaps the step, the other dense parameters',
and the experts'. Its checkpoints number them, so we file our groups and keys under the same *links*.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer, OptimizerConfig
from megatron.core.optimizer.grad_scaler import DynamicGradScaler
from torch import Tensor

from ...checkpoint.schema import MARKS
from ...checkpoint.values import check_sign
from ...comm.topology import Topology
from ...options import KERNEL_CHOICES, Options
from ...rules import RULES
from .boxes import Boxes
from .local import STATE_KEYS, LocalAdam
from .settings import new_grad_scaler
from .shards import Owned, Shards, is_expert

LEGACY_CHECKPOINTS = "the sharded state needs dist_checkpointing; use --ckpt-format torch_dist"
_IDENTITY = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")
_NOT_SETTINGS = ("params", "param_names", "step", "amsgrad", *KERNEL_CHOICES, *MARKS)
_SCHEDULED = ("lr", "weight_decay")
_OURS = "fused_dist_adam_format"


class CheckpointedOptimizer(MegatronOptimizer):
    """The half of Megatron's interface that saves and loads. optimizer.py adds the step."""

    optimizer: LocalAdam

    def __init__(self, adam: LocalAdam, config: OptimizerConfig, shards: Shards, ranks: Topology) -> None:
        super().__init__(adam, config)
        self.grad_scaler = new_grad_scaler(config)
        self._steps = 0  # for a rank without fragments; Megatron gives every parameter a gradient in every step
        self._shards = shards
        self._ranks = ranks
        self._first_chunk_apart = config.overlap_param_gather_with_optimizer_step
        with_experts = any(group["is_expert_parallel"] for group in adam.param_groups)
        self._links = [False] * (1 + self._first_chunk_apart) + [True] * with_experts  # whether each holds experts

    def state_dict(self) -> dict[Any, Any]:
        """This rank's part, which only a rank with the same shards can load."""
        return self._assemble({part.label: self.optimizer.read(part) for part in self._shards.owned})

    def sharded_state_dict(
        self, model_sharded_state_dict: Any, is_loading: bool = False, metadata: Mapping[str, Any] | None = None
    ) -> dict[Any, Any]:
        metadata = metadata or {}
        kind = metadata.get("distrib_optim_sharding_type", "fully_reshardable")
        if kind == "fsdp_dtensor":
            raise ValueError("distrib_optim_sharding_type='fsdp_dtensor' is not supported; use 'fully_reshardable'")
        reshardable = kind in DistributedOptimizer.checkpoint_fully_reshardable_formats
        numbered = len(self._links) > 1 and not (reshardable and metadata.get("chained_optim_avoid_prefix"))
        entries = _entries_by_parameter(model_sharded_state_dict)
        for param, name in self._shards.names.items():  # all of them, so that the data-parallel ranks raise alike
            if id(param) not in entries:
                raise ValueError(
                    f"parameter {name!r} is not in model_sharded_state_dict; pass the sharded_state_dict() of every "
                    "chunk, built with keep_vars=True"
                )
        fragments = {}
        for part in self._shards.owned:
            boxes = Boxes(entries[id(part.param)], part.start, part.stop, part.replica)
            prefix = f"chained_{self._link(part)}." if numbered else ""
            # A load goes through host memory, so that the state stays whole if it fails.
            state = {key: _empty(part) for key in STATE_KEYS} if is_loading else self.optimizer.read(part)
            fragments[part.label] = {
                key: boxes.factory(f"{prefix}optimizer.state.{key}.", flat, key == "param" and flat is not part.weight)
                for key, flat in state.items()
            }
        return self._assemble(fragments)

    def load_state_dict(self, state_dict: Mapping[Any, Any]) -> None:
        with self._ranks.raising_together():
            links, fragments = _saved_links(state_dict)
            saved_groups = [group for link in links for group in link["optimizer"]["param_groups"]]
            settings = _saved_settings(self.optimizer.param_groups, saved_groups)
            steps = _step_count(saved_groups)
            for part in self._shards.owned:
                _check_fragment(part, fragments)
            if _OURS not in links[0]:
                _check_is_not_shifted(self._shards.owned, fragments)
        for group, values in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(values)
        if isinstance(self.grad_scaler, DynamicGradScaler) and links[0].get("grad_scaler"):
            self.grad_scaler.load_state_dict(copy.deepcopy(links[0]["grad_scaler"]))
        self._steps = steps
        self._shards.finish_gather()
        for part in self._shards.owned:
            self.optimizer.write(part, fragments[part.label], steps)
        self._shards.gather()  # as in Megatron, the master weights win over the model's

    def reload_model_params(self, state_dict: Mapping[str, Any] | None = None) -> None:
        """Start the master weights afresh: from the model, or from a state dict of it in higher precision."""
        sources = None if state_dict is None else self._saved_weights(state_dict)
        self._shards.finish_gather()
        for part in self._shards.owned:
            whole = part.param.data if sources is None else sources[part.name]
            self.optimizer.write_master(part, whole.reshape(-1)[part.start : part.stop])
        if sources is not None:
            self._shards.gather()

    def save_parameter_state(self, filename: str) -> NoReturn:
        raise ValueError(LEGACY_CHECKPOINTS)

    def load_parameter_state(self, filename: str, *, update_legacy_format: bool = False) -> NoReturn:
        raise ValueError(LEGACY_CHECKPOINTS)

    def _assemble(self, fragments: Mapping[str, Any]) -> dict[Any, Any]:
        links: list[dict[str, Any]] = []
        owned, scaler = self._shards.owned, self.grad_scaler
        steps = self.optimizer.steps_of(owned[0]) if owned else self._steps
        for expert in self._links:
            groups = [group for group in self.optimizer.param_groups if group["is_expert_parallel"] == expert]
            links.append(
                {
                    "optimizer": {"param_groups": [{**_settings(group), "step": steps} for group in groups]},
                    "param_state_sharding_type": "fully_reshardable",
                    _OURS: 1,
                    **({} if scaler is None else {"grad_scaler": scaler.state_dict()}),
                }
            )
        if fragments:
            links[0]["param_state"] = fragments
        return links[0] if len(links) == 1 else dict(enumerate(links))

    def _link(self, part: Owned) -> int:
        return len(self._links) - 1 if is_expert(part.param) else int(self._first_chunk_apart and part.chunk > 0)

    def _saved_weights(self, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        found = {}
        for param, name in self._shards.names.items():
            chunk, bare = name.split(".", 1)
            holder = next((saved[key] for key in (f"model{chunk}", f"model_{chunk}", "model") if key in saved), saved)
            value = next(
                (holder[key] for key in (bare, f"module.{bare}", f"module.module.{bare}") if key in holder), None
            )
            if not isinstance(value, Tensor) or value.shape != param.shape:
                raise ValueError(f"state_dict has no tensor {bare!r} of shape {list(param.shape)} for chunk {chunk}")
            found[name] = value
        return found


def _empty(part: Owned) -> Tensor:
    return torch.empty(part.stop - part.start, dtype=torch.float32, device="cpu")


def _entries_by_parameter(model: Any) -> dict[int, Any]:
    entries = [item for item in nested_values(model) if isinstance(item, ShardedTensor | ShardedTensorFactory)]
    # A tied weight may appear twice. The last entry stays, and it should be one that gets written.
    return {id(entry.data): entry for entry in sorted(entries, key=lambda entry: is_main_replica(entry.replica_id))}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key not in _NOT_SETTINGS}


def _saved_links(saved: object) -> tuple[list[Mapping[str, Any]], dict[str, Any]]:
    """The links as the checkpoint numbers them, and the fragments, which lie where this run's first link would."""
    places: list[Any] = list(saved) if isinstance(saved, list) else [saved]
    if isinstance(saved, Mapping):
        places += [saved[key] for key in sorted(key for key in saved if isinstance(key, int))]
    places = [place for place in places if isinstance(place, Mapping)]
    links = [place for place in places if "param_state_sharding_type" in place]
    if not links:
        raise ValueError(
            "this is not the state of a sharded optimizer. Load what dist_checkpointing.load returned for "
            "sharded_state_dict(..., is_loading=True), from our checkpoint or a fully reshardable one of Megatron's"
        )
    return links, {label: state for place in places for label, state in (place.get("param_state") or {}).items()}


def _saved_settings(groups: Sequence[Mapping[str, Any]], saved: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The saved settings of each group. Groups that differ here must have differed in the checkpoint."""
    found = [_matching(group, saved) for group in groups]
    for (one, its), (other, others) in itertools.combinations(zip(groups, found, strict=True), 2):
        if _fixed(its) == _fixed(others) and _fixed(one) != _fixed(other):
            raise _unmatched(f"one parameter group for both {_fixed(one)} and {_fixed(other)}")
    return found


def _matching(group: Mapping[str, Any], saved_groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Groups with their own learning rates can share Megatron's identifying keys, so the other settings decide."""

    def identity(of: Mapping[str, Any]) -> dict[str, Any]:
        return {key: of.get(key, of.get(f"pre_{key}")) for key in _IDENTITY}

    def likeness(other: Mapping[str, Any]) -> tuple[bool, int]:
        # A resumed run may bring new rates, but the groups that follow the default one stay the same.
        same_schedule = other.get("default_config") == group.get("default_config")
        return same_schedule, sum(key in other and other[key] == value for key, value in _fixed(group).items())

    candidates = [other for other in saved_groups if identity(other) == identity(group)]
    if not candidates:
        raise _unmatched(f"no parameter group with {identity(group)}")
    most = max(map(likeness, candidates))
    best = [other for other in candidates if likeness(other) == most]
    if any(_fixed(other) != _fixed(best[0]) for other in best):
        raise _unmatched(f"several parameter groups that are equally like {_fixed(group)}")
    settings = _settings(max(best, key=lambda other: sum(other.get(key) == group[key] for key in _SCHEDULED)))
    RULES["adam"].validate({**group, **settings}, Options())
    return settings


def _fixed(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _settings(group).items() if key not in _SCHEDULED}


def _unmatched(what: str) -> ValueError:
    return ValueError(
        f"the checkpoint has {what}; build the optimizer with the config_overrides, decoupled_lr and expert "
        "parallelism that saved it, or load the model alone"
    )


def _step_count(saved_groups: Sequence[Mapping[str, Any]]) -> int:
    counts = {int(group["step"]) for group in saved_groups if group.get("step") is not None}
    if len(counts) > 1:
        raise ValueError(f"the checkpoint's groups have different step counts, {sorted(counts)}")
    return counts.pop() if counts else 0  # Transformer Engine writes none before its first step


def _check_fragment(part: Owned, fragments: Mapping[str, Any]) -> None:
    state = fragments.get(part.label, {})
    if not all(isinstance(state.get(key), Tensor) and state[key].shape == part.weight.shape for key in STATE_KEYS):
        raise ValueError(
            f"the state holds nothing for this rank's fragment {part.label}. A state_dict() fits only the rank and "
            "the layout that saved it; to change them, use sharded_state_dict with dist_checkpointing"
        )
    check_sign(RULES["adam"], "exp_avg_sq", f"the checkpoint's 'exp_avg_sq' of {part.label}", [state["exp_avg_sq"]])


def _check_is_not_shifted(owned: Sequence[Owned], fragments: Mapping[str, Any]) -> None:
    """Only the model's weights can show that damage, so with Megatron's own checkpoints they must be loaded first."""
    for part in owned:
        master = fragments[part.label]["param"].to(part.weight.device, torch.float32)
        if not torch.allclose(master, part.weight.float(), rtol=2**-7, atol=1e-6):
            raise ValueError(
                f"the checkpoint's master weights of {part.name!r} differ from the model's. Load the model before the "
                "optimizer. If you did, the optimizer state is damaged: megatron-core 0.16 shifts fully reshardable "
                "state when DDP has several buckets. Then load the model alone (--no-load-optim), or use a checkpoint "
                "that was saved without overlap_grad_reduce"
            )
