"""Finds races in the log of a launch's loads and stores.

Nothing orders two programs, and only a barrier orders two warps of one program. Unordered accesses
to one address race if one reads what the other changes, or if they store different values.
"""

from typing import NamedTuple

import numpy as np


class _Accesses(NamedTuple):
    offset: np.ndarray
    program: np.ndarray
    warp: np.ndarray
    barriers: np.ndarray
    value: np.ndarray
    changes: np.ndarray


def logged(threads, offsets, values=0, changes=False):
    """Return the log's entry for one instruction. ``offsets`` has a column for each thread."""
    who = map(threads.taking_part, (threads.program, threads.warp, threads.barriers))
    return _Accesses(offsets, *who, values, changes)


def find(reads, writes):
    """Return words for where a race is, or None."""
    if not writes:
        return None
    log = _joined([*reads, *writes])
    is_write = np.arange(len(log.offset)) >= sum(x.offset.size for x in reads)
    order = np.lexsort((log.barriers, log.program, log.offset))
    log, is_write = _Accesses(*(x[order] for x in log)), is_write[order]
    new_address = np.diff(log.offset, prepend=-1) != 0
    if _conflicts(log, is_write, log.program, new_address):
        return "between programs"
    new_span = np.diff([log.offset, log.program, log.barriers], prepend=-1).any(0)
    if _conflicts(log, is_write, log.warp, new_span):
        return "between warps, with no barrier"
    return None


def _joined(entries):
    def column(at):
        parts = (np.broadcast_to(x[at], x.offset.shape).astype(np.int64).ravel() for x in entries)
        return np.concatenate([*parts])

    return _Accesses(*map(column, range(len(_Accesses._fields))))


def _conflicts(log, is_write, actor, starts_group):
    """Return whether different actors conflict inside any group of consecutive accesses."""
    starts, limits = np.flatnonzero(starts_group), np.iinfo(np.int64)

    def has(chosen):
        return np.logical_or.reduceat(chosen, starts)

    def varies(x, chosen):
        least = np.minimum.reduceat(np.where(chosen, x, limits.max), starts)
        return least < np.maximum.reduceat(np.where(chosen, x, limits.min), starts)

    is_read, is_change = ~is_write, log.changes != 0
    stale = has(is_read) & has(is_change) & varies(actor, is_read | is_change)
    return (stale | varies(actor, is_write) & varies(log.value, is_write)).any()
