"""A PTX executor in numpy: one array lane for each CUDA thread, and a check on every memory access."""

from .errors import Deadlock, Fault, Misaligned, OutOfBounds, Race, UnknownInstruction
from .executor import launch
from .memory import GlobalMemory
from .parser import Kernel, parse

__all__ = [
    "Deadlock",
    "Fault",
    "GlobalMemory",
    "Kernel",
    "Misaligned",
    "OutOfBounds",
    "Race",
    "UnknownInstruction",
    "launch",
    "parse",
]
