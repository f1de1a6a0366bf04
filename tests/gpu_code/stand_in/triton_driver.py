"""A driver for Triton, so that `kernel[grid](...)` goes through its real binder and compiler to the executor."""

import collections
import contextlib
import importlib
import struct
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from .device import INDEX, STREAM, parse

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_SCALARS = {"i32": "i", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}


class Driver:
    """While entered, Triton starts with nothing compiled. With `execute=False` it compiles and launches nothing."""

    def __init__(self, device, target="sm_90", execute=True):
        self.utils = self
        self._device = device
        self._target = TARGETS[target]
        self._execute = execute
        self._caches = []

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(mock.patch.object(triton.runtime.driver, "_active", self))
        self._patches.enter_context(
            mock.patch.object(torch.version, "hip", "7" if self._target.backend == "hip" else None)
        )
        for kernel in vars(importlib.import_module("fused_dist_adam.kernels.triton_backend")).values():
            if isinstance(kernel, triton.JITFunction):
                self._caches.append(collections.defaultdict(kernel.create_binder))
                self._patches.enter_context(mock.patch.object(kernel, "device_caches", self._caches[-1]))
        return self

    def __exit__(self, *error):
        for kernel in self.compiled:
            kernel.module = None  # or Triton 3.8 would later ask the real driver to unload it
        self._patches.close()

    @property
    def compiled(self):
        return [kernel for cache in self._caches for kernels, *_ in cache.values() for kernel in kernels.values()]

    def get_current_device(self):
        return self._device.current

    def get_current_stream(self, index):
        return STREAM if index == INDEX else 0

    def get_current_target(self):
        return self._target

    def get_device_properties(self, index):
        return {"max_shared_mem": 48 * 1024}

    def load_binary(self, name, binary, shared, index):
        module, function, registers, spills, max_threads = object(), index, 0, 0, 1024
        return module, function, registers, spills, max_threads

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, index, packed_metadata, launch_metadata, enter_hook, exit_hook, *values):
            assert (y, z) == (1, 1)
            if not self._execute:
                return
            (compiled,) = (kernel for kernel in self.compiled if kernel.metadata is metadata)
            typed = zip(source.signature.values(), values, strict=True)
            arguments = [_pack(kind, value) for kind, value in typed if kind != "constexpr"]
            self._device.launch(
                parse(compiled.asm["ptx"])[metadata.name],
                [*arguments, bytes(8), bytes(8)],  # Triton appends two scratch pointers, null unless it needs them
                index=index,
                stream=stream,
                grid=x,
                threads=32 * metadata.num_warps,
                dynamic_shared=metadata.shared,
            )

        return launch


def _pack(kind, value):
    return struct.pack("Q", value.data_ptr()) if kind.startswith("*") else struct.pack(_SCALARS[kind], value)
