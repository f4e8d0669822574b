"""Auto's update of one tensor."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from stepfuse._language.trace import Trace
from stepfuse._language.values import Value, call

from . import schedule_free, whitening
from .prodigy_schedulefree_rule import statistics

# Only keeps 0 / 0 away, so that the scale of the loss does not matter.
_EPS = 1e-15


def update(t: Trace, k: Any) -> None:
    u = _whitened(t, k) if t.shape[0] > 1 < math.prod(t.shape[1:]) else _scaled(t, k, ())
    # The statistics lag when the gradients change, and a step must not grow with that.
    u = u * (1 / u.rms().at_least(1.0))
    statistics(t, k, schedule_free.z_state(t), None, None)
    schedule_free.move(t, k, u, None)
    t.count("moved")


def _scaled(t: Trace, k: Any, pooled: range | tuple[int, ...]) -> Value:
    """The gradient over its running rms, which is shared along the ``pooled`` axes."""
    square = t.grad * t.grad
    for axis in reversed(pooled):
        square = square.mean(axis)
    v = t.state("exp_avg_sq", t.working_dtype, square.shape if pooled else None)
    return t.grad * (1 / (t.store(v, v.lerp(square, k.mix)).sqrt() + _EPS))


def _whitened(t: Trace, k: Any) -> Value:
    """A matrix's longer side gets one scale for each line, and its shorter side is whitened."""
    x = _scaled(t, k, range(1, len(t.shape)) if whitening.is_tall(t.shape) else (0,))
    shape = whitening.factor_shape(t.shape)
    covariance = t.buffer("covariance", t.working_dtype, shape, 0.0)
    root = t.buffer("inverse_root", t.working_dtype, shape, partial(whitening.identity, shape))
    whiten = partial(whitening.whiten, refresh=k.refresh)
    return call(whiten, x, t.if_healthy(k.mix), covariance, root)
