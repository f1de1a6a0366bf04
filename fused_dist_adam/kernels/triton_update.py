"""The update of `interface.py` as one Triton launch over the tables of `table.py`, a program for each chunk."""

import triton
import triton.language as tl

from . import table
from .interface import Column, Formula, Master
from .table import FragmentField
from .triton_formats import (
    ALIGNMENT,
    BF16,
    FP32,
    INT8,
    INT16,
    SCALE_BLOCK,
    TILE,
    encode_moment,
    join_master,
    load,
    round_to,
    roundable_bits,
    split_weight,
    store,
    tile_mask,
    to_bits,
)
from .triton_low_bit import noise_seed, read_codes, tile_noise, write_codes

_CHUNK = tl.constexpr(table.UPDATE_CHUNK)
# One element a thread. At the size of a whole tile, Triton would give the loads the vector layout and the stores a
# scalar one, and move every value between the two through shared memory.
_MASKED_TILE = tl.constexpr(256)
_COPY = tl.constexpr(Master.COPY.value)
_REMAINDER = tl.constexpr(Master.REMAINDER.value)
_BYTE_REMAINDER = tl.constexpr(Master.BYTE_REMAINDER.value)
_ADAM = tl.constexpr(Formula.ADAM.value)
_MOMENTUM = tl.constexpr(Formula.MOMENTUM.value)

_FIELDS = tl.constexpr(len(FragmentField))
_NUMEL = tl.constexpr(FragmentField.NUMEL.value)
_ROW = tl.constexpr(FragmentField.ROW.value)
_GRAD_OFFSET = tl.constexpr(FragmentField.GRAD_OFFSET.value)
_PARAM = tl.constexpr(FragmentField.PARAM.value)
_MASTER = tl.constexpr(FragmentField.MASTER.value)
_EXP_AVG = tl.constexpr(FragmentField.EXP_AVG.value)
_EXP_AVG_SQ = tl.constexpr(FragmentField.EXP_AVG_SQ.value)
_MAX_EXP_AVG_SQ = tl.constexpr(FragmentField.MAX_EXP_AVG_SQ.value)
_SCALES = tl.constexpr(FragmentField.SCALES.value)
_HEADERS = tl.constexpr(FragmentField.HEADERS.value)
_FIRST_INDEX = tl.constexpr(FragmentField.FIRST_INDEX.value)

_COLUMNS = tl.constexpr(len(Column))
_ACTIVE = tl.constexpr(Column.ACTIVE.value)
_GRAD_SCALE = tl.constexpr(Column.GRAD_SCALE.value)
_L2 = tl.constexpr(Column.L2.value)
_DECAY = tl.constexpr(Column.DECAY.value)
_ONE_MINUS_BETA1 = tl.constexpr(Column.ONE_MINUS_BETA1.value)
_BETA2 = tl.constexpr(Column.BETA2.value)
_ONE_MINUS_BETA2 = tl.constexpr(Column.ONE_MINUS_BETA2.value)
_STEP_SIZE = tl.constexpr(Column.STEP_SIZE.value)
_INV_SQRT_CORRECTION = tl.constexpr(Column.INV_SQRT_CORRECTION.value)
_EPS = tl.constexpr(Column.EPS.value)
_STEP = tl.constexpr(Column.STEP.value)


