"""Rewrites of a rule's graph that save passes over memory, and make it safe to run in place."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from stepfuse._language.operations import Op
from stepfuse._language.values import Value, in_order, operands

#: The parameter or a state, and what replaces it.
Pair: TypeAlias = tuple[Value, Value]


def simplified(roots: list[Value]) -> list[Value]:
    """Merge equal values, then fuse products into the sums that use them."""
    unique: dict[Any, Value] = {}

    @cache
    def merged(value: Value) -> Value:
        args = tuple(merged(arg) if isinstance(arg, Value) else arg for arg in value.args)
        return unique.setdefault((value.op, args, value.detail), replace(value, args=args))

    roots = [merged(root) for root in roots]
    values = in_order(roots)
    uses = Counter(roots + [arg for value in values for arg in operands(value)])
    uses.subtract(term for value in values if (term := _product_added(value)) is not None)

    @cache
    def fused(value: Value) -> Value:
        args = tuple(fused(arg) if isinstance(arg, Value) else arg for arg in value.args)
        # A product that something else needs is computed anyway.
        if (term := _product_added(value)) is not None and uses[term] == 0:
            op = Op.ADD_PRODUCT if value.op is Op.ADD else Op.SUB_PRODUCT
            return Value(op, (args[0], *fused(term).args), value.shape)
        return replace(value, args=args)

    return [fused(root) for root in roots]


def unshared(pairs: list[Pair], sums: list[Value]) -> tuple[list[Pair], list[Value]]:
    """Give each result memory of its own, in the shape that it will be stored in.

    Storing overwrites the inputs, and stochastic rounding overwrites the results.
    """
    taken, stores = set(sums), []
    for old, new in pairs:
        if new.shape != old.shape or all(x.args or x.op is Op.NUMBER for x in in_order([new])):
            new = Value(Op.COPY, (new, old), old.shape)  # numbers alone lack the batch's axis
        elif not new.args or new in taken:
            new = Value(Op.COPY, (new, new), old.shape)
        taken.add(new)
        stores.append((old, new))
    return stores, [Value(Op.COPY, (x, x), x.shape) if x.op is Op.STATE else x for x in sums]


def _product_added(value: Value) -> Value | None:
    term = value.args[1] if value.op in (Op.ADD, Op.SUB) else None
    return term if isinstance(term, Value) and term.op is Op.MUL else None
