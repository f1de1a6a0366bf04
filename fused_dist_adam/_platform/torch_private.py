"""Torch's private and version-dependent calls. self_check.py tries them before the first optimizer is built."""

from __future__ import annotations

import inspect
import json
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _foreach_utils, _pytree

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_NO_CONTEXT = nullcontext()

# torch 2.13 renamed these methods of ProcessGroup.
REDUCE_SCATTER = "reduce_scatter_single" if hasattr(ProcessGroup, "reduce_scatter_single") else "_reduce_scatter_base"
ALL_GATHER = "all_gather_single" if hasattr(ProcessGroup, "all_gather_single") else "_allgather_base"
ALL_TO_ALL = "all_to_all_single" if hasattr(ProcessGroup, "all_to_all_single") else "alltoall_base"
ALL_GATHER_MANY = next(
    name for name in ("all_gather_single_coalesced", "allgather_into_tensor_coalesced") if hasattr(ProcessGroup, name)
)
# In torch 2.11, `broadcast`, `isend`, `irecv` and `scatter` ask a tensor's class nothing but `is_complex()`.
SENDS_ASK_THE_CLASS = "has_torch_function" in inspect.unwrap(dist.distributed_c10d.broadcast).__code__.co_names


def outside_dynamo(function: _F) -> _F:
    return cast(_F, torch._disable_dynamo(function))


def never_compiled(function: _F) -> _F:
    """Like `outside_dynamo`, but without a wrapper, whose cost would be paid for each gradient."""
    vars(function)["_torchdynamo_disable"] = True  # for compiled autograd, which would inline it
    return start_no_graph_in(function)


def start_no_graph_in(function: _F, but_in_callees: bool = False) -> _F:
    """Dynamo leaves its frame alone. It may still inline the function into a graph that has started outside."""
    frames: Any = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.DEFAULT if but_in_callees else frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    return function


def on_new_submodule(hook: Callable[[Any, str, Any], None]) -> None:
    """It gets the parent, the name and the child. Dynamo would fail on a parent that is only half built."""
    torch.nn.modules.module.register_module_module_registration_hook(start_no_graph_in(hook))


def profiled(action: str, subject: str = "") -> AbstractContextManager[object]:
    """A named range in `torch.profiler`, which costs nothing while no profiler runs."""
    if is_profiling():
        return torch.profiler.record_function(f"fused_dist_adam::{action} {subject}".rstrip())
    return _NO_CONTEXT


def async_options(kind: str, **fields: Any) -> Any:
    """The options of one of `ProcessGroup`'s collectives, such as "Allreduce", for a call that does not block."""
    options = getattr(torch._C._distributed_c10d, f"{kind}Options")()
    for name, value in (fields | {"asyncOp": True}).items():
        setattr(options, name, value)
    return options


_unregistered: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()  # those of `new_gloo_group`


def backend_for(group: ProcessGroup, device: torch.device) -> str | None:
    """The name of the backend that carries tensors of `device` in `group`, if any does. All of NCCL's are "nccl"."""
    if group in _unregistered:
        return "gloo" if device.type == "cpu" else None
    name = dict(entry.split(":") for entry in dist.get_backend_config(group).split(",")).get(device.type)
    return "nccl" if name in ("nccl2", "nccl-lazy", "nccl-legacy") else name


# A number for the backward pass that this thread is running, or -1. A reentrant pass has its own.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def in_backward() -> bool:
    return backward_id() != -1


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def current_node() -> Node | None:
    return cast("Node | None", torch._C._current_autograd_node())


def is_accumulating(param: Tensor) -> bool:
    node: Any = current_node()
    return isinstance(node, torch._C._functions.AccumulateGrad) and node.variable is param  # type: ignore[attr-defined]


