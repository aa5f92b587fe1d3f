"""Choosing enough idle periods to bring every op within a target, and no more."""

from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np

from tierd.plan.periods import Flags, Floats, Ints, Periods


@dataclass(frozen=True, eq=False)
class Ranking:
    """A score for each period. Higher scores are chosen first."""

    scores: Floats
    next_step_bonus: float = 0.0
    """Added for the part of a period that lies in the next step."""


def cover(periods: Periods, ranking: Ranking, target_bytes: int, chosen: Flags, allowed: Flags) -> Flags:
    """Add to `chosen`: at each op that is over the target, the best allowed periods that hold it."""
    count = periods.count
    excess = periods.load_without(chosen) - target_bytes
    over = (excess > 0).nonzero()[0]
    chosen = chosen.copy()
    if not len(over):
        return chosen

    # A period that crosses the step's end is two pieces, one at either end of the step.
    free = allowed & ~chosen
    heads = (free & (periods.after < over[-1]) & (periods.before > over[0])).nonzero()[0]
    tails = (free & (periods.before - count > over[0])).nonzero()[0]
    scores = np.concatenate((ranking.scores[heads], ranking.scores[tails] + ranking.next_step_bonus))
    ranked = (-scores).argsort(kind="stable")
    owners = np.concatenate((heads, tails))[ranked]
    in_next_step = ranked >= len(heads)
    opens = np.where(in_next_step, 0, periods.after[owners] + 1)
    stops = np.minimum(periods.before[owners] - count * in_next_step, count)
    by_opening = opens.argsort(kind="stable")
    opened_by = opens[by_opening].searchsorted(over, "right")

    # From here on, an op is its place in `over`.
    resumes = over.searchsorted(np.where(in_next_step, periods.after[owners] + 1, count)).tolist()
    ends, owner_of, sizes = (
        over.searchsorted(stops).tolist(),
        owners.tolist(),
        periods.nbytes[owners].tolist(),
    )
    queue, changes = by_opening.tolist(), [0] * (len(over) + 1)
    heap: list[int] = []
    picked: set[int] = set()
    relief = pushed = 0
    for op, (needed, opened) in enumerate(zip(excess[over].tolist(), opened_by.tolist(), strict=True)):
        relief += changes[op]
        if relief >= needed:
            continue
        for piece in queue[pushed:opened]:
            if ends[piece] > op:
                heappush(heap, piece)
        pushed = opened
        while relief < needed and heap:
            piece = heappop(heap)
            if ends[piece] > op and owner_of[piece] not in picked:
                picked.add(owner_of[piece])
                relief += sizes[piece]
                changes[ends[piece]] -= sizes[piece]
                changes[resumes[piece]] += sizes[piece]
    chosen[list(picked)] = True
    return chosen


def prune(periods: Periods, scores: Floats, target_bytes: int, chosen: Flags) -> Flags:
    """Take from `chosen`, lowest score first, each period that later picks have made needless."""
    count = periods.count
    spare = target_bytes - periods.load_without(chosen)
    indices = chosen.nonzero()[0]
    least = _least_within(np.concatenate((spare, spare)), periods.after[indices] + 1, periods.before[indices])
    indices = indices[least >= periods.nbytes[indices]]
    indices = indices[scores[indices].argsort(kind="stable")]
    chosen = chosen.copy()
    tightest = int(spare.argmin())
    for index, after, before, nbytes in zip(
        *(column.tolist() for column in (indices, periods.after[indices], periods.before[indices])),
        periods.nbytes[indices].tolist(),
        strict=True,
    ):
        # The op that kept the last period usually keeps this one too, and is cheap to ask first.
        if (after < tightest < before or tightest + count < before) and spare[tightest] < nbytes:
            continue
        parts = [(a, spare[a:b]) for a, b in ((after + 1, min(before, count)), (0, before - count)) if a < b]
        for first, part in parts:
            if part[place := int(part.argmin())] < nbytes:
                tightest = first + place
                break
        else:
            chosen[index] = False
            for _, part in parts:
                part -= nbytes
    return chosen


def _least_within(values: Ints, starts: Ints, stops: Ints) -> Ints:
    """Two windows of a power of two in length cover any range."""
    levels = np.frexp(stops - starts)[1] - 1
    least = np.empty(len(starts), dtype=np.int64)
    for level in range(int(levels.max(initial=-1)) + 1):
        width, here = 1 << level, levels == level
        least[here] = np.minimum(values[starts[here]], values[stops[here] - width])
        values = np.minimum(values[:-width], values[width:])
    return least
