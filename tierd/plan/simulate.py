"""How long a step takes under a plan, over one link that carries one transfer at a time."""

from collections import defaultdict
from collections.abc import Sequence

from tierd.plan.trace import Link, Move, Trace

_STEPS = 3
"""Moves may run into the next step, so the step that is timed needs others before it."""


def step_seconds(trace: Trace, moves: Sequence[Move], link: Link) -> float:
    count = len(trace.ops)
    sizes = {tensor.id: tensor.bytes for tensor in trace.tensors}
    evict_after, gone_before, fetch_at, next_use = (defaultdict[int, list[int]](list) for _ in range(4))
    for first_op in range(0, _STEPS * count, count):
        for index, move in enumerate(moves):
            if move.writes:
                evict_after[first_op + move.evict_after].append(index)
                gone_before[first_op + move.gone_before].append(index)
            if move.fetch_at is not None and move.next_use is not None:
                fetch_at[first_op + move.fetch_at].append(index)
                next_use[first_op + move.next_use].append(index)

    written, fetched = [0.0] * len(moves), [0.0] * len(moves)
    now = link_free = step_start = 0.0
    for op in range(_STEPS * count):
        if op % count == 0:
            step_start = now
        for index in gone_before.get(op, ()):
            now = max(now, written[index])
        for index in fetch_at.get(op, ()):
            link_free = max(now, link_free) + sizes[moves[index].tensor] / link.read_bytes_per_second
            fetched[index] = link_free
        for index in next_use.get(op, ()):
            now = max(now, fetched[index])
        now += trace.ops[op % count]
        for index in evict_after.get(op, ()):
            link_free = max(now, link_free) + sizes[moves[index].tensor] / link.write_bytes_per_second
            written[index] = link_free
    return now - step_start
