"""Planning for a running job: the moves, where the tensors lie, and whether its present plan should stay."""

import math
from dataclasses import dataclass, field, replace

from tierd.errors import SettingError
from tierd.plan import recompute, simulate, slots
from tierd.plan.slots import Slots
from tierd.plan.swap import plan_swaps
from tierd.plan.trace import Link, Plan, Trace

_WORTH_A_CHANGE = 1.02
"""A new plan moves copies between tiers, so it must be this much faster."""
_REFITS = 3


@dataclass(frozen=True)
class Task:
    trace: Trace
    memory_bytes: int
    links: tuple[Link, ...]
    host_bytes: dict[str, int] = field(default_factory=dict)
    """By id, the space that a tensor's copy takes in host memory."""
    landing_bytes: dict[str, int] = field(default_factory=dict)
    """The same for the tensors that may land in a laid-out buffer."""

    def check(self) -> None:
        self.trace.check()
        if min([self.memory_bytes, *self.host_bytes.values(), *self.landing_bytes.values()]) < 0:
            raise SettingError("A size is negative.")


@dataclass(frozen=True)
class Solution:
    plan: Plan
    slots: Slots


def solve(task: Task, present: Solution | None = None) -> Solution:
    """`present` was made for the same tensors, with other times and speeds."""
    task.check()
    plan, host = _within_host(task)
    if present and (kept := reuse(task, present)):
        peaks = [max(task.memory_bytes, found.peak_bytes) for found in (kept.plan, plan)]
        if peaks[0] <= peaks[1] and kept.plan.step_seconds <= _WORTH_A_CHANGE * plan.step_seconds:
            return kept
    return Solution(plan, Slots(host, slots.for_landing(task.trace, plan, task.landing_bytes)))


def reuse(task: Task, earlier: Solution) -> Solution | None:
    """`earlier` with its step predicted again, or None if the task's tiers cannot hold it."""
    plan, room = earlier.plan, {link.tier: _capacity(link) for link in task.links}
    if (
        any(move.tier not in room for move in plan.moves)
        or slots.end_of(earlier.slots.host) > room.get("host", 0)
        or plan.nvme_bytes > sum(room[link.tier] for link in task.links if link.is_drive)
    ):
        return None
    trace = recompute.apply(task.trace, plan.recomputed)
    seconds = simulate.step_seconds(trace, plan.moves, task.links) if plan.moves else sum(trace.ops)
    return replace(earlier, plan=replace(plan, step_seconds=seconds, ideal_seconds=sum(task.trace.ops)))


def _within_host(task: Task) -> tuple[Plan, dict[str, slots.Slot]]:
    """The planner counts bytes. Padding and gaps take more, so it is told of less until the layout fits."""
    links = task.links
    room = sum(_capacity(link) for link in links if not link.is_drive)
    for _ in range(_REFITS):
        plan = plan_swaps(task.trace, task.memory_bytes, links)
        host = slots.in_host(task.trace, plan, task.host_bytes)
        if (end := slots.end_of(host)) <= room:
            break
        less = int(plan.host_bytes * room / end)
        links = tuple(link if link.is_drive else replace(link, capacity_bytes=less) for link in links)
    return plan, {name: slot for name, slot in host.items() if slot.end <= room}


def _capacity(link: Link) -> float:
    return math.inf if link.capacity_bytes is None else link.capacity_bytes
