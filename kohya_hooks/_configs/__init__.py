"""Reads, reviews and rewrites Kohya's configs, without Kohya or a model."""

from stepfuse._optimizer.host import ADAM_SIZED, OptionError, nearest

__all__ = ["ADAM_SIZED", "OptionError", "nearest"]
