"""Tries kernels against the torch path on made-up tensors, before they touch any weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepfuse._drivers.eager.driver import EagerDriver
from stepfuse._drivers.sums import Sums
from stepfuse._drivers.tasks import Coefficients, Task
from stepfuse._language import scalars
from stepfuse._language.values import Shape
from stepfuse._state.blocks import Block, Slot

from . import bookkeeping
from .launcher import Job, Launcher
from .plan import Plan, plan_for
from .target import Target
from .tiling import VECTOR

_LONG = 264  # a matrix with sides this long has several regions each way
_verdicts: dict[Hashable, str | None] = {}


@cache
def device_fault(target: Target, device: torch.device) -> str | None:
    """Why no kernel can be trusted on ``device``, if so. Triton may lack a C compiler, say."""
    x = scalars.scalar(torch.full((), 0.7, dtype=torch.float64, device="cpu"))
    formula = scalars.where(x > 0.5, (3 / x).atan() ** x, 0.0).at_least(0.1).at_most(9.0).sqrt()
    recording = scalars.record([formula])

    def agrees() -> bool:
        got = float(bookkeeping.evaluate(target, recording, device))
        return math.isclose(got, float(formula), rel_tol=1e-9)

    return target.obstacle(device) or _fault(agrees)


def plan_fault(target: Target, plan: Plan, task: Task) -> str | None:
    """Why the plan's kernels cannot be trusted, if so."""
    key = (plan.executables, task.slot.param.device)
    if key not in _verdicts:
        small = plan_for(target, task, _shrunk(plan.trace.true_shape))
        tried = small if small is not None and small.executables == plan.executables else plan
        _verdicts[key] = _fault(lambda: _agrees(target, tried, task))
    return _verdicts[key]


def _fault(agrees: Callable[[], bool]) -> str | None:
    try:
        return None if agrees() else "a kernel's result differs from torch's"
    except Exception as error:  # compilers and drivers fail in their own ways
        lines = str(error).strip().splitlines() or [""]
        return f"a kernel failed ({type(error).__name__}: {lines[-1]})"


def _shrunk(shape: Shape) -> Shape:
    """A small shape with the same order of lengths, which rules look at, and alignment."""
    long = sorted({n for n in shape if n > _LONG})
    return tuple(_LONG + VECTOR * long.index(n) + n % VECTOR if n in long else n for n in shape)


def _agrees(target: Target, plan: Plan, like: Task) -> bool:
    pairs = zip(_outcome(plan, like, target), _outcome(plan, like, None), strict=True)
    for got, want in pairs:
        # The paths round stochastically with different noise, and sums may be rounded to bfloat16.
        tolerance = 1e-4 if want.dtype == torch.float32 else 1e-2
        if not (got.double() - want.double()).norm() <= tolerance * want.double().norm():
            return False
    return True


def _outcome(plan: Plan, like: Task, target: Target | None) -> list[Tensor]:
    """The weights, state and sums after one update, in which every term is of the order of 1."""
    trace, device = plan.trace, like.slot.param.device
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Shape, low: float, high: float, dtype: torch.dtype) -> Tensor:
        drawn = torch.empty(shape, dtype=torch.float32, device="cpu")
        return drawn.uniform_(low, high, generator=generator).to(device, dtype)

    numbers = {name: 0.2 + 0.6 / (1 + at) for at, name in enumerate(like.coefficients.numbers)}
    coefficients, tasks = Coefficients(like.coefficients.flags, numbers), []
    for index in range(2):
        state: dict[Any, Any] = {"step": 1}
        state |= {key: draw(x.saved_shape, 1, 2, x.dtype) for key, x in trace.states.items()}
        slot = Slot(draw(trace.true_shape, -0.5, 0.1, trace.dtype), index, 0, empty=False)
        grad = draw(trace.true_shape, -0.5, 2, like.grad.dtype)
        tasks.append(Task(slot, grad, state, like.variant, coefficients))
    if like.variant.rule.guard:
        tasks[0].grad.view(-1)[-1] = math.nan

    block, sums = Block(tasks), Sums(like.variant.rule.sums)
    sums.rows = len(tasks)
    block.provide(trace)
    if target is not None:
        Launcher(target).run([Job(plan, block, tasks)], sums)
    else:
        EagerDriver().run([tasks], sums)
    totals = [x for (x,) in sums.by_group([len(tasks)], device, None).values()]
    results = [task.slot.param for task in tasks] + [*block.stacks.values()]
    return results + scalars.evaluate(scalars.record(totals), device)
