// One chunk of the update with 8-bit moments on a CPU, as plain loops that the compiler vectorises.
//
// It works on 16 blocks of codes at a time, in stages that stay in the first-level cache. The headers of all 16 then
// fit into one vector, and so do the last steps of their maxima, which for a single block would idle most lanes.
#pragma once

#include "cpu_kernels.h"
#include "low_bit.h"

// GCC unrolls a short loop before it vectorises, and then fails to put the pieces back together.
#ifdef __clang__
#define FDA_KEEP_LOOP
#else
#define FDA_KEEP_LOOP _Pragma("GCC unroll 1")
#endif

namespace fda::cpu {

constexpr int kBlocks = 16;
constexpr int kCodedStride = kBlocks * kCodeBlock;
constexpr int kHalfBlock = kCodeBlock / 2;

template <int kCount>
FDA_INLINE void max_of_pairs(const int32_t* values, int32_t* maxima) {
  for (int i = 0; i < kCount; ++i) maxima[i] = larger(values[2 * i], values[2 * i + 1]);
}

// The largest `key(i)` of each block.
template <class Key>
FDA_INLINE void block_maxima(Key key, int32_t* maxima) {
  int32_t sixteen[16 * kBlocks], eight[8 * kBlocks], four[4 * kBlocks], two[2 * kBlocks];
  for (int block = 0; block < kBlocks; ++block) {
    FDA_KEEP_LOOP
    for (int i = 0; i < kHalfBlock; ++i) {
      sixteen[block * kHalfBlock + i] = larger(key(block * kCodeBlock + i), key(block * kCodeBlock + kHalfBlock + i));
    }
  }
  max_of_pairs<8 * kBlocks>(sixteen, eight);
  max_of_pairs<4 * kBlocks>(eight, four);
  max_of_pairs<2 * kBlocks>(four, two);
  max_of_pairs<kBlocks>(two, maxima);
}

// The elements of one stride between the stages. All are 32 bits wide: the compiler sizes a loop's vectors by its
// narrowest type, and a block of bytes would fill only half of the widest.
struct CodedStride {
  alignas(kCacheLine) float g[kCodedStride], w[kCodedStride], m[kCodedStride];
  alignas(kCacheLine) int32_t m_codes[kCodedStride], v_codes[kCodedStride], v_bits[kCodedStride];
  alignas(kCacheLine) uint32_t noise[kCodedStride], headers[kBlocks];

  FDA_INLINE void read(const Tile<kCodedStride>& tile, Format format, const Fragment& fragment, const void* grad) {
    load(tile, grad, format.grad(), g);
    if (format.master() == kByteRemainder) {
      const uint16_t* weights = static_cast<const uint16_t*>(fragment.param) + tile.start;
      tile.read<int8_t>(fragment.master, [&](int i, int8_t rest) { w[i] = join_byte_remainder(from_bf16(weights[i]), rest); });
    } else {
      load(tile, fragment.param, format.param(), w);
      extend_weights(tile, format, fragment.master, w);
    }
    tile.read<int8_t>(fragment.exp_avg, [&](int i, int8_t code) { m_codes[i] = code; });
    tile.read<uint8_t>(fragment.exp_avg_sq, [&](int i, uint8_t code) { v_codes[i] = code; });
    for (int i = tile.count; i < kCodedStride; ++i) g[i] = w[i] = 0, m_codes[i] = v_codes[i] = 0;
    const uint32_t* stored = fragment.headers + tile.start / kCodeBlock;
    for (int block = 0; block < kBlocks; ++block) headers[block] = block * kCodeBlock < tile.count ? stored[block] : 0;
  }

  // Leaves in `m_codes` only the marks of overflow. `before_block` can spread prefetches over the arithmetic.
  template <class BeforeBlock>
  FDA_INLINE void advance(const Coefficients& c, BeforeBlock before_block) {
    for (int block = 0; block < kBlocks; ++block) {
      before_block(block);
      const Header header = Header::unpack(headers[block]);
      FDA_KEEP_LOOP
      for (int i = block * kCodeBlock; i < (block + 1) * kCodeBlock; ++i) {
        float first, second;
        decode_moments(header, m_codes[i], v_codes[i], first, second);
        advance_moments(c, g[i], w[i], first, second);
        m[i] = first, v_bits[i] = to_bits(second);
      }
    }
    for (int i = 0; i < kCodedStride; ++i) {
      w[i] = next_weight(c, w[i], m[i], from_bits(v_bits[i]));
      const bool overflowed = has_overflowed(m[i], from_bits(v_bits[i]));
      m_codes[i] = overflowed ? kOverflowCode : 0;
      m[i] = overflowed ? 0.0f : m[i];
      v_bits[i] = overflowed ? 0 : v_bits[i];
    }
  }

