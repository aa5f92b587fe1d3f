"""Recording a step as a trace. An op runs from one use of a unit to the next."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from tierd.plan.trace import Trace, TraceTensor
from tierd_client.budget import Budget
from tierd_client.devices.base import Device, Event
from tierd_client.residency import Residency
from tierd_client.roster import Roster
from tierd_client.units import Kind, Member, Unit

_CHECKS_PER_OP = 32
"""Of units that are still in use. Checking later only makes the plan more careful."""


@dataclass(slots=True)
class Op:
    key: Hashable | None
    """None for a stray use, which planned steps see only if its tensor is away."""
    size: int
    start: Event
    start_bytes: int
    peak_bytes: int
    """This and `start_bytes` count the memory that is in no unit."""
    end: Event | None = None


@dataclass
class _Life:
    nbytes: int
    persistent: bool
    uses: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    held: list[tuple[int, int]] = field(default_factory=list)
    died: int | None = None


@dataclass(frozen=True)
class Recording:
    trace: Trace
    ops: Sequence[Op]
    unit_keys: dict[str, Hashable]
    """By the tensor's id in the trace."""
    state_was_born: bool


class Recorder:
    def __init__(self, device: Device, roster: Roster, residency: Residency, budget: Budget) -> None:
        self.ops: list[Op] = []
        self.in_use: dict[Unit, int] = {}
        """Each unit that has been busy since its last use, with the op at which that began."""
        self._device, self._residency, self._budget, self._roster = device, residency, budget, roster
        self._lives = {
            u: _Life(u.nbytes, persistent=True) for u in roster.units if u.kind is not Kind.ACTIVATION
        }
        self._state_bytes = self._optimizer_bytes()
        self._died_bytes = 0

    def close_op(self) -> None:
        if self.ops and self.ops[-1].end is None:
            self.ops[-1].end = self._device.record()
        for unit in list(self.in_use)[:_CHECKS_PER_OP]:
            since = self.in_use.pop(unit)
            if unit.is_busy():
                self.in_use[unit] = since
            else:
                self._lives[unit].held.append((since, len(self.ops) - 1))

    def open_op(self, key: Hashable | None, size: int, units: Iterable[Unit]) -> None:
        self._died_bytes = 0
        unmanaged = self._unmanaged_bytes()
        least = unmanaged - self._budget.doubtful_bytes  # Growth is measured from here.
        self.ops.append(Op(key, size, self._device.record(), least, unmanaged))
        for unit in units:
            self.used(unit)

    def used(self, unit: Unit) -> None:
        lasting = unit.kind in (Kind.PARAMETER, Kind.OPTIMIZER)
        life = self._lives.get(unit) or self._lives.setdefault(unit, _Life(0, lasting))
        life.nbytes, life.died = max(life.nbytes, unit.nbytes), None
        life.uses.append(len(self.ops) - 1)
        self.in_use.setdefault(unit, len(self.ops) - 1)

    def wrote(self, unit: Unit) -> None:
        if self.ops:
            self.used(unit)
            self._lives[unit].writes.append(len(self.ops) - 1)

    def removed(self, member: Member) -> None:
        if life := self._lives.get(member.unit):
            # The trace counts it until the op ends, so it must not be taken for unmanaged memory too.
            self._died_bytes += 0 if member.away else member.nbytes
            life.died = None if member.unit.members else len(self.ops) - 1

    def sample(self, scratch_bytes: int = 0) -> None:
        """`scratch_bytes` were in use a moment ago."""
        if self.ops and self.ops[-1].end is None:
            self.ops[-1].peak_bytes = max(self.ops[-1].peak_bytes, self._unmanaged_bytes() + scratch_bytes)

    def finish(self) -> Recording:
        self.close_op()
        last = len(self.ops) - 1
        for unit, since in self.in_use.items():
            self._lives[unit].held.append((since, last))
        tensors, keys = [], {}
        for index, (unit, life) in enumerate(self._lives.items()):
            until = last if life.died is None else max(0, life.died)
            nbytes = life.nbytes
            if not unit.automatic or (life.persistent and not life.uses and unit.is_busy()):
                life.held.append((0, last) if life.persistent else (life.uses[0], until))
                nbytes = nbytes if life.uses else unit.nbytes - unit.away_bytes
            keys[str(index)] = unit.key
            tensors.append(
                TraceTensor(
                    id=str(index),
                    kind=unit.kind.value,
                    bytes=nbytes,
                    uses=tuple(dict.fromkeys(life.uses)),
                    persistent=life.persistent,
                    writes=tuple(dict.fromkeys(life.writes)),
                    held=tuple(run for run in life.held if run[0] < run[1]),
                    lives_until=None if life.persistent else until,
                )
            )
        seconds = tuple((op.end or op.start).seconds_since(op.start) for op in self.ops)
        trace = Trace(seconds, tuple(tensors), tuple(op.peak_bytes for op in self.ops))
        return Recording(trace, self.ops, keys, self._optimizer_bytes() > self._state_bytes)

    def _optimizer_bytes(self) -> int:
        return sum(unit.nbytes for unit in self._roster.units if unit.kind is Kind.OPTIMIZER)

    def _unmanaged_bytes(self) -> int:
        return max(0, self._budget.used_bytes() - self._residency.resident_bytes - self._died_bytes)
