"""The swap planner: which idle periods are spent away, and when each tensor leaves and returns.

Transfers only hide behind compute if there is room for tensors on their way out and in, and that room
is bought by evicting more. So the planner tries a few amounts of it, starting from none, and keeps the
plan that the simulator finds cheapest.
"""

import heapq
from collections import defaultdict
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from tierd.plan import simulate
from tierd.plan.periods import Load, Period, idle_periods
from tierd.plan.trace import Link, Move, Plan, Trace

_ROOM_FRACTIONS = (0.0, 0.03, 0.06, 0.12, 0.25, 0.4)
"""Of the memory that the planner controls."""
_WRITE_WEIGHT = 3.0
"""A write wears the drive, so it counts as this many reads when periods are ranked."""
_TRAFFIC_COST = 0.1
"""A second of hidden transfer is worth avoiding for this many seconds of stall."""
_LEAD = 3.0
"""A prefetch starts early enough for a link that is this many times slower than measured."""


def plan_swaps(trace: Trace, memory_bytes: int, link: Link | None) -> Plan:
    """Keep `trace` within `memory_bytes`, or as near to it as any plan can."""
    trace.check()
    unplanned = Load.of(trace)
    ideal = float(sum(trace.ops))
    if unplanned.peak <= memory_bytes or link is None:
        return Plan(ideal, ideal, unplanned.peak)

    periods = [period for period in idle_periods(trace) if period.tensor.bytes]
    starts = np.concatenate([[0.0], np.tile(trace.ops, 2).cumsum()])
    sizes = {tensor.id: tensor.bytes for tensor in trace.tensors}
    controlled = max(0, memory_bytes - min(trace.unmanaged_bytes, default=0))
    best: tuple[float, Plan] | None = None
    for fraction in _ROOM_FRACTIONS:
        load = Load(unplanned.nbytes.copy())
        chosen = _choose(trace, periods, load, memory_bytes - int(fraction * controlled))
        moves = _schedule(periods, chosen, load, memory_bytes, starts, link)
        seconds = simulate.step_seconds(trace, moves, link)
        written = sum(sizes[move.tensor] for move in moves if move.writes)
        read = sum(sizes[move.tensor] for move in moves if move.fetch_at is not None)
        traffic = written / link.write_bytes_per_second + read / link.read_bytes_per_second
        cost = seconds + _TRAFFIC_COST * traffic
        if best is None or cost < best[0]:
            away = sum(sizes[name] for name in {move.tensor for move in moves})
            best = cost, Plan(seconds, ideal, load.peak, moves, away, written)
        if seconds <= ideal * (1 + 1e-9):
            break
    assert best is not None
    return best[1]


def _choose(trace: Trace, periods: list[Period], load: Load, target_bytes: int) -> set[Period]:
    """Pick periods until `load` is within `target_bytes`, and take them off it."""
    count = len(trace.ops)
    over = (np.array(trace.ops) + 1e-9) * (load.nbytes > target_bytes)
    seconds_over = np.concatenate([[0.0], np.tile(over, 2).cumsum()])

    def rank(period: Period) -> tuple[bool, float]:
        # A gradient that accumulates would be written again for each micro-batch, so it goes last.
        accumulates = period.tensor.kind == "gradient" and period.after < max(period.tensor.writes, default=0)
        relief = seconds_over[period.before] - seconds_over[period.after + 1]
        return accumulates, -relief / (0.1 + period.returns + _WRITE_WEIGHT * period.changed)

    ranked = sorted(periods, key=rank)
    opening = defaultdict[int, list[tuple[int, int]]](list)
    for place, period in enumerate(ranked):
        opening[period.after + 1].append((place, period.before))
        if period.before > count:
            opening[0].append((place, period.before - count))

    chosen: set[Period] = set()
    open_now: list[tuple[int, int]] = []
    for op in range(count):
        for entry in opening.get(op, ()):
            heapq.heappush(open_now, entry)
        while load.nbytes[op] > target_bytes and open_now:
            place, before = heapq.heappop(open_now)
            if before > op and (period := ranked[place]) not in chosen:
                chosen.add(period)
                load.add(period.after + 1, period.before, -period.tensor.bytes)

    for period in reversed(ranked):  # Later picks can make an earlier one needless.
        ops = period.after + 1, period.before
        if period in chosen and not len(load.ops_above(*ops, target_bytes - period.tensor.bytes)):
            chosen.remove(period)
            load.add(*ops, period.tensor.bytes)
    return chosen


def _needing_writes(periods: list[Period], chosen: set[Period]) -> set[Period]:
    """The chosen periods before which the tensor has changed since it last left."""
    writing = set()
    for _, group in groupby(periods, key=lambda period: period.tensor.id):
        own = list(group)
        changed = False
        for period in own * (2 if own[0].tensor.persistent else 1):
            changed |= period.changed
            if changed and period in chosen:
                writing.add(period)
                changed = False
    return writing


def _schedule(
    periods: list[Period],
    chosen: set[Period],
    load: Load,
    memory_bytes: int,
    starts: NDArray[np.float64],
    link: Link,
) -> tuple[Move, ...]:
    """Spend the free memory on time: first for each write, then for reads, then for queued writes."""
    ordered = sorted((period for period in periods if period in chosen), key=lambda period: period.after)
    writing = _needing_writes(periods, chosen)
    gone = {period: period.after + 1 for period in ordered}
    fetch = {period: period.before for period in ordered}

    def linger(period: Period, until_seconds: float) -> None:
        wanted = min(int(np.searchsorted(starts, until_seconds)), fetch[period] - 1)
        if wanted > gone[period]:
            full = load.ops_above(gone[period], wanted, memory_bytes - period.tensor.bytes)
            stop = int(full[0]) if len(full) else wanted
            load.add(gone[period], stop, period.tensor.bytes)
            gone[period] = stop

    writes = [(p, p.tensor.bytes / link.write_bytes_per_second) for p in ordered if p in writing]
    for period, seconds in writes:
        linger(period, starts[period.after + 1] + seconds)

    reads = sorted((period for period in ordered if period.returns), key=lambda period: period.before)
    start_by, latest = {}, float("inf")
    for period in reversed(reads):
        latest = min(latest, starts[period.before]) - _LEAD * period.tensor.bytes / link.read_bytes_per_second
        start_by[period] = latest
    for period in reads:
        wanted = max(int(np.searchsorted(starts, start_by[period], "right")) - 1, gone[period] + 1)
        full = load.ops_above(wanted, period.before, memory_bytes - period.tensor.bytes)
        fetch[period] = int(full[-1]) + 1 if len(full) else min(wanted, period.before)
        load.add(fetch[period], period.before, period.tensor.bytes)

    link_free = 0.0
    for period, seconds in writes:
        link_free = max(link_free, starts[period.after + 1]) + _LEAD * seconds
        linger(period, link_free)

    return tuple(
        Move(
            period.tensor.id,
            link.tier,
            period.after,
            gone[period],
            fetch[period] if period.returns else None,
            period.before if period.returns else None,
            period in writing,
        )
        for period in sorted(ordered, key=lambda period: period.before)
    )
