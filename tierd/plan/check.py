"""Checking a plan against its trace, the slow and plain way. It shares no logic with the planner."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tierd.errors import TierdError
from tierd.plan.trace import Link, Move, Plan, Trace

_STEPS, _TIMED_STEPS = 12, 6


class BadPlanError(TierdError):
    """A plan breaks a rule, or claims a figure that is not true."""


@dataclass
class _Tensor:
    nbytes: int
    persistent: bool
    busy: set[int]
    writes: set[int]
    lives: list[range]


def check_plan(trace: Trace, plan: Plan, links: Sequence[Link], memory_bytes: int | None = None) -> list[int]:
    """Raise unless `plan` is sound and its figures are true. Returns the memory in use during each op."""
    seconds, other_bytes, tensors = _step(trace, plan)
    count = len(seconds)
    moves_of = defaultdict[str, list[Move]](list)
    for move in plan.moves:
        _require(move.tensor in tensors, f"{move} names no tensor of the trace")
        _require(any(link.tier == move.tier for link in links), f"{move} names no tier")
        moves_of[move.tensor].append(move)

    device = [0] * (count + 1)
    below = {link.tier: [0] * (count + 1) for link in links}
    for name, tensor in tensors.items():
        for life in tensor.lives:
            _add(device, life.start, life.stop, tensor.nbytes)
        if moves := sorted(moves_of[name], key=lambda move: move.evict_after):
            _require(len({move.tier for move in moves}) == 1, f"{name!r} uses two tiers")
            _require(
                len({move.evict_after for move in moves}) == len(moves), f"{name!r} leaves twice at once"
            )
            for move, previous in zip(moves, [None, *moves], strict=False):
                _add(device, move.gone_before, _back_at(move, tensor, count), -tensor.nbytes)
                must_write = _has_changed(tensor, move, previous, moves[-1])
                _require(move.writes == must_write, f"{move} should have writes={must_write}")
            first = 0 if tensor.persistent else moves[0].evict_after + 1
            _add(below[moves[0].tier], first, tensor.lives[-1].stop, tensor.nbytes)

    loads = [own + other for own, other in zip(accumulate(device), other_bytes, strict=False)]
    for op, load in enumerate(loads):
        _require(memory_bytes is None or load <= memory_bytes, f"op {op} takes {load} bytes, over the limit")
    held = {tier: max(accumulate(changes)) for tier, changes in below.items()}
    for link in links:
        fits = link.capacity_bytes is None or held[link.tier] <= link.capacity_bytes
        _require(fits, f"{link.tier} holds {held[link.tier]} bytes, over its capacity")
    written = sum(tensors[move.tensor].nbytes for move in plan.moves if move.writes and move.tier != "host")
    for field, found in (
        ("peak_bytes", max(loads)),
        ("host_bytes", held.get("host", 0)),
        ("nvme_bytes", sum(held.values()) - held.get("host", 0)),
        ("written_bytes", written),
    ):
        _require(getattr(plan, field) == found, f"{field} is {found}, not {getattr(plan, field)}")
    for field, time in (
        ("ideal_seconds", sum(trace.ops)),
        ("step_seconds", _step_seconds(seconds, tensors, plan.moves, links)),
    ):
        close = math.isclose(getattr(plan, field), time, rel_tol=1e-7, abs_tol=1e-12)
        _require(close, f"{field} is {time}, not {getattr(plan, field)}")
    return loads


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise BadPlanError(f"The plan is wrong: {fault}.")


def _add(changes: list[int], start: int, stop: int, nbytes: int) -> None:
    count = len(changes) - 1
    for first, end in ((start, min(stop, count)), (max(0, start - count), stop - count)):
        if first < end:
            changes[first] += nbytes
            changes[end] -= nbytes


def _step(trace: Trace, plan: Plan) -> tuple[list[float], list[int], dict[str, _Tensor]]:
    """The ops' seconds, their unmanaged memory and the tensors, with the plan's blocks recomputed."""
    seconds, other_bytes = list(trace.ops), list(trace.unmanaged_bytes) or [0] * len(trace.ops)
    blocks = [block for block in trace.blocks if block.id in plan.recomputed]
    _require(len(blocks) == len(plan.recomputed), "it recomputes a block twice, or one that does not exist")
    needed_at = defaultdict[str, set[int]](set)
    dropped_by = {name: block for block in blocks for name in block.drops}
    for block in blocks:
        seconds[block.at] += block.seconds
        other_bytes[block.at] += block.scratch_bytes
        for name in block.needs:
            needed_at[name].add(block.at)

    tensors = {}
    for given in trace.tensors:
        busy = {*given.uses, *needed_at[given.id], *(op for a, b in given.held for op in range(a, b + 1))}
        writes = set(given.writes)
        gap = range(given.absent[0], given.absent[1] + 1) if given.absent else range(0)
        if maker := dropped_by.get(given.id):
            gap = range(maker.last + 1, maker.at)
            busy = {op for op in busy if op not in gap} | {maker.at}
            writes.add(maker.at)
        lives = [range(min(busy), max(*busy, given.lives_until or 0) + 1)] if busy else []
        if given.persistent:
            lives = [range(len(seconds))]
        if gap and lives:
            lives = [range(lives[0].start, gap.start), range(gap.stop, lives[0].stop)]
        tensors[given.id] = _Tensor(given.bytes, given.persistent, busy, writes, lives)
    return seconds, other_bytes, tensors


def _back_at(move: Move, tensor: _Tensor, count: int) -> int:
    """The op at which the move stops saving memory."""
    if tensor.persistent and not tensor.busy:
        _require(
            (move.evict_after, move.gone_before, move.fetch_at) == (-1, 0, None), f"{move} is never used"
        )
        return count
    _require(move.evict_after in tensor.busy, f"{move} does not follow a use")
    life = next(life for life in tensor.lives if move.evict_after in life)
    later = [op for op in tensor.busy if move.evict_after < op < life.stop]
    wraps = tensor.persistent and life.stop == count
    next_use = min(later, default=min(tensor.busy) + count if wraps else None)
    _require(move.next_use == next_use, f"{move} is next used at {next_use}")
    _require(
        (move.fetch_at is None) == (next_use is None), f"{move} must be fetched just if it is used again"
    )
    back = life.stop if move.fetch_at is None else move.fetch_at
    in_order = move.evict_after < move.gone_before < back <= (next_use or life.stop)
    _require(in_order, f"{move} is out of order")
    return back


def _has_changed(tensor: _Tensor, move: Move, previous: Move | None, last: Move) -> bool:
    if previous:
        return any(previous.evict_after < op <= move.evict_after for op in tensor.writes)
    return not tensor.persistent or any(
        op <= move.evict_after or op > last.evict_after for op in tensor.writes
    )


def _step_seconds(
    seconds: list[float], tensors: dict[str, _Tensor], moves: Sequence[Move], links: Sequence[Link]
) -> float:
    count, link_of = len(seconds), {link.tier: link for link in links}
    evictions, fetches = defaultdict[int, list[Move]](list), defaultdict[int, list[Move]](list)
    for move in moves:
        if move.writes:
            evictions[move.evict_after].append(move)
        if move.fetch_at is not None:
            fetches[move.fetch_at % count].append(move)
    free_at = defaultdict[tuple[str, bool], float](float)
    gone_by, back_by = defaultdict[int, float](float), defaultdict[int, float](float)

    def transfer(move: Move, now: float, reads: bool) -> float:
        link = link_of[move.tier]
        queue = link.tier, reads and not link.shared
        speed = link.read_bytes_per_second if reads else link.write_bytes_per_second
        free_at[queue] = max(now, free_at[queue]) + tensors[move.tensor].nbytes / speed
        return free_at[queue]

    crosses = any((move.next_use or 0) >= count for move in moves)
    steps, timed = (_STEPS, _TIMED_STEPS) if crosses else (1, 1)
    now = began = 0.0
    for tick in range(steps * count):
        op = tick % count
        if tick == (steps - timed) * count:
            began = now
        now = max(now, gone_by.pop(tick, 0.0))
        for move in fetches.get(op, ()):
            due = tick + (move.next_use or 0) - (move.fetch_at or 0)
            back_by[due] = max(back_by[due], transfer(move, now, reads=True))
        now = max(now, back_by.pop(tick, 0.0)) + seconds[op]
        for move in evictions.get(op, ()):
            due = tick + move.gone_before - move.evict_after
            gone_by[due] = max(gone_by[due], transfer(move, now, reads=False))
    return (now - began) / timed
