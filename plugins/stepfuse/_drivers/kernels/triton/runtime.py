"""Triton itself: whether it can run here, and the launch of a kernel from its source."""

from __future__ import annotations

import hashlib
import linecache
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_OLDEST_TRITON = (3, 2)
_OLDEST_GPU = (8, 0)


@cache
def missing() -> str | None:
    """Why Triton cannot be used at all, if it cannot."""
    install = "pip install 'stepfuse[triton]'"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run {install}"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old; run {install}"
    return None


def is_interpreted() -> bool:
    from . import library

    return bool(library.INTERPRETED)


@cache
def obstacle(device: torch.device) -> str | None:
    """Why kernels cannot run on ``device``, if they cannot."""
    if reason := missing():
        return reason
    if is_interpreted():
        return None if device.type == "cpu" else "TRITON_INTERPRET is set, which needs CPU tensors"
    if device.type != "cuda":
        return f"the kernels need a CUDA GPU, and the weights are on {device}"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return (
            f"Triton needs compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
        )
    return None


@cache
def kernel(source: str) -> Any:
    import triton

    from . import library

    # Triton reads a function's source as a traceback would.
    file = f"<stepfuse kernel {hashlib.sha1(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), dict(vars(library)), defined)
    return triton.jit(*defined.values())


class Threads(NamedTuple):
    """A program's warps, and the most registers that a thread may have."""

    warps: int
    registers: int | None = None

    def options(self) -> dict[str, Any]:
        options = {"num_warps": self.warps, "enable_fp_fusion": True}
        return options if torch.version.hip else {**options, "maxnreg": self.registers}


def launch(source: str, programs: int, threads: Threads, *arguments: Tensor) -> None:
    device = arguments[0].device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel(source)[(programs,)](*arguments, **threads.options())
