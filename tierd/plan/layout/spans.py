"""Buffers as arrays, on the shortest time axis that keeps every overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierd.errors import SettingError
from tierd.plan.layout.buffers import Buffer

Integers = NDArray[np.int64]

# Leaves the solver room to double and add offsets in 64 bits.
MOST_BYTES = 1 << 59


@dataclass(frozen=True, eq=False)
class Spans:
    """Time is counted in sections: the moments when a birth is followed by a death.

    Whatever lives at any other moment also lives, all together, in some section.
    """

    lower: Integers
    upper: Integers
    size_bytes: Integers

    @staticmethod
    def of(buffers: Sequence[Buffer]) -> "Spans":
        """Each buffer must have a size and a lifetime."""
        if (total_bytes := sum(b.size for b in buffers)) > MOST_BYTES:
            raise SettingError(
                f"size: the buffers add up to {total_bytes:,} bytes, and a layout can hold {MOST_BYTES:,}."
            )
        times = sorted({b.lower for b in buffers} | {b.upper for b in buffers})
        rank = {time: index for index, time in enumerate(times)}
        return _in_sections(
            np.array([rank[b.lower] for b in buffers]),
            np.array([rank[b.upper] for b in buffers]),
            np.array([b.size for b in buffers], np.int64),
        )

    def __len__(self) -> int:
        return len(self.lower)

    def only(self, members: Integers) -> "Spans":
        return _in_sections(self.lower[members], self.upper[members], self.size_bytes[members])

    def load_bytes(self) -> Integers:
        """What lives in each section."""
        changes = np.zeros(self.upper.max() + 1, np.int64)
        np.add.at(changes, self.lower, self.size_bytes)
        np.subtract.at(changes, self.upper, self.size_bytes)
        return changes.cumsum()[:-1]


def _in_sections(lower: Integers, upper: Integers, size_bytes: Integers) -> Spans:
    births = np.sort(lower)
    sections = np.unique(births[births.searchsorted(upper) - 1])
    return Spans(sections.searchsorted(lower), sections.searchsorted(upper), size_bytes)
