"""Which of a tensor's elements each value of a rule ranges over.

Drivers that cut a tensor into tiles or shards need this. Shapes do not tell: a sample of the
elements may have the shape of a row.
"""

from __future__ import annotations

from typing import NamedTuple

from .operations import REDUCTIONS, Op
from .trace import StateSpec, Trace
from .values import Value, in_order, operands


class Domain(NamedTuple):
    """The axes along which a value varies. With a ``stride``, it is a sample of all of them."""

    axes: frozenset[int]
    stride: int = 1


SCALAR = Domain(frozenset())


def long_axes(trace: Trace) -> list[int]:
    """The axes longer than 1. A tensor of one element counts its first."""
    return [axis for axis, length in enumerate(trace.shape) if length > 1] or [0]


def whole_domain(trace: Trace) -> Domain:
    return Domain(frozenset(long_axes(trace)))


def state_domain(trace: Trace, spec: StateSpec) -> Domain:
    if spec.scalar:
        return SCALAR
    axes = (x for x in long_axes(trace) if spec.stride > 1 or spec.shape[x] == trace.shape[x])
    return Domain(frozenset(axes), spec.stride)


def domains(trace: Trace) -> dict[Value, Domain]:
    """The domain of each value that the rule needs, each after its operands."""
    whole = whole_domain(trace)
    found: dict[Value, Domain] = {}
    for value in in_order(trace.results()):
        given = [found[operand] for operand in operands(value)]
        if value.op is Op.STATE:
            found[value] = state_domain(trace, trace.states[value.detail])
        elif value.op is Op.AXIS_MEAN:
            found[value] = Domain(given[0].axes - {*value.detail})
        elif value.op is Op.CALL:
            found[value] = given[0]
        elif value.op is Op.NUMBER or value.op in REDUCTIONS:
            found[value] = SCALAR
        elif value.op is Op.SAMPLE:
            found[value] = Domain(whole.axes, value.detail)
        elif not given:
            found[value] = whole
        else:
            axes = frozenset().union(*(each.axes for each in given))
            found[value] = Domain(axes, max(each.stride for each in given))
    return found


def needs_whole_tensors(trace: Trace) -> bool:
    """Whether the rule has matrix algebra or supplied values, which cannot be cut into parts."""
    return any(value.op in (Op.CALL, Op.SUPPLIED) for value in in_order(trace.results()))
