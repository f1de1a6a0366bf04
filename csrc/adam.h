// The Adam update of fused_dist_adam/kernels/interface.py, shared by the CPU and CUDA kernels.
// Build it without fused multiply-add: every processor then gives the same bits.
//
// It works on a tile, which is the run of elements that one thread holds at a time. A tile type provides:
//   kCapacity, size()     the most elements it can hold, and how many to compute
//   start                 its first element, counted from the start of the fragment
//   read<T>(base, take)   calls take(i, element) for each i below size()
//   write<T>(base, give)  stores give(i) in each element
//   block_max(x)          the largest x among the tiles that share its scale block
//   leads_block()         whether it is the first of those
#pragma once

#include "rounding.h"

namespace fda {

template <class Tile>
FDA_INLINE void load(const Tile& tile, const void* base, Dtype dtype, float* values) {
  if (dtype == kFloat32) {
    tile.template read<float>(base, [&](int i, float stored) { values[i] = stored; });
  } else if (dtype == kBfloat16) {
    tile.template read<uint16_t>(base, [&](int i, uint16_t stored) { values[i] = from_bf16(stored); });
  } else {
    tile.template read<uint16_t>(base, [&](int i, uint16_t stored) { values[i] = from_fp16(stored); });
  }
}

template <class Tile>
FDA_INLINE void store(const Tile& tile, void* base, Dtype dtype, const float* values) {
  if (dtype == kFloat32) {
    tile.template write<float>(base, [&](int i) { return values[i]; });
  } else if (dtype == kBfloat16) {
    tile.template write<uint16_t>(base, [&](int i) { return high_half(round_to_bf16(values[i])); });
  } else {
    tile.template write<uint16_t>(base, [&](int i) { return to_fp16(values[i]); });
  }
}

// Turns the model's weights into the master weights. A copy counts only while it still rounds to the weight.
template <class Tile>
FDA_INLINE void extend_weights(const Tile& tile, Format format, const void* master, float* w) {
  if (format.master() == kNoMaster) return;
  if (format.master() == kRemainder) {
    tile.template read<int16_t>(master, [&](int i, int16_t remainder) { w[i] = join_master(w[i], remainder); });
  } else if (format.rounding() == kBfloat16) {
    tile.template read<float>(master, [&](int i, float copy) {
      w[i] = (round_to_bf16(copy) == w[i]) | (split_weight(copy) == w[i]) ? copy : w[i];
    });
  } else if (format.rounding() == kFloat16) {
    tile.template read<float>(master, [&](int i, float copy) { w[i] = from_fp16(to_fp16(copy)) == w[i] ? copy : w[i]; });
  }
}

template <class Tile>
FDA_INLINE void store_weights(const Tile& tile, Format format, const Fragment& fragment, float* w) {
  if (format.master() == kRemainder) {
    tile.template write<uint16_t>(fragment.master, [&](int i) { return uint16_t(roundable_bits(w[i])); });
    tile.template write<uint16_t>(fragment.param, [&](int i) { return high_half(split_weight(w[i])); });
    return;
  }
  if (format.master() == kCopy) store(tile, fragment.master, kFloat32, w);
  if (format.rounding() != format.param() && format.rounding() == kBfloat16) {
    for (int i = 0; i < tile.size(); ++i) w[i] = round_to_bf16(w[i]);
  } else if (format.rounding() != format.param()) {
    for (int i = 0; i < tile.size(); ++i) w[i] = from_fp16(to_fp16(w[i]));
  }
  store(tile, fragment.param, format.param(), w);
}

// One of a fragment's three moments, plain or scaled.
template <class Tile>
struct Moment {
  const Tile& tile;
  Format format;
  const Fragment& fragment;
  void* base;
  int scale_row;

  FDA_INLINE float& scale() const {
    return fragment.scales[scale_row * blocks_of(fragment.numel, kScaleBlock) + tile.start / kScaleBlock];
  }

  FDA_INLINE void read(float* values) const {
    load(tile, base, format.state(), values);
    if (!format.scaled()) return;
    const float factor = scale();
    for (int i = 0; i < tile.size(); ++i) values[i] *= factor;
  }

