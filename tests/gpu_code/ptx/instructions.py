"""What each instruction computes. A pattern spells out every modifier that it accepts, so any other one fails.

The approximate forms of arithmetic (`div.full`, `sqrt.approx`, `.ftz`) are absent on purpose: the kernels must not
use them.
"""

import functools
import operator
import re

import numpy as np

from .errors import Misaligned, UnknownInstruction
from .threads import TYPES, bits_of, split_address

INT = r"([su](?:16|32|64))"
BITS = r"(b(?:16|32|64))"
FLOAT = r"(f32|f64)"
ANY = r"([bsuf](?:8|16|32|64))"
CACHE_HINTS = r"(?:\.(?:nc|ca|cg|cs|lu|wb|L1::\w+))*"

_TABLE = []


def instruction(pattern):
    """Register `function(threads, *groups of the pattern, *operands)`."""

    def register(function):
        _TABLE.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def decode(opcode):
    for pattern, function in _TABLE:
        if match := pattern.fullmatch(opcode):
            return function, match.groups()
    raise UnknownInstruction(opcode)


def _elementwise(pattern, function):
    @instruction(pattern)
    def apply(t, kind, d, *sources):
        t.set(d, function(*(t.get(source, kind) for source in sources)))


def _fma(a, b, c):
    wide = np.float64 if a.itemsize == 4 else np.longdouble
    return (a.astype(wide) * b + c).astype(a.dtype)


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b  # towards zero


for _pattern, _function in {
    rf"add\.{INT}": operator.add,
    rf"sub\.{INT}": operator.sub,
    rf"mul\.lo\.{INT}": operator.mul,
    rf"mad\.lo\.{INT}": lambda a, b, c: a * b + c,
    rf"div\.{INT}": _quotient,
    rf"rem\.{INT}": np.fmod,
    rf"min\.{INT}": np.minimum,
    rf"max\.{INT}": np.maximum,
    r"neg\.([sf](?:16|32|64))": operator.neg,
    r"abs\.([sf](?:16|32|64))": np.abs,
    r"and\.(pred|b\d\d)": operator.and_,
    r"or\.(pred|b\d\d)": operator.or_,
    r"xor\.(pred|b\d\d)": operator.xor,
    r"not\.(pred|b\d\d)": operator.invert,
    rf"add(?:\.rn)?\.{FLOAT}": operator.add,
    rf"sub(?:\.rn)?\.{FLOAT}": operator.sub,
    rf"mul(?:\.rn)?\.{FLOAT}": operator.mul,
    rf"fma\.rn\.{FLOAT}": _fma,
    rf"div\.rn\.{FLOAT}": operator.truediv,
    rf"rcp\.rn\.{FLOAT}": np.reciprocal,
    rf"sqrt\.rn\.{FLOAT}": np.sqrt,
    r"cvt\.rpi\.f32\.(f32)": np.ceil,
    r"cvt\.rpi\.ftz\.f32\.(f32)": lambda a: np.ceil(np.where(np.abs(a) < 2.0**-126, a * 0, a)),
    r"cvt\.rmi\.f32\.(f32)": np.floor,
    r"cvt\.rmi\.ftz\.f32\.(f32)": lambda a: np.floor(np.where(np.abs(a) < 2.0**-126, a * 0, a)),
    rf"min\.{FLOAT}": np.fmin,
    rf"max\.{FLOAT}": np.fmax,
    r"min\.NaN\.(f32)": np.minimum,
    r"max\.NaN\.(f32)": np.maximum,
    rf"copysign\.{FLOAT}": lambda sign, magnitude: np.copysign(magnitude, sign),
    r"cvta\.to\.global\.(u64)": lambda address: address,
}.items():
    _elementwise(_pattern, _function)


@instruction(r"(add|sub|mul)\.rn\.f32x2")
def on_pairs(t, name, d, a, b):
    t.set(
        d, getattr(operator, name)(t.get(a, "b64").view(np.float32), t.get(b, "b64").view(np.float32)).view(np.uint64)
    )


@instruction(r"abs\.f16x2")
def absolute_pair(t, d, a):
    t.set(d, t.get(a, "b32") & 0x7FFF7FFF)


