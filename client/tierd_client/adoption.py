"""Taking charge of a tensor that the user holds, whatever memory it came in."""

from torch import Tensor, UntypedStorage

from tierd.sizes import MIB
from tierd_client import guard, private
from tierd_client.devices import pages
from tierd_client.runtime import Runtime
from tierd_client.units import Member, Unit, member_for

_COPY_BYTES = 16 * MIB


def can_adopt(runtime: Runtime, tensor: Tensor, least_bytes: int = 1) -> UntypedStorage | None:
    """The tensor's storage, if this job manages it or could."""
    storage = private.plain_storage(tensor)
    if storage is None or runtime.roster.find(storage):
        return storage
    ours = storage.device == runtime.device.torch_device and not member_for(storage)
    return storage if ours and storage.nbytes() >= least_bytes and not storage.is_shared() else None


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
    if member.away or member in member.unit.moving:
        guard.put_on(tensor)
    return member


def _add(runtime: Runtime, tensor: Tensor, storage: UntypedStorage, name: str, unit: Unit) -> Member:
    if storage.resizable():
        return runtime.roster.add(storage, name, unit)
    address, nbytes = private.address(storage), storage.nbytes()
    region = pages.file_region(address)
    is_private = region is not None and region.permissions.endswith("p")
    if region and is_private and (found := runtime.mover.home_in_source(region, address, nbytes)):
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
    runtime.pacer.make_room(nbytes, _COPY_BYTES, None)
    memory = device.allocate(nbytes, address % 64)
    target, source = private.as_bytes(memory), private.as_bytes(storage)
    for start in range(0, nbytes, _COPY_BYTES):
        part = slice(start, start + _COPY_BYTES)
        device.copy(target[part], source[part], device.record()).synchronize()
        window = pages.PrivateWindow(address + start, min(_COPY_BYTES, nbytes - start))
        if not window.was_written():
            window.drop_pages()
    device.exchange(storage, memory)
