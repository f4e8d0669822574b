"""Which of a tensor's elements each value of a rule ranges over.

Drivers that cut a tensor into tiles or shards need this. Shapes do not tell: a sample of the
elements may have the shape of a row.
"""

from __future__ import annotations

from typing import NamedTuple

from stepfuse._drivers.eager.rewriting import in_order, operands

from .trace import StateSpec, Trace
from .values import Value

REDUCTIONS = frozenset({"sum", "rough_sum", "norm", "rms", "mean", "axis_mean"})
# Those that add up squares and take the root, and those that divide by the count.
SQUARED, AVERAGED = ("norm", "rms"), ("mean", "axis_mean", "rms")


class Domain(NamedTuple):
    """The axes along which a value varies. With a ``stride``, it is a sample of all of them."""

    axes: frozenset[int]
    stride: int = 1


SCALAR = Domain(frozenset())


def long_axes(trace: Trace) -> list[int]:
    """The axes longer than 1. A tensor of one element counts its first."""
    return [axis for axis, length in enumerate(trace.shape) if length > 1] or [0]


def state_domain(trace: Trace, spec: StateSpec) -> Domain:
    if spec.scalar:
        return SCALAR
    axes = (x for x in long_axes(trace) if spec.stride > 1 or spec.shape[x] == trace.shape[x])
    return Domain(frozenset(axes), spec.stride)


def domains(trace: Trace) -> dict[Value, Domain]:
    """The domain of each value that the rule needs, each after its operands."""
    roots = [x for store in trace.stores for x in (store.old, store.new, store.when)]
    roots += [*trace.sums.values(), trace.healthy]
    whole = frozenset(long_axes(trace))
    found: dict[Value, Domain] = {}
    for value in in_order(root for root in roots if root is not None):
        given = [found[operand] for operand in operands(value)]
        if value.op == "state":
            found[value] = state_domain(trace, trace.states[value.detail])
        elif value.op == "axis_mean":
            found[value] = Domain(given[0].axes - {value.detail})
        elif value.op == "number" or value.op in REDUCTIONS:
            found[value] = SCALAR
        elif value.op == "every":
            found[value] = Domain(whole, value.detail)
        elif not given:
            found[value] = Domain(whole)
        else:
            axes = frozenset().union(*(each.axes for each in given))
            found[value] = Domain(axes, max(each.stride for each in given))
    return found


def has_matrix_algebra(trace: Trace) -> bool:
    return any(value.op == "call" for value in domains(trace))
