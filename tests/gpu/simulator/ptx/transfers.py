"""The instructions that move values: between registers, between threads, and to and from memory."""

import numpy as np

from .. import Fault
from .parser import DTYPES
from .threads import WARP, unsigned

_U16, _U32 = DTYPES["u16"], DTYPES["u32"]


def _move(threads, instruction):
    """Either operand may be a vector, which holds the other's bits in pieces."""
    (target, source), dtype = instruction.operands, instruction.dtypes[0]
    if isinstance(source, list):
        pieces = [threads.read(x, unsigned(dtype.itemsize // len(source))) for x in source]
        threads.write(target, np.stack(pieces, 1).view(dtype)[:, 0])
    elif isinstance(target, list):
        whole = np.ascontiguousarray(threads.read(source, dtype))
        pieces = whole.view(unsigned(dtype.itemsize // len(target))).reshape(-1, len(target))
        for register, piece in zip(target, pieces.T, strict=True):
            threads.write(register, piece.copy())
    else:
        threads.write(target, threads.read(source, dtype))


def _shuffle(threads, instruction):
    target, *sources = instruction.operands
    x, lane, last_lane = (threads.read(source, _U32) for source in sources[:3])
    assert (last_lane == WARP - 1).all()
    lane = {"bfly": threads.lane ^ lane, "idx": lane % WARP}[instruction.modifiers[1]]
    threads.write(target, x[threads.index - threads.lane + lane])


def _reduce_warp(threads, instruction):
    (target, source, members), dtype = instruction.operands, instruction.dtypes[0]
    assert (threads.read(members, _U32) == 2**WARP - 1).all()
    function = {"max": np.maximum, "min": np.minimum, "add": np.add}[instruction.modifiers[1]]
    totals = function.reduce(threads.read(source, dtype).reshape(-1, WARP), 1, dtype)
    threads.write(target, totals.repeat(WARP))


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _is_shared(instruction):
    return any(x.startswith("shared") for x in instruction.modifiers)


def _aligned_addresses(threads, operand, size):
    addresses = threads.taking_part(threads.address(operand))
    if (addresses & (size - 1)).any():
        raise Fault("a misaligned address")
    return addresses


def _shared_elements(threads, addresses, dtype, count):
    """Return, for each thread, the indices of ``count`` elements of its shared memory."""
    if (
        addresses.min() < 0
        or addresses.max() + count * dtype.itemsize > threads.kernel.shared_bytes
    ):
        raise Fault("an address outside shared memory")
    first = (addresses + threads.taking_part(threads.shared_start)) // dtype.itemsize
    return first + np.arange(count)[:, None]


def _load(threads, instruction):
    (targets, source), dtype = instruction.operands, instruction.dtypes[0]
    targets = _listed(targets)
    if instruction.modifiers[0].startswith("param"):
        threads.write(
            targets[0], np.full(len(threads.index), threads.arguments[source.base], dtype)
        )
        return
    addresses = _aligned_addresses(threads, source, dtype.itemsize * len(targets))
    if _is_shared(instruction):
        rows = threads.shared.view(dtype)[_shared_elements(threads, addresses, dtype, len(targets))]
    else:
        rows = threads.memory.load(threads, addresses, dtype, len(targets))
    for register, row in zip(targets, rows, strict=True):
        threads.write(register, threads.spread(row))


def _store(threads, instruction):
    (target, sources), dtype = instruction.operands, unsigned(instruction.dtypes[0].itemsize)
    rows = np.stack([threads.taking_part(threads.read(x, dtype)) for x in _listed(sources)])
    addresses = _aligned_addresses(threads, target, dtype.itemsize * len(rows))
    if _is_shared(instruction):
        threads.shared.view(dtype)[_shared_elements(threads, addresses, dtype, len(rows))] = rows
    else:
        threads.memory.store(threads, addresses, rows)


def _matrix_elements(threads, instruction, address, matrix):
    """Return the indices of each thread's two halves of an 8 by 8 matrix in shared memory.

    Eight lanes give the addresses of its rows, and each row is spread over four lanes.
    """
    starts = (threads.address(address) + threads.shared_start) // 2
    rows, columns = threads.lane[:, None] // 4, threads.lane[:, None] % 4 * 2 + np.arange(2)
    if "trans" in instruction.modifiers:
        rows, columns = columns, rows
    first_lane = (threads.index - threads.lane)[:, None] + 8 * matrix
    return threads.taking_part(starts[first_lane + rows] + columns)


def _load_matrices(threads, instruction):
    targets, source = instruction.operands
    for matrix, register in enumerate(_listed(targets)):
        halves = threads.shared.view(_U16)[_matrix_elements(threads, instruction, source, matrix)]
        threads.write(register, threads.spread(halves.view(_U32)[:, 0]))


def _store_matrices(threads, instruction):
    target, sources = instruction.operands
    for matrix, register in enumerate(_listed(sources)):
        halves = threads.taking_part(threads.read(register, _U32)).copy().view(_U16).reshape(-1, 2)
        threads.shared.view(_U16)[_matrix_elements(threads, instruction, target, matrix)] = halves


HANDLERS = {
    "mov": _move,
    "cvta": _move,
    "shfl": _shuffle,
    "redux": _reduce_warp,
    "ld": _load,
    "st": _store,
    "ldmatrix": _load_matrices,
    "stmatrix": _store_matrices,
}