  // Leaves `values` scaled. The first moment is rounded with the low half of `noise`, and the others with the high.
  FDA_INLINE void write(float* values, Noise noise) const {
    if (format.dithers()) {
      tile.template write<uint16_t>(base, [&](int i) {
        return dither_to_bf16(values[i], scale_row == 0 ? noise(i) & 0xFFFF : noise(i) >> 16);
      });
      return;
    }
    if (format.scaled()) rescale(values);
    store(tile, base, format.state(), values);
  }

  FDA_INLINE void rescale(float* values) const {
    int32_t largest = 0;
    for (int i = 0; i < tile.size(); ++i) largest = larger(largest, finite_magnitude_bits(values[i]));
    const float factor = block_scale(tile.block_max(largest));
    if (tile.leads_block()) scale() = factor;
    for (int i = 0; i < tile.size(); ++i) values[i] *= inverse_scale(factor);
    if (format.state() != kFloat16) return;
    for (int i = 0; i < tile.size(); ++i) values[i] = round_subnormal_outward(values[i]);
  }
};

FDA_INLINE void advance_moments(const Coefficients& c, float grad, float w, float& m, float& v) {
  const float g = grad * c.grad_scale + (c.l2 != 0 ? w : 0.0f) * c.l2;  // an infinite weight times 0 would be NaN
  m = m + (g - m) * c.one_minus_beta1;
  v = v * c.beta2 + g * c.one_minus_beta2 * g;
}

FDA_INLINE float next_weight(const Coefficients& c, float w, float m, float v) {
  return w * c.decay - c.step_size * m / (sqrtf(v) * c.inv_sqrt_correction + c.eps);
}

FDA_INLINE float max_or_nan(float a, float b) { return (a > b) | (a != a) ? a : b; }

template <class Tile>
FDA_INLINE void update_tile(const Tile& tile, Format format, const Fragment& fragment, const void* grad,
                            const Coefficients& c) {
  const Moment<Tile> exp_avg{tile, format, fragment, fragment.exp_avg, 0};
  const Moment<Tile> exp_avg_sq{tile, format, fragment, fragment.exp_avg_sq, 1};
  const Moment<Tile> max_exp_avg_sq{tile, format, fragment, fragment.max_exp_avg_sq, 2};
  float g[Tile::kCapacity], w[Tile::kCapacity], m[Tile::kCapacity], v[Tile::kCapacity];
  const Noise noise(fragment, tile.start, c);

  load(tile, grad, format.grad(), g);
  load(tile, fragment.param, format.param(), w);
  exp_avg.read(m);
  exp_avg_sq.read(v);
  extend_weights(tile, format, fragment.master, w);

  for (int i = 0; i < tile.size(); ++i) advance_moments(c, g[i], w[i], m[i], v[i]);
  if (fragment.max_exp_avg_sq) {
    float u[Tile::kCapacity];
    max_exp_avg_sq.read(u);
    for (int i = 0; i < tile.size(); ++i) {
      u[i] = max_or_nan(u[i], v[i]);
      w[i] = next_weight(c, w[i], m[i], u[i]);
    }
    max_exp_avg_sq.write(u, noise);
  } else {
    for (int i = 0; i < tile.size(); ++i) w[i] = next_weight(c, w[i], m[i], v[i]);
  }

  exp_avg.write(m, noise);
  exp_avg_sq.write(v, noise);
  store_weights(tile, format, fragment, w);
}

// The square of an fp32 number is exact in fp64, and can neither overflow nor vanish.
FDA_INLINE double square(float value) { return double(value) * double(value); }

FDA_INLINE Partial combine(Partial a, Partial b) {
  return {a.squares + b.squares, larger(int32_t(a.largest), int32_t(b.largest))};
}

FDA_INLINE void store_norm(Partial total, double* result, int64_t row, int64_t rows) {
  result[row] = total.squares;
  result[rows + row] = from_bits(uint32_t(total.largest));
}

}  // namespace fda
