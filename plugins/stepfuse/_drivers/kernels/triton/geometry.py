"""Tiles for a GPU: thousands of elements, with a program for each few."""

from __future__ import annotations

from stepfuse._drivers.kernels.tiling import Tiling, folded, power_of_two

_SPAN = 16
_LAST_BLOCK, _MIDDLE_BLOCK = 128, 32


class GpuGeometry:
    tile = 2048
    vector = 8  # bfloat16 elements in a 128-bit load
    alignment = 16
    narrow = False

    def tiling(self, lengths: tuple[int, ...], fold: int) -> Tiling:
        """Blocks come in few sizes, so that tensors of many shapes share a kernel."""
        extents = folded(lengths, fold)
        blocks: list[int] = []
        # Without vector loads each element needs registers for its own address.
        tiled, room = {0}, self.tile if extents[-1] % self.vector == 0 else self.tile // 2
        for axis in range(len(extents) - 1, 0, -1):
            if blocks:
                most, whole_up_to = _MIDDLE_BLOCK, 4 if fold == 1 else 0
            else:
                most, whole_up_to = _LAST_BLOCK, _LAST_BLOCK // 2 if fold == 1 else room
            block = max(4, power_of_two(extents[axis]))
            if block > min(whole_up_to, room):
                block = min(most, room)
                tiled.add(axis)
            blocks.append(block)
            room //= block
        cut = frozenset(tiled)
        return Tiling(self, lengths, fold, (room, *reversed(blocks)), cut, cut, (0,), _SPAN)
