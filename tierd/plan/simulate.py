"""How long a step takes under a plan.

Before an op, the step waits for the evictions that must be gone, requests the fetches that are due and
waits for those that the op uses. After it, it requests evictions. A link serves each direction, or both
if it is shared, one tensor at a time in the order of the requests.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierd.plan.periods import Flags, Floats, Ints, running_total
from tierd.plan.trace import Link, Move, Trace

_MOST_STEPS, _TIMED_STEPS = 12, 6
"""Transfers that cross a step's end delay the next. If steps never settle, the last few are averaged."""


@dataclass(frozen=True, eq=False)
class Routes:
    """What moves where, one entry a move. Requests at one op are served in this order."""

    after: Ints
    before: Ints
    nbytes: Ints
    link: Ints
    writes: Flags
    returns: Flags

    def write_seconds(self, links: Sequence[Link]) -> Floats:
        speeds: Floats = np.array([link.write_bytes_per_second for link in links])
        return self.nbytes * self.writes / speeds[self.link]

    def read_seconds(self, links: Sequence[Link]) -> Floats:
        speeds: Floats = np.array([link.read_bytes_per_second for link in links])
        return self.nbytes * self.returns / speeds[self.link]


@dataclass(frozen=True, eq=False)
class Timing:
    gone_before: Ints
    fetch_at: Ints


@dataclass(frozen=True, eq=False)
class Replay:
    step_seconds: float
    written_at: Floats
    fetched_at: Floats
    """With `written_at`, when each transfer ends, from the start of the step that requests it."""


def step_seconds(trace: Trace, moves: Sequence[Move], links: Sequence[Link]) -> float:
    return replay(running_total(np.array(trace.ops)), *as_arrays(trace, moves, links), links).step_seconds


def as_arrays(trace: Trace, moves: Sequence[Move], links: Sequence[Link]) -> tuple[Routes, Timing]:
    sizes = {tensor.id: tensor.bytes for tensor in trace.tensors}
    numbers = {link.tier: number for number, link in enumerate(links)}
    rows = [
        (
            m.evict_after,
            m.next_use or 0,
            sizes[m.tensor],
            numbers[m.tier],
            m.writes,
            m.gone_before,
            m.fetch_at or 0,
        )
        for m in moves
    ]
    after, before, nbytes, link, writes, gone, fetch = np.array(rows, dtype=np.int64).reshape(-1, 7).T
    return Routes(after, before, nbytes, link, writes > 0, fetch > 0), Timing(gone, fetch)


def replay(starts: Floats, routes: Routes, timing: Timing, links: Sequence[Link]) -> Replay:
    """`starts` holds the ops' start times over two steps without stalls."""
    count, moves = len(starts) // 2, len(routes.after)
    ideal = float(starts[count])
    out, back = routes.writes.nonzero()[0], routes.returns.nonzero()[0]
    read_queues = np.array([2 * number + (not link.shared) for number, link in enumerate(links)], np.int64)

    # The events of one step, listed by kind in the order that they take at one op. A wait has no queue.
    ops = np.concatenate(
        (timing.gone_before[out], timing.fetch_at[back], routes.before[back], routes.after[out])
    )
    ops %= count
    order = ops.argsort(kind="stable")
    ops[len(ops) - len(out) :] += 1
    slots = np.concatenate((out, back + moves, back + moves, out))[order]
    waits = np.full(moves, -1)
    queues = np.concatenate((waits[out], read_queues[routes.link[back]], waits[back], 2 * routes.link[out]))
    seconds = np.concatenate((routes.write_seconds(links), routes.read_seconds(links)))[slots]
    events = [starts[ops[order]].tolist(), slots.tolist(), queues[order].tolist(), seconds.tolist()]
    crossing = [
        *out[timing.gone_before[out] >= count].tolist(),
        *(moves + back[(timing.fetch_at[back] < count) & (routes.before[back] >= count)]).tolist(),
    ]

    ends, free = [0.0] * (2 * moves), [0.0] * (2 * len(links))
    carried, steps = [0.0] * len(crossing), []
    while True:
        stalled = 0.0
        for now, slot, queue, duration in zip(*events, strict=True):
            if queue < 0:
                if ends[slot] - now > stalled:
                    stalled = ends[slot] - now
            else:
                now += stalled
                ends[slot] = free[queue] = (now if now > free[queue] else free[queue]) + duration
        step = ideal + stalled
        steps.append(step)
        previous, carried = carried, [max(0.0, ends[slot] - step) for slot in crossing]
        settled = all(abs(old - new) <= 1e-11 * step for old, new in zip(previous, carried, strict=True))
        if settled or len(steps) == _MOST_STEPS:
            times = np.array(ends)
            step = step if settled else sum(steps[-_TIMED_STEPS:]) / _TIMED_STEPS
            return Replay(step, times[:moves], times[moves:])
        free = [at - step for at in free]
        for slot, left in zip(crossing, carried, strict=True):
            ends[slot] = left