# Otherwise a slice of a table at a new alignment would compile the kernel again.
@triton.jit(do_not_specialize=["fragments", "chunks", "grads", "coefficients"])
def update_kernel(
    fragments: tl.tensor,
    chunks: tl.tensor,
    grads: tl.tensor,
    coefficients: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    MASTER: tl.constexpr,
    ROUNDING: tl.constexpr,
    SCALED: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0).to(tl.int64) * 2
    owner = tl.load(chunk).to(tl.int64)
    fragment = fragments + owner * _FIELDS
    row = coefficients + tl.load(fragment + _ROW) * _COLUMNS
    grad = tl.load(grads + owner)
    if (grad == 0) | (tl.load(row + _ACTIVE) == 0):
        return

    # Everything that the tiles share is read here: the compiler cannot move a load past the stores of a loop.
    numel = tl.load(fragment + _NUMEL)
    grad += tl.load(fragment + _GRAD_OFFSET)
    param, master = tl.load(fragment + _PARAM), tl.load(fragment + _MASTER)
    exp_avg, exp_avg_sq = tl.load(fragment + _EXP_AVG), tl.load(fragment + _EXP_AVG_SQ)
    max_exp_avg_sq = tl.load(fragment + _MAX_EXP_AVG_SQ)
    scales, headers = tl.load(fragment + _SCALES), tl.load(fragment + _HEADERS)
    seed = noise_seed(tl.load(fragment + _FIRST_INDEX), tl.load(row + _STEP))
    operands = (numel, grad, param, master, exp_avg, exp_avg_sq, max_exp_avg_sq, scales, headers, seed)
    c = (
        tl.load(row + _GRAD_SCALE),
        tl.load(row + _L2),
        tl.load(row + _DECAY),
        tl.load(row + _ONE_MINUS_BETA1),
        tl.load(row + _BETA2),
        tl.load(row + _ONE_MINUS_BETA2),
        tl.load(row + _STEP_SIZE),
        tl.load(row + _INV_SQRT_CORRECTION),
        tl.load(row + _EPS),
    )

    start = tl.load(chunk + 1).to(tl.int64) * _CHUNK
    end = tl.minimum(start + _CHUNK, numel)
    aligned = ((grad | param | master | exp_avg | exp_avg_sq | max_exp_avg_sq) & (ALIGNMENT - 1)) == 0
    while aligned & (start + TILE <= end):
        if FORMULA == _ADAM:
            _update_tile(operands, c, start, None, PARAM, GRAD, STATE, MASTER, ROUNDING, SCALED)
        else:
            _muon_tile(operands, c, start, None, PARAM, GRAD, STATE, MASTER, ROUNDING, FORMULA)
        start += TILE
    while start < end:
        mask = tile_mask(start, end, _MASKED_TILE)
        if FORMULA == _ADAM:
            _update_tile(operands, c, start, mask, PARAM, GRAD, STATE, MASTER, ROUNDING, SCALED)
        else:
            _muon_tile(operands, c, start, mask, PARAM, GRAD, STATE, MASTER, ROUNDING, FORMULA)
        start += _MASKED_TILE


