"""The vocabulary of update rules: symbolic values and the operations on them.

A rule describes one tensor. Its arithmetic builds a graph, which a driver then runs on many
tensors at once. Every value has as many axes as the parameter and broadcasts as usual.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Value | float"


@dataclass(frozen=True, eq=False)
class Value:
    """The result of ``op`` on ``args``. ``detail`` holds what is fixed, such as an axis."""

    op: str
    args: tuple[Operand, ...]
    shape: Shape
    detail: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __bool__(self) -> bool:
        raise TypeError("A rule may branch on options, but not on values.")

    def __add__(self, other: Operand) -> Value:
        return pointwise("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return pointwise("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        large, small = self, other
        if isinstance(other, Value) and other.size > self.size:
            large, small = other, self
        # Scalars are multiplied together first, so that a chain of them costs one pass.
        if is_scalar(small) and is_scaled(large):
            base, factor = large.args
            return pointwise("mul", base, factor * small)
        return pointwise("mul", large, small)

    def __truediv__(self, other: Operand) -> Value:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return pointwise("div", other, self)

    def __gt__(self, other: float) -> Value:
        """1 where the comparison holds, and 0 elsewhere."""
        return pointwise("gt", self, other)

    def __lt__(self, other: float) -> Value:
        return pointwise("lt", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def abs(self) -> Value:
        return pointwise("abs", self)

    def sign(self) -> Value:
        return pointwise("sign", self)

    def sqrt(self) -> Value:
        return pointwise("sqrt", self)

    def rsqrt(self) -> Value:
        return pointwise("rsqrt", self)

    def atan(self) -> Value:
        return pointwise("atan", self)

    def at_least(self, floor: Operand) -> Value:
        return pointwise("max", self, floor)

    def at_most(self, ceiling: Operand) -> Value:
        return pointwise("min", self, ceiling)

    def lerp(self, end: Value, weight: Value) -> Value:
        """``self + weight * (end - self)``, exact at weights 0 and 1."""
        return pointwise("lerp", self, end, weight)

    def rounded(self, dtype: torch.dtype) -> Value:
        """The nearest number that ``dtype`` can hold."""
        return self if dtype.itemsize >= 4 else Value("round", (self,), self.shape, dtype)

    def sum(self) -> Value:
        return self._whole("sum")

    def norm(self) -> Value:
        return self._whole("norm")

    def rms(self) -> Value:
        return self._whole("rms")

    def mean(self, axis: int | None = None) -> Value:
        """The mean of everything, or along one axis, which is kept with length 1."""
        if axis is None:
            return self._whole("mean")
        if self.shape[axis] == 1:
            return self
        return Value("axis_mean", (self,), cut(self.shape, axis), axis)

    def every(self, stride: int) -> Value:
        """Elements 0, ``stride``, 2 * ``stride``... in row-major order."""
        if stride == 1:
            return self
        return Value("every", (self,), flat(len(self.shape), -(-self.size // stride)), stride)

    def _whole(self, op: str) -> Value:
        return Value(op, (self,), (1,) * len(self.shape))


def pointwise(op: str, *args: Operand) -> Value:
    shapes = [arg.shape for arg in args if isinstance(arg, Value)]
    return Value(op, args, tuple(map(max, zip(*shapes, strict=True))))


def call(function: Callable[..., torch.Tensor], *args: Value) -> Value:
    """Matrix algebra, which has no element-wise form.

    ``function`` gets torch tensors with a leading batch axis, and returns a new one shaped
    like the first.
    """
    return Value("call", args, args[0].shape, function)


def is_scalar(operand: Operand) -> bool:
    """Whether this is one number for the whole tensor."""
    return not isinstance(operand, Value) or operand.size == 1


def is_scaled(value: Value) -> bool:
    """Whether this is a tensor times a scalar."""
    return value.op == "mul" and value.size > 1 and is_scalar(value.args[1])


def cut(shape: Shape, axis: int) -> Shape:
    """``shape`` with one axis cut to length 1."""
    return (*shape[:axis], 1, *shape[axis + 1 :])


def flat(rank: int, size: int) -> Shape:
    """The shape of a vector among values that have ``rank`` axes."""
    return (*(1,) * (rank - 1), size)
