"""8-bit moments, in plain torch. The kernels follow these definitions.

Note [8-bit moments]
--------------------
An element has one byte, its *code*, for each moment. Every 32 elements, counted from the start of the fragment, form a
*block* with a 32-bit *header*: `top | shift << 16 | unit << 24`.

The bits of a positive float grow with its logarithm. Shifted right by `shift`, those of a second moment give its
*level*, and codes 1 to 255 stand for the levels up to `top`. Code 0 stands for zero. Each block takes the finest levels
that span its values: from 128 in each power of two to 8. A value below even the coarsest span is raised to code 1,
which shortens its element's steps, where rounding it to zero would blow them up.

The first moment is divided by a power of two near the root of the rounded second moment, so that a quiet element beside
a loud one keeps its update. Its code counts that *ratio* in multiples of the power of two that `unit` names.

A first-moment code of -128 marks an element that has overflowed or is NaN. Both its moments decode to NaN, and it has
no say in its block's header.

Decoding is exact, and encoding what was decoded gives the same values, with any noise. That is why a checkpoint can
hold plain fp32 moments and still resume bitwise.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

CODE_BLOCK = 32
OVERFLOW_CODE = -128
LARGEST_FIRST_MOMENT = 2.0**62  # so that no ratio overflows
LARGEST_SECOND_MOMENT_BITS = 0x7F700000  # so that none is rounded up to infinity
TO_NEAREST = -0x80000000 | 0x7FFF  # noise that adds half a step to both moments

_FINEST_SHIFT, _COARSEST_SHIFT = 16, 20
_SMALLEST_UNIT = 90  # keeps decoded first moments clear of the subnormal range


class Codes(NamedTuple):
    exp_avg: Tensor  # int8
    exp_avg_sq: Tensor  # uint8
    headers: Tensor  # int32

    def part(self, start: int, stop: int) -> Codes:
        """Views of a range of elements. `start` is a multiple of the block size."""
        blocks = slice(code_blocks(start), code_blocks(stop))
        return Codes(self.exp_avg[start:stop], self.exp_avg_sq[start:stop], self.headers[blocks])


def code_blocks(numel: int) -> int:
    return -(-numel // CODE_BLOCK)


def decode_moments(codes: Codes) -> tuple[Tensor, Tensor]:
    """Return both moments as flat fp32."""
    m_codes, v_codes, headers = _as_blocks(codes.exp_avg), _as_blocks(codes.exp_avg_sq).int(), codes.headers[:, None]
    top, shift, unit = headers & 0xFFFF, (headers >> 16) & 31, (headers >> 24) & 0xFF
    bits = ((v_codes + (top - 255)) << shift).masked_fill_(v_codes == 0, 0)
    m = m_codes.float() * _power_of_two(unit) * _power_of_two((bits >> 24) + 64)
    overflowed, numel = m_codes == OVERFLOW_CODE, codes.exp_avg.numel()
    m, v = (values.masked_fill_(overflowed, torch.nan).flatten()[:numel] for values in (m, bits.view(torch.float32)))
    return m, v


def encode_moments(m: Tensor, v: Tensor, noise: Tensor) -> Codes:
    """Encode flat fp32 moments. Of each element's int32 `noise`, the low 16 bits round `m` and the top 16 round `v`.

    A code of 1 decays only if the noise can resolve `1 - beta1`. 16 bits are the most that fit beside a code in fp32.
    """
    numel = m.numel()
    m, bits, noise = _as_blocks(m), _as_blocks(v).view(torch.int32), _as_blocks(noise)
    overflowed = ~(m.abs() <= LARGEST_FIRST_MOMENT) | (bits < 0) | (bits > LARGEST_SECOND_MOMENT_BITS)
    m, bits = m.masked_fill(overflowed, 0), bits.masked_fill(overflowed, 0)
    is_zero = bits == 0

    highest = bits.amax(dim=1, keepdim=True)
    lowest = torch.where(is_zero, highest, bits).amin(dim=1, keepdim=True)
    shift = torch.full_like(highest, _FINEST_SHIFT)
    for tried in range(_FINEST_SHIFT, _COARSEST_SHIFT):
        shift += _level_above(highest, tried) - (lowest >> tried) > 254
    top = _level_above(highest, shift)
    dither = ((noise >> 16) & 0xFFFF) << (shift - 16)
    level = torch.maximum((bits + dither) >> shift, top - 254).masked_fill_(is_zero, 0)
    v_codes = (level - (top - 255)).masked_fill_(is_zero, 0)

    ratio = m * _power_of_two(190 - (level >> (24 - shift)))
    largest = ratio.abs().amax(dim=1, keepdim=True).view(torch.int32)
    unit = (((largest + 0x1FFFF) >> 23) - 6).clamp_(min=_SMALLEST_UNIT)  # the largest gets a code of at most 127
    m_codes = (ratio * _power_of_two(254 - unit) + ((noise & 0xFFFF).float() + 0.5) / 65536).floor_()
    return Codes(
        m_codes.masked_fill_(overflowed, OVERFLOW_CODE).to(torch.int8).flatten()[:numel],
        v_codes.to(torch.uint8).flatten()[:numel],
        (top | shift << 16 | unit << 24).flatten(),
    )


def _level_above(bits: Tensor, shift: Tensor | int) -> Tensor:
    return -(-bits >> shift)


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)


def _as_blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -values.numel() % CODE_BLOCK)).view(-1, CODE_BLOCK)
