"""Schedule-Free averaging (Defazio et al., arXiv:2405.15682).

z takes the raw steps, x is a weighted average of z, and gradients are taken at
y = beta1 * x + (1 - beta1) * z. Only z is stored: the parameter holds y in training and x in
evaluation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stepfuse._language.scalars import Scalar, scalar, where
from stepfuse._language.trace import Trace, working_dtype
from stepfuse._language.values import Value
from stepfuse._optimizer.part import Average
from stepfuse._optimizer.run import Group
from stepfuse._state import loading
from stepfuse._state.loading import SavedGroup
from stepfuse._state.shards import drop_gathered_copies

T = TypeVar("T")


class Mixing(NamedTuple):
    """z's share of the step's new average, the share of z's step that y takes, and the new sum."""

    average_mix: Scalar
    xi: Scalar
    weight_sum: Scalar


def mixing(group: Group, h: Scalar, rescale: float = 0) -> Mixing:
    """For a step that counts ``h`` squared times in the average."""
    beta1 = group["betas"][0]
    weight_sum = scalar(group["weight_sum"]) + h * h
    mix = where(weight_sum > 0, h * h / weight_sum, 0.0)
    if rescale > 0:  # arXiv:2507.09846
        mix = (mix * ((1 - beta1) * rescale)).at_most(1.0)
    return Mixing(mix, 1 - beta1 * (1 - mix), weight_sum)


def z_state(t: Trace) -> Value:
    return t.state("z", t.state_dtype, start=lambda params: params, stochastic=True)


def move(
    t: Trace,
    c: Any,
    u: Value,
    when: Value | None = None,
    *,
    decay_by_lr: bool = True,
    restrain: Callable[[Value, Value], Value] | None = None,
) -> None:
    """Step y and z along the update ``u``. ``restrain`` gets y's movement and ``u``."""
    y, z = t.param, z_state(t)
    if c.decays and decay_by_lr:
        u = u + c.decay * y
    if restrain is None:
        new_y = y.lerp(z, c.average_mix) - c.h_xi * u
    else:
        new_y = y - restrain(c.average_mix * (y - z) + c.h_xi * u, u)
    new_z = z - c.h * u
    if c.decays and not decay_by_lr:
        new_y, new_z = new_y - c.decay * c.xi * y, new_z - c.decay * y
    t.store(y, new_y, when)
    t.store(z, new_z, when)


class ScheduleFree(Average):
    set_aside = ("y",)

    def start(self, group: Group) -> None:
        group.update(weight_sum=0.0, train_mode=True)

    def resume(self, saved: SavedGroup) -> None:
        in_eval = not saved.values["train_mode"]
        for entry in saved.entries:
            state = entry.state
            if state.get("y", ...) is None:  # whoever saved it could not keep y
                del state["y"]
                if in_eval and "z" in state:
                    state["y"] = state["z"]  # with z in its place, `train` converts back
            if in_eval and "z" in state:
                loading.check_entry(entry, dict.fromkeys("zy", tuple(entry.param.shape)))

    def applies_to(self, group: Group) -> bool:
        return group.get("use_schedulefree", True)

    @torch.no_grad()
    def show_average(self, group: Group, spare_device: str | None) -> None:
        """y is kept, as rounding could not recover it."""
        states = self.run.states
        drop_gathered_copies(group["params"])
        for params in states.batches(group["params"], "z"):
            y, z = states.load(params, None, params[0].dtype), self._z(params)
            states.store(params, None, _towards(y, z, 1 - 1 / group["betas"][0]))
            states.set_aside(params, "y", y.to(spare_device or y.device))

    @torch.no_grad()
    def show_training_point(self, group: Group) -> None:
        """Put y back: exactly, except where the weights were changed during evaluation."""
        states, beta1 = self.run.states, group["betas"][0]
        drop_gathered_copies(group["params"])
        for params in states.batches(group["params"], "y"):
            # Some hosts widen what they save, so y too is loaded in the weights' dtype.
            x, y = (states.load(params, key, params[0].dtype) for key in (None, "y"))
            z = self._z(params)
            untouched = x == _towards(y, z, 1 - 1 / beta1)
            states.store(params, None, torch.where(untouched, y, _towards(x, z, 1 - beta1)))
            states.drop(params, "y")

    @torch.no_grad()
    def rescale(self, function: Callable[[], T]) -> T:
        """The start, p0, follows too, or Prodigy would take this for distance travelled."""
        states = self.run.states
        batches = [*states.batches(self.run.params(), "z")]
        for group in self.run.groups:
            self.show_average(group, None)
        before = [*map(self._norms, batches)]
        result = function()
        for params, old in zip(batches, before, strict=True):
            factors = torch.where(old > 0, self._norms(params) / old, 1.0)
            y = states.load(params, "y", factors.dtype)
            states.store(params, None, y * factors.view(-1, *[1] * params[0].ndim))
            states.drop(params, "y")
            for param, factor in zip(params, factors.unbind(), strict=True):
                for key in ("z", "p0"):
                    states.edit(param, key, factor.mul)
        return result

    def follow_overwrites(self, before: Mapping[Tensor, Tensor]) -> None:
        for param, old in before.items():
            self.run.states.edit(param, "z", partial(_kept_where, param == old, param))

    def _z(self, params: list[Tensor]) -> Tensor:
        return self.run.states.load(params, "z", working_dtype(params[0].dtype))

    def _norms(self, params: list[Tensor]) -> Tensor:
        rows = self.run.states.load(params, None, working_dtype(params[0].dtype))
        return torch.linalg.vector_norm(rows.view(len(params), -1), dim=1)


def _kept_where(untouched: Tensor, otherwise: Tensor, z: Tensor) -> Tensor:
    return torch.where(untouched, z, otherwise)


def _towards(start: Tensor, z: Tensor, weight: float) -> Tensor:
    return start.to(z.dtype).lerp(z, weight).to(start.dtype)
