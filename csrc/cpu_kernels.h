// One chunk of the update, the norm or the sum on a CPU, as plain loops that the compiler vectorises.
#pragma once

#include "adam.h"
#include "muon.h"
#include "sum.h"

#ifdef __clang__
#define FDA_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define FDA_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace fda::cpu {

constexpr int kShortStride = 64;  // elements between two rounds of prefetches; longer bursts stall the loads
constexpr int kCacheLine = 64;
constexpr int kPrefetchDistance = 256;  // in elements
constexpr int kNormLead = 3 * kPrefetchDistance;  // further ahead still, since the norm runs faster than the update
// The number of running sums is fixed, so that the order of the additions is the same at every vector width.
constexpr int kNormLanes = 32;

template <int kSize>
struct Tile {
  static constexpr int kCapacity = kSize;
  int64_t start;
  int count;

  FDA_INLINE int size() const { return kSize == 1 ? 1 : count; }
  FDA_INLINE int32_t block_max(int32_t largest) const { return largest; }
  FDA_INLINE bool leads_block() const { return true; }

  template <class T, class Take>
  FDA_INLINE void read(const void* base, Take take) const {
    for (int i = 0; i < size(); ++i) take(i, static_cast<const T*>(base)[start + i]);
  }

  template <class T, class Give>
  FDA_INLINE void write(void* base, Give give) const {
    for (int i = 0; i < size(); ++i) static_cast<T*>(base)[start + i] = give(i);
  }
};

// The processor's own prefetcher starts over at each 4 KB page, of each of the operands.
FDA_INLINE void prefetch(const void* base, int item_size, int64_t start, int count) {
  // An integer, because the address may lie past the tensor, where a prefetch is harmless and a pointer undefined.
  const uintptr_t first = reinterpret_cast<uintptr_t>(base) + (start + kPrefetchDistance) * item_size;
  for (int offset = 0; offset < count * item_size; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + offset));
  }
}

FDA_INLINE int size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

template <int kCount>
FDA_INLINE void prefetch_operands(Format format, const Fragment& fragment, const void* grad, int64_t start) {
  prefetch(grad, size_of(format.grad()), start, kCount);
  prefetch(fragment.param, size_of(format.param()), start, kCount);
  prefetch(fragment.exp_avg, size_of(format.state()), start, kCount);
  prefetch(fragment.exp_avg_sq, size_of(format.state()), start, kCount);
  if (fragment.max_exp_avg_sq) prefetch(fragment.max_exp_avg_sq, size_of(format.state()), start, kCount);
  if (format.master() != kNoMaster) prefetch(fragment.master, format.master() == kCopy ? 4 : 2, start, kCount);
}

// The two loops that an instruction set may replace with its own, as cpu_avx2.h does.
struct PlainLoops {
  FDA_INLINE static void update_stride(Dtype grad_dtype, const Fragment& fragment, const void* grad, const Coefficients& c,
                                       int64_t start);
  FDA_INLINE static void accumulate_pairs(const uint16_t* data, int64_t start, int64_t end, double* squares, int32_t* largest);
};

