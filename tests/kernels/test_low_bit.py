"""8-bit moments and stochastic rounding, on every backend."""

import dataclasses
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fused_dist_adam.kernels import Master, Operands, Precision
from fused_dist_adam.kernels.low_bit import Codes, decode_moments, encode_moments
from fused_dist_adam.kernels.native import CpuBackend
from fused_dist_adam.kernels.torch_backend import TorchBackend
from tests.gpu import kernels
from tests.gpu.variants import CODED, name

from .conftest import CPU, INTERPRETED
from .harness import BF16, FP32, Parameter, coefficients_of, examples, precision_of, step
from .reference import Settings

RARER = [
    Precision(BF16, BF16, torch.int8, Master.COPY, BF16),
    Precision(BF16, FP32, torch.int8, Master.NONE, BF16),
    Precision(FP32, BF16, torch.int8, Master.NONE, FP32),
    Precision(FP32, FP32, torch.int8, Master.COPY, BF16),
]


def blank(weights, precision=CODED[2], **others):
    numel = len(weights)
    codes = torch.zeros(numel, dtype=torch.int8), torch.zeros(numel, dtype=torch.uint8)
    return Operands(0, precision, 0, weights, *codes, headers=torch.zeros(-(-numel // 32), dtype=torch.int32), **others)


def update(backend, fragment, grad, settings):
    backend.prepare_update([fragment], CPU)([grad], coefficients_of([settings]))
    return decode_moments(Codes(fragment.exp_avg, fragment.exp_avg_sq, fragment.headers))


def murmur_finalizer(index, count):
    x = (index + count * 0x9E3779B9) % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def rounded_block(first_moments, second_moments, noise):
    """The format in exact arithmetic on the values, without their bits. The second moments are normal or zero."""

    def logarithm(value):  # linear between the powers of two
        mantissa, exponent = math.frexp(value)
        return exponent - 2 + 2 * Fraction(mantissa)

    logarithms = [logarithm(v) for v in second_moments if v]
    for levels in 128, 64, 32, 16, 8:  # in each power of two
        top = math.ceil(max(logarithms) * levels)
        if top - math.floor(min(logarithms) * levels) < 255:
            break
    new_v, roots = [], []
    for v, bits in zip(second_moments, noise, strict=True):
        level = max(math.floor(logarithm(v) * levels + Fraction(bits >> 16, 2**16)), top - 254)
        new_v.append(2.0 ** (level // levels) * (1 + level % levels / levels) if v else 0.0)
        roots.append(2.0 ** ((level // levels + 1) // 2 if v else -63))
    ratios = [m / root for m, root in zip(first_moments, roots, strict=True)]
    unit = 2.0 ** math.ceil(math.log2(max(map(abs, ratios)) / 127))
    dithered = torch.tensor(ratios) / unit + (torch.tensor([bits % 2**16 for bits in noise]) + 0.5) / 2**16
    return [code * unit * root for code, root in zip(dithered.floor().tolist(), roots, strict=True)], new_v


def test_the_moments_are_those_of_the_format_in_exact_arithmetic(backend):
    generator, first_index, settings = torch.Generator().manual_seed(0), 2**32 - 96, Settings(beta1=0, beta2=0, step=7)
    octaves = torch.tensor([0.5, 1.5, 3, 6, 12, 25] * 3).repeat_interleave(32)[:-5]
    grad = 2 ** -(octaves * torch.rand(len(octaves), generator=generator))
    grad[::3] *= -1
    grad[::17] = 0
    m, v = update(backend, blank(torch.zeros_like(grad), first_index=first_index), grad, settings)
    for start in range(0, len(grad), 32):
        block = slice(start, start + 32)
        noise = [murmur_finalizer(first_index + start + place, 7) for place in range(len(grad[block]))]
        expected = rounded_block(grad[block].tolist(), grad[block].square().tolist(), noise)
        assert (m[block].tolist(), v[block].tolist()) == expected


@pytest.mark.parametrize("beta1", [0.999, 0.9999])
def test_the_smallest_momentum_decays_at_its_rate_beside_a_loud_neighbour(beta1):
    """Over all values of the noise, the mean of what is stored is what was to be stored."""
    m, v = torch.zeros(2**16, 32), torch.ones(2**16, 32)
    m[:, :3] = torch.tensor([127, beta1, -beta1])
    noise = torch.arange(2**16, dtype=torch.int32).repeat_interleave(32)
    stored = decode_moments(encode_moments(m.flatten(), v.flatten(), noise))[0].view(-1, 32).double()
    assert stored.mean(dim=0)[:3].tolist() == pytest.approx([127, beta1, -beta1], rel=0, abs=2**-16)


@pytest.mark.parametrize("precision", CODED[:1] if INTERPRETED else CODED + RARER, ids=name)
def test_an_update_matches_float64_and_the_reference_bit_for_bit(backend, precision):
    kernels.assert_same_bits(*(kernels.check_update(each, CPU, precision) for each in (backend, TorchBackend())))


@pytest.mark.slow
@examples(12 if INTERPRETED else 40)
@given(st.integers(0, 1000), st.integers(-85, 70), st.sampled_from([0, 2, 9, 40]), st.sampled_from([0.999, 0.5, 0.0]))
def test_gradients_of_any_size_give_the_references_bits_which_survive_decoding(
    fused_backend, seed, size, spread, beta2
):
    """From those whose squares underflow to those whose squares overflow, on weights with stale remainders."""
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(530, generator=generator).to(BF16)
    weights[:8] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 3.38e38, 1e-40, -1e-40])
    remainders = torch.randint(-128, 128, (530,), generator=generator, dtype=torch.int8)
    ours, theirs = (blank(weights.clone(), CODED[1], master=remainders.clone()) for _ in range(2))
    for count in range(1, 4):
        grad = torch.randn(530, generator=generator) * 2 ** (size - spread * torch.rand(530, generator=generator))
        grad *= torch.rand(530, generator=generator) < 0.9
        update(TorchBackend(), theirs, grad, Settings(beta2=beta2, step=count))
        moments = update(fused_backend, ours, grad, Settings(beta2=beta2, step=count))
        kernels.assert_same_bits([ours], [theirs])
        if moments[0].nan_to_num(0).abs().max() <= 2**62:  # a larger one counts as an overflow
            noise = torch.randint(-(2**31), 2**31, (530,), generator=generator, dtype=torch.int32)
            again = decode_moments(encode_moments(*moments, noise))
            torch.testing.assert_close(again, moments, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [math.inf, math.nan, 1e30], ids=["inf", "nan", "its square overflows"])
def test_an_overflow_stays_in_its_element_and_spares_the_rest_of_its_block(backend, bad):
    grad = torch.randn(512, generator=torch.Generator().manual_seed(0))
    broken, clean = blank(torch.ones(512)), blank(torch.ones(512))
    others = torch.arange(512) != 40
    for count, value in enumerate([bad, 1.0, 1.0], 1):
        m, v = update(backend, broken, grad.where(others, value), Settings(step=count))
        update(backend, clean, grad.where(others, 0), Settings(step=count))
        assert m[40].isnan() and v[40].isnan()
    assert broken.param[40].isnan() and torch.equal(broken.param[others], clean.param[others])


def test_bf16_moments_are_rounded_without_bias_and_alike_on_all_backends(backend):
    def stepped(backend):
        parameter = Parameter(precision_of(state=BF16), 4096, amsgrad=True)
        for moment in parameter.moments.values():
            moment.fill_(1)
        parameter.grad.fill_(2)
        step(backend, [parameter], [Settings(beta1=0.999, beta2=0.9995, step=5)])  # to nearest, all would stay 1
        return torch.stack(list(parameter.moments.values()))

    moments = stepped(backend)
    assert moments.double().mean(dim=1).tolist() == pytest.approx([1.001, 1.0015, 1.0015], abs=2e-4)
    assert torch.equal(moments, stepped(TorchBackend()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"headers": torch.zeros(1, dtype=torch.int32)}, "headers of row 0 must be 2 contiguous"),
        ({"exp_avg_sq": torch.zeros(33, dtype=torch.int8)}, "exp_avg_sq of row 0 must be 33 contiguous torch.uint8"),
        ({"max_exp_avg_sq": torch.zeros(33, dtype=torch.int8)}, "have no max_exp_avg_sq"),
        ({"precision": Precision(BF16, FP32, torch.int8, Master.REMAINDER, BF16)}, "do not support"),
        ({"precision": Precision(BF16, FP32, FP32, Master.BYTE_REMAINDER, BF16)}, "do not support"),
    ],
)
def test_operands_that_would_corrupt_memory_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        CpuBackend(CPU).prepare_update([dataclasses.replace(blank(torch.zeros(33)), **change)], CPU)
