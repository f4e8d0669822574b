"""Kron's preconditioner: a diagonal or upper-triangular factor Q for each axis.

All tensors here are stacked, so axis 0 is the batch and a triangular factor has three axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse._devices import chunk_elements
from stepfuse._language.stacked import matmul, norm, row_sums, solve_triangular
from stepfuse._language.values import Shape

_TINY = 2.0**-126


class Layout(NamedTuple):
    """The options that decide which factors a tensor gets."""

    max_size: int
    min_ndim: int
    mode: str | None
    flatten: tuple[int, int] | None
    longest: int | None = None  # settles a tie for the longest axis, which is otherwise the last

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> Layout:
        span = (group["flatten_start_dim"], group["flatten_end_dim"])
        return cls(
            group["max_size_triangular"],
            group["min_ndim_triangular"],
            group["memory_save_mode"],
            span if group["flatten"] else None,
        )

    def merged(self, shape: Shape) -> Shape:
        if self.flatten is None:
            return shape
        start, end = self.flatten
        end = min(end + len(shape) if end < 0 else end, len(shape) - 1)
        if start > end:
            return shape
        return (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])

    def factor_shapes(self, shape: Shape) -> list[Shape]:
        shape = self.merged(shape) or (1,)
        longest = max(range(len(shape)), key=lambda axis: (shape[axis], axis == self.longest, axis))
        alone = len(shape) >= 2 and shape.count(shape[longest]) == 1
        spare_longest = self.mode == "one_diag" or (self.mode == "smart_one_diag" and alone)
        any_matrix = len(shape) >= self.min_ndim and self.mode != "all_diag"
        return [
            (n, n)
            if any_matrix and 1 < n <= self.max_size and not (spare_longest and axis == longest)
            else (n,)
            for axis, n in enumerate(shape)
        ]


def precondition(m: Tensor, *factors: Tensor) -> Tensor:
    """``m`` multiplied along each axis by QᵀQ."""
    return _through(m, factors, _times_gram, lambda x, q: x * q.square()).reshape(m.shape)


def fit_and_precondition(
    m: Tensor, target: Tensor, probe: Tensor, rate: Tensor, *factors: Tensor, balance: bool
) -> Tensor:
    """Move the factors, in place, towards whitening ``target``; then `precondition`.

    Factors whose ``rate`` is 0 stay exactly as they are.
    """
    rate = rate.reshape(-1, 1, 1)
    if balance and len(factors) > 1:
        _balance(factors, rate.view(-1) > 0, m.dtype)
    a = _through(target, factors, _times, torch.mul)
    b = _through(probe, factors, _solved, torch.div)
    for axis, q in enumerate(factors):
        fit = _fit_triangular if q.ndim == 3 else _fit_diagonal
        fit(q, _unfolded(a, axis), _unfolded(b, axis), rate)
    return precondition(m, *factors)


def _through(
    x: Tensor,
    factors: Sequence[Tensor],
    triangular: Callable[[Tensor, Tensor, bool], Tensor],
    diagonal: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Apply each factor along its axis. The result has the factors' axes."""
    lengths = [q.shape[1] for q in factors]
    count = len(x)
    for axis, q in enumerate(factors):
        n, before, after = lengths[axis], math.prod(lengths[:axis]), math.prod(lengths[axis + 1 :])
        if q.ndim == 2:
            x = diagonal(x.reshape(count, before, n, after), q.to(x.dtype).view(count, 1, n, 1))
        elif before == 1:
            x = _in_pieces(triangular, q, x.reshape(count, n, after), True)
        elif after == 1:
            x = _in_pieces(triangular, q, x.reshape(count, before, n), False)
        else:
            fibres = x.reshape(count, before, n, after).transpose(1, 2).reshape(count, n, -1)
            x = (
                _in_pieces(triangular, q, fibres, True)
                .unflatten(2, (before, after))
                .transpose(1, 2)
            )
    return x.contiguous().view(count, *lengths)


