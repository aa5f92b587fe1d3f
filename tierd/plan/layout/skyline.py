"""A depth-first search for a layout under a given capacity, built from the bottom up.

Note: bounds and blame

Each buffer has a bound: the lowest offset still open to it. A section's floor is the least bound of its
unplaced buffers, and a valley is a level run of floors with higher ones on both sides. A move takes a
buffer that lies flat in a valley and places it there; if that fails, the buffer is barred from that
level. A valley with nothing left to place is filled up to its lower wall.

Sizes and offsets are doubled here, so that an odd bound can mean "barred from this level".

A dead end comes with blame: for each buffer, the bound that it needs to have for the dead end to follow,
or -1. Backtracking skips each move before which the blamed bounds already held, since no other choice
there can help. That is a guide and not a proof: a search that fails does not show that nothing fits.
"""

import enum
import itertools
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tierd.plan.layout.spans import Integers, Spans

# The bound of a placed buffer, and so the floor of a finished section.
_DONE = 1 << 62
# Each attempt forgets a share of where the earlier ones got stuck.
_TROUBLE_KEPT = 0.7


class _Focus(enum.Enum):
    """Which valley to work on."""

    LOWEST = enum.auto()
    NARROWEST = enum.auto()
    TIGHTEST = enum.auto()
    MOST_TROUBLED = enum.auto()


@dataclass(frozen=True, eq=False)
class _Tactic:
    """The choices of one attempt. No one tactic suits every input, so each attempt draws its own."""

    focus: _Focus
    rank: Integers
    prefers_flush: bool
    heeds_trouble: bool


class _Valley(NamedTuple):
    level: int
    start: int
    end: int
    left_wall: int
    right_wall: int


@dataclass(frozen=True, eq=False)
class _State:
    bounds: Integers
    # For each section, the highest floor above which its unplaced buffers still fit.
    ceilings: Integers


@dataclass(frozen=True, eq=False)
class _Placed:
    before: _State
    buffer: int


@dataclass(frozen=True, eq=False)
class _Forced:
    before: _State
    blame: Integers


