"""ParDNN (Qararyah et al., 2021): slice the graph into paths, map those to devices, and fit the memory.

The paper has no groups. Here a group goes with the first path that reaches it.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

import numpy as np

from tierd.plan.partition import refine
from tierd.plan.partition.graph import Graph
from tierd.plan.partition.schedule import Partition, free_bytes, schedule

_SPANS = 256
"""Work is booked in this many spans of time."""
_MOST_NEIGHBOURS = 256
"""A group with more is not costed again after each move."""
_REFINING_NODES = 300_000
"""Scheduled, in all."""


def place(graph: Graph, limits: Sequence[int]) -> Partition | None:
    tops, weights = _weigh(graph, [False] * len(graph.nodes))
    devices = _map(graph, len(limits), _slice(graph, len(limits)), tops, max(weights, default=0))
    talk = graph.talk()
    for share in (0.9, 1.0):  # The paper leaves a tenth free.
        room = [limit - int((1 - share) * limit) for limit in limits]
        if fitted := _fit(graph, talk, room, devices.copy()):
            singles = [[[group] for group in range(len(devices))]]
            return refine.improve(graph, room, schedule(graph, fitted), singles, _REFINING_NODES)
    return None if devices else schedule(graph, [])


def _weigh(graph: Graph, is_taken: Sequence[bool]) -> tuple[list[float], list[float]]:
    """Each node's top level, and that plus its bottom level, among the nodes that are left."""
    seconds = graph.seconds
    tops, bottoms = [0.0] * len(seconds), seconds.copy()
    left = [node for node, taken in enumerate(is_taken) if not taken]
    for node in left:
        tops[node] = max(
            (tops[o] + seconds[o] + s for o, s in graph.before[node] if not is_taken[o]), default=0
        )
    for node in reversed(left):
        bottoms[node] += max((bottoms[o] + s for o, s in graph.after[node] if not is_taken[o]), default=0)
    return tops, [top + bottom for top, bottom in zip(tops, bottoms, strict=True)]


def _slice(graph: Graph, primaries: int) -> Iterator[list[int]]:
    """The heaviest path, again and again. The nodes are weighed anew only after each primary one."""
    is_taken = [False] * len(graph.nodes)
    for turn in range(primaries + 1):
        weights = _weigh(graph, is_taken)[1]
        for seed in sorted(range(len(weights)), key=lambda node: -weights[node]):
            if is_taken[seed]:
                continue
            path, is_taken[seed] = [seed], True
            for links in (graph.before, graph.after):
                node = seed
                while others := [other for other, _ in links[node] if not is_taken[other]]:
                    path.append(node := max(others, key=weights.__getitem__))
                    is_taken[node] = True
            yield path
            if turn < primaries:
                break


def _map(
    graph: Graph, count: int, paths: Iterator[list[int]], tops: Sequence[float], length: float
) -> list[int]:
    devices, work = [-1] * len(graph.group_bytes), np.zeros((count, _SPANS + 1))
    spans = [int(top / length * _SPANS) if length else 0 for top in tops]
    for number, path in enumerate(paths):
        own = [node for node in path if devices[graph.group_of[node]] < 0]
        device = number
        if own and number >= count:
            talk = np.zeros(count)
            for other, seconds in (
                link for node in own for link in (*graph.before[node], *graph.after[node])
            ):
                if (there := devices[graph.group_of[other]]) >= 0:
                    talk[there] += seconds
            device = int(talk.argmax())
            if talk[device] <= sum(graph.seconds[node] for node in own):  # Merging would hide too little.
                busy = work[:, spans[min(own)] : spans[max(own)] + 1].sum(axis=1)
                device = int((busy - talk).argmin())
        for node in own:
            devices[graph.group_of[node]] = device
        for node in path:
            work[devices[graph.group_of[node]], spans[node]] += graph.seconds[node]
    return devices


def _fit(
    graph: Graph, talk: Sequence[dict[int, float]], limits: Sequence[int], devices: list[int]
) -> list[int] | None:
    """Move the groups that cost least for each byte that they free. A move makes its neighbours cheaper."""
    free, sizes = free_bytes(graph, limits, devices), graph.group_bytes

    def cost(group: int) -> float:
        cut = sum(s if devices[other] == devices[group] else -s for other, s in talk[group].items())
        return (graph.group_seconds[group] + cut) / sizes[group]

    queue = sorted(
        (cost(group), group) for group, device in enumerate(devices) if free[device] < 0 < sizes[group]
    )
    while queue and min(free) < 0:
        group = heappop(queue)[1]
        able = [device for device, room in enumerate(free) if room >= sizes[group]]
        if free[devices[group]] < 0 and able:
            target = max(
                able, key=lambda d: (sum(s for o, s in talk[group].items() if devices[o] == d), free[d])
            )
            free[devices[group]] += sizes[group]
            devices[group], free[target] = target, free[target] - sizes[group]
            for other in talk[group]:
                if free[devices[other]] < 0 < sizes[other] and len(talk[other]) <= _MOST_NEIGHBOURS:
                    heappush(queue, (cost(other), other))
    return devices if min(free) >= 0 else None
