"""Choosing a backend: errors that give the reason, and one notice when falling back."""

import sys
import warnings

import pytest
import torch

from fused_dist_adam.__main__ import main
from fused_dist_adam.kernels import native, select_backend, selection

from .conftest import CPU
from .harness import PRECISIONS, precision_of

PLAIN = [precision_of()]
DOUBLE = [precision_of(torch.float64, grad=torch.float64, state=torch.float64)]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(selection, "_announced", set())


def test_the_default_on_a_cpu_is_the_native_kernel_for_every_dtype_combination():
    assert select_backend("auto", CPU, PRECISIONS).name == "cpu"


def test_a_float64_model_gets_the_torch_backend_without_a_notice():
    assert select_backend("auto", CPU, DOUBLE).name == "torch"
    with pytest.raises(RuntimeError, match="only the torch backend computes in float64"):
        select_backend("cpu", CPU, DOUBLE)


def test_a_misspelt_backend_lists_the_choices():
    with pytest.raises(ValueError, match=r"'Triton' is unknown.*'auto', 'triton', 'cuda', 'cpu', 'torch'"):
        select_backend("Triton", CPU, PLAIN)


@pytest.mark.parametrize(
    ("name", "device", "reason"),
    [
        ("triton", "cpu", "needs tensors on a GPU"),
        ("cuda", "cpu", "needs tensors on a GPU|not built"),
        ("cpu", "meta", "needs tensors on the CPU"),
    ],
)
def test_a_backend_asked_for_by_name_raises_with_the_reason(name, device, reason):
    with pytest.raises(RuntimeError, match=f'The {name} backend is unavailable: .*({reason}).*backend="auto"'):
        select_backend(name, torch.device(device), PLAIN)


def test_without_the_extension_there_is_one_notice_that_names_what_was_lost(monkeypatch):
    monkeypatch.setitem(sys.modules, "fused_dist_adam.kernels._cpu", None)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        assert [select_backend("auto", CPU, PLAIN).name for _ in range(3)] == ["torch"] * 3
    (notice,) = notices
    assert "not fused" in str(notice.message) and "C++17 compiler" in str(notice.message)


def test_an_extension_built_from_other_source_is_not_called(monkeypatch):
    monkeypatch.setattr(native, "LAYOUT", (*native.LAYOUT[:-1], 99))
    with pytest.raises(RuntimeError, match="another version of the source; reinstall"):
        select_backend("cpu", CPU, PLAIN)


def test_a_kernel_that_computes_nothing_is_not_chosen(monkeypatch):
    monkeypatch.setattr(native.CpuBackend, "launch_update", lambda self, launch: None)
    with pytest.warns(RuntimeWarning, match="self-test gave a wrong result"):
        assert select_backend("auto", CPU, PLAIN).name == "torch"


def test_a_backend_that_fails_on_another_rank_is_dropped_here_too():
    peer_problems = iter(["it was not built", None])
    with pytest.warns(RuntimeWarning, match="cpu backend is unavailable on rank 1: it was not built"):
        backend = select_backend("auto", CPU, PLAIN, agree=lambda problem: [problem, next(peer_problems)])
    assert backend.name == "torch"


def test_running_the_package_prints_versions_and_each_backends_status(capsys):
    main([])
    lines = {line[:16].strip(): line[17:] for line in capsys.readouterr().out.splitlines()}
    assert lines["torch"] == torch.__version__
    assert lines["cpu backend"].startswith("available") and lines["torch backend"].startswith("available")
    assert lines["triton backend"].startswith("available" if torch.cuda.is_available() else "unavailable: it needs")
