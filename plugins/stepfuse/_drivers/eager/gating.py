"""Turns conditional stores into plain arithmetic.

A select costs six times a multiplication on a CPU, and even a blend is one more pass over
memory. But most stores are linear in the old value, as in ``old * a - x * b``, and then the
condition folds into the scalars for nothing: a becomes 1 and b becomes 0.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from stepfuse._language.operations import Op
from stepfuse._language.trace import Store, Trace
from stepfuse._language.values import Operand, Value, in_order, is_scalar, is_scaled, pointwise

from .rewriting import Pair


def unconditional(trace: Trace, change: Value | None) -> tuple[list[Pair], dict[str, Value]]:
    """The trace's stores as (old, new) pairs that always apply, and its sums.

    A ``change`` stands in for the parameter's new value, as it is.
    """
    swaps: dict[Value, Value] = {}
    pairs = []
    for store in trace.stores:
        old, new, when = store
        if change is not None and old is trace.param:
            new = change
        elif when is not None:
            folded = _folded(new, old, when) if new.shape == trace.shape else None
            if folded is not None and folded is not old and _matters_only_if_stored(trace, store):
                swaps[new] = folded  # later maths reads this too, or both would be computed
            else:
                new = old.lerp(new, when) if folded is None else folded
        pairs.append((old, new))

    @cache
    def rebuilt(value: Value) -> Value:
        value = swaps.get(value, value)
        args = tuple(rebuilt(arg) if isinstance(arg, Value) else arg for arg in value.args)
        return replace(value, args=args)

    return (
        [(rebuilt(old), rebuilt(new)) for old, new in pairs],
        {name: rebuilt(share) for name, share in trace.sums.items()},
    )


def zeroed(value: Operand, when: Value | None) -> Value | None:
    """``value * when``, if that can be had without another pass.

    With no condition it accepts the same forms, so that the guard changes no healthy run's bits.
    """
    if not isinstance(value, Value):
        return None
    if value.op is Op.GRAD and when is None:
        return value
    if value.op is Op.ZERO_UNLESS and value.args[1] is when:
        return value
    if value.op in (Op.ADD, Op.SUB):
        left, right = (zeroed(term, when) for term in value.args)
        return None if left is None or right is None else pointwise(value.op, left, right)
    if value.op is Op.MUL and is_scalar(value.args[1]):
        return value if when is None else pointwise(Op.MUL, value.args[0], value.args[1] * when)
    return None


def _folded(new: Operand, old: Value, when: Value) -> Value | None:
    if new is old:
        return old
    if not isinstance(new, Value) or not new.args:
        return None
    head = _folded(new.args[0], old, when)
    if head is None:
        return None
    if new.op in (Op.ADD, Op.SUB):
        return pointwise(new.op, head, when * new.args[1])
    if new.op is Op.LERP:
        return pointwise(Op.LERP, head, new.args[1], when * new.args[2])
    if is_scaled(new):
        return pointwise(Op.MUL, head, (1 - when) + when * new.args[1])
    return None


def _matters_only_if_stored(trace: Trace, store: Store) -> bool:
    """Whether all that reads the new value is skipped whenever the store is."""
    if store.when is trace.healthy:
        return True
    effects = [(value, when) for _, value, when in (*trace.stores, *trace.shares)]
    others = [value for value, when in effects if when is not store.when]
    return store.new not in in_order(others + [when for _, when in effects if when is not None])
