"""The step: one path for `step`, `step_param` and the gradient hooks."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse._drivers.backend import Backend
from stepfuse._drivers.sums import Sums
from stepfuse._drivers.tasks import Coefficients, Task, Variant
from stepfuse._language import scalars
from stepfuse._language.rule import Rule
from stepfuse._language.scalars import Scalar
from stepfuse._state.blocks import Slot
from stepfuse._torch import is_sharded

from . import ranks, zero
from .algorithm import Algorithm
from .base import Group
from .health import Monitor
from .hooks import Bucket, Hooks, default_bucket_size


class EngineOptions(TypedDict, total=False):
    skip_nonfinite: bool
    seed: int
    bucket_size: int | None
    backend: str


class CommonOptions(EngineOptions, total=False):
    """Keyword arguments of every optimizer; see `Optimizer`."""

    stochastic_rounding: bool
    fused_back_pass: bool


class Optimizer(Algorithm):
    """What all stepfuse optimizers share.

    Args:
        stochastic_rounding: Round bfloat16 weights stochastically. Default True.
        skip_nonfinite: Leave a tensor as it is when its gradient is not finite. Default True.
        seed: Keys every random draw. Default 0.
        fused_back_pass: Update during backward and free the gradients. Default False.
        bucket_size: Gradient elements that the hooks collect before updating. Default: a
            sixteenth of the parameters, and 2**24 at most.
        backend: "triton" for its kernels, "torch", or "auto" (default): Triton where it works.
    """

    #: For a host whose users read its log: diagnoses go there, instead of being warnings.
    _logs_findings = False
    #: Whether a host averages each gradient over the ranks before our hook takes it.
    _averages_in_hook = False
    #: The ZeroRedundancyOptimizer that this is one rank's share of.
    _wrapper: Any = None
    #: For a host that has each rank update its own tensors: sums a vector over ranks, in place.
    _reduce_across_ranks: Callable[[Tensor], object] | None = None

    def __init__(self, params: ParamsT, given: Mapping[str, Any]) -> None:
        self._reset(given.get("backend", "auto"))
        super().__init__(params, given)
        if (wrapper := zero.find_wrapper()) is not None:
            zero.join(self, wrapper)
        if self._backend.kernels is not None:
            self._backend.kernels.check(self._device, may_move=True)

    def _reset(self, backend: str) -> None:
        self._backend = Backend(backend)
        self._variants: dict[Hashable, Variant] = {}
        self._slots: dict[int, Slot] = {}
        self._layout: list[list[int]] = []
        self._hooks: Hooks | None = None
        self._waiting = self._may_fuse = False
        self._steps = 0
        self._monitor = Monitor()
        self._open_step()

    def _open_step(self) -> None:
        self._taken: dict[Slot, weakref.ref[Tensor]] = {}
        self._plans: dict[Hashable, tuple[Variant, Coefficients]] = {}
        self._rates: dict[int, Any] = {}
        self._sums = Sums(self._sum_names)
        self._bucket = Bucket()
        self._bucket_size: int | None = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update whatever still has a gradient, then close the step. Returns the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if hasattr(self, "found_inf"):
            raise RuntimeError(
                "fused_back_pass=True cannot be used with a GradScaler: the update made during "
                "backward used scaled gradients. Set fused_back_pass=False, or train in bfloat16."
            )
        self._check_ready()
        self._index()
        left = []
        for slot in self._slots.values():
            grad = slot.param.grad
            if grad is None:
                continue
            if slot not in self._taken:
                left.append((slot, grad))
            elif self._taken[slot]() is not grad:
                raise self._twice(slot)
        self._update(left + self._bucket.drain())
        if self._hooks is not None:
            for slot, _ in left:
                slot.param.grad = None
            self._hooks.attach(slot.param for slot, _ in left)
        self._end_step()
        return loss

    def step_param(self, p: Tensor, group: Group | None = None) -> None:
        """Update one tensor now, for a trainer with hooks of its own.

        Call `step` once per iteration as well. ``group`` is not needed: the optimizer finds it.
        """
        if self._hooks is not None and p in self._hooks:
            raise RuntimeError(
                "step_param was called on a parameter that this optimizer updates in its own "
                "hook, which bypasses the trainer's clipping and accumulation. "
                "Set fused_back_pass=False."
            )
        if torch._C._current_graph_task_id() != -1:
            self._check_may_fuse()
        slot, grad = self._slot_of(p), p.grad
        if grad is not None:
            self._take(slot, grad)
            self._update([(slot, grad)])

    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        """`step_param`, under the name and signature that OneTrainer calls."""
        self.step_param(p, group)

    def supports_fused_back_pass(self) -> bool:
        """True: trainers ask this before calling `step_parameter`."""
        return True

    @contextmanager
    def accumulating(self, wait: bool = True) -> Iterator[None]:
        """Have the hooks leave gradients to accumulate during a backward in this block.

        Example:
            >>> for i, batch in enumerate(batches):  # doctest: +SKIP
            ...     with optimizer.accumulating(i < len(batches) - 1):
            ...         model(batch).backward()
            >>> optimizer.step()  # doctest: +SKIP
        """
        before, self._waiting = self._waiting, wait
        try:
            yield
        finally:
            self._waiting = before

    def remove_hooks(self) -> None:
        """Stop updating during backward. `step` then does all the work."""
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = None
        self._execution["fused_back_pass"] = False

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            ranks.admit(self, param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        self._hook(param_group["params"])

    def state_dict(self) -> dict[str, Any]:
        self._monitor.report_skipped(self)
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_execution": dict(self._execution)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch calls this from load_state_dict too, where the hooks must stay.
        super().__setstate__(state)
        if "_execution" in state:
            self._reset(self._execution["backend"])
            self._hook(self._params())
        self._slots, self._layout = {}, []
        self._open_step()
        self._monitor = Monitor(sum(float(group["nonfinite"]) for group in self.param_groups))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Makes a GradScaler announce itself to `step`, through ``found_inf``.
        return self._hooks is not None

    @property
    def _device(self) -> torch.device:
        """Where the groups' running values live."""
        firsts = (params[0] for params in self._numbered() if params)
        return next((param.device for param in firsts), torch.device("cpu"))

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _numbered(self) -> list[list[Tensor]]:
        """Each group's parameters, with those that other ranks update."""
        return [group["params"] for group in (self._wrapper or self).param_groups]

    def _index(self) -> None:
        """Number the parameters, again if a host has edited the groups' lists."""
        layout = [[id(param) for param in group["params"]] for group in self.param_groups]
        if layout == self._layout:
            return
        old, self._slots, self._layout = self._slots, {}, layout
        places = [(g, p) for g, params in enumerate(self._numbered()) for p in params]
        own = set(map(id, self._params()))
        for index, (group, param) in enumerate(places):
            if id(param) not in own:
                continue
            slot = old.get(id(param))
            if slot is None or (slot.index, slot.group) != (index, group):
                slot = Slot(param, index, group, param.numel() == 0, is_sharded(param))
            self._slots.setdefault(id(param), slot)

    def _slot_of(self, param: Tensor) -> Slot:
        if not self._taken or id(param) not in self._slots:
            self._index()
        if id(param) not in self._slots:
            raise ValueError("This tensor is in none of the optimizer's parameter groups.")
        return self._slots[id(param)]

    def _hook(self, params: list[Tensor]) -> None:
        if self._execution["fused_back_pass"]:
            self._hooks = self._hooks or Hooks(self._on_gradient)
            self._hooks.attach(params)

    def _on_gradient(self, param: Tensor) -> None:
        if self._waiting:
            return
        if not self._averages_in_hook:
            self._check_may_fuse()
        slot, grad = self._slot_of(param), param.grad
        if grad is None:
            raise RuntimeError(
                "Another hook took this gradient first. If it is an earlier optimizer's, call "
                "remove_hooks() on that one; if it is the trainer's, set fused_back_pass=False."
            )
        self._take(slot, grad)
        self._bucket.add(slot, grad)
        param.grad = None
        if self._bucket_size is None:
            size = self._execution["bucket_size"]
            self._bucket_size = size or default_bucket_size(self._params())
        if self._bucket.elements >= self._bucket_size:
            self._update(self._bucket.drain())

    def _check_may_fuse(self) -> None:
        if not self._may_fuse:
            ranks.refuse_updates_in_backward(self._params())
            self._may_fuse = True

    def _take(self, slot: Slot, grad: Tensor) -> None:
        self._check_ready()
        if slot in self._taken:
            raise self._twice(slot)
        self._taken[slot] = weakref.ref(grad)

    def _twice(self, slot: Slot) -> RuntimeError:
        return RuntimeError(
            f"Parameter {slot.index}, of shape {tuple(slot.param.shape)}, would be updated twice "
            "in one step. Call optimizer.step() once after each iteration. To accumulate "
            "gradients, run each backward but the last under `with optimizer.accumulating():`. "
            "If checkpointed segments share this tensor, pass use_reentrant=False to checkpoint, "
            "or set fused_back_pass=False."
        )

    @torch.no_grad()
    def _update(self, items: list[tuple[Slot, Tensor]]) -> None:
        for slot, grad in items:
            if grad.layout is not torch.strided:
                raise RuntimeError(
                    f"Parameter {slot.index} has a sparse gradient, which {self._algorithm} "
                    "cannot use. Build its embedding with sparse=False."
                )
        items = [item for item in items if not item[0].empty]
        self._monitor.observe(self, items)
        states = [self.state[slot.param] for slot, _ in items]
        if not all(states):
            self._meet([s.param for (s, _), state in zip(items, states, strict=True) if not state])
        groups, plans, phase, tasks = self.param_groups, self._plans, self._phase, []
        for (slot, grad), state in zip(items, states, strict=True):
            state["step"] = state.get("step", 0) + 1
            key = (slot.group, phase(groups[slot.group], slot, state))
            variant, coefficients = plans.get(key) or self._plan(*key)
            tasks.append(Task(slot, grad, state, variant, coefficients))
        self._sums.rows = sum(map(len, self._numbered()))
        # A hook may run under autocast, which would lower the precision of matrix products.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            self._backend.run(tasks, self._sums)

    def _plan(self, index: int, phase: Hashable) -> tuple[Variant, Coefficients]:
        group = self.param_groups[index]
        coefficients = self._coefficients(group, phase)
        fixed = (group["skip_nonfinite"], group["stochastic_rounding"], group["seed"], index)
        key = (*coefficients.flags.items(), *coefficients.numbers, *fixed)
        if key not in self._variants:
            self._variants[key] = Variant(
                Rule(
                    self._rule,
                    coefficients.flags,
                    (*coefficients.numbers,),
                    self._sum_names,
                    fixed[0],
                ),
                frozenset(coefficients.on_host),
                *fixed[1:],
            )
        self._plans[index, phase] = (self._variants[key], coefficients)
        self._rates.setdefault(index, group["lr"])
        return self._plans[index, phase]

    def _end_step(self) -> None:
        if any(self.param_groups[index]["lr"] != lr for index, lr in self._rates.items()):
            warnings.warn(
                "The learning rate changed between backward and step(), when tensors had already "
                "been updated with the old one. Set it before backward, or after step().",
                stacklevel=2,
            )
        sizes = [*map(len, self._numbered())]
        totals = self._sums.by_group(sizes, self._device, self._reduce_across_ranks)
        self._close(totals)
        for group, count in zip(self.param_groups, totals["nonfinite"], strict=True):
            group["nonfinite"] = count + group["nonfinite"]
            self._evaluate(group)
        self._backend.end_step()
        self._open_step()
        self._steps += 1
        self._monitor.end_step(self)

    def _evaluate(self, group: Group) -> None:
        pending = {key: x for key, x in group.items() if isinstance(x, Scalar)}
        values = self._backend.evaluate(scalars.record([*pending.values()]), self._device)
        for (key, formula), value in zip(pending.items(), values, strict=True):
            formula.become(value)
            group[key] = value
