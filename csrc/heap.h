// Help for glibc's allocator. fused_dist_adam/_platform/glibc.py is the caller, and says why. Elsewhere this does nothing.
#pragma once

#include <cstdlib>
#include <initializer_list>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace fda::heap {

enum Request : int { kJoinHoles, kReleaseHoles, kKeepTop };

#ifdef __GLIBC__

constexpr int kCached = 7;          // chunks of one size in a thread's cache
constexpr size_t kUncached = 1100;  // bytes; more than the cache's largest size

// Swaps the chunks in this thread's cache, for the sizes that 64-byte alignment leaves over, for harmless ones. The
// pointers are volatile because a compiler may drop a malloc that is only freed.
inline void join_holes() {
  for (size_t size : {40, 72, 104}) {
    void* volatile slivers[kCached];
    void* volatile fillers[kCached];
    for (auto& sliver : slivers) sliver = std::malloc(size);
    for (auto& filler : fillers) {
      filler = std::malloc(size + kUncached);  // then shrunk, since a request of the size itself may get a sliver
      if (void* shrunk = std::realloc(filler, size)) filler = shrunk;
    }
    for (auto& filler : fillers) std::free(filler);
    for (auto& sliver : slivers) std::free(sliver);
  }
  void* volatile large = std::malloc(2 * kUncached);  // merges the freed slivers with their neighbours
  std::free(large);
}

inline void serve(int request) {
  if (request == kJoinHoles) join_holes();
  if (request == kReleaseHoles) malloc_trim(0);
  // Either setting ends glibc's own adjustment of both, so the first gets the value at which that would stop.
  if (request == kKeepTop && mallopt(M_MMAP_THRESHOLD, 32 << 20)) mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

#else

inline void serve(int) {}

#endif

}  // namespace fda::heap
