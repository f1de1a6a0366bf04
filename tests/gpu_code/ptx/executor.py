"""Control flow: each thread has its own program counter, and threads at the same one run together."""

import numpy as np

from .errors import Deadlock, Fault
from .instructions import decode
from .threads import Threads

_EXITED = np.iinfo(np.int64).max
_JUMPS = ("bra", "bra.uni", "ret", "exit")
_WARP_WIDE = ("shfl.", "redux.", "ldmatrix.", "bar.warp.")


def launch(kernel, arguments, memory, *, grid, threads, dynamic_shared=0, only_blocks=None):
    """Run `kernel` on a one-dimensional grid. `arguments` holds the bytes of each parameter."""
    if [len(argument) for argument in arguments] != list(kernel.parameters.values()):
        raise Fault(f"{kernel.name} takes {kernel.parameters}, but got sizes {[len(a) for a in arguments]}")
    if not (0 < grid < 2**31 and 0 < threads <= kernel.max_threads and threads % 32 == 0):
        raise Fault(f"{kernel.name} cannot be launched with {grid} blocks of {threads} threads")
    for instruction in kernel.instructions:  # on paths that this launch will not take, too
        if instruction.opcode not in _JUMPS:
            decode(instruction.opcode)

    blocks = np.arange(grid)[only_blocks or slice(None)]
    named = dict(zip(kernel.parameters, arguments, strict=True))
    state = Threads(kernel, named, memory, blocks, grid, threads, dynamic_shared)
    counters = np.zeros(state.count, np.int64)
    joins = set(kernel.labels.values())
    with np.errstate(all="ignore"):
        while (counters != _EXITED).any():
            _run_straight_line(kernel, state, counters, _next_lanes(kernel, counters, threads), joins)
    memory.check_for_races(state.count, threads)


def _must_arrive_together(instruction, threads):
    if instruction.opcode.startswith(_WARP_WIDE):
        return 32
    return threads if instruction.opcode.startswith("bar") else 1


def _next_lanes(kernel, counters, threads):
    """Pick the threads that are furthest behind and free to run, so that branches join again."""
    for counter in np.unique(counters[counters != _EXITED]):
        group = _must_arrive_together(kernel.instructions[counter], threads)
        ready = (counters == counter).reshape(-1, group).all(axis=1)
        if ready.any():
            return np.flatnonzero(ready.repeat(group))
    raise Deadlock(f"in {kernel.name}, some threads never reach `{kernel.instructions[counters.min()]}`")


def _run_straight_line(kernel, state, counters, lanes, joins):
    counter = int(counters[lanes[0]])
    while True:
        instruction = kernel.instructions[counter]
        counter += 1
        state.lanes = lanes
        if instruction.guard:
            state.lanes = lanes[state.get(instruction.guard, "pred")]
        if instruction.opcode in _JUMPS:
            counters[lanes] = counter
            counters[state.lanes] = kernel.labels[instruction.operands[0]] if instruction.operands else _EXITED
            return
        if len(state.lanes):
            _execute(kernel, state, instruction)
        if counter in joins or kernel.instructions[counter].opcode.startswith((*_WARP_WIDE, "bar")):
            counters[lanes] = counter
            return


def _execute(kernel, state, instruction):
    function, modifiers = decode(instruction.opcode)
    try:
        function(state, *modifiers, *instruction.operands)
    except Fault as fault:
        fault.add_note(f"in {kernel.name}, at `{instruction}`")
        raise
