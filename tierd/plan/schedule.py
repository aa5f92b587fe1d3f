"""Spending spare memory on time: how long each write may linger, and how early each fetch starts.

A write holds its memory for some ops after its period starts, and a fetch for some before it ends. Seen
backwards in time a fetch is a write, so one routine serves both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierd.plan.periods import Floats, Ints, Periods, stacked
from tierd.plan.simulate import Routes, Timing
from tierd.plan.trace import Link

Slowdowns = Sequence[tuple[float, float]]
"""For writes and for reads: how many times slower than measured a link is allowed to be."""


@dataclass(frozen=True, eq=False)
class _Queue:
    """The transfers of one link in one direction, with ops counted from the end for fetches."""

    backwards: bool
    moves: Ints
    first_ops: Ints
    nbytes: Ints
    seconds: Floats
    starts: Floats

    def wanted_ops(self, slowdown: float) -> Ints:
        """How many ops each needs in order to cause no stall, on a link that is `slowdown` times slower."""
        count = len(self.starts) // 2
        if slowdown == math.inf:
            return np.full(len(self.moves), count)
        seconds = slowdown * self.seconds
        busy = seconds.cumsum()
        idle = np.maximum.accumulate(self.starts[self.first_ops] - busy + seconds)
        from_last_step = busy[-1] + idle[-1] - self.starts[count]
        done_by: Ints = self.starts.searchsorted(busy + np.maximum(idle, from_last_step))
        return done_by - self.first_ops

    def stretch(self, granted: Ints, wanted: Ints, spare: Ints) -> tuple[Ints, Ints]:
        """Grant more ops within `spare`; where it runs short, the oldest transfer gives way.

        Returns the ops that each has then, and the memory that the new ones take.
        """
        count = len(spare)
        short = (granted < wanted).nonzero()[0]
        if not len(short):
            return granted, np.zeros(count, dtype=np.int64)
        starts = (self.first_ops[short] + granted[short]) % count
        order = starts.argsort(kind="stable")
        short, starts = short[order], starts[order]
        nbytes = self.nbytes[short]
        joined = np.zeros(count, dtype=np.int64)
        np.add.at(joined, starts, nbytes)
        joined = joined.cumsum()
        must_be_gone = joined - (spare[::-1] if self.backwards else spare)
        must_be_gone = np.maximum.accumulate(np.concatenate((must_be_gone, must_be_gone + joined[-1])))
        stops = must_be_gone.searchsorted(nbytes.cumsum() - nbytes, "right")
        more = np.minimum(stops - starts, (wanted - granted)[short])
        taken = stacked(starts, starts + more, nbytes, count)
        granted = granted.copy()
        granted[short] += more
        return granted, taken[::-1] if self.backwards else taken


def schedule(
    periods: Periods, routes: Routes, links: Sequence[Link], spare: Ints, slowdowns: Slowdowns
) -> tuple[Timing, Ints]:
    """Serve the links' needs at each of `slowdowns` in turn. Returns the timing, and the memory it takes."""
    queues = _queues(periods, routes, links)
    granted = np.zeros((2, len(routes.after)), dtype=np.int64)
    most_ops = routes.before - routes.after - 2
    left = spare.copy()

    def offer(queue: _Queue, wanted: Ints, room: Ints) -> tuple[Ints, Ints]:
        own, other = granted[int(queue.backwards)], granted[int(not queue.backwards)]
        return queue.stretch(own[queue.moves], np.minimum(wanted, (most_ops - other)[queue.moves]), room)

    def grant(queue: _Queue, ops: Ints, taken: Ints) -> None:
        granted[int(queue.backwards), queue.moves] = ops
        np.subtract(left, taken, out=left)

    for turn, by_direction in enumerate(slowdowns):
        wants = [(queue, queue.wanted_ops(by_direction[queue.backwards])) for queue in queues]
        if turn == 0:
            offers = [offer(queue, wanted, spare) for queue, wanted in wants]
            asked = sum((taken for _, taken in offers), np.zeros_like(spare))
            for queue, (ops, taken) in zip(queues, offers, strict=True):
                grant(queue, ops, taken)
            if (asked <= spare).all() and (granted[0] + granted[1] <= most_ops).all():
                continue
            # The queues compete, so each first gets a part of the memory in line with what it asks.
            granted[:], left[:] = 0, spare
            scale = spare / np.maximum(asked, 1)
            for (queue, wanted), (_, taken) in zip(wants, offers, strict=True):
                grant(queue, *offer(queue, wanted, np.minimum((taken * scale).astype(np.int64), left)))
        for queue, wanted in wants:
            grant(queue, *offer(queue, wanted, left))
    return Timing(routes.after + 1 + granted[0], routes.before - granted[1]), spare - left


def _queues(periods: Periods, routes: Routes, links: Sequence[Link]) -> list[_Queue]:
    count, starts, queues = periods.count, periods.starts, []
    for backwards, moving, first_ops, seconds in (
        (True, routes.returns, -routes.before % count, routes.read_seconds(links)),
        (False, routes.writes, (routes.after + 1) % count, routes.write_seconds(links)),
    ):
        clock = starts[-1] - starts[::-1] if backwards else starts
        for link in range(len(links)):
            moves = (moving & (routes.link == link)).nonzero()[0][:: -1 if backwards else 1]
            if len(moves):
                moves = moves[first_ops[moves].argsort(kind="stable")]
                queues.append(
                    _Queue(backwards, moves, first_ops[moves], routes.nbytes[moves], seconds[moves], clock)
                )
    return queues
