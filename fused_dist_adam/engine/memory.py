"""The bytes that one rank holds on its device, and those that offloading keeps on the host."""

from __future__ import annotations

from .step import Engine


def memory_report(engine: Engine, grad_buffer: int) -> dict[str, int]:
    """`grad_buffer` is the size of Apex's gradient buffer, which the engine does not hold."""
    domain = engine.domain
    loose = [info for info in engine.infos if info.row not in domain.placement.bucket_of]
    state = [
        (info.formats.holding(key) is info.formats.master, tensor.nbytes)
        for info in engine.infos
        for key, tensor in info.state.items()
    ]
    memory = domain.state.memory
    on_device, on_host = ([], state) if memory.on_host else (state, [])
    report = {
        "weights": sum(bucket.weights.nbytes for bucket in domain.placement.buckets)
        + sum(info.data.nbytes for info in loose),
        "gradients": engine.router.so_far().nbytes() + grad_buffer,
        "moments": sum(nbytes for is_master, nbytes in on_device if not is_master),
        "master_weights": sum(nbytes for is_master, nbytes in on_device if is_master),
        "buffers": domain.transport.buffer_bytes() + memory.staging_bytes,
    }
    host = sum(nbytes for _, nbytes in on_host) + memory.spare_bytes
    return report | {"total": sum(report.values()), "host": host}
