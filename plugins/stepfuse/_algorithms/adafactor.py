"""Adafactor, as timm has it and as fairseq and Transformers have it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._errors import OptionError
from stepfuse._language.trace import Trace
from stepfuse._language.values import Shape, Value, cut
from stepfuse._optimizer import options
from stepfuse._optimizer.algorithm import Totals
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.optimizer import CommonOptions, Optimizer
from stepfuse._state.blocks import Slot
from stepfuse._state.loading import SavedGroup

from . import adoption
from .cautious import cautious

_MIN_DIM = 16


def _eps(name: str, value: Any) -> float | tuple[float, float]:
    if isinstance(value, Sequence) and not isinstance(value, str) and len(value) == 2:
        return options.positive("eps[0]", value[0]), options.non_negative("eps[1]", value[1])
    return float(options.positive(name, value))


class Adafactor(Optimizer):
    """Adaptive rates from a factored second moment (Shazeer and Stern, arXiv:1804.04235).

    Args:
        params: Tensors, or groups of them.
        lr: The rate. None selects the relative step size, min(0.01, 1/sqrt(step)).
        eps: Added to the squared gradient. A pair is (eps, eps_scale).
        eps_scale: Floor for the parameter's scale.
        clip_threshold: Cap on the update's rms.
        decay_rate: The second moment mixes in a share step ** decay_rate.
        betas: The first entry is the momentum. None means no momentum.
        weight_decay: Decoupled decay.
        scale_parameter: Multiply the rate by the parameter's rms. Under "timm" this
            applies only to the relative step size.
        warmup_init: Grow the relative step size from 1e-6 by 1e-6 a step.
        min_dim_size_to_factor: Under "timm", only longer axes are factored.
        caution: Drop momentum that opposes the gradient.
        behaviour: "timm", or "fairseq" for the variant in fairseq and Transformers, which
            always factors the last two axes.
        beta1: The momentum, under fairseq's name.
        relative_step: fairseq's explicit switch. None follows ``lr``.
        **common: See `Optimizer`.

    Example:
        >>> import torch
        >>> p = torch.ones(2, requires_grad=True)
        >>> optimizer = Adafactor([p], lr=0.1)
        >>> p.sum().backward()
        >>> optimizer.step()
        >>> p.detach()
        tensor([0.9000, 0.9000])
    """

    _algorithm = "Adafactor"
    _checks = {
        "lr": options.optional(options.non_negative),
        "eps": _eps,
        "eps_scale": options.non_negative,
        "clip_threshold": options.number("a number above 0", lambda x: x > 0),
        "decay_rate": options.number("a number, 0 or less", lambda x: x <= 0),
        "betas": options.optional(options.fractions(1, 2)),
        "weight_decay": options.non_negative,
        "scale_parameter": options.flag,
        "warmup_init": options.flag,
        "min_dim_size_to_factor": options.integer(0),
        "caution": options.flag,
        "behaviour": options.one_of("timm", "fairseq"),
        "beta1": options.optional(options.fraction),
        "relative_step": options.optional(options.flag),
    }
    _shared = ("behaviour",)
    _running = ("k",)
    _published_keys = ("relative_step", "clip_threshold", "decay_rate", "beta1")

    supports_flat_params = False
    supports_memory_efficient_fp16 = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        eps: float | tuple[float, float] = 1e-30,
        eps_scale: float = 1e-3,
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        betas: tuple[float, ...] | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        warmup_init: bool = False,
        min_dim_size_to_factor: int = _MIN_DIM,
        caution: bool = False,
        *,
        behaviour: str = "timm",
        beta1: float | None = None,
        relative_step: bool | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        given = dict(
            lr=lr,
            eps=eps,
            eps_scale=eps_scale,
            clip_threshold=clip_threshold,
            decay_rate=decay_rate,
            betas=betas,
            weight_decay=weight_decay,
            scale_parameter=scale_parameter,
            warmup_init=warmup_init,
            min_dim_size_to_factor=min_dim_size_to_factor,
            caution=caution,
            behaviour=behaviour,
            beta1=beta1,
            relative_step=relative_step,
        )
        super().__init__(params, {**given, **common})

    def _start_group(self, group: Group) -> None:
        if "k" in group:  # handed on from another Adafactor, with its rate filled in
            return
        if group["relative_step"] is None:
            group["relative_step"] = group["lr"] is None
        if group["relative_step"] != (group["lr"] is None):
            raise OptionError(
                f"lr={group['lr']} contradicts relative_step={group['relative_step']}. "
                "Pass a rate with relative_step=False, or lr=None with relative_step=True."
            )
        if group["warmup_init"] and not group["relative_step"]:
            raise OptionError(
                "warmup_init=True warms up the relative step size, so it cannot go with a rate. "
                "Set warmup_init=False, or use the relative step size (lr=None)."
            )
        if group["betas"] is not None and group["beta1"] not in (None, group["betas"][0]):
            raise OptionError("betas and beta1 both set the momentum, and differ. Pass only one.")
        if group["behaviour"] == "fairseq" and group["min_dim_size_to_factor"] != _MIN_DIM:
            raise OptionError("min_dim_size_to_factor needs behaviour='timm'.")
        group["k"] = 1
        if group["relative_step"]:
            group["lr"] = _relative_rate(group, 1)

    def _adopt(self, groups: list[SavedGroup]) -> None:
        adoption.adafactor(groups)
        for values in (group.values for group in groups if group.values["relative_step"]):
            values["lr"] = _relative_rate(values, values["k"])

    def _phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> int:
        return int(state["step"])

    def _coefficients(self, group: Group, phase: int) -> Coefficients:
        relative, timm = group["relative_step"], group["behaviour"] == "timm"
        beta1 = group["betas"][0] if group["betas"] else group["beta1"]
        eps = group["eps"]
        eps, eps_scale = eps if isinstance(eps, Sequence) else (eps, group["eps_scale"])
        return Coefficients(
            {
                "min_dim": group["min_dim_size_to_factor"] if timm else None,
                "scaled": group["scale_parameter"] and (relative or not timm),
                "momentum": beta1 is not None,
                "caution": group["caution"],
                "decays": group["weight_decay"] != 0,
            },
            {
                "rate": _relative_rate(group, phase) if relative else group["lr"],
                "mix": phase ** group["decay_rate"],
                "eps": eps,
                "eps_scale": eps_scale,
                "clip": group["clip_threshold"],
                "momentum_mix": 1 - (beta1 or 0),
                "decay": group["weight_decay"],
            },
        )

    @staticmethod
    def _rule(t: Trace, k: Any) -> None:
        p, g = t.param, t.grad
        square = g * g
        if axes := _factored_axes(t.true_shape, k.min_dim):
            i, j = axes
            row = _factor(t, "exp_avg_sq_row", j)
            col = _factor(t, "exp_avg_sq_col", i)
            row = t.store(row, row.lerp(square.mean(j) + k.eps, k.mix))
            col = t.store(col, col.lerp(square.mean(i) + k.eps, k.mix))
            # One factor at a time: their product can underflow.
            u = g * (row / row.mean(i)).rsqrt() * col.rsqrt()
        else:
            # Step 1 replaces the start, unless the guard skips it: then 0 would give 0 / 0.
            v = t.state("exp_avg_sq", t.working_dtype, start=1e-30)
            v = t.store(v, v.lerp(square + k.eps, k.mix))
            u = g * v.rsqrt()

        rate = k.rate * p.rms().at_least(k.eps_scale) if k.scaled else k.rate
        u = u * (rate / (u.rms() / k.clip).at_least(1.0))
        if k.momentum:
            m = t.state("exp_avg", t.working_dtype)
            u = t.store(m, m.lerp(u, k.momentum_mix))
            u = cautious(u, g) if k.caution else u
        t.store(p, (p * (1 - k.decay * rate) if k.decays else p) - u)

    def _close(self, totals: Totals) -> None:
        for group in self.param_groups:
            if group["relative_step"]:
                # lr only reports the relative step size, so a scheduler's work would be lost.
                if group["lr"] != _relative_rate(group, group["k"]):
                    self._report_ignored_rate()
                group["lr"] = _relative_rate(group, group["k"] + 1)
            group["k"] += 1

    def _report_ignored_rate(self) -> None:
        warnings.warn(
            "Adafactor is using its relative step size, and ignores the rate that was set on it. "
            "To use a rate or a schedule, pass lr and relative_step=False.",
            stacklevel=1,
        )


def _relative_rate(group: Group, step: int) -> float:
    return float(min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5))


def _factored_axes(shape: Shape, min_dim: int | None) -> tuple[int, int] | None:
    rank = len(shape)
    if rank < 2:
        return None
    if min_dim is not None and rank > 2 and min(shape[:2]) > min_dim:
        return 0, 1
    if min_dim is None or min(shape[-2:]) > min_dim:
        return rank - 2, rank - 1
    return None


def _factor(t: Trace, key: str, axis: int) -> Value:
    return t.state(
        key, t.working_dtype, cut(t.shape, axis), saved_shape=t.shape[:axis] + t.shape[axis + 1 :]
    )
