"""Dividing one resource among claims: floors first, then where it saves the most time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

Curve = Sequence[tuple[int, float]]
"""Shares, each with how many times slower than ideal a step is at that share."""


@dataclass(frozen=True)
class Claim:
    user: int
    floor_bytes: int
    most_bytes: int
    curve: Curve = ()
    is_running: bool = True
    """Its floor is never taken from it. Otherwise it gets its floor or nothing."""
    held_bytes: int = 0
    """What it takes even while it gets nothing."""

    def slowdown(self, nbytes: int) -> float:
        points = sorted(self.curve) or [(0, 1.0)]
        return float(np.interp(nbytes, [share for share, _ in points], [times for _, times in points]))


class _Purse:
    """What is left, in all and for each user."""

    def __init__(self, claims: Sequence[Claim], total_bytes: int, user_bytes: int) -> None:
        self.shares: dict[int, int] = {}
        self._claims, self._left = claims, total_bytes
        self._user_left = defaultdict[int, int](lambda: user_bytes)

    def left_for(self, claim: Claim) -> int:
        return min(self._left, self._user_left[claim.user])

    def spend(self, claim: Claim, nbytes: int) -> None:
        self._left -= nbytes
        self._user_left[claim.user] -= nbytes

    def raise_to(self, index: int, nbytes: int) -> None:
        claim = self._claims[index]
        more = min(min(nbytes, claim.most_bytes) - self.shares[index], self.left_for(claim))
        if more > 0:
            self.shares[index] += more
            self.spend(claim, more)

    def spread(self) -> None:
        """Evenly. What one cannot take goes to the rest."""
        while True:
            claims, before = self._claims, self._left
            able = [
                i for i, n in self.shares.items() if n < claims[i].most_bytes and self.left_for(claims[i]) > 0
            ]
            counts = defaultdict[int, int](int)
            for index in able:
                counts[claims[index].user] += 1
            parts = {
                user: min(self._left // len(able), self._user_left[user] // n) for user, n in counts.items()
            }
            for index in able:
                self.raise_to(index, self.shares[index] + parts[claims[index].user])
            if self._left == before:
                return


def divide(claims: Sequence[Claim], total_bytes: int, user_bytes: int) -> list[int]:
    """Each claim's share. Those that wait go in order, but one that fits may pass one that does not."""
    purse = _Purse(claims, total_bytes, user_bytes)
    for index, claim in enumerate(claims):
        purse.spend(claim, claim.floor_bytes if claim.is_running else claim.held_bytes)
        if claim.is_running:
            purse.shares[index] = claim.floor_bytes
    for index, claim in enumerate(claims):
        more = claim.floor_bytes - claim.held_bytes
        # What waiting jobs hold comes free only if one of them runs.
        must_run = not purse.shares and claim.floor_bytes <= min(total_bytes, user_bytes)
        if not claim.is_running and (more <= purse.left_for(claim) or must_run):
            purse.shares[index] = claim.floor_bytes
            purse.spend(claim, more)

    elastic = [index for index, nbytes in purse.shares.items() if nbytes < claims[index].most_bytes]
    for place, index in enumerate(unknown := [index for index in elastic if not claims[index].curve]):
        # Until a job has a plan, it is taken to need an even share.
        fair_bytes = (purse.left_for(claims[index]) + sum(purse.shares[i] for i in elastic)) // len(elastic)
        part = purse.left_for(claims[index]) // (len(unknown) - place)
        purse.raise_to(index, min(fair_bytes, purse.shares[index] + part))
    savings = [(*step, index) for index in elastic for step in _savings(claims[index].curve)]
    for _, nbytes, index in sorted(savings, key=lambda step: (-step[0], step[1])):
        purse.raise_to(index, nbytes)
    purse.spread()
    return [purse.shares.get(index, 0) for index in range(len(claims))]


def _savings(curve: Curve) -> list[tuple[float, int]]:
    """Along the curve's lower hull: the time that a byte saves, and the share up to which it does."""
    hull: list[tuple[int, float]] = []
    for point in sorted(dict(curve).items()):
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) <= _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    return [(slope, b[0]) for a, b in pairwise(hull) if (slope := _slope(a, b)) > 0]


def _slope(a: tuple[int, float], b: tuple[int, float]) -> float:
    return (a[1] - b[1]) / (b[0] - a[0])


def fair_level(demands: Sequence[float], total: float) -> float:
    """The most that one may have, if those that ask for less get all of it. Infinite if there is enough."""
    for place, demand in enumerate(sorted(demands)):
        if demand > (level := total / (len(demands) - place)):
            return level
        total -= demand
    return float("inf")
