"""The threads of several programs, which run side by side: their registers and shared memory."""

import numpy as np

WARP = 32
_UNSET = 0x7F7F7F7F7F7F7F7F  # what a register holds before it is written


def unsigned(size):
    """Return the unsigned type of ``size`` bytes."""
    return np.dtype(f"u{size}")


class Threads:
    def __init__(self, kernel, programs, arguments, memory):
        self.kernel, self.memory = kernel, memory
        # Triton adds pointers to scratch memory of its own, which our kernels do not use.
        self.arguments = dict(zip(kernel.parameters, [*arguments, 0, 0], strict=False))
        self.index = np.arange(len(programs) * kernel.threads)
        place, thread = np.divmod(self.index, kernel.threads)
        self.program, self.warp, self.lane = programs[place], thread // WARP, thread % WARP
        #: How many barriers each has passed.
        self.barriers = np.zeros_like(self.index)
        #: Those that take part in the present instruction. None stands for all.
        self.mask = None

        room = -(-kernel.shared_bytes // 16) * 16
        self.shared = np.full(len(programs) * room, 0xFF, np.uint8)
        self.shared_start = place * room
        special = {"%tid.x": thread, "%ctaid.x": self.program, "%laneid": self.lane}
        self._registers = {name: x.astype(np.uint32) for name, x in special.items()}
        self._constants = {}

    def read(self, operand, dtype):
        """Return a register or a literal as ``dtype``. A wider register gives its low bits."""
        x = self._registers.get(operand)
        if x is None:
            return (
                ~self.read(operand[1:], dtype) if operand[0] == "!" else self._fill(operand, dtype)
            )
        if x.dtype == dtype:
            return x
        if x.itemsize != dtype.itemsize:
            x = x.view(unsigned(x.itemsize)).astype(unsigned(dtype.itemsize))
        return x.view(dtype)

    def write(self, register, x):
        """Set a register in the threads that take part. A narrower value is extended."""
        if register == "_":
            return
        if x.itemsize != (width := self._width(register)):
            bits = x if x.dtype.kind == "i" else x.view(unsigned(x.itemsize))
            x = bits.astype(unsigned(width))
        if self.mask is not None:
            x = np.where(self.mask, x, self.read(register, x.dtype))
        self._registers[register] = x

    def taking_part(self, x):
        """Return the elements of ``x`` that belong to the threads that take part."""
        return x if self.mask is None else x[self.mask]

    def spread(self, x):
        """Undo `taking_part`, with zeros for the other threads."""
        if self.mask is None:
            return x
        full = np.zeros(len(self.index), x.dtype)
        full[self.mask] = x
        return full

    def address(self, operand):
        base = self._registers.get(operand.base)
        if base is None:
            base = self._fill(operand.base, unsigned(8))
        return base.view(f"i{base.itemsize}").astype(np.int64) + operand.offset

    def _width(self, register):
        widths = self.kernel.widths
        return widths.get(register) or widths[register.rstrip("0123456789")]

    def _fill(self, operand, dtype):
        if (operand, dtype) not in self._constants:
            bits = self._bits(operand) % 2 ** (8 * dtype.itemsize)
            x = np.full(len(self.index), bits, unsigned(dtype.itemsize))
            self._constants[operand, dtype] = x != 0 if dtype.kind == "b" else x.view(dtype)
        return self._constants[operand, dtype]

    def _bits(self, operand):
        if operand == "global_smem":  # the start of shared memory
            return 0
        if operand.startswith(("0f", "0d")):
            return int(operand[2:], 16)
        if operand[0] in "-0123456789":
            return int(operand.rstrip("U"), 0)
        self._width(operand)  # raises for a special register that is not emulated
        return _UNSET
