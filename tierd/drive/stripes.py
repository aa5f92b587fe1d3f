"""One copy over several drives: which drive takes each part of it, and finding those parts again."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tierd.drive.extents import Extent
from tierd.sizes import MIB, round_up

_LEAST_PART_BYTES = MIB
_MOST_PARTS = 128


@dataclass(frozen=True)
class Queue:
    """A drive as a write finds it."""

    backlog_seconds: float
    write_bytes_per_second: float
    room_bytes: int


def deal(nbytes: int, queues: Sequence[Queue]) -> list[int] | None:
    """Each drive's bytes, when each chunk goes to the drive that will finish it first. None if they are full.

    Any order of a drive's chunks ends at the same time, so they can lie together in one extent.
    """
    dealt = [0] * len(queues)
    for size in _sizes(nbytes):
        ends = [
            (queue.backlog_seconds + (taken + size) / queue.write_bytes_per_second, index)
            for index, (queue, taken) in enumerate(zip(queues, dealt, strict=True))
            if taken + size <= queue.room_bytes
        ]
        if not ends:
            return None
        dealt[min(ends)[1]] += size
    return dealt


def _sizes(nbytes: int) -> list[int]:
    """The last chunk takes the remainder, which is not worth a request of its own."""
    part_bytes = round_up(max(1, nbytes // _MOST_PARTS), _LEAST_PART_BYTES)
    before = max(0, round(nbytes / part_bytes) - 1)
    return [*[part_bytes] * before, nbytes - before * part_bytes]


class Stripes:
    """Extents, one after the other. They stand in for both an extent and the file that it is in."""

    offset = 0

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.extents = extents
        self.name = " and ".join(extent.file.name for extent in extents)
        *self._starts, self.nbytes = itertools.accumulate((extent.nbytes for extent in extents), initial=0)

    @property
    def file(self) -> "Stripes":
        return self

    def parts(self, start: int, stop: int) -> Iterator[tuple[Extent, int, int]]:
        """For each extent that a range touches: where the extent starts, and the range ends in it."""
        for index in range(bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            extent, first = self.extents[index], self._starts[index]
            yield extent, first, min(stop, first + extent.nbytes)
