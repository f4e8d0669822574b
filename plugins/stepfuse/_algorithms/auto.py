"""Auto: Prodigy's step size and Schedule-Free's average, over a whitened gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._errors import OptionError
from stepfuse._language.columns import plain
from stepfuse._language.scalars import Scalar, scalar, total, where
from stepfuse._language.trace import Holds, Trace
from stepfuse._language.values import Shape, Value, call
from stepfuse._optimizer.algorithm import Algorithm, Totals
from stepfuse._optimizer.declaration import runs
from stepfuse._optimizer.optimizer import Optimizer
from stepfuse._optimizer.options import CommonOptions, Scope, option
from stepfuse._optimizer.part import Part
from stepfuse._optimizer.ranges import fractions, non_negative, optional, positive, release
from stepfuse._optimizer.run import Group
from stepfuse._state.blocks import Slot

from .parts import average, distance, estimate, opening, schedule_free, step_size, whitening
from .parts.moments import USUAL_GRADIENT_RATIO

# d grows with the distance travelled. Step k is 1 + _HASTE / k times longer, so d arrives sooner
# and the excess then fades.
_HASTE = 25
_MOST_GROWTH = 1.5  # of d in a step, so that steady gradients still get a warm-up
_REFRESH_EVERY = 8  # steps between inverse roots
_D_COEF = 0.6
# Only keeps 0 / 0 away, so that the scale of the loss does not matter.
_EPS = 1e-15


class _Behaviour(NamedTuple):
    side: Callable[[Shape], whitening.Side]
    #: Added to a covariance whose diagonal is about 1, which bounds how far noise is amplified.
    damping: float
    betas: tuple[float, float]
    #: Step k counts k ** recency times in the average, which so lags by a fixed share of any run.
    #: A larger betas[0] shortens the average too, and one that is too short keeps more noise.
    recency: int
    #: Whether a run opens with a search for d.
    searches: bool


_BEHAVIOURS = {
    "2": _Behaviour(whitening.input_side, 0.03, (0.8, 0.99), 3, searches=True),
    "1": _Behaviour(whitening.shorter_side, 1e-3, (0.6, 0.99), 5, searches=False),
}


class _DefaultBetas(Part):
    def resolve(self, defaults: Group) -> None:
        defaults["betas"] = defaults["betas"] or _BEHAVIOURS[defaults["behaviour"]].betas

    def start(self, group: Group) -> None:
        betas = group["betas"] or self.run.defaults["betas"]
        # Loading a run may have changed the behaviour since the default was filled in.
        is_default = any(betas is each.betas for each in _BEHAVIOURS.values())
        group["betas"] = _BEHAVIOURS[group["behaviour"]].betas if is_default else betas


class _Phase(NamedTuple):
    step: int
    zero_start: bool


class AutoAlgorithm(Algorithm):
    phase_reads = ("step", "zero_start")
    uses = (
        _DefaultBetas,
        step_size.StepSize,
        schedule_free.ScheduleFree,
        distance.Distance,
        whitening.EarlierBlocks,
    )
    sums = ("a", "b", "moved")
    running = (*estimate.RUNNING, "k", "weight_sum", "train_mode")  # k numbers the next step
    state_saving_flags = ("zero_start",)
    format_1_options = (("behaviour", "1"),)

    def start(self, group: Group) -> None:
        if group["betas"][0] == 0:
            raise OptionError("betas[0]=0 leaves Auto no way to find its average. Raise it.")
        first = self.run.groups[0]
        if group is first:
            group.update(dict.fromkeys(estimate.RUNNING, 0.0), d=group["d0"], k=1)
            group.update(dict.fromkeys(_search_values(group), 0.0))
        # A group that is added later takes k too, or it would hasten a d that has arrived.
        group.update({key: first[key] for key in (*estimate.RUNNING, *_search_values(first), "k")})

    def needed(self, group: Group) -> tuple[str, ...]:
        return (*self.running, *_search_values(group))

    def phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> _Phase:
        return _Phase(state["step"], distance.starts_at_zero(state))

    def coefficients(self, group: Group, phase: _Phase) -> Coefficients:
        self._refuse_edited_behaviour()
        step, beta2, settings = phase.step, group["betas"][1], self._estimate()
        h = _step_size(group)
        mix, xi, _ = _mixing(group, h)
        return Coefficients(
            {
                "zero_start": phase.zero_start,
                "behaviour": group["behaviour"],
                "decays": group["weight_decay"] != 0,
                "refresh": step % _REFRESH_EVERY == 0 or step.bit_count() == 1,
            },
            {
                "h": h,
                "average_mix": mix,
                "h_xi": h * xi,
                "lean": average.lean(group),
                "decay": group["weight_decay"],
                "mix": (1 - beta2) / (1 - beta2**step),
                "beta3": settings.memory,
                "gamma": settings.weight(scalar(group["d"])),
            },
        )

    @staticmethod
    def rule(t: Trace, c: Any) -> None:
        u = _whitened(t, c) if t.shape[0] > 1 < math.prod(t.shape[1:]) else _scaled(t, c, ())
        # The statistics lag when the gradients change, and a step must not grow with that.
        u = u * (1 / u.rms().at_least(1.0))
        g, back = estimate.sample(t, average.z_state(t), torch.float32, c.zero_start)
        estimate.add_shares(t, c, g, (g * back).sum(), torch.float32)
        average.move(t, c, u)
        t.count("moved")

    def close(self, groups: Sequence[Group], totals: Totals) -> None:
        running = self._next_d(total(totals["a"]), total(totals["b"]))
        for group, moved in zip(groups, totals["moved"], strict=True):
            grown = _mixing(group, _step_size(group)).weight_sum
            weight_sum = where(moved > 0, grown, group["weight_sum"])
            group.update(running, weight_sum=weight_sum, k=group["k"] + 1)

    def _next_d(self, agreement: Scalar, b: Scalar) -> dict[str, Scalar]:
        """With the running values behind it."""
        first, settings = self.in_numbers(self.run.groups[0]), self._estimate()
        d = scalar(first["d"])
        a = settings.weight(d) * agreement
        if not _search_values(first):
            running = settings.advance(first, a, b)
            return running | {"d": running["d"].at_most(_MOST_GROWTH * d)}
        lr = max(float(group["lr"]) for group in self.run.groups)
        search = opening.Search(scalar(first[opening.MISSES]), agreement, lr)
        running = settings.advance(first | {"d": search.pushed(d).at_least(first["d0"])}, a, b)
        found = where(b > 0, _D_COEF * running["d_numerator"] / b, 0.0)
        running[opening.MISSES], factor = search.judged(d, found)
        next_d = (running["d"].at_most(_MOST_GROWTH * d) * factor).at_least(first["d0"])
        return running | {"d": step_size.capped(next_d, first["d_max"])}

    def _refuse_edited_behaviour(self) -> None:
        """A run's running values show which behaviour it began with."""
        first = self.run.groups[0]
        behaviour = first.get("behaviour", "1")  # a pickle of format 1 has none while it is opened
        if _BEHAVIOURS[behaviour].searches != (opening.MISSES in first):
            raise OptionError(
                f"behaviour was changed to {behaviour!r} in param_groups, but a run's state "
                "depends on it. Change it back, or give it to the constructor of a new optimizer."
            )

    def _estimate(self) -> estimate.Estimate:
        first = self.in_numbers(self.run.groups[0])
        return estimate.Estimate(first["d0"], first["d_max"], first["betas"][1] ** 0.5, _D_COEF)


