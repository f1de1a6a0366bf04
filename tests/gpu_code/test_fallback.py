"""When Triton fails on one of two real ranks, both move to the next backend before any state changes."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from .stand_in import cuda
from .stand_in.device import Device
from .stand_in.triton_driver import Driver
from .training import Script, weights

TRITON_BACKEND = "fused_dist_adam.kernels.triton_backend"

pytestmark = pytest.mark.compiled


@pytest.fixture
def on_two_gpus(ranks, extension, tmp_path_factory):
    folder = extension.folder

    def serve(function):
        built = cuda.Extension(folder)
        with Device() as device, Driver(device), built.running_on(device, built.ptx("sm_90")):
            return function(dist.get_rank(), device)

    cache = str(tmp_path_factory.getbasetemp() / "triton")
    return lambda function: ranks(2).run(serve, function, env={"TRITON_CACHE_DIR": cache})


@contextlib.contextmanager
def missing_triton():
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, TRITON_BACKEND)
        patch.setitem(sys.modules, "triton", None)
        yield


def failing_compiler():
    error = RuntimeError("ptxas is broken")
    return mock.patch("triton.compiler.compiler.get_cache_manager", side_effect=error)


def step(script, model, optimizer, rank):
    script.backward(model, optimizer, script.batches(0, rank))
    script.update(model, optimizer)
    return weights(model)


@pytest.mark.parametrize(
    ("fault", "reason", "has_extension"),
    [
        (missing_triton, "import of triton halted", True),
        (failing_compiler, "ptxas is broken", True),
        (failing_compiler, "ptxas is broken", False),
    ],
    ids=["missing", "first compile", "and no extension"],
)
def test_all_ranks_fall_back_together(on_two_gpus, fault, reason, has_extension):
    script = Script(clip="torch")

    def train(rank, device):
        with (
            fault() if rank == 1 else contextlib.nullcontext(),
            contextlib.nullcontext() if has_extension or rank == 1 else cuda.installed(None),
            pytest.warns(RuntimeWarning, match=f"triton backend is unavailable on rank 1: {reason}"),
        ):
            model, optimizer = script.build()
        device.launches.clear()
        result = step(script, model, optimizer, rank)
        assert "update_kernel" not in device.launches  # nvcc mangles its names
        assert bool(device.launches) == has_extension
        return optimizer.backend, result

    for backend, result in on_two_gpus(train):
        assert backend == ("cuda" if has_extension else "torch")
        torch.testing.assert_close(result, script.reference(2, steps=1))


def test_a_variant_that_first_compiles_in_step_falls_back_before_the_update(on_two_gpus):
    """Only a step shows that the gradients are bf16. The kernels of both backends give the same bits."""
    script = Script({"grad_mode": "external"}, torch.bfloat16)

    def train(rank, device):
        expected = step(script, *script.with_options(backend="cuda").build(), 0)
        model, optimizer = script.build()
        assert optimizer.backend == "triton"
        with (
            failing_compiler() if rank == 1 else contextlib.nullcontext(),
            pytest.warns(RuntimeWarning, match="rank 1"),
        ):
            assert torch.equal(step(script, model, optimizer, 0), expected)
        assert optimizer.backend == "cuda"
        assert {float(state["step"]) for state in optimizer.state.values()} == {1}

    on_two_gpus(train)


def test_a_backend_asked_for_by_name_raises_on_all_ranks(on_two_gpus):
    def train(rank, device):
        error = pytest.raises(RuntimeError, match="triton backend is unavailable on rank 1")
        with missing_triton() if rank == 1 else contextlib.nullcontext(), error:
            Script({"backend": "triton"}).build()

    on_two_gpus(train)
