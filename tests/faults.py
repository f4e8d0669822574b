"""Ways to make code fail at a chosen point. Each counts the points that it has passed."""

import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stepfuse

_OURS = str(Path(stepfuse.__file__).parent)


class OutOfMemory(TorchDispatchMode):
    """Operation number ``at`` fails."""

    error = torch.OutOfMemoryError

    def __init__(self, at=-1):
        super().__init__()
        self._at, self.passed = at, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.passed += 1
        if self.passed == self._at + 1:
            raise self.error
        return function(*args, **(kwargs or {}))


class Interrupt:
    """Ctrl-C comes as one of our functions is entered or left, which is where Python looks."""

    error = KeyboardInterrupt

    def __init__(self, at=-1):
        self._at, self.passed = at, 0

    def __enter__(self):
        sys.setprofile(self._look)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)

    def _look(self, frame, event, _):
        code = frame.f_code
        # Python swallows an exception that is raised as a generator or an object is discarded.
        is_discarding = code.co_name == "__del__" or (code.co_flags & 0x20 and event != "c_return")
        if (
            event in ("call", "c_return")
            and code.co_filename.startswith(_OURS)
            and not is_discarding
        ):
            self.passed += 1
            if self.passed == self._at + 1:
                raise self.error
