"""Lets Megatron, which assumes CUDA, run on the CPU. It patches torch for good, so it needs a process of its own."""

import contextlib
import functools
import importlib.util
import multiprocessing.dummy
import sys
import types
import typing
import warnings

import torch
import torch.distributed.optim  # it compiles with TorchScript, which cannot read the patched factories
import typing_extensions

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "randn", "rand", "zeros_like", "empty_like")


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        pass

    def record_event(self):
        return types.SimpleNamespace(synchronize=_nothing)


def _nothing(*args, **kwargs):
    pass


def _warn(message, category=None, stacklevel=1, source=None, *, skip_file_prefixes=(), warn=warnings.warn):
    warn(message, category, stacklevel + 1, source)


def _is_cuda(device):
    return str(device).startswith("cuda")


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _type(tensor, *args, **kwargs):
    answer = torch._C.TensorBase.type(tensor, *args, **kwargs)
    asked_by_megatron = sys._getframe(1).f_globals["__name__"].startswith("megatron.")
    return answer.replace("torch.", "torch.cuda.") if asked_by_megatron and isinstance(answer, str) else answer


def _layer_norm(cls, config, hidden_size, eps=1e-5, **kwargs):
    norm = torch.nn.LayerNorm(hidden_size, eps=eps)
    for param in norm.parameters():
        param.sequence_parallel = config.sequence_parallel
    return norm


def _as_if_from_gpu(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _reusing(parallel_state):
    """Each layout makes dozens of groups, which takes long, and every gloo group has a thread that polls."""
    create_group, made = parallel_state.create_group, {}

    def create(ranks=None, *args, backend=None, **kwargs):
        key = tuple(ranks or ())
        if backend == "gloo":  # Megatron destroys these
            return create_group(ranks, *args, backend=backend, **kwargs)
        if key not in made:
            made[key] = create_group(ranks, *args, backend=backend, **kwargs)
            if made[key] in parallel_state._global_process_group_list:  # from 0.21, Megatron destroys those too
                parallel_state._global_process_group_list.remove(made[key])
        return made[key]

    return create


@functools.cache
def install():
    if sys.version_info < (3, 12):  # all that 0.19 and 0.21 need of it
        typing.override = typing_extensions.override
        warnings.warn = _warn
    for name in _FACTORIES:  # first, since Megatron has them as default arguments
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    unpickle_storage = torch.storage._load_from_bytes
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.transformer import torch_norm
        from megatron.core.transformer.moe import moe_utils, token_dispatcher

    # Megatron puts its own in place, so a tensor that a rank returns would make the test's process import Megatron.
    torch.storage._load_from_bytes = unpickle_storage
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.synchronize = torch.cuda.set_device = _nothing
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = _Stream
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.stream = contextlib.nullcontext
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.type = _type
    tensor_parallel.model_parallel_cuda_manual_seed = _nothing  # so dropout must be 0
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    parallel_state.create_group = _reusing(parallel_state)
    # Before 0.21, Megatron writes checkpoints from processes, which would outlive a rank that is killed. Use threads.
    if importlib.util.find_spec(writer := "megatron.core.dist_checkpointing.strategies.filesystem_async"):
        importlib.import_module(writer).mp = types.SimpleNamespace(get_context=lambda method: multiprocessing.dummy)
    torch_norm.WrappedTorchNorm.__new__ = _layer_norm  # Megatron's own refuses sequence parallelism
    token_dispatcher.maybe_move_tensor_to_cpu = _as_if_from_gpu
    vars(moe_utils).setdefault("te_general_gemm", None)


def pretend_to_pretrain(patch):
    """What `megatron.training` asks of a GPU besides. `patch` is a pytest MonkeyPatch."""
    from megatron.training import arguments, initialize, training

    def start(**kwargs):
        with patch.context() as only_here:
            only_here.setattr(torch.cuda, "device_count", lambda: 1)
            return initialize.initialize_megatron(allow_no_cuda=True, **kwargs)

    patch.setattr(training, "initialize_megatron", start)
    for warm_up in {"set_jit_fusion_options", "warmup_training_kernels"} & vars(training).keys():
        patch.setattr(training, warm_up, _nothing)
    patch.setattr(initialize, "_compile_dependencies", _nothing)
    patch.setattr(arguments, "get_device_arch_version", lambda: 9)
    patch.setattr(torch.cuda, "get_rng_state", torch.get_rng_state)
