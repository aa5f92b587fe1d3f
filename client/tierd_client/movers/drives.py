"""A job's drives: which of them takes the next copy, and which have failed."""

import logging

from tierd.drive.extents import Extent
from tierd.drive.file import DriveFile
from tierd.errors import DriveError
from tierd_client.link import Link
from tierd_client.movers.leases import DriveLease

log = logging.getLogger("tierd")


class Drives:
    def __init__(self, link: Link) -> None:
        self.leases = [DriveLease(link, drive, f"nvme:{index}") for index, drive in enumerate(link.drives)]
        self.trouble = None if self.leases else "this job has no drive"
        """Why the last tensor that was to go to a drive could not."""

    def usable(self) -> list[DriveLease]:
        return [lease for lease in self.leases if lease.failure is None]

    def allocate(self, nbytes: int, tier: str | None) -> Extent:
        """On the drive that `tier` names. Failing that, each takes writes in proportion to its speed."""

        def rank(lease: DriveLease) -> tuple[bool, float]:
            return lease.tier != tier, lease.space.used_bytes / lease.drive.write_bytes_per_second

        for lease in sorted(self.usable(), key=rank):
            try:
                return lease.allocate(nbytes)
            except DriveError as error:
                self.trouble = str(error)
        raise DriveError(self.trouble)

    def fail(self, file: DriveFile, error: DriveError) -> None:
        """Write no more to the drive of `file`. What it holds can still be read."""
        self.trouble = str(error)
        for lease in self.usable():
            if lease.space.file is file:
                lease.failure = str(error)
                log.warning("tierd: %s. Nothing was lost, and this job writes no more to that drive.", error)

    def disk_bytes(self) -> int:
        """The size of the disks under the drives, by which their endurance is rated."""
        return sum(lease.disk_bytes for lease in self.leases)
