// The 8-bit moments of fused_dist_adam/kernels/low_bit.py, an element at a time. That file explains the format.
// Encoding needs three maxima over a block, which cpu_low_bit.h and cuda_low_bit.cuh each find in their own way.
#pragma once

#include "rounding.h"

namespace fda {

constexpr int32_t kOverflowCode = -128;
constexpr int32_t kLargestFirstMoment = 0x5E800000;  // the bits of 2^62
constexpr uint32_t kLargestSecondMoment = 0x7F700000;

struct Header {
  int32_t top;    // the level of code 255
  int32_t shift;  // a level is a second moment's bits, shifted right by this
  int32_t unit;   // the biased exponent of what code 1 of the first moment stands for

  FDA_INLINE static Header unpack(uint32_t word) {
    return {int32_t(word & 0xFFFF), int32_t(word >> 16 & 31), int32_t(word >> 24)};
  }
  FDA_INLINE uint32_t pack() const { return uint32_t(top) | uint32_t(shift) << 16 | uint32_t(unit) << 24; }
};

FDA_INLINE float power_of_two(int32_t biased_exponent) { return from_bits(uint32_t(biased_exponent) << 23); }

FDA_INLINE void decode_moments(Header header, int32_t m_code, int32_t v_code, float& m, float& v) {
  const uint32_t bits = v_code ? uint32_t(v_code + (header.top - 255)) << header.shift : 0;
  const float first = float(m_code) * power_of_two(header.unit) * power_of_two((bits >> 24) + 64);
  m = m_code == kOverflowCode ? from_bits(kQuietNan) : first;
  v = from_bits(m_code == kOverflowCode ? kQuietNan : bits);
}

FDA_INLINE bool has_overflowed(float m, float v) {
  return (magnitude_bits(m) > kLargestFirstMoment) | (to_bits(v) > kLargestSecondMoment);
}

// Reverses the order of positive numbers and keeps 0, so that a maximum finds the smallest positive one.
FDA_INLINE int32_t mirrored(int32_t bits) { return -bits & ~kSign; }

FDA_INLINE int32_t level_above(int32_t bits, int32_t shift) { return (bits + ((1 << shift) - 1)) >> shift; }

// The finest levels of which 255 span a block's second moments, or else the coarsest.
FDA_INLINE int32_t choose_shift(int32_t highest, int32_t lowest) {
  int32_t shift = 16;
  for (int tried = 16; tried < 20; ++tried) shift += level_above(highest, tried) - (lowest >> tried) > 254;
  return shift;
}

// Rounds the bits of a second moment. Also turns the first moment into its ratio to a power of two near their root.
FDA_INLINE int32_t encode_second(int32_t top, int32_t shift, int32_t bits, uint32_t noise, float& m) {
  const int32_t rounded = larger((bits + int32_t((noise & kHighHalf) >> (32 - shift))) >> shift, top - 254);
  m *= power_of_two(190 - (bits ? rounded >> (24 - shift) : 0));
  return bits ? rounded - (top - 255) : 0;
}

// `largest` is the bits of a block's largest ratio, which is to get a code of at most 127.
FDA_INLINE int32_t choose_unit(int32_t largest) { return larger((largest + 0x1FFFF) >> 23, 96) - 6; }

FDA_INLINE int32_t encode_first(int32_t unit, float ratio, uint32_t noise) {
  const float dither = from_bits((noise & 0xFFFF) << 7 | 0x3F800040) - 1.0f;  // (16 random bits + 0.5) / 65536
  return floor_to_int(ratio * power_of_two(254 - unit) + dither);
}

}  // namespace fda
