"""Parameters as the kernels see them, each tensor between guard bytes, and a way to step them."""

import itertools
import math

import torch
from hypothesis import HealthCheck, Phase, settings

from fused_dist_adam.kernels import Column, Master, Operands, Precision

from . import reference
from .conftest import CPU, INTERPRETED

FP32, BF16, FP16 = DTYPES = torch.float32, torch.bfloat16, torch.float16
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
SCALE_BLOCK = 128
GUARD, GUARD_BYTE = 4096, 0x5A

WEIGHT_FORMATS = [  # param, master, rounding
    *((dtype, master, dtype) for dtype in DTYPES for master in (Master.NONE, Master.COPY)),
    (BF16, Master.REMAINDER, BF16),
    (FP32, Master.COPY, BF16),
    (FP32, Master.COPY, FP16),
]
STATE_FORMATS = [(FP32, False), (BF16, False), (FP16, False), (BF16, True), (FP16, True)]
PRECISIONS = [
    Precision(param, grad, state, master, rounding, scaled)
    for (param, master, rounding), grad, (state, scaled) in itertools.product(WEIGHT_FORMATS, DTYPES, STATE_FORMATS)
]


def precision_of(param=FP32, master=Master.NONE, rounding=None, grad=FP32, state=FP32, scaled=False):
    return Precision(param, grad, state, master, rounding or param, scaled)


def describe(precision):
    dtypes = (precision.param, precision.rounding, precision.grad, precision.state)
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    return "-".join([precision.master.name, *names, *["scaled"] * precision.scaled])


