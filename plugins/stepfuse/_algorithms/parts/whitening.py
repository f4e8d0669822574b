"""Whitening along a matrix's shorter side, by the inverse root of a running covariance.

This is one side of Shampoo (Gupta et al., arXiv:1802.09568). Unlike Kron's factors, a covariance
is right from the first step and needs no random probes. Tensors here are stacked.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepfuse._language.matrices import matmul
from stepfuse._language.stacked import norm
from stepfuse._language.values import Shape
from stepfuse._optimizer.part import Part
from stepfuse._state.loading import SavedGroup

# A longer side is whitened in equal blocks, which bounds the work and the state per weight.
_LARGEST_BLOCK = 256
# A side with no divisor from this to the largest block is padded with zeros.
_SMALLEST_BLOCK = 32
# Added to a covariance whose diagonal is about 1, so no direction is amplified over 32 times.
_DAMPING = 1e-3


def is_tall(shape: Shape) -> bool:
    """Whether the shorter side is the columns, with the first axis as rows. A tie is too."""
    return shape[0] >= math.prod(shape[1:])


def factor_shape(shape: Shape) -> Shape:
    """The number of blocks, and each one's rows and columns."""
    side = min(shape[0], math.prod(shape[1:]))
    block = next(size for size in range(_LARGEST_BLOCK, 0, -1) if side % size == 0)
    if block < min(side, _SMALLEST_BLOCK):
        block = -(-side // -(-side // _LARGEST_BLOCK))
    return -(-side // block), block, block


class EarlierBlocks(Part):
    """Format 1 cut a side into blocks of its largest divisor, however small. Their scales stay."""

    def resume(self, saved: SavedGroup) -> None:
        for param, _, state in saved.entries:
            for key in state.keys() & {"covariance", "inverse_root"} if param.ndim > 1 else ():
                old, (count, block, _) = state[key], factor_shape(tuple(param.shape))
                side = min(len(param), param[0].numel())
                if old.ndim == 3 and old.shape[1] < block and len(old) * old.shape[1] == side:
                    diagonal = pad(
                        old.diagonal(dim1=1, dim2=2).flatten(), (0, count * block - side)
                    )
                    state[key] = diagonal.view(count, block).diag_embed()


def identity(shape: Shape, params: Tensor) -> Tensor:
    """The root's first value, for a tensor whose first gradients the guard skips."""
    return torch.eye(shape[1], device=params.device).expand(shape)


def whiten(x: Tensor, mix: Tensor, covariance: Tensor, root: Tensor, *, refresh: bool) -> Tensor:
    """Move ``covariance`` towards that of ``x`` by ``mix``, and multiply ``x`` by ``root``.

    With ``refresh``, ``root`` is first recomputed. Both stay as they are where ``mix`` is 0.
    """
    tall, padded = is_tall(tuple(x.shape[1:])), root.shape[1] * root.shape[2]
    rows, columns = x.shape[1], math.prod(x.shape[2:])
    if not (extra := padded - min(rows, columns)):
        return _whiten(x, mix, covariance, root, tall, refresh)
    matrices = pad(x.flatten(2), (0, extra) if tall else (0, 0, 0, extra))
    whitened = _whiten(matrices, mix, covariance, root, tall, refresh)
    return whitened[:, :rows, :columns].reshape(x.shape).contiguous()


def _whiten(
    x: Tensor, mix: Tensor, covariance: Tensor, root: Tensor, tall: bool, refresh: bool
) -> Tensor:
    count, blocks, block, _ = root.shape
    if blocks == 1:
        covariance, root = covariance[:, 0], root[:, 0]

    def lines(stack: Tensor) -> Tensor:
        """A view with a matrix for each block."""
        if blocks == 1:
            return stack if stack.ndim == 3 else stack.view(count, x.shape[1], -1)
        if tall:
            return stack.view(count, -1, blocks, block).transpose(1, 2)
        return stack.view(count, blocks, block, -1)

    given = lines(x)
    rows, columns = (given.mT, given) if tall else (given, given.mT)
    mix = mix if mix.ndim in (0, root.ndim) else mix.view(-1, *[1] * (root.ndim - 1))
    covariance.lerp_(matmul(rows, columns).div_(rows.shape[-1]), mix)
    if refresh:
        fresh = inverse_root(covariance.view(-1, block, block)).view(root.shape)
        torch.where(mix > 0, fresh.to(root.dtype), root, out=root)
    root = root.to(x.dtype)
    factors = (given, root) if tall else (root, given)
    if blocks == 1:
        return matmul(*factors).view(x.shape).contiguous()
    result = torch.empty_like(x)
    matmul(*factors, out=lines(result))
    return result


def inverse_root(covariance: Tensor) -> Tensor:
    """Each damped covariance to the power -1/2.

    Newton-Schulz iteration with Chen and Chow's scaling. An eigendecomposition would make the
    host wait for a GPU.
    """
    size = covariance.shape[1]
    eye = torch.eye(size, dtype=covariance.dtype, device=covariance.device)
    y = covariance + _DAMPING * eye
    scale = norm(y)
    y, z = y / scale, None  # z starts as the identity
    # The roots of zy's eigenvalues lie between this and 1. Any below it are amplified less.
    low = math.sqrt(_DAMPING / (2 * size))
    while True:
        stretch = math.sqrt(3 / (1 + low + low * low))
        product = y if z is None else matmul(z, y)
        step = torch.add(1.5 * stretch * eye, product, alpha=-0.5 * stretch**3)
        z = step if z is None else matmul(step, z)
        low = stretch * low * (3 - (stretch * low) ** 2) / 2
        if low >= 0.999:
            return z * scale.rsqrt()
        y = matmul(y, step)
