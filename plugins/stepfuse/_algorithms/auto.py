"""Auto: Prodigy's step size and Schedule-Free's average, over a whitened gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._errors import OptionError
from stepfuse._language.scalars import Number, Scalar, scalar, total, where
from stepfuse._optimizer import options
from stepfuse._optimizer.algorithm import Totals
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.optimizer import CommonOptions
from stepfuse._state.blocks import Slot

from . import auto_rule, schedule_free
from . import prodigy_schedulefree_estimate as estimate
from .prodigy_schedulefree import ProdigyPlusScheduleFree
from .self_tuning import SelfTuning, check_d_max

# The options of Prodigy + Schedule-Free that Auto decides for itself.
_SETTINGS: Group = {
    "behaviour": "2.0",
    "beta3": None,
    "d_coef": 0.6,
    "d_limiter": False,
    "prodigy_steps": 0,
    "schedulefree_c": 0,
    "use_speed": False,
}
_FLAGS = {
    "decay_by_lr": True,
    "cautious": False,
    "grams": False,
    "speed": False,
    "stats_dtype": torch.float32,
}
# d grows with the distance travelled, which takes some 70 steps from d0. Step k is
# 1 + _HASTE / k times longer, so d arrives sooner and the excess then fades.
_HASTE = 25
_MOST_GROWTH = 1.5  # of d in a step, so that steady gradients still get a warm-up
# Step k counts k ** _RECENCY times in the average, which so lags by a seventh of any run.
_RECENCY = 5
_REFRESH_EVERY = 8  # steps between inverse roots


class _Phase(NamedTuple):
    step: int
    zero_start: bool


class Auto(ProdigyPlusScheduleFree):
    """Needs no learning rate, no schedule and no knowledge of the run's length.

    Each matrix's gradient is whitened along its shorter side. Prodigy (arXiv:2306.06101) finds
    one step size d for all groups, and Schedule-Free (arXiv:2405.15682) averages the weights.
    Call `eval` before validating or saving, and `train` afterwards. The rate applied on step k
    is ``group["d"] * group["lr"] * (1 + 25 / k)``.

    Args:
        params: Tensors, or groups of them.
        lr: Multiplies d. Leave it at 1, except to slow one group.
        betas: Schedule-Free's interpolation, and the memory of the whitening.
        weight_decay: Decoupled decay, multiplied by the step size.
        d0: First value of d.
        d_max: A ceiling on d. On loading, one that is given here replaces the saved one.
        **common: See `Optimizer`.

    Example:
        >>> p = torch.ones(2, requires_grad=True)
        >>> optimizer = Auto([p])
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     p.square().sum().backward()
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> bool(p.abs().max() < 0.1)
        True
    """

    _algorithm = "Auto"
    _checks = {
        "lr": options.non_negative,
        "betas": options.fractions(2),
        "weight_decay": options.non_negative,
        "d0": options.positive,
        "d_max": check_d_max,
    }
    _shared = ("d0", "d_max")
    _published_keys = ()
    _rule = staticmethod(auto_rule.update)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        betas: tuple[float, float] = (0.6, 0.99),
        weight_decay: float = 0.0,
        d0: float = 1e-6,
        d_max: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        given = dict(
            lr=options.positive("lr", lr),
            betas=betas,
            weight_decay=weight_decay,
            d0=d0,
            d_max=d_max,
        )
        # The parent gives its train and eval modes, but none of its options.
        SelfTuning.__init__(self, params, {**given, **common})

    def _settle(self, defaults: Group) -> None:
        """No option bears on another."""

    def _start_group(self, group: Group) -> None:
        SelfTuning._start_group(self, group)
        if group["betas"][0] == 0:
            raise OptionError("betas[0]=0 leaves Auto no way to find its average. Raise it.")
        first = self.param_groups[0]
        if group is first:
            group.update(dict.fromkeys(estimate.RUNNING, 0.0), d=group["d0"], k=1)
        # A group that is added later takes k too, or it would hasten a d that has arrived.
        group.update({key: first[key] for key in (*estimate.RUNNING, "k")})
        group.update(weight_sum=0.0, train_mode=True)

    def _phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> Any:
        return _Phase(state["step"], bool(state.get("zero_start")))

    def _coefficients(self, group: Group, phase: Any) -> Coefficients:
        step, beta2, settings = phase.step, group["betas"][1], group | _SETTINGS
        h = self._step_size(group)
        average = self._averaging(group, h)
        flags = {
            **_FLAGS,
            "zero_start": phase.zero_start,
            "decays": group["weight_decay"] != 0,
            "refresh": step % _REFRESH_EVERY == 0 or step.bit_count() == 1,
        }
        numbers: dict[str, Number] = {
            "h": h,
            "c": average["c"],
            "h_xi": h * average["xi"],
            "decay": group["weight_decay"],
            "mix": (1 - beta2) / (1 - beta2**step),
            "beta3": estimate.memory(self.param_groups[0] | _SETTINGS),
            "gamma": estimate.weight(settings, scalar(group["d"])),
        }
        return Coefficients(flags, numbers)

    def _step_size(self, group: Group) -> Scalar:
        return scalar(group["d"]) * float(group["lr"] * (1 + _HASTE / group["k"]))

    def _averaging(self, group: Group, h: Scalar) -> dict[str, Scalar]:
        weighted = h * group["k"] ** (_RECENCY / 2)  # it is squared
        return schedule_free.averaging(group | _SETTINGS, weighted, scalar(group["weight_sum"]))

    def _close(self, totals: Totals) -> None:
        first = self.param_groups[0] | _SETTINGS
        d = scalar(first["d"])
        a = estimate.weight(first, d) * total(totals["a"])
        running = estimate.advance(first, a, total(totals["b"]))
        running["d"] = running["d"].at_most(_MOST_GROWTH * d)
        for group, moved in zip(self.param_groups, totals["moved"], strict=True):
            grown = self._averaging(group, self._step_size(group))["weight_sum"]
            weight_sum = where(moved > 0, grown, group["weight_sum"])
            group.update(running, weight_sum=weight_sum, k=group["k"] + 1)
