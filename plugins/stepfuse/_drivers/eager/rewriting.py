"""Rewrites of a rule's graph that save the torch driver passes over memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from stepfuse._language.values import Value, pointwise


def operands(value: Value) -> list[Value]:
    return [arg for arg in value.args if isinstance(arg, Value)]


def in_order(roots: Iterable[Value]) -> list[Value]:
    """Everything that ``roots`` need, each value after its operands."""
    seen: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in seen:
            # The first operand comes last, as it is the one that gets overwritten.
            for operand in reversed(operands(value)):
                visit(operand)
            seen[value] = None

    for root in roots:
        visit(root)
    return list(seen)


def increment(new: Value, old: Value) -> Value | None:
    """``new - old``, if ``new`` is written as ``old`` plus and minus some terms."""
    if new.op not in ("add", "sub"):
        return None
    head, term = new.args
    if head is old and isinstance(term, Value):
        return term if new.op == "add" else term * -1.0
    rest = increment(head, old) if isinstance(head, Value) else None
    return None if rest is None else pointwise(new.op, rest, term)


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
            return Value(f"{value.op}_product", (args[0], *fused(term).args), value.shape)
        return replace(value, args=args)

    return [fused(root) for root in roots]


def _product_added(value: Value) -> Value | None:
    term = value.args[1] if value.op in ("add", "sub") else None
    return term if isinstance(term, Value) and term.op == "mul" else None
