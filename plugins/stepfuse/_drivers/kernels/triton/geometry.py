"""Tiles for a GPU: a thousand elements, and a program for a few dozen. Tuned on an H100."""

from __future__ import annotations

from stepfuse._drivers.kernels.tiling import Tiling, power_of_two

_SPAN = 32
_LAST_BLOCK, _MIDDLE_BLOCK = 128, 32
_FOLD = 64


class GpuGeometry:
    tile = 1024
    vector = 8  # bfloat16 elements in a 128-bit load
    alignment = 16
    narrow = False

    def tiling(self, lengths: tuple[int, ...], fold: int) -> Tiling:
        """Blocks come in few sizes, so that tensors of many shapes share a kernel."""
        if fold > 1:
            return self._convolution(lengths, _FOLD if lengths[1] % _FOLD == 0 else fold)
        blocks: list[int] = []
        # Without vector loads each element needs registers for its own address.
        tiled, room = {0}, self.tile if lengths[-1] % self.vector == 0 else self.tile // 2
        for axis in range(len(lengths) - 1, 0, -1):
            if blocks:
                most, whole_up_to = _MIDDLE_BLOCK, 4
            else:
                most, whole_up_to = _LAST_BLOCK, _LAST_BLOCK // 2
            block = max(4, power_of_two(lengths[axis]))
            if block > min(whole_up_to, room):
                block = min(most, room)
                tiled.add(axis)
            blocks.append(block)
            room //= block
        cut = frozenset(tiled)
        return Tiling(self, lengths, fold, (room, *reversed(blocks)), cut, cut, (0,), _SPAN)

    def _convolution(self, lengths: tuple[int, ...], fold: int) -> Tiling:
        """A tile is ``fold`` wide, and moves along its rows by whole folded periods.

        So no lane is idle, and each stays at one place in the convolution's window.
        """
        blocks, cut = (self.tile // fold, 1, fold), frozenset({0, 2})
        return Tiling(self, lengths, fold, blocks, frozenset({0, 1, 2}), cut, (1,), 1)
