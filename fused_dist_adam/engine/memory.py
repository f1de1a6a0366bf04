"""How much memory a rank holds, and `offload()`, which takes the state and the buffers off the device.

Neither of the two communicates, or changes which collectives a later call runs. So any ranks may call them. A rank that
goes on while offloaded stays right: backward allocates its shards again, and the step stages the state as it does under
`offload_state=True`.
"""

from __future__ import annotations

import torch

from .._platform import copies
from .._platform.cuda import is_capturing
from .._platform.signals import HeldSignals
from .._platform.subclasses import stored_parts
from .._platform.torch_private import in_backward
from ..ddp.wrappers import DdpGradients
from ..rules.launches import Launches
from ..runtime.round import Phase
from .lifecycle import Lifecycle
from .step import Engine


def memory_report(engine: Engine, grad_buffer: int) -> dict[str, int]:
    """The bytes on the device, and on the host. `grad_buffer` is Apex's, which the engine does not hold."""
    domain = engine.domain
    loose = [info for info in engine.infos if info.row not in domain.placement.bucket_of] + domain.placement.mirrored
    state = [
        (info.formats.holding(key) is info.formats.master, tensor.nbytes)
        for info in engine.infos
        for key, tensor in info.state.items()
    ]
    memory, launches = domain.state.memory, domain.state.launches
    waves = launches.nbytes if isinstance(launches, Launches) else 0
    on_device, on_host = ([], state) if memory.on_host else (state, [])
    report = {
        "weights": sum(bucket.weights.nbytes for bucket in domain.placement.buckets)
        + sum(part.nbytes for info in loose for part in stored_parts(info.data)),
        "gradients": engine.router.so_far().nbytes() + grad_buffer,
        "moments": sum(nbytes for is_master, nbytes in on_device if not is_master),
        "master_weights": sum(nbytes for is_master, nbytes in on_device if is_master),
        "buffers": sum(home.transport.buffer_bytes() for home in domain.homes) + memory.staging_bytes + waves,
    }
    host = sum(nbytes for _, nbytes in on_host) + memory.spare_bytes
    return report | {"total": sum(report.values()), "host": host}


def offload(lifecycle: Lifecycle) -> None:
    engine = lifecycle.engine
    domain, gradients = engine.domain, engine.router.chosen
    _check_moment(engine, "offload()")
    _check_nothing_needs_the_device(engine)
    engine.overlap.finish()  # a gather in flight may hold a buffer of the pool
    _move_state(lifecycle, "offload()", to_host=True)
    if gradients is not None and all(info.param.grad is None for info in engine.infos):
        gradients.free()
    for home in domain.homes:
        home.transport.release_buffers()
    for device in {info.device for info in engine.infos}:
        copies.runtime(device).empty_cache()  # or only this process's torch could use the memory
    if isinstance(gradients, DdpGradients):
        engine.warnings.once(
            "offload() cannot free the buckets of the DistributedDataParallel wrapper, which are as large as the "
            'gradients. Drop the wrapper, or pass grad_mode="sharded", to have that memory too'
        )


def reload(lifecycle: Lifecycle) -> None:
    engine = lifecycle.engine
    if engine.domain.state.memory.on_host and not engine.domain.options.offload_state:
        _check_moment(engine, "reload()")
        _move_state(lifecycle, "reload()", to_host=False)


def _move_state(lifecycle: Lifecycle, call: str, to_host: bool) -> None:
    """If either memory runs out, nothing has changed."""
    engine = lifecycle.engine
    state, integrity = engine.domain.state, engine.integrity
    if lifecycle.before_following is not None:
        lifecycle.before_following(lifecycle)
    engine.agreement.raise_own(lifecycle.follow_state())  # the parameters may be anywhere just now
    state.unbind()
    if state.memory.on_host != to_host:
        with HeldSignals(), torch.inference_mode(False), torch.no_grad():
            others = state.memory.copy_across(engine.infos)
            earlier = integrity.changing
            integrity.changing = earlier or call  # see Note [Interruptions]
            state.switch_memory(others)
            integrity.changing = earlier


def _check_moment(engine: Engine, call: str) -> None:
    if is_capturing(engine.domain.device):
        raise RuntimeError(
            f"{call} allocates memory and waits, which a CUDA graph cannot do; call it outside the capture"
        )
    if in_backward():
        raise RuntimeError(f"{call} was called inside backward; call it between two backward passes")


def _check_nothing_needs_the_device(engine: Engine) -> None:
    if engine.domain.is_in_a_graph:
        raise RuntimeError(
            "offload() would free memory that a captured CUDA graph uses at every replay, since it holds this "
            "optimizer's step, reduction or clipping. Capture none of those in a job that offloads"
        )
    if (rounds := engine.router.rounds) is not None and rounds.phase is not Phase.IDLE:
        raise RuntimeError(
            "offload() cannot free the buffers of a backward that raised, since they may still be in use. Call "
            "optimizer.zero_grad() on all ranks first"
        )