def examples(count):
    """The interpreter is hundreds of times slower than the other backends, so it gets fewer, and no shrinking."""
    return settings(
        max_examples=count // 4 if INTERPRETED else count,
        phases=[Phase.generate] if INTERPRETED else [Phase.generate, Phase.shrink],
        derandomize=True,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def split(master):
    """The remainder format, in arithmetic on the unsigned bits."""
    unsigned = bits(master).long() % 2**32
    high = (unsigned + 2**15) // 2**16
    return high.to(torch.int16).view(BF16), (unsigned - high * 2**16).to(torch.int16)


class Parameter:
    """Random operands and a gradient. `shifts` misaligns them, by so many elements each."""

    def __init__(self, precision, numel, amsgrad=False, shifts=(0,), grad_offset=0, seed=0):
        self.precision, self.numel, self.grad_offset = precision, numel, grad_offset
        self._shifts, self._buffers = itertools.cycle(shifts), []
        generator = torch.Generator().manual_seed(seed)
        weight, grad, *moments = torch.randn(5, numel, generator=generator)

        self.param = self._guarded(weight.to(precision.param))
        self.master = None
        if precision.master != Master.NONE:
            self.master = self._guarded(weight if precision.master == Master.COPY else split(weight)[1])
        self.set_weight(weight)
        self.grad_tensor = self._guarded(torch.cat([torch.full((grad_offset,), math.nan), grad]).to(precision.grad))
        self.grad = self.grad_tensor[grad_offset:]

        self.scales = None
        if precision.scaled:
            exponents = torch.randint(-3, 4, (3 * math.ceil(numel / SCALE_BLOCK),), generator=generator)
            self.scales = self._guarded(2.0**exponents).view(3, -1) if numel else torch.empty(3, 0)
        moments = (moments[0], moments[1].square() + 0.01, moments[2].square())[: 2 + amsgrad]
        self.moments = {
            name: self._guarded(values.to(precision.state)) for name, values in zip(MOMENTS, moments, strict=False)
        }

    def _guarded(self, values):
        start = GUARD + next(self._shifts) * values.itemsize
        buffer = torch.full((start + values.nbytes + GUARD,), GUARD_BYTE, dtype=torch.uint8)
        self._buffers.append((buffer, start, start + values.nbytes))
        return buffer[start : start + values.nbytes].view(values.dtype).copy_(values)

    def assert_guards_intact(self):
        for buffer, start, end in self._buffers:
            assert (buffer[:start] == GUARD_BYTE).all() and (buffer[end:] == GUARD_BYTE).all()

    def memory(self):
        return torch.cat([buffer for buffer, _, _ in self._buffers])

    def set_weight(self, weight):
        if self.precision.master == Master.REMAINDER:
            param, master = split(weight)
        else:
            param, master = weight.to(self.precision.rounding), weight
        self.param.copy_(param)
        if self.master is not None:
            self.master.copy_(master)

    def zero_moments(self):
        for moment in self.moments.values():
            moment.zero_()

    def weight(self):
        if self.precision.master == Master.REMAINDER:
            return (bits(self.param).long() * 2**16 + self.master).to(torch.int32).view(FP32)
        return (self.param if self.master is None else self.master).float().clone()

    def moment(self, name):
        values = self.moments[name].double()
        if self.scales is None:
            return values
        return values * self.scales[MOMENTS.index(name)].repeat_interleave(SCALE_BLOCK)[: self.numel]

    def operands(self, row):
        return Operands(
            row, self.precision, self.grad_offset, self.param, master=self.master, scales=self.scales, **self.moments
        )


def coefficients_of(all_settings):
    matrix = torch.empty(len(all_settings), len(Column))
    for row, s in zip(matrix, all_settings, strict=True):
        columns = {
            Column.ACTIVE: s.active,
            Column.GRAD_SCALE: s.grad_scale,
            Column.L2: 0 if s.decoupled else s.weight_decay,
            Column.DECAY: 1 - s.lr * s.weight_decay if s.decoupled else 1,
            Column.ONE_MINUS_BETA1: 1 - s.beta1,
            Column.BETA2: s.beta2,
            Column.ONE_MINUS_BETA2: 1 - s.beta2,
            Column.STEP_SIZE: s.lr / (1 - s.beta1**s.step),
            Column.INV_SQRT_CORRECTION: (1 - s.beta2**s.step) ** -0.5,
            Column.EPS: s.eps,
            Column.STEP: s.step,
        }
        row.copy_(torch.tensor([float(columns[column]) for column in Column]))
    return matrix


def step(backend, parameters, all_settings):
    """Rows run against the order of the fragments, so that a kernel which confuses the two fails."""
    fragments = [parameter.operands(len(parameters) - 1 - index) for index, parameter in enumerate(parameters)]
    grads = [parameter.grad_tensor for parameter in parameters]
    backend.prepare_update(fragments, CPU)(grads, coefficients_of(all_settings[::-1]))


def assert_step_matches_float64(backend, parameters, all_settings):
    before = [(p.memory(), p.grad.clone()) for p in parameters]
    expected = [
        reference.adam(s, p.grad, p.weight(), *map(p.moment, p.moments))
        for p, s in zip(parameters, all_settings, strict=True)
    ]
    step(backend, parameters, all_settings)
    for parameter, s, results, (memory, grad) in zip(parameters, all_settings, expected, before, strict=True):
        parameter.assert_guards_intact()
        assert torch.equal(bits(parameter.grad), bits(grad))
        if s.active:
            _assert_holds(parameter, results)
        else:
            assert torch.equal(parameter.memory(), memory)


def _assert_holds(parameter, results):
    precision = parameter.precision
    for name, (exact, size) in results.items():
        if name == "weight":
            actual, stored_as = parameter.weight(), precision.param if precision.master == Master.NONE else FP32
        else:
            actual, stored_as = parameter.moment(name), precision.state
        info = torch.finfo(stored_as)
        smallest_step = info.smallest_normal * info.eps
        if precision.scaled and name != "weight" and parameter.numel:
            smallest_step *= exact.abs().max() / 2**13
        steps = 1 if precision.dithers and name != "weight" else 0.5  # stochastic rounding may go either way
        allowed = 8 * torch.finfo(FP32).eps * size + info.eps * steps * exact.abs() + smallest_step
        wrong = ~((actual - exact).abs() <= allowed)
        assert not wrong.any(), f"{name} of {describe(precision)}: {actual[wrong][:3]}, not {exact[wrong][:3]}"

    if precision.master == Master.COPY:
        assert torch.equal(parameter.param, parameter.master.to(precision.rounding).to(precision.param))
    elif precision.master == Master.REMAINDER:
        assert torch.equal(parameter.param, split(parameter.weight())[0])
