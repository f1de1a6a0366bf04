"""Registers, spills and access widths, read from the machine code that a GPU would run."""

import collections
import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

_AMD_BITS = {"dwordx4": 128, "dwordx3": 96, "dwordx2": 64, "dword": 32}


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    loads: collections.Counter  # instructions that access global memory, by width in bits
    stores: collections.Counter

    def __str__(self):
        loads, stores = (
            " ".join(f"{n}x{bits}" for bits, n in sorted(c.items())[::-1]) for c in (self.loads, self.stores)
        )
        return f"{self.registers:>9} {self.spilled_bytes:>7}  {loads:<26} {stores}"


def of_cubin(cubin):
    """Return the resources of each kernel, by name."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    code = dict(re.findall(r"Function : (\S+)(.*?)(?=Function : |\Z)", text, re.DOTALL))
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text)
    return {
        name: Resources(int(registers), int(stack) + int(local), _sass(code[name], "LD"), _sass(code[name], "ST"))
        for name, registers, stack, local in usage
    }


def _sass(code, operation):
    widths = (
        re.search(r"\.[US]?(8|16|64|128|256)\b", found) for found in re.findall(rf"\b{operation}G?(\.E\S*)", code)
    )
    return collections.Counter(int(width[1]) if width else 32 for width in widths)


def of_triton(kernel):
    if "cubin" in kernel.asm:
        return of_cubin(kernel.asm["cubin"])[kernel.name]
    code = kernel.asm["amdgcn"]
    registers, spilled = (
        int(re.search(rf"\.{n}:\s+(\d+)", code)[1]) for n in ("vgpr_count", "private_segment_fixed_size")
    )
    return Resources(registers, spilled, _amdgcn(code, "load"), _amdgcn(code, "store"))


def _amdgcn(code, operation):
    kinds = re.findall(rf"\b(?:global|flat|buffer)_{operation}_(\w+)", code)
    return collections.Counter(_AMD_BITS.get(kind, 16 if "short" in kind else 8) for kind in kinds)
