"""A backend's kernels against references. The same checks run on a GPU and on the stand-ins for one."""

import dataclasses
import itertools

import torch

from fused_dist_adam.kernels import Column, Formula, Master, Operands, Precision, Span
from fused_dist_adam.kernels.low_bit import CODE_BLOCK, Codes, decode_moments, encode_moments
from fused_dist_adam.kernels.precision import (
    REMAINDER_DTYPES,
    SCALE_BLOCK,
    decode_moment,
    encode_moment,
    narrow_remainder,
    new_scales,
    read_master,
    split_master,
)
from fused_dist_adam.kernels.table import NORM_CHUNK, SUM_CHUNK, UPDATE_CHUNK

from .variants import BF16, FP16, FP32

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
TENSORS = ("param", "master", *MOMENTS, "scales", "headers")
_MARGIN, _UNTOUCHED = 64, 77  # elements on each side of every tensor, and their value
_ROUNDING = 4 * torch.finfo(FP32).eps  # what fp32 arithmetic may lose, relative to the operands


@dataclasses.dataclass(frozen=True)
class Case:
    numel: int
    misaligned: tuple = ()  # the operands that start one element past a 16-byte boundary
    amsgrad: bool = False  # 8-bit moments go without
    active: bool = True


EDGES = [
    Case(UPDATE_CHUNK + 1024 + 131),
    Case(1024 + 1023, amsgrad=True),
    Case(0),
    Case(1),
    Case(130, active=False),
    *(Case(1029, (operand,), amsgrad=True) for operand in ("grad", "param", "master", *MOMENTS)),
]


class _Margins:
    """Places tensors on the device between elements that no kernel may write."""

    def __init__(self, device):
        self._device = device
        self._margins = []

    def place(self, values, shift=0):
        start = _MARGIN + shift
        whole = torch.full((start + values.numel() + _MARGIN,), _UNTOUCHED, dtype=values.dtype, device=self._device)
        self._margins += [whole[:start], whole[-_MARGIN:]]
        return whole[start:-_MARGIN].view(values.shape).copy_(values)

    def check(self):
        assert (torch.cat([margin.float() for margin in self._margins]) == _UNTOUCHED).all(), "wrote outside a tensor"


def _coefficients(row, active=True):
    values = {
        Column.ACTIVE: active,
        Column.GRAD_SCALE: 0.7 + 0.01 * row,
        Column.L2: 0.02 * (row % 2),
        Column.DECAY: 0.99,
        Column.ONE_MINUS_BETA1: 0.1,
        Column.BETA2: 0.95,
        Column.ONE_MINUS_BETA2: 0.05,
        Column.STEP_SIZE: 0.3,
        Column.INV_SQRT_CORRECTION: 1.7,
        Column.EPS: 1e-3,
        Column.STEP: 1 + 1000 * row,
    }
    return torch.tensor([values[column] for column in Column], dtype=FP32)


def random_fragment(case, row, precision):
    """Return a fragment in mid-training and its gradient, on the CPU."""
    generator = torch.Generator().manual_seed(row)
    w, edit, grad, *moments = torch.randn(6, case.numel, generator=generator)
    moments[1:] = [moment.square() + 0.01 for moment in moments[1:]]
    grad[5::1500], grad[6::1500], grad[7::500] = torch.nan, torch.inf, 0
    if precision.scaled:  # far below the largest of their block
        grad[9::50], moments[0][9::50], moments[1][9::50] = 0, 1e-9, 1e-10
    param, master = split_master(w) if precision.master in REMAINDER_DTYPES else (w.to(precision.rounding), w)
    param = param.to(precision.param, copy=True)
    param[3::7] = edit[3::7]  # the user's edits win over the master weight
    master = None if precision.master == Master.NONE else master
    first_index = 2**32 - 1000 * row  # the noise's index wraps around within some fragments
    if precision.is_coded:
        codes = _random_codes(grad, *moments[:2], generator)
        master = narrow_remainder(master, torch.int8) if precision.master == Master.BYTE_REMAINDER else master
        others = {"master": master, "headers": codes.headers, "first_index": first_index}
        return Operands(row, precision, 0, param, *codes[:2], **others), grad.to(precision.grad)
    scales = new_scales(case.numel, "cpu") if precision.scaled else None
    count = {Formula.ADAM: 2 + case.amsgrad, Formula.MOMENTUM: 1, Formula.DESCENT: 0}[precision.formula]
    stored = [moment.to(precision.state, copy=True) for moment in moments[:count]]
    for index in range(len(stored) if precision.scaled else 0):
        encode_moment(moments[index], stored[index], scales[index])
    fragment = Operands(row, precision, 0, param, *stored, master=master, scales=scales, first_index=first_index)
    return fragment, grad.to(precision.grad)


