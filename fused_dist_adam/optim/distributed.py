"""`DistributedFusedAdam`: the constructor's keywords, and the methods of Apex's class. base.py has all others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import Optimizer, ParamsT

from .._platform.torch_private import outside_dynamo
from ..migrations import pickles
from ..options import KERNEL_CHOICES, require_flag
from . import apex
from .apex import unscale_once
from .base import KEYWORDS, ShardedOptimizer

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class DistributedFusedAdam(ShardedOptimizer):
    """Adam whose state and gradients are sharded over data-parallel ranks.

    All ranks build it, with the same model and options, after `init_process_group` and after the model has its device
    and dtype. Each gets the first rank's weights. In one process it is a plain fused Adam.

    Positional arguments follow torch. If the third is a bool, it is Apex's `bias_correction`, and they follow Apex.
    Numbers and dtypes may also be text, as YAML gives them: `lr="3e-4"`, `dtype="bf16"`.

    Args:
        params: Parameters, named parameters or parameter groups, as for `torch.optim`. A group of experts names the
            ranks that hold the same ones as its `"process_group"`, and may have a `"distributed_size"`.
        lr: The learning rate, as a number or a tensor.
        betas: The decay rates of the first and second moments.
        eps: Added to the root of the second moment.
        weight_decay: Its kind is set by `adam_w_mode`.
        amsgrad: Divide by the largest second moment so far.
        adam_w_mode: Decoupled weight decay, as in AdamW. `False` adds it to the gradient.
        bias_correction: Correct the moments for having started at zero.
        maximize: Ascend the gradient.
        model: The module, or a list of modules, that holds the parameters. It may be wrapped by
            `DistributedDataParallel` or `torch.compile`. Default: search the process for it, and log the result.
        distributed_size: How many consecutive data-parallel ranks share one copy of the state. Default: all.
        process_group: The data-parallel ranks. Default: the whole job.
        distributed_process_group: The ranks that share one copy of the state, as a ready-made group.
        redundant_process_group: The ranks that hold the same shard as this one, as a ready-made group.
        device_mesh: Both groups, as the axes of a mesh, such as `("replicate", "shard")`.
        grad_mode: `"sharded"` keeps a part of each gradient and leaves a handle in `p.grad`; `"full"` all-reduces into
            ordinary tensors; `"external"` leaves the reduction to another party. `"auto"` is `"external"` under a
            `DistributedDataParallel` wrapper, and otherwise `"sharded"`. An explicit `"sharded"` takes over a wrapper's
            reduction, and frees its buckets.
        shard_accumulation: Overrule the `no_sync()` of a wrapper that was taken over. Each microbatch is then reduced,
            so that no whole gradient is held.
        also_reduce: Parameters of other optimizers. They get the first rank's weights, and whole gradients that are
            averaged over the ranks. Default: without a wrapper, all other parameters of the model.
        broadcast_buffers: Without a wrapper, keep the model's buffers equal to the first rank's.
        average_grad_sync: Take the mean of the ranks' gradients. `False` takes their sum.
        overlap_grad_sync: Reduce buckets while backward runs.
        overlap_param_sync: Gather the updated weights under the next forward. It needs `model` or `attach`.
        bucket_cap_mb: The size of a bucket of gradients on the wire, in MiB. The default depends on the device.
        pipeline_size: How many buckets may be in flight at once.
        dtype: The type of the moments.
        grad_sync_dtype: The type in which gradients travel. The default gives the results of fp32.
        param_sync_dtype: The type in which weights travel. A narrower one rounds them, and by default keeps a master.
        store_params: Keep an fp32 copy of 16-bit weights. `False` keeps no master weight.
        store_param_remainders: Keep the master of a bf16 weight as its low 16 bits, which is the default.
        with_scaled_states: Give 16-bit moments a scale factor for every 128 elements, so that they do not underflow.
        backend: The kernels: `"triton"`, `"cuda"`, `"cpu"` or `"torch"`. `"auto"` takes the fastest that works.
        static_graph: Promise that each backward uses the same parameters, so that the hosts need not compare notes.
        capturable: Allow `step()` in a CUDA graph. It implies `static_graph`.
        sharded_checkpoints: Make a bare `state_dict()` return this rank's part, for `torch.distributed.checkpoint`.
        checkpoint_timeout: How long a checkpoint call waits for the other ranks, as a `timedelta` or in seconds.
            Default: the process group's timeout.
        offload_state: Keep the moments and master weights in pinned host memory. Each step streams them through the
            device, and gives the same bits.
        device: For Apex's scripts. It must be the parameters' device.
        contiguous_param_buffer: For Apex's scripts. It has no effect, and warns.
        contiguous_grad_buffer: For Apex's scripts. It allows `grad_buffer_view`.
        nccl_ub: For Apex's scripts. It has no effect, and warns.
    """

    _clips_all = True
    _kernel_choices: Mapping[str, Any] = {}  # torch's `foreach` and the like, if a subclass takes them
    _offers_grad_buffer = False
    _grad_buffer: apex.GradBuffer | None = None

    @apex.accepting_apex_positions
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        maximize: bool = False,
        model: nn.Module | Sequence[nn.Module] | None = None,
        distributed_size: int | None = None,
        process_group: ProcessGroup | None = None,
        distributed_process_group: ProcessGroup | None = None,
        redundant_process_group: ProcessGroup | None = None,
        device_mesh: DeviceMesh | None = None,
        grad_mode: str = "auto",
        shard_accumulation: bool = False,
        also_reduce: Iterable[Tensor] | None = None,
        broadcast_buffers: bool = True,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float | None = None,
        pipeline_size: int = 2,
        dtype: torch.dtype | str = torch.float32,
        grad_sync_dtype: torch.dtype | str | None = None,
        param_sync_dtype: torch.dtype | str | None = None,
        store_params: bool | None = None,
        store_param_remainders: bool | None = None,
        with_scaled_states: bool = False,
        backend: str = "auto",
        static_graph: bool = False,
        capturable: bool = False,
        sharded_checkpoints: bool = False,
        checkpoint_timeout: timedelta | float | None = None,
        offload_state: bool = False,
        device: torch.device | str | int | None = None,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        nccl_ub: bool = False,
    ) -> None:
        given = dict(locals())
        defaults: dict[str, Any]
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        defaults |= {"maximize": maximize, "decoupled_weight_decay": adam_w_mode, "bias_correction": bias_correction}
        defaults |= {**KERNEL_CHOICES, "capturable": capturable, **self._kernel_choices}

        def set_up() -> None:
            Optimizer.__init__(self, params, defaults)
            require_flag("adam_w_mode", adam_w_mode, default=True)
            require_flag("bias_correction", bias_correction, default=True)
            apex.check_device(device, self.parameters())
            self._check_arguments()

        self._offers_grad_buffer = contiguous_grad_buffer
        self._construct(set_up, **{name: given[name] for name in KEYWORDS})
        apex.warn_of_arguments(self._engine.warnings, given)

    @outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None, **apex: Any) -> Any:
        """Update the weights. All ranks call it. Gradients stay as they are.

        Apex's `grad_scaler=` unscales first, and skips the step on overflow. It is not in the signature, since
        `GradScaler` would then pass itself, and warn that it does.
        """
        scaler = apex.pop("grad_scaler", None)
        if apex:
            raise TypeError(f"step() got an unexpected keyword argument {next(iter(apex))!r}")
        loss, found_inf = self._call(closure), vars(self).get("found_inf")
        if scaler is not None and scaler.is_enabled():
            self._synced_gradients()
            found_inf = unscale_once(scaler, self)
        self._step(found_inf)
        if self._grad_buffer is not None:
            self._grad_buffer.expect_writes()
        return loss

    @outside_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as in torch. `model.zero_grad()` works too."""
        super().zero_grad(set_to_none)
        if self._grad_buffer is not None:
            self._grad_buffer.zero()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as in torch. All ranks call it, and get the first rank's weights."""
        if isinstance(param_group, dict) and "adam_w_mode" in param_group:
            param_group["decoupled_weight_decay"] = param_group.pop("adam_w_mode")
        super().add_param_group(param_group)

    def init_params(
        self,
        params: Tensor | Iterable[Tensor] | None = None,
        dtype: torch.dtype | str | None = None,
        grad_sync_dtype: torch.dtype | str | None = None,
        param_sync_dtype: torch.dtype | str | None = None,
    ) -> None:
        """Give parameters their own dtypes, before training. The first call that names a parameter decides for it."""
        given = {"dtype": dtype, "grad_sync_dtype": grad_sync_dtype, "param_sync_dtype": param_sync_dtype}
        apex.set_dtypes(self._lifecycle, params, self._grad_buffer is not None, **given)

    def init_params_bucket(self, params: Tensor | Iterable[Tensor], **dtypes: torch.dtype | str | None) -> None:
        """As `init_params`. It does not group the parameters, and warns."""
        self.init_params(params, **dtypes)
        self._engine.warnings.once(
            "init_params_bucket() sets dtypes but does not group parameters: buckets follow the order of backward"
        )

    def init_param_buffer(self) -> None:
        """Move the weights into their buckets, if the script has given them other storage since construction."""
        self._lifecycle.checked()

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """Return memory in the shape of `param` whose contents count towards this rank's gradient."""
        if not self._offers_grad_buffer:
            raise RuntimeError("grad_buffer_view() needs contiguous_grad_buffer=True in the constructor")
        (row,) = self._lifecycle.current().rows_of([param])
        self._grad_buffer = self._grad_buffer or apex.GradBuffer(self._engine)
        return self._grad_buffer.view(self._engine.infos[row])

    @outside_dynamo
    def unscale_grads(self, inv_scale: Tensor | float | None = None, *, grad_scaler: Any = None) -> None:
        """Take a loss scale off the gradients: `inv_scale` multiplies them, and a `GradScaler` also notes overflow."""
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError("unscale_grads() takes either inv_scale or grad_scaler")
        self._synced_gradients()
        if inv_scale is None:
            unscale_once(grad_scaler, self)
            return
        with torch.no_grad():
            for param in self.parameters():
                if param.grad is not None:
                    param.grad.mul_(inv_scale.reshape(()) if isinstance(inv_scale, Tensor) else inv_scale)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state[pickles.KEY]["contiguous_grad_buffer"] = self._offers_grad_buffer
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickles.upgrade(state)
        super().__setstate__(state)
        if pickles.KEY in state:
            self._offers_grad_buffer = state[pickles.KEY]["contiguous_grad_buffer"]

    def _flush_gradients(self) -> None:
        if self._grad_buffer is not None:
            if self._grad_buffer.engine is not self._lifecycle.current():
                raise RuntimeError("the model changed after grad_buffer_view() was called; build a new optimizer")
            self._grad_buffer.flush()

    def _other_gradient_bytes(self) -> int:
        return 0 if self._grad_buffer is None else self._grad_buffer.nbytes
