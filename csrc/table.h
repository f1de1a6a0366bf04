// The tables that fused_dist_adam/kernels/table.py builds, as the kernels read them.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define FDA_INLINE __device__ __forceinline__
#define FDA_CONSTEXPR __host__ __device__ constexpr
#else
#define FDA_INLINE inline __attribute__((always_inline))
#define FDA_CONSTEXPR constexpr
#endif

namespace fda {

constexpr int kUpdateChunk = 4096;
constexpr int kNormChunk = 16384;
constexpr int kSumVector = 8;  // 128 bits of bf16
constexpr int kScaleBlock = 128;
constexpr int kCodeBlock = 32;

enum Dtype : int { kFloat32, kBfloat16, kFloat16, kCodes };  // the last is for moments only
enum Master : int { kNoMaster, kCopy, kRemainder, kByteRemainder };
enum Formula : int { kAdam, kMomentum, kDescent };

struct Chunk {
  int32_t owner;  // a fragment or a span
  int32_t index;  // among the chunks of its owner
};

struct Fragment {
  int64_t numel;
  int64_t row;
  int64_t grad_offset;  // in bytes
  void* param;
  void* master;
  void* exp_avg;
  void* exp_avg_sq;
  void* max_exp_avg_sq;  // null without amsgrad
  float* scales;
  uint32_t* headers;
  int64_t first_index;  // in the parameter
};

struct Span {
  int64_t numel;
  int64_t row;
  int64_t offset;  // in bytes
  int64_t dtype;
  int64_t first_chunk;
};

struct Coefficients {
  float active, grad_scale, l2, decay, one_minus_beta1, beta2, one_minus_beta2, step_size, inv_sqrt_correction, eps;
  float step;
};

// The norm of one chunk, or of several.
struct Partial {
  double squares;
  int64_t largest;  // the bits of an fp32 magnitude: as integers they keep their order, with NaN on top
};

struct UpdateArgs {
  int format;
  const Fragment* fragments;
  const Chunk* chunks;
  int64_t chunk_count;
  const char* const* grads;  // one for each fragment, or null
  const Coefficients* coefficients;
};

struct NormArgs {
  const Span* spans;
  int64_t span_count;
  const Chunk* chunks;
  int64_t chunk_count;
  const char* const* tensors;  // one for each span, or null
  Partial* partials;           // one for each chunk
  double* result;              // [2, rows]
  int64_t rows;
};

struct SumArgs {
  const void* parts;  // [count, numel()]
  int64_t dtype;
  int64_t count;
  int64_t first;  // the part that the additions start with
  int64_t vectors;
  void* out;
  int64_t out_dtype;  // fp32 or bf16

  FDA_CONSTEXPR int64_t numel() const { return vectors * kSumVector; }
};

// A dtype combination, packed into an int so that it can be a template argument or a run-time value.
struct Format {
  int code;

  FDA_CONSTEXPR Dtype param() const { return Dtype(code & 3); }
  FDA_CONSTEXPR Dtype grad() const { return Dtype(code >> 2 & 3); }
  FDA_CONSTEXPR Dtype state() const { return Dtype(code >> 4 & 3); }
  FDA_CONSTEXPR Master master() const { return Master(code >> 6 & 3); }
  FDA_CONSTEXPR Dtype rounding() const { return Dtype(code >> 8 & 3); }
  FDA_CONSTEXPR bool scaled() const { return code >> 10 & 1; }
  FDA_CONSTEXPR Formula formula() const { return Formula(code >> 11 & 3); }
  FDA_CONSTEXPR bool dithers() const { return state() == kBfloat16 && !scaled(); }
};

constexpr int kAnyFormat = -1;  // whose moments are floats
constexpr int kAnyCodedFormat = -2;
constexpr int kAnyMuonFormat = -3;

constexpr int with_fp32_state(Dtype param, Dtype grad, Master master) {
  return param | grad << 2 | kFloat32 << 4 | master << 6 | param << 8;
}

constexpr int with_coded_state(Dtype param, Dtype grad, Master master) {
  return with_fp32_state(param, grad, master) | kCodes << 4;
}

template <int kOtherwise, int... kKnown, class Run>
void dispatch_among(int code, Run run) {
  const bool found = ((code == kKnown && (run(std::integral_constant<int, kKnown>{}), true)) || ...);
  if (!found) run(std::integral_constant<int, kOtherwise>{});
}

// Calls `run` with the format as a constant. Only the main ones get code of their own, to keep the build short.
template <class Run>
void dispatch_format(int code, Run run) {
  dispatch_among<kAnyFormat, with_fp32_state(kFloat32, kFloat32, kNoMaster), with_fp32_state(kFloat32, kBfloat16, kNoMaster),
                 with_fp32_state(kBfloat16, kFloat32, kRemainder), with_fp32_state(kBfloat16, kBfloat16, kRemainder),
                 with_fp32_state(kBfloat16, kFloat32, kCopy), with_fp32_state(kBfloat16, kBfloat16, kCopy),
                 with_fp32_state(kFloat16, kFloat32, kCopy), with_fp32_state(kFloat16, kFloat16, kCopy)>(code, run);
}

// The same for 8-bit moments.
template <class Run>
void dispatch_coded_format(int code, Run run) {
  dispatch_among<kAnyCodedFormat, with_coded_state(kFloat32, kFloat32, kNoMaster),
                 with_coded_state(kBfloat16, kFloat32, kByteRemainder),
                 with_coded_state(kBfloat16, kBfloat16, kByteRemainder)>(code, run);
}

FDA_CONSTEXPR int64_t blocks_of(int64_t numel, int size) { return (numel + size - 1) / size; }

FDA_CONSTEXPR int at_most(int64_t count, int limit) { return count < limit ? int(count) : limit; }

}  // namespace fda
