"""Adan with D-Adaptation's step size."""

from __future__ import annotations

import logging
import math
from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._errors import OptionError
from stepfuse._language.scalars import scalar, total, where
from stepfuse._language.trace import Trace
from stepfuse._optimizer import options
from stepfuse._optimizer.algorithm import Totals
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.optimizer import CommonOptions
from stepfuse._state.loading import SavedGroup

from . import adoption
from .self_tuning import SelfTuning, capped, check_d_max

logger = logging.getLogger("stepfuse")

_MOMENTS = ("exp_avg", "exp_avg_diff", "exp_avg_sq", "s")


class DAdaptAdan(SelfTuning):
    """Adan (Xie et al., arXiv:2208.06677) that finds its own step size d.

    d is estimated by D-Adaptation (Defazio and Mishchenko, arXiv:2301.07733), and is one
    number for all groups. ``group["d"] * group["lr"]`` is the rate applied.

    Args:
        params: Tensors, or groups of them.
        lr: Multiplies d. Leave it at 1, and let a scheduler decay it.
        betas: Memory of the gradient, of its change, and of the second moment. Groups must
            agree on the third.
        eps: Added to the denominator.
        weight_decay: Decoupled decay.
        no_prox: Decay as AdamW does, instead of by a proximal step.
        log_every: If positive, log d and its terms this often.
        d0: First value of d.
        growth_rate: Most that d may be multiplied by in one step.
        d_max: A ceiling on d. On loading, one that is given here replaces the saved one.
        **common: See `Optimizer`.

    Example:
        >>> import torch
        >>> p = torch.ones(2, requires_grad=True)
        >>> optimizer = DAdaptAdan([p])
        >>> for _ in range(20):
        ...     optimizer.zero_grad()
        ...     p.square().sum().backward()
        ...     optimizer.step()
        >>> float(optimizer.param_groups[0]["d"]) > 1e-6
        True
    """

    _algorithm = "DAdaptAdan"
    _checks = {
        "lr": options.non_negative,
        "betas": options.fractions(3),
        "eps": options.positive,
        "weight_decay": options.non_negative,
        "no_prox": options.flag,
        "log_every": options.integer(0),
        "d0": options.positive,
        "d_max": check_d_max,
        "growth_rate": options.number("a number, 1 or more", lambda x: x >= 1),
    }
    _shared = ("log_every", "d0", "d_max", "growth_rate")
    _overshoots = True
    _sum_names = ("G", "S", "L")
    _running = ("d", "gsq_weighted", "k", "idle")
    _published_keys = ("gsq_weighted", "no_prox")

    supports_flat_params = True
    supports_memory_efficient_fp16 = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.02,
        no_prox: bool = False,
        log_every: int = 0,
        d0: float = 1e-6,
        growth_rate: float = math.inf,
        *,
        d_max: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        given = dict(
            lr=options.positive("lr", lr),
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            no_prox=no_prox,
            log_every=log_every,
            d0=d0,
            d_max=d_max,
            growth_rate=growth_rate,
        )
        super().__init__(params, {**given, **common})

    def restart_opt(self) -> None:
        """Forget the moments and the statistics behind d, and keep d."""
        for group in self.param_groups:
            group.update(gsq_weighted=0.0, idle=group["k"])
        for state in self.state.values():
            for key in _MOMENTS:
                if key in state:
                    state[key].zero_()

    def _start_group(self, group: Group) -> None:
        super()._start_group(group)
        first = self.param_groups[0]
        if group["betas"][2] != first["betas"][2]:
            raise OptionError("betas[2] weighs the one estimate of d, so all groups must share it.")
        # k counts steps. The first `idle` of them had nothing to learn from (see `_close`).
        start = {"d": group["d0"], "gsq_weighted": 0.0, "k": 0, "idle": 0.0}
        group.update({key: first.get(key, value) for key, value in start.items()})

    def _adopt(self, groups: list[SavedGroup]) -> None:
        adoption.dadaptation(groups)

    def _coefficients(self, group: Group, phase: None) -> Coefficients:
        beta1, beta2, beta3 = group["betas"]
        h = scalar(group["d"]) * group["lr"]
        decay = h * group["weight_decay"]
        return Coefficients(
            {"decays": group["weight_decay"] != 0, "no_prox": group["no_prox"]},
            {
                "h": h,
                "keep": 1 - decay if group["no_prox"] else 1 / (1 + decay),
                "mix1": 1 - beta1,
                "beta2": beta2,
                "mix2_h": (1 - beta2) * h,
                "mix3": 1 - beta3,
                "eps": group["eps"],
                "now": group["k"] + 1,
                "idle": scalar(group["idle"]),
            },
        )

    @staticmethod
    def _rule(t: Trace, k: Any) -> None:
        p, g = t.param, t.grad
        m, diff, v, s = (t.state(key, t.state_dtype) for key in _MOMENTS)
        previous = t.state("pre_grad", t.state_dtype)
        seen = t.scalar_state("seen_at")
        # A gradient from an idle step does not count as the previous one.
        change = (g - previous) * (seen - k.idle > 0)
        t.store(previous, g)
        t.store(seen, k.now)

        diff = t.store(diff, k.beta2 * diff + k.mix2_h * change)
        ahead = g + k.beta2 * change
        v = t.store(v, v.lerp(ahead * ahead, k.mix3))
        scaled = k.h * g
        m = t.store(m, m.lerp(scaled, k.mix1))
        s = t.store(s, s.lerp(scaled, k.mix3))

        denominator = v.sqrt() + k.eps
        t.add_to("G", (g * g / denominator).sum())
        t.add_to("S", (s * s / denominator).sum())
        t.add_to("L", s.abs().sum())

        u = (m + k.beta2 * diff) / denominator
        if not k.decays:
            t.store(p, p - u)
        else:
            t.store(p, k.keep * p - u if k.no_prox else k.keep * (p - u))

    def _close(self, totals: Totals) -> None:
        groups, first = self.param_groups, self.param_groups[0]
        d, r, idle = (scalar(first[key]) for key in ("d", "gsq_weighted", "idle"))
        beta3, k = first["betas"][2], first["k"]
        rates = [d * group["lr"] for group in groups]
        G = total([h * h * x for h, x in zip(rates, totals["G"], strict=True)])
        S, L = total(totals["S"]), total(totals["L"])

        # L is 0 while the rate or the gradients have been zero from the start.
        active = L > 0
        r = where(active, beta3 * r + (1 - beta3) * G, r)
        if any(group["lr"] > 0 for group in groups):
            estimate = ((S / (1 - beta3) - r) / L).at_most(d * first["growth_rate"])
            d = where(active, capped(d.at_least(estimate), first), d)
        idle = where(active | (idle < k), idle, idle + 1)
        for group in groups:
            group.update(d=d, gsq_weighted=r, idle=idle, k=k + 1)
        if first["log_every"] and k % first["log_every"] == 0:
            logger.info("step %d: d=%.4g lr=%.4g S=%.4g r=%.4g L=%.4g", k, d, first["lr"], S, r, L)