// `update_tile` for a full stride of bf16 weights with remainders. It gives the bits of `join_master` and `split_weight`,
// but works on the 16-bit halves, of which a vector holds twice as many.
FDA_INLINE void PlainLoops::update_stride(Dtype grad_dtype, const Fragment& fragment, const void* grad,
                                          const Coefficients& c, int64_t start) {
  constexpr int kHigh = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, kLow = 1 - kHigh;
  uint16_t* weights = static_cast<uint16_t*>(fragment.param) + start;
  int16_t* remainders = static_cast<int16_t*>(fragment.master) + start;
  float* m = static_cast<float*>(fragment.exp_avg) + start;
  float* v = static_cast<float*>(fragment.exp_avg_sq) + start;
  uint16_t halves[2 * kShortStride];
  float w[kShortStride];

  for (int i = 0; i < kShortStride; ++i) {
    const int16_t stored = remainders[i];
    const int16_t remainder = uint16_t((weights[i] & 0x7FFF) + (stored >> 15)) < (kInfinity >> 16) ? stored : 0;
    halves[2 * i + kLow] = remainder;
    halves[2 * i + kHigh] = weights[i] + (remainder >> 15);
  }
  memcpy(w, halves, sizeof w);
  FDA_INDEPENDENT_ITERATIONS
  for (int i = 0; i < kShortStride; ++i) {
    float g;
    load(Tile<1>{start + i, 1}, grad, grad_dtype, &g);
    advance_moments(c, g, w[i], m[i], v[i]);
  }
  for (int i = 0; i < kShortStride; ++i) w[i] = from_bits(roundable_bits(next_weight(c, w[i], m[i], v[i])));
  memcpy(halves, w, sizeof w);
  FDA_INDEPENDENT_ITERATIONS
  for (int i = 0; i < kShortStride; ++i) {
    remainders[i] = halves[2 * i + kLow];
    weights[i] = halves[2 * i + kHigh] + (halves[2 * i + kLow] >> 15);
  }
}

// Starts the norm's running sums and maxima, which are zero, on a multiple of `kNormLanes` bf16 values. Two values widen
// from one word with a shift and a mask, where singly they would need shuffles too.
FDA_INLINE void PlainLoops::accumulate_pairs(const uint16_t* data, int64_t start, int64_t end, double* squares,
                                             int32_t* largest) {
  for (; start < end; start += kNormLanes) {
    prefetch(data, 2, start + kNormLead, kNormLanes);
    FDA_INDEPENDENT_ITERATIONS
    for (int lane = 0; lane < kNormLanes / 2; ++lane) {
      uint32_t pair;
      memcpy(&pair, data + start + 2 * lane, sizeof pair);
      const int32_t low = (pair << 16) & ~kSign, high = pair & kHighHalf & ~kSign;
      squares[lane] += square(from_bits(low)) + square(from_bits(high));
      largest[lane] = larger(largest[lane], larger(low, high));
    }
  }
}

// With a known format, and no amsgrad, the whole update is one loop, in registers. Master weights make that loop so long
// a chain that the processor cannot overlap its iterations, so there each stage is a short loop of its own. So it is for
// any other format, over one scale block, with the branches between the loops.
template <int kFormat, class Loops = PlainLoops>
struct UpdateChunk {
  FDA_INLINE static void run(const UpdateArgs& args, int64_t index) {
    const Chunk chunk = args.chunks[index];
    Fragment fragment = args.fragments[chunk.owner];
    const Coefficients c = args.coefficients[fragment.row];
    if (!args.grads[chunk.owner] || c.active == 0) return;
    const char* grad = args.grads[chunk.owner] + fragment.grad_offset;
    const Format format{kFormat == kAnyFormat ? args.format : kFormat};
    if (kFormat != kAnyFormat) fragment.max_exp_avg_sq = nullptr;  // a constant, so that the loop has no branch

    constexpr int kStride = kFormat == kAnyFormat ? kScaleBlock : kShortStride;
    int64_t start = int64_t(chunk.index) * kUpdateChunk;
    const int64_t end = start + at_most(fragment.numel - start, kUpdateChunk);
    for (; start < end; start += kStride) {
      const int count = at_most(end - start, kStride);
      prefetch_operands<kStride>(format, fragment, grad, start);
      if constexpr (kFormat == kAnyFormat) {
        update_tile(Tile<kStride>{start, count}, format, fragment, grad, c);
      } else if (format.master() == kRemainder && count == kStride) {
        Loops::update_stride(format.grad(), fragment, grad, c, start);
      } else if (format.master() == kCopy && count == kStride) {
        update_tile(Tile<kStride>{start, kStride}, format, fragment, grad, c);
      } else {
        FDA_INDEPENDENT_ITERATIONS
        for (int i = 0; i < count; ++i) update_tile(Tile<1>{start + i, 1}, format, fragment, grad, c);
      }
    }
  }
};

