// The usual case of cpu_low_bit.h in AVX-512 instructions, with the same bits.
//
// This update is bound by arithmetic, not by memory. Two things that a compiler does not find halve its instructions: a
// block of codes fits into one vector of 16-bit lanes, where all that concerns the high halves of floats is done; and
// nothing is spent on overflows, since a stride that has one is left to the general code.
#pragma once

#include "cpu_low_bit.h"
#include "intrinsics.h"

#define FDA_AVX512_TARGET target("avx512f,avx512bw,avx512dq,avx512vl")
#define FDA_AVX512 inline __attribute__((always_inline, FDA_AVX512_TARGET))

namespace fda::cpu::avx512 {

using Words = uint32_t __attribute__((vector_size(64)));   // half a block
using Halves = uint16_t __attribute__((vector_size(64)));  // a whole block
using Floats = __m512;

// Below these, no element can overflow: not its second moment, not its ratio, and so not its first moment.
constexpr uint32_t kModestSecondMoment = (127 + 100) << 23;
constexpr uint32_t kModestUnit = 127 + 4;

constexpr Words kLanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

FDA_AVX512 Words larger(Words a, Words b) { return a > b ? a : b; }
FDA_AVX512 bool any_above(Words values, uint32_t limit) {
  return _mm512_cmpgt_epu32_mask(__m512i(values), _mm512_set1_epi32(limit));
}

// A word of two equal halves, from which a plain load makes `Halves` of that value.
FDA_AVX512 Words doubled(Words values) { return (values & 0xFFFF) | values << 16; }
FDA_AVX512 Halves spread(uint32_t word) { return Halves(_mm512_set1_epi32(word)); }

// The words of a block's first or second `side`, from their halves.
FDA_AVX512 Words joined(Halves high, Halves low, int side) {
  const Words places = (kLanes + 16 * side) * 0x10001 + (32 << 16);
  return Words(_mm512_permutex2var_epi16(__m512i(low), __m512i(places), __m512i(high)));
}
FDA_AVX512 Floats widened(Halves high, int side) { return Floats(joined(high, Halves{}, side)); }

template <int kHalf>  // 0 for the low halves, 1 for the high
FDA_AVX512 Halves halves_of(const Words* sides) {
  const Words places = (kLanes * 4 + kHalf) * 0x10001 + (2 << 16);
  return Halves(_mm512_permutex2var_epi16(__m512i(sides[0]), __m512i(places), __m512i(sides[1])));
}

template <class T>
FDA_INLINE T* at(const void* base, int64_t index) {
  return static_cast<T*>(const_cast<void*>(base)) + index;
}

FDA_AVX512 __m256i load_bytes(const void* base, int64_t index) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at<char>(base, index)));
}
FDA_AVX512 void store_bytes(void* base, int64_t index, Halves values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(at<char>(base, index)), _mm512_cvtepi16_epi8(__m512i(values)));
}

// Lane i of the result is the largest lane of `vectors[i]`.
template <int kCount = kBlocks>
FDA_AVX512 Words block_maxima(const Words* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const __m512i a = __m512i(block_maxima<kCount / 2>(vectors));
    const __m512i b = __m512i(block_maxima<kCount / 2>(vectors + kCount / 2));
    return larger(Words(_mm512_permutex2var_epi32(a, __m512i(kLanes * 2), b)),
                  Words(_mm512_permutex2var_epi32(a, __m512i(kLanes * 2 + 1), b)));
  }
}

// One whole stride. The first two stages write nothing to the tensors, and may give up.
class Stride {
 public:
  FDA_INLINE Stride(Format format, const Fragment& fragment, const void* grad, const Coefficients& c, int64_t start)
      : format_(format), fragment_(fragment), grad_(grad), c_(c), start_(start) {}

