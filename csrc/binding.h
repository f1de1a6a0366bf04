// The Python face of both extension modules. They take addresses as integers and know nothing of torch, so one
// build serves every torch version. fused_dist_adam/kernels/native.py is the caller, and owns all checks.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "table.h"

namespace fda {

// An address or a count, as `PyArg_ParseTuple` fills it in for "K".
struct Word {
  unsigned long long value;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
  operator int64_t() const { return int64_t(value); }
};

// A `Target` says where to run, is built from two words, and returns an error message or null from each kernel.
template <class Target, class Args>
PyObject* run_without_gil(const Target& target, const Args& args) {
  PyThreadState* thread = PyEval_SaveThread();
  const char* error = target.run(args);
  PyEval_RestoreThread(thread);
  return error ? PyErr_Format(PyExc_RuntimeError, "%s", error) : Py_BuildValue("");
}

template <class Target>
PyObject* update(PyObject*, PyObject* arguments) {
  int format;
  Word w[7];
  if (!PyArg_ParseTuple(arguments, "iKKKKK(KK)", &format, w, w + 1, w + 2, w + 3, w + 4, w + 5, w + 6)) return nullptr;
  return run_without_gil(Target{w[5], w[6]}, UpdateArgs{format, w[0], w[1], w[2], w[3], w[4]});
}

template <class Target>
PyObject* norm(PyObject*, PyObject* arguments) {
  Word w[10];
  if (!PyArg_ParseTuple(arguments, "KKKKKKKK(KK)", w, w + 1, w + 2, w + 3, w + 4, w + 5, w + 6, w + 7, w + 8, w + 9)) {
    return nullptr;
  }
  return run_without_gil(Target{w[8], w[9]}, NormArgs{w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]});
}

template <class Target>
PyObject* sum(PyObject*, PyObject* arguments) {
  Word w[9];
  if (!PyArg_ParseTuple(arguments, "(KKKKKKK)(KK)", w, w + 1, w + 2, w + 3, w + 4, w + 5, w + 6, w + 7, w + 8)) {
    return nullptr;
  }
  return run_without_gil(Target{w[7], w[8]}, SumArgs{w[0], w[1], w[2], w[3], w[4], w[5], w[6]});
}

inline PyObject* layout(PyObject*, PyObject*) {
  return Py_BuildValue("iiiiiiii", kUpdateChunk, kNormChunk, kSumVector, kScaleBlock, kCodeBlock,
                       int(sizeof(Fragment) / sizeof(int64_t)), int(sizeof(Span) / sizeof(int64_t)),
                       int(sizeof(Coefficients) / sizeof(float)));
}

template <class Target, class... Methods>
PyObject* create_module(const char* name, Methods... extras) {
  static PyMethodDef methods[] = {
      {"update", update<Target>, METH_VARARGS, "update(*UpdateArgs, target)"},
      {"norm", norm<Target>, METH_VARARGS, "norm(*NormArgs, target)"},
      {"sum", sum<Target>, METH_VARARGS, "sum(SumArgs, target)"},
      {"layout", layout, METH_NOARGS, "The table sizes that this build expects."},
      {"describe", Target::describe, METH_NOARGS, "What this build can do on this machine."},
      extras...,
      {},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, name, nullptr, 0, methods};
  return PyModuleDef_Init(&module);
}

}  // namespace fda
