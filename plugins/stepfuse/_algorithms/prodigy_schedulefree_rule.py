"""Prodigy + Schedule-Free's update of one tensor.

d is the step size, h = d * lr, and w the point that distances are measured at. Behaviour 2.0
keeps its moments scaled by d; 1.9 (``legacy``) keeps them bare and rescales the past.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from stepfuse._language.trace import Trace
from stepfuse._language.values import Value, call, cut

from . import muon, schedule_free
from .cautious import cautious
from .distance import back_to_start

_STRIDE = 11  # only every eleventh element feeds the estimate of d
_MIN_FACTORED = 32


def update(t: Trace, k: Any) -> None:
    z = schedule_free.z_state(t) if k.schedulefree else t.param
    w = t.param if k.legacy else z
    g = _orthogonal(t.grad, z) if k.legacy and k.orthograd else t.grad
    uses_muon = k.muon and len(t.true_shape) >= 2
    primes = k.adopt and not uses_muon

    # Counted on the device, because the guard may have skipped a tensor's first gradients.
    first = moves = None
    if primes or k.speed:
        count = t.scalar_state("gradients_used")
        t.store(count, (count + 1).at_most(2.0))
        first = count < (2 if primes else 1)
        # ADOPT spends a tensor's first gradient on its second moment alone.
        moves = count > 0 if primes else None

    if uses_muon:
        u = _muon(t, k, g, first)
    else:
        denominator = _second_moment(t, k, g, w, moves)
        g = g if moves is None else g * moves
        if k.schedulefree:
            u = _normalised(k, g, denominator, w)
        else:
            u = _with_momentum(t, k, g, denominator, moves)

    if k.orthograd and not k.legacy:
        u = _orthogonal(u, w)
    if k.stable:
        excess = (u.rms() / k.tau).at_least(1.0)
        u = u * (1 / excess if k.legacy else excess.rsqrt())

    if not k.frozen:
        statistics(t, k, w, first, moves)
    if k.schedulefree:
        schedule_free.move(t, k, u, moves)
        t.count("moved", moves)
    else:
        keep = 1 - (k.decay * k.h if k.decay_by_lr else k.decay)
        t.store(t.param, (keep * t.param if k.decays else t.param) - k.h * u, moves)


def _orthogonal(u: Value, w: Value) -> Value:
    """OrthoGrad (arXiv:2501.04697): the part of u across w, at u's length."""
    if u.size == 1:  # nothing lies across w, and rounding error would pick the direction
        return u
    across = u - w * ((w * u).sum() / ((w * w).sum() + 1e-30))
    return across * (u.norm() / (across.norm() + 1e-30))


def _second_moment(t: Trace, k: Any, g: Value, w: Value, moves: Value | None) -> Value:
    """Feed the second moment, and return the denominator."""
    keep, mix = k.v_keep, k.v_mix
    if moves is not None:
        keep, mix = keep * moves, k.v_scale.lerp(mix, moves)

    def fed(old: Value, sample: Value) -> Value:
        new = t.store(old, keep * old + mix * sample)
        return old if k.adopt else new

    if k.focus:
        return fed(t.state("exp_avg_sq", t.state_dtype), w)
    if not k.factored or len(t.true_shape) < 2 or max(t.shape) < _MIN_FACTORED:
        return fed(t.state("exp_avg_sq", t.state_dtype), g * g).sqrt() * k.v_unscale

    *_, b, a = sorted(range(len(t.shape)), key=lambda axis: (t.shape[axis], axis))
    dtype = t.working_dtype if k.factored_fp32 else t.state_dtype
    square = g * g
    row = fed(t.state("exp_avg_sq_row", dtype, cut(t.shape, a)), square.mean(a))
    col = fed(t.state("exp_avg_sq_col", dtype, cut(t.shape, b)), square.mean(b))
    # The textbook axis is b in both cases; the published optimizer's choice is kept.
    share = row / (row.mean(b if b < a else b - 1) + 1e-30)
    return col.sqrt() * (share.sqrt() * k.v_unscale)


def _normalised(k: Any, x: Value, denominator: Value, w: Value) -> Value:
    if k.focus:  # arXiv:2501.12243
        return x.sign() + 0.1 * (w - denominator).sign()
    if k.atan2:  # arXiv:2407.05872; the denominator is never negative
        return (x / (denominator * k.tau).at_least(1e-37)).atan() * k.atan_scale
    return x / (denominator + k.eps)


def _with_momentum(t: Trace, k: Any, g: Value, denominator: Value, moves: Value | None) -> Value:
    """Adam's momentum, in place of Schedule-Free."""
    m = t.state("exp_avg", t.state_dtype)
    if k.adopt:  # arXiv:2411.02853: normalise first, so m has no scale to carry
        g = _normalised(k, g, denominator, t.param).at_most(k.limit).at_least(0 - k.limit)
    u = t.store(m, m.lerp(g if k.adopt else k.d * g, k.m_mix), moves)
    if k.cautious:
        u = cautious(u, g)
    elif k.grams:  # arXiv:2412.17107
        u = u.abs() * g.sign()
    return u if k.adopt else _normalised(k, u * k.v_unscale, denominator, t.param)


def _muon(t: Trace, k: Any, g: Value, first: Value | None) -> Value:
    precision = _stats_dtype(t, k)
    x = call(partial(muon.orthogonalise, precision=precision), g)
    r = x.rms().at_least(1e-8)
    old = t.scalar_state("rms_sq")
    if k.speed:
        assert first is not None
        return x * t.store(old, old * (1 - first) + first / r)
    nu = t.store(old, (k.v_keep * old + k.v_mix * r * r).rounded(precision))
    return x * (1 / (nu.sqrt() + 1e-8)).rounded(precision)


def statistics(t: Trace, k: Any, w: Value, first: Value | None, moves: Value | None) -> None:
    """This tensor's share of the numerator a and denominator b that estimate d."""
    dtype = _stats_dtype(t, k)
    g = t.grad.every(_STRIDE)
    distance = back_to_start(t, w, _STRIDE, dtype, k.zero_start)
    q = (g * distance).sum()

    if k.speed and not k.legacy:
        assert first is not None
        e = t.scalar_state("exp_avg_x0_dot")
        l1 = t.scalar_state("max_x0_minus_l1_norm", 1e-8)
        l2 = t.scalar_state("max_x0_minus_l2_norm", 1e-8)
        e = t.store(e, e.lerp(q, first.at_least(k.speed_mix)), moves)
        l1 = t.store(l1, l1.at_least(distance.abs().sum()), moves)
        l2 = t.store(l2, l2.at_least(distance.norm()), moves)
        t.add_to("a", e / (l1 * (1 + l2) * (1 + l2)), moves)
        t.add_to("b", l2, moves)
        return

    if k.speed:
        g, q = g.sign(), q.sign()
    s = t.sampled_state("s", dtype, _STRIDE)
    # The published d depends on these extra roundings; half-precision weights drown them out.
    coarse = dtype if t.dtype == t.working_dtype else t.working_dtype
    s = t.store(s, ((k.beta3 * s).rounded(coarse) + k.gamma * g).rounded(coarse), moves)
    t.add_to("a", q, moves)
    t.add_to("b", s.abs().sum().rounded(coarse), moves)


def _stats_dtype(t: Trace, k: Any) -> torch.dtype:
    dtype: torch.dtype = torch.bfloat16 if t.dtype == torch.float32 else t.state_dtype
    return k.stats_dtype or dtype
