"""The state machine. No other module changes where a unit is.

    RESIDENT --evict--> LEAVING --written and checked--> AWAY --prefetch--> ARRIVING --want--> RESIDENT

A unit that has not changed goes straight to AWAY. One that is wanted while it is LEAVING, or whose
write fails, is RESIDENT again with no read. One that is evicted while it is ARRIVING is AWAY again.
I/O threads only finish transfers: every transition happens here, under the shield.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence

from torch import UntypedStorage

from tierd.drive.engine import Action, Transfer
from tierd.errors import DriveError
from tierd_client import copies, guard, private
from tierd_client.copies import Copy, storage_of
from tierd_client.devices.base import Device
from tierd_client.movers.direct import DriveMover
from tierd_client.roster import Roster
from tierd_client.spares import Spares
from tierd_client.units import Kind, Member, State, Unit

_OFTEN_UNCHANGED = (Kind.PARAMETER, Kind.GRADIENT, Kind.OTHER)
"""A digest of these often saves a write."""


class Residency:
    def __init__(self, roster: Roster, device: Device, mover: DriveMover, *, verify: bool) -> None:
        self._roster, self._device, self._mover, self._verify = roster, device, mover, verify
        self._engine = mover.engine
        self.spares = Spares(device)
        self.before_allocating: Callable[[int], None] = lambda nbytes: None
        self.leaving: deque[Unit] = deque()
        self.landing_bytes = 0
        self.evicted_bytes = self.fetched_bytes = 0
        self.patched_bytes = 0
        """Written a piece at a time, which no plan knows of."""
        self.stall_seconds = 0.0

    @property
    def resident_bytes(self) -> int:
        """Of the device's memory, counting what is on its way in or out."""
        return self._roster.resident_bytes + self.landing_bytes

    @property
    def leaving_bytes(self) -> int:
        return sum(member.nbytes for unit in self.leaving for member in unit.moving)

    def collect(self) -> None:
        """Take in what has happened since the last call: finished writes, and storages that died."""
        if self.leaving:
            for unit in [unit for unit in self.leaving if unit.transfer and unit.transfer.done]:
                self._finish_leaving(unit)
        while self._roster.dead:
            self.forget(self._roster.dead.popleft().member)

    def forget(self, member: Member) -> None:
        if member in member.unit.moving:
            self.turn_back(member.unit)
        self._roster.remove(member)
        self._settle(member.unit)

    # Out

    def evict(self, unit: Unit, *, force: bool = False, only: Sequence[Member] | None = None) -> None:
        """Start to evict the members that can leave. Raises if there is nowhere to put them."""
        if unit.holds or unit.state is State.LEAVING:
            return
        self.turn_back(unit)
        able = [m for m in only or unit.members if not m.away and m.can_leave(force=force)]
        alive = [member.ref() for member in able]
        verdicts = {m: copies.judge(m) for m, storage in zip(able, alive, strict=True) if storage is not None}
        for member, verdict in verdicts.items():
            if verdict is Copy.CURRENT:
                self._vacate(member)
            elif verdict is Copy.STALE:
                member.copy_is_current = False
        self._settle(unit)
        rest = [member for member, verdict in verdicts.items() if verdict is not Copy.CURRENT]
        if rest:
            self._start_leaving(unit, rest)
            # Without the flag, a write during the transfer would go unseen.
            if any(not member.flagged and member.is_exposed() for member in rest):
                self.finish_leaving(unit)

    def finish_leaving(self, unit: Unit) -> None:
        while unit.state is State.LEAVING:
            self.wait(unit.transfer)
            self._finish_leaving(unit)

    def _start_leaving(self, unit: Unit, members: list[Member]) -> None:
        unsure = [member for member in members if member.copy_is_current]
        if not unsure:
            copies.house(members, self._mover)
        storages = [storage_of(member) for member in members]
        for member, storage in zip(members, storages, strict=True):
            member.flagged = private.mark_unwritten(storage)
            self._guard(member, guard.put_on)
        spans = [copies.span(member, storage_of(member)) for member in unsure or members]
        transfer = Transfer(
            Action.DIGEST if unsure else Action.WRITE,
            spans,
            keep=(storages, members[0].home),
            ready=self._device.record().synchronize,
            digest=self._verify or unit.kind in _OFTEN_UNCHANGED,
        )
        unit.state, unit.moving, unit.transfer = State.LEAVING, members, self._engine.submit(transfer)
        self.leaving.append(unit)

    def _finish_leaving(self, unit: Unit) -> None:
        transfer, members = unit.transfer, unit.moving
        assert transfer is not None
        self.leaving.remove(unit)
        unit.transfer, unit.moving = None, []
        if transfer.action is Action.DIGEST:
            unsure = [member for member in members if member.copy_is_current]
            for index, member in enumerate(unsure):
                member.copy_is_current = transfer.digests[index : index + 1] == [member.digest]
        elif transfer.error:
            self._mover.fail(transfer.spans[0].file, transfer.error)
        else:
            for index, member in enumerate(members):
                member.copy_is_current = True
                member.digest = transfer.digests[index] if transfer.digests else None

        again: list[Member] = []
        for member in members:
            if member.flagged and not private.is_unwritten(storage_of(member)):
                member.copy_is_current = False  # It was written meanwhile, so it is in use.
            elif member.can_leave(force=True):
                (self._vacate if member.copy_is_current else again.append)(member)
            if not member.away:
                self._guard(member, guard.take_off)
        self._settle(unit)
        if again:
            with contextlib.suppress(DriveError):  # Then they stay, and the mover knows why.
                self._start_leaving(unit, again)

    def _vacate(self, member: Member) -> None:
        """Release the memory of a member whose copy is current."""
        self._guard(member, guard.put_on)
        if (window := copies.source_window(member)) and window.in_use:
            window.drop_pages()
        else:
            visible = member.visible or member.shadow is not None
            other = copies.stand_in(member, self._mover) if visible else self._device.allocate(0)
            self._device.exchange(storage_of(member), other)
            if member.left_source:
                member.left_source.drop_pages()
                member.left_source = None
            self.spares.give(other, reusable=other.resizable() or member.has_landed)
        self._roster.set_away(member, True)
        member.was_exposed = member.visible and member.is_exposed()
        self.evicted_bytes += member.nbytes

    def start_away(self, member: Member) -> None:
        """For a member that has a current home, and no memory of its own."""
        member.copy_is_current = True
        self._roster.set_away(member, True)
        self._guard(member, guard.put_on)
        self._settle(member.unit)

    def show(self, member: Member) -> None:
        """From now on, code outside the runtime may reach the member."""
        member.visible = True
        storage = member.ref()
        if member.away and storage is not None and not storage.nbytes():
            self._device.exchange(storage, copies.stand_in(member, self._mover))

    # In

    def prefetch(self, unit: Unit) -> None:
        """Start to bring the unit back. The caller has made room for `unit.away_bytes`."""
        if unit.state is State.LEAVING:
            self.turn_back(unit)
        if unit.state is not State.AWAY:
            return
        away = [member for member in unit.members if member.away and member.ref() is not None]
        for member in away:  # The kernel may have unmapped the pages that would show a stray write.
            member.digest = None if member.was_exposed else member.digest
        for member in copies.strayed_into(away):
            member.digest = None
            if window := copies.source_window(member):  # What was written exists only in the mapping.
                window.load_pages()
                self._settle_in(member)
        members = [member for member in away if member.away]
        if not members:
            self._settle(unit)
            return
        # Kernels choose their path, and so their rounding, by alignment: the shift is kept.
        shapes = [(member.nbytes, member.offset % 64) for member in members]
        spares = [self.spares.take(*shape) for shape in shapes]
        self.before_allocating(
            sum(m.nbytes for m, spare in zip(members, spares, strict=True) if spare is None)
        )
        unit.landing = [
            self._device.allocate(*shape) if spare is None else spare
            for shape, spare in zip(shapes, spares, strict=True)
        ]
        self.landing_bytes += sum(member.nbytes for member in members)
        unit.state, unit.moving = State.ARRIVING, members
        self._read(unit, [spare is None for spare in spares])

    def want(self, unit: Unit) -> None:
        """Return when the unit is resident."""
        while unit.state is not State.RESIDENT:
            self.prefetch(unit)
            if unit.state is State.ARRIVING:
                self._finish_arriving(unit)
            self.collect()

    def take(self, member: Member) -> UntypedStorage:
        """Fetch a visible member and hand its memory to the caller. The member is away again."""
        self.want(member.unit)
        memory = copies.stand_in(member, self._mover)
        self._device.exchange(storage_of(member), memory)
        self.start_away(member)
        return memory

    def _read(self, unit: Unit, fresh: list[bool]) -> None:
        spans = list(map(copies.span, unit.moving, unit.landing, fresh))
        lacking = unit.kind in _OFTEN_UNCHANGED and any(member.digest is None for member in unit.moving)
        keep = unit.landing, [member.home for member in unit.moving]
        ready = self._device.record().synchronize
        transfer = Transfer(Action.READ, spans, keep, ready=ready, digest=self._verify or lacking)
        unit.transfer = self._engine.submit(transfer)

    def _finish_arriving(self, unit: Unit) -> None:
        self.wait(unit.transfer)
        if strayed := copies.strayed_into(unit.moving):
            if any(map(copies.source_window, strayed)):
                self.turn_back(unit)
                return
            for member in strayed:
                member.digest = None
            self._read(unit, [False] * len(unit.moving))
            self.wait(unit.transfer)
        transfer, members, landing = unit.transfer, unit.moving, unit.landing
        assert transfer is not None
        fault = self._fault(transfer, members)
        self.turn_back(unit)
        if fault:
            raise DriveError(f"Cannot fetch {fault}.")
        for index, (member, memory) in enumerate(zip(members, landing, strict=True)):
            if (storage := member.ref()) is not None:
                self._device.exchange(storage, memory)
                member.shadow = memory if memory.nbytes() else None
                member.flagged, member.has_landed = private.mark_unwritten(storage), True
                member.digest = transfer.digests[index] if transfer.digests else member.digest
                self._settle_in(member)
        self._settle(unit)

    def _fault(self, transfer: Transfer, members: list[Member]) -> str | None:
        for index, (member, span) in enumerate(zip(members, transfer.spans, strict=True)):
            if fault := copies.source_fault(member):
                return fault
            if transfer.digests and member.digest not in (None, transfer.digests[index]):
                return f"{member.name}: its copy on {span.file.name} is corrupt"
        return f"{members[0].name}: {transfer.error}" if transfer.error else None

    def _settle_in(self, member: Member) -> None:
        self._roster.set_away(member, False)
        self._guard(member, guard.take_off)
        self.fetched_bytes += member.nbytes

    # Both ways

    def turn_back(self, unit: Unit) -> None:
        """Stop a transfer, and leave each member where it was before it."""
        if unit.transfer is None:
            return
        self._engine.cancel(unit.transfer)
        if unit.state is State.LEAVING:
            self.leaving.remove(unit)
            for member in unit.moving:
                member.flagged = False  # It was set for the transfer, and says nothing about the copy.
                self._guard(member, guard.take_off)
        else:
            self.landing_bytes -= sum(member.nbytes for member in unit.moving)
        unit.transfer, unit.moving, unit.landing = None, [], []
        self._settle(unit)

    def wait(self, transfer: Transfer | None) -> None:
        if transfer is not None and not transfer.done:
            start = time.perf_counter()
            self._engine.wait(transfer)
            self.stall_seconds += time.perf_counter() - start

    def close(self) -> None:
        """Let go of everything. Away storages keep their windows, and through them their extents."""
        self.spares.shed(0)
        for unit in list(self._roster.units):
            self.turn_back(unit)
            for member in list(unit.members):
                self.show(member)
                self._guard(member, guard.take_off)
                self.forget(member)

    @staticmethod
    def _settle(unit: Unit) -> None:
        if unit.transfer is None:
            unit.state = State.AWAY if unit.away_bytes else State.RESIDENT

    @staticmethod
    def _guard(member: Member, change: Callable[..., None]) -> None:
        for owner in member.live_owners():
            change(owner)