@instruction(r"(?:mul|mad)\.wide\.([su])(16|32)")
def multiply_wide(t, sign, bits, d, a, b, c="0"):
    narrow, wide = sign + bits, f"{sign}{2 * int(bits)}"
    t.set(d, t.get(a, narrow).astype(TYPES[wide]) * t.get(b, narrow) + t.get(c, wide))


@instruction(r"(shl|shr)\.([bsu](?:16|32|64))")
def shift(t, direction, kind, d, a, amount):
    value = t.get(a, kind)
    amount = np.minimum(t.get(amount, "u32"), 8 * value.itemsize).astype(value.dtype)
    t.set(d, value << amount if direction == "shl" else value >> amount)


@instruction(r"bfe\.(u32|u64)")
def extract_bits(t, kind, d, a, start, length):
    mask = (1 << bits_of(t.get(length, "u8"))) - 1
    t.set(d, (bits_of(t.get(a, kind)) >> bits_of(t.get(start, "u8"))) & mask)


@instruction(r"bfe\.s32")
def extract_signed_bits(t, d, a, start, length):
    start, length = (t.get(operand, "u8").astype(np.int32) for operand in (start, length))
    if ((length == 0) | (start + length > 32)).any():
        raise UnknownInstruction("a signed bit field that is empty or leaves its word")
    t.set(d, t.get(a, "s32") << (32 - start - length) >> (32 - length))


@instruction(r"prmt\.b32")
def permute_bytes(t, d, a, b, selectors):
    source = bits_of(t.get(a, "u32")) | bits_of(t.get(b, "u32")) << 32
    result = np.zeros_like(source)
    for index in range(4):
        selector = bits_of(t.get(selectors, "u32")) >> 4 * index
        byte = source >> 8 * (selector & 7) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * index
    t.set(d, result)


@instruction(r"mov\.(pred|[bsuf](?:16|32|64))")
def move(t, kind, d, a):
    if isinstance(a, tuple):
        width = int(kind[1:]) // len(a)
        t.set(d, sum(bits_of(t.get(part, f"b{width}")) << width * index for index, part in enumerate(a)))
    elif isinstance(d, tuple):
        width, whole = int(kind[1:]) // len(d), t.get(a, kind)
        for index, part in enumerate(d):
            t.set(part, whole >> width * index)
    else:
        t.set(d, t.get(a, kind))


@instruction(rf"selp\.{ANY}")
def select(t, kind, d, a, b, condition):
    t.set(d, np.where(t.get(condition, "pred"), t.get(a, kind), t.get(b, kind)))


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge)(u?)\.{ANY}")
def compare(t, relation, unordered, kind, d, a, b):
    a, b = t.get(a, kind), t.get(b, kind)
    t.set(d, np.where(np.isnan(a) | np.isnan(b), bool(unordered), getattr(operator, relation)(a, b)))


@instruction(r"setp\.eq\.f16x2")
def compare_pairs(t, d, a, b):
    a, b = (t.get(operand, "b32").view(np.float16).reshape(-1, 2) for operand in (a, b))
    for predicate, equal in zip(d.split("|"), (a == b).T, strict=True):  # the low halves first
        t.set(predicate, equal)


@instruction(r"setp\.(nan|num)\.(f16|f32|f64)")
def compare_nan(t, wanted, kind, d, a, b):
    t.set(d, (np.isnan(t.get(a, kind)) | np.isnan(t.get(b, kind))) == (wanted == "nan"))


@instruction(r"cvt\.([su]\d+)\.([su]\d+)")
@instruction(r"cvt\.(f32|f64)\.(f16|f32)")
@instruction(r"cvt\.rn\.(f16|f32|f64)\.([su]16|[suf](?:32|64))")
def convert(t, to, kind, d, a):
    t.set(d, t.get(a, kind).astype(TYPES[to]))


@instruction(r"cvt\.(rzi|rmi)\.s32\.(f32|f64)")
def to_integer(t, rounding, kind, d, a):
    whole = (np.trunc if rounding == "rzi" else np.floor)(t.get(a, kind).astype(np.float64))
    t.set(d, np.nan_to_num(whole).clip(-(2**31), 2**31 - 1).astype(np.int32))