def _random_codes(grad, m, v, generator):
    """Spread the blocks over ever more powers of two, so that they need each size of level. It scales `grad` too."""
    spread = torch.arange(len(m)) // CODE_BLOCK % 7
    sizes = 2 ** -(torch.rand(len(m), generator=generator) * (2.0**spread - 1) / 3)
    m, v = m * sizes, torch.where(spread < 3, 1, v) * sizes**2
    grad *= sizes
    grad[11::90], m[11::90], v[11::90] = 0, 0, 0
    v[2100::3000] = torch.inf
    return encode_moments(m, v, torch.zeros(len(m), dtype=torch.int32))


def _map(fragment, function):
    tensors = {name: tensor for name in TENSORS if (tensor := getattr(fragment, name)) is not None}
    return dataclasses.replace(fragment, **{name: function(name, tensor) for name, tensor in tensors.items()})


def _decoded(fragment):
    values = {"weight": read_master(fragment.param, fragment.master, fragment.precision)}
    if fragment.headers is not None:
        values |= zip(
            MOMENTS, decode_moments(Codes(fragment.exp_avg, fragment.exp_avg_sq, fragment.headers)), strict=False
        )
    for index, name in enumerate(MOMENTS if fragment.headers is None else ()):
        if (stored := getattr(fragment, name)) is not None:
            values[name] = stored if fragment.scales is None else decode_moment(stored, fragment.scales[index])
    return {name: tensor.double() for name, tensor in values.items()}


def _adam(state, grad, coefficients):
    """Return each new value, and the size of the operands that its rounding error is relative to."""
    c, w = coefficients.double(), state["weight"]
    g = grad.double() * c[Column.GRAD_SCALE] + w * c[Column.L2]
    g_size = g.abs() + 2 * w.abs() * c[Column.L2]
    m = state["exp_avg"] * (1 - c[Column.ONE_MINUS_BETA1]) + g * c[Column.ONE_MINUS_BETA1]
    m_size = state["exp_avg"].abs() + g_size * c[Column.ONE_MINUS_BETA1]
    u = v = state["exp_avg_sq"] * c[Column.BETA2] + g.square() * c[Column.ONE_MINUS_BETA2]
    result = {"exp_avg": (m, m_size), "exp_avg_sq": (v, v + g_size.square())}
    if "max_exp_avg_sq" in state:
        u = torch.maximum(state["max_exp_avg_sq"], v)
        result["max_exp_avg_sq"] = (u, u + g_size.square())
    rate = c[Column.STEP_SIZE] / (u.sqrt() * c[Column.INV_SQRT_CORRECTION] + c[Column.EPS])
    return {**result, "weight": (w * c[Column.DECAY] - rate * m, w.abs() + rate * m_size)}


def _momentum(state, grad, coefficients):
    """As `_adam`. The direction takes the place of the weight."""
    c = coefficients.double()
    g = grad.double() * c[Column.GRAD_SCALE]
    m = state["exp_avg"] * (1 - c[Column.ONE_MINUS_BETA1]) + g * c[Column.ONE_MINUS_BETA1]
    direction = m * (1 - c[Column.ONE_MINUS_BETA2]) + g * c[Column.ONE_MINUS_BETA2]
    size = state["exp_avg"].abs() + g.abs()
    return {"exp_avg": (m, size), "weight": (direction.where(direction.isfinite(), torch.nan), size)}


def _descent(state, grad, coefficients):
    c, w = coefficients.double(), state["weight"]
    return {"weight": (w * c[Column.DECAY] - c[Column.STEP_SIZE] * grad.double(), w.abs() + grad.abs())}


_FORMULAS = {Formula.ADAM: _adam, Formula.MOMENTUM: _momentum, Formula.DESCENT: _descent}


