"""Loads `runtime.c` in front of the real CUDA runtime, and gives Python its records."""

import ctypes
import os
from ctypes import c_int, c_size_t, c_uint8, c_void_p

from gpu.simulate import LIBRARY_VARIABLE

from . import Fault

PAGE = 4096

_library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE], ctypes.RTLD_GLOBAL)
_library.note_allocation.argtypes = [c_void_p, c_void_p]
_library.note_record_stream.argtypes = [c_void_p]
_library.note_access.argtypes = [c_void_p, c_void_p, c_int, c_int]
note_allocation, note_record_stream = _library.note_allocation, _library.note_record_stream


def _variable(name):
    return c_size_t.in_dll(_library, name)


allocated, peak, early_frees = map(_variable, ("allocated", "peak", "early_frees"))
#: The address of the device's memory, its bytes, and where each page's allocation ends.
base = _variable("arena").value
arena = (c_uint8 * _variable("arena_size").value).from_address(base)
ends = (c_size_t * (len(arena) // PAGE)).from_address(_variable("ends").value)


def note_access(who, address, stream, writes, by_kernel=False):
    """Record that ``who`` uses an allocation, and raise if another stream still might."""
    if not _library.note_access(address, stream, writes, by_kernel):
        raise Fault(
            f"{who} {'writes' if writes else 'reads'} a tensor that another stream has used, "
            "without waiting for that stream"
        )
