"""Following a script through one step. The script is advice: real memory has the last word.

Note [Skimming]
Most ops of a planned step move nothing. Those are only counted, for as long as the memory that was free at
the last look covers what they are known to take. An activation that the plan keeps is not even managed, until
the room runs out after all.
"""

import contextlib
import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

import torch

from tierd.errors import DriveError
from tierd_client.budget import Budget
from tierd_client.residency import Residency
from tierd_client.roster import Roster
from tierd_client.steps.script import NEVER, Order, Script
from tierd_client.units import State, Unit

_RETURN_OPS = 4
"""A unit that was evicted off the plan is prefetched this many ops before its use."""
_SKIMMED_OPS, _RETRY_OPS = 128, 4
"""The most between two looks at real memory; and the same while a move is overdue."""


class Follower:
    def __init__(
        self, script: Script, roster: Roster, residency: Residency, budget: Budget, *, runs_ahead: bool
    ) -> None:
        self.script = script
        self._runs_ahead = runs_ahead
        self._due_out: deque[Hashable] = deque()
        self.position = -1
        self.seen = 0
        """Of the ops that every step should see."""
        self._roster, self._residency, self._budget = roster, residency, budget
        self._to_evict: dict[Hashable, int] = {}
        self._to_fetch: list[Order] = []
        self._to_fetch_later = defaultdict[int, list[Order]](list)
        self._skim_until = self._slack_bytes = 0

    @property
    def growth_bytes(self) -> int:
        return self.script.growth_bytes[max(0, self.position)]

    def reach(self, key: Hashable, size: int) -> bool:
        """Move to the op with `key`. False if the step is not one that the script vouches for."""
        position = self.script.position_of.get(key)
        if position is None:
            return False
        in_order = position > self.position
        self.seen += 1
        self._advance(position)
        return in_order and size <= self.script.sizes[position]

    def skim(self, key: Hashable, size: int) -> bool:
        """Like `reach`, if there is nothing else to do at that op. See Note [Skimming]."""
        script = self.script
        position = script.position_of.get(key, -1)
        if not self.position < position < self._skim_until or size > script.sizes[position]:
            return False
        self._slack_bytes -= script.growth_bytes[position]
        if self._slack_bytes < 0:
            return False
        self.position = position
        self.seen += 1
        return True

    def allow_skimming(self, free_bytes: int) -> None:
        position, is_overdue = max(0, self.position), self._to_evict or self._to_fetch or self._to_fetch_later
        most = _RETRY_OPS if is_overdue else _SKIMMED_OPS
        self._skim_until = min(self.script.next_busy[position], position + most)
        self._slack_bytes = free_bytes - self.growth_bytes

    def reach_stray(self, units: Sequence[Unit]) -> None:
        if units and self.position >= 0:
            position = min(self.script.next_use(unit.key, self.position) for unit in units)
            if position < self.script.next_sure[self.position]:
                self._advance(position)

    def finish(self) -> None:
        self._advance(self.script.count)
        self.position -= 1
        self.evict()
        self.prefetch()

    def _advance(self, position: int) -> None:
        script = self.script
        for passed in range(min(self.position, position - 1), position):
            for order in script.evict_after.get(passed, ()):
                self._to_evict[order.unit_key] = order.next_use
            if self._runs_ahead:
                self._due_out += script.gone_before.get(passed + 1, ())
            for order in (*script.fetch_at.get(passed + 1, ()), *self._to_fetch_later.pop(passed + 1, ())):
                self._to_evict.pop(order.unit_key, None)
                heapq.heappush(self._to_fetch, order)
        self.position = position

    def evict(self) -> None:
        """Start the evictions that are due. One whose unit is still in use is tried again later."""
        script = self.script
        for key, next_use in list(self._to_evict.items()):
            unit = self._roster.by_key.get(key)
            if unit is not None and unit.automatic and next_use > self.position:
                unit.tier, unit.host_slot = script.tiers.get(key), script.host_slots.get(key)
                unit.landing_slot, unit.returns_for_good = (
                    script.landing_slots.get(key),
                    key in script.leaving_once,
                )
                with contextlib.suppress(DriveError):
                    self._residency.evict(unit)
                    if unit.holds or unit.away_bytes + sum(m.nbytes for m in unit.moving) < unit.nbytes:
                        continue
            del self._to_evict[key]

    def prefetch(self) -> None:
        """Start the prefetches that are due, by deadline, for as long as they fit."""
        while self._to_fetch:
            next_use, key = self._to_fetch[0].next_use, self._to_fetch[0].unit_key
            unit = self._roster.by_key.get(key)
            if unit is not None and next_use > self.position and unit.state in (State.AWAY, State.LEAVING):
                if not self._has_room_for(unit):
                    return
                try:
                    self._residency.prefetch(unit)
                except torch.OutOfMemoryError:  # The room is there, but not in one piece.
                    heapq.heappop(self._to_fetch)
                    return
            heapq.heappop(self._to_fetch)

    def _has_room_for(self, unit: Unit) -> bool:
        """Ahead of a GPU, evictions that the plan counts on are still queued, and waiting is free."""
        while unit.away_bytes + self.growth_bytes > self._budget.free_bytes():
            if not self._due_out:
                return False
            due = self._roster.by_key.get(self._due_out.popleft())
            if due is not None and due is not unit:
                self._residency.finish_leaving(due)
        return True

    def rank(self, unit: Unit) -> int:
        return -self._next_use(unit)

    def forced_out(self, unit: Unit) -> None:
        self._skim_until = 0
        if (next_use := self._next_use(unit)) < self.script.count:
            at = max(self.position + 1, next_use - _RETURN_OPS)
            self._to_fetch_later[at].append(Order(next_use, unit.key))

    def _next_use(self, unit: Unit) -> int:
        current = self._roster.by_key.get(unit.key) is unit
        return self.script.next_use(unit.key, self.position) if current else NEVER
