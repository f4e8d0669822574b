"""The instructions that compute, with a GPU's departures from a CPU's floating point.

Those are flushing to zero, approximate division and roots, and the one pattern of bits for NaN.
"""

import numpy as np

from .parser import DTYPES

_F16, _F32, _F64, _U32, _U64, _PRED = map(DTYPES.get, ("f16", "f32", "f64", "u32", "u64", "pred"))
_NAN = np.uint32(0x7FFFFFFF).view(_F32)
_UNSUPPORTED = frozenset({"rz", "rm", "rp", "sat", "cc", "relu", "f16x2", "bf16", "bf16x2"})
_TO_WHOLE = {"rmi": np.floor, "rzi": np.trunc, "rni": np.rint, "rpi": np.ceil}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
}


def compute(threads, instruction):
    """Run an instruction of `_FORMULAS`, whose sources all have its type."""
    (target, *sources), modifiers = instruction.operands, instruction.modifiers
    assert _UNSUPPORTED.isdisjoint(modifiers)
    values = [threads.read(x, instruction.dtypes[-1]) for x in sources]
    if "f32x2" in modifiers:
        values = [np.ascontiguousarray(x).view(_F32) for x in values]
    if "ftz" in modifiers:
        values = map(_flushed, values)
    result = _FORMULAS[instruction.name](modifiers, *values)
    if result.dtype == _F32:
        if "ftz" in modifiers:
            result = _flushed(result)
        if instruction.name not in ("abs", "neg", "copysign") and np.isnan(result.min()):
            result = np.where(np.isnan(result), _NAN, result)
    threads.write(target, result.view(_U64) if "f32x2" in modifiers else result)


def _flushed(x):
    return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x) if x.dtype == _F32 else x


def _approximated(x, exact_for):
    """Move float32 by up to one last bit, except where ``exact_for`` is a power of two."""
    if x.dtype != _F32:
        return x
    bits = x.view(_U32)
    moved = bits + (bits * np.uint32(0x9E3779B1) >> 20) % 3 - 1  # always the same for one value
    is_ordinary = (abs(x) > 1e-37) & (abs(x) < 1e38) & (exact_for.view(_U32) & 0x7FFFFF != 0)
    return np.where(is_ordinary, moved, bits).view(_F32)


def _widened(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def _multiply(modifiers, a, b):
    if "hi" in modifiers:  # in Python's integers, as the product may have 128 bits
        return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)
    return _widened(a) * b if "wide" in modifiers else a * b


def _fused_multiply_add(modifiers, a, b, c):
    return (a.astype(np.longdouble if a.dtype == _F64 else _F64) * b + c).astype(a.dtype)


def _divide(modifiers, a, b):
    if a.dtype.kind != "f":
        return (a - np.fmod(a, b)) // b  # towards zero
    return a / b if "rn" in modifiers else _approximated(a / b, exact_for=b)


def _rounded_once(function):
    def formula(modifiers, x):
        result = function(x.astype(_F64)).astype(x.dtype)
        return _approximated(result, exact_for=result) if "approx" in modifiers else result

    return formula


def _compare(modifiers, a, b):
    """A name that ends in u, for unordered, also holds where either side is NaN."""
    name = modifiers[0]
    if a.dtype.kind != "f":
        return _COMPARISONS[name](a, b)
    unordered = np.isnan(a) | np.isnan(b)
    if name in ("nan", "num"):
        return unordered == (name == "nan")
    result = _COMPARISONS[name[:2]](a, b)
    return result | unordered if name.endswith("u") else result & ~unordered


def _joined(low, high):
    return high.astype(_U64) << 32 | low


def _permute_bytes(modifiers, low, high, selectors):
    assert modifiers == ("b32",)
    both, result = _joined(low, high), np.zeros_like(low)
    for at in range(4):
        selector = selectors >> 4 * at
        byte = (both >> 8 * (selector & 7)).astype(_U32) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * at  # 8 spreads the sign
    return result


