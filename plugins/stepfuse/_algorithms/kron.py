"""PSGD with a Kronecker-factored whitening preconditioner."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._errors import OptionError
from stepfuse._language import randomness
from stepfuse._language.trace import Trace
from stepfuse._language.values import Shape, call
from stepfuse._optimizer import options
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.optimizer import CommonOptions, Optimizer
from stepfuse._state.blocks import Slot
from stepfuse._state.loading import SavedGroup

from . import adoption, kron_factors, kron_memory

# Factors that are fitted to zero gradients grow without limit. They are for this many steps, as
# published, since half of a LoRA starts with such gradients.
_OPENING_STEPS = 10
# Keeps these draws apart from each other and from those keyed on a parameter's index.
_COIN, _DECAY = -1, -2


class Draws(Protocol):
    """A source of Kron's random draws, each for the step now being taken."""

    def probe(self, param: Tensor) -> Tensor:
        """A standard normal tensor of the parameter's shape."""

    def balance(self, param: Tensor) -> bool:
        """Whether the 1-in-100 coin for balancing the factors came up."""

    def uniform(self, param: Tensor) -> float:
        """A number in [0, 1), for stochastic weight decay."""


class _Phase(NamedTuple):
    step: int
    fits: bool
    balances: bool
    decay_factor: float
    longest_axis: int | None


_in_unit_range = options.number(
    "a function, or a number above 0 and at most 1", lambda x: 0 < x <= 1
)


def _probability(name: str, value: Any) -> Any:
    return value if value is None or callable(value) else _in_unit_range(name, value)


