"""Writes the kernels that a `Schedule` calls for."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from stepfuse._drivers.passes import source_of
from stepfuse._language.domains import SCALAR, Domain
from stepfuse._language.values import Value

from .schedule import Schedule
from .table import Entry, Setting
from .tile import Tile
from .tiling import SPAN, TILE
from .triton.runtime import Threads

_ARGUMENTS = "(table, owners, scratch, ledger)"


class Stage(NamedTuple):
    """A kernel, with a program for each region if it ``sweeps``, and otherwise for each tensor."""

    source: str
    sweeps: bool
    threads: Threads
    touched: Mapping[tuple[Hashable, bool], Value]


def write_stages(schedule: Schedule, setting: Setting) -> list[Stage]:
    stages = []
    for level in range(schedule.last + 1):
        totals = schedule.totals_of(level)
        last = level == schedule.last
        swept = [total for total in totals if schedule.is_divided(source_of(total))]
        if swept or (last and schedule.divided_stores):
            stages.append(_sweep(schedule, setting, swept, last))
        if totals or (last and (schedule.shared_stores or schedule.trace.sums)):
            stages.append(_settle(schedule, setting, totals, last))
    return stages


def _sweep(schedule: Schedule, setting: Setting, totals: list[Value], last: bool) -> Stage:
    entry = Entry(schedule, setting, "tl.load(owners + tl.program_id(0))")
    code, tiling = entry.code, schedule.tiling
    at = {}  # this region's place along each tiled axis
    rest = code.let(f"tl.program_id(0) - {entry.field('first')}")
    for axis in sorted(tiling.tiled - {0}, reverse=True):
        at[axis], rest = (code.let(f"{rest} {op} {entry.regions(axis)}") for op in ("%", "//"))
    at[0] = rest

    def write_part(tile: Tile, total: Value, summand: str) -> None:
        first, *others = sorted(schedule.reduced_axes(total) & tiling.tiled)
        part, domain = at[first], schedule.domains[total]
        for axis in others:
            part = code.let(f"{part} * {entry.regions(axis)} + {at[axis]}")
        part = f"{part} * {entry.size(domain)}" if domain.axes else part
        pointer = code.let(f"{entry.scratch(total, True)} + {part}")
        tile.write(pointer, domain, tile.summed(total, summand))

    start = code.let(f"{at[0]} * {SPAN}")
    tiles = entry.ceiling(entry.length(0), tiling.blocks[0])
    running, stores = {}, schedule.divided_stores if last else []
    with code.loop(start, code.let(f"tl.minimum({start} + {SPAN}, {tiles})")) as counter:
        tile = Tile(entry, tiling.blocks, {**at, 0: counter})
        tile.fetch([*(store.new for store in stores), *map(source_of, totals)])
        for total in totals:
            if 0 in schedule.reduced_axes(total):
                shape = tile.shape(schedule.domains[source_of(total)])
                running[total] = code.accumulator(f"tl.full({shape}, 0, tl.float32)")
                code.do(f"{running[total]} += {tile.summand(total)}")
            else:
                write_part(tile, total, tile.summand(total))
        if stores:
            tile.store(stores)
    for total, summand in running.items():
        write_part(tile, total, summand)
    # Threads take fewer elements where each needs more registers, for state or running sums.
    warps = 8 if last or len(running) > 1 else 4
    # Unless it is given a limit, ptxas makes some of these spill to get down to 64 registers.
    threads = Threads(warps, None if last or tiling.vectorised else 128)
    return Stage(code.function(f"sweep{_ARGUMENTS}"), True, threads, entry.touched)


def _settle(schedule: Schedule, setting: Setting, totals: list[Value], last: bool) -> Stage:
    entry = Entry(schedule, setting, "tl.program_id(0)")
    code = entry.code
    swept = [total for total in totals if schedule.is_divided(source_of(total))]
    for total in swept:
        _add_parts(entry, total)
    code.do("tl.debug_barrier()")
    for total in totals:
        if total not in swept:
            _reduce_vector(entry, total)
            code.do("tl.debug_barrier()")
    if last:
        _record_sums(entry)
        # A store reads state of its own domain or a smaller one, so the largest go first.
        kinds = dict.fromkeys(schedule.domains[store.old] for store in schedule.shared_stores)
        for domain in sorted(kinds, key=lambda kind: -len(kind.axes)):
            with _walk(entry, domain, domain) as tile:
                tile.store([x for x in schedule.shared_stores if schedule.domains[x.old] == domain])
    return Stage(code.function(f"settle{_ARGUMENTS}"), False, Threads(8), entry.touched)


def _add_parts(entry: Entry, total: Value) -> None:
    schedule, domain = entry.schedule, entry.schedule.domains[total]
    axes = sorted(schedule.reduced_axes(total) & schedule.tiling.tiled)
    parts = entry.code.let(" * ".join(map(entry.regions, axes)))
    rows = 8 if domain.axes else TILE
    arguments = f"{entry.scratch(total, False)}, {parts}, {entry.size(domain)}"
    entry.code.do(f"add_parts({arguments}, {rows}, {TILE // rows})", f"{parts} > 1")


def _reduce_vector(entry: Entry, total: Value) -> None:
    """A reduction of what is itself reduced, such as the mean of the rows' means."""
    code, schedule = entry.code, entry.schedule
    source, kept = schedule.domains[source_of(total)], schedule.domains[total]
    outer: dict[int, str] = {}
    with _walk(entry, source, kept, outer) as tile:
        zeros = f"tl.full({tile.shape(source)}, 0, tl.float32)"
        running = code.accumulator(zeros)
        code.do(f"{running} = {zeros}")
        with _walk(entry, source, Domain(schedule.reduced_axes(total)), outer) as inner:
            code.do(f"{running} += {inner.summand(total)}")
        tile.write(entry.scratch(total, True), kept, tile.summed(total, running))


def _record_sums(entry: Entry) -> None:
    trace, names = entry.schedule.trace, entry.setting.sums
    with _walk(entry, SCALAR, SCALAR) as tile:
        for name, share in trace.sums.items():
            row = entry.code.let(f"ledger + {entry.field('index')} * {len(names)}")
            when = None if name == "nonfinite" else tile.condition(None)
            share64 = f"{tile.value(share)}.to(tl.float64)"
            tile.write(f"{row} + {names.index(name)}", SCALAR, share64, when)


@contextmanager
def _walk(
    entry: Entry, domain: Domain, along: Domain, at: dict[int, str] | None = None
) -> Iterator[Tile]:
    """Loop over the tiles of ``domain`` along some of its axes, whose counters join ``at``."""
    tiling, at = entry.schedule.tiling, {} if at is None else at
    blocks = [1 if axis in tiling.tiled else n for axis, n in enumerate(tiling.blocks)]
    if tiled := domain.axes & tiling.tiled:
        blocks[max(tiled)] = TILE // math.prod(blocks[axis] for axis in domain.axes)
    with ExitStack() as loops:
        for axis in sorted(along.axes & tiling.tiled):
            tiles = entry.ceiling(entry.length(axis), blocks[axis])
            at[axis] = loops.enter_context(entry.code.loop("0", tiles))
        yield Tile(entry, blocks, at)