  template <class BeforeBlock>
  FDA_INLINE void encode(Noise noise_at, BeforeBlock before_block) {
    int32_t highest[kBlocks], lowest[kBlocks], largest[kBlocks], top[kBlocks], shift[kBlocks], unit[kBlocks];
    for (int i = 0; i < kCodedStride; ++i) noise[i] = noise_at(i);
    block_maxima([&](int i) { return v_bits[i]; }, highest);
    block_maxima([&](int i) { return mirrored(v_bits[i]); }, lowest);
    FDA_KEEP_LOOP
    for (int block = 0; block < kBlocks; ++block) {
      shift[block] = choose_shift(highest[block], mirrored(lowest[block]));
      top[block] = level_above(highest[block], shift[block]);
    }
    for (int block = 0; block < kBlocks; ++block) {
      before_block(block);
      FDA_KEEP_LOOP
      for (int i = block * kCodeBlock; i < (block + 1) * kCodeBlock; ++i) {
        v_codes[i] = encode_second(top[block], shift[block], v_bits[i], noise[i], m[i]);
      }
    }
    block_maxima([&](int i) { return magnitude_bits(m[i]); }, largest);
    FDA_KEEP_LOOP
    for (int block = 0; block < kBlocks; ++block) {
      unit[block] = choose_unit(largest[block]);
      headers[block] = Header{top[block], shift[block], unit[block]}.pack();
    }
    for (int block = 0; block < kBlocks; ++block) {
      FDA_KEEP_LOOP
      for (int i = block * kCodeBlock; i < (block + 1) * kCodeBlock; ++i) {
        m_codes[i] |= encode_first(unit[block], m[i], noise[i]);  // which is 0 after an overflow
      }
    }
  }

  FDA_INLINE void write(const Tile<kCodedStride>& tile, Format format, const Fragment& fragment) {
    if (format.master() == kByteRemainder) {
      uint16_t* weights = static_cast<uint16_t*>(fragment.param) + tile.start;
      uint8_t* remainders = static_cast<uint8_t*>(fragment.master) + tile.start;
      FDA_INDEPENDENT_ITERATIONS
      for (int i = 0; i < tile.count; ++i) {
        const uint32_t master = dither_master(w[i], noise[i]);
        weights[i] = weight_of(master), remainders[i] = byte_remainder_of(master);
      }
    } else {
      store_weights(tile, format, fragment, w);
    }
    tile.write<uint8_t>(fragment.exp_avg, [&](int i) { return uint8_t(m_codes[i]); });
    tile.write<uint8_t>(fragment.exp_avg_sq, [&](int i) { return uint8_t(v_codes[i]); });
    uint32_t* stored = fragment.headers + tile.start / kCodeBlock;
    for (int block = 0; block < blocks_of(tile.count, kCodeBlock); ++block) stored[block] = headers[block];
  }
};

struct NoShortcut {
  FDA_INLINE static bool run(Format, const Fragment&, const void*, const Coefficients&, int64_t) { return false; }
};

// The format is a run-time value, since its branches lie between the loops. A whole stride is first offered to
// `Shortcut`, which says whether it has updated it.
template <class Shortcut>
struct UpdateCodedChunk {
  FDA_INLINE static void run(const UpdateArgs& args, int64_t index) {
    const Chunk chunk = args.chunks[index];
    const Fragment fragment = args.fragments[chunk.owner];
    const Coefficients c = args.coefficients[fragment.row];
    if (!args.grads[chunk.owner] || c.active == 0) return;
    const char* grad = args.grads[chunk.owner] + fragment.grad_offset;
    const Format format{args.format};

    int64_t start = int64_t(chunk.index) * kUpdateChunk;
    const int64_t end = start + at_most(fragment.numel - start, kUpdateChunk);
    for (; start < end; start += kCodedStride) {
      const Tile<kCodedStride> tile{start, at_most(end - start, kCodedStride)};
      if (tile.count == kCodedStride && Shortcut::run(format, fragment, grad, c, start)) continue;
      const int64_t next = start + kCodedStride - kPrefetchDistance;  // `prefetch` adds its distance
      CodedStride stride;
      stride.read(tile, format, fragment, grad);
      stride.advance(c, [&](int block) {
        prefetch(grad, size_of(format.grad()), next + block * kCodeBlock, kCodeBlock);
        prefetch(fragment.param, size_of(format.param()), next + block * kCodeBlock, kCodeBlock);
      });
      stride.encode(Noise(fragment, start, c), [&](int block) {
        prefetch(fragment.exp_avg, 1, next + block * kCodeBlock, kCodeBlock);
        prefetch(fragment.exp_avg_sq, 1, next + block * kCodeBlock, kCodeBlock);
        if (format.master() == kNoMaster) return;
        prefetch(fragment.master, format.master() == kCopy ? 4 : 1, next + block * kCodeBlock, kCodeBlock);
      });
      stride.write(tile, format, fragment);
    }
  }
};

}  // namespace fda::cpu
