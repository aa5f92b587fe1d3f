"""What no plan can beat: the least memory, and the least time."""

from collections.abc import Sequence

import numpy as np

from tierd.plan.periods import Flags, Floats, Ints, Periods
from tierd.plan.trace import Link, Trace

_PIVOTS = 128


def least_load(periods: Periods) -> Ints:
    """For each op, the bytes in use when all that can leave has left."""
    return periods.load_without(np.ones(len(periods), dtype=np.bool_))


def lower_bound(trace: Trace, memory_bytes: int, links: Sequence[Link]) -> float:
    """No plan that only moves tensors, and keeps the limit wherever that can be done, has a shorter step."""
    periods = Periods.of(trace)
    by_windows = periods.ideal_seconds + (_window_stalls(periods, memory_bytes, links) if links else 0.0)
    return max(least_seconds(periods, memory_bytes, links), by_windows)


def least_seconds(periods: Periods, memory_bytes: int, links: Sequence[Link]) -> float:
    """The part of `lower_bound` that is quick to find."""
    if not links or not len(periods):
        return periods.ideal_seconds
    excess = periods.load - np.maximum(memory_bytes, least_load(periods))
    reads, writes, round_trips = _speeds(links)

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


def _window_stalls(periods: Periods, memory_bytes: int, links: Sequence[Link]) -> float:
    """The stalls of the worst set of windows between sampled ops.

    What is idle at a window's start and used in it must come back in it, but for what fits on the device.
    Likewise, what changes in it and is idle at its end must be written in it.
    """
    count, starts = periods.count, periods.starts
    pivots = np.unique(np.linspace(0, count - 1, _PIVOTS).astype(np.int64))
    room = np.maximum(0, memory_bytes - least_load(periods))[pivots]
    changed = periods.writing(np.arange(len(periods)))
    read, written = np.zeros((2, len(pivots), len(pivots)))
    for place, op in enumerate(pivots.tolist()):
        here = (periods.after < op) & (op < periods.before)
        back = periods.returns & (here | (op + count < periods.before))
        used_by = pivots.searchsorted(periods.before[back] - count * ~here[back])
        read[place] = np.bincount(used_by, periods.nbytes[back], len(pivots) + 1)[:-1].cumsum() - room[place]
        left_from = pivots.searchsorted(periods.after[here & changed], "right")
        sizes = np.bincount(left_from, periods.nbytes[here & changed], len(pivots) + 1)
        written[:, place] = sizes[:0:-1].cumsum()[::-1] - room[place]

    reads, writes, _ = _speeds(links)
    both = sum(max(r, w) if link.shared else r + w for link, r, w in zip(links, reads, writes, strict=True))
    busy = np.maximum.reduce([read / sum(reads), written / sum(writes), (read + written) / both])
    stalls = busy - (starts[pivots] - starts[pivots + 1, None])
    worst = np.zeros(len(pivots))
    for end in range(1, len(pivots)):
        worst[end] = max(worst[end - 1], (worst[:end] + stalls[:end, end]).max())
    return float(worst[-1])


def _speeds(links: Sequence[Link]) -> tuple[list[float], list[float], list[float]]:
    """Of each link: for reading bytes, for writing them, and for doing both."""
    reads = [link.read_bytes_per_second for link in links]
    writes = [link.write_bytes_per_second for link in links]
    round_trips = [
        1 / (1 / read + 1 / write) if link.shared else min(read, write)
        for link, read, write in zip(links, reads, writes, strict=True)
    ]
    return reads, writes, round_trips


def _seconds_to_move(nbytes: Ints, links: Sequence[Link], speeds: Sequence[float]) -> Floats:
    """All links work at once, each until its tier is full."""
    most = int(nbytes.max())
    rooms = [most if link.capacity_bytes is None else min(most, link.capacity_bytes) for link in links]
    times = sorted({0.0, *(room / speed for room, speed in zip(rooms, speeds, strict=True))})
    moved = [
        sum(min(room, speed * time) for room, speed in zip(rooms, speeds, strict=True)) for time in times
    ]
    return np.asarray(np.interp(nbytes, moved, times))
