"""The one place where weights, gradients and state are loaded for arithmetic, and stored again.

Kernels do the same on the device, by the `Encoding` that they are given here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from stepfuse._language import randomness
from stepfuse._language.operations import Op
from stepfuse._language.trace import Trace
from stepfuse._language.values import Value
from stepfuse._torch import add_each, copy_each

#: One kind of value for a batch, as it is stored: in a stack, or in tensors that lie apart.
Stored: TypeAlias = Tensor | list[Tensor]


class Encoding(NamedTuple):
    """How a value is stored. One that is not ``dithered`` is rounded to the nearest."""

    dtype: torch.dtype
    dithered: bool = False


def encoding_of(trace: Trace, leaf: Value, stochastic_rounding: bool) -> Encoding:
    """The encoding of the parameter, or of one of its states."""
    spec = None if leaf.op is Op.PARAM else trace.states[leaf.detail]
    dtype, stochastic = (trace.dtype, True) if spec is None else (spec.dtype, spec.stochastic)
    return Encoding(dtype, stochastic_rounding and stochastic and dtype == torch.bfloat16)


class Stack:
    """A stacked tensor of working values, with a row for each of some tensors of ``shape``."""

    def __init__(self, tensor: Tensor, shape: Sequence[int]) -> None:
        self.tensor = tensor
        self.shaped = tensor if shape else tensor.view(-1)
        self._rows: list[Tensor] = []

    def rows(self) -> list[Tensor]:
        """Made once, as a scratch buffer serves many batches."""
        self._rows = self._rows or list(self.shaped.unbind())
        return self._rows


def load(stored: Stored, dtype: torch.dtype, into: Stack | None = None) -> Tensor:
    """A stack in ``dtype``. Without ``into``, that may be ``stored`` itself."""
    if into is None:
        stack = stored if isinstance(stored, Tensor) else torch.stack(stored)
        return stack if stack.dtype == dtype else stack.to(dtype)
    if isinstance(stored, Tensor):
        into.tensor.copy_(stored)
    elif stored[0].dtype == dtype:
        torch.stack(stored, out=into.shaped)
    else:
        copy_each(into.rows(), stored)
    return into.tensor


def store(stored: Stored, values: Tensor | Stack) -> None:
    """Rounds to the nearest, which leaves values alone that `dither` has rounded."""
    if isinstance(stored, Tensor):
        stored.copy_(values if isinstance(values, Tensor) else values.tensor)
    elif isinstance(values, Stack):
        copy_each(stored, values.rows())
    else:
        copy_each(stored, values.view(len(stored), *stored[0].shape).unbind())


def add(stored: list[Tensor], changes: Stack, scales: Sequence[float]) -> None:
    """Add multiples of ``changes`` to tensors in the working dtype, without loading them."""
    rows, distinct = changes.rows(), set(scales)
    if len(distinct) == 1:
        add_each(stored, rows, scales[0])
        return
    for scale in distinct:
        some = [at for at, each in enumerate(scales) if each == scale]
        add_each([stored[at] for at in some], [rows[at] for at in some], scale)


def dither(
    stacks: list[Tensor], spare: Tensor, keys: Sequence[int], step_keys: Sequence[int]
) -> None:
    """Round float32 to bfloat16 values in place, up with a probability equal to what is dropped.

    The stacks share their noise, so that rounding does not drive copies of the weights apart.
    """
    noise = spare.view(torch.int32)
    randomness.fill_bits(noise, keys, step_keys)
    for stack in stacks:
        bits = stack.view(torch.int32)
        if stack.is_cuda:  # its NaN is all ones, and would carry over into zero
            bits.clamp_max_(0x7FC00000)
        bits.add_(noise).bitwise_and_(-0x10000)
