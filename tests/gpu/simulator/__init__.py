"""A CUDA device for torch's real CUDA build, on a machine that has none.

`runtime.c` stands in for the CUDA runtime, so torch's allocator, streams and autograd threads are
the real ones. `operators` runs torch's arithmetic on the CPU, and `launches` hands the PTX from
Triton's compiler to `ptx`, which executes it. All work is done before its call returns.
"""


class Fault(BaseException):
    """Something that a GPU would crash on or get wrong.

    It is no `Exception`, so that the kernels' trial cannot catch it and fall back to torch.
    """


def start():
    """Put this process on the device. The runtime must be loaded before torch is."""
    from . import runtime  # noqa: F401, I001
    from . import launches, operators

    operators.install()
    launches.install()
