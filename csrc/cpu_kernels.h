// One chunk of the update and of the norm on a CPU, as plain loops that the compiler vectorises.
#pragma once

#include "adam.h"

#ifdef __clang__
#define FDA_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define FDA_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace fda::cpu {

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

// With a known format the whole update is one loop, in registers.
template <int kFormat>
FDA_INLINE void update_fused(Fragment fragment, const void* grad, Coefficients c, int64_t start, int64_t end) {
  fragment.max_exp_avg_sq = nullptr;  // a constant, so that the loop has no branch
  FDA_INDEPENDENT_ITERATIONS
  for (int64_t i = start; i < end; ++i) update_tile(Tile<1>{i, 1}, Format{kFormat}, fragment, grad, c);
}

// Otherwise each stage is a loop of its own over one scale block, with the branches between the loops.
FDA_INLINE void update_staged(Format format, Fragment fragment, const void* grad, Coefficients c, int64_t start,
                              int64_t end) {
  for (; start < end; start += kScaleBlock) {
    update_tile(Tile<kScaleBlock>{start, at_most(end - start, kScaleBlock)}, format, fragment, grad, c);
  }
}

struct UpdateChunk {
  FDA_INLINE static void run(const UpdateArgs& args, int64_t index) {
    const Chunk chunk = args.chunks[index];
    const Fragment& fragment = args.fragments[chunk.owner];
    const Coefficients& c = args.coefficients[fragment.row];
    if (!args.grads[chunk.owner] || c.active == 0) return;
    const char* grad = args.grads[chunk.owner] + fragment.grad_offset;
    const int64_t start = int64_t(chunk.index) * kUpdateChunk;
    const int64_t end = start + at_most(fragment.numel - start, kUpdateChunk);
    dispatch_format(fragment.max_exp_avg_sq ? kAnyFormat : args.format, [&](auto known) {
      if constexpr (known() == kAnyFormat) {
        update_staged(Format{args.format}, fragment, grad, c, start, end);
      } else {
        update_fused<known()>(fragment, grad, c, start, end);
      }
    });
  }
};

// The number of running sums is fixed, so that the order of the additions is the same at every vector width.
constexpr int kNormLanes = 32;

template <Dtype kDtype>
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
  for (; end - start >= kNormLanes; start += kNormLanes) accumulate(kNormLanes);
  accumulate(int(end - start));
  Partial total{};
  for (int lane = 0; lane < kNormLanes; ++lane) total = combine(total, {squares[lane], largest[lane]});
  return total;
}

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
                           : span.dtype == kBfloat16 ? norm_of<kBfloat16>(data, start, end)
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

}  // namespace fda::cpu
