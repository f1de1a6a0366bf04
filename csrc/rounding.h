// Stochastic rounding, as fused_dist_adam/kernels/precision.py defines it.
#pragma once

#include "formats.h"

namespace fda {

// The random bits of consecutive elements in one step.
struct Noise {
  uint32_t first;

  // `start` counts from the start of the fragment.
  FDA_INLINE Noise(const Fragment& fragment, int64_t start, const Coefficients& c)
      : first(uint32_t(fragment.first_index + start) + uint32_t(int32_t(c.step)) * 0x9E3779B9u) {}

  FDA_INLINE uint32_t operator()(int i) const {
    uint32_t x = first + uint32_t(i);
    hash(x);
    return x;
  }

  template <class Words>  // a `uint32_t`, or a vector of them
  FDA_INLINE static void hash(Words& x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    x ^= x >> 16;
  }
};

// `dither` has 16 bits.
FDA_INLINE uint16_t dither_to_bf16(float value, uint32_t dither) {
  return uint16_t((roundable_bits(value) + dither) >> 16);
}

// The top 24 bits of the result are the rounded master weight.
FDA_INLINE uint32_t dither_master(float master, uint32_t noise) { return roundable_bits(master) + (noise & 0xFF); }

FDA_INLINE uint16_t weight_of(uint32_t master_bits) { return uint16_t((master_bits + 0x8000) >> 16); }
FDA_INLINE uint8_t byte_remainder_of(uint32_t master_bits) { return uint8_t(master_bits >> 8); }
FDA_INLINE float join_byte_remainder(float weight, int32_t remainder) { return join_master(weight, remainder * 256); }

}  // namespace fda
