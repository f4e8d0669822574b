"""Operations on stacked tensors whose result for a tensor does not depend on its batch.

Axis 0 is the batch. Some of torch's CPU kernels choose their order of summation by the size of
the batch, which would make a fused step differ from an ordinary one in its last bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

# torch shares a lone sum between threads from 32,768 elements on.
_ONE_STAGE = 32767
_ROW = 1024
_ALIGNMENT = 16  # elements


def _whole(x: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    count, size = x.shape[0], x.numel() // x.shape[0]
    if size <= _ONE_STAGE or not x.is_cpu:
        return reduce(x, dim=tuple(range(1, x.ndim)), keepdim=True)
    tail = size % _ROW
    if tail:
        rows = x.reshape(count, size)
        head = reduce(rows[:, :-tail].unflatten(1, (-1, _ROW)), dim=2)
        parts = torch.cat([head, reduce(rows[:, -tail:], dim=1, keepdim=True)], 1)
    else:
        parts = reduce(x.reshape(count, -1, _ROW), dim=2)
    return _whole(parts, reduce).view(count, *(1,) * (x.ndim - 1))


def total(x: Tensor) -> Tensor:
    """Each tensor's sum, with its axes kept."""
    return _whole(x, torch.sum)


def norm(x: Tensor) -> Tensor:
    """Each tensor's Euclidean norm, with its axes kept."""
    return _whole(x, torch.linalg.vector_norm)


def axis_mean(x: Tensor, axis: int) -> Tensor:
    """Each tensor's mean along its own ``axis``."""
    length = x.shape[axis + 1]
    if length > _ONE_STAGE and length * x.shape[0] == x.numel():
        return total(x).div_(length)
    return x.mean(axis + 1, keepdim=True)


def row_sums(x: Tensor) -> Tensor:
    """The sum of each row of each matrix, as a column."""
    return x.sum(2, keepdim=True) if x.shape[1] > 1 else total(x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Batched matrix product."""
    if b.shape[2] == 1:
        return row_sums(a * b.mT)
    if not a.is_cpu:
        return torch.bmm(a, b)
    return _matrix_by_matrix(torch.mm, a, b, (a.shape[1], b.shape[2]))


def solve_triangular(q: Tensor, x: Tensor, upper: bool, left: bool) -> Tensor:
    """Batched ``torch.linalg.solve_triangular``."""
    solve: Callable[..., Tensor] = partial(torch.linalg.solve_triangular, upper=upper, left=left)
    if not x.is_cpu:
        return solve(q, x)
    return _matrix_by_matrix(solve, q, x, (x.shape[1], x.shape[2]))


def _matrix_by_matrix(
    routine: Callable[..., Tensor], a: Tensor, b: Tensor, shape: tuple[int, int]
) -> Tensor:
    """A CPU's BLAS rounds by the batch's size and each matrix's address, so both are fixed."""
    out = _aligned_empty(a, shape)
    for x, y, result in zip(_aligned(a).unbind(), _aligned(b).unbind(), out.unbind(), strict=True):
        routine(x, y, out=result)
    return out


def _aligned_empty(like: Tensor, shape: tuple[int, int]) -> Tensor:
    padded = -(-shape[0] * shape[1] // _ALIGNMENT) * _ALIGNMENT
    return like.new_empty_strided((len(like), *shape), (padded, shape[1], 1))


def _aligned(x: Tensor) -> Tensor:
    if x.stride(0) % _ALIGNMENT == 0 and x.storage_offset() % _ALIGNMENT == 0:
        return x
    if x.stride(1) < x.stride(2):
        return _aligned(x.mT).mT
    return _aligned_empty(x, (x.shape[1], x.shape[2])).copy_(x)
