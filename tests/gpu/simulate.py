"""Runs Python, and every Python process that it starts, on a simulated CUDA device.

    python tests/gpu/simulate.py [--sm 89] SCRIPT [ARGUMENTS]
    python tests/gpu/simulate.py [--sm 89] -m MODULE [ARGUMENTS]

It needs Linux, a C compiler and pip's CUDA build of torch. docs/testing.md says what it shows.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_SIMULATOR = Path(__file__).resolve().with_name("simulator")
_BUILD = _SIMULATOR.parents[2] / "build" / "simulator"
LIBRARY_VARIABLE = "SIMULATED_CUDA_RUNTIME"


class Unavailable(Exception):
    """This machine or this Python cannot simulate the device."""


def is_active():
    """Return whether this process is on the simulated device."""
    return LIBRARY_VARIABLE in os.environ


def environment(sm=None):
    """Return the environment that puts Python on a device of compute capability ``sm`` / 10."""
    path = filter(None, [str(_SIMULATOR / "startup"), os.environ.get("PYTHONPATH")])
    return {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        LIBRARY_VARIABLE: str(_built_runtime()),
        "SIMULATED_SM": str(sm or os.environ.get("SIMULATED_SM", 89)),
        "PYTHONPATH": os.pathsep.join(path),
        # Each tensor then has an allocation of its own, whose bounds can be checked.
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    }


def _headers():
    """Return the folder of the runtime's headers, and Triton's, which has those that it lacks."""
    nvidia, triton = find_spec("nvidia"), find_spec("triton")
    roots = nvidia.submodule_search_locations if nvidia else ()
    found = [x.parent for root in roots for x in Path(root).glob("*/include/driver_types.h")]
    if sys.platform != "linux" or not found or not triton:
        raise Unavailable(
            "The simulated device needs Linux, and pip's CUDA build of torch with its Triton. "
            "`make test-gpu` installs them."
        )
    return found[0], Path(triton.origin).parent / "backends/nvidia/include"


def _built_runtime():
    source, includes = _SIMULATOR / "runtime.c", [f"-I{folder}" for folder in _headers()]
    version = hashlib.sha256(source.read_bytes() + repr(includes).encode()).hexdigest()[:16]
    library = _BUILD / f"runtime-{version}.so"
    if not library.exists():
        _BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILD) as folder:  # others may be building too
            built = Path(folder, library.name)
            # Under the driver's name it also answers those who open the driver.
            flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            subprocess.run(["cc", *flags, *includes, source, "-o", built], check=True)
            built.replace(library)
    return library


def main():
    arguments, sm = sys.argv[1:], None
    if arguments[:1] == ["--sm"] and "".join(arguments[1:2]).isdigit():
        _, sm, *arguments = arguments
    if not arguments or arguments[0] in ("-h", "--help", "--sm"):
        sys.exit(__doc__)
    try:
        os.execve(sys.executable, [sys.executable, *arguments], environment(sm))
    except Unavailable as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
