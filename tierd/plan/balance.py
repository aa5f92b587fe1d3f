"""Splitting a batch among workers so that they finish together, after LB-BSP (Chen et al., 2018)."""

import heapq
import math
import statistics
from collections.abc import Sequence

_LEAST_GAIN = 1.04
"""A new split costs its workers new plans."""


def split(total: int, speeds: Sequence[float], most: Sequence[int]) -> list[int]:
    """The sizes, each from 1 to its `most`, with which the slowest worker finishes first."""
    assert len(speeds) <= total <= sum(most)
    level = (total - len(speeds)) / sum(speeds)
    sizes = [max(1, min(limit, int(level * speed))) for speed, limit in zip(speeds, most, strict=True)]
    nexts = [((size + 1) / speeds[i], i) for i, size in enumerate(sizes) if size < most[i]]
    heapq.heapify(nexts)
    for _ in range(total - sum(sizes)):
        _, index = heapq.heappop(nexts)
        sizes[index] += 1
        if sizes[index] < most[index]:
            heapq.heappush(nexts, ((sizes[index] + 1) / speeds[index], index))
    return sizes


def revised(sizes: Sequence[int], seconds: Sequence[Sequence[float]], most: Sequence[int]) -> list[int]:
    """From each worker's recent times at `sizes`. They stay unless the gain stands out from the noise.

    Time that does not grow with the batch counts as slowness, so repeating this ends where times are equal.
    """
    medians = [max(1e-9, statistics.median(own)) for own in seconds]
    speeds = [size / median for size, median in zip(sizes, medians, strict=True)]
    better = split(sum(sizes), speeds, most)
    gain = max(medians) / max(size / speed for size, speed in zip(better, speeds, strict=True))
    noise = max(
        statistics.median(abs(time - median) for time in own) / median / math.sqrt(len(own))
        for own, median in zip(seconds, medians, strict=True)
    )
    return better if gain > _LEAST_GAIN + 2 * noise else list(sizes)