@triton.jit
def _update_tile(
    operands: tl.tuple,
    c: tl.tuple,
    start: tl.tensor,
    mask: tl.tensor | None,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    MASTER: tl.constexpr,
    ROUNDING: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    """The operations and their order are those of `csrc/adam.h`, so that all fused backends give the same bits."""
    numel, grad, param, master, exp_avg, exp_avg_sq, max_exp_avg_sq, scales, headers, seed = operands
    grad_scale, l2, decay, one_minus_beta1, beta2, one_minus_beta2, step_size, inv_sqrt_correction, eps = c

    g = load(grad, start, mask, GRAD)
    w = _read_weights(param, master, start, mask, PARAM, MASTER, ROUNDING)
    if STATE == INT8:
        m, v = read_codes((exp_avg, exp_avg_sq, headers), numel, start, mask)
    else:
        m = _read_moment(exp_avg, scales, 0, numel, start, mask, STATE, SCALED)
        v = _read_moment(exp_avg_sq, scales, 1, numel, start, mask, STATE, SCALED)
    noise = tile_noise(seed, start, g.numel)  # the compiler drops it for formats that round to nearest

    g = g * grad_scale + tl.where(l2 != 0, w, 0.0) * l2  # an infinite weight times 0 would be NaN
    m = m + (g - m) * one_minus_beta1
    v = v * beta2 + g * one_minus_beta2 * g
    u = v
    if STATE != INT8:  # noqa: SIM102, since this test is made at compile time and the next at run time
        if max_exp_avg_sq != 0:
            u = _read_moment(max_exp_avg_sq, scales, 2, numel, start, mask, STATE, SCALED)
            u = tl.where((u > v) | (u != u), u, v)
            _write_moment(max_exp_avg_sq, scales, 2, numel, start, mask, STATE, SCALED, u, noise >> 16)
    w = w * decay - tl.div_rn(step_size * m, tl.sqrt_rn(u) * inv_sqrt_correction + eps)

    if STATE == INT8:
        write_codes((exp_avg, exp_avg_sq, headers), numel, start, mask, m, v, noise)
    else:
        _write_moment(exp_avg, scales, 0, numel, start, mask, STATE, SCALED, m, noise)
        _write_moment(exp_avg_sq, scales, 1, numel, start, mask, STATE, SCALED, v, noise >> 16)
    _write_weights(param, master, start, mask, PARAM, MASTER, ROUNDING, w, noise)


@triton.jit
def _muon_tile(
    operands: tl.tuple,
    c: tl.tuple,
    start: tl.tensor,
    mask: tl.tensor | None,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    MASTER: tl.constexpr,
    ROUNDING: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    """The operations and their order are those of `csrc/muon.h`."""
    numel, grad, param, master, momentum, _exp_avg_sq, _max_exp_avg_sq, scales, _headers, seed = operands
    grad_scale, _l2, decay, one_minus_beta1, _beta2, one_minus_beta2, step_size, _correction, _eps = c

    g = load(grad, start, mask, GRAD)
    noise = tile_noise(seed, start, g.numel)
    if FORMULA == _MOMENTUM:
        g *= grad_scale
        m = load(momentum, start, mask, STATE)
        m = m + (g - m) * one_minus_beta1
        _write_moment(momentum, scales, 0, numel, start, mask, STATE, False, m, noise)
        store(param, start, mask, BF16, m + (g - m) * one_minus_beta2)
    else:
        w = _read_weights(param, master, start, mask, PARAM, MASTER, ROUNDING)
        _write_weights(param, master, start, mask, PARAM, MASTER, ROUNDING, w * decay - step_size * g, noise)


@triton.jit
def _read_weights(
    param: tl.tensor,
    master: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor | None,
    PARAM: tl.constexpr,
    MASTER: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    w = load(param, start, mask, PARAM)
    if MASTER == _REMAINDER:
        w = join_master(w, load(master, start, mask, INT16))
    elif MASTER == _BYTE_REMAINDER:
        w = join_master(w, load(master, start, mask, INT8) << 8)
    elif MASTER == _COPY and ROUNDING != FP32:
        copy = load(master, start, mask, FP32)
        unedited = round_to(copy, ROUNDING) == w
        if ROUNDING == BF16:  # the weight may come from a run that kept remainders
            unedited |= split_weight(copy) == w
        w = tl.where(unedited, copy, w)
    return w


@triton.jit
def _write_weights(
    param: tl.tensor,
    master: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor | None,
    PARAM: tl.constexpr,
    MASTER: tl.constexpr,
    ROUNDING: tl.constexpr,
    w: tl.tensor,
    noise: tl.tensor,
) -> None:
    if MASTER == _REMAINDER:
        store(master, start, mask, INT16, roundable_bits(w))
        store(param, start, mask, INT16, to_bits(split_weight(w)) >> 16)
    elif MASTER == _BYTE_REMAINDER:
        bits = roundable_bits(w) + (noise & 0xFF)
        store(master, start, mask, INT8, bits >> 8)
        store(param, start, mask, INT16, (bits + 0x8000) >> 16)
    else:
        if MASTER == _COPY:
            store(master, start, mask, FP32, w)
        if ROUNDING != PARAM:
            w = round_to(w, ROUNDING)
        store(param, start, mask, PARAM, w)


@triton.jit
def _tile_scales(
    scales: tl.tensor, SCALE_ROW: tl.constexpr, numel: tl.tensor, start: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the scales of a tile's rows, and which of them exist."""
    count = (numel + (SCALE_BLOCK - 1)) // SCALE_BLOCK
    blocks = start // SCALE_BLOCK + tl.arange(0, ROWS)
    return scales.to(tl.pointer_type(tl.float32)) + count * SCALE_ROW + blocks, blocks < count


@triton.jit
def _read_moment(
    moment: tl.tensor,
    scales: tl.tensor,
    SCALE_ROW: tl.constexpr,
    numel: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor | None,
    STATE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    values = load(moment, start, mask, STATE)
    if SCALED:
        pointers, present = _tile_scales(scales, SCALE_ROW, numel, start, values.shape[0])
        values *= tl.load(pointers, present, other=0)[:, None]
    return values


@triton.jit
def _write_moment(
    moment: tl.tensor,
    scales: tl.tensor,
    SCALE_ROW: tl.constexpr,
    numel: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor | None,
    STATE: tl.constexpr,
    SCALED: tl.constexpr,
    values: tl.tensor,
    dither: tl.tensor,
) -> None:
    """Plain bf16 is rounded with the low 16 bits of `dither`."""
    if SCALED:
        values, factors = encode_moment(values, STATE)
        pointers, present = _tile_scales(scales, SCALE_ROW, numel, start, values.shape[0])
        tl.debug_barrier()  # many threads read a scale, and one overwrites it
        tl.store(pointers, factors, present)
    if STATE == BF16 and not SCALED:
        store(moment, start, mask, INT16, (roundable_bits(values) + (dither & 0xFFFF)) >> 16)
    else:
        store(moment, start, mask, STATE, values)
