// A copy and a sum whose results bypass the cache. fused_dist_adam/comm/transport/streaming.py is the caller, and says why.
#pragma once

#include <algorithm>
#include <cstring>

#include "table.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace fda::streaming {

constexpr int64_t kLine = 64;  // bytes, as are the next two
constexpr int64_t kAhead = 2048;
constexpr int64_t kShare = 256 << 10;  // the least that is worth a thread

// The target becomes the source, plus the addend if there is one, in which case all three are fp32.
struct Args {
  char* target;
  const char* source;
  const char* addend;
  int64_t nbytes;
};

inline void through_cache(const Args& args, int64_t start, int64_t end) {
  if (!args.addend) {
    memcpy(args.target + start, args.source + start, end - start);
    return;
  }
  for (int64_t at = start; at < end; at += sizeof(float)) {
    *reinterpret_cast<float*>(args.target + at) =
        *reinterpret_cast<const float*>(args.source + at) + *reinterpret_cast<const float*>(args.addend + at);
  }
}

#ifdef __SSE2__

inline void prefetch_beyond(const char* data) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + kAhead));
}

inline void run_range(const Args args, int64_t start, int64_t end) {
  int64_t at = std::min<int64_t>(end, start + (-reinterpret_cast<uintptr_t>(args.target + start) & (kLine - 1)));
  through_cache(args, start, at);
  for (; at + kLine <= end; at += kLine) {
    prefetch_beyond(args.source + at);
    if (args.addend) prefetch_beyond(args.addend + at);
    for (int64_t part = at; part < at + kLine; part += sizeof(__m128)) {
      __m128 values = _mm_castsi128_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(args.source + part)));
      if (args.addend) values = _mm_add_ps(values, _mm_loadu_ps(reinterpret_cast<const float*>(args.addend + part)));
      _mm_stream_ps(reinterpret_cast<float*>(args.target + part), values);
    }
  }
  through_cache(args, at, end);
  _mm_sfence();  // nothing else orders these stores before the signal to the peer
}

#else

inline void run_range(const Args& args, int64_t start, int64_t end) { through_cache(args, start, end); }

#endif

inline void run(const Args& args, int64_t threads) {
  const int64_t shares = std::clamp<int64_t>(args.nbytes / kShare, 1, threads);
  const int64_t size = (args.nbytes / shares / kLine + 1) * kLine;
#pragma omp parallel for num_threads(threads) if (shares > 1)
  for (int64_t share = 0; share < shares; ++share) {
    run_range(args, std::min(share * size, args.nbytes), std::min((share + 1) * size, args.nbytes));
  }
}

}  // namespace fda::streaming
