"""Device functions that the printed kernels call. Importing this needs Triton.

bfloat16 travels as 16-bit integers, and atan is a series, because Triton's interpreter rounds
the one wrongly and lacks the other.
"""

import triton
import triton.language as tl


@triton.jit
def noise(offset: tl.tensor, key: tl.tensor) -> tl.tensor:
    """A uniform 16-bit number for each element, by two rounds of multiply and shift."""
    x = offset.to(tl.uint32) * 0x9E3779B1 + key.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return (x >> 16).to(tl.int32)


INTERPRETED = tl.constexpr(not isinstance(noise, triton.JITFunction))


@triton.jit
def dithered_bfloat16(x: tl.tensor, nudge: tl.tensor) -> tl.tensor:
    # A GPU's NaN is all ones, and would carry over into zero.
    return ((tl.minimum(x.to(tl.int32, bitcast=True), 0x7FC00000) + nudge) >> 16).to(tl.int16)


@triton.jit
def nearest_bfloat16(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        bits = dithered_bfloat16(x, 0x7FFF + ((x.to(tl.int32, bitcast=True) >> 16) & 1))
    else:
        bits = x.to(tl.bfloat16).to(tl.int16, bitcast=True)
    return bits


@triton.jit
def atan(x: tl.tensor, terms: tl.constexpr) -> tl.tensor:
    """5 terms reach single precision, and 12 double."""
    steep = tl.abs(x) > 1
    t = tl.where(steep, 1 / tl.abs(x), tl.abs(x))
    t = t / (1 + tl.sqrt(1 + t * t))  # each of these halves the angle
    t = t / (1 + tl.sqrt(1 + t * t))
    series = t * 0
    for n in tl.static_range(terms):
        series = 1 / (2 * (terms - n) - 1) - t * t * series
    angle = tl.where(steep, 1.5707963267948966 - 4 * t * series, 4 * t * series)
    return tl.where(x < 0, -angle, angle)


@triton.jit
def add_parts(
    memory: tl.tensor, parts: tl.tensor, size: tl.tensor, rows: tl.constexpr, columns: tl.constexpr
) -> None:
    """Replace the first row of a ``parts`` by ``size`` matrix with the sum of its rows."""
    left = size * 0
    while left < size:
        column = left + tl.arange(0, columns)[None, :]
        total = tl.full((rows, columns), 0, tl.float32)
        top = parts * 0
        while top < parts:
            row = top + tl.arange(0, rows)[:, None]
            total += tl.load(memory + row * size + column, (row < parts) & (column < size), 0.0)
            top += rows
        tl.store(memory + column, tl.sum(total, 0, keep_dims=True), column < size)
        left += columns
