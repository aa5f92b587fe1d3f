"""A storage's copy in the tier below: where it lies, whether it is current, and what stands in for it."""

from collections.abc import Sequence
from enum import Enum

from torch import UntypedStorage

from tierd.drive.chunks import IN_PLACE_BYTES, Span
from tierd.drive.file import BLOCK_BYTES
from tierd_client import private
from tierd_client.devices.pages import PrivateWindow, SharedWindow
from tierd_client.movers.direct import DriveMover
from tierd_client.movers.sources import Source
from tierd_client.units import Member


class Copy(Enum):
    CURRENT = "current"
    STALE = "stale"
    UNSURE = "unsure"
    """Many ops clear the flag without writing, and some storages refuse it. The digest decides."""


def storage_of(member: Member) -> UntypedStorage:
    storage = member.ref()
    assert storage is not None
    return storage


def source_window(member: Member) -> PrivateWindow | None:
    """The mapping that a weight came in, for as long as its home is that file."""
    window = member.home.window if member.home else None
    return window if isinstance(window, PrivateWindow) else None


def source_fault(member: Member) -> str | None:
    if member.home and isinstance(file := member.home.file, Source) and file.has_changed():
        return f"{member.name}: {file.name} has changed since it was loaded. Load the model again"
    return None


def judge(member: Member) -> Copy:
    """What a resident member's copy is worth."""
    if not member.copy_is_current:
        return Copy.STALE
    if (window := source_window(member)) and window.in_use:
        return Copy.STALE if window.was_written() else Copy.CURRENT
    if member.flagged and private.is_unwritten(storage_of(member)):
        return Copy.CURRENT
    return Copy.STALE if member.digest is None else Copy.UNSURE


def span(member: Member, memory: UntypedStorage, fresh: bool = False) -> Span:
    assert member.home is not None
    return Span(member.home.file, member.offset, private.address(memory), member.nbytes, fresh)


def house(members: Sequence[Member], mover: DriveMover) -> None:
    """Give members one home to be written to: the one that they have, if they have it to themselves."""
    regions = [(private.address(storage_of(member)), member.nbytes) for member in members]
    home = members[0].home
    if home and home.count == len(members) and mover.is_usable(home) and all(m.home is home for m in members):
        needs_copying = any(
            nbytes >= IN_PLACE_BYTES and (address - member.offset) % BLOCK_BYTES
            for member, (address, nbytes) in zip(members, regions, strict=True)
        )
        if not needs_copying:
            return
    home, offsets = mover.place(regions)
    for member, offset in zip(members, offsets, strict=True):
        if (window := source_window(member)) and window.in_use:
            member.left_source = window
        member.home, member.offset, member.shadow = home, offset, None


def stand_in(member: Member, mover: DriveMover) -> UntypedStorage:
    """Memory that shows the member's copy. See Note [Stray access]."""
    shadow, member.shadow = member.shadow, None
    if shadow is not None:
        return shadow
    assert member.home is not None and member.home.extent is not None
    return mover.window(member.home).storage(member.offset - member.home.extent.offset, member.nbytes)


def strayed_into(members: Sequence[Member]) -> list[Member]:
    """The away members whose copies may have been written through their windows, since the last call."""
    verdicts = {}
    for home in {member.home for member in members}:
        window = home.window if home else None
        if isinstance(window, SharedWindow):
            verdicts[home] = window.was_touched()
        else:
            verdicts[home] = window is not None and window.was_written()
    return [member for member in members if verdicts[member.home]]
