"""When each node starts, once every group has a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from tierd.plan.partition.graph import Graph


@dataclass(frozen=True)
class Partition:
    step_seconds: float
    group_devices: Sequence[int]
    starts: Sequence[float]
    """By the graph's numbers of the nodes."""


def schedule(graph: Graph, group_devices: Sequence[int]) -> Partition:
    """A free device runs, of its nodes whose inputs have arrived, the one with the longest path ahead."""
    seconds, after, count = graph.seconds, graph.after, len(graph.seconds)
    devices = [group_devices[group] for group in graph.group_of]
    ahead = [0.0] * count
    for node in range(count - 1, -1, -1):
        device, longest = devices[node], 0.0
        for other, edge_seconds in after[node]:
            path = ahead[other] if devices[other] == device else ahead[other] + edge_seconds
            if path > longest:
                longest = path
        ahead[node] = longest + seconds[node]

    # An event is a node's arrival or, numbered after all of those, a device's turn.
    waiting, starts = list(map(len, graph.before)), [0.0] * count
    events = [(0.0, node) for node in range(count) if not waiting[node]]
    ready: list[list[tuple[float, int]]] = [[] for _ in range(max(group_devices, default=0) + 1)]
    free_at, has_turn = [0.0] * len(ready), [False] * len(ready)
    while events:
        now, node = heappop(events)
        if node < count:
            device = devices[node]
            heappush(ready[device], (-ahead[node], node))
            if not has_turn[device]:
                has_turn[device] = True
                heappush(events, (max(now, free_at[device]), count + device))
            continue
        device = node - count
        queue = ready[device]
        node = heappop(queue)[1]
        starts[node] = now
        free_at[device] = end = now + seconds[node]
        for other, edge_seconds in after[node]:
            is_here = devices[other] == device
            arrival = end if is_here else end + edge_seconds
            if arrival > starts[other]:
                starts[other] = arrival
            waiting[other] -= 1
            if not waiting[other]:
                if is_here and starts[other] <= end:
                    heappush(queue, (-ahead[other], other))
                else:
                    heappush(events, (starts[other], other))
        if queue:
            heappush(events, (end, count + device))
        else:
            has_turn[device] = False
    return Partition(max(free_at), list(group_devices), starts)


def free_bytes(graph: Graph, limits: Sequence[int], group_devices: Sequence[int]) -> list[int]:
    """Negative for a device that overflows."""
    free = list(limits)
    for device, nbytes in zip(group_devices, graph.group_bytes, strict=True):
        free[device] -= nbytes
    return free
