"""Evaluates running values and coefficients in one launch, with a program for each lane."""

from __future__ import annotations

from array import array
from functools import cache, partial

import torch
from torch import Tensor

from stepfuse._devices import send
from stepfuse._language.columns import Column
from stepfuse._language.scalars import Evaluator, Formulas, Recording, ScalarOp

from . import functions
from .builder import Builder
from .ir import Kernel, KernelOp, Write, apply, argument, load
from .target import Executable, Target


def evaluator(target: Target) -> Evaluator:
    return partial(_evaluate, target)


def _evaluate(target: Target, recording: Recording, device: torch.device) -> Tensor:
    formulas, on_host, on_device, lanes = recording
    known = [on_host[at] if at < formulas.hosts else 0.0 for at in formulas.results] + on_host
    inputs = [x.to(device, torch.float64) for x in on_device]
    words = array("d", [0.0 if isinstance(x, Column) else x for x in known])
    words.frombytes(array("q", map(Tensor.data_ptr, inputs)).tobytes())
    width = len(words)
    if lanes > 1:
        words *= lanes
        for at, x in enumerate(known):
            if isinstance(x, Column):
                words[at::width] = array("d", x.numbers)
        for at, vector in enumerate(inputs, len(known)):
            if vector.ndim:
                start, step = vector.data_ptr(), vector.stride(0) * vector.itemsize
                addresses = array("q", range(start, start + lanes * step, step))
                words[at::width] = array("d", addresses.tobytes())
    memory = send(torch.frombuffer(words, dtype=torch.float64), device)
    if any(at >= formulas.hosts for at in formulas.results):
        _built(target, formulas).launch(lanes, memory)
    return memory.as_strided((lanes, len(formulas.results)), (width, 1))


@cache
def _built(target: Target, formulas: Formulas) -> Executable:
    """A lane's row holds the results, the host inputs, and the addresses of the device inputs."""
    code, first = Builder(), len(formulas.results)
    width = first + formulas.hosts + formulas.devices
    row = code.let(argument("memory") + apply(KernelOp.PROGRAM) * width)
    words = [load(row + at) for at in range(first, width)]
    values = words[: formulas.hosts] + [
        load(apply(KernelOp.POINTER, word.view(torch.int64), detail=torch.float64))
        for word in words[formulas.hosts :]
    ]
    for op, places in formulas.steps:
        args = [code.let(values[at]) for at in places]
        if op is ScalarOp.ATAN:
            values.append(code.let(functions.atan(code, args[0], functions.DOUBLE_TERMS)))
        else:
            values.append(code.let(apply(op, *args)))
    for place, at in enumerate(formulas.results):
        if at >= formulas.hosts:
            code.do(Write(row + place, values[at]))
    return target.build(Kernel("bookkeeping", (("memory", torch.float64),), code.body()))
