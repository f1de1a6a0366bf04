"""Stand-ins for a CUDA stream and a CUDA graph: what would make the host wait, and what a replay would do."""

import contextlib
import sys
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from fused_dist_adam._platform import cuda, cuda_graphs
from fused_dist_adam.comm import hosts, rendezvous
from fused_dist_adam.kernels import native

_aten = torch.ops.aten
_thread = threading.local()


def _current():
    return getattr(_thread, "stream", None)


def enqueue(command):
    """Run device work that torch's dispatcher does not see: a kernel of ours, or a part of a collective."""
    with _disable_current_modes() if _current() else contextlib.nullcontext():
        command()
    if isinstance(_current(), Graph):
        _current().commands.append(command)


class Stream(TorchDispatchMode):
    """While entered, it takes every tensor of this thread for a GPU's. It needs `gpu_branches`."""

    def __init__(self):
        super().__init__()
        self.syncs = []  # what would have made the host wait
        self.uploads = []  # tuples of numbers that went to the device without that

    def __enter__(self):
        _thread.stream = self
        return super().__enter__()

    def __exit__(self, *error):
        _thread.stream = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a gradient handle; the operations that it stands for come back here
        if _makes_the_host_wait(func, args):
            self.syncs.append(str(func))
        return func(*args, **(kwargs or {}))


def _makes_the_host_wait(func, args):
    if func.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func.overloadpacket is _aten.lift_fresh:  # `torch.tensor(...)` and `tensor[i] = 1` copy from pageable memory
        return True
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class Graph(Stream):
    """A replay repeats the device's work at the same addresses, without the host's. Unlike CUDA's, a capture runs."""

    def __init__(self):
        super().__init__()
        self.commands = []

    def __enter__(self):
        cuda_graphs.note_capture(self)
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        first = super().__torch_dispatch__(func, types, args, kwargs)

        def repeat():
            for old, new in zip(tree_leaves(first), tree_leaves(func(*args, **(kwargs or {}))), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        if first is not NotImplemented and func.namespace == "aten":
            self.commands.append(repeat)
        return first

    @torch.no_grad()
    def replay(self):
        for command in self.commands:
            command()


class _Event:
    """The end of a copy to the host. The values arrive only when the host asks, so reading too early is noticed."""

    def __init__(self, arrive):
        self._arrive = arrive

    def synchronize(self):
        if _current():
            _current().syncs.append("event")
        self.query()

    def query(self):
        with _disable_current_modes():
            self._arrive()
        return True


class _Pinned(torch.Tensor):
    """A tensor on the host, which can be read without waiting."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __int__(self):
        return torch._C.TensorBase.tolist(self)[0]

    def numpy(self):
        with _disable_current_modes():
            return torch._C.TensorBase.numpy(self)


@contextlib.contextmanager
def gpu_branches():
    """Make the package take its branches for a GPU, on CPU tensors."""
    upload = cuda.upload

    def record_upload(values, *arguments):
        with _disable_current_modes():
            if _current():
                _current().uploads.append(values)
            return upload(values, *arguments)

    def download(tensor):
        with _disable_current_modes():
            values, host = tensor.clone(), torch.full_like(tensor, -1)
            return host.as_subclass(_Pinned), _Event(lambda: host.copy_(values))

    def is_capturing(device):
        return isinstance(_current(), Graph)

    def noted(name):
        def method(tensor, *args, **kwargs):
            if _current():
                _current().syncs.append(name)
            return getattr(torch._C.TensorBase, name)(tensor, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, method)

    def enqueued(name):
        launch = getattr(native.CpuBackend, name)
        return mock.patch.object(native.CpuBackend, name, lambda *arguments: enqueue(lambda: launch(*arguments)))

    replacements = [
        (cuda.upload, record_upload),
        (cuda.download, download),
        (cuda.is_asynchronous, lambda device: True),
        (cuda.is_capturing, is_capturing),
    ]
    modules = [module for name, module in sys.modules.items() if name.startswith("fused_dist_adam.")]
    with contextlib.ExitStack() as patches:
        for patch in (
            *(
                mock.patch.object(module, old.__name__, new)
                for module in modules
                for old, new in replacements
                if getattr(module, old.__name__, None) is old
            ),
            *map(noted, ("tolist", "numpy", "cpu")),
            *map(enqueued, ("launch_update", "launch_norm", "launch_sum")),
            mock.patch.object(torch.Tensor, "is_cpu", property(lambda tensor: isinstance(tensor, _Pinned))),
            mock.patch.object(rendezvous, "as_tensor", lambda values: hosts.as_tensor(values).as_subclass(_Pinned)),
        ):
            patches.enter_context(patch)
        yield
