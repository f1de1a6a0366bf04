"""Importing this imports Megatron-Bridge and lets it run on the CPU. As on_cpu.py, it needs a process of its own."""

import builtins
import functools
import linecache
import sys
import types
from unittest import mock

import torch

from tests.integrations.megatron import on_cpu

# Bridge imports these whether or not a run uses them. The first two need CUDA.
_ABSENT = ("transformer_engine", "modelopt", "datasets", "torch.utils.tensorboard")


class _Absent(types.ModuleType):
    """Has every class, function and submodule, so that it can be imported from. None of them does anything."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name.lstrip("_")[0].isupper() else _Absent(name)

    def __call__(self, *args, **kwargs):
        """The loop asks ModelOpt for its distillation hook, which is None for other models."""


def _import(name, *args, real=builtins.__import__, **kwargs):
    """Only unindented imports in Bridge get a stand-in. One inside a `try` has a fallback that really computes."""
    if name.startswith(_ABSENT):
        frame = sys._getframe(1)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if frame.f_globals["__name__"].startswith("megatron.bridge") and not line.startswith(" "):
            return _Absent(name)
    return real(name, *args, **kwargs)


def _nothing(*args, **kwargs):
    pass


def _as_base_class(missing_layer, bases):
    return (type("MissingLayer", (torch.nn.Module,), {}),)


on_cpu.install()
builtins.__import__ = _import
# megatron-core puts mocks in place of Transformer Engine's layers, and Bridge's models inherit from them.
with mock.patch.object(mock.NonCallableMock, "__mro_entries__", _as_base_class, create=True):
    from megatron.bridge.training import initialize, pretrain, setup, train  # noqa: F401

setup.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
setup.set_jit_fusion_options = initialize.compile_helpers = _nothing
torch.cuda.get_rng_state = torch.get_rng_state
torch.cuda.set_rng_state = torch.set_rng_state
