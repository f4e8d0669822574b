"""Whitening along a matrix's shorter side, by the inverse root of a running covariance.

This is one side of Shampoo (Gupta et al., arXiv:1802.09568). Unlike Kron's factors, a covariance
is right from the first step and needs no random probes. Tensors here are stacked.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from stepfuse._language.stacked import matmul, norm
from stepfuse._language.values import Shape

# A longer side is whitened in equal blocks, which bounds the work and the state per weight.
_LARGEST_BLOCK = 256
# Added to a covariance whose diagonal is about 1, so no direction is amplified over 32 times.
_DAMPING = 1e-3


def is_tall(shape: Shape) -> bool:
    """Whether the shorter side is the columns, with the first axis as rows. A tie is too."""
    return shape[0] >= math.prod(shape[1:])


def factor_shape(shape: Shape) -> Shape:
    """The number of blocks, and each one's rows and columns."""
    side = min(shape[0], math.prod(shape[1:]))
    block = next(size for size in range(_LARGEST_BLOCK, 0, -1) if side % size == 0)
    return side // block, block, block


def identity(shape: Shape, params: Tensor) -> Tensor:
    """The root's first value, for a tensor whose first gradients the guard skips."""
    return torch.eye(shape[1], device=params.device).expand(shape)


def whiten(x: Tensor, mix: Tensor, covariance: Tensor, root: Tensor, *, refresh: bool) -> Tensor:
    """Move ``covariance`` towards that of ``x`` by ``mix``, and multiply ``x`` by ``root``.

    With ``refresh``, ``root`` is first recomputed. Both stay as they are where ``mix`` is 0.
    """
    count, block, tall = len(x), root.shape[-1], is_tall(tuple(x.shape[1:]))
    matrices = x.reshape(count, x.shape[1], -1)
    if tall:
        rows = matrices.unflatten(2, (-1, block)).permute(0, 2, 3, 1).flatten(0, 1)
    else:
        rows = matrices.reshape(-1, block, matrices.shape[2])
    mix = mix.reshape(-1, 1, 1, 1)
    covariance.lerp_(matmul(rows, rows.mT).div(rows.shape[2]).view(covariance.shape), mix)
    if refresh:
        fresh = inverse_root(covariance.flatten(0, 1)).reshape(root.shape)
        root.copy_(torch.where(mix > 0, fresh, root))
    blocks = root.flatten(0, 1)
    if tall:  # written this way round, a lone block needs no copy
        result = matmul(rows.mT, blocks).unflatten(0, (count, -1)).transpose(1, 2)
    else:
        result = matmul(blocks, rows)
    return result.contiguous().view(x.shape)


def inverse_root(covariance: Tensor) -> Tensor:
    """Each damped covariance to the power -1/2.

    Newton-Schulz iteration with Chen and Chow's scaling. An eigendecomposition would make the
    host wait for a GPU.
    """
    size = covariance.shape[1]
    eye = torch.eye(size, dtype=covariance.dtype, device=covariance.device)
    y = covariance + _DAMPING * eye
    scale = norm(y)
    y, z = y / scale, eye.expand_as(y).contiguous()
    # The roots of zy's eigenvalues lie between this and 1. Any below it are amplified less.
    low = math.sqrt(_DAMPING / (2 * size))
    while low < 0.999:
        stretch = math.sqrt(3 / (1 + low + low * low))
        step = torch.add(1.5 * stretch * eye, matmul(z, y), alpha=-0.5 * stretch**3)
        y, z = matmul(y, step), matmul(step, z)
        low = stretch * low * (3 - (stretch * low) ** 2) / 2
    return z * scale.rsqrt()
