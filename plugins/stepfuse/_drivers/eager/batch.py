"""Runs a program on one batch: loads, computes, rounds once and stores."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from stepfuse._devices import Stack, upload
from stepfuse._drivers.tasks import Task
from stepfuse._language import randomness
from stepfuse._language.stacked import chunk_elements
from stepfuse._language.trace import StateKey, Trace
from stepfuse._language.values import Value

from .primitives import execute
from .program import Output, Program
from .workspace import Workspace

# Gives the stack for a rule's `Trace.supplied` value.
Supply: TypeAlias = Callable[[str, list[Task]], Tensor]


def run_batch(
    program: Program,
    tasks: list[Task],
    state: dict[StateKey, Tensor],
    workspace: Workspace,
    supply: Supply | None,
) -> dict[str, Tensor]:
    """Update ``tasks`` and their stacked ``state``; return each tensor's share of each sum."""
    trace = program.trace
    params = [task.slot.param for task in tasks]
    dithered = [out for out in program.outputs if is_dithered(out.old, trace, tasks[0])]
    device = params[0].device
    shape = trace.true_shape if program.slabs is None else (chunk_elements(device),)
    buffers = len(program.scratch) + bool(dithered)
    scratch = workspace.take(buffers, len(tasks), shape, trace.wide, device)
    registers = program.registers.copy()
    for register, buffer in zip(program.scratch, scratch, strict=False):
        registers[register] = buffer.tensor

    numbers = numbers_of(tasks, trace)
    for source in program.inputs:
        op, name = source.value.op, source.value.detail
        if op == "number":
            loaded = numbers[name]
        elif op == "supplied":
            assert supply is not None
            loaded = supply(name, tasks).view(-1, *trace.shape).to(trace.wide)
        elif op == "buffer":
            loaded = state[name]
        elif op == "state" and source.scratch is None:
            loaded = state[name] if state[name].dtype == trace.wide else state[name].to(trace.wide)
        elif op == "state":
            assert source.scratch is not None
            loaded = scratch[source.scratch].tensor.copy_(state[name])
        else:
            tensors = params if op == "param" else [task.grad for task in tasks]
            if source.scratch is None:
                loaded = tensors[0].unsqueeze(0)
            else:
                loaded = scratch[source.scratch].gather(tensors)
        registers[source.register] = loaded

    if program.slabs is None:
        execute(program.instructions, registers)
    else:
        large = [source.register for source in program.inputs if source.value.size > 1]
        program.slabs.run(registers, large, program.scratch, chunk_elements(device))

    if dithered:
        round_stochastically(
            [registers[out.register] for out in dithered], scratch[-1].tensor, tasks
        )
    for output in program.outputs:
        if output.old.op == "state":
            state[output.old.detail].copy_(registers[output.register])
        else:
            stack = _stack_of(output, registers[output.register], scratch, trace)
            if program.increments:
                rate = program.rate and tasks[0].coefficients.numbers[program.rate]
                stack.add_to(params, 1.0 if rate is None else -float(rate))
            else:
                stack.scatter(params)
    shares = {name: registers[at] for name, at in program.sums.items()}
    return {name: x if x.ndim else x.expand(len(tasks)) for name, x in shares.items()}


def _stack_of(output: Output, result: Tensor, scratch: list[Stack], trace: Trace) -> Stack:
    return Stack(result, trace.true_shape) if output.scratch is None else scratch[output.scratch]


def numbers_of(tasks: list[Task], trace: Trace) -> dict[str, Tensor]:
    """The coefficients: shared where the tensors agree, and otherwise one for each."""
    first, device = tasks[0].coefficients, tasks[0].slot.param.device
    numbers = first.placed(trace.wide, device)
    if all(task.coefficients is first for task in tasks):
        return numbers
    numbers = dict(numbers)
    for name in first.on_host():  # device values belong to the group, so only these can differ
        column = [float(task.coefficients.numbers[name]) for task in tasks]
        if len(set(column)) > 1:
            numbers[name] = upload(column, trace.wide, device).view(-1, *[1] * len(trace.shape))
    return numbers


def is_dithered(old: Value, trace: Trace, task: Task) -> bool:
    if trace.dtype != torch.bfloat16 or not task.variant.stochastic:
        return False
    return old.op == "param" or trace.states[old.detail].stochastic


def round_stochastically(
    results: list[Tensor], spare: Tensor, tasks: list[Task], first_row: int = 0
) -> None:
    """Round float32 to bfloat16 values, up with a probability equal to the fraction dropped.

    Copies of the weights share their noise, so that rounding does not drive them apart.
    """
    noise = spare.view(torch.int32)
    steps = [task.state["step"] for task in tasks]
    step_keys = {step: randomness.key(tasks[0].variant.seed, step) for step in set(steps)}
    keys = [task.random_key() for task in tasks]
    if first_row:  # of a shard
        keys = [randomness.key(key, first_row) for key in keys]
    randomness.fill_bits(noise, keys, [step_keys[step] for step in steps])
    for result in results:
        bits = result.view(torch.int32)
        if result.is_cuda:  # its NaN is all ones, and would carry over into zero
            bits.clamp_max_(0x7FC00000)
        bits.add_(noise).bitwise_and_(-0x10000)
