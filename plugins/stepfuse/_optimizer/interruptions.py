"""Notices a step that was cut short, as by running out of memory or Ctrl-C.

Nothing is cleaned up at the time, since that could fail too. The next call finds the marks.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable

from stepfuse._torch import after_backward, backward_id, is_in_backward

from .step import Stepper

_EXCUSED = 2


class Interruptions:
    """Work that must not be left half done goes in a ``with`` block of this."""

    def __init__(self, name: str, stepper: Stepper) -> None:
        self._name, self._stepper = name, stepper
        self._has_stepped, self._partial_steps = False, 0
        self._untold: str | None = None
        self.restart()

    def restart(self) -> None:
        # Autograd reports no failure, but it lets go of a callback that it will never call.
        self._backwards: dict[int, weakref.ref[Callable[[], None]]] = {}
        self._is_busy = self._was_cleared = self._is_noted = False

    def __enter__(self) -> None:
        self._is_busy = True

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._is_busy = error is not None

    def watch_backward(self, then: Callable[[], None]) -> None:
        """``then`` is called once, if there is a backward and it ends well."""
        if (key := backward_id()) in self._backwards or not is_in_backward():
            return

        def finish() -> None:
            self._backwards.pop(key, None)
            then()

        self._backwards[key] = weakref.ref(finish)
        after_backward(finish)

    def note_step(self) -> None:
        self._has_stepped = True

    def note_zero_grad(self) -> None:
        # A loop that still has not called step() has forgotten it, and is left to get that error.
        is_excused = self._has_stepped or self._partial_steps < _EXCUSED
        self._was_cleared = is_excused and self._stepper.has_taken and not is_in_backward()

    def cause(self, for_gradient: bool) -> str | None:
        """Why the open step cannot go on, or cannot take another gradient."""
        if self._is_busy or any(callback() is None for callback in self._backwards.values()):
            return "an exception interrupted it"
        if for_gradient and self._was_cleared:
            return "zero_grad() and another backward came before step()"
        return None

    def give_up(self, cause: str) -> None:
        """`restart` must follow."""
        self._is_busy = True
        self.note_partial(cause)
        self._stepper.abandon()

    def note_partial(self, cause: str) -> None:
        """Once for a step, and only if it has changed anything."""
        if self._stepper.has_updated and not self._is_noted:
            self._untold, self._is_noted = cause, True

    def tell(self) -> None:
        if self._untold is None:
            return
        cause, self._untold = self._untold, None
        self._partial_steps += 1
        # The count makes each message a new one, which Python's filter does not hide.
        warnings.warn(
            f"{self._name}: a step is partial, as {cause}. Some tensors have had its update, or "
            "some of it, and others have not. Training can carry on from there. "
            f"Partial steps so far: {self._partial_steps}.",
            RuntimeWarning,
            stacklevel=1,
        )
