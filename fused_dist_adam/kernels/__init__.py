"""The update, the norm and the sum of a message's parts, on four backends behind one interface.

Note [Kernels]
--------------
Read interface.py for the formulas, and then torch_backend.py, which is the reference. In csrc/, adam.h, muon.h, sum.h
and low_bit.h hold the arithmetic that the CPU and CUDA kernels share. The extensions do not link against torch, so one
build serves every version of it. After a change there, rebuild with `pip install --no-deps -e .`.

An update makes one pass over memory. Its tensors are cut into chunks, which a table lists (see table.py), and one
launch serves all chunks with the same dtypes. Hyperparameters are data, so a scheduler causes no recompilation. The sum
runs once for each message, so it has no table. It takes its dtypes as arguments, so nothing compiles during backward.

Arithmetic is fp32, with correctly rounded division and square root, and no fused multiply-add. Triton, CUDA and the CPU
do the same operations in the same order, so an update does not depend on the instruction set or the thread count. Norms
add up in float64 and sums in fp32, in a fixed order and without atomics, so both repeat bitwise.

On a GPU, operands that start at a multiple of 16 bytes are accessed four elements at a time. Tails and misaligned views
go element by element. With `TRITON_INTERPRET=1`, `backend="triton"` runs on CPU tensors, which helps in debugging.
"""

from .interface import Addressed, Backend, Column, Formula, Master, Norm, Operands, Precision, Span, Update
from .selection import Backends, backend_status, select_backend

__all__ = [
    "Addressed",
    "Backend",
    "Backends",
    "Column",
    "Formula",
    "Master",
    "Norm",
    "Operands",
    "Precision",
    "Span",
    "Update",
    "backend_status",
    "select_backend",
]
