"""Lowers a `Schedule` to the kernels that it calls for."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from stepfuse._language.values import Value, source_of

from .combine import combine
from .ir import Kernel, KernelOp, Sweep, apply, argument, load
from .schedule import Schedule
from .sweep import Sweeper
from .table import ARGUMENTS, Entry, Setting

_PROGRAM = apply(KernelOp.PROGRAM)


class Stage(NamedTuple):
    """A kernel, with a program for each region if it sweeps, and otherwise for each tensor."""

    kernel: Kernel
    touched: Mapping[tuple[Hashable, bool], Value]


def lower(schedule: Schedule, setting: Setting) -> Iterator[Stage]:
    for level in range(schedule.last + 1):
        totals, last = schedule.totals_of(level), level == schedule.last
        swept = [total for total in totals if schedule.is_divided(source_of(total))]
        stores = schedule.divided_stores if last else []
        if swept or stores:
            entry = Entry(schedule, setting, load(argument("owners") + _PROGRAM), sweeps=True)
            sweeper = Sweeper(entry)
            sweeper.sweep(swept, stores)
            sweep = Sweep(last, sweeper.running_sums, schedule.tiling.vectorised)
            yield Stage(Kernel("sweep", ARGUMENTS, entry.code.body(), sweep), entry.touched)
        if totals or (last and (schedule.shared_stores or schedule.trace.sums)):
            entry = Entry(schedule, setting, _PROGRAM, sweeps=False)
            combine(entry, level)
            yield Stage(Kernel("combine", ARGUMENTS, entry.code.body()), entry.touched)
