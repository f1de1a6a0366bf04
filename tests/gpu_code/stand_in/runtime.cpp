// The part of the CUDA runtime that nvcc's host code calls. It hands each launch to cuda.py.
#include <map>

namespace {

struct Dim3 {
  unsigned x, y, z;
};

struct Configuration {
  Dim3 grid, block;
  unsigned long shared;
  void* stream;
};

using Handler = int (*)(const char* name, unsigned grid, unsigned block, void** arguments, int device, void* stream);

Handler handler;
thread_local Configuration pending;
thread_local int current_device, last_error;

std::map<const void*, const char*>& names() {
  static std::map<const void*, const char*> registered;  // filled by another file's static constructor
  return registered;
}

}  // namespace

extern "C" {

void set_launch_handler(Handler next) { handler = next; }

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name, ...) { names()[stub] = name; }

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, unsigned long shared, void* stream) {
  pending = {grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, unsigned long* shared, void** stream) {
  *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream;
  return 0;
}

int cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, unsigned long, void* stream) {
  const int error = handler(names().at(stub), grid.x, block.x, arguments, current_device, stream);
  if (error) last_error = error;
  return error;
}

// CUDA 13 launches through these two.
int __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return 0;
}

int __cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, unsigned long shared, void* stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

int cudaSetDevice(int device) {
  current_device = device;
  return 0;
}

int cudaGetLastError() {
  const int error = last_error;
  last_error = 0;
  return error;
}

const char* cudaGetErrorString(int) { return "the stand-in runtime refused the launch"; }
}
