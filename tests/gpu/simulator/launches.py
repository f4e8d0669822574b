"""Has Triton compile for the simulated device, and launch its kernels in the PTX emulator."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from . import runtime
from .ptx import execution, parser
from .ptx.memory import GlobalMemory


class _Driver:
    """What Triton's compiler asks of a driver."""

    def get_current_device(self):
        return torch.cuda.current_device()

    def get_current_stream(self, device=None):
        return torch.cuda.current_stream(device).cuda_stream

    def get_current_target(self):
        major, minor = torch.cuda.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)


def install():
    triton.runtime.driver.set_active(_Driver())
    CompiledKernel._init_handles = _load


def _load(compiled):
    """Give a compiled kernel its launcher, in place of loading its binary on a GPU."""
    if compiled.function is not None:
        return
    kernel = compiled.function = parser.parse(compiled.asm["ptx"], compiled.metadata.shared)

    def launch(x, y, z, stream, function, packed, metadata, on_enter, on_exit, *arguments):
        if (y, z) != (1, 1):
            raise NotImplementedError("the simulated device runs grids of one axis")
        memory = GlobalMemory(runtime.base, runtime.arena, runtime.ends, runtime.PAGE)
        execution.run(kernel, x, [*map(_address, arguments)], memory)
        for address, writes in memory.allocations_used():
            runtime.note_access(kernel.name, address, stream, writes, by_kernel=True)

    # In newer releases of Triton, `run` is a property that reads `_run`.
    setattr(compiled, "_run" if hasattr(CompiledKernel, "run") else "run", launch)


def _address(argument):
    if isinstance(argument, int):
        return argument
    if not argument.is_cuda:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return argument.data_ptr()
