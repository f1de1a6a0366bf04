// The CUDA kernels and their grids. Nothing here calls the CUDA runtime, so a host compiler can build it for checks.
#pragma once

#include "adam.h"
#include "cuda_low_bit.cuh"
#include "muon.h"
#include "sum.h"

namespace fda::cuda {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;
constexpr int kPerThread = 4;  // 128 bits of fp32
constexpr int kPerPass = kThreads * kPerThread;

static_assert(kWarp * kPerThread == kScaleBlock, "a warp holds one scale block");
static_assert(kUpdateChunk % kPerPass == 0 && kNormChunk % kPerPass == 0);

template <class T, int kSize = kPerThread>
struct alignas(at_most(kSize * sizeof(T), 16)) Vector {
  T elements[kSize];
};

// A whole tile is aligned and takes one access. Any other goes by element, and reads zeros past the end.
template <bool kWhole, int kSize = kPerThread>
struct Tile {
  static constexpr int kCapacity = kSize;
  int64_t start;
  int remaining;  // elements from `start` to the end of the chunk; may be negative

  FDA_INLINE int size() const { return kSize; }
  FDA_INLINE bool leads_block() const { return threadIdx.x % kWarp == 0; }

  FDA_INLINE int32_t block_max(int32_t largest) const {
    __syncwarp();  // every lane has read the old scale before the first writes the new one
    return max_among<kWarp>(largest);
  }

  // The largest value in each group of `kLanes` neighbouring lanes.
  template <int kLanes>
  FDA_INLINE int32_t max_among(int32_t value) const {
    for (int step = kLanes / 2; step > 0; step /= 2) value = larger(value, __shfl_xor_sync(kWholeWarp, value, step));
    return value;
  }

  template <class T, class Take>
  FDA_INLINE void read(const void* base, Take take) const {
    const T* data = in_global_memory(static_cast<const T*>(base));
    Vector<T, kSize> vector;
    if (kWhole) {
      vector = *reinterpret_cast<const Vector<T, kSize>*>(data + start);
    } else {
      for (int i = 0; i < kSize; ++i) vector.elements[i] = i < remaining ? data[start + i] : T(0);
    }
    for (int i = 0; i < kSize; ++i) take(i, vector.elements[i]);
  }

  template <class T, class Give>
  FDA_INLINE void write(void* base, Give give) const {
    T* data = in_global_memory(static_cast<T*>(base));
    Vector<T, kSize> vector;
    for (int i = 0; i < kSize; ++i) vector.elements[i] = give(i);
    if (kWhole) {
      *reinterpret_cast<Vector<T, kSize>*>(data + start) = vector;
    } else {
      for (int i = 0; i < kSize; ++i) {
        if (i < remaining) data[start + i] = vector.elements[i];
      }
    }
  }

  // The compiler cannot see where an address from a table points, and would use generic accesses.
  template <class T>
  FDA_INLINE static T* in_global_memory(T* pointer) {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(pointer));
#endif
    return pointer;
  }
};

template <class... Pointers>
FDA_INLINE bool aligned(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % alignof(Vector<float>) == 0;
}

// Calls `visit` with each of this thread's tiles in a chunk. The lanes of a warp always take the same path.
template <class Visit>
FDA_INLINE void for_each_tile(int64_t start, int count, bool is_aligned, Visit visit) {
  const int in_block = threadIdx.x % kWarp * kPerThread;
  int block = threadIdx.x / kWarp * kScaleBlock;
  for (; is_aligned && block + kScaleBlock <= count; block += kPerPass) {
    visit(Tile<true>{start + block + in_block, kPerThread});
  }
#pragma unroll 1
  for (; block < count; block += kPerPass) visit(Tile<false>{start + block + in_block, count - block - in_block});
}

template <int kFormat>
__global__ void __launch_bounds__(kThreads)
    update_kernel(const Fragment* fragments, const Chunk* chunks, const char* const* grads,
                  const Coefficients* coefficients, int any_format) {
  const Format format{kFormat < 0 ? any_format : kFormat};
  const Chunk chunk = chunks[blockIdx.x];
  const Fragment fragment = fragments[chunk.owner];
  const Coefficients c = coefficients[fragment.row];
  if (!grads[chunk.owner] || c.active == 0) return;
  const char* grad = grads[chunk.owner] + fragment.grad_offset;
  const int64_t start = int64_t(chunk.index) * kUpdateChunk;
  const bool is_aligned =
      aligned(grad, fragment.param, fragment.master, fragment.exp_avg, fragment.exp_avg_sq, fragment.max_exp_avg_sq);
  for_each_tile(start, at_most(fragment.numel - start, kUpdateChunk), is_aligned, [&](const auto& tile) {
    if constexpr (kFormat == kAnyMuonFormat) {
      muon_tile(tile, format, fragment, grad, c);
    } else if constexpr (kFormat < 0 ? kFormat == kAnyCodedFormat : Format{kFormat}.state() == kCodes) {
      update_coded_tile(tile, format, fragment, grad, c);
    } else {
      update_tile(tile, format, fragment, grad, c);
    }
  });
}