@instruction(r"cvt\.f32\.bf16")
def widen_bf16(t, d, a):
    t.set(d, bits_of(t.get(a, "u16")) << 16)


@instruction(r"cvt\.rn\.(bf16|f16x2|bf16x2)\.f32")
def narrow(t, to, d, *sources):
    result = np.uint64(0)
    for source in sources:  # the first goes to the high half
        value = t.get(source, "f32")
        bits = bits_of(value)
        half = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if "bf" in to else bits_of(value.astype(np.float16))
        result = result << 16 | np.where(np.isnan(value), 0x7FFF, half)
    t.set(d, result)


def _as_vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


@instruction(rf"ld\.param(?:\.v[24])?\.{ANY}")
def load_parameter(t, kind, d, address):
    name, offset = split_address(address)
    registers = _as_vector(d)
    values = np.frombuffer(t.arguments[name], TYPES[kind], len(registers), offset)
    for register, value in zip(registers, values[:, None], strict=True):
        t.set(register, value)


@instruction(rf"ld(?:\.(global|shared)(?:::cta)?)?{CACHE_HINTS}(?:\.v[248])?\.{ANY}")
def load(t, space, kind, d, address):
    registers = _as_vector(d)
    values = t.spaces[space or "global"].load(t.address(address, space), t.lanes, TYPES[kind], len(registers))
    for register, value in zip(registers, values, strict=True):
        t.set(register, value)


@instruction(rf"st(?:\.(global|shared)(?:::cta)?)?{CACHE_HINTS}(?:\.v[248])?\.{ANY}")
def store(t, space, kind, address, a):
    values = np.stack([t.get(source, kind) for source in _as_vector(a)])
    t.spaces[space or "global"].store(t.address(address, space), t.lanes, values)


# The executor runs the instructions below only once the whole warp or block has arrived, in lane order.


def _require_whole_warp(t, members):
    if (t.get(members, "s32") != -1).any():
        raise UnknownInstruction("an exchange within part of a warp")


@instruction(r"redux\.sync\.max\.([su]32)")
def warp_maximum(t, kind, d, a, members):
    _require_whole_warp(t, members)
    t.set(d, t.get(a, kind).reshape(-1, 32).max(axis=1).repeat(32))


def _matrix_words(t, address, matrix):
    """Eight lanes name the 16-byte rows of each 8x8 matrix, and every lane holds four bytes of it."""
    lane = t.lanes % 32
    rows = t.address(address, "shared")[np.arange(len(lane)) - lane + 8 * matrix + lane // 4]
    if (rows % 16).any():
        raise Misaligned("a matrix row in shared memory")
    return rows + 4 * (lane % 4)


@instruction(r"ldmatrix\.sync\.aligned\.m8n8\.x[124]\.shared\.b16")
def load_matrices(t, d, address):
    words = [_matrix_words(t, address, matrix) for matrix in range(len(d))]
    for register, addresses in zip(d, words, strict=True):
        t.set(register, t.spaces["shared"].load(addresses, t.lanes, TYPES["b32"], 1)[0])


@instruction(r"shfl\.sync\.(bfly|down|idx)\.b32")
def shuffle(t, mode, d, a, b, clamp, members):
    _require_whole_warp(t, members)
    if (t.get(clamp, "u32") != 31).any():
        raise UnknownInstruction("a shuffle within part of a warp")
    lane, b = t.lanes % 32, t.get(b, "s32") % 32
    source = {"bfly": lane ^ b, "down": lane + b, "idx": b}[mode]
    d, _, in_range = d.partition("|")
    t.set(d, t.get(a, "b32")[np.arange(len(lane)) + np.where(source < 32, source - lane, 0)])
    if in_range:
        t.set(in_range, source < 32)


@instruction(r"bar\.warp\.sync")
def warp_barrier(t, members):
    pass


@instruction(r"bar(?:rier)?\.sync")
def block_barrier(t, barrier):
    for memory in t.spaces.values():
        memory.barrier(t.lanes)
