"""A generic Triton driver in miniature, to keep the rules runnable as kernels.

It writes a kernel from a rule's graph and knows no algorithm. One launch covers matrices of
mixed shapes through a table of pointers, with one program for each matrix. That program makes
one tiled pass for each depth of reduction, recomputing element-wise values instead of storing
them. It handles float32 matrices of at most ``COLUMNS`` columns.
"""

import importlib.util
from functools import cache

import torch

from stepfuse._engine.graph import Value
from stepfuse._engine.rewriting import in_order, operands

ROWS, COLUMNS = 16, 128

FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "tl.rsqrt({})",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
    "gt": "tl.where({} > {}, 1.0, 0.0)",
    "lt": "tl.where({} < {}, 1.0, 0.0)",
    "lerp": "{0} + {2} * ({1} - {0})",
    "screen": "tl.where({1} > 0, {0}, 0.0)",
}
# What to add up over the tiles, and what to make of the total.
REDUCTIONS = {
    "sum": ("{}", "{}"),
    "rough_sum": ("{}", "{}"),
    "mean": ("{}", "{} / {count}"),
    "axis_mean": ("{}", "{} / {count}"),
    "norm": ("{0} * {0}", "tl.sqrt({})"),
    "rms": ("{0} * {0}", "tl.sqrt({} / {count})"),
}
# By which axes a value has: the offsets, mask and count of its elements.
PLACES = {
    (True, True): ("row * n_columns + column", "(row < n_rows) & (column < n_columns)", "size"),
    (True, False): ("row", "row < n_rows", "n_rows"),
    (False, True): ("column", "column < n_columns", "n_columns"),
}


def axes(value):
    return tuple(length > 1 for length in value.shape)


def crosses_tiles(value):
    """A tile holds whole rows, so only a reduction over rows needs a pass of its own."""
    return value.op in REDUCTIONS and not (value.op == "axis_mean" and value.detail == 1)


@cache
def depth(value):
    return max(map(depth, operands(value)), default=0) + crosses_tiles(value)


class Kernel:
    def __init__(self, trace):
        ends = [
            x for store in trace.stores for x in (store.old, store.new, store.when) if x is not None
        ]
        values = in_order(ends)
        self._names = {value: f"v{at}" for at, value in enumerate(values)}
        leaves = [value for value in values if not value.args]
        self.tensors = list(dict.fromkeys(_slot(v) for v in leaves if v.op != "number"))
        self.numbers = list(dict.fromkeys(v.detail for v in leaves if v.op == "number"))
        self.passes = max(map(depth, values)) + 1
        self._lines = [
            f"entry = table + tl.program_id(0) * {len(self.tensors) + 2}",
            "n_rows, n_columns = tl.load(entry).to(tl.int32), tl.load(entry + 1).to(tl.int32)",
            "size = n_rows * n_columns",
            f"column = tl.arange(0, {COLUMNS})[None, :]",
            *(
                f"p{at} = tl.load(entry + {at + 2}).to(tl.pointer_type(tl.float32))"
                for at in range(len(self.tensors))
            ),
        ]
        self._known = set()
        for level in range(1, self.passes):
            self._reduce([v for v in values if crosses_tiles(v) and depth(v) == level])
        self._store(trace.stores)
        body = "\n".join(f"    {line}" for line in self._lines)
        self.source = (
            "import triton\nimport triton.language as tl\n\n"
            f"@triton.jit\ndef update(table, numbers):\n{body}\n"
        )

    def _reduce(self, totals):
        for total in totals:
            self._lines.append(f"sum_{self._names[total]} = tl.zeros((1, {COLUMNS}), tl.float32)")
        adding = [
            f"sum_{self._names[total]} += tl.sum({self._summand(total)}, 0)[None, :]"
            for total in totals
        ]
        self._pass([total.args[0] for total in totals], adding)
        for total in totals:
            name = self._names[total]
            whole = f"sum_{name}" if axes(total)[1] else f"tl.sum(sum_{name})"
            count = "n_rows" if total.op == "axis_mean" else PLACES[axes(total.args[0])][2]
            self._lines.append(f"{name} = {REDUCTIONS[total.op][1].format(whole, count=count)}")
            self._known.add(total)

    def _summand(self, total):
        source = total.args[0]
        mask = PLACES[axes(source)][1]
        if not axes(source)[0]:
            mask = f"({mask}) & (row == 0)"
        if not axes(source)[1]:
            mask = f"({mask}) & (column == 0)"
        return f"tl.where({mask}, {REDUCTIONS[total.op][0].format(self._names[source])}, 0.0)"

    def _store(self, stores):
        def writes(chosen):
            for store in chosen:
                offsets, mask, _ = PLACES[axes(store.old)]
                if store.when is not None:
                    mask = f"tl.where({mask}, {self._names[store.when]}, 0.0) > 0"
                pointer = f"p{self.tensors.index(_slot(store.old))}"
                yield f"tl.store({pointer} + {offsets}, {self._names[store.new]}, {mask})"

        def needs(chosen):
            return [x for store in chosen for x in (store.new, store.when) if x is not None]

        # Every tile reads the state that has no rows, so that is written after the last pass.
        tiled = [store for store in stores if axes(store.old)[0]]
        shared = [store for store in stores if not axes(store.old)[0]]
        self._pass(needs(tiled), ["tl.debug_barrier()", *writes(tiled)])
        self._lines += [*self._compute(needs(shared)), "tl.debug_barrier()"]
        self._lines += writes(shared)

    def _pass(self, needed, then):
        inside = [
            f"row = start + tl.arange(0, {ROWS})[:, None]",
            *self._compute(needed),
            *then,
            f"start += {ROWS}",
        ]
        self._lines += ["start = 0", "while start < n_rows:", *(f"    {x}" for x in inside)]

    def _compute(self, needed):
        lines, seen = [], set(self._known)

        def visit(value):
            if value not in seen:
                seen.add(value)
                for operand in operands(value):
                    visit(operand)
                lines.append(f"{self._names[value]} = {self._formula(value)}")

        for value in needed:
            visit(value)
        return lines

    def _formula(self, value):
        if value.op == "number":
            return f"tl.load(numbers + {self.numbers.index(value.detail)})"
        if not value.args:
            offsets, mask, _ = PLACES[axes(value)]
            return f"tl.load(p{self.tensors.index(_slot(value))} + {offsets}, {mask}, other=1.0)"
        if value.op == "axis_mean":
            return f"tl.sum({self._summand(value)}, 1)[:, None] / n_columns"
        args = (self._names[x] if isinstance(x, Value) else repr(float(x)) for x in value.args)
        return FORMULAS[value.op].format(*args)

    def load(self, path):
        """Triton reads a kernel's source from its file."""
        path.write_text(self.source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.update

    def launch(self, function, members, numbers):
        """``members`` maps "param", "grad" and each state key to a tensor, for each matrix."""
        rows = [[*m["param"].shape, *(m[key].data_ptr() for key in self.tensors)] for m in members]
        coefficients = torch.tensor([float(numbers[name]) for name in self.numbers])
        function[(len(members),)](torch.tensor(rows), coefficients)


def _slot(value):
    return value.detail or value.op
