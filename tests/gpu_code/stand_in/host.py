"""A stand-in for the CUDA extension that runs its source on host threads, under sanitizers."""

import ctypes
import os
import struct
import subprocess

from fused_dist_adam.kernels import native

from .cuda import HERE

SANITIZERS = {
    "asan+ubsan": ["-fsanitize=address,undefined", "-O0"],
    "tsan": ["-fsanitize=thread", "-O1"],  # at -O0 it misses the read of a struct that is passed by value
}


class Report(Exception):
    """What a sanitizer printed."""


def build(sources, sanitizer, folder):
    program = folder / sanitizer
    flags = ["-std=c++20", "-g1", "-pthread", "-ffp-contract=off", "-fno-sanitize-recover=all"]
    flags.append("-Dalways_inline=")  # a copy of the arithmetic for each format would triple the build time
    command = ["g++", *flags, *SANITIZERS[sanitizer], f"-I{sources}", HERE / "host.cpp", "-o", program]
    subprocess.run(command, check=True, timeout=280)
    return program


class SanitizedExtension:
    def __init__(self, program, device):
        self._program = program
        self._device = device

    def layout(self):
        return native.LAYOUT

    def update(self, code, fragments, chunks, count, grads, coefficients, target):
        self._run([0, code, fragments, chunks, count, grads, coefficients], tables={fragments, grads})

    def norm(self, spans, span_count, chunks, count, tensors, partials, result, rows, target):
        self._run([1, spans, span_count, chunks, count, tensors, partials, result, rows], tables={tensors})

    def sum(self, arguments, target):
        self._run([2, *arguments], tables=set())

    def _run(self, call, tables):
        buffers = _merge_overlaps(self._device.allocations())
        message = [_words(len(buffers))]
        for address, size in buffers:
            message += [_words(address, size, address in tables), ctypes.string_at(address, size)]
        done = subprocess.run(
            # ThreadSanitizer cannot place its shadow memory under the wider address randomisation of newer kernels.
            ["setarch", "--addr-no-randomize", self._program],
            input=b"".join([*message, _words(*call)]),
            env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"},
            capture_output=True,
            timeout=120,
        )
        if done.returncode or done.stderr:
            raise Report(done.stderr.decode())
        position = 0
        for address, size in buffers:
            if address not in tables:
                ctypes.memmove(address, done.stdout[position : position + size], size)
            position += size


def _words(*values):
    return struct.pack(f"{len(values)}Q", *values)


def _merge_overlaps(allocations):
    spans = []
    for address, size in sorted(allocations):
        if spans and address < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], address + size)
        else:
            spans.append([address, address + size])
    return [(start, end - start) for start, end in spans]
