"""Evaluates a group's running values in one launch."""

from __future__ import annotations

from array import array
from functools import cache

import torch
from torch import Tensor

from stepfuse._devices import send
from stepfuse._language.scalars import Formulas, Recording

from .builder import Builder
from .ir import Kernel, KernelOp, Write, apply, argument, load
from .target import Executable, Target


def evaluate(target: Target, recording: Recording, device: torch.device) -> Tensor:
    """The results, as a vector of doubles."""
    formulas, on_host, on_device = recording
    known = [on_host[at] if at < formulas.hosts else 0.0 for at in formulas.results]
    inputs = [x.to(device, torch.float64) for x in on_device]
    words = array("d", known + on_host)
    words.frombytes(array("q", [x.data_ptr() for x in inputs]).tobytes())
    memory = send(torch.frombuffer(words, dtype=torch.float64), device)
    if any(at >= formulas.hosts for at in formulas.results):
        _built(target, formulas).launch(1, memory)
    return memory[: len(known)]


@cache
def _built(target: Target, formulas: Formulas) -> Executable:
    """Its memory holds the results, the host inputs, and the addresses of the device inputs."""
    code, memory, first = Builder(), argument("memory"), len(formulas.results)
    words = [load(memory + (first + at)) for at in range(formulas.hosts + formulas.devices)]
    values = words[: formulas.hosts] + [
        load(apply(KernelOp.POINTER, apply(KernelOp.BITS, word), detail=torch.float64))
        for word in words[formulas.hosts :]
    ]
    for op, args in formulas.steps:
        values.append(code.let(apply(op, *(code.let(values[at]) for at in args))))
    for place, at in enumerate(formulas.results):
        if at >= formulas.hosts:
            code.do(Write(memory + place, values[at]))
    return target.build(Kernel("bookkeeping", ("memory",), code.body()))
