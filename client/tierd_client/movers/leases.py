"""A job's lease on one drive: its file, and a grant that is kept ahead of need."""

import contextlib
import os
from concurrent.futures import Future

from tierd import protocol
from tierd.drive.extents import Extent, Space
from tierd.drive.file import DriveFile
from tierd.errors import DaemonError
from tierd.sizes import GIB
from tierd.status import DriveStatus
from tierd_client.link import Answer, Link

_PATIENCE_SECONDS = 5.0


class DriveLease:
    def __init__(self, link: Link, drive: DriveStatus) -> None:
        self.drive = drive
        self.failure: str | None = None
        self._link = link
        self._asked_bytes = self._ahead_of(0)
        lease, fd = link.ask(protocol.LeaseRequest(drive.path, self._asked_bytes, True), protocol.Lease)
        assert fd is not None
        disk = os.fstatvfs(fd)
        self.disk_bytes = disk.f_blocks * disk.f_frsize
        self.space = Space(DriveFile(fd, f"the drive {drive.path}"), lease.nbytes)
        self._pending: Future[Answer[protocol.Lease]] | None = None

    def allocate(self, nbytes: int) -> Extent:
        end = self.space.end_of_next(nbytes)
        self._take_grant(wait=end > self.space.granted_bytes)
        short = end > self.space.granted_bytes
        if short or ((end + self._ahead_of(end)) // 2 > self._asked_bytes and not self._pending):
            self._ask(self._ahead_of(end))
            self._take_grant(wait=short)
        return self.space.allocate(nbytes)

    def release_idle(self, *, at_once: bool) -> None:
        self.space.release_idle(at_once=at_once)
        enough = self._ahead_of(self.space.reserved_end)
        if self._ahead_of(enough) < self.space.granted_bytes:
            self.space.granted_bytes = enough
            self._ask(enough)

    def use(self) -> protocol.DriveUse:
        file = self.space.file
        return protocol.DriveUse(
            self.drive.path, self.space.used_bytes, file.written_bytes, file.buffered_reason
        )

    def claim(self) -> protocol.LeaseRequest:
        """What the next daemon must be told, should this one end."""
        return protocol.LeaseRequest(self.drive.path, self.space.granted_bytes)

    def _ahead_of(self, nbytes: int) -> int:
        """It grows with use, so that idle jobs hold little of the drive."""
        return nbytes + max(nbytes // 4, min(GIB, self.drive.capacity_bytes // 64))

    def _ask(self, nbytes: int) -> None:
        self._asked_bytes = nbytes
        self._pending = self._link.send(protocol.LeaseRequest(self.drive.path, nbytes), protocol.Lease)

    def _take_grant(self, *, wait: bool) -> None:
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            # With no daemon to answer, the job trains on within the drive's capacity.
            granted = min(self._asked_bytes, self.drive.capacity_bytes)
            with contextlib.suppress(DaemonError, TimeoutError):
                granted = pending.result(_PATIENCE_SECONDS)[0].nbytes
            self.space.granted_bytes = max(granted, self.space.reserved_end)
