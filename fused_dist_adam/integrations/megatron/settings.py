"""Megatron's settings: those that we refuse, and the translation of the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.grad_scaler import ConstantGradScaler, DynamicGradScaler, MegatronGradScaler

_QUANTIZED = "the kernels cannot write quantized weights (FP8 compute on 16-bit weights works)"
_SHARDED = "FSDP has already sharded the weights"
_REFUSED = {
    "fp8_param_gather": _QUANTIZED,
    "fp4_param_gather": _QUANTIZED,
    "fp8_param": _QUANTIZED,
    "fp4_param": _QUANTIZED,
    "reuse_grad_buf_for_mxfp8_param_ag": _QUANTIZED,
    "use_megatron_fsdp": _SHARDED,
    "use_custom_fsdp": _SHARDED,
    "optimizer_cpu_offload": "the state stays on the weights' device",
    "chunked_optimizer_state_offload": "the state stays on the weights' device",
    "use_layer_wise_distributed_optimizer": "shards cut through layers",
    "optimizer_cuda_graph": "step() reads the gradient norm on the host",
}
_REFUSED_UNLESS_NONE = {
    "embedding_min_norm": "shards cut through the embedding's rows",
    "dsa_indexer_clip_grad": "the indexer is clipped together with the other parameters",
}


def check_settings(config: OptimizerConfig, chunks: Sequence[Any], distributed_size: object, low_bit: object) -> None:
    if not isinstance(config, OptimizerConfig):
        raise TypeError(f"config is a {type(config).__name__}; pass Megatron's OptimizerConfig first, then the chunks")
    if not isinstance(chunks, Sequence) or not chunks:
        raise TypeError("model_chunks must be a list of this rank's model chunks; for one model, pass [model]")
    if distributed_size is not None and (type(distributed_size) is not int or distributed_size < 1):
        raise ValueError(f"distributed_size={distributed_size!r} must be a positive integer")
    if config.optimizer != "adam":
        raise ValueError(f"optimizer={config.optimizer!r} is not Adam; use Megatron's own get_megatron_optimizer")
    if config.lr is None:
        raise ValueError("OptimizerConfig.lr is None; set the learning rate")
    if config.main_params_dtype != torch.float32:
        raise ValueError(f"main_params_dtype={config.main_params_dtype} is not supported; master weights are fp32")
    if config.exp_avg_dtype != config.exp_avg_sq_dtype or config.exp_avg_dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(
            f"exp_avg_dtype={config.exp_avg_dtype} with exp_avg_sq_dtype={config.exp_avg_sq_dtype} is not supported; "
            "set both to torch.float32 or both to torch.bfloat16"
        )
    if type(low_bit) is not bool:
        raise ValueError(f"low_bit={low_bit!r} must be True or False")
    if low_bit and config.exp_avg_dtype != torch.float32:
        raise ValueError(
            f"exp_avg_dtype={config.exp_avg_dtype} and low_bit=True each choose a format for the moments; drop one"
        )
    _refuse_flags(config)
    for name, reason in _REFUSED_UNLESS_NONE.items():
        if (value := getattr(config, name, None)) is not None:
            raise ValueError(f"{name}={value} is not supported: {reason}. Unset it, or use Megatron's own optimizer")
    for chunk in chunks:
        _check_chunk(config, chunk)


def adam_arguments(config: OptimizerConfig) -> dict[str, Any]:
    return {
        "lr": config.lr,
        "betas": (config.adam_beta1, config.adam_beta2),
        "eps": config.adam_eps,
        "weight_decay": config.weight_decay,
        "adam_w_mode": config.decoupled_weight_decay,
        "dtype": config.exp_avg_dtype,
        "store_param_remainders": None if config.store_param_remainders else False,
    }


def new_grad_scaler(config: OptimizerConfig) -> MegatronGradScaler | None:
    if config.loss_scale and (config.fp16 or config.bf16 or config.use_distributed_optimizer):
        return ConstantGradScaler(config.loss_scale)
    if not config.fp16:
        return None
    return DynamicGradScaler(
        config.initial_loss_scale, config.min_loss_scale, 2.0, 0.5, config.loss_scale_window, config.hysteresis
    )


def _refuse_flags(settings: object) -> None:
    for name, reason in _REFUSED.items():
        if getattr(settings, name, False):
            raise ValueError(f"{name}=True is not supported: {reason}. Turn it off, or use Megatron's own optimizer")


def _check_chunk(config: OptimizerConfig, chunk: Any) -> None:
    _refuse_flags(getattr(chunk, "ddp_config", None))
    _refuse_flags(getattr(chunk, "config", None))
    if not isinstance(chunk, DistributedDataParallel):
        raise TypeError(
            f"a model chunk is a {type(chunk).__module__}.{type(chunk).__name__}; wrap each in "
            "megatron.core.distributed.DistributedDataParallel, whose gradient buffers the optimizer reads"
        )
    distributed = chunk.ddp_config.use_distributed_optimizer
    if config.use_distributed_optimizer != distributed:
        raise ValueError(
            f"use_distributed_optimizer is {config.use_distributed_optimizer} in the OptimizerConfig but "
            f"{distributed} in the DistributedDataParallelConfig; set it alike in both"
        )
    if not distributed and (chunk.ddp_config.overlap_param_gather or config.overlap_param_gather_with_optimizer_step):
        raise ValueError("overlap_param_gather needs use_distributed_optimizer; turn that on, or the overlap off")
    if config.overlap_param_gather_with_optimizer_step and not chunk.ddp_config.overlap_param_gather:
        raise ValueError(
            "overlap_param_gather_with_optimizer_step needs overlap_param_gather in the DistributedDataParallelConfig"
        )
    if any(getattr(chunk.config, f"{kind}gtp_weight_remat_size", 1) > 1 for kind in ("", "expert_")):
        raise ValueError("gtp_weight_remat_size above 1 is not supported; use Megatron's own optimizer")
    for name, param in chunk.named_parameters():
        if not param.requires_grad:
            continue
        if type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ValueError(
                f"parameter {name!r} is a {type(param).__name__}, whose memory a kernel cannot update. FP8 and FP4 "
                "parameters are not supported; keep the weights in bf16, or use Megatron's own optimizer"
            )
        if param not in chunk.param_to_bucket_group:
            raise ValueError(f"parameter {name!r} has no gradient buffer; add or unfreeze it before wrapping in DDP")