class _Probe(torch.autograd.Function):
    """One node whose inputs are the nodes that accumulate the gradients of its arguments."""

    @staticmethod
    def forward(context: Any, *params: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


def will_get_gradients(params: Sequence[Tensor]) -> list[bool]:
    """Whether the running backward pass reaches each of `params`. It cannot see into reentrant checkpoints.

    Keeping the nodes between passes would save looking them up, but would tie each to the CUDA stream of its first use.
    """
    will_run = torch._C._will_engine_execute_node
    with torch.enable_grad():
        output = _Probe.apply(*params)  # in torch 2.11 the node lives only as long as its output
    if (probe := output.grad_fn) is None:
        return [False] * len(params)
    return [node is not None and will_run(node) for node, _ in probe.next_functions]


def will_accumulate(param: Tensor) -> bool:
    """In a hook of `param`: whether this is `backward`, and not `torch.autograd.grad`, which leaves `.grad` alone."""
    try:
        return will_get_gradients([param])[0]
    except RuntimeError:
        return False


def post_accumulate_hooks(param: Tensor) -> dict[int, Callable[..., Any]]:
    """Torch's own table, which shows hooks that are registered later too."""
    return param._post_accumulate_grad_hooks or {}


def in_compiled_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def storage_users(storage: torch.UntypedStorage) -> int:
    """The number of tensors that use this storage. Torch's count includes the storage's Python object."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def storage_id(tensor: Tensor) -> int:
    """It is the same for all aliases, and for a DTensor and its local part. It is 0 without a storage."""
    local = local_tensor(tensor)
    return torch._C._storage_address(local) if torch._C._has_storage(local) else 0  # type: ignore[attr-defined]


def is_alone_on_its_storage(tensor: Tensor) -> bool:
    """The first test is the quick one. It fails if the storage has a Python object."""
    address = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(address) == 1 or storage_users(tensor.untyped_storage()) == 1


def is_entangled(tensor: Tensor) -> bool:
    """Whether C++ refers to this very tensor, as when it is some parameter's `.grad`, or autograd tracks it."""
    return tensor._use_count() > 1 or tensor.requires_grad  # type: ignore[attr-defined]


def current_stream_id(device: torch.device) -> int:
    """Tells streams apart in a fraction of the time that `torch.cuda.current_stream` takes."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def ddp_is_joining(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)


def ddp_has_run(wrapper: DistributedDataParallel) -> bool:
    return wrapper._lazy_init_ran or wrapper._use_python_reducer


def ddp_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    return [*wrapper._module_parameters, *wrapper._delay_all_reduce_params]


def ddp_ignore_list(module: torch.nn.Module) -> Sequence[str]:
    """The names of the parameters and buffers that a wrapper around `module` leaves alone."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", None) or ()


def buffer_table(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Torch's own, which shows a buffer that is replaced later. That of a scripted module has no `get`."""
    return module._buffers


def parameter_table(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    return module._parameters


def child_table(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    return module._modules


def ddp_reduced_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    """DDP reduces the parameters that were trainable when it was built."""
    if hasattr(wrapper.reducer, "reduced_parameters"):  # the stand-in of ddp_reducer.py
        return list(wrapper.reducer.reduced_parameters)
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


def found_overflow(scaler: Any, optimizer: object) -> Tensor | None:
    """What a `GradScaler` found when it unscaled this step's gradients, or None if it has not yet."""
    found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return sum(flag.to(scaler._scale.device) for flag in found.values()) if found else None  # type: ignore[return-value]


def version_counter(tensor: Tensor) -> Tensor:
    """An empty tensor whose `_version` follows that of `tensor`, and which does not keep its memory alive."""
    with unseen_by_modes():
        counter = tensor.detach()
    counter.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return counter


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if any DTensor exists
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Tensor) -> Tensor:
    return cast(Tensor, tensor._local_tensor) if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def set_local_tensor(dtensor: Any, local: Tensor) -> None:
    dtensor._local_tensor = local


as_plain_tensors: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass  # a context
unseen_by_modes: Callable[[], Any] = torch._C._DisableTorchDispatch  # a context, for plain tensors only
PLAIN_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def without_storage(kind: type[_T], shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None) -> _T:
    """By default the storage has a size but a null pointer, on which `share_memory_()` or a copy would crash."""
    tensor = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device, storage_size=0)  # type: ignore[type-var]
    return cast(_T, tensor)


def forbid_data_pointer(tensor: Tensor) -> None:
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def store_of(group: ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def collectives_launched(group: ProcessGroup) -> int:
    """Gloo counts sends and receives too. It is 0 for a backend that does not count."""
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except RuntimeError:
        return 0


def busy_gloo_groups(thread: int) -> set[str]:
    """The names of those on which `thread` has an unfinished collective, unless torch's flight recorder is off."""
    trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(onlyActive=True))  # type: ignore[attr-defined]
    own = (each for each in trace.get("entries", ()) if each["thread_id"] == str(thread))
    return {each["process_group"][0] for each in own if not (each["retired"] or each["is_p2p"])}


def new_gloo_group(like: ProcessGroup, name: str, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    """Some ranks of `like`, in a group that torch does not know of, so that no other rank has to take part."""
    store = dist.PrefixStore(name, store_of(like))
    made = ProcessGroup(store, rank, size)
    gloo = ProcessGroup.BackendType.GLOO
    made._set_default_backend(gloo)
    _unregistered.add(made)
    made._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size, timeout))
    return made


def new_gloo_group_like(group: ProcessGroup, name: str, timeout: timedelta) -> ProcessGroup:
    return new_gloo_group(group, name, group.rank(), group.size(), timeout)


def local_origin(tensor: Any) -> tuple[int, ...] | None:
    """Where a DTensor's local part starts in the whole tensor, if it is one box of it."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
        return None
    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def walk_like_a_dict(kind: type) -> None:
    """Torch's `tree_map` would take a subclass of dict for a leaf, and pass over its tensors."""
    node = _pytree.SUPPORTED_NODES[dict]
    _pytree.register_pytree_node(
        kind, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
    )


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
