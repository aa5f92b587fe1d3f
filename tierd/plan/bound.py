"""What no plan can beat: the least memory, and the least time."""

from collections.abc import Sequence

import numpy as np

from tierd.plan.periods import Flags, Floats, Ints, Periods
from tierd.plan.trace import Link, Trace


def least_load(periods: Periods) -> Ints:
    """For each op, the bytes in use when all that can leave has left."""
    return periods.load_without(np.ones(len(periods), dtype=np.bool_))


def lower_bound(trace: Trace, memory_bytes: int, links: Sequence[Link]) -> float:
    """No plan that only moves tensors, and keeps the limit wherever that can be done, has a shorter step."""
    return least_seconds(Periods.of(trace), memory_bytes, links)


def least_seconds(periods: Periods, memory_bytes: int, links: Sequence[Link]) -> float:
    if not links or not len(periods):
        return periods.ideal_seconds
    excess = periods.load - np.maximum(memory_bytes, least_load(periods))
    reads = [link.read_bytes_per_second for link in links]
    writes = [link.write_bytes_per_second for link in links]
    round_trips = [
        1 / (1 / read + 1 / write) if link.shared else min(read, write)
        for link, read, write in zip(links, reads, writes, strict=True)
    ]

    def seconds_for_excess(exempt: Flags, speeds: Sequence[float]) -> Floats:
        nbytes = np.maximum(0, excess - periods.load + periods.load_without(exempt))
        return _seconds_to_move(nbytes, links, speeds)

    # An op's excess leaves before it starts and returns after it ends. Persistent tensors are exempt, since
    # they may do either in another step.
    starts, ends = periods.starts[: periods.count], periods.starts[1 : periods.count + 1]
    stalled = np.maximum.accumulate(np.maximum(0, seconds_for_excess(periods.persistent, writes) - starts))
    returned = ends + seconds_for_excess(periods.persistent | ~periods.returns, reads)

    # Whenever they do it, each step reads the excess once and writes the part of it that changes.
    unchanging = periods.persistent & (periods.last_version == 0)
    bounds = (
        stalled + np.maximum(periods.ideal_seconds, returned),
        seconds_for_excess(~periods.returns, reads),
        seconds_for_excess(unchanging, writes),
        seconds_for_excess(unchanging | ~periods.returns, round_trips),
    )
    return max(float(bound.max()) for bound in bounds)


def _seconds_to_move(nbytes: Ints, links: Sequence[Link], speeds: Sequence[float]) -> Floats:
    """All links work at once, each until its tier is full."""
    most = int(nbytes.max())
    rooms = [most if link.capacity_bytes is None else min(most, link.capacity_bytes) for link in links]
    times = sorted({0.0, *(room / speed for room, speed in zip(rooms, speeds, strict=True))})
    moved = [
        sum(min(room, speed * time) for room, speed in zip(rooms, speeds, strict=True)) for time in times
    ]
    return np.asarray(np.interp(nbytes, moved, times))
