"""Emptying the device and host memory onto the drives. Call these under the shield, while no op runs."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch

from tierd.drive.extents import SEGMENT_BYTES
from tierd.errors import DriveError
from tierd.sizes import MIB, format_size
from tierd_client import copies, stored
from tierd_client.movers.homes import NVME
from tierd_client.runtime import Runtime
from tierd_client.units import Unit

log = logging.getLogger("tierd")


def park(runtime: Runtime) -> None:
    """All that can leave does, whatever `offload=` says. What is pinned or shared stays."""
    residency, units = runtime.residency, runtime.roster.units
    runtime.pacer.leave_plan()
    runtime.deferrals.finish()
    runtime.budget.adopt_kept()
    residency.collect()
    with _bound_for_drives(list(units)) as leaving:
        _evict(runtime, leaving)
    empty_host(runtime, 0)
    release(runtime)
    stuck = sum(m.nbytes for unit in units for m in unit.members if not m.away and m.can_leave(force=True))
    stuck += runtime.mover.host.lease.space.used_bytes if runtime.mover.host else 0
    if stuck >= MIB and (trouble := runtime.mover.drives.trouble):
        log.warning("tierd: %s could not be parked: %s.", format_size(stuck), trouble)


def release(runtime: Runtime) -> None:
    """Give back the memory that holds no tensor."""
    runtime.residency.spares.shed(0)
    runtime.device.release_cache()


def empty_host(runtime: Runtime, kept_bytes: int) -> None:
    """Down to `kept_bytes`, as far as the drives have room. A unit's way there is through the device."""
    if (host := runtime.mover.host) is None:
        return
    residency, drives = runtime.residency, runtime.mover.drives
    kept_bytes -= kept_bytes % SEGMENT_BYTES
    for unit in list(residency.leaving):
        residency.finish_leaving(unit)
    copies.free_host_copies(runtime.roster.units)
    for unit in list(runtime.roster.units):
        is_above = any(member.home and member.home.is_in_host_above(kept_bytes) for member in unit.members)
        if is_above and not unit.holds and drives.has_room(unit.nbytes):
            with _bound_for_drives([unit]), contextlib.suppress(DriveError, torch.OutOfMemoryError):
                runtime.budget.make_room(unit.away_bytes)
                residency.want(unit)
                _evict(runtime, [unit])
    for array in list(runtime.stored):
        with contextlib.suppress(DriveError):
            stored.leave_host(array, kept_bytes)
    host.drain()
    runtime.mover.release_idle(at_once=True)


@contextlib.contextmanager
def _bound_for_drives(units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
    tiers = [unit.tier for unit in units]
    for unit in units:
        unit.tier = NVME
    try:
        yield units
    finally:
        for unit, tier in zip(units, tiers, strict=True):
            unit.tier = tier


def _evict(runtime: Runtime, units: Sequence[Unit]) -> None:
    for unit in units:
        runtime.residency.finish_leaving(unit)
        with contextlib.suppress(DriveError):
            runtime.residency.evict(unit, force=True)
    for unit in units:
        runtime.residency.finish_leaving(unit)