class Kron(Optimizer):
    """Preconditioned SGD (Li, arXiv:1512.04202) that whitens momentum with a factor per axis.

    Args:
        params: Tensors, or groups of them.
        lr: The rate.
        momentum: Memory of the gradient.
        weight_decay: Decay, multiplied by the rate.
        preconditioner_update_probability: Share of steps that fit the factors: a number, a
            function of the step count, or None to fall from 1 at step 500 to 0.03.
        max_size_triangular: Longer axes get a diagonal factor.
        min_ndim_triangular: Tensors with fewer axes get diagonal factors.
        memory_save_mode: More diagonal factors: on the longest axis ("one_diag"), on it only
            if no other is as long ("smart_one_diag"), or everywhere ("all_diag").
        momentum_into_precond_update: Fit to the momentum instead of the gradient.
        precond_lr: Rate for the factors.
        precond_init_scale: Their product's first value.
        mu_dtype: Storage of the momentum. None means the parameter's.
        precond_dtype: Storage of the factors. None means the parameter's.
        decoupled_decay: The same decay to rounding; needed by ``corrected_weight_decay``.
        corrected_weight_decay: Also multiply the decay by lr over the constructor's lr.
        flatten: Treat axes ``flatten_start_dim`` to ``flatten_end_dim`` as one.
        stochastic_weight_decay: Multiply each decay by a draw from [0, 2).
        deterministic: Has no effect, as draws always follow ``seed``.
        draws: Replaces the random draws; see `Draws`.
        **common: See `Optimizer`.

    Example:
        >>> import torch
        >>> p = torch.ones(4, 4, requires_grad=True)
        >>> optimizer = Kron([p], lr=0.1)
        >>> p.square().sum().backward()
        >>> optimizer.step()
        >>> bool(p.square().sum() < 16)
        True
    """

    _algorithm = "Kron"
    _checks = {
        "lr": options.non_negative,
        "momentum": options.fraction,
        "weight_decay": options.non_negative,
        "preconditioner_update_probability": _probability,
        "max_size_triangular": options.integer(0),
        "min_ndim_triangular": options.integer(0),
        "memory_save_mode": options.one_of(None, "one_diag", "smart_one_diag", "all_diag"),
        "momentum_into_precond_update": options.flag,
        "precond_lr": options.fraction,
        "precond_init_scale": options.positive,
        "mu_dtype": options.optional(options.dtype),
        "precond_dtype": options.optional(options.dtype),
        "decoupled_decay": options.flag,
        "corrected_weight_decay": options.flag,
        "flatten": options.flag,
        "flatten_start_dim": options.integer(0),
        "flatten_end_dim": options.integer(),
        "stochastic_weight_decay": options.flag,
        "deterministic": options.flag,
    }
    _published_keys = ("precond_lr", "max_size_triangular", "flatten")

    _has_room = False

    supports_flat_params = False
    supports_memory_efficient_fp16 = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        preconditioner_update_probability: float | Callable[[int], float] | None = None,
        max_size_triangular: int = 2048,
        min_ndim_triangular: int = 2,
        memory_save_mode: str | None = None,
        momentum_into_precond_update: bool = True,
        precond_lr: float = 0.1,
        precond_init_scale: float = 1.0,
        mu_dtype: torch.dtype | str | None = None,
        precond_dtype: torch.dtype | str | None = None,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        flatten: bool = False,
        flatten_start_dim: int = 2,
        flatten_end_dim: int = -1,
        stochastic_weight_decay: bool = False,
        deterministic: bool = False,
        *,
        draws: Draws | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        given = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            preconditioner_update_probability=preconditioner_update_probability,
            max_size_triangular=max_size_triangular,
            min_ndim_triangular=min_ndim_triangular,
            memory_save_mode=memory_save_mode,
            momentum_into_precond_update=momentum_into_precond_update,
            precond_lr=precond_lr,
            precond_init_scale=precond_init_scale,
            mu_dtype=mu_dtype,
            precond_dtype=precond_dtype,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
            flatten=flatten,
            flatten_start_dim=flatten_start_dim,
            flatten_end_dim=flatten_end_dim,
            stochastic_weight_decay=stochastic_weight_decay,
            deterministic=deterministic,
        )
        self._draws = draws
        super().__init__(params, {**given, **common})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_draws": self._draws}

    def _start_group(self, group: Group) -> None:
        group["max_lr_snapshot"] = self.defaults["lr"]
        if group["corrected_weight_decay"] and not (
            group["decoupled_decay"] and self.defaults["lr"]
        ):
            raise OptionError(
                "corrected_weight_decay=True needs decoupled_decay=True, and an lr above 0 in the "
                "constructor."
            )
        kron_memory.announce(group)
        self._has_room = False

    def _meet(self, params: list[Tensor]) -> None:
        # Hosts move the parameters to their device after building the optimizer.
        if not self._has_room:
            kron_memory.require_room(self.param_groups, self.state)
            self._has_room = True

    def _adopt(self, groups: list[SavedGroup]) -> None:
        adoption.kron(groups)

    def _phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> _Phase:
        step, draws = state["step"], self._draws
        counter = state.get("update_counter", 0) + 1
        share = _fitting_share(group["preconditioner_update_probability"], step - 1)
        fits = share > 0 and counter >= 1 / share
        state["update_counter"] = 0 if fits else counter
        # One coin serves all tensors, so that it does not split their batches.
        balances = fits and (
            draws.balance(slot.param)
            if draws
            else randomness.uniform(group["seed"], _COIN, step) < 0.01
        )
        factor = 1.0
        if group["stochastic_weight_decay"] and group["weight_decay"] != 0:
            factor = 2 * (
                draws.uniform(slot.param)
                if draws
                else randomness.uniform(group["seed"], _DECAY, slot.index, step)
            )
        return _Phase(step, fits, bool(balances), factor, state.get("longest_axis"))

    def _coefficients(self, group: Group, phase: _Phase) -> Coefficients:
        lr = group["lr"]
        decay = group["weight_decay"] * phase.decay_factor * lr
        if group["corrected_weight_decay"]:
            decay *= lr / group["max_lr_snapshot"]
        return Coefficients(
            {
                "layout": kron_factors.Layout.of(group)._replace(longest=phase.longest_axis),
                "fits": phase.fits,
                "balances": phase.balances,
                "fit_momentum": group["momentum_into_precond_update"],
                "init_scale": group["precond_init_scale"],
                "mu_dtype": group["mu_dtype"],
                "precond_dtype": group["precond_dtype"],
                "decays": group["weight_decay"] != 0,
            },
            {
                "lr": lr,
                "mix": 1 - group["momentum"],
                "debias": 1 / (1 - group["momentum"] ** phase.step),
                "precond_lr": group["precond_lr"],
                "opening": float(phase.step <= _OPENING_STEPS),
                "keep": 1 - decay,
            },
            {"probe": partial(_probes, self._draws)},
        )

    @staticmethod
    def _rule(t: Trace, k: Any) -> None:
        merged = k.layout.merged(t.true_shape)
        m = t.state("momentum_buffer", k.mu_dtype or t.state_dtype, saved_shape=merged)
        m = t.store(m, m.lerp(t.grad, k.mix)) * k.debias

        shapes = k.layout.factor_shapes(t.true_shape)
        scale = k.init_scale ** (1 / len(shapes))
        factors = [
            t.buffer(("Q", i), k.precond_dtype or t.state_dtype, shape, partial(_eye, shape, scale))
            for i, shape in enumerate(shapes)
        ]
        if k.fits:
            fit = partial(kron_factors.fit_and_precondition, balance=k.balances)
            target = m if k.fit_momentum else t.grad
            rate = t.if_healthy(k.precond_lr) * (t.grad.norm() > 0).at_least(k.opening)
            u = call(fit, m, target, t.supplied("probe"), rate, *factors)
        else:
            u = call(kron_factors.precondition, m, *factors)

        step = k.lr * (1.1 / (u.rms() + 1e-8)).at_most(1.0)
        t.store(t.param, (k.keep * t.param if k.decays else t.param) - step * u)


def _probes(draws: Draws | None, params: list[Tensor], keys: list[int]) -> Tensor:
    if draws:
        return torch.stack([*map(draws.probe, params)]).to(params[0].device)
    return randomness.normal(keys, params[0].numel(), params[0].device)


def _fitting_share(probability: float | Callable[[int], float] | None, done: int) -> float:
    if probability is None:
        return min(max(math.exp(-0.001 * (done - 500)), 0.03), 1.0)
    return float(probability(done)) if callable(probability) else probability


def _eye(shape: Shape, scale: float, params: Tensor) -> Tensor:
    diagonal = torch.full(shape[:1], scale, dtype=torch.float32, device=params.device)
    return diagonal.diag() if len(shape) == 2 else diagonal
