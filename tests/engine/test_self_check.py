"""On a torch whose private parts have changed, building an optimizer fails, and says why."""

import functools
import importlib
import pkgutil
from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fused_dist_adam import AdamW
from fused_dist_adam._platform import checkpoint_calls, self_check

GONE = "gone"
DCP = "torch.distributed.checkpoint"
DDP = "torch.nn.parallel.DistributedDataParallel"
FSDP = "torch.distributed.fsdp._fully_shard"


def ignored(*args, **kwargs):
    return None


def rewritten(module):
    """A function of torch's that no longer uses any of the names that it did."""
    function = eval("lambda *args, **kwargs: None")
    function.__module__ = module
    return function


def accepting_everything(*args, **kwargs):
    return mock.Mock(check=lambda *tensors: True)


# What is changed, its replacement, and what the error then names.
CHANGES = [
    ("torch._C._storage_Use_Count", lambda address: 1, "use count of a storage"),
    ("torch.Tensor._use_count", lambda tensor: 1, "use count of a tensor"),
    ("torch._C._dynamo.guards.TensorGuards", accepting_everything, "TensorGuards"),
    ("torch._assert_async", ignored, "_assert_async"),
    ("torch.Tensor._make_wrapper_subclass", lambda kind, shape: None, "unexpected keyword"),
    ("torch._C._set_throw_on_mutable_data_ptr", ignored, "_set_throw_on_mutable_data_ptr"),
    ("torch.autograd.profiler._is_profiler_enabled", GONE, "_is_profiler_enabled"),
    ("torch.optim.Optimizer.register_state_dict_post_hook", ignored, "optimizer's hooks"),
    ("torch.optim.Optimizer.register_load_state_dict_pre_hook", ignored, "optimizer's hooks"),
    ("torch.amp.GradScaler.unscale_", ignored, "GradScaler"),
    (f"{DCP}.state_dict._get_optim_state_dict", GONE, "_get_optim_state_dict"),
    (f"{DCP}.default_planner.create_default_local_load_plan", lambda wanted, metadata, strict: None, "'state_dict'"),
    (f"{DCP}.state_dict.get_state_dict", rewritten(f"{DCP}.state_dict"), "does not call _get_optim_state_dict"),
    (f"{DCP}.state_dict_saver._save_state_dict", lambda state_dict, no_dist, process_group: None, "use_collectives"),
    (f"{DCP}.planner_helpers._create_read_items", rewritten(f"{DCP}.planner_helpers"), "does not call create_read"),
    ("torch.distributed._composable_state._insert_module_state", rewritten("torch.x"), "_module_state_mapping"),
    (f"{FSDP}._fsdp_param.FSDPParam.init_unsharded_param", rewritten("torch.x"), "_unsharded_param"),
    (f"{FSDP}._fsdp_param_group.FSDPParamGroup.__init__", rewritten("torch.x"), "fsdp_params"),
    ("torch.distributed.tensor.DTensor.__slots__", ["_local", "_spec"], "attributes of a DTensor"),
    ("torch.distributed.tensor._utils.compute_local_shape_and_global_offset", GONE, "compute_local_shape"),
    (f"{DDP}.__init__", rewritten("torch.x"), "does not use module"),
    (f"{DDP}._ddp_init_helper", rewritten("torch.x"), "does not use reducer"),
    (f"{DDP}._pre_forward", rewritten("torch.x"), "require_backward_grad_sync"),
    (f"{DDP}._post_forward", rewritten("torch.x"), "prepare_for_backward"),
    (f"{DDP}.register_comm_hook", rewritten("torch.x"), "_set_comm_hook_name"),
    ("torch.distributed.algorithms.join.Joinable.__init__", rewritten("torch.x"), "_join_config"),
    ("torch.distributed.Reducer._remove_autograd_hooks", GONE, "_remove_autograd_hooks"),
    ("torch.nn.modules.module._global_module_registration_hooks", OrderedDict(), "registration of modules"),
    ("fused_dist_adam._platform.torch_private.backward_id", lambda: -1, "id of a backward pass"),  # bound at import
    ("torch._C._current_autograd_node", ignored, "current autograd node"),
    ("torch._C._will_engine_execute_node", lambda node: True, "_will_engine_execute_node"),
    ("torch.autograd.Variable._execution_engine", "without callbacks", "end of backward"),
    ("torch.Tensor.register_post_accumulate_grad_hook", ignored, "tensor's hooks"),
    ("sys.getrefcount", lambda kind: 1 if "NeverApplied" in kind.__name__ else 2, "classes of autograd nodes"),
    ("torch.utils.checkpoint.CheckpointFunction._backward_cls", object, "reentrant checkpoint's node"),
    ("torch._dynamo.compiled_autograd.in_compiled_autograd_region", GONE, "in_compiled_autograd_region"),
    ("torch._C._distributed_c10d.AllToAllOptions", GONE, "AllToAllOptions"),
    ("torch.distributed.ProcessGroup._get_sequence_number_for_group", GONE, "_get_sequence_number_for_group"),
    ("torch.distributed.distributed_c10d._get_process_group_store", GONE, "_get_process_group_store"),
    ("torch.distributed.ProcessGroupGloo._Options", GONE, "_Options"),
]


@contextmanager
def as_in_a_new_process():
    """The check runs again, and the functions that it wraps a second time are put back afterwards."""
    self_check.check_torch(is_distributed=True)
    with ExitStack() as stack:
        for name in ("state_dict", "state_dict_saver", "state_dict_loader", "planner_helpers", "default_planner"):
            stack.enter_context(mock.patch.dict(vars(importlib.import_module(f"{DCP}.{name}"))))
        for module, name in ((self_check, "_run"), (checkpoint_calls, "install")):
            stack.enter_context(mock.patch.object(module, name, functools.cache(getattr(module, name).__wrapped__)))
        yield


def build():
    return AdamW([torch.ones(2, device="cpu", requires_grad=True)])


@pytest.mark.parametrize("index", range(len(CHANGES)), ids=[".".join(change[0].split(".")[-2:]) for change in CHANGES])
def test_a_changed_private_call_stops_the_constructor(ranks, index):
    def script():
        path, replacement, named = CHANGES[index]
        owner, _, name = path.rpartition(".")
        with as_in_a_new_process():
            with pytest.MonkeyPatch.context() as patch:
                target = pkgutil.resolve_name(owner)
                if replacement == GONE:
                    patch.delattr(target, name)
                elif replacement == "without callbacks":
                    patch.setattr(target, name, mock.Mock(run_backward=getattr(target, name).run_backward))
                else:
                    patch.setattr(target, name, replacement)
                for _ in range(2):
                    with pytest.raises(RuntimeError, match=f"has changed a private part .*{named}.* 2.11 to 2.16"):
                        build()
            build()

    ranks(2).run(script)


def test_the_check_runs_once_and_leaves_the_script_alone():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(f"the script's mode saw {func}")

    with as_in_a_new_process(), mock.patch("torch._assert_async", wraps=torch._assert_async) as probed:
        random_state = torch.get_rng_state()
        with torch.inference_mode(), torch.device("meta"), Refusing():
            self_check.check_torch(is_distributed=True)
        build()
        assert probed.call_count == 1 and torch.get_rng_state().equal(random_state)
