"""Runs a kernel's programs: branches, barriers and each instruction in turn."""

import numpy as np

from .. import Fault
from . import arithmetic, transfers
from .parser import DTYPES
from .threads import Threads

_MOST_THREADS = 4096  # at once; more would mostly sit out the longest program's loops


def run(kernel, programs, arguments, memory):
    """Run the grid, last programs first, and then look for races in what they did."""
    order, at_once = np.arange(programs)[::-1], max(1, _MOST_THREADS // kernel.threads)
    with np.errstate(all="ignore"):
        for start in range(0, programs, at_once):
            _run_together(Threads(kernel, order[start : start + at_once], arguments, memory))
    if race := memory.race():
        raise Fault(f"{kernel.name} has a race {race}")


def _run_together(threads):
    """Threads that have branched apart wait, and those furthest behind go first."""
    waiting = {0: np.ones(len(threads.index), bool)}
    while waiting:
        start = min(waiting)
        for at, some in _run_block(threads, start, waiting.pop(start), waiting):
            if some.any():
                waiting[at] = waiting[at] | some if at in waiting else some


def _run_block(threads, at, active, waiting):
    """Run to a branch, or to where others wait. Return where which threads go on from."""
    kernel, unguarded = threads.kernel, None if active.all() else active
    while at not in waiting:
        instruction = kernel.instructions[at]
        at += 1
        mask = active
        if instruction.guard:
            mask = active & threads.read(instruction.guard, DTYPES["pred"])
        if instruction.name == "ret":
            return [(at, active & ~mask)]
        if instruction.name == "bra":
            return [(at, active & ~mask), (kernel.labels[instruction.operands[0]], mask)]
        if not instruction.guard:
            _execute(threads, instruction, unguarded)
        elif mask.any():
            _execute(threads, instruction, None if mask.all() else mask)
    return [(at, active)]


def _execute(threads, instruction, mask):
    threads.mask = mask
    try:
        _HANDLERS.get(instruction.name, arithmetic.compute)(threads, instruction)
    except Fault as fault:
        raise Fault(f"{fault} in {threads.kernel.name}: {instruction.text}") from None
    except Exception as error:
        raise Fault(f"the emulator cannot run `{instruction.text}`: {error!r}") from error


def _barrier(threads, instruction):
    if "warp" in instruction.modifiers:
        return
    if threads.mask is None:
        threads.barriers = threads.barriers + 1
        return
    by_program = threads.mask.reshape(-1, threads.kernel.threads)
    if (by_program.any(1) != by_program.all(1)).any():
        raise Fault("a barrier that only some threads reach")
    threads.barriers = threads.barriers + threads.mask


_HANDLERS = {"bar": _barrier, "barrier": _barrier, **transfers.HANDLERS, **arithmetic.HANDLERS}
