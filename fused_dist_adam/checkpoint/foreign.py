"""State dicts of bitsandbytes' and torchao's Adam, whose moments those libraries decode, and of DeepSpeed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._platform import fsdp, torch_private
from ..state.param_info import ParamInfo
from . import tensor_parallel
from .whole import untouched_zeros

CONVERT_DEEPSPEED = (
    "Convert the folder with `python -m deepspeed.checkpoint.ds_to_universal --inject_missing_state --input_folder "
    "FOLDER/global_stepN --output_folder FOLDER/global_stepN_universal`"
)
_DEEPSPEED_KEYS = ("ds_version", "zero_stage")
_BNB_NESTED = "__bnb_optimizer_quant_state__"  # newer releases keep an entry's tensors under this key
_BNB_BLOCKS = (256, 2048)  # elements; the second before release 0.44


def refuse_deepspeed(saved: Mapping[str, Any], parameters: int) -> None:
    """Each of a ZeRO folder's files has one rank's flat parts, around a state dict with one tensor for each group."""
    state, groups = saved.get("state"), saved.get("param_groups")
    entries = list(state.values()) if isinstance(state, Mapping) and isinstance(groups, list) else []
    moments = [entry.get("exp_avg") if isinstance(entry, Mapping) else None for entry in entries]
    is_flat = all(isinstance(moment, Tensor) and moment.ndim == 1 for moment in moments)
    is_inner = is_flat and 0 < len(moments) == len(groups or ()) < parameters
    is_inner = is_inner and all(isinstance(each, Mapping) and len(each.get("params", ())) == 1 for each in groups or ())
    if is_inner or any(key in saved for key in _DEEPSPEED_KEYS):
        raise ValueError(
            f"this is {'the state of another model, or ' * is_inner}one rank's part of a DeepSpeed ZeRO checkpoint. "
            f"{CONVERT_DEEPSPEED}, and load what fused_dist_adam.integrations.deepspeed.read_state_dict() makes of it"
        )


def implied_settings(entry: Mapping[str, Any]) -> dict[str, Any]:
    """bitsandbytes decouples weight decay even in its `Adam`, and its groups do not say so."""
    return {"decoupled_weight_decay": True} if _is_bitsandbytes(entry) else {}


def _is_bitsandbytes(entry: Mapping[str, Any]) -> bool:
    return _BNB_NESTED in entry or "state1" in entry


def plain_entry(info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
    """A parameter's entry as torch's Adam would have saved it."""
    if _is_bitsandbytes(entry):
        return _from_bitsandbytes(info, entry | entry.get(_BNB_NESTED, {}))
    return {key: _from_torchao(info, value) for key, value in entry.items()}


def _from_torchao(info: ParamInfo, value: Any) -> Any:
    local: Any = torch_private.local_tensor(value) if isinstance(value, Tensor) else value
    if not type(local).__module__.startswith("torchao.optim"):
        return value
    decoded = local.dequantize().view(local.shape)
    return _own_part(info, decoded) if local is value else fsdp.spread_like(value, decoded)


def _from_bitsandbytes(info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
    # Lion and SGD have one moment, AdEMAMix stacks two in its first, and LAMB keeps the norm of its update.
    if "state2" not in entry or entry["state1"].shape != entry["state2"].shape or "unorm_vec" in entry:
        raise ValueError(f"the state of {info.label} is from an optimizer of bitsandbytes that is not Adam or AdamW")
    moments = {"exp_avg": _bnb_moment(info, entry, 1), "exp_avg_sq": _bnb_moment(info, entry, 2)}
    return {"step": entry.get("step")} | moments


def _bnb_moment(info: ParamInfo, entry: dict[str, Any], number: int) -> Tensor:
    stored, maxima = entry[f"state{number}"], entry.get(f"absmax{number}")
    if not stored.is_contiguous():
        raise ValueError(
            f"bitsandbytes' moments of {info.label} are not contiguous, and the order of their elements then depends "
            "on the device that trained them. To start them afresh, give that parameter an empty dict as its entry"
        )
    if stored.is_floating_point():
        return stored
    blocks = [size for size in _BNB_BLOCKS if maxima is not None and len(maxima) == -(-stored.numel() // size)]
    if not blocks:
        raise ValueError(f"bitsandbytes' 8-bit state of {info.label} is not in blocks of any of {_BNB_BLOCKS} elements")
    try:
        from bitsandbytes.functional import dequantize_blockwise
    except ImportError as error:
        raise ValueError("the checkpoint has 8-bit moments of bitsandbytes; install it, to decode them") from error
    decoded = dequantize_blockwise(stored.view(-1), absmax=maxima, code=entry[f"qmap{number}"], blocksize=blocks[0])
    return _own_part(info, decoded.view(stored.shape))


def _own_part(info: ParamInfo, whole: Tensor) -> Tensor:
    """A tensor like `whole` in which only this rank's elements take memory, or each rank would hold all moments."""
    if whole.shape != info.param.shape or not info.is_placed:
        return whole
    kept = untouched_zeros(whole.numel(), whole.dtype)
    if info.is_dtensor:
        kept = kept.view(whole.shape)
        tensor_parallel.local_part(info, kept).copy_(tensor_parallel.local_part(info, whole))
        return kept
    flat = info.flatten(whole)
    for fragment in info.fragments:
        kept[fragment.start : fragment.stop] = flat[fragment.start : fragment.stop]
    return info.unflatten(kept)
