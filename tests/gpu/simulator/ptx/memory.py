"""The device's memory as one launch sees it. It checks each address, and logs each access."""

import numpy as np

from .. import Fault
from . import races


class GlobalMemory:
    """``ends`` has, for each page of ``arena``, the offset at which its allocation ends."""

    def __init__(self, base, arena, ends, page):
        self._base, self._page = base, page
        self._bytes, self._ends = np.frombuffer(arena, np.uint8), np.frombuffer(ends, np.int64)
        self._reads, self._writes = [], []

    def load(self, threads, addresses, dtype, count):
        """Return ``count`` elements from each address, as that many rows."""
        offsets = self._offsets(addresses, dtype.itemsize, count)
        self._reads.append(races.logged(threads, offsets))
        return self._bytes.view(dtype)[offsets // dtype.itemsize]

    def store(self, threads, addresses, rows):
        offsets = self._offsets(addresses, rows.itemsize, len(rows))
        elements, indices = self._bytes.view(rows.dtype), offsets // rows.itemsize
        changes = elements[indices] != rows
        elements[indices] = rows
        if (elements[indices] != rows).any():
            raise Fault("a race between threads that store different values at one address")
        self._writes.append(races.logged(threads, offsets, rows, changes))

    def race(self):
        """Describe a race among the accesses so far, if there is one."""
        return races.find(self._reads, self._writes)

    def allocations_used(self):
        """Yield an address in each allocation that was used, and whether it was written."""
        for log, writes in ((self._reads, False), (self._writes, True)):
            if log:
                pages = np.concatenate([x[0].ravel() for x in log]) // self._page
                for end in np.unique(self._ends[pages]).tolist():
                    yield self._base + end - 1, writes

    def _offsets(self, addresses, size, count):
        first = addresses - self._base
        is_inside = first.min() >= 0 and first.max() < len(self._bytes)
        if not is_inside or (first + size * count > self._ends[first // self._page]).any():
            raise Fault("an address outside every live allocation")
        return first + size * np.arange(count)[:, None]
