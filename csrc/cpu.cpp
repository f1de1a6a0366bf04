// The CPU extension: chooses an instruction set, and spreads the chunks over OpenMP's threads, which are torch's.
#include "binding.h"  // Python.h must come before the standard headers

#include <algorithm>
#include <cfenv>

#include "cpu_kernels.h"
#include "cpu_low_bit.h"
#include "heap.h"
#include "streaming.h"

#ifdef __x86_64__
#include "cpu_avx2.h"
#include "cpu_low_bit_avx512.h"
#endif

namespace fda::cpu {
namespace {

enum Isa : int64_t { kPortable, kAvx2, kAvx512 };

// `flatten` inlines the whole kernel, which is thereby compiled once for each instruction set. GCC may leave a large
// lambda out of line, and silently as portable code, so formats are chosen outside these functions.
template <class Kernel, class Args>
__attribute__((flatten)) void run_portable(const Args& args, int64_t chunk) {
  Kernel::run(args, chunk);
}

#ifdef __x86_64__

template <class Kernel, class Args>
__attribute__((flatten, target("avx2"))) void run_avx2(const Args& args, int64_t chunk) {
  Kernel::run(args, chunk);
}

template <class Kernel, class Args>
__attribute__((flatten, FDA_AVX512_TARGET)) void run_avx512(const Args& args, int64_t chunk) {
  Kernel::run(args, chunk);
}

Isa best_isa() {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return kAvx512;
  }
  return __builtin_cpu_supports("avx2") ? kAvx2 : kPortable;
}

using Avx2Loops = avx2::Loops;

template <class Kernel, class Args, class OnAvx2 = Kernel>
auto compiled_for(int64_t isa) {
  return isa == kAvx512 ? run_avx512<Kernel, Args> : isa == kAvx2 ? run_avx2<OnAvx2, Args> : run_portable<Kernel, Args>;
}

auto coded_update_for(int64_t isa) {
  using General = UpdateCodedChunk<NoShortcut>;
  if (isa == kAvx512) return run_avx512<UpdateCodedChunk<avx512::Shortcut>, UpdateArgs>;
  return isa == kAvx2 ? run_avx2<General, UpdateArgs> : run_portable<General, UpdateArgs>;
}

#else

Isa best_isa() { return kPortable; }

using Avx2Loops = PlainLoops;

template <class Kernel, class Args, class = Kernel>
auto compiled_for(int64_t) {
  return run_portable<Kernel, Args>;
}

auto coded_update_for(int64_t isa) { return compiled_for<UpdateCodedChunk<NoShortcut>, UpdateArgs>(isa); }

#endif

#ifdef _OPENMP
constexpr bool kThreaded = true;
#else
constexpr bool kThreaded = false;
#endif

constexpr int64_t kFewChunks = 8;  // not worth waking a thread for
constexpr int64_t kBatchesPerThread = 8;
constexpr int64_t kLargestBatch = 256;

struct Target {
  int64_t isa;
  int64_t threads;

  template <class Args, class Kernel>
  void for_each_chunk(const Args& args, int64_t count, Kernel kernel) const {
    // Chunks differ in size and some are inactive, so threads take them in batches as they come free.
    const int64_t batch = std::clamp<int64_t>(count / (threads * kBatchesPerThread), 1, kLargestBatch);
    std::fenv_t callers;
    std::fegetenv(&callers);
#pragma omp parallel num_threads(threads) if (count > kFewChunks)
    {
      // torch.set_flush_denormal reaches one thread only, and a result must not depend on who took a chunk.
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&callers);
#pragma omp for schedule(dynamic, batch) nowait
      for (int64_t chunk = 0; chunk < count; ++chunk) kernel(args, chunk);
      std::fesetenv(&own);
    }
  }

  const char* run(const UpdateArgs& args) const {
    if (Format{args.format}.formula() != kAdam) {
      for_each_chunk(args, args.chunk_count, compiled_for<MuonChunk, UpdateArgs>(isa));
      return nullptr;
    }
    if (Format{args.format}.state() == kCodes) {
      for_each_chunk(args, args.chunk_count, coded_update_for(isa));
      return nullptr;
    }
    const auto general = compiled_for<UpdateChunk<kAnyFormat>, UpdateArgs>(isa);
    auto special = general;
    dispatch_format(args.format, [&](auto known) {
      if constexpr (known() != kAnyFormat) {
        special = compiled_for<UpdateChunk<known()>, UpdateArgs, UpdateChunk<known(), Avx2Loops>>(isa);
      }
    });
    for_each_chunk(args, args.chunk_count, [=](const UpdateArgs& all, int64_t chunk) {
      (all.fragments[all.chunks[chunk].owner].max_exp_avg_sq ? general : special)(all, chunk);
    });
    return nullptr;
  }

  const char* run(const NormArgs& args) const {
    for_each_chunk(args, args.chunk_count, compiled_for<NormChunk<>, NormArgs, NormChunk<Avx2Loops>>(isa));
    finish_norm(args);
    return nullptr;
  }

  const char* run(const SumArgs& args) const {
    for_each_chunk(args, blocks_of(args.numel(), SumChunk::kSize), compiled_for<SumChunk, SumArgs>(isa));
    return nullptr;
  }

  static PyObject* describe(PyObject*, PyObject*) { return Py_BuildValue("ii", int(best_isa()), int(kThreaded)); }
};

PyObject* serve_heap(PyObject*, PyObject* arguments) {
  int request;
  if (!PyArg_ParseTuple(arguments, "i", &request)) return nullptr;
  heap::serve(request);
  return Py_BuildValue("");
}

// For the counters of fused_dist_adam/comm/transport/shared.py. Python has no atomic operation on shared memory.
PyObject* fetch_add(PyObject*, PyObject* arguments) {
  Word address;
  long long amount;
  if (!PyArg_ParseTuple(arguments, "KL", &address, &amount)) return nullptr;
  long long* counter = address;
  return PyLong_FromLongLong(__atomic_fetch_add(counter, amount, __ATOMIC_SEQ_CST));
}

struct Streamer {
  int64_t threads;

  const char* run(const streaming::Args& args) const {
    streaming::run(args, threads);
    return nullptr;
  }
};

PyObject* stream(PyObject*, PyObject* arguments) {
  Word w[5];
  if (!PyArg_ParseTuple(arguments, "KKKKK", w, w + 1, w + 2, w + 3, w + 4)) return nullptr;
  return run_without_gil(Streamer{w[4]}, streaming::Args{w[0], w[1], w[2], w[3]});
}

}  // namespace
}  // namespace fda::cpu

PyMODINIT_FUNC PyInit__cpu() {
  using namespace fda::cpu;
  return fda::create_module<Target>("_cpu", PyMethodDef{"heap", serve_heap, METH_VARARGS, "heap(request)"},
                                    PyMethodDef{"fetch_add", fetch_add, METH_VARARGS, "fetch_add(address, amount)"},
                                    PyMethodDef{"stream", stream, METH_VARARGS, "stream(*Args, threads)"});
}
