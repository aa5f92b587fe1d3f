"""Stages for a pipeline: runs of groups, of which the slowest is as fast as can be."""

from collections.abc import Sequence

import numpy as np

from tierd.plan.partition.graph import Graph
from tierd.plan.partition.schedule import Partition, schedule

_MOST_CUTS = 2000


def place(graph: Graph, limits: Sequence[int]) -> Partition | None:
    """A stage's time is its work and the edges that pass its two ends. No device is left idle."""
    order = _in_order(graph)
    count, position = len(order), np.argsort(order)
    crossing = np.zeros(count + 2)
    for group, others in enumerate(graph.talk()):
        for other, seconds in others.items():
            if position[group] < position[other]:
                crossing[position[group] + 1] += seconds
                crossing[position[other] + 1] -= seconds
    crossing = crossing.cumsum()[:-1]
    windows = np.array_split(np.arange(1, count), min(_MOST_CUTS, count - 1)) if count > 1 else []
    cuts = np.array([0, *(window[crossing[window].argmin()] for window in windows), count])
    work = np.cumsum([0.0, *(graph.group_seconds[group] for group in order)])[cuts]
    nbytes = np.cumsum([0, *(graph.group_bytes[group] for group in order)], dtype=object)[cuts].astype(float)

    stage_seconds = work - work[:, None] + crossing[cuts] + crossing[cuts][:, None]
    stage_seconds[np.tril_indices(len(cuts), 0 if len(cuts) > len(limits) else -1)] = np.inf
    slowest, starts = np.where(cuts, np.inf, 0), []
    for limit in limits:
        options = np.where(
            nbytes - nbytes[:, None] <= limit, np.maximum(slowest[:, None], stage_seconds), np.inf
        )
        slowest = options.min(axis=0)
        starts.append(options.argmin(axis=0))
    if slowest[-1] == np.inf:
        return None
    devices, end = np.zeros(count, dtype=int), len(cuts) - 1
    for device in reversed(range(len(limits))):
        start = starts[device][end]
        devices[order[cuts[start] : cuts[end]]], end = device, start
    return schedule(graph, devices.tolist())


def _in_order(graph: Graph) -> list[int]:
    """By their first nodes. One that needs nothing, such as a weight, stands just before its first use."""
    firsts = [float("inf")] * len(graph.group_bytes)
    for node, group in enumerate(graph.group_of):
        uses = () if graph.before[node] else (other - 0.5 for other, _ in graph.after[node])
        firsts[group] = min(firsts[group], min(uses, default=node))
    return sorted(range(len(firsts)), key=firsts.__getitem__)
