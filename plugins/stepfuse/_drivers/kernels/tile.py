"""Lowers each operation of a rule, on one tile of a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import torch

from stepfuse._drivers.passes import inputs
from stepfuse._language.domains import Domain
from stepfuse._language.operations import AVERAGED, REDUCTIONS, SQUARED, Op
from stepfuse._language.trace import Store
from stepfuse._language.values import Operand, Value, source_of

from .ir import Barrier, Expression, KernelOp, Write, apply, expression, load
from .table import Entry
from .tiling import power_of_two

_OWN_LANES: Mapping[int, Expression] = {}


def _decoded(x: Expression, dtype: torch.dtype) -> Expression:
    return x if dtype == torch.float32 else apply(KernelOp.DECODE, x, detail=dtype)


def _encoded(x: Expression, dtype: torch.dtype) -> Expression:
    return x if dtype == torch.float32 else apply(KernelOp.ENCODE, x, detail=dtype)


class Tile:
    """``blocks`` elements along each axis. ``at`` counts the tiles before it along tiled ones.

    A value has length 1 along the axes outside its domain, and a scalar has no axes. Offsets
    are 64-bit, as the table's entries are.
    """

    def __init__(self, entry: Entry, blocks: Sequence[int], at: Mapping[int, Expression]) -> None:
        self._entry, self._blocks, self._at = entry, blocks, at
        self._schedule, self._let = entry.schedule, entry.code.let
        self._known: dict[tuple[Value, int], Expression] = {}
        self._fetched: set[tuple[Value, int]] = set()

    def value(self, value: Operand, stride: int = 1) -> Expression:
        """Compute a value, at every ``stride``-th element if it has all of them."""
        if not isinstance(value, Value):
            return expression(float(value))
        if (value, stride) not in self._known:
            self._known[value, stride] = self._let(self._formula(value, stride))
        return self._known[value, stride]

    def fetch(self, values: Iterable[Operand], stride: int = 1) -> None:
        """Issue every load that ``values`` need, so that the waits for memory overlap."""
        for value in values:
            if isinstance(value, Value) and (value, stride) not in self._fetched:
                self._fetched.add((value, stride))
                if not value.args or value in self._schedule.totals:
                    self._load(value, stride)
                else:
                    self.fetch(inputs(value), value.detail if value.op is Op.SAMPLE else stride)

    def summand(self, reduction: Value) -> Expression:
        """What a reduction adds up, and 0 outside the tensor."""
        source = source_of(reduction)
        x, mask = self.value(source), self._mask(self._schedule.domains[source])
        x = x * x if reduction.op in SQUARED else x
        return self._let(x if mask is None else apply(KernelOp.SELECT, mask, x, 0.0))

    def summed(self, reduction: Value, summand: Expression) -> Expression:
        axes = self._schedule.reduced_axes(reduction)
        if not self._schedule.domains[reduction].axes:
            return apply(KernelOp.SUM, summand) if axes else summand
        for axis in sorted(axes):
            summand = apply(KernelOp.AXIS_SUM, summand, detail=axis)
        return summand

    def zeros(self, domain: Domain) -> Expression:
        return apply(KernelOp.ZEROS, detail=self._shape(domain))

    def write(
        self, pointer: Expression, domain: Domain, value: Expression, when: Expression | None = None
    ) -> None:
        address, mask = self._place(pointer, domain)
        self._entry.code.do(Write(address, value, mask), when)

    def store(self, stores: Sequence[Store]) -> None:
        ready = [(store.old, self._stored(store), self.condition(store.when)) for store in stores]
        # Another thread may not have read the old value yet, as part of a sample, say.
        self._entry.code.do(Barrier())
        for old, new, when in ready:
            self.write(self._entry.pointer(old, True), self._schedule.domains[old], new, when)

    def condition(self, when: Value | None) -> Expression | None:
        return None if when is None else self._let(self.value(when) > 0)

    def _stored(self, store: Store) -> Expression:
        entry, new = self._entry, self.value(store.new)
        encoding = entry.encoding(store.old)
        if not encoding.dithered:
            return self._let(_encoded(new, encoding.dtype))
        # Copies of the weights share their noise, so that rounding does not drive them apart.
        key = self._let(entry.field("key") + entry.field("index") * 0x632BE5AB)
        offset = self._offset(self._schedule.domains[store.old].axes)
        return self._let(apply(KernelOp.DITHER, new, self._let(apply(KernelOp.NOISE, offset, key))))

    def _formula(self, value: Value, stride: int) -> Expression:
        op = value.op
        if op is Op.NUMBER:
            return self._load(value)
        if op in REDUCTIONS:
            return self._reduction(value)
        if op in (Op.ZERO_UNLESS, Op.SAMPLE):
            return self.value(value.args[0], value.detail or stride)
        if not value.args:
            return _decoded(self._load(value, stride), self._entry.encoding(value).dtype)
        args = [self.value(arg, stride) for arg in value.args]
        if op is Op.ROUND:
            return _decoded(_encoded(args[0], value.detail), value.detail)
        if op is Op.LERP:  # from the nearer end, as torch does
            start, end, weight = args
            near = self._let(weight < 0.5)
            weight = self._let(apply(KernelOp.SELECT, near, weight, weight - 1))
            return apply(KernelOp.SELECT, near, start, end) + weight * (end - start)
        return apply(op, *args)

    def _load(self, value: Value, stride: int = 1) -> Expression:
        entry, domain = self._entry, self._schedule.domains[value]
        if value.op is Op.NUMBER:
            return entry.number(value.detail)
        pointer = entry.scratch(value, False) if value.args else entry.pointer(value, False)
        if stride > 1 and domain.axes:
            samples, mask = self._samples(stride)
            return self._let(load(pointer + samples * stride, mask))
        return self._let(load(*self._place(pointer, domain)))

    def _reduction(self, value: Value) -> Expression:
        schedule = self._schedule
        if value in schedule.totals:
            x = self._load(value)
        else:
            x = self.summed(value, self.summand(value))
        if value.op in AVERAGED and (axes := schedule.reduced_axes(value)):
            count = self._entry.size(Domain(axes, schedule.domains[source_of(value)].stride))
            x = x * self._let(1 / apply(KernelOp.CAST, count, detail=torch.float32))
        return apply(Op.SQRT, x) if value.op in SQUARED else x

    def _shape(self, domain: Domain) -> tuple[int, ...]:
        if domain.stride == 1:
            return tuple(n if axis in domain.axes else 1 for axis, n in enumerate(self._blocks))
        run = max(self._schedule.tiling.tiled)
        lanes = power_of_two(-(-math.prod(self._blocks[run:]) // domain.stride))
        return (math.prod(self._blocks[:run]) * lanes,)

    def _place(self, pointer: Expression, domain: Domain) -> tuple[Expression, Expression | None]:
        if not domain.axes:
            return pointer, None
        offset = (
            self._offset(domain.axes) if domain.stride == 1 else self._samples(domain.stride)[0]
        )
        return self._let(pointer + offset), self._mask(domain)

    def _index(self, axis: int, lanes: Expression | None = None) -> Expression:
        if lanes is None:
            vector = apply(KernelOp.LANES, detail=self._blocks[axis])
            lanes = apply(KernelOp.ALONG, vector, detail=(axis, len(self._blocks)))
        lanes = self._let(lanes)
        return self._let(self._start(axis) + lanes) if axis in self._at else lanes

    def _start(self, axis: int) -> Expression:
        return self._let(self._at[axis] * self._blocks[axis])

    def _offset(
        self, axes: Iterable[int], lanes: Mapping[int, Expression] = _OWN_LANES
    ) -> Expression:
        first, *rest = sorted(axes)
        offset = self._index(first, lanes.get(first))
        for axis in rest:
            index = self._index(axis, lanes.get(axis))
            offset = self._let(offset * self._entry.length(axis) + index)
        return offset

    def _inside(
        self, axes: Iterable[int], lanes: Mapping[int, Expression] = _OWN_LANES
    ) -> list[Expression]:
        return [
            self._let(self._index(axis, lanes.get(axis)) < self._entry.length(axis))
            for axis in sorted(axes)
        ]

    def _mask(self, domain: Domain) -> Expression | None:
        if domain.stride > 1:
            return self._samples(domain.stride)[1]
        return self._let(reduce(operator.and_, self._inside(domain.axes))) if domain.axes else None

    def _samples(self, stride: int) -> tuple[Expression, Expression]:
        """The numbers of the samples in this tile, as a vector, and their mask.

        From the last tiled axis on, a tile is one run of memory. Each run gets its share of lanes.
        """
        entry, blocks, run = self._entry, self._blocks, max(self._schedule.tiling.tiled)
        (count,) = self._shape(Domain(frozenset(), stride))
        lane, lanes = self._let(apply(KernelOp.LANES, detail=count)), {}
        for axis in range(run):
            count //= blocks[axis]
            lanes[axis] = lane // count % blocks[axis]
        begin, length = self._start(run), entry.length(run)
        end = self._let(apply(KernelOp.LEAST, begin + blocks[run], length))
        if run:
            before = self._let(self._offset(range(run), lanes) * length)
            begin, end = (self._let(before + x) for x in (begin, end))
        for axis in range(run + 1, len(blocks)):
            begin, end = (self._let(x * entry.length(axis)) for x in (begin, end))
        samples = self._let(entry.ceiling(begin, stride) + self._let(lane % count))
        inside = [samples * stride < end, *self._inside(range(run), lanes)]
        return samples, self._let(reduce(operator.and_, inside))
