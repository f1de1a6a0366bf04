// The CUDA extension: launches the kernels on the caller's device and stream, and never waits for them.
#include "binding.h"  // Python.h must come before the standard headers

#include <cuda_runtime.h>

#include "cuda_kernels.cuh"

namespace fda::cuda {

struct Launch {
  cudaStream_t stream;

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), int64_t blocks, Arguments... arguments) const {
    kernel<<<unsigned(blocks), kThreads, 0, stream>>>(arguments...);
  }
};

struct Target {
  int64_t device;
  cudaStream_t stream;

  template <class Args>
  const char* run(const Args& args) const {
    // This module has its own copy of the runtime, and the thread may have no context yet. The caller has made
    // `device` torch's current one, and restores the previous one.
    if (cudaSetDevice(int(device)) == cudaSuccess) launch_kernels(args, Launch{stream});
    const cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
  }

  static PyObject* describe(PyObject*, PyObject*) {
    return Py_BuildValue("ii", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  }
};

}  // namespace fda::cuda

PyMODINIT_FUNC PyInit__cuda() { return fda::create_module<fda::cuda::Target>("_cuda"); }
