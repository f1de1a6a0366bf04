// Runs the unmodified CUDA kernels with a host thread for each CUDA thread, for the sanitizers to watch.
// It reads one call of the extension from standard input (see host.py), and writes the tensors back.
#include <pthread.h>
#include <sanitizer/asan_interface.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

// All `std::barrier`s share a few atomics, through which ThreadSanitizer would see an order between warps.
struct Barrier {
  pthread_barrier_t handle;

  explicit Barrier(unsigned threads) { pthread_barrier_init(&handle, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&handle); }
  void arrive_and_wait() { pthread_barrier_wait(&handle); }
};

struct Warp {
  Barrier barrier{32};
  uint64_t lanes[32];
};

thread_local struct {
  unsigned x;
} threadIdx, blockIdx;
thread_local Warp* own_warp;
thread_local Barrier* own_block;

void __syncthreads() { own_block->arrive_and_wait(); }
void __syncwarp() { own_warp->barrier.arrive_and_wait(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int step) {
  memcpy(&own_warp->lanes[threadIdx.x % 32], &value, sizeof value);
  __syncwarp();
  memcpy(&value, &own_warp->lanes[threadIdx.x % 32 ^ step], sizeof value);
  __syncwarp();
  return value;
}

#include "cuda_kernels.cuh"

struct Launch {
  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), int64_t blocks, Arguments... arguments) const {
    Barrier within_block(fda::cuda::kThreads), between_blocks(fda::cuda::kThreads);
    std::deque<Warp> warps(fda::cuda::kThreads / 32);
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < fda::cuda::kThreads; ++thread) {
      threads.emplace_back([&, thread] {
        threadIdx.x = thread, own_warp = &warps[thread / 32], own_block = &within_block;
        for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
          kernel(arguments...);
          between_blocks.arrive_and_wait();
        }
      });
    }
  }
};

struct Buffer {
  uint64_t original, size, holds_addresses;
  char* data;
};

std::vector<Buffer> buffers;

void receive(void* data, size_t size) {
  if (fread(data, 1, size, stdin) != size) abort();
}

uint64_t receive() {
  uint64_t word;
  receive(&word, sizeof word);
  return word;
}

// Counts and codes are far below any address, and pass unchanged.
uint64_t relocate(uint64_t word) {
  for (const Buffer& buffer : buffers) {
    if (word - buffer.original < buffer.size) return uint64_t(buffer.data) + (word - buffer.original);
  }
  return word;
}

struct Argument {
  uint64_t value = relocate(receive());

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
  operator int64_t() const { return value; }
};

int main() {
  buffers.resize(receive());
  for (Buffer& buffer : buffers) {
    buffer = {receive(), receive(), receive()};
    // An allocation of its own that ends where the tensor does, at the tensor's alignment.
    const size_t lead = buffer.original % 64;
    void* block;
    if (posix_memalign(&block, 64, lead + buffer.size)) abort();
    ASAN_POISON_MEMORY_REGION(block, lead);
    buffer.data = static_cast<char*>(block) + lead;
    receive(buffer.data, buffer.size);
  }
  for (const Buffer& buffer : buffers) {
    auto* words = reinterpret_cast<uint64_t*>(buffer.data);
    for (size_t i = 0; buffer.holds_addresses && i < buffer.size / 8; ++i) words[i] = relocate(words[i]);
  }

  const uint64_t kernel = receive();
  if (kernel == 0) {
    const int format = receive();
    const Argument a[5];
    fda::cuda::launch_kernels(fda::UpdateArgs{format, a[0], a[1], a[2], a[3], a[4]}, Launch{});
  } else if (kernel == 1) {
    const Argument a[8];
    fda::cuda::launch_kernels(fda::NormArgs{a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]}, Launch{});
  } else {
    const Argument a[7];
    fda::cuda::launch_kernels(fda::SumArgs{a[0], a[1], a[2], a[3], a[4], a[5], a[6]}, Launch{});
  }
  for (const Buffer& buffer : buffers) fwrite(buffer.data, 1, buffer.size, stdout);
}