def _storage_error(fragment, name, expected):
    """What rounding may cost a value that is stored as a float: half a step, or a whole one if it is stochastic."""
    precision = fragment.precision
    if name == "weight":
        storage = torch.finfo(precision.param if precision.master == Master.NONE else FP32)
        steps = 2**8 if precision.master == Master.BYTE_REMAINDER else 0.5
    else:
        storage, steps = torch.finfo(precision.state), 1 if precision.dithers else 0.5
    subnormal_step = storage.smallest_normal * storage.eps
    if precision.scaled and name != "weight":
        subnormal_step *= fragment.scales[MOMENTS.index(name)].double().repeat_interleave(SCALE_BLOCK)[: len(expected)]
    return storage.eps * steps * expected.abs() + subnormal_step


def _code_error(name, m, v):
    """The same for 8-bit moments, given both in float64. It depends on the other elements of the block."""

    def block_max(values):
        padded = torch.nn.functional.pad(values.nan_to_num(0, 0), (0, -len(values) % CODE_BLOCK))
        return padded.view(-1, CODE_BLOCK).amax(dim=1).repeat_interleave(CODE_BLOCK)[: len(values)]

    v = v.nan_to_num(0, 0)
    raised = torch.where(v > 0, v.maximum(block_max(v) * 2**-31), 0)
    if name == "exp_avg_sq":
        octaves = (block_max(v) * block_max(1 / v)).log2().clamp(2, 16)
        return raised - v + v * octaves / 120
    return block_max(m.abs() / v.sqrt()) * raised.sqrt() / 28  # a 64th of the largest ratio, and the roots are rough


def _check_fragment(before, after, grad, coefficients):
    actual, results = _decoded(after), _FORMULAS[before.precision.formula](_decoded(before), grad, coefficients)
    for name, (expected, size) in results.items():
        if before.precision.is_coded and name != "weight":
            error = _code_error(name, results["exp_avg"][0], results["exp_avg_sq"][0])
            expected = expected.where(expected.isfinite(), torch.nan)
        else:
            error = _storage_error(after, name, expected)
        allowed = _ROUNDING * size + error
        right = torch.where(
            expected.isfinite(),
            (actual[name] - expected).abs() <= allowed,
            torch.isclose(actual[name], expected, equal_nan=True),
        )
        wrong = (~right).nonzero().flatten()[:3]
        assert right.all(), (
            f"{name}{wrong.tolist()} of row {before.row} is {actual[name][wrong]}, not {expected[wrong]}"
        )


def assert_same_bits(fragments, others):
    """Processors differ in which NaN they produce, and in nothing else."""
    for fragment, other in zip(fragments, others, strict=True):
        for name in TENSORS:
            torch.testing.assert_close(getattr(fragment, name), getattr(other, name), rtol=0, atol=0, equal_nan=True)


def check_update(backend, device, precision, cases=EDGES):
    """Update all `cases` in one launch, and return the updated fragments on the CPU."""
    margins, fragments, grads = _Margins(device), [], []
    originals = [random_fragment(case, row, precision) for row, case in enumerate(cases)]
    for case, (fragment, grad) in zip(cases, originals, strict=True):
        placed = _map(fragment, lambda name, tensor, case=case: margins.place(tensor, name in case.misaligned))
        offset = 9 if "grad" in case.misaligned else 8
        fragments.append(dataclasses.replace(placed, grad_offset=offset))
        grads.append(margins.place(torch.cat([grad.new_full((offset,), torch.nan), grad])))
    coefficients = torch.stack([_coefficients(row, case.active) for row, case in enumerate(cases)])

    backend.prepare_update(fragments, device)(grads, coefficients.to(device))

    margins.check()
    results = [_map(fragment, lambda name, tensor: tensor.cpu()) for fragment in fragments]
    for case, (before, grad), after in zip(cases, originals, results, strict=True):
        if case.active:
            _check_fragment(before, after, grad, coefficients[before.row])
        else:
            assert_same_bits([before], [after])
    return results


