"""The step: one path for `step`, `step_param` and the gradient hooks."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Hashable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stepfuse._drivers.backend import Backend
from stepfuse._drivers.sums import Sums
from stepfuse._drivers.tasks import Coefficients, Task, Variant
from stepfuse._language import scalars
from stepfuse._language.rule import Rule
from stepfuse._language.scalars import Scalar
from stepfuse._language.trace import SKIPPED
from stepfuse._state.blocks import Slot
from stepfuse._torch import is_sharded

from .algorithm import Algorithm
from .health import Monitor
from .run import Group

#: Parameters, each with its gradient.
Gradients: TypeAlias = list[tuple[Slot, Tensor]]


class Stepper:
    """A step is open until `close`. In it, each tensor may be taken and updated once."""

    def __init__(self, algorithm: Algorithm, backend: Backend, monitor: Monitor) -> None:
        self._algorithm, self._run = algorithm, algorithm.run
        self._backend, self._monitor = backend, monitor
        self._variants: dict[Hashable, Variant] = {}
        self.restart()

    def restart(self) -> None:
        """Forget the open step, and where each tensor's state lies."""
        self._slots: dict[int, Slot] = {}
        self._layout: list[list[int]] = []
        self._open()

    def take(self, param: Tensor) -> Gradients:
        """Claim one parameter's gradient for this step, if it has one."""
        if not self._taken or id(param) not in self._slots:
            self._number_parameters()
        slot, grad = self._slots.get(id(param)), param.grad
        if slot is None:
            raise ValueError("This tensor is in none of the optimizer's parameter groups.")
        if grad is None:
            return []
        if slot in self._taken:
            raise _updated_twice(slot)
        self._taken[slot] = weakref.ref(grad)
        return [(slot, grad)]

    def untaken(self) -> Gradients:
        self._number_parameters()
        left = []
        for slot in self._slots.values():
            grad = slot.param.grad
            if grad is None:
                continue
            if slot not in self._taken:
                left.append((slot, grad))
            elif self._taken[slot]() is not grad:
                raise _updated_twice(slot)
        return left

    @torch.no_grad()
    def update(self, gradients: Gradients) -> None:
        run = self._run
        for slot, grad in gradients:
            if grad.layout is not torch.strided:
                raise RuntimeError(
                    f"Parameter {slot.index} has a sparse gradient, which {run.name} "
                    "cannot use. Build its embedding with sparse=False."
                )
        gradients = [item for item in gradients if not item[0].empty]
        self._monitor.observe(gradients)
        entries = run.optimizer.state
        states = [entries[slot.param] for slot, _ in gradients]
        if not all(states):
            new = [slot.param for slot, _ in gradients if not entries[slot.param]]
            for part in self._algorithm.parts:
                part.prepare(new)
        groups, plans, phase, tasks = run.groups, self._plans, self._algorithm.phase, []
        for (slot, grad), state in zip(gradients, states, strict=True):
            state["step"] = state.get("step", 0) + 1
            key = (slot.group, phase(groups[slot.group], slot, state))
            variant, coefficients = plans.get(key) or self._plan(*key)
            tasks.append(Task(slot, grad, state, variant, coefficients))
        self._sums.rows = sum(map(len, run.params_of_all_ranks()))
        # A hook may run under autocast, which would lower the precision of matrix products.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            self._backend.run(tasks, self._sums)

    def close(self) -> None:
        run = self._run
        if any(run.groups[index]["lr"] != lr for index, lr in self._rates.items()):
            warnings.warn(
                "The learning rate changed between backward and step(), when tensors had already "
                "been updated with the old one. Set it before backward, or after step().",
                stacklevel=2,
            )
        sizes, device = [*map(len, run.params_of_all_ranks())], run.device
        totals = self._sums.by_group(sizes, device, run.sum_over_ranks)
        self._algorithm.close(totals)
        for group, count in zip(run.groups, totals[SKIPPED], strict=True):
            group[SKIPPED] = count + group[SKIPPED]
            self._evaluate(group, device)
        self._backend.end_step()
        self._open()
        self._monitor.end_step()

    def _open(self) -> None:
        self._taken: dict[Slot, weakref.ref[Tensor]] = {}
        self._plans: dict[Hashable, tuple[Variant, Coefficients]] = {}
        self._rates: dict[int, Any] = {}
        self._sums = Sums(self._algorithm.sums)

    def _number_parameters(self) -> None:
        """Again if a host has edited the groups' lists."""
        run = self._run
        layout = [[id(param) for param in group["params"]] for group in run.groups]
        if layout == self._layout:
            return
        old, self._slots, self._layout = self._slots, {}, layout
        places = [(g, p) for g, params in enumerate(run.params_of_all_ranks()) for p in params]
        own = set(map(id, run.params()))
        for index, (group, param) in enumerate(places):
            if id(param) not in own:
                continue
            slot = old.get(id(param))
            if slot is None or (slot.index, slot.group) != (index, group):
                slot = Slot(param, index, group, param.numel() == 0, is_sharded(param))
            self._slots.setdefault(id(param), slot)

    def _plan(self, index: int, phase: Hashable) -> tuple[Variant, Coefficients]:
        algorithm, group = self._algorithm, self._run.groups[index]
        coefficients = algorithm.coefficients(group, phase)
        flags, numbers = coefficients.flags, tuple(coefficients.numbers)
        guard = group["skip_nonfinite"]
        rest = (frozenset(coefficients.on_host), group["stochastic_rounding"], group["seed"], index)
        key = (*flags.items(), numbers, guard, rest)
        if key not in self._variants:
            rule = Rule(algorithm.rule, flags, numbers, algorithm.sums, guard)
            self._variants[key] = Variant(rule, *rest)
        self._plans[index, phase] = (self._variants[key], coefficients)
        self._rates.setdefault(index, group["lr"])
        return self._plans[index, phase]

    def _evaluate(self, group: Group, device: torch.device) -> None:
        pending = {key: x for key, x in group.items() if isinstance(x, Scalar)}
        values = self._backend.evaluate(scalars.record([*pending.values()]), device)
        for (key, formula), value in zip(pending.items(), values, strict=True):
            formula.become(value)
            group[key] = value


def _updated_twice(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"Parameter {slot.index}, of shape {tuple(slot.param.shape)}, would be updated twice "
        "in one step. Call optimizer.step() once after each iteration. To accumulate "
        "gradients, run each backward but the last under `with optimizer.accumulating():`. "
        "If checkpointed segments share this tensor, pass use_reentrant=False to checkpoint, "
        "or set fused_back_pass=False."
    )
