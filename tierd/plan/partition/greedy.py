"""List scheduling, and plain packing for when memory is too tight for anything else."""

from collections.abc import Sequence
from heapq import heappop, heappush

from tierd.plan.partition.graph import Graph
from tierd.plan.partition.schedule import Partition, schedule

_MOST_BACKTRACKS = 200_000


def place(graph: Graph, limits: Sequence[int], edge_weight: float = 1.0) -> Partition | None:
    """Nodes go by their longest remaining path, each to the device with room that would start it first."""
    levels, group_of = graph.bottom_levels(edge_weight), graph.group_of
    devices, free, free_at = [-1] * len(graph.group_bytes), list(limits), [0.0] * len(limits)
    waiting, starts = list(map(len, graph.before)), [0.0] * len(levels)
    ready = sorted((-levels[node], node) for node, count in enumerate(waiting) if not count)
    while ready:
        node = heappop(ready)[1]
        group, nbytes = group_of[node], graph.group_bytes[group_of[node]]
        able = (
            [devices[group]] if devices[group] >= 0 else [d for d, room in enumerate(free) if room >= nbytes]
        )
        if not able:
            return None
        inputs = [(devices[group_of[o]], starts[o] + graph.seconds[o], s) for o, s in graph.before[node]]
        starts[node], device = min(
            (max([free_at[d], *(end if there == d else end + s for there, end, s in inputs)]), d)
            for d in able
        )
        free[device] -= nbytes * (devices[group] < 0)
        devices[group], free_at[device] = device, starts[node] + graph.seconds[node]
        for other, _ in graph.after[node]:
            waiting[other] -= 1
            if not waiting[other]:
                heappush(ready, (-levels[other], other))
    found = Partition(max(free_at), devices, starts)
    return min(found, schedule(graph, devices), key=lambda partition: partition.step_seconds)


def pack(graph: Graph, limits: Sequence[int]) -> Partition | None:
    """Largest first, each where it fits best, going back on choices for a while if that fails."""
    sizes, free = graph.group_bytes, list(limits)
    order, devices = sorted(range(len(sizes)), key=lambda group: -sizes[group]), [0] * len(sizes)
    untried: list[list[int]] = []
    for _ in range(len(order) + _MOST_BACKTRACKS):
        if len(untried) == len(order):
            return schedule(graph, devices)
        distinct = {room: device for device, room in enumerate(free) if room >= sizes[order[len(untried)]]}
        untried.append([distinct[room] for room in sorted(distinct, reverse=True)])
        while not untried[-1]:
            untried.pop()
            if not untried:
                return None
            free[devices[order[len(untried) - 1]]] += sizes[order[len(untried) - 1]]
        group = order[len(untried) - 1]
        devices[group] = untried[-1].pop()
        free[devices[group]] -= sizes[group]
    return None
