"""The 8-bit moments of `low_bit.py` and the noise of `precision.py`, as Triton functions.

The operations are those of `csrc/low_bit.h` and `csrc/rounding.h`.
"""

import triton
import triton.language as tl

from . import low_bit
from .triton_formats import INT8, from_bits, load, magnitude_bits, store, tile_offsets, to_bits

_BLOCK = tl.constexpr(low_bit.CODE_BLOCK)
_THREADS = tl.constexpr(256)  # of a program, as `TritonBackend` launches it
_OVERFLOW = tl.constexpr(low_bit.OVERFLOW_CODE)
_LARGEST_FIRST = tl.constexpr(0x5E800000)  # the bits of `low_bit.LARGEST_FIRST_MOMENT`
_LARGEST_SECOND = tl.constexpr(low_bit.LARGEST_SECOND_MOMENT_BITS)
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_QUIET_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def noise_seed(first_index: tl.tensor, step: tl.tensor) -> tl.tensor:
    """What the hash adds to an element's place in its fragment. Only the low 32 bits count."""
    return first_index + step.to(tl.int32).to(tl.int64) * 0x9E3779B9


@triton.jit
def tile_noise(seed: tl.tensor, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """32 random bits, as int32, for each element of a tile."""
    x = tile_offsets(SIZE).to(tl.uint32) + (seed + start).to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return (x ^ (x >> 16)).to(tl.int32, bitcast=True)


@triton.jit
def read_codes(
    codes: tl.tuple, numel: tl.tensor, start: tl.tensor, mask: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor]:
    """Decode both moments of a tile. `codes` has the addresses of their codes and of the headers."""
    exp_avg, exp_avg_sq, headers = codes
    stored = load(exp_avg, start, mask, INT8)
    m_codes, v_codes = _as_blocks(stored), _as_blocks(load(exp_avg_sq, start, mask, INT8) & 0xFF)
    header = _load_headers(headers, numel, start, m_codes.shape[0])
    top, shift, unit = header & 0xFFFF, (header >> 16) & 31, (header >> 24) & 0xFF
    bits = tl.where(v_codes != 0, (v_codes + (top - 255)) << shift, 0)
    m = m_codes.to(tl.float32) * _power_of_two(unit) * _power_of_two((bits >> 24) + 64)
    m = from_bits(tl.where(m_codes == _OVERFLOW, _QUIET_NAN, to_bits(m)))
    v = from_bits(tl.where(m_codes == _OVERFLOW, _QUIET_NAN, bits))
    return tl.reshape(m, stored.shape), tl.reshape(v, stored.shape)


@triton.jit
def write_codes(
    codes: tl.tuple,
    numel: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor | None,
    exp_avg_values: tl.tensor,
    exp_avg_sq_values: tl.tensor,
    tile_of_noise: tl.tensor,
) -> None:
    exp_avg, exp_avg_sq, headers = codes
    m, bits, noise = _as_blocks(exp_avg_values), _as_blocks(to_bits(exp_avg_sq_values)), _as_blocks(tile_of_noise)
    overflowed = (magnitude_bits(m) > _LARGEST_FIRST) | (bits < 0) | (bits > _LARGEST_SECOND)
    m, bits = tl.where(overflowed, 0.0, m), tl.where(overflowed, 0, bits)

    highest = tl.max(bits, axis=1, keep_dims=True)
    lowest = _mirrored(tl.max(_mirrored(bits), axis=1, keep_dims=True))
    shift = tl.full(highest.shape, 16, tl.int32)
    for tried in tl.static_range(16, 20):
        shift += (_level_above(highest, tried) - (lowest >> tried) > 254).to(tl.int32)
    top = _level_above(highest, shift)
    level = tl.maximum((bits + (((noise >> 16) & 0xFFFF) << (shift - 16))) >> shift, top - 254)
    v_codes = tl.where(bits != 0, level - (top - 255), 0)

    ratio = m * _power_of_two(190 - tl.where(bits != 0, level >> (24 - shift), 0))
    unit = tl.maximum((tl.max(magnitude_bits(ratio), axis=1, keep_dims=True) + 0x1FFFF) >> 23, 96) - 6
    dither = from_bits(((noise & 0xFFFF) << 7) | 0x3F800040) - 1.0  # (16 random bits + 0.5) / 65536
    m_codes = tl.where(overflowed, _OVERFLOW, tl.floor(ratio * _power_of_two(254 - unit) + dither).to(tl.int32))

    store(exp_avg, start, mask, INT8, tl.reshape(m_codes, tile_of_noise.shape))
    store(exp_avg_sq, start, mask, INT8, tl.reshape(v_codes, tile_of_noise.shape))
    _store_headers(headers, numel, start, top | (shift << 16) | (unit << 24))


@triton.jit
def _as_blocks(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, (tile.numel // _BLOCK, _BLOCK))


@triton.jit
def _header_pointers(
    headers: tl.tensor, numel: tl.tensor, start: tl.tensor, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return, for each thread, a pointer to the header of its elements, and whether that exists.

    Given just one pointer for each block, Triton would move the headers between threads through shared memory.
    """
    blocks = tl.arange(0, _THREADS) // (_THREADS // BLOCKS)
    remaining = tl.minimum(numel - start, BLOCKS * _BLOCK).to(tl.int32)
    return headers.to(tl.pointer_type(tl.int32)) + start // _BLOCK + blocks, blocks * _BLOCK < remaining


@triton.jit
def _load_headers(headers: tl.tensor, numel: tl.tensor, start: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """Return the header of each element, as a row for each block."""
    pointers, present = _header_pointers(headers, numel, start, BLOCKS)
    own = tl.load(pointers, present, other=0)[:, None]
    return _as_blocks(tl.broadcast_to(own, (_THREADS, BLOCKS * _BLOCK // _THREADS)))


@triton.jit
def _store_headers(headers: tl.tensor, numel: tl.tensor, start: tl.tensor, column: tl.tensor) -> None:
    """It needs no barrier: a new header depends on what each thread of its block has read of the old one."""
    BLOCKS: tl.constexpr = column.shape[0]
    pointers, present = _header_pointers(headers, numel, start, BLOCKS)
    own = tl.reshape(tl.broadcast_to(column, (BLOCKS, _THREADS // BLOCKS)), (_THREADS,))
    tl.store(pointers, own, present & (tl.arange(0, _THREADS) % (_THREADS // BLOCKS) == 0))


@triton.jit
def _mirrored(bits: tl.tensor) -> tl.tensor:
    """Reverses the order of positive numbers and keeps 0, so that a maximum finds the smallest positive one."""
    return -bits & _MAGNITUDE


@triton.jit
def _level_above(bits: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return -(-bits >> shift)


@triton.jit
def _power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return from_bits(biased_exponent << 23)