  FDA_AVX512 bool advance_moments() {
    const Words headers = Words(_mm512_loadu_si512(fragment_.headers + start_ / kCodeBlock));
    if (any_above(headers >> 24, kModestUnit)) return false;
    // A header that was never written is zero, and so are its codes.
    const Words offsets = doubled(headers - 255), shifts = doubled(headers >> 16 & 15);
    const Words scales = doubled((larger(headers >> 24, Words{} + 90) + 64 - 127) << 7);
    __m256i least_code = _mm256_setzero_si256();
    Words highest[kBlocks], lowest[kBlocks];
    FDA_KEEP_LOOP
    for (int block = 0; block < kBlocks; ++block) {
      const int64_t first = start_ + block * kCodeBlock;
      prefetch_next(grad_, size_of(format_.grad()), first);
      least_code = _mm256_min_epi8(least_code, load_bytes(fragment_.exp_avg, first));
      const __m512i v_codes = _mm512_cvtepu8_epi16(load_bytes(fragment_.exp_avg_sq, first));
      const Halves old_v = Halves(_mm512_maskz_sllv_epi16(_mm512_test_epi16_mask(v_codes, v_codes),
                                                          __m512i(Halves(v_codes) + spread(offsets[block])),
                                                          __m512i(spread(shifts[block]))));
      const Halves scale = ((old_v & 0xFF00) >> 1) + spread(scales[block]);
      for (int side = 0; side < 2; ++side) {
        const __m128i m_codes = _mm_loadu_si128(at<__m128i>(at<char>(fragment_.exp_avg, first), side));
        const Floats old_m = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(m_codes)) * widened(scale, side);
        const Floats g = gradient(first, side) * c_.grad_scale;
        m_[block][side] = old_m + (g - old_m) * c_.one_minus_beta1;
        v_[block][side] = Words(widened(old_v, side) * c_.beta2 + g * c_.one_minus_beta2 * g);
      }
      highest[block] = larger(v_[block][0], v_[block][1]);
      lowest[block] = larger(-v_[block][0], -v_[block][1]);  // as with `mirrored`
    }
    const Words high = block_maxima(highest), low = -block_maxima(lowest);
    shift_ = Words{} + 16;
    for (int tried = 16; tried < 20; ++tried) {
      shift_ -= Words(((high + ((1 << tried) - 1)) >> tried) - (low >> tried) > 254);  // true is -1
    }
    top_ = (high + ((1 << shift_) - 1)) >> shift_;
    return !any_above(high, kModestSecondMoment) && !_mm256_cmpeq_epi8_mask(least_code, _mm256_set1_epi8(kOverflowCode));
  }

  FDA_AVX512 bool encode_second_moments() {
    const Words dither_shifts = 32 - shift_, shifts = doubled(shift_ - 16);
    const Words least_levels = doubled(larger(top_, Words{} + 254) - 254), offsets = doubled(top_ - 255);
    Words index = kLanes + Noise(fragment_, start_, c_).first, largest[kBlocks];
    FDA_KEEP_LOOP
    for (int block = 0; block < kBlocks; ++block) {
      const int64_t first = start_ + block * kCodeBlock;
      prefetch_next(fragment_.param, size_of(format_.param()), first);
      Words dithered[2];
      for (int side = 0; side < 2; ++side, index += 16) {
        noise_[block][side] = index;
        Noise::hash(noise_[block][side]);
        dithered[side] = v_[block][side] + ((noise_[block][side] & kHighHalf) >> (Words{} + dither_shifts[block]));
      }
      const __m512i shift = __m512i(spread(shifts[block])), v0 = __m512i(v_[block][0]), v1 = __m512i(v_[block][1]);
      const __mmask32 is_positive = _mm512_kunpackw(_mm512_test_epi32_mask(v1, v1), _mm512_test_epi32_mask(v0, v0));
      const __m512i level = _mm512_maskz_max_epu16(is_positive, _mm512_srlv_epi16(__m512i(halves_of<1>(dithered)), shift),
                                                   __m512i(spread(least_levels[block])));
      v_codes_[block] = Halves(_mm512_maskz_sub_epi16(is_positive, level, __m512i(spread(offsets[block]))));
      const Halves inverse_root = (190 << 7) - ((Halves(_mm512_sllv_epi16(level, shift)) & 0xFF00) >> 1);
      for (int side = 0; side < 2; ++side) ratios_[block][side] = m_[block][side] * widened(inverse_root, side);
      largest[block] = larger(Words(ratios_[block][0]) & ~kSign, Words(ratios_[block][1]) & ~kSign);
    }
    unit_ = larger((block_maxima(largest) + 0x1FFFF) >> 23, Words{} + 96) - 6;
    return !any_above(unit_, kModestUnit);
  }

  FDA_AVX512 void finish() {
    _mm512_storeu_si512(fragment_.headers + start_ / kCodeBlock, __m512i(top_ | shift_ << 16 | unit_ << 24));
    prefetch(fragment_.headers, 4, start_ / kCodeBlock + 2 * kBlocks - kPrefetchDistance, kBlocks);
    const Floats inverse_units = Floats((254 - unit_) << 23);
    FDA_KEEP_LOOP
    for (int block = 0; block < kBlocks; ++block) {
      const int64_t first = start_ + block * kCodeBlock;
      prefetch_next(fragment_.exp_avg, 1, first);
      prefetch_next(fragment_.exp_avg_sq, 1, first);
      Words m_codes[2];
      for (int side = 0; side < 2; ++side) {
        const Floats dither = Floats((noise_[block][side] << 7 & 0x7FFF80) | 0x3F800040) - 1.0f;
        const Floats scaled = ratios_[block][side] * inverse_units[block] + dither;
        m_codes[side] = Words(_mm512_cvt_roundps_epi32(scaled, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
      }
      store_bytes(fragment_.exp_avg, first, halves_of<0>(m_codes));
      store_bytes(fragment_.exp_avg_sq, first, v_codes_[block]);
      if (format_.master() == kByteRemainder) {
        update_split_weights(block, first);
        continue;
      }
      for (int side = 0; side < 2; ++side) {
        float* weights = at<float>(fragment_.param, first + 16 * side);
        _mm512_storeu_ps(weights, next_weights(_mm512_loadu_ps(weights), block, side));
      }
    }
  }

 private:
  FDA_INLINE static void prefetch_next(const void* base, int item_size, int64_t first) {
    prefetch(base, item_size, first + kCodedStride - kPrefetchDistance, kCodeBlock);
  }

  FDA_AVX512 Floats gradient(int64_t first, int side) const {
    if (format_.grad() == kFloat32) return _mm512_loadu_ps(at<float>(grad_, first + 16 * side));
    return widened(Halves(_mm512_loadu_si512(at<uint16_t>(grad_, first))), side);
  }

  FDA_AVX512 Floats next_weights(Floats w, int block, int side) const {
    const Floats root = _mm512_sqrt_ps(Floats(v_[block][side]));
    return w * c_.decay - c_.step_size * m_[block][side] / (root * c_.inv_sqrt_correction + c_.eps);
  }

  FDA_AVX512 void update_split_weights(int block, int64_t first) const {
    prefetch_next(fragment_.master, 1, first);
    const __m512i weights = _mm512_loadu_si512(at<uint16_t>(fragment_.param, first));
    const __m512i remainders = _mm512_cvtepi8_epi16(load_bytes(fragment_.master, first));
    const __m512i borrow = _mm512_srai_epi16(remainders, 15);
    const __mmask32 in_range = _mm512_cmplt_epu16_mask(__m512i((Halves(weights) & 0x7FFF) + Halves(borrow)),
                                                       _mm512_set1_epi16(kInfinity >> 16));
    const Halves high = Halves(_mm512_mask_add_epi16(weights, in_range, weights, borrow));
    const Halves low = Halves(_mm512_maskz_slli_epi16(in_range, remainders, 8));
    Words masters[2];
    for (int side = 0; side < 2; ++side) {
      const Floats w = next_weights(Floats(joined(high, low, side)), block, side);
      masters[side] = (w != w ? Words{} + kQuietNan : Words(w)) + (noise_[block][side] & 0xFF);
    }
    const Halves rest = halves_of<0>(masters);
    _mm512_storeu_si512(at<uint16_t>(fragment_.param, first), __m512i(halves_of<1>(masters) + (rest >> 15)));
    store_bytes(fragment_.master, first, rest >> 8);
  }

  const Format format_;
  const Fragment& fragment_;
  const void* const grad_;
  const Coefficients& c_;
  const int64_t start_;
  Words top_, shift_, unit_;  // a lane for each block
  Floats m_[kBlocks][2], ratios_[kBlocks][2];
  Words v_[kBlocks][2], noise_[kBlocks][2];
  Halves v_codes_[kBlocks];
};

struct Shortcut {
  // Updates a whole stride and returns true, or changes nothing.
  __attribute__((noinline, FDA_AVX512_TARGET)) static bool run(Format format, const Fragment fragment, const void* grad,
                                                                const Coefficients c, int64_t start) {
    const bool is_fp32 = format.rounding() == kFloat32 && format.master() == kNoMaster;
    if (!(is_fp32 || format.master() == kByteRemainder) || format.grad() == kFloat16 || c.l2 != 0) return false;
    Stride stride(format, fragment, grad, c, start);
    if (!stride.advance_moments() || !stride.encode_second_moments()) return false;
    stride.finish();
    return true;
  }
};

}  // namespace fda::cpu::avx512
