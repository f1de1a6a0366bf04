// The bf16 loops of cpu_kernels.h in AVX2 instructions, with the same bits.
//
// At this vector width the compiler's code for them is bound by arithmetic, not by memory. It spends many shuffles on
// keeping the 16-bit halves in order, and leaves the divider idle until the last stage of the update.
#pragma once

#include "cpu_kernels.h"
#include "intrinsics.h"

#define FDA_AVX2 inline __attribute__((target("avx2")))

namespace fda::cpu::avx2 {

using Halves = int16_t __attribute__((vector_size(32)));
using Floats = __m256;

template <class Vector>
FDA_AVX2 Vector load_vector(const void* address) {
  Vector vector;
  memcpy(&vector, address, sizeof vector);
  return vector;
}

FDA_AVX2 Floats load_floats(const void* base, Dtype dtype, int64_t index) {
  if (dtype == kFloat32) return load_vector<Floats>(static_cast<const float*>(base) + index);
  const __m256i twice = _mm256_broadcastsi128_si256(load_vector<__m128i>(static_cast<const uint16_t*>(base) + index));
  const __m256i widen = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  // -1 gives a zero
                                         -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return Floats(_mm256_shuffle_epi8(twice, widen));
}

// Decays 16 master weights and subtracts their steps. Unpacking works within each half of a register, so it yields
// the masters 0-3 and 8-11, then 4-7 and 12-15. The steps are put in that order, and packing restores the first one.
FDA_AVX2 void move_weights(uint16_t* weights, int16_t* remainders, float decay, const Floats* steps) {
  const Halves weight = load_vector<Halves>(weights), stored = load_vector<Halves>(remainders);
  const Halves remainder = stored & (((weight + (stored >> 15)) & 0x7FFF) < int16_t(kInfinity >> 16));
  const __m256i low = __m256i(remainder), high = __m256i(weight + (remainder >> 15));
  Floats first = Floats(_mm256_unpacklo_epi16(low, high)) * decay - _mm256_permute2f128_ps(steps[0], steps[1], 0x20);
  Floats second = Floats(_mm256_unpackhi_epi16(low, high)) * decay - _mm256_permute2f128_ps(steps[0], steps[1], 0x31);
  if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(first, second, _CMP_UNORD_Q)), 0)) {  // `roundable_bits`
    const Floats nan = Floats(_mm256_set1_epi32(kQuietNan));
    first = _mm256_blendv_ps(first, nan, _mm256_cmp_ps(first, first, _CMP_UNORD_Q));
    second = _mm256_blendv_ps(second, nan, _mm256_cmp_ps(second, second, _CMP_UNORD_Q));
  }
  const __m256i lows_then_highs = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                                   0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i a = _mm256_shuffle_epi8(__m256i(first), lows_then_highs);
  const __m256i b = _mm256_shuffle_epi8(__m256i(second), lows_then_highs);
  const Halves next_remainder = Halves(_mm256_unpacklo_epi64(a, b));
  const Halves next_weight = Halves(_mm256_unpackhi_epi64(a, b)) - (next_remainder >> 15);
  memcpy(remainders, &next_remainder, sizeof next_remainder);
  memcpy(weights, &next_weight, sizeof next_weight);
}

struct Loops {
  FDA_AVX2 static void update_stride(Dtype grad_dtype, const Fragment& fragment, const void* grad, const Coefficients& c,
                                     int64_t start) {
    // Without L2 decay the moments need no weights. The plain loop then adds 0 to the gradient, which changes only the
    // sign of a zero, and that sign reaches neither moment.
    if (c.l2 != 0) return PlainLoops::update_stride(grad_dtype, fragment, grad, c, start);
    float* exp_avg = static_cast<float*>(fragment.exp_avg) + start;
    float* exp_avg_sq = static_cast<float*>(fragment.exp_avg_sq) + start;
    Floats roots[kShortStride / 8];
    for (int i = 0; i < kShortStride; i += 8) {
      const Floats g = load_floats(grad, grad_dtype, start + i) * c.grad_scale;
      Floats m = _mm256_loadu_ps(exp_avg + i), v = _mm256_loadu_ps(exp_avg_sq + i);
      m = m + (g - m) * c.one_minus_beta1;
      v = v * c.beta2 + g * c.one_minus_beta2 * g;
      _mm256_storeu_ps(exp_avg + i, m);
      _mm256_storeu_ps(exp_avg_sq + i, v);
      roots[i / 8] = _mm256_sqrt_ps(v);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kShortStride; i += 16) {
      Floats steps[2];
      for (int k = 0; k < 2; ++k) {
        steps[k] = c.step_size * _mm256_loadu_ps(exp_avg + i + 8 * k) / (roots[i / 8 + k] * c.inv_sqrt_correction + c.eps);
      }
      move_weights(static_cast<uint16_t*>(fragment.param) + start + i, static_cast<int16_t*>(fragment.master) + start + i,
                   c.decay, steps);
    }
  }

  FDA_AVX2 static void accumulate_pairs(const uint16_t* data, int64_t start, int64_t end, double* squares, int32_t* largest) {
    __m256d sums[kNormLanes / 8] = {};
    __m256i peaks = {};
    for (; start < end; start += kNormLanes) {
      prefetch(data, 2, start + kNormLead, kNormLanes);
      for (int i = 0; i < kNormLanes; i += 16) {
        peaks = _mm256_max_epi16(peaks, __m256i(load_vector<Halves>(data + start + i) & 0x7FFF));
      }
      for (int i = 0; i < kNormLanes; i += 8) {
        const __m128i pairs = load_vector<__m128i>(data + start + i);
        const __m256d low = _mm256_cvtps_pd(__m128(_mm_slli_epi32(pairs, 16)));
        const __m256d high = _mm256_cvtps_pd(__m128(pairs & _mm_set1_epi32(kHighHalf)));
        sums[i / 8] += low * low + high * high;
      }
    }
    for (int i = 0; i < kNormLanes / 8; ++i) _mm256_storeu_pd(squares + 4 * i, sums[i]);
    const __m256i widened[] = {_mm256_unpacklo_epi16(__m256i{}, peaks), _mm256_unpackhi_epi16(__m256i{}, peaks)};
    memcpy(largest, widened, sizeof widened);
  }
};

}  // namespace fda::cpu::avx2