// One kernel serves all of Muon's formats, since its matrix products take hundreds of times as long.
struct MuonChunk {
  FDA_INLINE static void run(const UpdateArgs& args, int64_t index) {
    const Chunk chunk = args.chunks[index];
    const Fragment fragment = args.fragments[chunk.owner];
    const Coefficients c = args.coefficients[fragment.row];
    if (!args.grads[chunk.owner] || c.active == 0) return;
    const int64_t first = int64_t(chunk.index) * kUpdateChunk, end = first + at_most(fragment.numel - first, kUpdateChunk);
    for (int64_t start = first; start < end; start += kScaleBlock) {
      const Tile<kScaleBlock> tile{start, at_most(end - start, kScaleBlock)};
      muon_tile(tile, Format{args.format}, fragment, args.grads[chunk.owner] + fragment.grad_offset, c);
    }
  }
};

template <Dtype kDtype, class Loops = PlainLoops>
FDA_INLINE Partial norm_of(const void* data, int64_t start, int64_t end) {
  double squares[kNormLanes] = {};
  int32_t largest[kNormLanes] = {};
  const auto accumulate = [&](int count) {
    FDA_INDEPENDENT_ITERATIONS
    for (int lane = 0; lane < count; ++lane) {
      float value;
      load(Tile<1>{start + lane, 1}, data, kDtype, &value);
      squares[lane] += square(value);
      largest[lane] = larger(largest[lane], magnitude_bits(value));
    }
  };
  if constexpr (kDtype == kBfloat16) {
    const int64_t tail = end - (end - start) % kNormLanes;
    Loops::accumulate_pairs(static_cast<const uint16_t*>(data), start, tail, squares, largest);
    start = tail;
  } else {
    for (; end - start >= kNormLanes; start += kNormLanes) {
      prefetch(data, size_of(kDtype), start + kNormLead, kNormLanes);
      accumulate(kNormLanes);
    }
  }
  accumulate(int(end - start));
  for (int half = kNormLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) {
      squares[lane] += squares[lane + half];
      largest[lane] = larger(largest[lane], largest[lane + half]);
    }
  }
  return {squares[0], largest[0]};
}

template <class Loops = PlainLoops>
struct NormChunk {
  FDA_INLINE static void run(const NormArgs& args, int64_t index) {
    const Chunk chunk = args.chunks[index];
    const Span& span = args.spans[chunk.owner];
    args.partials[index] = {};
    if (!args.tensors[chunk.owner]) return;
    const char* data = args.tensors[chunk.owner] + span.offset;
    const int64_t start = int64_t(chunk.index) * kNormChunk;
    const int64_t end = start + at_most(span.numel - start, kNormChunk);
    args.partials[index] = span.dtype == kFloat32    ? norm_of<kFloat32>(data, start, end)
                           : span.dtype == kBfloat16 ? norm_of<kBfloat16, Loops>(data, start, end)
                                                     : norm_of<kFloat16>(data, start, end);
  }
};

inline void finish_norm(const NormArgs& args) {
  for (const Span* span = args.spans; span < args.spans + args.span_count; ++span) {
    Partial total{};
    for (int64_t i = 0; i < blocks_of(span->numel, kNormChunk); ++i) {
      total = combine(total, args.partials[span->first_chunk + i]);
    }
    store_norm(total, args.result, span->row, args.rows);
  }
}

struct SumChunk {
  static constexpr int kSize = 2048;  // the running totals stay in the first-level cache

  FDA_INLINE static void run(const SumArgs& args, int64_t index) {
    sum_tile(Tile<kSize>{index * kSize, at_most(args.numel() - index * kSize, kSize)}, args);
  }
};

}  // namespace fda::cpu
