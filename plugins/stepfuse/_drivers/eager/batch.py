"""Runs a program on one batch: loads, computes, rounds once and stores."""

from __future__ import annotations

from torch import Tensor

from stepfuse._devices import chunk_elements
from stepfuse._drivers.tasks import Task, numbers_of, step_keys
from stepfuse._language.operations import Op
from stepfuse._language.trace import StateKey
from stepfuse._language.values import Value
from stepfuse._state import storage
from stepfuse._state.storage import Stack, Stored

from .primitives import execute
from .program import Program
from .workspace import Workspace


def run_batch(
    program: Program, tasks: list[Task], state: dict[StateKey, Tensor], workspace: Workspace
) -> dict[str, Tensor]:
    """Update ``tasks`` and their stacked ``state``; return each tensor's share of each sum."""
    trace, dtype = program.trace, program.trace.working_dtype
    params = [task.slot.param for task in tasks]
    device = params[0].device
    shape = trace.true_shape if program.slabs is None else (chunk_elements(device),)
    buffers = len(program.scratch) + bool(program.dithered)
    scratch = workspace.take(buffers, len(tasks), shape, dtype, device)
    registers = program.registers.copy()
    for register, buffer in zip(program.scratch, scratch, strict=False):
        registers[register] = buffer.tensor

    def stored(leaf: Value) -> Stored:
        if leaf.detail is not None:
            return state[leaf.detail]
        tensors = params if leaf.op is Op.PARAM else [task.grad for task in tasks]
        return tensors[0].unsqueeze(0) if program.in_place else tensors

    numbers = numbers_of(tasks, trace)
    for name, register in program.numbers:
        registers[register] = numbers[name]
    for leaf, register, at in program.inputs:
        if leaf.op is Op.SUPPLIED:
            supply = tasks[0].coefficients.supplies[leaf.detail]
            stack = supply(params, [task.random_key() for task in tasks])
            registers[register] = stack.view(-1, *trace.shape).to(dtype)
        elif leaf.op is Op.BUFFER:
            registers[register] = stored(leaf)
        else:
            into = None if at is None else scratch[at]
            registers[register] = storage.load(stored(leaf), dtype, into)

    if program.slabs is None:
        execute(program.instructions, registers)
    else:
        large = [source.register for source in program.inputs if source.value.size > 1]
        program.slabs.run(registers, large, program.scratch, chunk_elements(device))

    if program.dithered:
        results, keys = [registers[at] for at in program.dithered], map(Task.random_key, tasks)
        storage.dither(results, scratch[-1].tensor, [*keys], step_keys(tasks))
    for leaf, register, at in program.outputs:
        if leaf.op is Op.STATE:
            storage.store(stored(leaf), registers[register])
            continue
        result = Stack(registers[register], trace.true_shape) if at is None else scratch[at]
        if not program.increments:
            storage.store(stored(leaf), result)
        elif program.rate is None:
            storage.add(params, result, [1.0])
        else:
            storage.add(params, result, [-x.coefficients.on_host[program.rate] for x in tasks])
    shares = {name: registers[at] for name, at in program.sums.items()}
    return {name: x if x.ndim else x.expand(len(tasks)) for name, x in shares.items()}
