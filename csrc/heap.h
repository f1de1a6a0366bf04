// Help for glibc's allocator. fused_dist_adam/_platform/glibc.py is the caller, and says why. Elsewhere this does nothing.
#pragma once

#include <cstdlib>
#include <initializer_list>

#ifdef __GLIBC__
#include <malloc.h>
#include <sys/auxv.h>
#include <unistd.h>
#endif

namespace fda::heap {

enum Request : int { kGradientArrived, kReleaseHoles };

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

constexpr size_t kBlock = 120 << 10;  // bytes; glibc may map a larger request apart from the heap
constexpr size_t kRoom = 256 << 20;   // bytes of address space

// Holds one block at the end of the heap, and moves it there again whenever the heap has grown. To reach the end it
// takes blocks until the holes are used up, each pointing to the one before. It leaves untouched room in front of the
// block, into which the last hole can grow as it would at the end of the heap. The caller holds the GIL.
inline void hold_end() {
  static void* held = nullptr;
  static void* known_end = nullptr;
  void* const end = sbrk(0);
  if (end <= known_end) return;
  void* taken = held;
  // The heap follows the program. A block from elsewhere is from another thread's arena, or from another allocator.
  void* const program = reinterpret_cast<void*>(getauxval(AT_PHDR));
  while ((held = std::malloc(kBlock)) && program < held && held < sbrk(0) && held < static_cast<char*>(end) + kRoom) {
    *static_cast<void* volatile*>(held) = taken;
    taken = held;
  }
  while (taken) {
    void* before = *static_cast<void**>(taken);
    std::free(taken);
    taken = before;
  }
  if (held) *static_cast<void**>(held) = nullptr;
  malloc_trim(0);  // the blocks have touched one page each
  known_end = sbrk(0);
}

inline void serve(int request) {
  if (request == kGradientArrived) {
    hold_end();
    join_holes();
  }
  if (request == kReleaseHoles) malloc_trim(0);
}

#else

inline void serve(int) {}

#endif

}  // namespace fda::heap
