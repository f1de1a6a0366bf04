"""Every private or version-dependent torch call."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed import ProcessGroup, Work
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _foreach_utils

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_FEW_KINDS = 8  # up to here, asking for the referrers of the classes is quicker than listing all objects


def outside_dynamo(function: _F) -> _F:
    return cast(_F, torch._disable_dynamo(function))


def profiled(name: str) -> AbstractContextManager[object]:
    """A named range in `torch.profiler`, which costs nothing while no profiler runs."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"fused_dist_adam::{name}")
    return nullcontext()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def reduce_scatter(shard: Tensor, whole: Tensor, group: ProcessGroup) -> Work:
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # renamed in torch 2.13
    return call(shard, whole, group=group, async_op=True)


def all_gather(whole: Tensor, shard: Tensor, group: ProcessGroup) -> Work:
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(whole, shard, group=group, async_op=True)


def backend_for(group: ProcessGroup, device: torch.device) -> str | None:
    """The name of the backend that carries tensors of `device` in `group`, if any does."""
    return dict(entry.split(":") for entry in dist.get_backend_config(group).split(",")).get(device.type)


def group_timeout(group: ProcessGroup) -> timedelta | None:
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            return cast(timedelta, options._timeout)
    return None


def backward_id() -> int | None:
    """A number for the backward pass that this thread is running. A reentrant pass has its own."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def current_node() -> Node | None:
    return cast("Node | None", torch._C._current_autograd_node())


def is_accumulating(param: Tensor) -> bool:
    return getattr(current_node(), "variable", None) is param


def will_get_gradient(param: Tensor) -> bool:
    """Whether the running backward pass reaches `param`. It cannot see into reentrant checkpoints."""
    return param.requires_grad and torch._C._will_engine_execute_node(get_gradient_edge(param).node)


def will_accumulate(param: Tensor) -> bool:
    """In a hook of `param`: whether this is `backward`, and not `torch.autograd.grad`, which leaves `.grad` alone."""
    try:
        return will_get_gradient(param)
    except RuntimeError:
        return False


def post_accumulate_hooks(param: Tensor) -> list[Callable[..., Any]]:
    return list((param._post_accumulate_grad_hooks or {}).values())


def in_compiled_autograd() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False))


def storage_is_shared(tensor: Tensor) -> bool:
    """Whether another tensor uses the storage. The count includes `tensor` and the storage's Python object."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def reentrant_checkpoint_exists() -> bool:
    """Torch's, Megatron's and DeepSpeed's reentrant checkpoints all leave a node with that word in its name."""
    return bool(_instances([kind for kind in _subclasses(BackwardCFunction) if "Checkpoint" in kind.__name__]))


def ddp_wrappers() -> list[DistributedDataParallel]:
    """Nothing leads from a parameter to its wrapper, so ask the garbage collector."""
    return [wrapper for wrapper in instances_of(DistributedDataParallel) if "reducer" in vars(wrapper)]


def instances_of(kind: type[_T]) -> list[_T]:
    return _instances([kind, *_subclasses(kind)])


def ddp_is_joining(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)


def ddp_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    return [*wrapper._module_parameters, *wrapper._delay_all_reduce_params]


def ddp_reduced_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    """DDP reduces the parameters that were trainable when it was built."""
    reduced: list[Tensor] = [param for param in wrapper._module_parameters if param.requires_grad]
    if len(reduced) != len(wrapper.reducer.get_backward_stats()):
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()  # exact, but as large as the gradients
        reduced = [param for bucket in buckets for param in bucket.parameters()]
    return [*reduced, *wrapper._delay_all_reduce_params]


def layout_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """One C call that tells whether its arguments have the types, devices, shapes and strides of `tensors`."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def allow_foreach(kind: type[Tensor]) -> None:
    """Let `clip_grad_norm_` pass a whole list of `kind` in one call, as it does for DTensor."""
    _foreach_utils._foreach_supported_types.append(kind)


def forbid_data_pointer(tensor: Tensor) -> None:
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def found_overflow(scaler: Any, optimizer: object) -> Tensor | None:
    """What a `GradScaler` found when it unscaled this step's gradients, or None if it has not yet."""
    found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return sum(flag.to(scaler._scale.device) for flag in found.values()) if found else None  # type: ignore[return-value]


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if any DTensor exists
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Tensor) -> Tensor:
    return cast(Tensor, tensor._local_tensor) if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


PLAIN_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def without_storage(kind: type[_T], shape: Any, dtype: torch.dtype, device: torch.device) -> _T:
    return cast(_T, Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device))  # type: ignore[type-var]


def store_of(group: ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def local_origin(tensor: Any) -> tuple[int, ...] | None:
    """Where a DTensor's local part starts in the whole tensor, if it is one box of it."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
        return None
    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def called_by_checkpoint_helper() -> bool:
    """Torch's `get_optimizer_state_dict` names the parameters itself, and would turn our names back into numbers."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame is not None


def before_state_dict(optimizer: torch.optim.Optimizer) -> None:
    for hook in optimizer._optimizer_state_dict_pre_hooks.values():
        hook(optimizer)


def after_state_dict(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return _through(optimizer._optimizer_state_dict_post_hooks, optimizer, state)


def before_load_state_dict(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return _through(optimizer._optimizer_load_state_dict_pre_hooks, optimizer, state)


def after_load_state_dict(optimizer: torch.optim.Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def _through(hooks: Any, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    for hook in hooks.values():
        result = hook(optimizer, state)
        state = state if result is None else result
    return state


def _subclasses(kind: type[_T]) -> Iterator[type[_T]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _instances(kinds: list[type[_T]]) -> list[_T]:
    """It runs as one call into C: another thread must not resume while its half-built tuples are referenced."""
    if len(kinds) <= _FEW_KINDS:
        return [item for item in gc.get_referrers(*kinds) if type(item) in kinds] if kinds else []
    objects, again = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None])))
    return list(itertools.compress(objects, map(set(kinds).__contains__, map(type, again))))


def checkpoint_has_one_writer() -> bool:
    """Whether this is inside a `dcp.save` that takes this rank for the only one, and then accepts half a tensor."""
    found = _checkpoint_locals("state_dict_saver", "_save_state_dict")
    return "distW" in found and found["distW"].get_world_size() == 1 and found.get("use_collectives", True)


def checkpoint_chunks() -> list[Any] | None:
    """The saved parts of the tensor that `dcp.load` is asking about. It skips whatever they do not cover."""
    return getattr(_checkpoint_locals("planner_helpers", "_create_read_items").get("md"), "chunks", None)


def _checkpoint_locals(module: str, function: str) -> dict[str, Any]:
    wanted = f"torch.distributed.checkpoint.{module}", function
    frame: Any = sys._getframe(1)
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != wanted:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals
