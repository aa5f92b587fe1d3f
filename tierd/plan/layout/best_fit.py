"""SmartPool's rule: each buffer in turn takes the smallest gap among those that it overlaps in time."""

import bisect
from collections.abc import Iterator

import numpy as np

from tierd.plan.layout.spans import Integers, Spans

# Gaps are sought only among this many of the highest overlapping buffers. Without a bound, a step
# whose buffers nearly all overlap, as activations do, takes quadratic time.
NEIGHBOURS = 2048


def largest_first(spans: Spans) -> Integers:
    """The rule's order. Of two equal sizes, the longer life goes first."""
    return np.lexsort((spans.lower - spans.upper, -spans.size_bytes))


def best_fit(spans: Spans, order: Integers) -> Iterator[int]:
    """The offset of each buffer of `order`, one at a time, so that the caller can give up."""
    placed = _Placed(len(spans))
    columns = (column[order].tolist() for column in (spans.lower, spans.upper, spans.size_bytes))
    for lower, upper, size_bytes in zip(*columns, strict=True):
        offset = placed.smallest_gap(lower, upper, size_bytes)
        placed.add(lower, upper, offset, offset + size_bytes)
        yield offset


class _Placed:
    """The buffers that have an offset, sorted by their tops."""

    def __init__(self, most: int) -> None:
        self._lower, self._upper = np.zeros((2, most + 1), np.int32)
        self._offset, self._top = np.zeros((2, most + 1), np.int64)
        # Shifting a memoryview is one memmove, where NumPy would copy element by element.
        self._columns = [column.data for column in (self._lower, self._upper, self._offset, self._top)]
        # The ground: an empty buffer that overlaps all, so that the gap at offset 0 is like any other.
        self._upper[0] = most
        self._count = 1

    def add(self, lower: int, upper: int, offset: int, top: int) -> None:
        count = self._count
        at = bisect.bisect(self._columns[-1], top, 0, count)
        for column, value in zip(self._columns, (lower, upper, offset, top), strict=True):
            column[at + 1 : count + 1] = column[at:count]
            column[at] = value
        self._count += 1

    def smallest_gap(self, lower: int, upper: int, size_bytes: int) -> int:
        """Where it starts; or, if no gap is large enough, the top of all that overlaps."""
        start = max(self._count - 2 * NEIGHBOURS, 0)
        neighbours = self._overlapping(lower, upper, start)
        if start and len(neighbours) < NEIGHBOURS:
            start, neighbours = 0, self._overlapping(lower, upper, 0)
        downwards = neighbours[: -NEIGHBOURS - 2 : -1] + start
        tops = self._top[downwards]
        gaps = np.minimum.accumulate(self._offset[downwards])[:-1] - tops[1:]
        fitting = (gaps >= size_bytes).nonzero()[0][::-1]
        return int(tops[fitting[gaps[fitting].argmin()] + 1] if len(fitting) else tops[0])

    def _overlapping(self, lower: int, upper: int, start: int) -> Integers:
        window = slice(start, self._count)
        found: Integers = ((self._lower[window] < upper) & (self._upper[window] > lower)).nonzero()[0]
        return found
