"""One simulated step laid out in time: as a summary of the links, and as a Chrome trace for Perfetto."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierd.plan import recompute, simulate
from tierd.plan.periods import Floats, Periods, stacked
from tierd.plan.trace import Link, Plan, Trace

_MICROSECONDS = 1e6
_SLIGHT_STALL = 0.02


@dataclass(frozen=True)
class Span:
    track: str
    name: str
    start_seconds: float
    seconds: float


@dataclass(frozen=True)
class Timeline:
    step_seconds: float
    stall_seconds: float
    ops: tuple[Span, ...]
    """With the stalls between them."""
    transfers: tuple[Span, ...]
    memory: tuple[tuple[float, int], ...]
    """When each op starts, and the bytes in use during it."""

    @staticmethod
    def of(trace: Trace, plan: Plan, links: Sequence[Link]) -> "Timeline":
        again = {
            block.at: f" + recompute {block.id}" for block in trace.blocks if block.id in plan.recomputed
        }
        trace = recompute.apply(trace, plan.recomputed)
        periods = Periods.of(trace)
        count = periods.count
        routes, timing = simulate.as_arrays(trace, plan.moves, links)
        replay = simulate.replay(periods.starts, routes, timing, links)

        ready = np.zeros(count)
        transfers = []
        for way, moving, ends, seconds, requested, awaited in (
            (
                "writes",
                routes.writes,
                replay.written_at,
                routes.write_seconds(links),
                routes.after,
                timing.gone_before,
            ),
            (
                "reads",
                routes.returns,
                replay.fetched_at,
                routes.read_seconds(links),
                timing.fetch_at,
                routes.before,
            ),
        ):
            in_next_step = awaited // count > requested // count
            np.maximum.at(ready, awaited[moving] % count, (ends - replay.step_seconds * in_next_step)[moving])
            for move in moving.nonzero()[0].tolist():
                link = links[routes.link[move]]
                track = link.tier if link.shared else f"{link.tier} {way}"
                name = f"{'evict' if way == 'writes' else 'fetch'} {plan.moves[move].tensor}"
                transfers.append(Span(track, name, float(ends[move] - seconds[move]), float(seconds[move])))

        stalled: Floats = np.maximum.accumulate(np.maximum(0, ready - periods.starts[:count]))
        starts, ops = (periods.starts[:count] + stalled).tolist(), []
        for op, stall in enumerate(np.diff(stalled, prepend=0).tolist()):
            if stall > 1e-9:
                ops.append(Span("compute", "stall", starts[op] - stall, stall))
            ops.append(Span("compute", f"op {op}{again.get(op, '')}", starts[op], trace.ops[op]))

        numbers = {tensor.id: number for number, tensor in enumerate(trace.tensors)}
        ends_of = dict(
            zip(
                zip(periods.tensor.tolist(), periods.after.tolist(), strict=True),
                periods.before.tolist(),
                strict=True,
            )
        )
        backs = [move.fetch_at or ends_of[numbers[move.tensor], move.evict_after] for move in plan.moves]
        load = periods.load - stacked(
            timing.gone_before, np.array(backs, dtype=np.int64), routes.nbytes, count
        )
        memory = tuple(zip(starts, load.tolist(), strict=True))
        stall_seconds = max(0.0, replay.step_seconds - periods.ideal_seconds)
        return Timeline(replay.step_seconds, stall_seconds, tuple(ops), tuple(transfers), memory)

    def busy_fractions(self) -> dict[str, float]:
        """For each link and direction, the part of the step in which it moves something."""
        busy: dict[str, float] = {}
        for span in self.transfers:
            busy[span.track] = busy.get(span.track, 0.0) + span.seconds / self.step_seconds
        return dict(sorted(busy.items()))

    def bottleneck(self) -> str:
        busy = self.busy_fractions()
        if not busy or self.stall_seconds <= _SLIGHT_STALL * self.step_seconds:
            return "compute"
        track = max(busy, key=busy.__getitem__)
        stalled = self.stall_seconds / self.step_seconds
        return f"{track} (busy {busy[track]:.0%} of the step; compute waits {stalled:.0%} of it)"

    def chrome_trace(self) -> dict[str, Any]:
        tracks = {name: number for number, name in enumerate(["compute", *self.busy_fractions()], start=1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "args": {"name": "simulated step"}}
        ]
        events += [
            {"ph": "M", "name": "thread_name", "tid": n, "args": {"name": name}} for name, n in tracks.items()
        ]
        for span in (*self.ops, *self.transfers):
            start, end = _ticks(span.start_seconds), _ticks(span.start_seconds + span.seconds)
            events.append(
                {"ph": "X", "name": span.name, "tid": tracks[span.track], "ts": start, "dur": end - start}
            )
        events += [
            {"ph": "C", "name": "device memory", "ts": _ticks(at), "args": {"bytes": nbytes}}
            for at, nbytes in self.memory
        ]
        return {"traceEvents": [event | {"pid": 1} for event in events], "displayTimeUnit": "ms"}


def _ticks(seconds: float) -> int:
    """Rounded twice, so that the same moment reached by two sums gives the same tick."""
    return max(0, round(round(seconds * _MICROSECONDS, 3)))
