"""Giving each tensor that moves its tier.

A tensor has one copy below. That takes the tier's space for all time if the tensor is persistent, and
else from its first eviction until it dies.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

import numpy as np

from tierd.plan.periods import Flags, Ints, Periods, run_starts, stacked
from tierd.plan.trace import Link

NOWHERE = -1


@dataclass(frozen=True)
class Spread:
    """How tensors are dealt out to the links."""

    host_bias: float = 1.0
    """At 0 each link takes traffic by its speed. At 1 the host takes all that it can hold."""
    paced: bool = True
    """A small tier takes its share throughout the step. Otherwise it fills first and then rests."""
    overlapping: bool = False
    """Reads and writes are taken to come at the same time, which halves the speed of a shared link."""
    wishes: Mapping[int, int] = field(default_factory=dict)
    """By tensor, the link that it gets if there is room."""


@dataclass(frozen=True, eq=False)
class Copies:
    """One entry for each tensor that moves."""

    tensor: Ints
    nbytes: Ints
    start: Ints
    stop: Ints
    persistent: Flags
    writes: Ints
    reads: Ints
    moves: Ints

    @staticmethod
    def of(periods: Periods, indices: Ints, writing: Flags) -> "Copies":
        places = run_starts(periods.tensor[indices])
        firsts = indices[places]
        lasting = periods.persistent[firsts]
        return Copies(
            periods.tensor[firsts],
            periods.nbytes[firsts],
            np.where(lasting, 0, periods.after[firsts] + 1),
            periods.dies_before[firsts],
            lasting,
            np.add.reduceat(writing.astype(np.int64), places),
            np.add.reduceat(periods.returns[indices].astype(np.int64), places),
            np.diff(places, append=len(indices)),
        )

    def held_bytes(self, which: Flags, count: int) -> int:
        return int(stacked(self.start[which], self.stop[which], self.nbytes[which], count).max())


class _Tier:
    """The space of one tier, for copies that come in the order of their first evictions."""

    def __init__(self, link: Link) -> None:
        self.free_bytes = math.inf if link.capacity_bytes is None else link.capacity_bytes
        """Of what the persistent copies leave."""
        self.peak_bytes = self._now_bytes = 0
        self._deaths: list[tuple[int, int]] = []

    def take(self, nbytes: int, start: int, stop: int, persistent: bool) -> bool:
        if self.free_bytes == math.inf:
            return True
        if persistent:
            if self.peak_bytes + nbytes > self.free_bytes:
                return False
            self.free_bytes -= nbytes
            return True
        while self._deaths and self._deaths[0][0] <= start:
            self._now_bytes -= heappop(self._deaths)[1]
        if self._now_bytes + nbytes > self.free_bytes:
            return False
        self._now_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self._now_bytes)
        heappush(self._deaths, (stop, nbytes))
        return True


def assign(periods: Periods, indices: Ints, writing: Flags, links: Sequence[Link], spread: Spread) -> Ints:
    """The link for each of these periods, or `NOWHERE` if no tier has room for its tensor."""
    capacity = links[0].capacity_bytes if len(links) == 1 else 0
    if not len(indices) or capacity is None or capacity >= periods.nbytes[indices].sum():
        return np.zeros(len(indices), dtype=np.int64)
    copies = Copies.of(periods, indices, writing)
    first_evictions = periods.after[indices[copies.moves.cumsum() - copies.moves]]
    tiers = [_Tier(link) for link in links]
    placed = np.full(len(copies.tensor), NOWHERE)
    # What changes goes first, so that it has the first claim on host memory.
    for group in (copies.writes > 0, copies.writes == 0):
        members = group.nonzero()[0]
        if len(members):
            members = members[first_evictions[members].argsort(kind="stable")]
            shares = _shares(links, tiers, copies.held_bytes(group, periods.count), spread)
            placed[members] = _deal(copies, members, tiers, shares, spread.wishes)
            if spread.host_bias == 1 and copies.writes[members[0]]:
                _top_up_host(copies, members, placed, links, tiers, spread.wishes)
    return placed.repeat(copies.moves)


def _shares(links: Sequence[Link], tiers: Sequence[_Tier], held_bytes: int, spread: Spread) -> list[float]:
    """Each link's part of the traffic."""
    speeds = [
        (1 if link.shared and spread.overlapping else 2)
        / (1 / link.read_bytes_per_second + 1 / link.write_bytes_per_second)
        for link in links
    ]
    weights = [
        (1 - spread.host_bias + 1e-9) * speed / sum(speeds) + spread.host_bias * (not link.is_drive)
        for link, speed in zip(links, speeds, strict=True)
    ]
    most = [(tier.free_bytes - tier.peak_bytes) / held_bytes if spread.paced else 1.0 for tier in tiers]
    shares, left = [0.0] * len(links), 1.0
    order = sorted(range(len(links)), key=lambda link: most[link] / weights[link])
    for place, link in enumerate(order):
        fair = left * weights[link] / sum(weights[other] for other in order[place:])
        shares[link] = max(1e-12, min(most[link], fair))
        left -= shares[link]
    return shares


def _deal(
    copies: Copies, members: Ints, tiers: Sequence[_Tier], shares: Sequence[float], wishes: Mapping[int, int]
) -> list[int]:
    """Each copy goes to the link that is then least far into its share, among those with room."""
    traffic = copies.nbytes * (copies.writes + copies.reads + 1e-3)
    columns = (copies.tensor, traffic, copies.nbytes, copies.start, copies.stop, copies.persistent)
    dealt, placed, numbers = [0.0] * len(tiers), [], range(len(tiers))
    for tensor, cost, nbytes, start, stop, lasting in zip(
        *(c[members].tolist() for c in columns), strict=True
    ):
        ends = [(dealt[link] + cost) / shares[link] for link in numbers]
        if tensor in wishes:
            ends[wishes[tensor]] = 0.0
        for link in sorted(numbers, key=ends.__getitem__):
            if tiers[link].take(nbytes, start, stop, lasting):
                dealt[link] += cost
                placed.append(link)
                break
        else:
            placed.append(NOWHERE)
    return placed


def _top_up_host(
    copies: Copies,
    members: Ints,
    placed: Ints,
    links: Sequence[Link],
    tiers: Sequence[_Tier],
    wishes: Mapping[int, int],
) -> None:
    """Give what pacing has left of the host tier to the copies that are written most often."""
    for host in (number for number, link in enumerate(links) if not link.is_drive):
        tier = tiers[host]
        others = members[
            (placed[members] != host) & (copies.nbytes[members] <= tier.free_bytes - tier.peak_bytes)
        ]
        for copy in others[(-copies.writes[others]).argsort(kind="stable")].tolist():
            if copies.tensor[copy] not in wishes and tier.take(
                int(copies.nbytes[copy]), 0, 0, persistent=True
            ):
                placed[copy] = host
