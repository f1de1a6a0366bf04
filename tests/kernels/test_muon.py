"""Muon's two kernels against float64, at every alignment and with lengths that end inside a tile."""

import pytest

from fused_dist_adam.kernels.torch_backend import TorchBackend
from tests.gpu import kernels
from tests.gpu.variants import MUON, name

from .conftest import CPU


@pytest.mark.parametrize("precision", MUON, ids=name)
def test_each_formula_matches_float64_and_has_the_same_bits_on_all_backends(backend, precision):
    ours = kernels.check_update(backend, CPU, precision)
    kernels.assert_same_bits(ours, kernels.check_update(TorchBackend(), CPU, precision))