class Skyline:
    """Short attempts on one set of buffers, which learn from each other where the hard sections are."""

    def __init__(self, spans: Spans, rng: random.Random) -> None:
        self._rng = rng
        self._lower, self._upper, self._size = spans.lower, spans.upper, 2 * spans.size_bytes
        self._load = 2 * spans.load_bytes()
        sections = np.arange(len(self._load))
        self._lives = (self._lower <= sections[:, None]) & (sections[:, None] < self._upper)
        section_of, members = self._lives.nonzero()
        self._members, self._first_member = members.copy(), section_of.searchsorted(sections)
        self._lifetime = self._lower * len(sections) + self._upper
        self._trouble = np.zeros(len(sections))

    def attempt(self, capacity_bytes: int, dead_ends: int, deadline: float) -> Integers | None:
        """Offsets that fit, or None after that many dead ends or at the deadline."""
        tactic = self._draw_tactic()
        self._trouble *= _TROUBLE_KEPT
        offsets = np.zeros_like(self._size)
        trail: list[_Placed | _Forced] = []
        state: _State | None = _State(np.zeros_like(self._size), 2 * capacity_bytes - self._load)
        while state is not None and dead_ends >= 0 and time.monotonic() < deadline:
            floors = np.minimum.reduceat(state.bounds[self._members], self._first_member)
            slack = np.where(floors < _DONE, state.ceilings - floors, _DONE)
            tightest = slack.argmin()
            if slack[tightest] == _DONE:
                return offsets // 2
            if slack[tightest] < 0:
                self._trouble[tightest] += 1
                unplaced = self._lives[tightest] & (state.bounds < _DONE)
                blame = np.where(unplaced, state.ceilings[tightest] + 1, -1)
            else:
                valley = self._choose_valley(floors, slack, tactic.focus)
                touching = (self._lower < valley.end) & (self._upper > valley.start)
                flat = (touching & (state.bounds == valley.level)).nonzero()[0]
                if len(flat):
                    buffer = self._choose_buffer(flat, valley, slack, tactic)
                    offsets[buffer] = valley.level
                    trail.append(_Placed(state, buffer))
                    state = self._place(state, buffer, tactic)
                    continue
                wall = min(valley.left_wall, valley.right_wall)
                blame = np.where(touching & (state.bounds < _DONE), np.minimum(state.bounds, wall), -1)
                inside = touching & (state.bounds < wall)
                # If a barred buffer fits in the space to be wasted, placing it was no worse, and failed.
                if self._size[inside].min() > wall - valley.level:
                    trail.append(_Forced(state, blame))
                    state = _State(np.where(inside, wall, state.bounds), state.ceilings)
                    continue
                self._trouble[valley.start : valley.end] += 1 / (valley.end - valley.start)
            dead_ends -= 1
            state = self._backtrack(trail, blame)
        return None

    def _draw_tactic(self) -> _Tactic:
        rng = self._rng
        width, size = (self._upper - self._lower).astype(float), self._size.astype(float)
        merit = rng.choice((width, size, width * size))
        spread = rng.choice((0.05, 0.3, 0.6))
        noisy = merit * [rng.lognormvariate(0, spread) for _ in merit]
        return _Tactic(
            focus=rng.choice(list(_Focus)),
            rank=noisy.argsort().argsort(),
            prefers_flush=rng.random() < 0.5,
            heeds_trouble=rng.random() < 0.5,
        )

    def _choose_valley(self, floors: Integers, slack: Integers, focus: _Focus) -> _Valley:
        levels = floors & ~1
        edges = [0, *((levels[1:] != levels[:-1]).nonzero()[0] + 1).tolist(), len(levels)]
        heights = [_DONE, *levels[edges[:-1]].tolist(), _DONE]
        runs = zip(itertools.pairwise(edges), heights, heights[1:], heights[2:], strict=False)
        valleys = [
            _Valley(level, start, end, left, right)
            for (start, end), left, level, right in runs
            if left > level < right
        ]
        match focus:
            case _Focus.LOWEST:
                return min(valleys)
            case _Focus.NARROWEST:
                return min(valleys, key=lambda v: v.end - v.start)
            case _Focus.TIGHTEST:
                return min(valleys, key=lambda v: (slack[v.start : v.end].min(), v.level))
            case _Focus.MOST_TROUBLED:
                return max(valleys, key=lambda v: self._trouble[v.start : v.end].max())

    def _choose_buffer(self, flat: Integers, valley: _Valley, slack: Integers, tactic: _Tactic) -> int:
        """The best of those that cover the section with the fewest options, since that fails soonest."""
        sections = slice(valley.start, valley.end)
        covers = self._lives[sections, flat]
        counts = covers.sum(axis=1)
        # Leaving a section empty is one more option where it has room to spare.
        options = counts + 1.5 * (slack[sections] > 0)
        if tactic.heeds_trouble:
            options /= 1 + self._trouble[sections]
        rivals = flat[covers[np.where(counts, options, np.inf).argmin()]]
        merit = tactic.rank[rivals]
        if tactic.prefers_flush:
            tops = valley.level + self._size[rivals]
            left = (self._lower[rivals] == valley.start) * (1 + (tops == valley.left_wall))
            right = (self._upper[rivals] == valley.end) * (1 + (tops == valley.right_wall))
            merit += (left + right) * len(self._size)
        return int(rivals[merit.argmax()])

    def _place(self, state: _State, buffer: int, tactic: _Tactic) -> _State:
        lower, upper, size = self._lower[buffer], self._upper[buffer], self._size[buffer]
        lifted = ((self._lower < upper) & (self._upper > lower)) * (state.bounds[buffer] + size)
        # Buffers of one lifetime stack equally well in any order, so only one order is tried.
        lifted += (self._lifetime == self._lifetime[buffer]) & (tactic.rank > tactic.rank[buffer])
        bounds, ceilings = np.maximum(state.bounds, lifted), state.ceilings.copy()
        bounds[buffer] = _DONE
        ceilings[lower:upper] += size
        return _State(bounds, ceilings)

    def _backtrack(self, trail: list[_Placed | _Forced], blame: Integers) -> _State | None:
        """Undo the latest placement that is to blame, and bar that buffer and its equals from its level."""
        while trail:
            move = trail.pop()
            bounds = move.before.bounds
            caused = blame > bounds
            if not caused.any():
                continue
            if isinstance(move, _Forced):
                blame = np.maximum(np.minimum(blame, bounds), move.blame)
                continue
            level = bounds[move.buffer]
            blame[caused] = blame[move.buffer] = level
            trail.append(_Forced(move.before, blame))
            equals = (self._lifetime == self._lifetime[move.buffer]) & (self._size == self._size[move.buffer])
            return _State(bounds + (equals & (bounds == level)), move.before.ceilings)
        return None
