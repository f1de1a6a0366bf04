"""The dtype combinations that the optimizer can ask of a fused kernel. amsgrad and alignment are chosen at run time."""

import itertools

import torch

from fused_dist_adam.kernels import Formula, Master, Precision

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
_NAMES = {FP32: "fp32", BF16: "bf16", FP16: "fp16"}

_WEIGHTS = [  # param, master, rounding
    *((dtype, Master.NONE, dtype) for dtype in _NAMES),
    *((dtype, Master.COPY, dtype) for dtype in _NAMES),
    (FP32, Master.COPY, BF16),
    (FP32, Master.COPY, FP16),
    (BF16, Master.REMAINDER, BF16),
]
_STATES = [(FP16, True), (BF16, True), (BF16, False), (FP16, False), (FP32, False)]  # dtype, scaled


def _precision(weights, grad, state):
    param, master, rounding = weights
    return Precision(param, grad, state[0], master, rounding, state[1])


ALL = [_precision(*choice) for choice in itertools.product(_WEIGHTS, _NAMES, _STATES)]

# What the default options give: gradients are fp32 when sharded, and of the weight's type in a group of one.
MAIN = [
    Precision(FP32, FP32, FP32, Master.NONE, FP32),
    *(Precision(BF16, grad, FP32, Master.REMAINDER, BF16) for grad in (FP32, BF16)),
    *(Precision(FP16, grad, FP32, Master.COPY, FP16) for grad in (FP32, FP16)),
]

# Weights, gradients and moments each have code of their own, so with `MAIN` these reach every compile-time branch.
OTHERS = [
    _precision(*choice)
    for choice in zip(
        [weights for weights in _WEIGHTS if all(weights != (p.param, p.master, p.rounding) for p in MAIN)],
        itertools.cycle(_NAMES),
        itertools.cycle(_STATES),
    )
]

# With 8-bit moments. The first three are what the default options give, and the last takes CUDA's general kernel.
CODED = [
    *(Precision(BF16, grad, torch.int8, Master.BYTE_REMAINDER, BF16) for grad in (BF16, FP32)),
    Precision(FP32, FP32, torch.int8, Master.NONE, FP32),
    Precision(FP16, FP16, torch.int8, Master.COPY, FP16),
]

# Muon's two kernels, for what the default options give; and then for each other branch.
MUON = [
    *(Precision(BF16, grad, FP32, Master.NONE, BF16, formula=Formula.MOMENTUM) for grad in (FP32, BF16)),
    *(Precision(p.param, BF16, FP32, p.master, p.rounding, formula=Formula.DESCENT) for p in MAIN if p.grad == FP32),
    Precision(BF16, FP16, BF16, Master.NONE, BF16, formula=Formula.MOMENTUM),
    Precision(FP32, BF16, FP32, Master.COPY, BF16, formula=Formula.DESCENT),
]


def name(precision):
    master = {Master.NONE: "", Master.COPY: "+copy"}.get(precision.master, "+rest")
    rounding = "" if precision.rounding == precision.param else f"-as-{_NAMES[precision.rounding]}"
    state = "8-bit" if precision.is_coded else "scaled-" * precision.scaled + _NAMES[precision.state]
    formula = "" if precision.formula == Formula.ADAM else f"{precision.formula.name.lower()}:"
    return f"{formula}w={_NAMES[precision.param]}{master}{rounding},g={_NAMES[precision.grad]},m={state}"
