"""The kernels for a rule on one shape, and that shape's part of their table."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch

from stepfuse._drivers.eager.driver import trace_rule
from stepfuse._drivers.tasks import Task
from stepfuse._language.domains import has_matrix_algebra
from stepfuse._language.values import Shape

from .schedule import Schedule
from .stages import write_stages
from .table import ELEMENT_TYPES, Setting


class Plan:
    def __init__(self, schedule: Schedule, setting: Setting) -> None:
        tiling = schedule.tiling
        self.trace, self.schedule, self.tiling = schedule.trace, schedule, tiling
        self.stages = write_stages(schedule, setting)
        #: Plans with the same source share their launches.
        self.source = "\n".join(stage.source for stage in self.stages)
        self.dithers = setting.stochastic and self.trace.dtype == torch.bfloat16
        self.regions = tiling.regions(tiling.tiled)
        sizes = [schedule.parts(x) * tiling.size(schedule.domains[x]) for x in schedule.totals]
        *self.total_offsets, self.scratch = accumulate(sizes, initial=0)


def plan_for(task: Task, shape: Shape, sums: Sequence[str]) -> Plan | None:
    """The plan for a task like this one on ``shape``, unless its rule is left to torch."""
    trace = trace_rule(task, shape, task.slot.param.dtype)
    dtypes = {trace.dtype, task.grad.dtype, *(spec.dtype for spec in trace.states.values())}
    if has_matrix_algebra(trace) or not dtypes <= ELEMENT_TYPES.keys():
        return None
    numbers = tuple(task.coefficients.numbers)
    setting = Setting(task.grad.dtype, task.variant.stochastic, numbers, tuple(sums))
    return Plan(Schedule(trace), setting)