def _search_values(group: Group) -> tuple[str, ...]:
    return (opening.MISSES,) if _BEHAVIOURS[group["behaviour"]].searches else ()


def _step_size(group: Group) -> Scalar:
    return scalar(group["d"]) * plain(group["lr"] * (1 + _HASTE / group["k"]))


def _mixing(group: Group, h: Scalar) -> average.Mixing:
    recency = _BEHAVIOURS[group["behaviour"]].recency
    return average.mixing(group, h * group["k"] ** (recency / 2))  # it is squared


def _scaled(t: Trace, c: Any, pooled: range | tuple[int, ...]) -> Value:
    """The gradient over its running rms, which is shared along the ``pooled`` axes."""
    square = t.grad * t.grad
    square = square.mean(*pooled) if pooled else square
    v = t.state(
        "exp_avg_sq", t.working_dtype, square.shape if pooled else None, holds=Holds.SQUARES
    )
    new = t.divisor(v, t.store(v, v.lerp(square, c.mix)), t.grad * (1 / USUAL_GRADIENT_RATIO))
    return t.grad * (1 / (new.sqrt() + _EPS))


def _whitened(t: Trace, c: Any) -> Value:
    """One side of a matrix is whitened, and the other gets one scale for each line."""
    behaviour = _BEHAVIOURS[c.behaviour]
    is_columns, shape = behaviour.side(t.shape)
    x = _scaled(t, c, range(1, len(t.shape)) if is_columns else (0,))
    covariance = t.buffer("covariance", t.working_dtype, shape, 0.0)
    # A rounded covariance could have negative eigenvalues, but its root is only multiplied by.
    start = partial(whitening.identity, shape)
    root = t.buffer("inverse_root", t.working_dtype, shape, start, narrow=torch.float16)
    whiten = partial(
        whitening.whiten, is_columns=is_columns, damping=behaviour.damping, refresh=c.refresh
    )
    return call(whiten, x, c.mix, covariance, root)


@runs(AutoAlgorithm)
class Auto(Optimizer):
    """Needs no learning rate, no schedule and no knowledge of the run's length.

    Each matrix's gradient is whitened along one side, as a rule that of its inputs. Prodigy
    (arXiv:2306.06101) finds one step size d for all groups, after a short search if the gradients
    are noisy, and Schedule-Free (arXiv:2405.15682) averages the weights.
    Call `eval` before validating or saving, and `train` afterwards. The rate applied on step k
    is ``group["d"] * group["lr"] * (1 + 25 / k)``.

    Example:
        >>> import torch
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

    def __init__(
        self,
        params: ParamsT,
        lr: float = option(
            1.0, non_negative, "Multiplies d. Leave it at 1, except to slow a group."
        ),
        *,
        betas: tuple[float, float] | None = option(
            None,
            optional(fractions(2)),
            "Schedule-Free's interpolation, and the whitening's memory. None means (0.8, 0.99), "
            "or (0.6, 0.99) under behaviour 1.",
        ),
        weight_decay: float = option(0.0, non_negative, "Decay, multiplied by the step size."),
        d0: float = option(1e-6, positive, "First value of the step size d.", Scope.SHARED),
        d_max: float | None = step_size.ceiling(Scope.SHARED),
        behaviour: str = option(
            "2",
            release(*_BEHAVIOURS),
            "1 is the first release's maths. A saved run keeps its own.",
            Scope.SHARED,
        ),
        **common: Unpack[CommonOptions],
    ) -> None: ...
