"""torch's wrappers tell an optimizer nothing of themselves, so it looks at who is calling."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(None))
