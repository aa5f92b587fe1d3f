"""Taking charge of a tensor that the user holds, whatever memory it came in."""

from torch import Tensor, UntypedStorage

from tierd.sizes import MIB
from tierd_client import guard, private
from tierd_client.backing import leftovers
from tierd_client.devices import pages
from tierd_client.devices.base import Direction, Range
from tierd_client.devices.cpu import CpuDevice
from tierd_client.runtime import Runtime
from tierd_client.units import Member, Unit, member_for

_COPY_BYTES = 16 * MIB


def can_adopt(runtime: Runtime, tensor: Tensor, least_bytes: int = 1) -> UntypedStorage | None:
    """The tensor's storage, if this job manages it or could."""
    storage = private.plain_storage(tensor)
    if storage is None or runtime.roster.find(storage):
        return storage
    if storage.device != runtime.device.torch_device:
        return None
    if (other := member_for(storage)) and leftovers.is_one(other):
        runtime.pacer.make_room(other.nbytes, 0, None)
        runtime.budget.persist(lambda: leftovers.restore(tensor), None)
    is_free = not member_for(storage) and not private.is_shared(storage)
    return storage if is_free and storage.nbytes() >= least_bytes else None


def adopt(runtime: Runtime, tensor: Tensor, storage: UntypedStorage, name: str, unit: Unit) -> Member:
    """Make `tensor` an owner of its storage's member, which joins `unit` if it is new."""
    member = runtime.roster.find(storage)
    if member and not member.away and member.nbytes != storage.nbytes():
        runtime.residency.forget(member)
        member = None
    if member is None:
        member = _add(runtime, tensor, storage, name, unit)
    runtime.residency.show(member)
    member.add_owner(tensor)
    if member.guarded:
        guard.put_on(tensor)
    return member


def _add(runtime: Runtime, tensor: Tensor, storage: UntypedStorage, name: str, unit: Unit) -> Member:
    if storage.resizable() or not runtime.device.is_host:
        return runtime.roster.add(storage, name, unit)
    address, nbytes = private.address(storage), storage.nbytes()
    region = pages.file_region(address)
    is_private = region is not None and region.permissions.endswith("p")
    if region and is_private and (found := runtime.mover.sources.home(region, address, nbytes)):
        member = runtime.roster.add(storage, name, unit)
        member.add_owner(tensor)
        member.home, member.offset = found
        window = member.home.window
        assert isinstance(window, pages.PrivateWindow)
        if unit.automatic and runtime.budget.free_bytes() < 2 * nbytes and member.can_leave():
            window.drop_pages()
            runtime.residency.start_away(member)
        else:  # Loaded now, so that it counts now.
            member.copy_is_current = True
            window.load_pages()
        return member

    if is_private:  # A checkpoint may be overwritten, so nothing is left in it.
        copy_out(runtime, storage)
    member = runtime.roster.add(storage, name, unit)
    member.pinned = region is not None and not is_private  # Others share that file.
    return member


def copy_out(runtime: Runtime, storage: UntypedStorage) -> None:
    """Give a storage that privately maps a file memory of its own."""
    device, address, nbytes = runtime.device, private.address(storage), storage.nbytes()
    assert isinstance(device, CpuDevice)
    runtime.pacer.make_room(nbytes, _COPY_BYTES, None)
    memory = device.allocate(nbytes, address % 64)
    target, streams = private.address(memory), device.new_streams()
    for start in range(0, nbytes, _COPY_BYTES):
        part = Range(target + start, address + start, min(_COPY_BYTES, nbytes - start))
        streams.copy(Direction.IN, [part], None)
        window = pages.PrivateWindow(part.host_address, part.nbytes)
        if not window.was_written():
            window.drop_pages()
    private.swap_memory(storage, memory)
