"""The backend that launches the Triton kernels. Importing it imports Triton."""

from __future__ import annotations

import torch
import triton

from . import gpu
from .fused import FusedBackend, NormLaunch, SumLaunch, UpdateLaunch
from .table import DTYPE_CODES, STATE_CODES, SUM_CHUNK
from .triton_norm import finish_norm_kernel, norm_kernel
from .triton_sum import sum_kernel
from .triton_update import update_kernel


class TritonBackend(FusedBackend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        self._options = {
            "num_warps": 4 if torch.version.hip else 8,  # 256 threads, so that each holds one 128-bit vector of a tile
            "enable_fp_fusion": False,  # for the same bits as the CUDA and CPU kernels
        }
        self._compiled_sums: dict[torch.device, triton.compiler.CompiledKernel | None] = {}
        self._interpreted = not isinstance(update_kernel, triton.JITFunction)
        if not self._interpreted:
            gpu.require(device)
        elif device.type != "cpu":  # the interpreter would follow the table's addresses on the host
            raise RuntimeError(f"under TRITON_INTERPRET=1 it needs tensors on the CPU, and these are on {device}")

    def __str__(self) -> str:
        return f"Triton {triton.__version__}" + (", interpreted" if self._interpreted else "")

    def launch_update(self, launch: UpdateLaunch) -> None:
        precision = launch.precision
        update_kernel[(launch.chunks.shape[0],)](
            launch.fragments,
            launch.chunks,
            launch.grads,
            launch.coefficients,
            PARAM=DTYPE_CODES[precision.param],
            GRAD=DTYPE_CODES[precision.grad],
            STATE=STATE_CODES[precision.state],
            MASTER=precision.master.value,
            ROUNDING=DTYPE_CODES[precision.rounding],
            SCALED=precision.scaled,
            FORMULA=precision.formula.value,
            **self._options,
        )

    def launch_norm(self, launch: NormLaunch) -> None:
        spans, chunks, tensors, partials, result = launch
        norm_kernel[(chunks.shape[0],)](spans, chunks, tensors, partials, **self._options)
        finish_norm_kernel[(spans.shape[0],)](spans, partials, *result, **self._options)

    def launch_sum(self, launch: SumLaunch) -> None:
        """Only the first launch goes through Triton's dispatch on the arguments, which costs more than launching."""
        grid = (-(-launch.out.numel() // SUM_CHUNK), 1, 1)
        if (compiled := self._compiled_sums.get(launch.device)) is None:  # it stays None under the interpreter
            self._compiled_sums[launch.device] = sum_kernel[grid](*launch.arguments, **self._options)
        else:
            compiled[grid](*launch.arguments, stream=gpu.device_and_stream(launch.device)[1])