def check_norm(backend, device, long=NORM_CHUNK + 2048 + 131):
    generator, margins = torch.Generator().manual_seed(0), _Margins(device)
    shapes = [(FP32, long, 0), (BF16, 2500, 8), (FP16, 2500, 8), (FP32, 2500, 1), (BF16, 2500, 3), (FP16, 1, 0)]
    values = [torch.randn(numel, generator=generator).to(dtype) for dtype, numel, _ in shapes]
    values += [torch.tensor(row) for row in ([3e38, -3e38], [1e-44], [1.0, torch.nan, 2.0], [-torch.inf], [])]
    offsets = [offset for *_, offset in shapes] + [0] * (len(values) - len(shapes))
    tensors = [margins.place(torch.cat([v.new_full((n,), 99), v])) for v, n in zip(values, offsets, strict=True)]
    rows = len(values) + 2  # row 0 has a span without a tensor, and row 1 has no span
    spans = [Span(rows - 1 - i, v.dtype, offsets[i], len(v)) for i, v in enumerate(values)]
    expected = torch.zeros(2, rows, dtype=torch.float64)
    for span, v in zip(spans, values, strict=True):
        expected[:, span.row] = torch.stack(
            [v.double().square().sum(), torch.cat([v.double().abs(), torch.zeros(1)]).max()]
        )

    result = backend.prepare_norm([*spans, Span(0, FP32, 0, 5)], rows, device)([*tensors, None])

    margins.check()
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-12, atol=0, equal_nan=True)
    return result


def check_sum(backend, device, shapes=((1, 0, 8), (2, 1, SUM_CHUNK + 72), (3, 1, 0), (7, 3, 136))):
    """Each shape is the number of parts, the first of them, and their length. NumPy adds up the expected bits."""
    generator = torch.Generator().manual_seed(0)
    for (count, first, numel), dtype, out_dtype in itertools.product(shapes, (FP32, BF16, FP16), (FP32, BF16)):
        values, exponents = torch.randn(2, count, numel, generator=generator)
        values = (values * 2 ** (6 * exponents).clamp(max=10)).to(dtype)  # so wide a range that the order matters
        values[:, 0::64], values[:, 1::64] = -0.0, torch.finfo(dtype).smallest_normal / 4
        values[0, 2::64], values[-1, 3::64] = torch.nan, -torch.inf
        values[:, 4::64], values[0, 4::64], values[-1, 4::128] = 0, 1 + 2**-7, 2**-8  # halfway between two bf16 values
        rows = values.float().roll(-first, 0).numpy()
        expected = torch.from_numpy(sum(rows[1:], rows[0])).to(out_dtype)
        margins = _Margins(device)
        parts, out = margins.place(values), margins.place(torch.ones(numel, dtype=out_dtype))

        backend.prepare_sum(parts, first, out)()

        margins.check()
        torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)
        assert out[0::64].signbit().all(), "lost the sign of a zero"
        torch.testing.assert_close(parts.cpu(), values, rtol=0, atol=0, equal_nan=True)


def check_far_end(backend, device, numel, zeros=torch.zeros):
    """Update and measure one long tensor that is zero except for its last elements. Its length may pass 2^31."""
    precision = Precision(BF16, BF16, BF16, Master.NONE, BF16)  # eight bytes an element in all
    before, tail_grad = random_fragment(Case(UPDATE_CHUNK), 0, precision)
    tail_grad.nan_to_num_(0, 0)

    def extended(tail):
        whole = zeros(numel, dtype=tail.dtype, device=device)
        whole[-len(tail) :] = tail
        return whole

    fragment, grad = _map(before, lambda name, tensor: extended(tensor)), extended(tail_grad)
    backend.prepare_update([fragment], device)([grad], _coefficients(0)[None].to(device))
    after = _map(fragment, lambda name, tensor: tensor[-len(tail_grad) :].cpu())
    _check_fragment(before, after, tail_grad, _coefficients(0))
    norm = backend.prepare_norm([Span(0, grad.dtype, 0, numel)], 1, device)([grad])
    expected = torch.stack([tail_grad.double().square().sum(), tail_grad.double().abs().max()])
    torch.testing.assert_close(norm.flatten().cpu(), expected, rtol=1e-12, atol=0)


def check_far_end_of_sum(backend, device, numel, zeros=torch.zeros):
    parts, out = zeros(2 * numel, dtype=BF16, device=device).view(2, numel), zeros(numel, dtype=FP32, device=device)
    parts[0, -8:], parts[1, -8:] = 1, 2
    backend.prepare_sum(parts, 1, out)()
    assert out[-16:].tolist() == [0] * 8 + [3] * 8
