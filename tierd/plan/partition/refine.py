"""Improving a partition by moving what lies on its critical path, in clusters of several sizes."""

import bisect
import random
from collections.abc import Sequence

from tierd.plan.partition import greedy
from tierd.plan.partition.graph import Graph
from tierd.plan.partition.schedule import Partition, free_bytes, schedule

Level = list[list[int]]
"""For each group, the groups of its cluster."""
_SEARCHED_NODES = 10_000_000
"""Scheduled, in all. Counting these and not seconds makes the result the same on any machine."""
_LEAST_TRIES, _MOST_TRIES_A_GROUP = 100, 100
_WORSENING = 0.01
"""That a move may cause at first. It falls to nothing."""


def search(
    graph: Graph, limits: Sequence[int], others: Sequence[Partition | None], effort: float
) -> Partition | None:
    """Every start is improved a little, and the better half of them twice as much, until one is left."""
    starts = [*others, greedy.place(graph, limits, edge_weight=0), *_on_fewer_devices(graph, limits)]
    found = [start for start in starts if start] or list(filter(None, [greedy.pack(graph, limits)]))
    if not found:
        return None
    if len(graph.nodes) * _LEAST_TRIES > _SEARCHED_NODES:
        return min(found, key=lambda partition: partition.step_seconds)
    levels, rounds = _levels(graph, min(limits)), len(found).bit_length()
    nodes = effort * min(_SEARCHED_NODES, _MOST_TRIES_A_GROUP * len(graph.group_bytes) * len(graph.nodes))
    for _ in range(rounds):
        found = [improve(graph, limits, start, levels, nodes / rounds / len(found)) for start in found]
        found = sorted(found, key=lambda partition: partition.step_seconds)[: max(1, len(found) // 2)]
    return found[0]


def _on_fewer_devices(graph: Graph, limits: Sequence[int]) -> list[Partition]:
    """Where talking costs more than it gains, the best is to use one device."""
    is_possible = sum(graph.group_bytes) <= max(limits)
    return [schedule(graph, [limits.index(max(limits))] * len(graph.group_bytes))] if is_possible else []


def _levels(graph: Graph, limit_bytes: int) -> list[Level]:
    """Each joins pairs of the last one's clusters, along the edges that cost most beside their work."""
    talk, count = graph.talk(), len(graph.group_bytes)
    levels = [[[group] for group in range(count)]]
    while True:
        level, weights = levels[-1], dict[tuple[int, int], float]()
        for group, others in enumerate(talk):
            for other, seconds in others.items():
                if (pair := (level[group][0], level[other][0]))[0] < pair[1]:
                    weights[pair] = weights.get(pair, 0) + seconds
        joined, taken = level.copy(), set[int]()
        for pair in sorted(weights, key=lambda pair: -weights[pair]):
            if taken.isdisjoint(pair):
                cluster = level[pair[0]] + level[pair[1]]
                if sum(graph.group_bytes[group] for group in cluster) <= limit_bytes // 2:
                    taken.update(pair)
                    for group in cluster:
                        joined[group] = cluster
        if not taken or len(levels) > count.bit_length():
            return levels
        levels.append(joined)


def improve(
    graph: Graph, limits: Sequence[int], start: Partition, levels: Sequence[Level], nodes: float
) -> Partition:
    chance, best, present = random.Random(0), start, start
    tries = int(min(nodes / max(1, len(graph.nodes)), _MOST_TRIES_A_GROUP * len(graph.group_bytes)))
    least_seconds, critical = graph.least_seconds(len(limits)), None
    for turn in range(tries * (len(limits) > 1)):
        if best.step_seconds <= least_seconds * (1 + 1e-9):
            break
        critical = critical or _Critical(graph, present)
        moves = (_moved(graph, limits, present, critical, chance.choice(levels), chance) for _ in range(20))
        if (devices := next(filter(None, moves), None)) is None:
            continue
        found, slack = schedule(graph, devices), _WORSENING * chance.random() * (1 - turn / tries) ** 2
        if found.step_seconds <= present.step_seconds * (1 + slack):
            present, critical = found, None
            best = min(best, found, key=lambda partition: partition.step_seconds)
    return best


class _Critical:
    """The chain of nodes that ends last. Each has waited for the one before: its input or its device."""

    def __init__(self, graph: Graph, partition: Partition) -> None:
        starts, devices = partition.starts, [partition.group_devices[group] for group in graph.group_of]
        ends = [start + seconds for start, seconds in zip(starts, graph.seconds, strict=True)]
        ran = {(devices[node], end): node for node, end in enumerate(ends) if end > starts[node]}
        self._nodes: list[int] = []
        self._totals = [0.0]
        node: int | None = ends.index(max(ends))
        while node is not None:
            self._add(node, graph.seconds[node])
            delays = ((o, s * (devices[o] != devices[node])) for o, s in graph.before[node])
            other, delay = next(((o, s) for o, s in delays if ends[o] + s >= starts[node]), (None, 0))
            if other is not None and delay:
                self._add(node, delay)
                self._add(other, delay)
            node = ran.get((devices[node], starts[node])) if other is None else other

    def _add(self, node: int, seconds: float) -> None:
        self._nodes.append(node)
        self._totals.append(self._totals[-1] + seconds)

    def draw(self, chance: random.Random) -> int:
        """By the time that each accounts for."""
        index = bisect.bisect(self._totals, chance.random() * self._totals[-1]) - 1
        return self._nodes[min(index, len(self._nodes) - 1)]


def _moved(
    graph: Graph,
    limits: Sequence[int],
    present: Partition,
    critical: _Critical,
    level: Level,
    chance: random.Random,
) -> list[int] | None:
    """One cluster goes to a neighbour's device or to any. If that overflows, another leaves it."""
    devices = list(present.group_devices)
    node = critical.draw(chance) if chance.random() < 0.7 else chance.randrange(len(graph.nodes))
    group = graph.group_of[node]
    near = [devices[graph.group_of[other]] for other, _ in (*graph.before[node], *graph.after[node])]
    near = [device for device in near if device != devices[group]]
    origin, target = (
        devices[group],
        chance.choice(near if near and chance.random() < 0.7 else range(len(limits))),
    )
    if target == origin:
        return None
    for member in level[group]:
        devices[member] = target
    if free_bytes(graph, limits, devices)[target] < 0:
        others = [other for other, device in enumerate(present.group_devices) if device == target]
        for member in level[chance.choice(others)] if others else ():
            devices[member] = origin if devices[member] == target else devices[member]
        if min(free_bytes(graph, limits, devices)) < 0:
            return None
    return devices
