"""Prodigy + Schedule-Free's estimate of d, made once per step from sums over the tensors.

``a`` correlates gradients with the distance travelled, and ``b`` is the size of the averaged
gradient.
"""

from __future__ import annotations

from stepfuse._language.scalars import Scalar, scalar, where
from stepfuse._optimizer.base import Group

from .self_tuning import capped

RUNNING = ("d", "d_prev", "d_numerator", "max_d_numerator", "d_denom")

_LIMIT = 2**0.25


def is_frozen(group: Group) -> bool:
    return bool(0 < group["prodigy_steps"] <= group["k"])


def memory(group: Group) -> float:
    """beta3, the share of the statistics kept from step to step."""
    return float(group["betas"][1] ** 0.5 if group["beta3"] is None else group["beta3"])


def weight(group: Group, d: Scalar) -> Scalar:
    """gamma, the weight of this step in the statistics."""
    if group["behaviour"] == "1.9":
        return d.sqrt() * group["d0"] if group["use_speed"] else d.sqrt()
    return d * d / float(group["d0"] ** 0.5)


def advance(group: Group, a: Scalar, b: Scalar) -> dict[str, Scalar]:
    """The next values of `RUNNING`."""
    now = {key: scalar(group[key]) for key in RUNNING}
    d, before = now["d"], now["d_numerator"]
    if is_frozen(group):
        return {**now, "d_prev": d}
    decayed = memory(group) * before
    grown = d > group["d0"]
    coefficient = group["d_coef"]

    if group["behaviour"] == "1.9":
        shrunk = where(grown, decayed.at_most(a), decayed)
        numerator = where(a >= 0, decayed + a, shrunk)
        estimate = (coefficient * numerator / b).atan()
        if group["use_speed"]:
            estimate = estimate.at_most(d**0.975)
        usable = b > 0  # else a step without gradients would send d to pi / 2
    else:
        numerator = where(grown | (a > 0), decayed + a, decayed)
        if group["use_speed"]:
            estimate = d * (numerator / before).sqrt().at_most(_LIMIT) * coefficient**0.125
            usable = (numerator >= now["max_d_numerator"]) & (numerator > 0) & (before > 0)
        else:
            estimate = coefficient * numerator / b
            if group["d_limiter"]:
                # A d_coef below 1 stays out of the cap, or d could never grow.
                estimate = estimate.at_most(d * (_LIMIT * max(1.0, coefficient)))
            usable = b > 0

    return {
        "d": where(usable, capped(d.at_least(estimate), group), d),
        "d_prev": d,
        "d_numerator": numerator,
        "max_d_numerator": now["max_d_numerator"].at_least(numerator),
        "d_denom": b,
    }
