"""The kernels for a rule on one shape, and that shape's part of their table."""

from __future__ import annotations

from itertools import accumulate

import torch

from stepfuse._drivers import sums
from stepfuse._drivers.tasks import Task
from stepfuse._language.domains import needs_whole_tensors
from stepfuse._language.values import Shape
from stepfuse._state.storage import encoding_of

from .schedule import Schedule
from .stages import lower
from .table import Setting
from .target import Target

_DTYPES = {torch.float32, torch.float16, torch.bfloat16}


class Plan:
    def __init__(self, target: Target, schedule: Schedule, setting: Setting) -> None:
        trace, tiling = schedule.trace, schedule.tiling
        self.trace, self.schedule, self.tiling = trace, schedule, tiling
        self.stages = lower(schedule, setting)
        #: One for each stage. Plans with the same ones share their launches.
        self.executables = tuple(target.build(stage.kernel) for stage in self.stages)
        encodings = (encoding_of(trace, x.old, setting.stochastic_rounding) for x in trace.stores)
        self.dithers = any(encoding.dithered for encoding in encodings)
        self.regions = tiling.regions(tiling.tiled)
        sizes = [schedule.parts(x) * tiling.size(schedule.domains[x]) for x in schedule.totals]
        *self.total_offsets, self.scratch = accumulate(sizes, initial=0)


def plan_for(target: Target, task: Task, shape: Shape) -> Plan | None:
    """The plan for a task like this one on ``shape``, unless its rule is left to torch."""
    rule = task.variant.rule
    trace = rule.trace(shape, task.slot.param.dtype)
    dtypes = {trace.dtype, task.grad.dtype, *(spec.dtype for spec in trace.states.values())}
    if needs_whole_tensors(trace) or not dtypes <= _DTYPES:
        return None
    stochastic = task.variant.stochastic_rounding
    setting = Setting(task.grad.dtype, stochastic, rule.numbers, sums.columns(rule.sums))
    return Plan(target, Schedule(trace), setting)
