// `update_tile` for 8-bit moments on a GPU, where a few neighbouring threads share a block of codes.
#pragma once

#include "adam.h"
#include "low_bit.h"

namespace fda::cuda {

template <class Tile>
FDA_INLINE void update_coded_tile(const Tile& tile, Format format, const Fragment& fragment, const void* grad,
                                  const Coefficients& c) {
  constexpr int kSize = Tile::kCapacity, kLanes = kCodeBlock / kSize;
  const bool has_elements = tile.remaining > 0;
  uint32_t* headers = Tile::in_global_memory(fragment.headers);
  Header header = Header::unpack(has_elements ? headers[uint64_t(tile.start) / kCodeBlock] : 0);
  float g[kSize], w[kSize], m[kSize];
  int32_t m_codes[kSize], v_codes[kSize], v_bits[kSize];
  uint32_t noise[kSize];
  bool overflowed[kSize];

  load(tile, grad, format.grad(), g);
  load(tile, fragment.param, format.param(), w);
  tile.template read<int8_t>(fragment.exp_avg, [&](int i, int8_t code) { m_codes[i] = code; });
  tile.template read<uint8_t>(fragment.exp_avg_sq, [&](int i, uint8_t code) { v_codes[i] = code; });
  if (format.master() == kByteRemainder) {
    tile.template read<int8_t>(fragment.master, [&](int i, int8_t rest) { w[i] = join_byte_remainder(w[i], rest); });
  } else {
    extend_weights(tile, format, fragment.master, w);
  }

  int32_t highest = 0, lowest = 0, largest = 0;
  for (int i = 0; i < kSize; ++i) {
    float v;
    noise[i] = Noise(fragment, tile.start, c)(i);
    decode_moments(header, m_codes[i], v_codes[i], m[i], v);
    advance_moments(c, g[i], w[i], m[i], v);
    w[i] = next_weight(c, w[i], m[i], v);
    overflowed[i] = has_overflowed(m[i], v);
    m[i] = overflowed[i] ? 0.0f : m[i];
    v_bits[i] = overflowed[i] ? 0 : to_bits(v);
    highest = larger(highest, v_bits[i]);
    lowest = larger(lowest, mirrored(v_bits[i]));
  }
  if (format.master() == kByteRemainder) {
    const auto master = [&](int i) { return dither_master(w[i], noise[i]); };
    tile.template write<uint8_t>(fragment.master, [&](int i) { return byte_remainder_of(master(i)); });
    tile.template write<uint16_t>(fragment.param, [&](int i) { return weight_of(master(i)); });
  } else {
    store_weights(tile, format, fragment, w);
  }

  __syncwarp();  // every lane has read the old header before one writes the new
  highest = tile.template max_among<kLanes>(highest);
  header.shift = choose_shift(highest, mirrored(tile.template max_among<kLanes>(lowest)));
  header.top = level_above(highest, header.shift);
  for (int i = 0; i < kSize; ++i) {
    v_codes[i] = encode_second(header.top, header.shift, v_bits[i], noise[i], m[i]);
    largest = larger(largest, magnitude_bits(m[i]));
  }
  header.unit = choose_unit(tile.template max_among<kLanes>(largest));
  tile.template write<uint8_t>(fragment.exp_avg_sq, [&](int i) { return uint8_t(v_codes[i]); });
  tile.template write<uint8_t>(fragment.exp_avg, [&](int i) {
    return uint8_t(overflowed[i] ? kOverflowCode : encode_first(header.unit, m[i], noise[i]));
  });
  if (has_elements && threadIdx.x % kLanes == 0) headers[uint64_t(tile.start) / kCodeBlock] = header.pack();
}

}  // namespace fda::cuda