// Combines one value from each thread, in a fixed order. Thread 0 gets the result.
FDA_INLINE Partial combine_threads(Partial own) {
  __shared__ Partial warps[kThreads / kWarp];
  for (int step = kWarp / 2; step > 0; step /= 2) {
    own = combine(own, {__shfl_xor_sync(kWholeWarp, own.squares, step),
                        __shfl_xor_sync(kWholeWarp, int32_t(own.largest), step)});
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) own = combine(own, warps[warp]);
  }
  return own;
}

template <Dtype kDtype>
FDA_INLINE Partial norm_of(const void* data, int64_t start, int count) {
  Partial own{};
  for_each_tile(start, count, aligned(data), [&](const auto& tile) {
    float values[kPerThread];
    load(tile, data, kDtype, values);
    for (float value : values) own = combine(own, {square(value), magnitude_bits(value)});
  });
  return own;
}

__global__ void __launch_bounds__(kThreads)
    norm_kernel(const Span* spans, const Chunk* chunks, const char* const* tensors, Partial* partials) {
  const Chunk chunk = chunks[blockIdx.x];
  const Span span = spans[chunk.owner];
  Partial own{};
  if (tensors[chunk.owner]) {
    const char* data = tensors[chunk.owner] + span.offset;
    const int64_t start = int64_t(chunk.index) * kNormChunk;
    const int count = at_most(span.numel - start, kNormChunk);
    own = span.dtype == kFloat32    ? norm_of<kFloat32>(data, start, count)
          : span.dtype == kBfloat16 ? norm_of<kBfloat16>(data, start, count)
                                    : norm_of<kFloat16>(data, start, count);
  }
  own = combine_threads(own);
  if (threadIdx.x == 0) partials[blockIdx.x] = own;
}

// A second launch adds up each span's chunks: atomics would add them in a different order each time.
__global__ void __launch_bounds__(kThreads)
    finish_norm_kernel(const Span* spans, const Partial* partials, double* result, int64_t rows) {
  const Span span = spans[blockIdx.x];
  Partial own{};
  for (int64_t i = threadIdx.x; i < blocks_of(span.numel, kNormChunk); i += kThreads) {
    own = combine(own, partials[span.first_chunk + i]);
  }
  own = combine_threads(own);
  if (threadIdx.x == 0) store_norm(own, result, span.row, rows);
}

// Asking for only four blocks at a time allows 64 registers. Left to itself, the compiler aims for 32, and spills.
__global__ void __launch_bounds__(kThreads, 4)
    sum_kernel(const void* parts, int dtype, int count, int first, int64_t vectors, void* out, int out_dtype) {
  const int64_t vector = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (vector >= vectors) return;
  sum_tile(Tile<true, kSumVector>{vector * kSumVector, kSumVector}, {parts, dtype, count, first, vectors, out, out_dtype});
}

// `launch(kernel, blocks, arguments...)` runs a kernel with `kThreads` threads a block.
template <class Launch>
void launch_kernels(const UpdateArgs& args, Launch launch) {
  const auto launch_for = [&](auto known) {
    launch(update_kernel<decltype(known)::value>, args.chunk_count, args.fragments, args.chunks, args.grads,
           args.coefficients, args.format);
  };
  if (Format{args.format}.formula() != kAdam) {
    launch_for(std::integral_constant<int, kAnyMuonFormat>{});
  } else if (Format{args.format}.state() == kCodes) {
    dispatch_coded_format(args.format, launch_for);
  } else {
    dispatch_format(args.format, launch_for);
  }
}

template <class Launch>
void launch_kernels(const NormArgs& args, Launch launch) {
  launch(norm_kernel, args.chunk_count, args.spans, args.chunks, args.tensors, args.partials);
  launch(finish_norm_kernel, args.span_count, args.spans, args.partials, args.result, args.rows);
}

template <class Launch>
void launch_kernels(const SumArgs& args, Launch launch) {
  launch(sum_kernel, blocks_of(args.vectors, kThreads), args.parts, int(args.dtype), int(args.count), int(args.first),
         args.vectors, args.out, int(args.out_dtype));
}

}  // namespace fda::cuda
