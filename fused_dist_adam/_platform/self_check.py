"""Checks, once in a process, that torch's private parts still behave as this package expects.

Any torch from 2.11 on can be installed. A private call that has gone would raise by itself, though perhaps hours into a
run. Worse is one that now gives another answer, which could switch a check off. So each is tried here on tiny CPU
tensors, or looked up if trying it needs a GPU or other ranks. A new private call needs a line in one of the probes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel

from . import checkpoint_calls, discovery, swaps
from . import torch_private as private

TESTED = "2.11 to 2.16"


def check_torch(is_distributed: bool) -> None:
    """A process without ranks skips the backward pass, after which autograd on a GPU host would refuse to fork."""
    _run(_tensors, _optimizers, checkpoint_calls.install, swaps.install, _fsdp, _ddp)
    if is_distributed:
        _run(_autograd, _process_groups, _swaps)


@functools.cache  # which does not remember a failure
def _run(*probes: Callable[[], None]) -> None:
    with ThreadPoolExecutor(1) as thread:  # it is outside the script's no_grad(), default device and dispatch modes
        for probe in probes:
            if error := thread.submit(probe).exception():
                raise RuntimeError(
                    f"torch {torch.__version__} has changed a private part that fused_dist_adam relies on ({error}). "
                    f"Upgrade fused_dist_adam, or install a torch that this release was tested with: {TESTED}"
                ) from error


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(what)


def _raises(function: Callable[[], object]) -> bool:
    try:
        function()
    except RuntimeError:
        return True
    return False


def _uses(function: Any, *names: str) -> None:
    """For attributes that only an instance has, where building one would take other ranks."""
    if function.__module__.startswith("torch."):  # and not what a framework has put around it
        for name in names:
            _expect(name in inspect.unwrap(function).__code__.co_names, f"{function.__qualname__} does not use {name}")


class _Bare(Tensor):
    __torch_function__ = private.PLAIN_TORCH_FUNCTION
    __torch_dispatch__ = classmethod(lambda *args, **kwargs: NotImplemented)


def _tensors() -> None:
    tensor, owner = torch.zeros(2), torch.zeros(2, requires_grad=True)
    views = [torch.zeros(2), tensor.detach()]
    _expect(list(map(private.is_alone_on_its_storage, views)) == [True, False], "the use count of a storage")
    storage = views.pop().untyped_storage()
    _expect(private.storage_users(storage) == 1, "the use count of a storage")
    _expect(not private.is_entangled(tensor), "the use count of a tensor")
    owner.grad = tensor
    _expect(private.is_entangled(tensor), "the use count of a tensor")
    has_layout = private.layout_check([tensor])
    _expect(has_layout(torch.ones(2)), "TensorGuards")
    _expect(not any(map(has_layout, (torch.ones(3), torch.ones(4)[::2], tensor.double()))), "TensorGuards")
    _expect(_raises(lambda: private.assert_on_device(torch.tensor(False), "a probe")), "torch._assert_async")
    counter = private.version_counter(tensor)
    _expect(tensor.zero_()._version == counter._version > 0, "the version of a tensor")
    bare = private.without_storage(_Bare, (2,), tensor.dtype, tensor.device)
    private.forbid_data_pointer(bare)
    _expect(_raises(bare.data_ptr), "_set_throw_on_mutable_data_ptr")
    attrgetter("UntypedStorage._share_cuda_", "autograd.profiler._is_profiler_enabled")(torch)
    _uses(torch.cuda.graph.__enter__, "capture_begin")  # where cuda_graphs.py hears of a graph
    if torch.backends.cuda.is_built():
        attrgetter("_C._cuda_getCurrentRawStream")(torch)


def _optimizers() -> None:
    optimizer, heard = torch.optim.Optimizer([param := torch.zeros(1, requires_grad=True)], {}), list[object]()
    for moment in ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        getattr(optimizer, f"register_{moment}_hook")(lambda *args: heard.append(args))
    private.before_state_dict(optimizer)
    private.before_load_state_dict(optimizer, private.after_state_dict(optimizer, {}))
    private.after_load_state_dict(optimizer)
    _expect(len(heard) == 4, "the tables of an optimizer's hooks")
    scaler, param.grad = torch.amp.GradScaler("cpu"), torch.full((1,), torch.inf)
    scaler.scale(param)
    _expect(private.found_overflow(scaler, optimizer) is None, "the state of a GradScaler")
    scaler.unscale_(optimizer)
    _expect(private.found_overflow(scaler, optimizer), "the state of a GradScaler")


def _autograd() -> None:
    from torch._dynamo import compiled_autograd
    from torch.utils.checkpoint import CheckpointFunction

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad)

    used, unused = (torch.zeros(1, requires_grad=True) for _ in range(2))
    loss, accumulates, order = Probe.apply(used), list[bool](), list[str]()

    def on_gradient(param: Tensor) -> None:
        _expect(private.in_backward(), "the id of a backward pass")
        _expect(private.is_accumulating(used) and not private.is_accumulating(unused), "the current autograd node")
        _expect(private.will_get_gradients([used, unused]) == [True, False], "_will_engine_execute_node")
        private.at_end_of_backward(lambda: order.append("end"))
        order.append("hook")

    used.register_hook(lambda grad: accumulates.append(private.will_accumulate(used)))
    used.register_post_accumulate_grad_hook(on_gradient)
    _expect([*private.post_accumulate_hooks(used).values()] == [on_gradient], "the table of a tensor's hooks")
    torch.autograd.grad(2 * loss, used, retain_graph=True)
    (2 * loss).backward()  # torch does not count the node that a pass starts from
    _expect(order == ["hook", "end"] and not private.in_backward(), "callbacks at the end of backward")
    _expect(accumulates == [False, True], "_will_engine_execute_node under autograd.grad")
    _expect(discovery.has_instances([Probe._backward_cls]) == [True], "the classes of autograd nodes")
    _expect("Checkpoint" in CheckpointFunction._backward_cls.__name__, "the name of a reentrant checkpoint's node")
    attrgetter("in_compiled_autograd_region")(compiled_autograd)


def _swaps() -> None:
    weight, heard = torch.zeros(1, requires_grad=True), list[Tensor]()
    weight.register_post_accumulate_grad_hook(hook := functools.partial(heard.append))
    vars(hook)[swaps.OUR_HOOK], reference = True, swaps.TensorRef(weight)
    torch.utils.swap_tensors(weight, torch.ones(1, requires_grad=True))
    weight.backward()
    _expect(len(heard) == 1 and reference() is weight, "the hooks of a tensor that is swapped")


def _process_groups() -> None:
    for kind in ("Allreduce", "Allgather", "ReduceScatter", "AllToAll", "Broadcast"):
        private.async_options(kind)
    attrgetter(private.REDUCE_SCATTER, private.ALL_GATHER, private.ALL_TO_ALL)(dist.ProcessGroup)
    attrgetter("_device_types", "_get_backend", "_register_backend", "_set_default_backend")(dist.ProcessGroup)
    attrgetter("ProcessGroup._get_sequence_number_for_group", "distributed_c10d._get_process_group_store")(dist)
    attrgetter("options", "_Options._timeout")(dist.ProcessGroupGloo)
    attrgetter("_get_root_mesh", "_flatten")(dist.DeviceMesh)


def _ddp() -> None:
    ddp = DistributedDataParallel
    _uses(ddp.__init__, "module", "_module_parameters", "_delay_all_reduce_params", "parameters_to_ignore")
    _uses(ddp.__init__, "mixed_precision", "_use_python_reducer", "_lazy_init_ran", "_comm_hooks", "_ddp_init_helper")
    _uses(ddp.__init__, "_ddp_params_and_buffers_to_ignore")
    _uses(ddp._ddp_init_helper, "reducer", "logger", "_passing_sync_batchnorm_handle")
    _uses(ddp._pre_forward, "require_backward_grad_sync", "prepare_for_forward", "_rebuild_buckets")
    _uses(ddp._post_forward, "prepare_for_backward")
    _uses(ddp.register_comm_hook, "_set_comm_hook_name")
    _uses(Joinable.__init__, "_join_config")
    attrgetter("get_backward_stats", "_get_zeros_like_grad_buckets", "_remove_autograd_hooks")(dist.Reducer)
    parent = nn.Sequential(held := nn.ParameterList([torch.zeros(1)]))
    _expect(discovery.outermost_modules({id(held[0])}) == [parent], "the hook on the registration of modules")
    attrgetter("_dynamo.eval_frame._callback_from_stance")(torch)
    _uses(nn.Module.__call__, "_compiled_call_impl", "_call_impl")  # where module_calls.py listens
    _expect(inspect.unwrap(nn.Module._wrapped_call_impl).__code__.co_varnames[0] == "self", "the call of a module")


def _fsdp() -> None:
    from torch.distributed import _composable_state
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.tensor import DTensor, _utils
    from torch.distributed.tensor.placement_types import _StridedShard

    _uses(_composable_state._insert_module_state, "_module_state_mapping")
    _uses(FSDPModule._get_fsdp_state, "_get_module_fsdp_state")
    _uses(FSDPParamGroup.__init__, "fsdp_params", "_reset_sharded_params")
    _uses(FSDPParam.reset_sharded_param, "_module_info", "module", "param_name")
    _uses(FSDPParam._init_sharded_param, "sharded_param")
    _uses(FSDPParam.init_unsharded_param, "_unsharded_param")
    _expect({"_local_tensor", "_spec"} <= set(DTensor.__slots__), "the attributes of a DTensor")
    _expect(_StridedShard(0, split_factor=2).split_factor == 2, "the split factor of a placement")
    attrgetter("compute_local_shape_and_global_offset")(_utils)
