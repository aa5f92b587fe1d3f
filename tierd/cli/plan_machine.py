"""This machine's tiers, for an estimate that is not given them."""

import contextlib
import shutil
from pathlib import Path

from tierd import config, machine
from tierd.connection import find_daemon
from tierd.drive import disks, probe
from tierd.errors import DriveError
from tierd.plan.trace import Link
from tierd.status import Status

_PCIE_BYTES_PER_SECOND = 12e9
_DRIVE_SHARE = 0.9
"""Of the free space: about what a daemon's default reserve leaves."""
_ASSUMED_SPEED = "this machine's size, assumed speed"


def machine_links(socket: Path | None, wants_host: bool) -> list[tuple[Link, str]]:
    """Each link, with where its figures come from."""
    connection = find_daemon(socket)
    if connection is None:
        host_bytes = int(config.DEFAULT_HOST_SHARE * machine.memory().total_bytes)
        return [(_assumed_host(host_bytes), _ASSUMED_SPEED)] * wants_host + _default_drive()
    with contextlib.closing(connection):
        status = connection.status()
    drives = [
        Link(
            f"nvme:{number}",
            drive.read_bytes_per_second,
            drive.write_bytes_per_second,
            True,
            drive.capacity_bytes,
        )
        for number, drive in enumerate(status.drives)
    ]
    return [_daemon_host(status)] * wants_host + [(link, "measured by the daemon") for link in drives]


def _daemon_host(status: Status) -> tuple[Link, str]:
    capacity = status.tiers.host.capacity_bytes
    for device in status.devices:
        read, write = device.from_host_bytes_per_second, device.to_host_bytes_per_second
        if read and write:
            return Link("host", read, write, capacity_bytes=capacity), "measured by the daemon"
    return _assumed_host(capacity), _ASSUMED_SPEED


def _assumed_host(capacity_bytes: int) -> Link:
    return Link("host", _PCIE_BYTES_PER_SECOND, _PCIE_BYTES_PER_SECOND, capacity_bytes=capacity_bytes)


def _default_drive() -> list[tuple[Link, str]]:
    try:
        folder = disks.pick_drive()
    except DriveError:
        return []
    free_bytes = shutil.disk_usage(folder).free
    speed = probe.measure(folder, free_bytes // 2)
    link = Link(
        "nvme:0",
        speed.read_bytes_per_second,
        speed.write_bytes_per_second,
        True,
        int(_DRIVE_SHARE * free_bytes),
    )
    return [(link, f"measured now in {folder}")]
