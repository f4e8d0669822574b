"""Classic Prodigy: Adam with an estimated step size."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._language.scalars import Scalar, scalar, total, where
from stepfuse._language.trace import Trace
from stepfuse._optimizer import options
from stepfuse._optimizer.algorithm import Totals
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.optimizer import CommonOptions
from stepfuse._state.blocks import Slot
from stepfuse._state.loading import SavedGroup, Shapes

from . import adoption
from .distance import back_to_start, note_zero_starts
from .self_tuning import SelfTuning, capped, check_d_max

_RUNNING = ("d", "d_peak", "d_numerator", "k")


class Prodigy(SelfTuning):
    """Adam that finds its own step size d (Mishchenko and Defazio, arXiv:2306.06101).

    d is one number for all groups, and ``group["d"] * group["lr"]`` is the rate applied. A step
    uses the d of the step before throughout, so that it can be made inside backward.

    Args:
        params: Tensors, or groups of them.
        lr: Multiplies d. Leave it at 1, and let a scheduler decay it.
        betas: Memory of the gradient, and of the second moment.
        beta3: Memory of the statistics behind d. None means sqrt(betas[1]) of the first group.
        eps: Added to the denominator.
        weight_decay: Decay, multiplied by the step size.
        decouple: Decay as AdamW does, instead of through the gradient.
        use_bias_correction: Apply Adam's bias correction to the step size.
        safeguard_warmup: Keep a warm-up of the rate from inflating d.
        d0: First value of d.
        d_coef: Multiplies the estimate of d.
        growth_rate: Most that d may be multiplied by in one step, after its first rise.
        fsdp_in_use: Each rank holds different parameters, and d is found from all. FSDP is
            recognised without it.
        slice_p: Estimate d from every ``slice_p``-th element, which saves memory.
        d_max: A ceiling on d. On loading, one that is given here replaces the saved one.
        **common: See `Optimizer`.

    Example:
        >>> import torch
        >>> p = torch.ones(2, requires_grad=True)
        >>> optimizer = Prodigy([p])
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     p.square().sum().backward()
        ...     optimizer.step()
        >>> bool(p.abs().max() < 0.1)
        True
    """

    _algorithm = "Prodigy"
    _checks = {
        "lr": options.non_negative,
        "betas": options.fractions(2),
        "beta3": options.optional(options.fraction),
        "eps": options.positive,
        "weight_decay": options.non_negative,
        "decouple": options.flag,
        "use_bias_correction": options.flag,
        "safeguard_warmup": options.flag,
        "d0": options.positive,
        "d_max": check_d_max,
        "d_coef": options.positive,
        "growth_rate": options.number("a number, 1 or more", lambda x: x >= 1),
        "fsdp_in_use": options.flag,
        "slice_p": options.integer(1),
    }
    _shared = ("beta3", "d0", "d_max", "d_coef", "growth_rate")
    _sum_names = ("a", "b")
    _running = _RUNNING
    _thrifty = ("zero_start",)
    _published_keys = ("d_numerator", "d_max", "safeguard_warmup", "decouple")

    supports_flat_params = True
    supports_memory_efficient_fp16 = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        d_max: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        given = dict(
            lr=options.positive("lr", lr),
            betas=betas,
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_max=d_max,
            d_coef=d_coef,
            growth_rate=growth_rate,
            fsdp_in_use=fsdp_in_use,
            slice_p=slice_p,
        )
        super().__init__(params, {**given, **common})

    def _start_group(self, group: Group) -> None:
        super()._start_group(group)
        start = dict(zip(_RUNNING, (group["d0"], group["d0"], 0.0, 0.0), strict=True))
        group.update({key: self.param_groups[0].get(key, value) for key, value in start.items()})

    def _adopt(self, groups: list[SavedGroup]) -> None:
        adoption.prodigyopt(groups)

    def _resume(self, saved: SavedGroup) -> None:
        super()._resume(saved)
        for param, _, state in saved.entries if saved.values["slice_p"] == 1 else ():
            for key in state.keys() & {"s", "p0"}:
                if state[key].shape == (param.numel(),):  # as prodigyopt, and we once, saved them
                    state[key] = state[key].reshape(param.shape)

    def _state_shapes(self, saved: SavedGroup) -> list[Shapes]:
        # A tensor that has only ever had a rate of 0 may have been saved without moments.
        return [
            shapes if any(isinstance(x, Tensor) for x in state.values()) else {}
            for state, shapes in zip(saved.states(), super()._state_shapes(saved), strict=True)
        ]

    def _meet(self, params: list[Tensor]) -> None:
        note_zero_starts(params, self.state)

    def _phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> bool:
        return bool(state.get("zero_start"))

    def _coefficients(self, group: Group, phase: bool) -> Coefficients:
        beta1, beta2 = group["betas"]
        d, h = scalar(group["d"]), self._step_size(group)
        return Coefficients(
            {
                "moves": group["lr"] > 0,
                "zero_start": phase,
                "stride": group["slice_p"],
                "momentum": beta1 > 0,
                "decays": group["weight_decay"] != 0,
                "decoupled": group["decouple"],
            },
            {
                "d": d,
                "h": h,
                "d_eps": d * group["eps"],
                "mix1": 1 - beta1,
                "mix2": 1 - beta2,
                "beta3": self._memory(),
                "gamma": d / group["d0"] * (d if group["safeguard_warmup"] else h),
                "decay": group["weight_decay"],
                "keep": 1 - h * group["weight_decay"],
            },
        )

    @staticmethod
    def _rule(t: Trace, k: Any) -> None:
        p = t.param
        s = t.sampled_state("s", t.state_dtype, k.stride)
        back = back_to_start(t, p, k.stride, t.state_dtype, k.zero_start)
        v = t.state("exp_avg_sq", t.state_dtype)
        m = t.state("exp_avg", t.state_dtype) if k.momentum else None
        if not k.moves:  # torch.distributed.checkpoint makes state by a step at a rate of 0
            return
        g = t.grad + k.decay * p if k.decays and not k.decoupled else t.grad

        sample = g.every(k.stride)
        t.add_to("a", (back * sample).sum())
        t.add_to("b", t.store(s, k.beta3 * s + k.gamma * sample).abs().sum())

        u = k.d * g
        v = t.store(v, v.lerp(u * u, k.mix2))
        if m is not None:
            u = t.store(m, m.lerp(u, k.mix1))
        kept = k.keep * p if k.decays and k.decoupled else p
        t.store(p, kept - k.h * (u / (v.sqrt() + k.d_eps)))

    def _close(self, totals: Totals) -> None:
        groups, first = self.param_groups, self.param_groups[0]
        now = {key: scalar(first[key]) for key in _RUNNING}
        d = now["d"]
        a = total([self._step_size(each) * x for each, x in zip(groups, totals["a"], strict=True)])
        b = total(totals["b"])

        numerator = self._memory() * now["d_numerator"] + d / first["d0"] * a
        estimate = first["d_coef"] * numerator / b
        peak = now["d_peak"].at_least(estimate)
        d = peak.at_most(where(d.equals(first["d0"]), peak, d) * first["growth_rate"])
        # b is 0 until there has been a gradient and a rate, and such steps do not count.
        after = zip(_RUNNING, (capped(d, first), peak, numerator, now["k"] + 1), strict=True)
        result = {key: where(b > 0, value, now[key]) for key, value in after}
        for group in groups:
            group.update(result)

    def _memory(self) -> float:
        first = self.param_groups[0]
        return first["betas"][1] ** 0.5 if first["beta3"] is None else first["beta3"]

    def _step_size(self, group: Group) -> Scalar:
        h = scalar(group["d"]) * group["lr"]
        if group["use_bias_correction"]:
            (beta1, beta2), step = group["betas"], scalar(group["k"]) + 1
            h = h * (1 - beta2**step).sqrt() / (1 - beta1**step)
        return h
