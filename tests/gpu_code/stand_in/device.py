"""A GPU whose memory is this process's, and whose processor is the PTX executor."""

import collections
import contextlib
import functools
import weakref
from unittest import mock

import torch

from fused_dist_adam.kernels import fused, gpu, selection

from .. import ptx

# Neither is the default, so that a launch which ignores them is noticed.
INDEX, STREAM = 3, 0x57EA30

parse = functools.cache(ptx.parse)


class Device:
    """While entered, the kernels' host code takes CPU tensors for tensors on GPU number `INDEX`."""

    def __init__(self):
        self.current = 0
        self.launches = []  # kernel names
        self.uploads = []  # host tensors
        self.stored = collections.Counter()  # as in `ptx.GlobalMemory`, over all launches
        self.only_blocks = None  # a slice, to run a part of each grid
        self._exposed = {}

    def __enter__(self):
        data_ptr, upload, upload_once = torch.Tensor.data_ptr, gpu.upload, fused._upload_once

        def expose(tensor):
            with torch._C.DisableTorchFunctionSubclass():  # which would take this for an unknown method
                address = data_ptr(tensor)
            self._exposed[address, tensor.nbytes] = weakref.ref(tensor.untyped_storage())
            return address

        def recorded(upload):
            def record(table, device):
                self.uploads.append(table.clone())
                return upload(table.clone(), device)

            return record

        self._patches = contextlib.ExitStack()
        for patch in (
            mock.patch.object(torch.Tensor, "data_ptr", expose),
            mock.patch.object(gpu, "require", lambda device: None),
            mock.patch.object(gpu, "selected", self._selected),
            mock.patch.object(gpu, "device_and_stream", lambda device: (INDEX, STREAM)),
            mock.patch.object(gpu, "upload", recorded(upload)),
            mock.patch.object(fused, "_upload_once", recorded(upload_once)),
            mock.patch.dict(selection._AUTO_ORDER, cpu=selection._AUTO_ORDER["cuda"]),
            mock.patch.object(selection, "_announced", set()),
        ):
            self._patches.enter_context(patch)
        return self

    def __exit__(self, *error):
        self._patches.close()

    @contextlib.contextmanager
    def _selected(self, device):
        previous, self.current = self.current, INDEX
        try:
            yield
        finally:
            self.current = previous

    def allocations(self):
        """Kernels may touch the live tensors whose address the host took, and not the rest of their storage."""
        self._exposed = {span: storage for span, storage in self._exposed.items() if storage() is not None}
        return [(address, size) for address, size in self._exposed if size]

    def launch(self, kernel, arguments, *, index, stream, **shape):
        if (self.current, index, stream) != (INDEX, INDEX, STREAM):
            raise ptx.Fault(f"{kernel.name} went to stream {stream:#x} of GPU {index}, with GPU {self.current} current")
        self.launches.append(kernel.name)
        memory = ptx.GlobalMemory(self.allocations())
        ptx.launch(kernel, arguments, memory, only_blocks=self.only_blocks, **shape)
        self.stored += memory.stored