def _funnel_shift(modifiers, low, high, count):
    both, count = _joined(low, high), count % 32 if "wrap" in modifiers else np.minimum(count, 32)
    return (both << count >> 32 if "l" in modifiers else both >> count).astype(_U32)


def _plain(function):
    return lambda modifiers, *values: function(*values)


_FORMULAS = {
    "add": _plain(np.add),
    "sub": _plain(np.subtract),
    "neg": _plain(np.negative),
    "abs": _plain(np.abs),
    "rem": _plain(np.fmod),
    "and": _plain(np.bitwise_and),
    "or": _plain(np.bitwise_or),
    "xor": _plain(np.bitwise_xor),
    "not": _plain(np.invert),
    "copysign": _plain(lambda sign, size: np.copysign(size, sign)),
    "max": lambda modifiers, a, b: (np.maximum if "NaN" in modifiers else np.fmax)(a, b),
    "min": lambda modifiers, a, b: (np.minimum if "NaN" in modifiers else np.fmin)(a, b),
    "mul": _multiply,
    "fma": _fused_multiply_add,
    "div": _divide,
    "sqrt": _rounded_once(np.sqrt),
    "rsqrt": _rounded_once(lambda x: 1 / np.sqrt(x)),
    "rcp": _rounded_once(np.reciprocal),
    "setp": _compare,
    "prmt": _permute_bytes,
    "shf": _funnel_shift,
}


def _multiply_add(threads, instruction):
    (target, a, b, c), dtype = instruction.operands, instruction.dtypes[0]
    product = _multiply(instruction.modifiers, threads.read(a, dtype), threads.read(b, dtype))
    threads.write(target, product + threads.read(c, product.dtype))


def _select(threads, instruction):
    (target, a, b, condition), dtype = instruction.operands, instruction.dtypes[0]
    choices = (threads.read(a, dtype), threads.read(b, dtype))
    threads.write(target, np.where(threads.read(condition, _PRED), *choices))


def _shift(threads, instruction):
    """numpy, like PTX, shifts every bit out when the count is the width or more."""
    (target, source, count), dtype = instruction.operands, instruction.dtypes[0]
    x, count = threads.read(source, dtype), np.minimum(threads.read(count, _U32), 64).astype(dtype)
    threads.write(target, x << count if instruction.name == "shl" else x >> count)


def _bit_field(threads, instruction):
    """Extract or insert a field, whose place is written in the instruction."""
    (target, *sources, start, length), dtype = instruction.operands, instruction.dtypes[0]
    start, length, width = int(start, 0), int(length, 0), 8 * dtype.itemsize
    assert start + length <= width
    x, *into = (threads.read(source, dtype) for source in sources)
    if instruction.name == "bfe":
        threads.write(target, x << width - start - length >> width - length)
    else:
        field = dtype.type(2**length - 1 << start)
        threads.write(target, into[0] & ~field | x << start & field)


def _convert(threads, instruction):
    (target, *sources), (to, source_dtype) = instruction.operands, instruction.dtypes
    modifiers, values = instruction.modifiers, [threads.read(x, source_dtype) for x in sources]
    if "f16x2" in modifiers:  # the first source goes to the upper half
        threads.write(target, np.stack(values[::-1], 1).astype(_F16).view(_U32)[:, 0])
        return
    assert _UNSUPPORTED.isdisjoint(modifiers)
    x = _flushed(values[0]) if "ftz" in modifiers else values[0]
    if modifiers[0] in _TO_WHOLE:
        x = _TO_WHOLE[modifiers[0]](x)
    if x.dtype.kind == "f" and to.kind != "f":  # it saturates, and NaN becomes 0
        x = np.nan_to_num(x.astype(np.longdouble)).clip(np.iinfo(to).min, np.iinfo(to).max)
    threads.write(target, x.astype(to))


#: The instructions whose operands differ in type.
HANDLERS = {
    "mad": _multiply_add,
    "selp": _select,
    "shl": _shift,
    "shr": _shift,
    "bfe": _bit_field,
    "bfi": _bit_field,
    "cvt": _convert,
}
