"""The public classes. `DistributedFusedAdam` implements everything, by handing each call to the part that does it."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import Optimizer, ParamsT

from .._platform.cuda import is_capturing
from .._platform.torch_private import in_backward, outside_dynamo, profiled
from ..checkpoint import extras, live
from ..checkpoint.calls import Checkpoints
from ..comm.groups import GroupArguments
from ..ddp.takeover import check_takeover_of
from ..engine import also_reduce as listing
from ..engine import build, offload
from ..engine.lifecycle import Lifecycle
from ..engine.memory import memory_report
from ..engine.step import Engine
from ..errors import Problem
from ..gradients.base import Gradients
from ..gradients.norms import total_norm
from ..models import Models
from ..options import KERNEL_CHOICES, Options, validate_flags
from .apex import arguments as apex_arguments
from .apex import dtypes, loss_scaling
from .apex.grad_buffer import GradBuffer

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class DistributedFusedAdam(Optimizer):
    """Adam whose state and gradients are sharded over data-parallel ranks.

    All ranks build it, with the same model and options, after `init_process_group` and after the model has its device
    and dtype. Each gets the first rank's weights. In one process it is a plain fused Adam.

    Positional arguments follow torch. If the third is a bool, it is Apex's `bias_correction`, and they follow Apex.

    Args:
        params: Parameters, named parameters or parameter groups, as for `torch.optim`.
        lr: The learning rate, as a number or a tensor.
        betas: The decay rates of the first and second moments.
        eps: Added to the root of the second moment.
        weight_decay: Its kind is set by `adam_w_mode`.
        amsgrad: Divide by the largest second moment so far.
        model: The module, or a list of modules, that holds the parameters. It may be wrapped by
            `DistributedDataParallel` or `torch.compile`. Default: search the process for it, and log the result.
        adam_w_mode: Decoupled weight decay, as in AdamW. `False` adds it to the gradient.
        bias_correction: Correct the moments for having started at zero.
        maximize: Ascend the gradient.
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
        also_reduce: Parameters of another optimizer, such as Muon. They get the first rank's weights, and whole
            gradients that are averaged over the ranks.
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
        static_graph: Promise that each backward uses the same parameters, so that the host never waits in one.
        capturable: Allow `step()` in a CUDA graph. It implies `static_graph`.
        sharded_checkpoints: Make a bare `state_dict()` return this rank's part, for `torch.distributed.checkpoint`.
        checkpoint_timeout: How long a checkpoint call waits for the other ranks.
        offload_state: Keep the moments and master weights in pinned host memory. Each step streams them through the
            device, and gives the same bits.
        device: For Apex's scripts. It must be the parameters' device.
        contiguous_param_buffer: For Apex's scripts. It has no effect, and warns.
        contiguous_grad_buffer: For Apex's scripts. It allows `grad_buffer_view`.
        nccl_ub: For Apex's scripts. It has no effect, and warns.
    """

    _standalone = False  # ignore torch.distributed, for a subclass that does its own communication
    _always_shard = False  # use buckets and collectives even in a group of one, to test them on one GPU
    _always_decoupled = False  # as torch's AdamW, whatever a checkpoint says
    _low_bit = False  # 8-bit moments and 24-bit master weights
    _replaces_apex = True  # warn where Apex would have done something else
    _kernel_choices: Mapping[str, Any] = {}  # torch's `foreach` and the like, if a subclass takes them
    _offers_grad_buffer = False
    _grad_buffer: GradBuffer | None = None
    _also_reduce: Sequence[Tensor] = ()  # each engine's `Router` reads it; a copy is for one process, and needs none

    @apex_arguments.accepting_apex_positions
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        model: nn.Module | Sequence[nn.Module] | None = None,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        maximize: bool = False,
        distributed_size: int | None = None,
        process_group: ProcessGroup | None = None,
        distributed_process_group: ProcessGroup | None = None,
        redundant_process_group: ProcessGroup | None = None,
        device_mesh: DeviceMesh | None = None,
        grad_mode: str = "auto",
        shard_accumulation: bool = False,
        also_reduce: Iterable[Tensor] = (),
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float | None = None,
        pipeline_size: int = 2,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        store_params: bool | None = None,
        store_param_remainders: bool | None = None,
        with_scaled_states: bool = False,
        backend: str = "auto",
        static_graph: bool = False,
        capturable: bool = False,
        sharded_checkpoints: bool = False,
        checkpoint_timeout: timedelta = timedelta(minutes=10),
        offload_state: bool = False,
        device: torch.device | str | int | None = None,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        nccl_ub: bool = False,
    ) -> None:
        given: dict[str, Any] = locals() | {"low_bit": self._low_bit}
        options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
        groups = GroupArguments(process_group, distributed_process_group, redundant_process_group, device_mesh)
        defaults: dict[str, Any]
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        defaults |= {"maximize": maximize, "decoupled_weight_decay": adam_w_mode, "bias_correction": bias_correction}
        defaults |= {**KERNEL_CHOICES, "capturable": capturable, **self._kernel_choices}

        def make_param_groups() -> build.Groups:
            Optimizer.__init__(self, params, defaults)
            apex_arguments.check_device(device, self.parameters())
            self._check_arguments()
            recipe.models.name(model)
            self._also_reduce = listing.listed(also_reduce, self.parameters(), grad_mode, average_grad_sync)
            if grad_mode == "sharded" and recipe.participants().is_distributed:
                check_takeover_of(recipe.models, [*self.parameters()], average_grad_sync)
            return self.param_groups

        self._offers_grad_buffer = contiguous_grad_buffer
        recipe = build.Recipe(options, groups, self._standalone, self._always_shard)
        self._start(recipe, make_param_groups)
        is_local = not self._engine.topology.is_distributed
        if self._also_reduce and is_local and any(info.is_dtensor for info in self._engine.infos):
            listing.check_is_alone(groups)  # other local engines may yet be replaced, so `step` checks those
        warnings = self._engine.warnings
        apex_arguments.warn_without_effect(warnings, contiguous_param_buffer=contiguous_param_buffer, nccl_ub=nccl_ub)
        apex_arguments.warn_of_none(
            warnings, average_grad_sync=average_grad_sync, adam_w_mode=adam_w_mode, bias_correction=bias_correction
        )
        dtypes.warn_of_lost_updates(self._engine)

    @property
    def backend(self) -> str:
        """The kernels in use: "triton", "cuda", "cpu" or "torch"."""
        return self._engine.domain.backends.name

    @property
    def distributed_size(self) -> int:
        """The number of ranks that share one copy of the state."""
        return self._engine.topology.shards

    # Training

    @outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None, **apex: Any) -> Any:
        """Update the weights. All ranks call it. Gradients stay as they are.

        Apex's `grad_scaler=` unscales first, and skips the step on overflow. It is not in the signature, since
        `GradScaler` would then pass itself, and warn that it does.
        """
        scaler = apex.pop("grad_scaler", None)
        if apex:
            raise TypeError(f"step() got an unexpected keyword argument {next(iter(apex))!r}")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grad_scale, found_inf = vars(self).get("grad_scale"), vars(self).get("found_inf")  # GradScaler sets these
        if scaler is not None and scaler.is_enabled():
            self._synced_gradients()
            found_inf = loss_scaling.unscale_once(scaler, self)
        self._flush_grad_buffer()
        self._check_step_is_allowed()
        self._checkpoints.before_step()
        with torch.no_grad():
            self._check_flags()
            problem = self._lifecycle.follow_changes()
            if self._also_reduce and not self._engine.topology.is_distributed:
                listing.check_is_alone(self._lifecycle.recipe.arguments)
            self._engine.step(problem, grad_scale, found_inf)
        self._checkpoints.after_step()
        if self._grad_buffer is not None:
            self._grad_buffer.expect_writes()
        return loss

    @outside_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as in torch. `model.zero_grad()` works too."""
        self._engine.router.reclaim()
        gradients = self._engine.router.so_far()
        gradients.before_zeroing()
        super().zero_grad(set_to_none)
        gradients.after_zeroing()
        if self._grad_buffer is not None:
            self._grad_buffer.zero()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as in torch. All ranks call it, and get the first rank's weights."""

        def append() -> None:
            if isinstance(param_group, dict) and "adam_w_mode" in param_group:
                param_group["decoupled_weight_decay"] = param_group.pop("adam_w_mode")
            Optimizer.add_param_group(self, param_group)

        if hasattr(self, "_lifecycle"):  # Lightning Fabric's wrapper is a subclass that forwards attributes
            build.add_group(self._lifecycle.checked(), append)
            dtypes.warn_of_lost_updates(self._engine)
        else:  # torch's constructor is calling
            append()

    @contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backward passes inside this context accumulate on each rank, and do not communicate.

        Sharded gradients accumulate in fp32, which is what Apex's `greedy_grad_copy` asks for. Plain ones accumulate
        in `.grad`, in its own type.
        """
        router = self._engine.router
        with router.not_syncing():
            yield
        if self._engine.domain.is_presharded:
            self._engine.warnings.once(
                "optimizer.no_sync() has no effect, since FSDP2 reduces these gradients; use the model's "
                "set_requires_gradient_sync(False)"
            )
        if self._engine.topology.is_distributed and router.chosen is not None and router.chosen.mode == "external":
            self._engine.warnings.once(
                "optimizer.no_sync() has no effect, since the optimizer does not reduce these gradients; use the "
                "no_sync() of the wrapper that does"
            )

    @outside_dynamo
    def grad_sync(self) -> None:
        """Reduce the gradients that `no_sync` held back or that were assigned to `.grad`. All ranks call it."""
        self._flush_grad_buffer()
        self._lifecycle.current().router.settle().sync(assigned=True)

    def attach(self, model: nn.Module) -> None:
        """Make `model` wait for each weight when it needs it, so that `overlap_param_sync` can take effect."""
        self._lifecycle.current().overlap.add(model)

    def param_sync(self) -> None:
        """Wait for the all-gathers that `overlap_param_sync` left running."""
        self._engine.overlap.finish()

    # Gradients and memory

    @outside_dynamo
    def grad_norm(
        self,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        force: bool = False,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Return the norm of the reduced gradients, as a 0-dim fp32 tensor.

        Args:
            parameters: Default: all.
            norm_type: 2 or inf.
            force: For Apex's scripts. The norm is never out of date.
            across: Ranks that hold other parameters of the model, such as pipeline stages.
        """
        return self._norm(self._lifecycle.current().rows_of(parameters), norm_type, across).float()

    @outside_dynamo
    def clip_grad_norm(
        self,
        max_norm: float,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Make the next step scale the gradients down to `max_norm`, and return their `grad_norm` before that."""
        if not isinstance(max_norm, Tensor) and not float(max_norm) >= 0:
            raise ValueError(f"max_norm={max_norm} must not be negative")
        rows = self._lifecycle.current().rows_of(parameters)
        is_subset = parameters is not None and self._replaces_apex
        if is_subset and len(rows) < sum(param.grad is not None for param in self.parameters()):
            self._engine.warnings.once(
                "clip_grad_norm(parameters=...) scales only those gradients, as torch does, where Apex scales all. "
                "fused_dist_adam.AdamW does the same without this warning"
            )
        norm = self._norm(rows, norm_type, across)
        self._engine.router.decide().clip(rows, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm.float()

    @outside_dynamo
    def full_grad(self, param: Tensor) -> Tensor | None:
        """Return a copy of the whole reduced gradient of `param`, or None if it has none. All ranks call it."""
        (row,) = self._lifecycle.current().rows_of([param])
        gradients, info = self._synced_gradients(), self._engine.infos[row]
        with torch.no_grad():
            whole = gradients.whole(row)
        return None if whole is None else info.as_gradient(info.flatten(whole))

    def memory_report(self) -> dict[str, int]:
        """Return the bytes that this rank holds on its device, by use, with their `total`; and those on the `host`."""
        return memory_report(self._engine, 0 if self._grad_buffer is None else self._grad_buffer.nbytes)

    @outside_dynamo
    def offload(self) -> None:
        """Move the state to the host, and free the gradient shards and buffers. Call it after `zero_grad()`.

        It does not communicate. It raises, and changes nothing, if there are gradients or a CUDA graph of the step.
        """
        if self._grad_buffer is not None:
            raise RuntimeError(
                "offload() cannot free the memory that grad_buffer_view() has handed out, which may hold gradients; "
                "use offload_state=True, or drop the gradient buffer"
            )
        try:
            offload.offload(self._lifecycle)
        finally:
            self._checkpoints.follow_state()

    @outside_dynamo
    def reload(self) -> None:
        """Bring the state back after `offload()`, unless `offload_state=True` keeps it on the host."""
        try:
            offload.reload(self._lifecycle)
        finally:
            self._checkpoints.follow_state()

    # Reading and editing the state

    def full_state(self, param: Tensor) -> AbstractContextManager[dict[str, Any]]:
        """A context that gives `step` and the whole moments of `param`, in its shape. All ranks enter it.

        Edits, in place or by assignment, must be the same on all ranks. They are written back at the end of the block,
        unless it raised.
        """
        return live.full_state(self._checkpoints, param)

    @outside_dynamo
    def state_norms(self, parameters: Tensor | Iterable[Tensor] | None = None) -> dict[Tensor, dict[str, Tensor]]:
        """Return the 2-norm of each whole moment, as `norms[param]["exp_avg"]`, without gathering. All ranks call it.

        Args:
            parameters: Default: all.
        """
        return live.state_norms(self._checkpoints, parameters)

    # Checkpoints

    @outside_dynamo
    def state_dict(self, sharded: bool | None = None) -> dict[str, Any]:
        """Return the state in torch's layout, as whole tensors on the CPU. All ranks call it.

        With `sharded=True` nothing is gathered, and the result is for `torch.distributed.checkpoint`.
        """
        return self._checkpoints.save(sharded)

    @outside_dynamo
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the state on data-parallel rank `to`, where `state_dict()` is then local. All ranks call it."""
        self._checkpoints.consolidate(to)

    @outside_dynamo
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict of this optimizer, of torch's Adam or AdamW, or of Apex. All ranks call it."""
        self._checkpoints.load(state_dict, self._always_decoupled)

    def __getstate__(self) -> dict[str, Any]:
        if self._engine.topology.is_distributed:
            raise RuntimeError(
                "a sharded optimizer cannot be pickled or copied, since each rank holds a part of it; save "
                "optimizer.state_dict() instead"
            )
        recipe = dataclasses.replace(self._lifecycle.recipe, arguments=GroupArguments(), standalone=True)
        del recipe.models
        return super().__getstate__() | {"_recipe": recipe, "_offers_grad_buffer": self._offers_grad_buffer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (recipe := vars(self).pop("_recipe", None)) is not None:
            for settings in (self.defaults, *self.param_groups):  # those of earlier releases lack these
                for key, value in (KERNEL_CHOICES | {"capturable": recipe.options.capturable}).items():
                    settings.setdefault(key, value)
            recipe.models = Models()
            own = extras.of(self.state)
            self.state = defaultdict(dict, {key: entry for key, entry in self.state.items() if key not in own})
            self._start(recipe, lambda: self.param_groups)
            extras.replace(self.state, own)

    # For Apex's scripts

    def parameters(self) -> Iterator[Tensor]:
        """The parameters of all groups."""
        return (param for group in self.param_groups for param in group["params"])

    def init_params(
        self,
        params: Tensor | Iterable[Tensor] | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Give parameters their own dtypes, before training. The first call that names a parameter decides for it."""
        given = {"dtype": dtype, "grad_sync_dtype": grad_sync_dtype, "param_sync_dtype": param_sync_dtype}
        dtypes.set_dtypes(self._lifecycle, params, self._grad_buffer is not None, **given)

    def init_params_bucket(self, params: Tensor | Iterable[Tensor], **dtypes: torch.dtype | None) -> None:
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
        self._grad_buffer = self._grad_buffer or GradBuffer(self._engine)
        return self._grad_buffer.view(self._engine.infos[row])

    @outside_dynamo
    def unscale_grads(self, inv_scale: Tensor | float | None = None, *, grad_scaler: Any = None) -> None:
        """Take a loss scale off the gradients: `inv_scale` multiplies them, and a `GradScaler` also notes overflow."""
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError("unscale_grads() takes either inv_scale or grad_scaler")
        self._synced_gradients()
        if inv_scale is not None:
            loss_scaling.multiply_gradients(self.parameters(), inv_scale)
        else:
            loss_scaling.unscale_once(grad_scaler, self)

    @property
    def _engine(self) -> Engine:
        return self._lifecycle.engine

    def _start(self, recipe: build.Recipe, get_groups: Callable[[], build.Groups]) -> None:
        self._lifecycle = Lifecycle(self, recipe, get_groups)
        self._checkpoints = Checkpoints(self._lifecycle)
        self.register_state_dict_post_hook(extras.save, prepend=True)  # first, so that the script's hooks see them
        if recipe.options.capturable:  # GradScaler then leaves the skip to the device; Lightning then refuses to clip
            self._step_supports_amp_scaling = True

    def _check_arguments(self) -> None:
        """Subclasses validate their own arguments here, where an error reaches all ranks."""

    def _check_step_is_allowed(self) -> None:
        if is_capturing(self._engine.domain.device):
            if self._engine.domain.state.memory.on_host:
                raise RuntimeError(
                    "step() cannot be captured in a CUDA graph while the state is on the host; call reload() after "
                    "offload(), and drop offload_state=True"
                )
            if not self._lifecycle.recipe.options.capturable:
                raise RuntimeError("step() is being captured in a CUDA graph; build the optimizer with capturable=True")
        if self._engine.topology.is_distributed and in_backward():
            raise RuntimeError("step() was called inside backward, where gradients are not reduced yet; call it after")

    def _check_flags(self) -> None:
        """A script may have set one in `param_groups` since the last step."""
        try:
            for group in self.param_groups:
                validate_flags(group)
                if self._low_bit:
                    self._lifecycle.recipe.options.check_group(group)
        except ValueError:
            with suppress(RuntimeError):  # ranks with valid flags are in this step, and must raise too
                self._engine.step(Problem.DISAGREE.code(), None, None)
            raise

    def _flush_grad_buffer(self) -> None:
        if self._grad_buffer is not None:
            if self._grad_buffer.engine is not self._lifecycle.current():
                raise RuntimeError("the model changed after grad_buffer_view() was called; build a new optimizer")
            self._grad_buffer.flush()

    def _synced_gradients(self) -> Gradients:
        self._flush_grad_buffer()
        gradients = self._engine.router.decide()
        gradients.sync()
        return gradients

    def _norm(self, rows: Sequence[int], norm_type: float, across: ProcessGroup | None) -> Tensor:
        if float(norm_type) not in (2, math.inf):
            raise ValueError(
                f'norm_type={norm_type} is not supported; use 2 or inf, or grad_mode="full" with '
                "torch.nn.utils.clip_grad_norm_"
            )
        gradients = self._synced_gradients()
        with torch.no_grad(), profiled("norm"):
            return total_norm(gradients.statistics(rows), float(norm_type), across)
