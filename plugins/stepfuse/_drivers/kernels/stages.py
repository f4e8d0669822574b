"""Lowers a `Schedule` to the kernels that it calls for."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import NamedTuple

import torch

from stepfuse._language.domains import SCALAR, Domain
from stepfuse._language.trace import SKIPPED
from stepfuse._language.values import Value, source_of

from . import ir
from .ir import Expression, Kernel, KernelOp, apply, argument, load
from .schedule import Schedule
from .table import ARGUMENTS, Entry, Setting
from .tile import Tile
from .tiling import SPAN, TILE

_PROGRAM = apply(KernelOp.PROGRAM)


class Stage(NamedTuple):
    """A kernel, with a program for each region if it sweeps, and otherwise for each tensor."""

    kernel: Kernel
    touched: Mapping[tuple[Hashable, bool], Value]


def lower(schedule: Schedule, setting: Setting) -> list[Stage]:
    stages = []
    for level in range(schedule.last + 1):
        totals = schedule.totals_of(level)
        last = level == schedule.last
        swept = [total for total in totals if schedule.is_divided(source_of(total))]
        if swept or (last and schedule.divided_stores):
            stages.append(_sweep(schedule, setting, swept, last))
        if totals or (last and (schedule.shared_stores or schedule.trace.sums)):
            stages.append(_combine(schedule, setting, totals, last))
    return stages


def _sweep(schedule: Schedule, setting: Setting, totals: list[Value], last: bool) -> Stage:
    entry = Entry(schedule, setting, load(argument("owners") + _PROGRAM))
    code, tiling = entry.code, schedule.tiling
    at = {}  # this region's place along each tiled axis
    rest = code.let(_PROGRAM - entry.field("first"))
    for axis in sorted(tiling.tiled - {0}, reverse=True):
        at[axis], rest = code.let(rest % entry.regions(axis)), code.let(rest // entry.regions(axis))
    at[0] = rest

    def write_part(tile: Tile, total: Value, summand: Expression) -> None:
        first, *others = sorted(schedule.reduced_axes(total) & tiling.tiled)
        part, domain = at[first], schedule.domains[total]
        for axis in others:
            part = code.let(part * entry.regions(axis) + at[axis])
        part = part * entry.size(domain) if domain.axes else part
        pointer = code.let(entry.scratch(total, True) + part)
        tile.write(pointer, domain, tile.summed(total, summand))

    start = code.let(at[0] * SPAN)
    tiles = entry.ceiling(entry.length(0), tiling.blocks[0])
    running, stores = {}, schedule.divided_stores if last else []
    with code.loop(start, code.let(apply(KernelOp.LEAST, start + SPAN, tiles))) as counter:
        tile = Tile(entry, tiling.blocks, {**at, 0: counter})
        tile.fetch([*(store.new for store in stores), *map(source_of, totals)])
        for total in totals:
            if 0 in schedule.reduced_axes(total):
                running[total] = code.accumulator(tile.zeros(schedule.domains[source_of(total)]))
                code.do(ir.Accumulate(running[total], tile.summand(total)))
            else:
                write_part(tile, total, tile.summand(total))
        if stores:
            tile.store(stores)
    for total, summand in running.items():
        write_part(tile, total, summand)
    sweep = ir.Sweep(last, len(running), tiling.vectorised)
    return Stage(Kernel("sweep", ARGUMENTS, code.body(), sweep), entry.touched)


def _combine(schedule: Schedule, setting: Setting, totals: list[Value], last: bool) -> Stage:
    entry = Entry(schedule, setting, _PROGRAM)
    code = entry.code
    swept = [total for total in totals if schedule.is_divided(source_of(total))]
    for total in swept:
        _add_parts(entry, total)
    code.do(ir.Barrier())
    for total in totals:
        if total not in swept:
            _reduce_vector(entry, total)
            code.do(ir.Barrier())
    if last:
        _record_sums(entry)
        # A store reads state of its own domain or a smaller one, so the largest go first.
        kinds = dict.fromkeys(schedule.domains[store.old] for store in schedule.shared_stores)
        for domain in sorted(kinds, key=lambda kind: -len(kind.axes)):
            with _walk(entry, domain, domain) as tile:
                tile.store([x for x in schedule.shared_stores if schedule.domains[x.old] == domain])
    return Stage(Kernel("combine", ARGUMENTS, code.body()), entry.touched)


def _add_parts(entry: Entry, total: Value) -> None:
    schedule, domain = entry.schedule, entry.schedule.domains[total]
    axes = sorted(schedule.reduced_axes(total) & schedule.tiling.tiled)
    parts = entry.code.let(reduce(operator.mul, [*map(entry.regions, axes)]))
    rows = 8 if domain.axes else TILE
    address, size = entry.scratch(total, False), entry.size(domain)
    entry.code.do(ir.AddParts(address, parts, size, (rows, TILE // rows)), parts > 1)


def _reduce_vector(entry: Entry, total: Value) -> None:
    """A reduction of what is itself reduced, such as the mean of the rows' means."""
    code, schedule = entry.code, entry.schedule
    source, kept = schedule.domains[source_of(total)], schedule.domains[total]
    outer: dict[int, Expression] = {}
    with _walk(entry, source, kept, outer) as tile:
        running = code.accumulator(tile.zeros(source))
        code.do(ir.Assign(running, tile.zeros(source)))
        with _walk(entry, source, Domain(schedule.reduced_axes(total)), outer) as inner:
            code.do(ir.Accumulate(running, inner.summand(total)))
        tile.write(entry.scratch(total, True), kept, tile.summed(total, running))


def _record_sums(entry: Entry) -> None:
    trace, names = entry.schedule.trace, entry.setting.sums
    with _walk(entry, SCALAR, SCALAR) as tile:
        for name, share in trace.sums.items():
            row = entry.code.let(argument("ledger") + entry.field("index") * len(names))
            when = None if name == SKIPPED else tile.condition(trace.healthy)
            double = apply(KernelOp.CAST, tile.value(share), detail=torch.float64)
            tile.write(row + names.index(name), SCALAR, double, when)


@contextmanager
def _walk(
    entry: Entry, domain: Domain, along: Domain, at: dict[int, Expression] | None = None
) -> Iterator[Tile]:
    """Loop over the tiles of ``domain`` along some of its axes, whose counters join ``at``."""
    tiling, at = entry.schedule.tiling, {} if at is None else at
    blocks = [1 if axis in tiling.tiled else n for axis, n in enumerate(tiling.blocks)]
    if tiled := domain.axes & tiling.tiled:
        blocks[max(tiled)] = TILE // math.prod(blocks[axis] for axis in domain.axes)
    with ExitStack() as loops:
        for axis in sorted(along.axes & tiling.tiled):
            tiles = entry.ceiling(entry.length(axis), blocks[axis])
            at[axis] = loops.enter_context(entry.code.loop(0, tiles))
        yield Tile(entry, blocks, at)
