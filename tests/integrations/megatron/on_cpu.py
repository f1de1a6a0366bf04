"""Lets Megatron, which assumes CUDA, run on the CPU. It patches torch for good, so it needs a process of its own."""

import contextlib
import functools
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


def _nothing(*args, **kwargs):
    pass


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


def _reusing(create_group):
    """Each layout makes dozens of groups and never frees them, and every gloo group has a thread that polls."""
    made = {}

    def create(ranks=None, *args, backend=None, **kwargs):
        key = tuple(ranks or ())
        if backend == "gloo":  # Megatron destroys these
            return create_group(ranks, *args, backend=backend, **kwargs)
        if key not in made:
            made[key] = create_group(ranks, *args, backend=backend, **kwargs)
        return made[key]

    return create


@functools.cache
def install():
    vars(typing).setdefault("override", typing_extensions.override)  # all that 0.19 needs of Python 3.12
    for name in _FACTORIES:  # first, since Megatron has them as default arguments
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.dist_checkpointing.strategies import filesystem_async
        from megatron.core.transformer import torch_norm
        from megatron.core.transformer.moe import moe_utils

    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.synchronize = torch.cuda.set_device = _nothing
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = _Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.type = _type
    tensor_parallel.model_parallel_cuda_manual_seed = _nothing  # so dropout must be 0
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    parallel_state.create_group = _reusing(parallel_state.create_group)
    # Write checkpoints from threads. Megatron's helper processes would outlive a rank that is killed.
    filesystem_async.mp = types.SimpleNamespace(get_context=lambda method: multiprocessing.dummy)
    torch_norm.WrappedTorchNorm.__new__ = _layer_norm  # Megatron's own refuses sequence parallelism
    vars(moe_utils).setdefault("te_general_gemm", None)


def pretend_to_pretrain(patch):
    """What `megatron.training` asks of a GPU besides. `patch` is a pytest MonkeyPatch."""
    from megatron.training import arguments, initialize, training

    def start(**kwargs):
        with patch.context() as only_here:
            only_here.setattr(torch.cuda, "device_count", lambda: 1)
            return initialize.initialize_megatron(allow_no_cuda=True, **kwargs)

    patch.setattr(training, "initialize_megatron", start)
    patch.setattr(training, "set_jit_fusion_options", _nothing)
    patch.setattr(initialize, "_compile_dependencies", _nothing)
    patch.setattr(arguments, "get_device_arch_version", lambda: 9)
    patch.setattr(torch.cuda, "get_rng_state", torch.get_rng_state)
