"""Which storages a job manages, and in which units."""

from collections import deque
from collections.abc import Callable, Hashable

from torch import UntypedStorage

from tierd_client.devices.base import Device
from tierd_client.units import MEMBERS, Keeper, Kind, Member, StorageRef, Unit, member_for


class Roster:
    def __init__(self, keeper: Keeper, device: Device, offload: frozenset[Kind]) -> None:
        self.units: dict[Unit, None] = {}
        """Those with members, in the order of their first."""
        self.by_key: dict[Hashable, Unit] = {}
        self.behind: set[Member] = set()
        """See Note [Deferred work]."""
        self.resident_bytes = 0
        self.clock = 0
        """Counts uses."""
        self.dead: deque[StorageRef] = deque()
        """Filled by weak references. Their callback runs no Python, which could swallow a Ctrl-C."""
        self.on_removed: Callable[[Member], None] | None = None
        self._keeper, self._device, self._offload = keeper, device, offload

    def new_unit(self, key: Hashable, kind: Kind) -> Unit:
        unit = self.by_key[key] = Unit(key, kind, automatic=kind in self._offload)
        return unit

    def unit(self, key: Hashable, kind: Kind) -> Unit:
        return self.by_key.get(key) or self.new_unit(key, kind)

    def rename(self, unit: Unit, key: Hashable) -> None:
        if self.by_key.get(unit.key) is unit:
            del self.by_key[unit.key]
        unit.key, self.by_key[key] = key, unit

    def touch(self, unit: Unit) -> None:
        self.clock += 1
        unit.last_used = self.clock

    def find(self, storage: UntypedStorage | None) -> Member | None:
        member = member_for(storage)
        return member if member is not None and member.keeper is self._keeper else None

    def add(self, storage: UntypedStorage, name: str, unit: Unit, nbytes: int | None = None) -> Member:
        """`nbytes` is for a storage that has no memory yet."""
        member = Member(storage, nbytes or storage.nbytes(), name, unit, self._keeper, self.dead.append)
        MEMBERS[id(storage)], member.stream = member, self._device.note_stream()
        unit.members.append(member)
        unit.nbytes += member.nbytes
        self.resident_bytes += member.nbytes
        self.units[unit] = None
        return member

    def remove(self, member: Member) -> None:
        unit = member.unit
        if member not in unit.members:
            return
        if MEMBERS.get(member.key) is member:
            del MEMBERS[member.key]
        unit.members.remove(member)
        self.behind.discard(member)
        if self.on_removed:
            self.on_removed(member)
        self.set_away(member, False)
        unit.nbytes -= member.nbytes
        self.resident_bytes -= member.nbytes
        # The member is in a cycle with its weak reference, so its extent must not wait for it.
        member.home = member.shadow = member.left_source = member.update = member.scale = None
        if not unit.members:
            del self.units[unit]
            if unit.kind in (Kind.ACTIVATION, Kind.OTHER) and self.by_key.get(unit.key) is unit:
                del self.by_key[unit.key]

    def move(self, member: Member, unit: Unit) -> None:
        """Its old unit must keep other members."""
        for changed, nbytes in ((member.unit, -member.nbytes), (unit, member.nbytes)):
            changed.nbytes += nbytes
            changed.away_bytes += nbytes * member.away
        member.unit.members.remove(member)
        unit.members.append(member)
        member.unit, self.units[unit] = unit, None

    def set_away(self, member: Member, away: bool) -> None:
        change = (away - member.away) * member.nbytes
        member.away = away
        member.unit.away_bytes += change
        self.resident_bytes -= change
