"""The bytes that one rank holds."""

from __future__ import annotations

from ..storage.state import MASTER_KEYS
from .step import Engine


def memory_report(engine: Engine) -> dict[str, int]:
    sharding = engine.sharding
    loose = [info for info in engine.infos if info.row not in sharding.block_of]
    state = [
        (key in MASTER_KEYS.values(), tensor.nbytes) for info in engine.infos for key, tensor in info.state.items()
    ]
    report = {
        "weights": sum(block.weights.nbytes for block in sharding.blocks) + sum(info.data.nbytes for info in loose),
        "gradients": engine.router.decide().nbytes(),
        "moments": sum(nbytes for is_master, nbytes in state if not is_master),
        "master_weights": sum(nbytes for is_master, nbytes in state if is_master),
        "buffers": sharding.transport.buffer_bytes(),
    }
    return report | {"total": sum(report.values())}
