"""Where a tile's elements lie in each value's memory, and which of them are inside the tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce

from stepfuse._language.blocking import BLOCK
from stepfuse._language.domains import Domain

from .ir import Blocking, Expression, KernelOp, apply, lanes_along, least
from .table import Entry
from .tiling import power_of_two

_OWN_LANES: Mapping[int, Expression] = {}


class Places:
    """``blocks`` elements along each axis. ``at`` counts the tiles before it along some.

    It is ``full`` if it is known to end inside the tensor. A value has length 1 along the axes
    outside its domain, and a scalar has no axes. Offsets are 64-bit, as the table's entries are.
    """

    def __init__(
        self, entry: Entry, blocks: Sequence[int], at: Mapping[int, Expression], full: bool = False
    ) -> None:
        self.entry, self.blocks, self._at, self._full = entry, blocks, at, full
        self._let, self._tiling = entry.code.let, entry.schedule.tiling

    def shape(self, domain: Domain) -> tuple[int, ...]:
        if domain.stride == 1:
            return tuple(n if axis in domain.axes else 1 for axis, n in enumerate(self.blocks))
        run = max(self._tiling.tiled)
        lanes = power_of_two(-(-math.prod(self.blocks[run:]) // domain.stride))
        return (math.prod(self.blocks[:run]) * lanes,)

    def of(self, pointer: Expression, domain: Domain) -> tuple[Expression, Expression | None]:
        """The addresses of a value's elements in this tile, and their mask."""
        if not domain.axes:
            return pointer, None
        offset = self.offset(domain.axes) if domain.stride == 1 else self.samples(domain.stride)[0]
        return self._let(pointer + offset), self.mask(domain)

    def of_samples(
        self, pointer: Expression, domain: Domain, stride: int
    ) -> tuple[Expression, Expression | None]:
        """As `of`, for what the value is at every ``stride``-th element of the tensor."""
        samples, mask = self.samples(stride)
        rest, rank = samples * stride, len(self.blocks)
        if len(domain.axes) == rank:
            return pointer + rest, mask
        for axis in range(rank - 1, min(domain.axes) - 1, -1):
            if axis in domain.axes:
                inner = Domain(frozenset(x for x in domain.axes if x > axis))
                pointer += rest % self.entry.length(axis) * self.entry.size(inner)
            rest = self._let(rest // self.entry.length(axis))
        return pointer, mask

    @property
    def blocking(self) -> Blocking:
        return Blocking(tuple(self.blocks), min(BLOCK, self.blocks[-1]))

    def of_scales(self, pointer: Expression) -> tuple[Expression, Expression | None]:
        """As `of`, for the scale of each block. Blocks start afresh along the last axis."""
        entry, width, last = self.entry, self.blocking.width, len(self.blocks) - 1
        offset = lanes = self._let(lanes_along(last, self.blocking.blocks[:-1]))
        if last in self._at:
            offset = self._let(self._let(self._start(last) // BLOCK) + lanes)
        if last:
            in_run = entry.ceiling(entry.extent(last), BLOCK)
            offset = self._let(self._let(self.offset(range(last)) * in_run) + offset)
        # A lone block of a narrow tile begins inside the tensor.
        narrow = self._tiling.geometry.narrow
        inside = [] if narrow else self._inside(range(last + 1), {last: lanes * width})
        return self._let(pointer + offset), self._let(
            reduce(operator.and_, inside)
        ) if inside else None

    def of_sampled_scales(
        self, pointer: Expression, stride: int
    ) -> tuple[Expression, Expression | None]:
        """As `of_samples`, for the scale of the block that each sample is in."""
        samples, mask = self.samples(stride)
        place = self._let(samples * stride)
        if self._tiling.has_whole_blocks:
            return pointer + place // BLOCK, mask
        run = self.entry.length(len(self.blocks) - 1)
        return pointer + (
            place // run * self.entry.ceiling(run, BLOCK) + place % run // BLOCK
        ), mask

    def offset(
        self, axes: Collection[int], lanes: Mapping[int, Expression] = _OWN_LANES
    ) -> Expression:
        entry, offset = self.entry, None
        for axis in sorted(axes):
            index, length = self.index(axis, lanes.get(axis)), entry.extent(axis)
            if axis == 2 and entry.fold > 1 and 1 not in axes:
                length = entry.length(axis)
                index = self._let(index % length)
            offset = index if offset is None else self._let(self._let(offset * length) + index)
        assert offset is not None
        return offset

    def index(self, axis: int, lanes: Expression | None = None) -> Expression:
        lanes = self._let(lanes_along(axis, self.blocks) if lanes is None else lanes)
        return self._let(self._start(axis) + lanes) if axis in self._at else lanes

    def mask(self, domain: Domain) -> Expression | None:
        if domain.stride > 1:
            return self.samples(domain.stride)[1]
        inside = [] if self._full else self._inside(domain.axes)
        return self._let(reduce(operator.and_, inside)) if inside else None

    def samples(self, stride: int) -> tuple[Expression, Expression | None]:
        """The numbers of the samples in this tile, as a vector, and their mask.

        From the last tiled axis on, a tile is one run of memory. Each run gets its share of lanes.
        """
        entry, blocks, run = self.entry, self.blocks, max(self._tiling.tiled)
        (count,) = self.shape(Domain(frozenset(), stride))
        lane, lanes = self._let(apply(KernelOp.LANES, detail=count)), {}
        for axis in range(run):
            count //= blocks[axis]
            lanes[axis] = lane // count % blocks[axis]
        begin, length = self._start(run), entry.extent(run)
        end = self._let(least(begin + blocks[run], length))
        if run:
            before = self._let(self.offset(range(run), lanes) * length)
            begin, end = (self._let(before + x) for x in (begin, end))
        for axis in range(run + 1, len(blocks)):
            begin, end = (self._let(x * entry.extent(axis)) for x in (begin, end))
        samples = self._let(entry.ceiling(begin, stride) + self._let(lane % count))
        inside = [samples * stride < end, *self._inside(range(run), lanes)]
        return samples, self._let(reduce(operator.and_, inside))

    def _start(self, axis: int) -> Expression:
        return self._let(self._at[axis] * self.blocks[axis])

    def _inside(
        self, axes: Iterable[int], lanes: Mapping[int, Expression] = _OWN_LANES
    ) -> list[Expression]:
        return [
            self._let(self.index(axis, lanes.get(axis)) < self.entry.extent(axis))
            for axis in sorted(axes)
            if self.blocks[axis] > 1
        ]


class SamplePlaces(Places):
    """A tile of samples alone, from number ``first`` on. It is full unless it has an ``end``."""

    def __init__(self, entry: Entry, first: Expression, end: Expression | None) -> None:
        super().__init__(entry, entry.schedule.tiling.blocks, {})
        self._first, self._end = first, end

    def samples(self, stride: int) -> tuple[Expression, Expression | None]:
        lanes = self._let(apply(KernelOp.LANES, detail=self._tiling.geometry.tile))
        samples = self._let(self._first + lanes)
        return samples, None if self._end is None else self._let(samples < self._end)
