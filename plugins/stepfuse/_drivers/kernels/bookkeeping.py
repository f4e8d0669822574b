"""Evaluates a group's running values in one launch."""

from __future__ import annotations

from array import array
from functools import cache

import torch
from torch import Tensor

from stepfuse._devices import send
from stepfuse._language.scalars import Formulas, Recording

from .code import Code
from .triton import runtime

_FORMS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "pow": "tl.exp({1} * tl.log({0}))",
    "sqrt": "tl.sqrt({})",
    "atan": "atan({}, 12)",
    "max": "tl.where(({1} > {0}) | ({0} != {0}), {1}, {0})",
    "min": "tl.where(({1} < {0}) | ({1} != {1}), {1}, {0})",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "where": "tl.where({}, {}, {})",
}


@cache
def write_kernel(formulas: Formulas) -> str | None:
    """Its memory holds the results, the host inputs, and the addresses of the device inputs.

    None if the host knows every result.
    """
    if all(at < formulas.hosts for at in formulas.results):
        return None
    code, first = Code(), len(formulas.results)
    loads = [f"tl.load(memory + {first + at})" for at in range(formulas.hosts + formulas.devices)]
    values = loads[: formulas.hosts] + [
        f"tl.load({x}.to(tl.int64, bitcast=True).to(tl.pointer_type(tl.float64)))"
        for x in loads[formulas.hosts :]
    ]
    for op, args in formulas.steps:
        values.append(code.let(_FORMS[op].format(*(code.let(values[at]) for at in args))))
    for place, at in enumerate(formulas.results):
        if at >= formulas.hosts:
            code.do(f"tl.store(memory + {place}, {values[at]})")
    return code.function("bookkeeping(memory)")


def evaluate(recording: Recording, device: torch.device) -> Tensor:
    """The results, as a vector of doubles."""
    formulas, on_host, on_device = recording
    known = [on_host[at] if at < formulas.hosts else 0.0 for at in formulas.results]
    inputs = [x.to(device, torch.float64) for x in on_device]
    words = array("d", known + on_host)
    words.frombytes(array("q", [x.data_ptr() for x in inputs]).tobytes())
    memory = send(torch.frombuffer(words, dtype=torch.float64), device)
    if source := write_kernel(formulas):
        runtime.launch(source, 1, runtime.Threads(1), memory)
    return memory[: len(known)]
