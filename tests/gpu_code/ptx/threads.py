"""The registers of all threads in a launch, and typed access to them for the lanes that are running."""

import re

import numpy as np

from .errors import Fault
from .memory import SharedMemory

TYPES = {
    "pred": np.dtype(bool),
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
}
_UNWRITTEN = 0x7FF8DEAD7FC0BEEF  # NaN as a float, and no valid address
_ADDRESS = re.compile(r"\[([%\w$]+)(?:\+(-?\w+))?\]")


def bits_of(values):
    """Widen to a 64-bit register: signed values extend their sign, as PTX's narrow loads do."""
    if values.dtype.kind == "f":
        values = values.view(f"u{values.itemsize}")
    return values.astype(np.uint64)


class Threads:
    def __init__(self, kernel, arguments, memory, blocks, grid, threads, dynamic_shared):
        self.count = len(blocks) * threads
        self.lanes = lanes = np.arange(self.count)  # those that run the current instruction
        self.arguments = arguments
        self.spaces = {
            "global": memory,
            "shared": SharedMemory(len(blocks), threads, kernel.shared_bytes + dynamic_shared),
        }
        built_in = {
            "%tid.x": lanes % threads,
            "%laneid": lanes % 32,
            "%ntid.x": threads,
            "%ctaid.x": np.repeat(blocks, threads),
            "%nctaid.x": grid,
            **kernel.shared,
        }
        self._registers = {name: np.full(self.count, value, np.uint64) for name, value in built_in.items()}

    def _register(self, name):
        if name not in self._registers:
            self._registers[name] = np.full(self.count, _UNWRITTEN, np.uint64)
        return self._registers[name]

    def _bits(self, operand):
        if operand[:2] in ("0f", "0d"):
            return np.full(len(self.lanes), int(operand[2:], 16), np.uint64)
        if operand[0] in "-0123456789":
            return np.full(len(self.lanes), int(operand.rstrip("U"), 0) % 2**64, np.uint64)
        # Compilers do read ordinary registers that they never wrote, and then discard the result.
        if operand not in self._registers and not re.fullmatch(r"%(p|rs|r|rd|f|fd)\d+", operand):
            raise Fault(f"unknown operand {operand}")
        return self._register(operand)[self.lanes]

    def get(self, operand, kind):
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        dtype = TYPES[kind]
        if kind == "pred":
            return self._bits(operand).astype(dtype)
        return self._bits(operand).astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, operand, values):
        self._register(operand)[self.lanes] = bits_of(values)

    def address(self, operand, space):
        base, offset = split_address(operand)
        return self.get(base, "s32" if space == "shared" else "s64").astype(np.int64) + offset


def split_address(operand):
    base, offset = _ADDRESS.fullmatch(operand).groups()
    return base, int(offset or "0", 0)
