"""The Triton form of each operation in `graph`, on one tile of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from stepfuse._drivers.passes import inputs, source_of
from stepfuse._language.domains import AVERAGED, REDUCTIONS, SQUARED, Domain
from stepfuse._language.trace import Store
from stepfuse._language.values import Operand, Value

from .table import Entry
from .tiling import power_of_two

_POINTWISE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lerp": "tl.where({3}, {0}, {1}) + {4} * ({1} - {0})",
    "abs": "tl.abs({})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, 0.0))",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "tl.rsqrt({})",
    "atan": "atan({}, 5)",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "gt": "({} > {}).to(tl.float32)",
    "lt": "({} < {}).to(tl.float32)",
}
_WIDENED = {
    torch.float32: "{}",
    torch.float16: "{}.to(tl.float32)",
    torch.bfloat16: "({}.to(tl.int32) << 16).to(tl.float32, bitcast=True)",
}
_NARROWED = {
    torch.float32: "{}",
    torch.float16: "{}.to(tl.float16)",
    torch.bfloat16: "nearest_bfloat16({})",
}
_OWN_LANES: Mapping[int, str] = {}


class Tile:
    """``blocks`` elements along each axis. ``at`` counts the tiles before it along tiled ones.

    A value has length 1 along the axes outside its domain, and a scalar has no axes. Offsets
    are 64-bit, as the table's entries are.
    """

    def __init__(self, entry: Entry, blocks: Sequence[int], at: Mapping[int, str]) -> None:
        self._entry, self._blocks, self._at = entry, blocks, at
        self._schedule, self._let = entry.schedule, entry.code.let
        self._known: dict[tuple[Value, int], str] = {}
        self._fetched: set[tuple[Value, int]] = set()

    def value(self, value: Operand, stride: int = 1) -> str:
        """Compute a value, at every ``stride``-th element if it has all of them."""
        if not isinstance(value, Value):
            return repr(float(value))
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
                    self.fetch(inputs(value), value.detail if value.op == "every" else stride)

    def summand(self, reduction: Value) -> str:
        """What a reduction adds up, and 0 outside the tensor."""
        source = source_of(reduction)
        x, mask = self.value(source), self._mask(self._schedule.domains[source])
        x = f"{x} * {x}" if reduction.op in SQUARED else x
        return self._let(f"tl.where({mask}, {x}, 0.0)" if mask else x)

    def summed(self, reduction: Value, summand: str) -> str:
        if not self._schedule.domains[reduction].axes:
            return f"tl.sum({summand})" if self._schedule.reduced_axes(reduction) else summand
        for axis in sorted(self._schedule.reduced_axes(reduction)):
            summand = f"tl.sum({summand}, {axis}, keep_dims=True)"
        return summand

    def shape(self, domain: Domain) -> tuple[int, ...]:
        if domain.stride == 1:
            return tuple(n if axis in domain.axes else 1 for axis, n in enumerate(self._blocks))
        run = max(self._schedule.tiling.tiled)
        lanes = power_of_two(-(-math.prod(self._blocks[run:]) // domain.stride))
        return (math.prod(self._blocks[:run]) * lanes,)

    def write(self, pointer: str, domain: Domain, value: str, when: str | None = None) -> None:
        place, mask = self._place(pointer, domain)
        self._entry.code.do(f"tl.store({place}, {value}, {mask})", when)

    def store(self, stores: Sequence[Store]) -> None:
        ready = [(store.old, self._stored(store), self.condition(store.when)) for store in stores]
        # Another thread may not have read the old value yet, as part of a sample, say.
        self._entry.code.do("tl.debug_barrier()")
        for old, new, when in ready:
            self.write(self._entry.pointer(old, True), self._schedule.domains[old], new, when)

    def condition(self, when: Value | None) -> str | None:
        when = self._schedule.trace.healthy if when is None else when
        return None if when is None else self._let(f"{self.value(when)} > 0")

    def _stored(self, store: Store) -> str:
        old, entry, new = store.old, self._entry, self.value(store.new)
        weights = old.op == "param" or self._schedule.trace.states[old.detail].stochastic
        if not (weights and entry.setting.stochastic and entry.dtype(old) == torch.bfloat16):
            return self._let(_NARROWED[entry.dtype(old)].format(new))
        # Copies of the weights share their noise, so that rounding does not drive them apart.
        key = self._let(f"{entry.field('key')} + {entry.field('index')} * 0x632BE5AB")
        noise = self._let(f"noise({self._offset(self._schedule.domains[old].axes)}, {key})")
        return self._let(f"dithered_bfloat16({new}, {noise})")

    def _formula(self, value: Value, stride: int) -> str:
        op = value.op
        if op == "number":
            return self._load(value)
        if op in REDUCTIONS:
            return self._reduction(value)
        if op in ("screen", "every"):
            return self.value(value.args[0], value.detail or stride)
        if not value.args:
            return _WIDENED[self._entry.dtype(value)].format(self._load(value, stride))
        args = [self.value(arg, stride) for arg in value.args]
        if op == "round":
            return _WIDENED[value.detail].format(_NARROWED[value.detail].format(*args))
        if op == "lerp":  # from the nearer end, as torch does
            near = self._let(f"{args[2]} < 0.5")
            args += [near, self._let(f"tl.where({near}, {args[2]}, {args[2]} - 1)")]
        return _POINTWISE[op].format(*args)

    def _load(self, value: Value, stride: int = 1) -> str:
        entry, domain = self._entry, self._schedule.domains[value]
        if value.op == "number":
            return entry.number(value.detail)
        pointer = entry.scratch(value, False) if value.args else entry.pointer(value, False)
        if stride > 1 and domain.axes:
            samples, mask = self._samples(stride)
            return self._let(f"tl.load({pointer} + {samples} * {stride}, {mask})")
        return self._let("tl.load({}, {})".format(*self._place(pointer, domain)))

    def _reduction(self, value: Value) -> str:
        schedule = self._schedule
        if value in schedule.totals:
            x = self._load(value)
        else:
            x = self.summed(value, self.summand(value))
        if value.op in AVERAGED and (axes := schedule.reduced_axes(value)):
            count = self._entry.size(Domain(axes, schedule.domains[source_of(value)].stride))
            x = f"{x} * {self._let(f'1 / {count}.to(tl.float32)')}"
        return f"tl.sqrt({x})" if value.op in SQUARED else x

    def _place(self, pointer: str, domain: Domain) -> tuple[str, str | None]:
        if not domain.axes:
            return pointer, None
        offset = (
            self._offset(domain.axes) if domain.stride == 1 else self._samples(domain.stride)[0]
        )
        return self._let(f"{pointer} + {offset}"), self._mask(domain)

    def _index(self, axis: int, lanes: str | None = None) -> str:
        along = ", ".join(":" if each == axis else "None" for each in range(len(self._blocks)))
        lanes = self._let(lanes or f"tl.arange(0, {self._blocks[axis]})[{along}]")
        return self._let(f"{self._start(axis)} + {lanes}") if axis in self._at else lanes

    def _start(self, axis: int) -> str:
        return self._let(f"{self._at[axis]} * {self._blocks[axis]}")

    def _offset(self, axes: Iterable[int], lanes: Mapping[int, str] = _OWN_LANES) -> str:
        first, *rest = sorted(axes)
        offset = self._index(first, lanes.get(first))
        for axis in rest:
            index = self._index(axis, lanes.get(axis))
            offset = self._let(f"{offset} * {self._entry.length(axis)} + {index}")
        return offset

    def _inside(self, axes: Iterable[int], lanes: Mapping[int, str] = _OWN_LANES) -> list[str]:
        return [
            self._let(f"{self._index(axis, lanes.get(axis))} < {self._entry.length(axis)}")
            for axis in sorted(axes)
        ]

    def _mask(self, domain: Domain) -> str | None:
        if domain.stride > 1:
            return self._samples(domain.stride)[1]
        return self._let(" & ".join(self._inside(domain.axes))) if domain.axes else None

    def _samples(self, stride: int) -> tuple[str, str]:
        """The numbers of the samples in this tile, as a vector, and their mask.

        From the last tiled axis on, a tile is one run of memory. Each run gets its share of lanes.
        """
        entry, blocks, run = self._entry, self._blocks, max(self._schedule.tiling.tiled)
        (count,) = self.shape(Domain(frozenset(), stride))
        lane, lanes = self._let(f"tl.arange(0, {count})"), {}
        for axis in range(run):
            count //= blocks[axis]
            lanes[axis] = f"{lane} // {count} % {blocks[axis]}"
        begin, length = self._start(run), entry.length(run)
        end = self._let(f"tl.minimum({begin} + {blocks[run]}, {length})")
        if run:
            before = self._let(f"{self._offset(range(run), lanes)} * {length}")
            begin, end = (self._let(f"{before} + {x}") for x in (begin, end))
        for axis in range(run + 1, len(blocks)):
            begin, end = (self._let(f"{x} * {entry.length(axis)}") for x in (begin, end))
        samples = self._let(f"{entry.ceiling(begin, stride)} + {self._let(f'{lane} % {count}')}")
        inside = [f"({samples} * {stride} < {end})", *self._inside(range(run), lanes)]
        return samples, self._let(" & ".join(inside))
