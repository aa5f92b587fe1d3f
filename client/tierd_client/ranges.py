"""Storages that are never whole in memory: made on a drive, then written and read a range at a time."""

from torch import Tensor, UntypedStorage

from tierd.drive.chunks import Span
from tierd.drive.engine import Action, Transfer
from tierd.errors import DriveError
from tierd_client import copies, private
from tierd_client.runtime import Runtime
from tierd_client.units import Member, Unit


def create(
    runtime: Runtime, nbytes: int, address: int, name: str, unit: Unit
) -> tuple[UntypedStorage, Member]:
    """An away storage with undefined contents, laid out for writes from `address`."""
    home, (offset,) = runtime.mover.place([(address, nbytes)])
    assert home.extent is not None
    storage = runtime.mover.window(home).storage(offset - home.extent.offset, nbytes)
    member = runtime.roster.add(storage, name, unit)
    member.home, member.offset, member.visible = home, offset, True
    runtime.residency.start_away(member)
    return storage, member


def read(runtime: Runtime, member: Member, start: int, target: Tensor) -> None:
    """Fill dense `target` from the away member's copy, from byte `start` on."""
    _move(runtime, Action.READ, member, start, target)
    runtime.residency.fetched_bytes += target.nbytes


def write(runtime: Runtime, member: Member, start: int, source: Tensor) -> None:
    whole = source.nbytes == member.nbytes and member.home is not None and member.home.count == 1
    member.digest = None
    transfer = _move(runtime, Action.WRITE if whole else Action.PATCH, member, start, source)
    member.digest = transfer.digests[0] if whole and transfer.digests else None
    runtime.residency.evicted_bytes += source.nbytes
    runtime.residency.patched_bytes += 0 if whole else source.nbytes


def is_reachable(member: Member | None) -> bool:
    """Whether `read` and `write` work on it. They do not on a source, which is the user's file."""
    return member is not None and member.away and not copies.source_window(member)


def _move(runtime: Runtime, action: Action, member: Member, start: int, tensor: Tensor) -> Transfer:
    assert member.home is not None and start + tensor.nbytes <= member.nbytes
    runtime.residency.turn_back(member.unit)
    transfer = Transfer(
        action,
        [Span(member.home.file, member.offset + start, private.first_address(tensor), tensor.nbytes)],
        keep=(tensor, member.home),
        ready=runtime.device.record().synchronize,
        digest=runtime.options.verify and action is Action.WRITE,
    )
    runtime.residency.wait(runtime.mover.engine.submit(transfer))
    if transfer.error:
        raise DriveError(f"Cannot move {member.name}: {transfer.error}.")
    return transfer
