"""The torch form of each operation in `graph`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse._language import stacked
from stepfuse._language.values import Shape, Value


class Instruction(NamedTuple):
    """``registers[result] = function(*registers[args], out=registers[out])``."""

    function: Callable[..., Tensor]
    args: tuple[int, ...]
    out: int | None
    result: int


def execute(instructions: Iterable[Instruction], registers: list[Any]) -> None:
    for function, args, out, result in instructions:
        operands = [registers[arg] for arg in args]
        if out is None:
            registers[result] = function(*operands)
        else:
            registers[result] = function(*operands, out=registers[out])


def _comparison(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def as_numbers(x: Tensor, other: Tensor, out: Tensor | None = None) -> Tensor:
        return compare(x, other, out=torch.empty_like(x) if out is None else out)

    return as_numbers


def _round(x: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    return x.to(dtype).to(x.dtype) if out is None else out.copy_(x.to(dtype))


def _sqrt(x: Tensor, out: Tensor | None = None) -> Tensor:
    if x.is_cpu:  # torch leaves sqrt to MKL, which is slower than these two on AMD processors
        return torch.rsqrt(x, out=out).reciprocal_()
    return torch.sqrt(x, out=out)


def _screen(x: Tensor, keep: Tensor, out: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x) if out is None else out
    if not x.is_cpu:
        return torch.where(keep.bool(), x, keep, out=out)
    # A CPU selects slowly. Multiplying the bit patterns zeroes NaNs too.
    bits = torch.int64 if x.dtype == torch.float64 else torch.int32
    torch.mul(x.view(bits), keep.to(bits), out=out.view(bits))
    return out


def _every(x: Tensor, shape: Shape, size: int, stride: int) -> Tensor:
    return x.as_strided((len(x), *shape), (*[size] * len(shape), stride)).clone()


# Each takes ``out=``, which may be one of its operands.
POINTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "add_product": torch.addcmul,
    "sub_product": partial(torch.addcmul, value=-1),
    "lerp": torch.lerp,
    "abs": torch.abs,
    "sign": torch.sign,
    "sqrt": _sqrt,
    "rsqrt": torch.rsqrt,
    "atan": torch.atan,
    "max": torch.maximum,
    "min": torch.minimum,
    "gt": _comparison(torch.gt),
    "lt": _comparison(torch.lt),
    "round": _round,
    "screen": _screen,
}


def allocating(value: Value) -> Callable[..., Tensor]:
    """The function for a value that is not element-wise. Its result is a new tensor."""
    source = value.args[0]
    assert isinstance(source, Value)
    size, detail = source.size, value.detail
    functions: dict[str, Callable[..., Tensor]] = {
        "sum": stacked.total,
        "rough_sum": partial(torch.sum, dim=tuple(range(1, len(value.shape) + 1)), keepdim=True),
        "norm": stacked.norm,
        "mean": lambda x: stacked.total(x).div_(size),
        "rms": lambda x: stacked.norm(x).mul_(size**-0.5),
        "axis_mean": lambda x: stacked.axis_mean(x, detail),
        "every": partial(_every, shape=value.shape, size=size, stride=detail),
        "call": detail,
    }
    return functions[value.op]
