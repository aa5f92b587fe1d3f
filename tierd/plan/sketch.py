"""A planned step in a fixed number of slices of time, small enough to draw however long the trace is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierd.plan.timeline import Span, Timeline
from tierd.plan.trace import Link, Plan, Trace

SLICES = 300


@dataclass(frozen=True)
class Sketch:
    """One step as its plan lays it out, from the measured time of each op and speed of each link."""

    step_seconds: float
    stall_seconds: float
    memory_bytes: list[int]
    """The most in each slice."""
    stalled: list[float]
    evicting: list[float]
    prefetching: list[float]
    """These three are the part of each slice that is spent so."""

    @staticmethod
    def of(trace: Trace, plan: Plan, links: Sequence[Link]) -> "Sketch":
        timeline = Timeline.of(trace, plan, links)
        period = max(timeline.step_seconds, 1e-9)
        starts, loads = (np.array(column) for column in zip(*timeline.memory, strict=True))
        edges = np.linspace(0, period, SLICES + 1)
        memory = loads[np.maximum(0, starts.searchsorted(edges[:-1], "right") - 1)]
        np.maximum.at(memory, np.minimum(SLICES - 1, (starts / period * SLICES).astype(int)), loads)

        def busy(spans: Sequence[Span], verb: str) -> list[float]:
            """What runs past the step's end is shown at its start, where the last step's would be."""
            rows = [
                (s.start_seconds % period, min(period, s.seconds)) for s in spans if s.name.startswith(verb)
            ]
            begins, seconds = np.array(rows).reshape(-1, 2).T
            done = [
                (np.clip(at - begins, 0, seconds) + np.clip(at + period - begins, 0, seconds)).sum()
                for at in edges
            ]
            return [round(min(1.0, part), 3) for part in (np.diff(done) * SLICES / period).tolist()]

        lanes = (
            busy(timeline.ops, "stall"),
            busy(timeline.transfers, "evict"),
            busy(timeline.transfers, "fetch"),
        )
        return Sketch(timeline.step_seconds, timeline.stall_seconds, memory.tolist(), *lanes)
