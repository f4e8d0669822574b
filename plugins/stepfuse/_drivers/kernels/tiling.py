"""How a tensor is cut up: a program walks one *region*, a *tile* at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from stepfuse._language.domains import Domain, domains, long_axes
from stepfuse._language.trace import Trace
from stepfuse._language.values import Value

TILE = 2048  # elements
SPAN = 16  # tiles in a region, along the first axis
VECTOR = 8  # bfloat16 elements in a 128-bit load
_LAST_BLOCK, _MIDDLE_BLOCK = 128, 32


class Tiling(NamedTuple):
    """A tensor's axes, with neighbours merged wherever the rule treats them alike.

    A tile has ``blocks[axis]`` elements along each. It holds the whole of an axis that is not
    in ``tiled``, so a reduction along that one needs no other program.
    """

    lengths: tuple[int, ...]
    blocks: tuple[int, ...]
    tiled: frozenset[int]

    @property
    def vectorised(self) -> bool:
        return self.lengths[-1] % VECTOR == 0

    def reach(self, axis: int) -> int:
        """A region's length along an axis."""
        return self.blocks[axis] * (SPAN if axis == 0 else 1)

    def regions(self, axes: Iterable[int]) -> int:
        return math.prod(-(-self.lengths[axis] // self.reach(axis)) for axis in axes)

    def size(self, domain: Domain) -> int:
        return -(-math.prod(self.lengths[axis] for axis in domain.axes) // domain.stride)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def tile(trace: Trace) -> tuple[Tiling, dict[Value, Domain]]:
    """The tiling, and each value's domain in terms of its axes."""
    found = domains(trace)
    kinds = {domain.axes for domain in found.values()}
    lengths: list[int] = []
    merged: dict[int, int] = {}
    before = None
    for axis in long_axes(trace):
        role = [axis in kind for kind in kinds]
        if role != before:
            lengths.append(1)
        lengths[-1] *= trace.shape[axis]
        merged[axis], before = len(lengths) - 1, role

    # Blocks come in few sizes, so that tensors of many shapes share a kernel.
    blocks: list[int] = []
    # Without vector loads each element needs registers for its own address.
    tiled, room = {0}, TILE if lengths[-1] % VECTOR == 0 else TILE // 2
    for axis in range(len(lengths) - 1, 0, -1):
        most, whole_up_to = (_MIDDLE_BLOCK, 4) if blocks else (_LAST_BLOCK, _LAST_BLOCK // 2)
        block = max(4, power_of_two(lengths[axis]))
        if block > min(whole_up_to, room):
            block = min(most, room)
            tiled.add(axis)
        blocks.append(block)
        room //= block
    tiling = Tiling(tuple(lengths), (room, *reversed(blocks)), frozenset(tiled))
    return tiling, {
        value: Domain(frozenset(merged[axis] for axis in domain.axes), domain.stride)
        for value, domain in found.items()
    }
