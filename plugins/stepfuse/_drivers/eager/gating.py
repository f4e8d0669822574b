"""Turns conditional stores into plain arithmetic, for the torch driver.

A select costs six times a multiplication on a CPU, and even a blend is one more pass over
memory. But most stores are linear in the old value, as in ``old * a - x * b``, and then the
condition folds into the scalars for nothing: a becomes 1 and b becomes 0.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from stepfuse._language.trace import Trace
from stepfuse._language.values import Operand, Value, is_scaled, pointwise


def _folded(new: Operand, old: Value, when: Value) -> Value | None:
    if new is old:
        return old
    if not isinstance(new, Value) or not new.args:
        return None
    head = _folded(new.args[0], old, when)
    if head is None:
        return None
    if new.op in ("add", "sub"):
        return pointwise(new.op, head, when * new.args[1])
    if new.op == "lerp":
        return pointwise("lerp", head, new.args[1], when * new.args[2])
    if is_scaled(new):
        return pointwise("mul", head, (1 - when) + when * new.args[1])
    return None


def unconditional(trace: Trace) -> tuple[list[tuple[Value, Value]], dict[str, Value]]:
    """The trace's stores as (old, new) pairs that always apply, and its sums."""
    swaps: dict[Value, Value] = {}
    stores = []
    for store in trace.stores:
        new = store.new
        if store.when is not None:
            large = new.shape == trace.shape
            folded = _folded(new, store.old, store.when) if large else None
            if folded is None:
                new = store.old.lerp(new, store.when)
            elif folded is not store.old:
                # Later maths reads the folded value too, or both would be computed.
                swaps[new] = folded
        stores.append((store.old, new))

    @cache
    def rebuilt(value: Value) -> Value:
        value = swaps.get(value, value)
        args = tuple(rebuilt(arg) if isinstance(arg, Value) else arg for arg in value.args)
        return replace(value, args=args)

    return (
        [(rebuilt(old), rebuilt(new)) for old, new in stores],
        {name: rebuilt(share) for name, share in trace.sums.items()},
    )
