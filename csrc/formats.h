// Conversions between fp32 and the storage formats that fused_dist_adam/kernels/precision.py defines.
// They choose with selects and integer operations, so that a host compiler can vectorise them.
#pragma once

#include <math.h>
#include <string.h>

#include "table.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace fda {

constexpr int32_t kInfinity = 0x7F800000;
constexpr uint32_t kQuietNan = 0x7FC00000;
constexpr uint32_t kSign = 0x80000000;
constexpr uint32_t kHighHalf = 0xFFFF0000;

#ifdef __CUDACC__

FDA_INLINE uint32_t to_bits(float value) { return __float_as_uint(value); }
FDA_INLINE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
FDA_INLINE int32_t floor_to_int(float value) { return __float2int_rd(value); }

#else

FDA_INLINE uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

FDA_INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// GCC does not vectorise `floorf` for every instruction set.
FDA_INLINE int32_t floor_to_int(float value) {
  const int32_t truncated = int32_t(value);
  return float(truncated) > value ? truncated - 1 : truncated;
}

#endif

FDA_INLINE int32_t magnitude_bits(float value) { return to_bits(value) & ~kSign; }
FDA_INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

// Rounding on the bits could carry a NaN over to zero or infinity.
FDA_INLINE uint32_t roundable_bits(float value) { return value != value ? kQuietNan : to_bits(value); }

FDA_INLINE float from_bf16(uint16_t stored) { return from_bits(uint32_t(stored) << 16); }

FDA_INLINE float round_to_bf16(float value) {
  const uint32_t bits = roundable_bits(value);
  return from_bits((bits + 0x7FFF + (bits >> 16 & 1)) & kHighHalf);
}

FDA_INLINE uint16_t high_half(float value) { return uint16_t(to_bits(value) >> 16); }

#ifdef __CUDACC__

FDA_INLINE float from_fp16(uint16_t stored) { return __half2float(__ushort_as_half(stored)); }
FDA_INLINE uint16_t to_fp16(float value) { return __half_as_ushort(__float2half_rn(value)); }

#else

constexpr int32_t kFp16Rebias = (127 - 15) << 23;
constexpr int32_t kFp16SmallestNormal = (127 - 14) << 23;

FDA_INLINE float from_fp16(uint16_t stored) {
  const uint32_t wide = uint32_t(stored) << 16;
  const int32_t shifted = (wide & ~kSign) >> 3;
  const uint32_t normal = shifted + (shifted >= 31 << 23 ? 2 * kFp16Rebias : kFp16Rebias);
  const uint32_t subnormal = to_bits(float(shifted) * 0x1p-37f);
  return from_bits((shifted < 1 << 23 ? subnormal : normal) | (wide & kSign));
}

FDA_INLINE uint16_t to_fp16(float value) {
  const int32_t magnitude = magnitude_bits(value);
  const int32_t normal = (magnitude - kFp16Rebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Next to 0.5 an fp32 step is fp16's subnormal step, so the addition does the rounding.
  const int32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
  const int32_t rounded = magnitude < kFp16SmallestNormal ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return uint16_t((magnitude > kInfinity ? 0x7E00 : rounded) | (to_bits(value) & kSign) >> 16);
}

#endif

// The bf16 part of a master weight, with ties away from zero. The remainder is the low half of `roundable_bits`.
FDA_INLINE float split_weight(float master) { return from_bits((roundable_bits(master) + 0x8000) & kHighHalf); }

FDA_INLINE float join_master(float weight, int32_t remainder) {
  const bool in_range = uint32_t(magnitude_bits(weight)) + remainder <= uint32_t(kInfinity);
  return from_bits(to_bits(weight) + (in_range ? remainder : 0));
}

FDA_INLINE int32_t finite_magnitude_bits(float value) {
  return magnitude_bits(value) < kInfinity ? magnitude_bits(value) : 0;
}

// The power of two that puts a block's largest element in [2^14, 2^15).
FDA_INLINE float block_scale(int32_t largest) { return from_bits(larger(((largest + 0x1000) >> 23) - 14, 1) << 23); }

FDA_INLINE float inverse_scale(float scale) { return from_bits((254u << 23) - to_bits(scale)); }

FDA_INLINE float round_subnormal_outward(float value) {
  const float magnitude = fabsf(value);
  return magnitude < 0x1p-14f ? from_bits(to_bits(ceilf(magnitude * 0x1p24f) * 0x1p-24f) | (to_bits(value) & kSign))
                              : value;
}

}  // namespace fda
