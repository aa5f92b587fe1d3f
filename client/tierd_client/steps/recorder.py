"""Recording a step as a trace. An op runs from one use of a unit to the next."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tierd.drive import chunks
from tierd.drive.file import BLOCK_BYTES
from tierd.plan.trace import Block, Trace, TraceTensor
from tierd.sizes import round_up
from tierd_client.budget import Budget
from tierd_client.devices.base import Device
from tierd_client.residency import Residency
from tierd_client.roster import Roster
from tierd_client.steps.clock import Account
from tierd_client.steps.recording import Op, Recording
from tierd_client.units import SMALL_BYTES, Kind, Member, Unit

_CHECKS_PER_OP = 32
"""Of units that are still in use. Checking later only makes the plan more careful."""


@dataclass
class _Life:
    persistent: bool
    nbytes: int = 0
    sizes: Sequence[int] = ()
    """Of its members, when it was largest."""
    uses: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    held: list[tuple[int, int]] = field(default_factory=list)
    died: int | None = None
    absent: tuple[int, int] | None = None

    def measure(self, unit: Unit) -> "_Life":
        if unit.nbytes > self.nbytes:
            self.nbytes, self.sizes = unit.nbytes, [member.nbytes for member in unit.members]
        return self


@dataclass(frozen=True)
class _Block:
    id: str
    first: int
    last: int
    drops: Sequence[Unit]
    needs: Sequence[Unit]


class Recorder:
    def __init__(self, device: Device, roster: Roster, residency: Residency, budget: Budget) -> None:
        self.ops: list[Op] = []
        self.in_use: dict[Unit, int] = {}
        """Each unit that has been busy since its last use, with the op at which that began."""
        self._device, self._residency, self._budget, self._roster = device, residency, budget, roster
        self._lives = {
            u: _Life(persistent=True).measure(u) for u in roster.units if u.kind is not Kind.ACTIVATION
        }
        self._blocks: list[_Block] = []
        self._state_bytes = self._optimizer_bytes()
        self._died_bytes = 0
        self._op_is_open = False

    @property
    def state_was_born(self) -> bool:
        return self._optimizer_bytes() > self._state_bytes

    def close_op(self) -> None:
        self._op_is_open = False
        for unit in list(self.in_use)[:_CHECKS_PER_OP]:
            since = self.in_use.pop(unit)
            if unit.is_busy():
                self.in_use[unit] = since
            else:
                self._lives[unit].held.append((since, len(self.ops) - 1))

    def open_op(self, key: Hashable | None, size: int, units: Iterable[Unit]) -> None:
        self._died_bytes, self._op_is_open = 0, True
        unmanaged = self._unmanaged_bytes()
        least = unmanaged - self._budget.doubtful_bytes  # Growth is measured from here.
        self.ops.append(Op(key, size, least, unmanaged))
        for unit in units:
            self.used(unit)

    def used(self, unit: Unit) -> None:
        lasting = unit.kind in (Kind.PARAMETER, Kind.OPTIMIZER)
        life = self._lives.get(unit) or self._lives.setdefault(unit, _Life(lasting))
        if life.died is not None and life.persistent and life.uses and life.died + 2 < len(self.ops):
            life.absent = life.died + 1, len(self.ops) - 2
        life.measure(unit).died = None
        life.uses.append(len(self.ops) - 1)
        self.in_use.setdefault(unit, len(self.ops) - 1)

    def wrote(self, unit: Unit) -> None:
        if self.ops:
            self.used(unit)
            self._lives[unit].writes.append(len(self.ops) - 1)

    def split(self, unit: Unit, other: Unit) -> None:
        if life := self._lives.get(unit):
            life.nbytes = 0
            self._lives[other] = _Life(False, uses=[life.uses[0]], held=[(life.uses[0], len(self.ops) - 1)])
            life.measure(unit)
            self.used(other)

    def removed(self, member: Member) -> None:
        if life := self._lives.get(member.unit):
            # The trace counts it until the op ends, so it must not be taken for unmanaged memory too.
            self._died_bytes += 0 if member.away else member.nbytes
            life.died = None if member.unit.members else len(self.ops) - 1

    def sample(self, scratch_bytes: int = 0) -> None:
        """`scratch_bytes` were in use a moment ago."""
        if self._op_is_open:
            self.ops[-1].peak_bytes = max(self.ops[-1].peak_bytes, self._unmanaged_bytes() + scratch_bytes)

    def note_block(self, name: str, first: int, drops: Sequence[Unit], needs: Sequence[Unit]) -> None:
        """A block that can be recomputed has just returned. It may be, but the trace is as if it were not."""
        self._blocks.append(_Block(name, first, len(self.ops) - 1, drops, needs))

    def finish(self, totals: Mapping[Account, float]) -> Recording:
        self.close_op()
        for unit, since in self.in_use.items():
            self._lives[unit].held.append((since, len(self.ops) - 1))
        ids = {unit: str(index) for index, unit in enumerate(self._lives)}
        seconds = tuple(totals.get(op, 0.0) for op in range(len(self.ops)))
        trace = Trace(
            seconds,
            tuple(self._tensor(name, unit) for unit, name in ids.items()),
            tuple(op.peak_bytes for op in self.ops),
            tuple(self._finished_blocks(ids, seconds, totals)),
        )
        host_bytes, landing_bytes = {}, {}
        for unit, life in self._lives.items():
            if not self._device.is_host:
                host_bytes[ids[unit]] = chunks.lay_out([(0, nbytes) for nbytes in life.sizes])[1]
            elif unit.kind is Kind.ACTIVATION and len(life.sizes) == 1 and life.nbytes >= SMALL_BYTES:
                landing_bytes[ids[unit]] = round_up(life.nbytes, BLOCK_BYTES) + BLOCK_BYTES
        return Recording(trace, self.ops, {name: u.key for u, name in ids.items()}, host_bytes, landing_bytes)

    def _tensor(self, name: str, unit: Unit) -> TraceTensor:
        life, last = self._lives[unit], len(self.ops) - 1
        until, nbytes = last if life.died is None else max(0, life.died), life.nbytes
        if unit.is_only_an_input:  # It lives on only if its block is recomputed.
            until = life.uses[-1]
        if not unit.automatic or (life.persistent and not life.uses and unit.is_busy()):
            life.held.append((0, last) if life.persistent else (life.uses[0], until))
            nbytes = nbytes if life.uses else unit.nbytes - unit.away_bytes
        absent, held = life.absent, life.held
        if absent and unit.automatic and absent[1] + 1 in life.writes:
            early = [(first, min(end, absent[0] - 1)) for first, end in held if first < absent[0]]
            held = early + [(max(first, absent[1] + 1), end) for first, end in held if end > absent[1]]
        else:
            absent = None
        return TraceTensor(
            id=name,
            kind=unit.kind.value,
            bytes=nbytes,
            uses=tuple(dict.fromkeys(life.uses)),
            persistent=life.persistent,
            writes=tuple(dict.fromkeys(life.writes)),
            held=tuple(run for run in held if run[0] < run[1]),
            lives_until=None if life.persistent else until,
            absent=absent,
        )

    def _finished_blocks(
        self, ids: Mapping[Unit, str], seconds: Sequence[float], totals: Mapping[Account, float]
    ) -> Iterable[Block]:
        needed = {unit for block in self._blocks for unit in block.needs}
        for block in self._blocks:
            first, last, drops = block.first, block.last, [unit for unit in block.drops if unit in ids]
            later = [op for unit in drops for op in self._lives[unit].uses if op > last]
            if later and needed.isdisjoint(drops):
                yield Block(
                    block.id,
                    first,
                    last,
                    at=min(later),
                    seconds=totals.get(block.id, sum(seconds[first : last + 1])),
                    drops=tuple(ids[unit] for unit in drops),
                    needs=tuple(ids[unit] for unit in block.needs if unit in ids),
                    scratch_bytes=max(
                        0,
                        max(op.peak_bytes for op in self.ops[first : last + 1]) - self.ops[first].start_bytes,
                    ),
                )

    def _optimizer_bytes(self) -> int:
        return sum(unit.nbytes for unit in self._roster.units if unit.kind is Kind.OPTIMIZER)

    def _unmanaged_bytes(self) -> int:
        return max(0, self._budget.used_bytes() - self._residency.resident_bytes - self._died_bytes)