def _pieces(q: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split a batch so that temporaries of a factor's size stay within a chunk."""
    step = max(1, chunk_elements(q.device) // q.shape[1] ** 2)
    if step >= len(q):
        return iter([(q, *others)])
    return zip(*(x.split(step) for x in (q, *others)), strict=True)


def _in_pieces(
    function: Callable[[Tensor, Tensor, bool], Tensor], q: Tensor, x: Tensor, left: bool
) -> Tensor:
    if q.dtype == x.dtype:
        return function(q, x, left)
    return torch.cat([function(piece.to(x.dtype), part, left) for piece, part in _pieces(q, x)])


# With ``left`` the fibres are the columns of x, and otherwise its rows.
def _times(q: Tensor, x: Tensor, left: bool) -> Tensor:
    return matmul(q, x) if left else matmul(x, q.mT)


def _times_gram(q: Tensor, x: Tensor, left: bool) -> Tensor:
    n = q.shape[1]
    if n * n * len(x) < x.numel():
        return _times(matmul(q.mT, q), x, left)
    return _times(q.mT, _times(q, x, left), left)


def _solved(q: Tensor, x: Tensor, left: bool) -> Tensor:
    """Each fibre multiplied by Q⁻ᵀ."""
    return solve_triangular(q.mT if left else q, x, upper=not left, left=left)


def _unfolded(x: Tensor, axis: int) -> Tensor:
    """Matrices with ``axis`` as their rows."""
    return x.movedim(axis + 1, 1).reshape(len(x), x.shape[axis + 1], -1)


def _fit_diagonal(q: Tensor, a: Tensor, b: Tensor, rate: Tensor) -> None:
    e, f = row_sums(a * a), row_sums(b * b)
    step = (e - f) / ((e + f).amax(1, keepdim=True) + _TINY) * rate
    old = q.to(a.dtype)
    q.copy_(old - step.view(q.shape) * old)


def _fit_triangular(q: Tensor, a: Tensor, b: Tensor, rate: Tensor) -> None:
    """With E = AAᵀ and F = BBᵀ: Q <- Q - rate * triu(E - F) Q / bound(E + F)."""
    if q.shape[1] <= 2 * a.shape[2]:
        e, f = matmul(a, a.mT), matmul(b, b.mT)
        steps = (e - f).triu_().div_(_bound(e + f) + _TINY).mul_(rate)
        for piece, step in _pieces(q, steps):
            _descend(piece, step)
    else:
        # E + F = WWᵀ has low rank, as on a LoRA's long axis, so it is never formed.
        w = torch.cat([a, b], 2)
        signed = torch.cat([a, -b], 2).div_(_low_rank_bound(w) + _TINY).mul_(rate)
        for piece, left, right in _pieces(q, w, signed.mT):
            _descend(piece, matmul(left, right).triu_())


def _descend(q: Tensor, step: Tensor) -> None:
    q.sub_(matmul(step, q.to(step.dtype)))


def _longest_row(x: Tensor, squared_norms: Tensor) -> Tensor:
    """The row of x at the largest of ``squared_norms``, as a column."""
    return x.gather(1, squared_norms.argmax(1, keepdim=True).expand(-1, 1, x.shape[2])).mT


def _bound(t: Tensor) -> Tensor:
    """A cheap lower bound on the spectral norm of a Gram matrix, by one power iteration."""
    largest = t.amax((1, 2), keepdim=True)
    h = t / largest.clamp_min(_TINY)
    x = matmul(h, _longest_row(h, row_sums(h * h)))
    return largest * norm(matmul(h, x)) / norm(x).clamp_min(_TINY)


def _low_rank_bound(w: Tensor) -> Tensor:
    """`_bound` of WWᵀ, from products with W alone."""
    largest = row_sums(w * w).amax(1, keepdim=True)
    w = w * largest.clamp_min(_TINY).rsqrt()
    gram = matmul(w.mT, w)
    wg = matmul(w, gram)
    y = _longest_row(w, row_sums(wg * w))
    x, hx = matmul(wg, y), matmul(wg, matmul(gram, y))
    return largest * norm(hx) / norm(x).clamp_min(_TINY)


def _balance(factors: Sequence[Tensor], chosen: Tensor, dtype: torch.dtype) -> None:
    """Give the factors the same largest entry, leaving their product as it is."""
    peaks = [torch.linalg.vector_norm(q.flatten(1), math.inf, dim=1).to(dtype) for q in factors]
    mean = torch.stack([peak.log() for peak in peaks]).cumsum(0)[-1].div(len(factors)).exp()
    for q, peak in zip(factors, peaks, strict=True):
        q.mul_(torch.where(chosen, mean / peak, 1.0).view(-1, *[1] * (q.ndim - 1)))
