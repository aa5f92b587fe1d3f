"""A plan joined to the recording that it was made for, in the form that a step looks things up in."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from tierd.plan import recompute, slots
from tierd.plan.live import Solution
from tierd.plan.trace import TraceTensor
from tierd_client.steps.recording import Recording
from tierd_client.units import Kind

NEVER = 1 << 60


@dataclass(frozen=True, order=True, slots=True)
class Order:
    next_use: int
    unit_key: Hashable = field(compare=False)


class Script:
    def __init__(self, recording: Recording, solution: Solution) -> None:
        ops, keys, plan = recording.ops, recording.unit_keys, solution.plan
        tensors = recompute.apply(recording.trace, plan.recomputed).tensors
        self.recording, self.solution, self.plan = recording, solution, plan
        self.recomputed = frozenset(plan.recomputed)
        self.host_slots = {keys[name]: slot for name, slot in solution.slots.host.items()}
        self.landing_slots = {keys[name]: slot for name, slot in solution.slots.landing.items()}
        self.host_end, self.landing_end = map(slots.end_of, (solution.slots.host, solution.slots.landing))
        self.count = count = len(ops)
        self.position_of = {op.key: index for index, op in enumerate(ops) if op.key is not None}
        self.sizes = [op.size for op in ops]
        self.uses = {keys[tensor.id]: tensor.uses for tensor in tensors}
        self._persistent = {keys[tensor.id] for tensor in tensors if tensor.persistent}

        users = defaultdict[int, list[TraceTensor]](list)
        for tensor in tensors:
            for op in tensor.uses:
                users[op].append(tensor)
        self.activation_at = {
            ops[op].key: keys[found[0].id]
            for op, found in users.items()
            if len(found) == 1 and found[0].kind == Kind.ACTIVATION
        }
        """By the key of an op that uses one activation, the key of its unit."""

        self.next_sure, self.growth_bytes = [count] * count, [0] * count
        """For each op, the next that every step sees, and how far memory grows before then."""
        sure, peak = count, 0
        for index in reversed(range(count)):
            peak = max(peak, ops[index].peak_bytes)
            self.next_sure[index], self.growth_bytes[index] = sure, peak - ops[index].start_bytes
            if ops[index].key is not None:
                sure, peak = index, 0

        self.evict_after = defaultdict[int, list[Order]](list)
        """At -1: what should be away when the step starts."""
        self.fetch_at = defaultdict[int, list[Order]](list)
        self.gone_before = defaultdict[int, list[Hashable]](list)
        self.tiers = {keys[move.tensor]: move.tier for move in plan.moves}
        """Of the units that move."""
        moves = Counter(move.tensor for move in plan.moves)
        self.leaving_once = {keys[t.id] for t in tensors if t.kind == Kind.ACTIVATION and moves[t.id] == 1}
        sizes = {tensor.id: tensor.bytes for tensor in tensors}
        traffic = [(m.tier, sizes[m.tensor] * (m.writes + (m.fetch_at is not None))) for m in plan.moves]
        self.moved_bytes = sum(nbytes for _, nbytes in traffic)
        self.drive_bytes = sum(nbytes for tier, nbytes in traffic if tier != "host")
        """Read and written in each step."""
        starts_away = set()
        for move in plan.moves:
            order = Order(NEVER if move.next_use is None else move.next_use, keys[move.tensor])
            self.evict_after[move.evict_after].append(order)
            self.gone_before[move.gone_before % count].append(order.unit_key)
            if move.fetch_at is not None and move.fetch_at >= count:
                order = Order(order.next_use - count, order.unit_key)
                self.evict_after[-1].append(order)
                starts_away.add(order.unit_key)
            if move.fetch_at is not None:
                self.fetch_at[move.fetch_at % count].append(order)
        for key, uses in self.uses.items():
            if uses and key in self._persistent and key not in starts_away:
                self.fetch_at[0].append(Order(uses[0], key))  # In case another plan ran before.

        self.staying = {op for op, unit in self.activation_at.items() if unit not in self.tiers}
        """The keys of the ops whose activation never leaves."""
        self.next_busy, busy = [count] * count, count
        """For each op, the next at which something is due to move."""
        for index in reversed(range(count)):
            self.next_busy[index] = busy
            if index in self.fetch_at or index - 1 in self.evict_after:
                busy = index

    def next_use(self, unit_key: Hashable, position: int) -> int:
        uses = self.uses.get(unit_key, ())
        index = bisect.bisect(uses, position)
        if index < len(uses):
            return uses[index]
        return uses[0] + self.count if uses and unit_key in self._persistent else NEVER
