"""Prodigy + Schedule-Free: the optimizer, and each group's running values."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._errors import OptionError
from stepfuse._language.scalars import Number, Scalar, scalar, total, where
from stepfuse._optimizer import options
from stepfuse._optimizer.algorithm import Totals
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.optimizer import EngineOptions
from stepfuse._state.blocks import Slot
from stepfuse._state.loading import SavedGroup, Shapes

from . import adoption, prodigy_schedulefree_options, prodigy_schedulefree_rule, schedule_free
from . import prodigy_schedulefree_estimate as estimate
from .distance import note_zero_starts
from .self_tuning import SelfTuning

T = TypeVar("T")


class ProdigyPlusScheduleFree(SelfTuning):
    """Finds its own step size d, and needs no schedule.

    Prodigy (Mishchenko and Defazio, arXiv:2306.06101) with Schedule-Free (Defazio et al.,
    arXiv:2405.15682). Call `eval` before validating or saving, and `train` afterwards.
    ``group["d"] * group["lr"]`` is the rate applied.

    Args:
        params: Tensors, or groups of them.
        lr: Multiplies d. Leave it at 1.
        betas: Schedule-Free's interpolation (or the momentum), and the second moment's memory.
        beta3: Memory of the statistics behind d. None means sqrt(betas[1]).
        weight_decay: Decoupled decay.
        weight_decay_by_lr: Multiply the decay by the step size.
        d0: First value of d.
        d_coef: Multiplies the estimate of d.
        d_limiter: Let d grow by at most 2 ** 0.25 a step. Behaviour 1.9 has no limiter.
        prodigy_steps: If positive, freeze d from this step on and free its statistics.
        schedulefree_c: If positive, rescales the averaging weight (arXiv:2507.09846).
        eps: Added to the denominator. None selects atan2 (arXiv:2407.05872).
        split_groups: One d for each group, instead of one for all.
        split_groups_mean: Step with the harmonic mean of the groups' d. None means False, or
            True under behaviour 1.9.
        factored: Factor the second moment of large tensors.
        factored_fp32: Keep those factors in float32.
        use_bias_correction: Warm up as RAdam does.
        use_stableadamw: Shrink updates whose rms exceeds 1.
        use_schedulefree: False selects Adam's momentum, which wants a schedule.
        use_speed: Another estimator of d.
        stochastic_rounding: See `Optimizer`.
        fused_back_pass: See `Optimizer`.
        use_cautious: Drop movement that opposes the update (arXiv:2411.16085).
        use_grams: Give the movement the update's sign (arXiv:2412.17107).
        use_adopt: Normalise by the previous second moment (arXiv:2411.02853).
        use_orthograd: Step across the weights (arXiv:2501.04697).
        use_focus: Sign updates drawn to the weights' average (arXiv:2501.12243).
        use_muon_pp: Orthogonalise the updates of matrices. Behaviour 1.9 only.
        behaviour: Follow prodigy-plus-schedule-free "2.0" or "1.9".
        stats_dtype: Precision of the statistics behind d, and of Muon. None means bfloat16 for
            float32 and bfloat16 parameters, as published.
        d_max: A ceiling on d. On loading, one that is given here replaces the saved one.
        **common: See `Optimizer`.

    Example:
        >>> p = torch.ones(2, requires_grad=True)
        >>> optimizer = ProdigyPlusScheduleFree([p])
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     p.square().sum().backward()
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> bool(p.abs().max() < 0.1)
        True
    """

    _algorithm = "ProdigyPlusScheduleFree"
    _checks = prodigy_schedulefree_options.CHECKS
    _shared: ClassVar[tuple[str, ...]] = ("behaviour", "split_groups", "split_groups_mean")
    _sum_names = ("a", "b", "moved")
    _thrifty = ("zero_start", "frozen")
    _running = (*estimate.RUNNING, "k", "weight_sum", "train_mode")
    _published_keys: ClassVar[tuple[str, ...]] = ("d_numerator", "train_mode", "prodigy_steps")
    _rule = staticmethod(prodigy_schedulefree_rule.update)

    #: Where the training weights wait during evaluation. None is beside the parameters.
    _spare_device: str | None = None
    #: split_groups_mean as it was passed, since its default depends on the behaviour.
    _mean_as_given: bool | None = None
    #: Whether eval mode came with a checkpoint, and not from the trainer.
    _loaded_in_eval = False

    supports_flat_params = False
    supports_memory_efficient_fp16 = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.99),
        beta3: float | None = None,
        weight_decay: float = 0.0,
        weight_decay_by_lr: bool = True,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        d_limiter: bool = True,
        prodigy_steps: int = 0,
        schedulefree_c: float = 0,
        eps: float | None = 1e-8,
        split_groups: bool = True,
        split_groups_mean: bool | None = None,
        factored: bool = True,
        factored_fp32: bool = True,
        use_bias_correction: bool = False,
        use_stableadamw: bool = True,
        use_schedulefree: bool = True,
        use_speed: bool = False,
        stochastic_rounding: bool = True,
        fused_back_pass: bool = False,
        use_cautious: bool = False,
        use_grams: bool = False,
        use_adopt: bool = False,
        use_orthograd: bool = False,
        use_focus: bool = False,
        *,
        use_muon_pp: bool = False,
        behaviour: str = "2.0",
        stats_dtype: torch.dtype | str | None = None,
        d_max: float | None = None,
        **common: Unpack[EngineOptions],
    ) -> None:
        given = dict(
            lr=options.positive("lr", lr),
            betas=betas,
            beta3=beta3,
            weight_decay=weight_decay,
            weight_decay_by_lr=weight_decay_by_lr,
            d0=d0,
            d_max=d_max,
            d_coef=d_coef,
            d_limiter=d_limiter,
            prodigy_steps=prodigy_steps,
            schedulefree_c=schedulefree_c,
            eps=eps,
            split_groups=split_groups,
            split_groups_mean=split_groups_mean,
            factored=factored,
            factored_fp32=factored_fp32,
            use_bias_correction=use_bias_correction,
            use_stableadamw=use_stableadamw,
            use_schedulefree=use_schedulefree,
            use_speed=use_speed,
            stochastic_rounding=stochastic_rounding,
            fused_back_pass=fused_back_pass,
            use_cautious=use_cautious,
            use_grams=use_grams,
            use_adopt=use_adopt,
            use_orthograd=use_orthograd,
            use_focus=use_focus,
            use_muon_pp=use_muon_pp,
            behaviour=behaviour,
            stats_dtype=stats_dtype,
        )
        super().__init__(params, {**given, **common})

    def eval(self) -> None:
        """Put the averaged weights in the parameters. The training weights are kept aside."""
        self._loaded_in_eval = False
        for group in self.param_groups:
            if group.get("use_schedulefree", True) and group["train_mode"]:
                schedule_free.show_average(group, self.state, self._spare_device)
                group["train_mode"] = False

    def train(self) -> None:
        """Put the training weights back, bit for bit."""
        for group in self.param_groups:
            if not group["train_mode"]:
                schedule_free.show_training_point(group, self.state)
                group["train_mode"] = True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state, in the mode that it was saved in. Call `train` before training on."""
        super().load_state_dict(state_dict)
        self._loaded_in_eval = not all(group["train_mode"] for group in self.param_groups)

    def _rescale_average(self, rescale: Callable[[], T]) -> T:
        """Run a function that rescales whole tensors on the average, and have y and z follow."""
        training = all(group["train_mode"] for group in self.param_groups)
        self.train()
        result = schedule_free.rescale_average(self.param_groups, self.state, rescale)
        if not training:
            self.eval()
        return result

    def _settle(self, defaults: Group) -> None:
        self._mean_as_given = defaults["split_groups_mean"]
        prodigy_schedulefree_options.settle(defaults)

    def _start_group(self, group: Group) -> None:
        super()._start_group(group)
        prodigy_schedulefree_options.check_group(group)
        first = self.param_groups[0]
        if group is first or first["split_groups"]:
            group.update(dict.fromkeys(estimate.RUNNING, 0.0), d=group["d0"], d_prev=group["d0"])
        elif group["d_max"] != first["d_max"]:
            raise OptionError("With split_groups=False all groups share d, and so d_max.")
        else:
            group.update({key: first[key] for key in estimate.RUNNING})
        group.update(k=1, weight_sum=0.0, effective_lr=group["lr"], train_mode=True)

    def _adopt(self, groups: list[SavedGroup]) -> None:
        adoption.prodigy_schedulefree(groups, self._mean_as_given)

    def _make_uniform(self, state: dict[str, Any]) -> None:
        state["y"] = None

    def _resume(self, saved: SavedGroup) -> None:
        super()._resume(saved)
        for state in saved.states():
            if state.get("y", ...) is None:
                del state["y"]
                if "z" in state and not saved.values["train_mode"]:
                    state["y"] = state["z"]  # with z in its place, `train` converts back

    def _state_shapes(self, saved: SavedGroup) -> list[Shapes]:
        aside = not saved.values["train_mode"]
        return [
            {**shapes, "y": shapes["z"]} if aside and "z" in shapes else shapes
            for shapes in super()._state_shapes(saved)
        ]

    def _check_ready(self) -> None:
        # Backward still needs the weights that the forward pass saw.
        if self._loaded_in_eval and torch._C._current_graph_task_id() == -1:
            self._loaded_in_eval = False
            if not all(group["train_mode"] for group in self.param_groups):
                self.train()
                warnings.warn(
                    "This state was saved in eval mode, so this step's gradients were taken at the "
                    "averaged weights. For an exact resume, call optimizer.train() after loading.",
                    stacklevel=1,
                )
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError(
                f"{self._algorithm} is in eval mode, so the parameters hold the averaged "
                "weights. Call optimizer.train() before the forward pass."
            )

    def _meet(self, params: list[Tensor]) -> None:
        note_zero_starts(params, self.state)

    def _phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> bool:
        return bool(state.get("zero_start"))

    def _coefficients(self, group: Group, phase: bool) -> Coefficients:
        legacy, k = group["behaviour"] == "1.9", group["k"]
        beta1, beta2 = group["betas"]
        if group["use_bias_correction"]:
            beta2 = 1 - (1 - beta2) / (1 - beta2**k)
        d, h = scalar(group["d"]), self._step_size(group)
        numbers: dict[str, Number] = {
            "d": d,
            "h": h,
            "eps": group["eps"] or 0.0,
            "decay": group["weight_decay"],
            "m_mix": 1 - beta1,
            "limit": k**0.25,
            "beta3": estimate.memory(group),
            "gamma": estimate.weight(group, d),
            "speed_mix": k**-0.75,
        }
        if legacy:
            tau = 1.0 if group["use_speed"] else where(d <= group["d0"], 50.0, 1.0)
            shrink = scalar(group["d_prev"]) / d
            numbers.update(v_keep=beta2 * (shrink * shrink), v_mix=1 - beta2)
            numbers.update(v_scale=1.0, v_unscale=1.0)
            numbers.update(tau=tau, atan_scale=tau)
        else:
            numbers.update(v_keep=beta2, v_mix=(1 - beta2) * d * d, v_scale=d * d, v_unscale=1 / d)
            numbers.update(tau=1.0, atan_scale=4 / math.pi)
        if group["use_schedulefree"]:
            average = self._averaging(group, h)
            numbers.update(c=average["c"], xi=average["xi"], h_xi=h * average["xi"])
        flags = {
            "legacy": legacy,
            "zero_start": phase,
            "frozen": estimate.is_frozen(group),
            "atan2": group["eps"] is None,
            "decays": group["weight_decay"] != 0,
            "decay_by_lr": group["weight_decay_by_lr"],
            "stable": group["use_stableadamw"],
            "muon": group["use_muon_pp"] and not group["use_focus"],
        }
        flags |= {key: group[key] for key in ("factored", "factored_fp32", "stats_dtype")}
        for name in ("schedulefree", "speed", "cautious", "grams", "adopt", "orthograd", "focus"):
            flags[name] = group[f"use_{name}"]
        return Coefficients(flags, numbers)

    def _step_size(self, group: Group) -> Scalar:
        groups, d = self.param_groups, scalar(group["d"])
        averaged = group["split_groups"] and group["split_groups_mean"] and len(groups) > 1
        if averaged and groups[0]["k"] > 1:
            d = len(groups) / total([1 / scalar(other["d"]) for other in groups])
        warm_up = _rectifier(group["betas"][1], group["k"]) if group["use_bias_correction"] else 1
        return d * float(group["lr"] * warm_up)

    def _averaging(self, group: Group, h: Scalar) -> dict[str, Scalar]:
        return schedule_free.averaging(group, h, scalar(group["weight_sum"]))

    def _close(self, totals: Totals) -> None:
        groups = self.param_groups
        for group, moved in zip(groups, totals["moved"], strict=True):
            group["effective_lr"] = group["lr"]
            if group["use_schedulefree"]:
                average = self._averaging(group, self._step_size(group))
                group["weight_sum"] = where(moved > 0, average["weight_sum"], group["weight_sum"])
                group["effective_lr"] = group["lr"] * average["xi"]

        a = [
            estimate.weight(group, scalar(group["d"])) * share
            for group, share in zip(groups, totals["a"], strict=True)
        ]
        b = totals["b"]
        if groups[0]["split_groups"]:
            results = [estimate.advance(*each) for each in zip(groups, a, b, strict=True)]
        else:
            shared = estimate.advance(groups[0], total(a), total(b))
            results = [shared] * len(groups)
        for group, result in zip(groups, results, strict=True):
            if estimate.is_frozen(group):
                for state in filter(None, map(self.state.get, group["params"])):
                    state.pop("p0", None)
                    state.pop("s", None)
            group.update(result, k=group["k"] + 1)


def _rectifier(beta2: float, k: int) -> float:
    """RAdam's factor on the step size (Liu et al., arXiv:1908.03265)."""
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * k * beta2**k / (1 - beta2**k)
    if rho <= 4:
        return 0.0
    return math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
