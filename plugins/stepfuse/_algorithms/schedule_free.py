"""Schedule-Free averaging (Defazio et al., arXiv:2405.15682).

z takes the raw steps, x is a weighted average of z, and gradients are taken at
y = beta1 * x + (1 - beta1) * z. Only z is stored: the parameter holds y in training and x in
evaluation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepfuse._devices import chunks
from stepfuse._language.scalars import Scalar, where
from stepfuse._language.trace import Trace, working_dtype
from stepfuse._language.values import Value
from stepfuse._optimizer.base import Group
from stepfuse._state.shards import drop_gathered_copies, own_rows, sharded_like
from stepfuse._torch import local

from .cautious import cautious

T = TypeVar("T")
State = Mapping[Tensor, dict[str, Any]]


def averaging(group: Group, h: Scalar, weight_sum: Scalar) -> dict[str, Scalar]:
    """The step's averaging weight c, and xi, the share of z's step that y takes."""
    beta1 = group["betas"][0]
    weight_sum = weight_sum + h * h
    c = where(weight_sum > 0, h * h / weight_sum, 0.0)
    if group["schedulefree_c"] > 0:
        c = (c * ((1 - beta1) * group["schedulefree_c"])).at_most(1.0)
    return {"c": c, "xi": 1 - beta1 * (1 - c), "weight_sum": weight_sum}


def z_state(t: Trace) -> Value:
    return t.state("z", t.state_dtype, start=lambda params: params, stochastic=True)


def move(t: Trace, k: Any, u: Value, when: Value | None) -> None:
    """Step y and z along the update ``u``."""
    y, z = t.param, z_state(t)
    if k.decays and k.decay_by_lr:
        u = u + k.decay * y
    if k.cautious or k.grams:
        delta = k.c * (y - z) + k.h_xi * u
        new_y = y - (cautious(delta, u) if k.cautious else delta.abs() * u.sign())
    else:
        new_y = y.lerp(z, k.c) - k.h_xi * u
    new_z = z - k.h * u
    if k.decays and not k.decay_by_lr:
        new_y, new_z = new_y - k.decay * k.xi * y, new_z - k.decay * y
    t.store(y, new_y, when)
    t.store(z, new_z, when)


@torch.no_grad()
def show_average(group: Group, state: State, spare_device: str | None = None) -> None:
    """Put x in the parameters, and keep y, which rounding could not recover."""
    drop_gathered_copies(group["params"])
    for params in _batches(group, state, "z"):
        rows = [*map(local, params)]
        y = torch.stack(rows)
        x = _towards(y, _stacked(params, state, "z"), 1 - 1 / group["betas"][0])
        torch._foreach_copy_(rows, x.unbind())
        for param, kept in zip(params, y.to(spare_device or y.device).unbind(), strict=True):
            state[param]["y"] = sharded_like(kept, param)


@torch.no_grad()
def show_training_point(group: Group, state: State) -> None:
    """Put y back: exactly, except where the weights were changed during evaluation."""
    beta1 = group["betas"][0]
    drop_gathered_copies(group["params"])
    for params in _batches(group, state, "y"):
        rows = [*map(local, params)]
        x, z = torch.stack(rows), _stacked(params, state, "z")
        y = _stacked(params, state, "y").to(x.dtype)  # some hosts widen what they save
        untouched = x == _towards(y, z, 1 - 1 / beta1)
        torch._foreach_copy_(rows, torch.where(untouched, y, _towards(x, z, 1 - beta1)).unbind())
        for param in params:
            del state[param]["y"]


@torch.no_grad()
def rescale_average(groups: list[Group], state: State, rescale: Callable[[], T]) -> T:
    """Show x to ``rescale``, and multiply y and z by whatever it multiplies each tensor by.

    So too the start, p0, or Prodigy would take the rescaling for distance travelled.
    """
    batches = [params for group in groups for params in _batches(group, state, "z")]
    for group in groups:
        show_average(group, state)
    before = [_norms(params) for params in batches]
    result = rescale()
    for params, old in zip(batches, before, strict=True):
        factors = torch.where(old > 0, _norms(params) / old, 1.0)
        for param, factor in zip(params, factors.unbind(), strict=True):
            entry = state[param]
            param.copy_(entry.pop("y"))
            for tensor in (param, *(entry[key] for key in ("z", "p0") if key in entry)):
                tensor.copy_(tensor.to(factor.dtype) * factor)
    return result


@torch.no_grad()
def follow_overwrites(before: Mapping[Tensor, Tensor], state: State) -> None:
    """Restart the average of each weight that has been overwritten since ``before``."""
    for param, old in before.items():
        if (z := state.get(param, {}).get("z")) is not None:
            z.copy_(torch.where(param == old, z, param))


def _norms(params: list[Tensor]) -> Tensor:
    rows = torch.stack(params).view(len(params), -1)
    return torch.linalg.vector_norm(rows, dim=1, dtype=working_dtype(rows.dtype))


def _towards(start: Tensor, z: Tensor, weight: float) -> Tensor:
    wide = working_dtype(start.dtype)
    return start.to(wide).lerp(z.to(wide), weight).to(start.dtype)


def _stacked(params: list[Tensor], state: State, key: str) -> Tensor:
    return torch.stack([own_rows(state[param][key], param) for param in params]).to(
        params[0].device
    )


def _batches(group: Group, state: State, key: str) -> Iterator[list[Tensor]]:
    alike = defaultdict(list)
    for param in dict.fromkeys(group["params"]):
        if key in state.get(param, ()):
            alike[local(param).shape, param.dtype, param.device, state[param][key].device].append(
                param
            )
    for (shape, _, device, _), params in alike.items():
        yield from chunks(params, max(1, shape.numel()), device)
