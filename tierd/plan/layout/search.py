"""The rule's layout, and the use of the time that there is to improve it."""

import heapq
import itertools
import math
import random
import time
from collections.abc import Sequence

import numpy as np

from tierd.errors import SettingError
from tierd.plan.layout.best_fit import best_fit, largest_first
from tierd.plan.layout.buffers import Buffer
from tierd.plan.layout.parts import Part, split
from tierd.plan.layout.skyline import Skyline
from tierd.plan.layout.spans import Integers, Spans

SEARCH_SECONDS = 15.0
# The skyline search takes memory in the square of the count, and time in up to its cube.
_SKYLINE_BUFFERS = 2000
# An early mistake is seldom undone by backtracking, so many short attempts beat a long one.
_DEAD_ENDS = (50, 150, 400)
# Reordering is quick and makes the first gains, but seldom the last.
_TURNS_PER_REORDERING = 8


def lay_out(buffers: Sequence[Buffer], seconds: float = SEARCH_SECONDS, *, seed: int = 0) -> tuple[int, ...]:
    """An offset for each buffer. Each is a sum of sizes, so aligned sizes give aligned offsets.

    The rule always runs to its end. The search gets what is left of `seconds`, never makes the
    layout worse, and stops when it reaches the peak load.
    """
    if not 0 <= seconds < math.inf:
        raise SettingError(f"seconds: {seconds} is not a time to search for. Write a number, 0 or more.")
    deadline = time.monotonic() + seconds
    result = np.zeros(len(buffers), np.int64)
    if real := [index for index, b in enumerate(buffers) if b.size and b.lower < b.upper]:
        spans = Spans.of([buffers[index] for index in real])
        order = largest_first(spans)
        offsets = np.zeros_like(order)
        offsets[order] = list(best_fit(spans, order))
        _Search(spans, offsets, random.Random(seed), deadline).run()
        result[real] = offsets
    return tuple(result.tolist())


class _Search:
    """Improves `offsets` in place, always in the part that reaches highest."""

    def __init__(self, spans: Spans, offsets: Integers, rng: random.Random, deadline: float) -> None:
        self._spans, self._offsets, self._rng, self._deadline = spans, offsets, rng, deadline
        self._peak_bytes = int(spans.load_bytes().max())
        self._queue: list[tuple[int, int, Part]] = []
        self._tickets = itertools.count()

    def run(self) -> None:
        self._enqueue(Part(np.arange(len(self._spans)), 0))
        while self._queue and time.monotonic() < self._deadline:
            part = heapq.heappop(self._queue)[-1]
            spans = self._spans.only(part.members)
            smaller = split(part, spans, self._offsets)
            if smaller is None:
                self._lower(part, spans)
            for each in [part] if smaller is None else smaller:
                self._enqueue(each)

    def _enqueue(self, part: Part) -> None:
        if (top_bytes := self._top_bytes(part)) > self._peak_bytes:
            heapq.heappush(self._queue, (-top_bytes, next(self._tickets), part))

    def _top_bytes(self, part: Part) -> int:
        return int((self._offsets[part.members] + self._spans.size_bytes[part.members]).max())

    def _lower(self, part: Part, spans: Spans) -> None:
        """Try layouts until one is lower than the part's own, or time is up."""
        height_bytes = self._top_bytes(part) - part.base_bytes
        skyline = Skyline(spans, self._rng) if len(spans) <= _SKYLINE_BUFFERS else None
        for turn in itertools.count():
            if time.monotonic() >= self._deadline:
                return
            if skyline is None or turn % _TURNS_PER_REORDERING == 0:
                offsets = self._reordered(spans)
            else:
                capacity_bytes = self._aim_bytes(self._peak_bytes - part.base_bytes, height_bytes)
                offsets = skyline.attempt(capacity_bytes, self._rng.choice(_DEAD_ENDS), self._deadline)
            if offsets is not None and (offsets + spans.size_bytes).max() < height_bytes:
                self._offsets[part.members] = part.base_bytes + offsets
                return

    def _aim_bytes(self, goal_bytes: int, height_bytes: int) -> int:
        """Half of the time, the goal. It may be out of reach, so otherwise a step, mostly a small one."""
        share = self._rng.choice((1, self._rng.random() ** 2))
        return max(goal_bytes, height_bytes - 1 - int(share * (height_bytes - goal_bytes)))

    def _reordered(self, spans: Spans) -> Integers | None:
        """Best fit again, in an order that gives some weight to a long life. None at the deadline."""
        merit = np.log(spans.size_bytes) + self._rng.expovariate(1) * np.log(spans.upper - spans.lower)
        order = (-merit).argsort(kind="stable")
        offsets = np.zeros(len(spans), np.int64)
        for index, offset in zip(order, best_fit(spans, order), strict=True):
            if time.monotonic() >= self._deadline:
                return None
            offsets[index] = offset
        return offsets
