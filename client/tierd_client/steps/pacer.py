"""A step from start to end: each use is followed in the plan, given room, and recorded.

A step is *watched* when no plan vouches for it: room is then made before each of torch's own ops.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from tierd import protocol
from tierd.plan.trace import Plan
from tierd.sizes import MIB
from tierd_client import copies
from tierd_client.budget import Budget, rank_without_plan
from tierd_client.devices.base import Device
from tierd_client.link import Link
from tierd_client.movers.homes import HOST
from tierd_client.movers.mover import Mover
from tierd_client.residency import Residency
from tierd_client.roster import Roster
from tierd_client.steps.follower import Follower
from tierd_client.steps.recorder import Recorder
from tierd_client.steps.routine import Routine
from tierd_client.stopwatch import Stopwatch
from tierd_client.units import State, Unit

_MOST_ROUTINES = 32
_MOST_OPS = 100_000
"""A loop that never ends a step is cut off here, so that its records stay bounded."""
_PLAN_SLACK_BYTES = 8 * MIB
_SCRATCH_BYTES = 32 * MIB
"""Left free for kernels that no trace has shown yet."""


class Pacer:
    def __init__(
        self, device: Device, roster: Roster, residency: Residency, budget: Budget, mover: Mover, link: Link
    ) -> None:
        self.signature: Hashable = None
        """What kind of step the next one is, if it starts now."""
        self.is_open = False
        self.watched = True
        self.recorder: Recorder | None = None
        self.follower: Follower | None = None
        self.plan: Plan | None = None
        self.steps = Stopwatch()
        self.on_watched: Callable[[], None] = lambda: None
        self.on_planned: Callable[[Plan], None] = lambda plan: None
        self._parts = device, roster, residency, budget
        self._device, self._roster, self._residency, self._budget = self._parts
        self._mover, self._link = mover, link
        self._routines: dict[Hashable, Routine] = {}
        self._routine = Routine()
        self._counts: dict[Hashable, int] = {}
        self._ops = self._forced_at_start = self._flushes_at_start = 0
        self._started = device.record()
        self._off_plan = False
        self._is_first = True

    def key_for(self, event: Hashable, size: int = 0) -> Hashable:
        """A name for the next use that is the same in every step: `event`, and how often it has come."""
        if self.is_open and self._ops > _MOST_OPS:
            self.recorder = None
            self.end()
        if not self.is_open:
            self._begin(size)
        self._ops += 1
        count = self._counts[event] = self._counts.get(event, 0) + 1
        return event, count

    def use(self, key: Hashable | None, units: Sequence[Unit], size: int, who: str | None) -> None:
        """Make held `units` resident. Without `key` the use is a stray one.

        If they do not fit, the error names `who`; without `who`, the limit gives way.
        """
        follower, recorder, residency = self.follower, self.recorder, self._residency
        self._device.note_stream()
        if recorder:
            recorder.close_op()
        residency.collect()
        growth = 0
        if follower:
            if key is None:
                follower.reach_stray(units)
            elif not follower.reach(key, size):
                self._off_plan = True
                self._watch(True)
            follower.evict()
            growth = follower.growth_bytes

        missing = 0
        for unit in units:
            self._roster.touch(unit)
            if unit.state is State.LEAVING:
                residency.turn_back(unit)
            if unit.armed:
                residency.arm(unit, False)
            if unit.state is State.AWAY:
                missing += unit.away_bytes
        if self.is_vouched_for:
            self._budget.make_landing_room(missing + growth)
        else:
            self.make_room(missing, growth, None)
        if missing:
            if who:
                self._budget.require(missing, who)
            for unit in units:
                self._budget.persist(functools.partial(residency.prefetch, unit), who)
        self._prefetch(growth)
        if any(unit.state is not State.RESIDENT for unit in units):
            for unit in units:
                residency.want(unit)
            self._prefetch(growth)  # Writes that finished meanwhile have made room.
        if recorder:
            recorder.open_op(key, size, units)

    def release(self, units: Sequence[Unit]) -> None:
        """A module that held `units` has returned. See Note [Ops in flight]."""
        if not self._device.is_host:
            for unit in units:
                if not unit.holds and self.follower and unit.key in self.follower.script.tiers:
                    self._residency.arm(unit, True)

    def _prefetch(self, growth_bytes: int) -> None:
        if self.follower:
            self.follower.prefetch()
        self._budget.shed_spares(growth_bytes)

    def make_room(self, nbytes: int, scratch_bytes: int, who: str | None) -> None:
        """`nbytes` must fit, and `scratch_bytes` should."""
        ahead = 0
        if not self.is_vouched_for:
            scratch_bytes += _SCRATCH_BYTES
            if self._is_first:  # Nothing is known yet, so writes start before their room is needed.
                ahead = min(256 * MIB, self._budget.limit_bytes // 16)
        self._budget.make_room(nbytes + scratch_bytes, ahead)
        if who:
            self._budget.require(nbytes, who)

    @property
    def is_vouched_for(self) -> bool:
        return self.follower is not None and not self._off_plan

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For work that is no part of a step."""
        self._watch(True)
        try:
            yield
        finally:
            self._watch(self.is_open or not self._routine.is_settled)

    def wrote(self, unit: Unit) -> None:
        self._roster.touch(unit)
        if self.recorder:
            self.recorder.wrote(unit)

    def end(self) -> None:
        if not self.is_open:
            return
        routine, follower, budget = self._routine, self.follower, self._budget
        self._residency.collect()
        if self.recorder and self.recorder.ops:
            recording = self.recorder.finish()
            provisional = self._is_first or recording.state_was_born
            memory_bytes = max(0, budget.ceiling_bytes - _PLAN_SLACK_BYTES)
            request = protocol.PlanRequest(recording.trace, memory_bytes, self._mover.links())
            routine.request_plan(self._link, recording, request, provisional=provisional)
        elif follower and (
            self._off_plan
            or (self._device.flushes() > self._flushes_at_start and budget.widen_margin())
            or follower.seen < 0.9 * len(follower.script.position_of)
            or budget.forced_bytes - self._forced_at_start > budget.limit_bytes // 20
        ):
            routine.had_trouble()
        if follower:
            follower.finish()
        self._residency.spares.wanted = False
        self._residency.spares.shed(0)
        self._watch(not routine.is_settled)
        self.recorder = self.follower = self._roster.on_removed = budget.on_forced = None
        budget.rank = rank_without_plan
        self.is_open = self._is_first = False
        self.steps.add(self._started, self._device.record())

    def take_plan(self) -> None:
        routine = self._routine
        if routine.take_plan() and routine.script:
            self.plan, tiers = routine.script.plan, routine.script.tiers
            copies.free_host_copies(unit for unit in self._roster.units if tiers.get(unit.key) != HOST)
            if not routine.provisional:
                self.on_planned(self.plan)

    def _begin(self, size: int) -> None:
        # Batches within a factor of 1.4 share a plan, which is made for the largest of them.
        signature = self.signature, math.ceil(2 * math.log2(size + 1))
        routine = self._routine = self._routines.pop(signature, Routine())
        self._routines[signature] = routine
        if len(self._routines) > _MOST_ROUTINES:
            del self._routines[next(iter(self._routines))]
        self.take_plan()

        self._residency.collect()
        for member in [m for unit in self._roster.units for m in unit.members if m.is_orphan()]:
            self._residency.forget(member)
        self._counts.clear()
        self.is_open, self._off_plan, self._started = True, False, self._device.record()
        self._flushes_at_start = self._device.flushes()
        self._ops, self._forced_at_start = 0, self._budget.forced_bytes
        if routine.script:
            self.plan, self._residency.spares.wanted = routine.script.plan, True
            self.follower = Follower(
                routine.script,
                self._roster,
                self._residency,
                self._budget,
                runs_ahead=not self._device.is_host,
            )
            self._budget.rank, self._budget.on_forced = self.follower.rank, self.follower.forced_out
        if routine.should_record(size):
            self.recorder = Recorder(*self._parts)
            self._roster.on_removed = self.recorder.removed
        self._watch(self.recorder is not None or routine.script is None or routine.provisional)

    def _watch(self, watched: bool) -> None:
        self.watched = watched
        plan = self.plan
        ample = plan is not None and not plan.moves and 2 * plan.peak_bytes < self._budget.limit_bytes
        self._device.set_frugal(not ample or 2 * self._budget.used_bytes() > self._budget.limit_bytes)
        self.on_watched()
