"""Ways to rank idle periods: the published rules, and those that the default search starts from."""

from collections.abc import Callable, Sequence
from enum import StrEnum

import numpy as np

from tierd.plan.cover import Ranking
from tierd.plan.periods import Floats, Ints, Periods, stacked
from tierd.plan.trace import Link

_ROUNDS = 24
"""A rule that scores again after each pick takes its picks in batches, so that it ends in this many."""
_WRITE_WEIGHT = 3.0
"""A write wears the drive, so it counts as this many reads."""
_TICK_SECONDS = 1e-9
"""Ops of no length need memory too."""


class Policy(StrEnum):
    DEFAULT = "default"
    DOA = "doa"
    AOA = "aoa"
    WDOA = "wdoa"
    SWDOA = "swdoa"
    G10 = "g10"
    LRU = "lru"


PUBLISHED = tuple(policy for policy in Policy if policy is not Policy.DEFAULT)


def published(policy: Policy, periods: Periods, memory_bytes: int, links: Sequence[Link]) -> Ranking:
    seconds = periods.op_seconds + _TICK_SECONDS
    read = sum(link.read_bytes_per_second for link in links)
    write = sum(link.write_bytes_per_second for link in links)
    transfer_seconds = periods.nbytes * (1 / read + 1 / write)

    def area(load: Ints) -> Floats:
        return periods.sum_within(seconds * load)

    def benefit(load: Ints) -> Floats:
        # At each op a period removes the lesser of its size and the excess; the lesser sum is close to that.
        over_seconds = periods.sum_within(seconds * (load > memory_bytes))
        removed = np.minimum(over_seconds * periods.nbytes, area(np.maximum(load - memory_bytes, 0)))
        return np.asarray(removed / transfer_seconds)

    match policy:
        case Policy.DOA:
            return Ranking(periods.sum_within(seconds) - transfer_seconds)
        case Policy.AOA:
            return Ranking((periods.sum_within(seconds) - transfer_seconds) * periods.nbytes)
        case Policy.WDOA:
            return Ranking(area(periods.load))
        case Policy.SWDOA:
            return _rescored(periods, memory_bytes, area)
        case Policy.G10:
            return _rescored(periods, memory_bytes, benefit)
        case _:
            return Ranking(-periods.after.astype(np.float64), periods.count)


def _rescored(periods: Periods, memory_bytes: int, score: Callable[[Ints], Floats]) -> Ranking:
    """Rank in the order of picking, with the load lowered after each batch."""
    load, left = periods.load, np.ones(len(periods), dtype=np.bool_)
    batch_bytes = (int(load.max()) - memory_bytes) / (_ROUNDS * 2 // 3)
    batches, scores = [], score(load)
    for _ in range(_ROUNDS):
        useful = (left & (periods.sum_within(load > memory_bytes) > 0)).nonzero()[0]
        if not len(useful):
            break
        useful = useful[(-scores[useful]).argsort(kind="stable")]
        batch = useful[: periods.nbytes[useful].cumsum().searchsorted(batch_bytes) + 1]
        batches.append(batch)
        left[batch] = False
        load = load - stacked(
            periods.after[batch] + 1, periods.before[batch], periods.nbytes[batch], len(load)
        )
        scores = score(load)
    rest = left.nonzero()[0]
    order = np.concatenate([*batches, rest[(-scores[rest]).argsort(kind="stable")]])
    return Ranking(-order.argsort().astype(np.float64))


def by_relief(periods: Periods, target_bytes: int) -> Ranking:
    """The most time over the target for the least traffic."""
    relief = periods.sum_within((periods.op_seconds + _TICK_SECONDS) * (periods.load > target_bytes))
    changed = periods.writing(np.arange(len(periods)))
    return _gradients_last(periods, relief / (0.1 + periods.returns + _WRITE_WEIGHT * changed))


def by_length(periods: Periods, target_bytes: int) -> Ranking:
    """The longest idle, which leaves the most time to hide both transfers."""
    return _gradients_last(periods, periods.sum_within(periods.op_seconds + _TICK_SECONDS))


def by_next_use(periods: Periods, target_bytes: int) -> Ranking:
    """What is needed last, which reads the least."""
    scores = np.where(periods.returns, periods.before, 3.0 * periods.count)
    return Ranking(scores - 4.0 * periods.count * periods.accumulates, -periods.count)


def _gradients_last(periods: Periods, scores: Floats) -> Ranking:
    """A gradient that accumulates would be written again for each micro-batch."""
    return Ranking(scores - 2 * scores.max(initial=0) * periods.accumulates)
