"""A job's lease on one drive or on host memory: its file, and a grant that is kept ahead of need."""

import contextlib
import os
import time
from concurrent.futures import Future

from tierd import protocol
from tierd.drive.extents import Extent, Space
from tierd.drive.file import BLOCK_BYTES, DriveFile
from tierd.plan import trace
from tierd.sizes import GIB, round_up
from tierd.status import DriveStatus
from tierd_client.link import Answer, Link, reply_of

_PATIENCE_SECONDS = 5.0
_RETRY_SECONDS = 2.0


class Lease:
    def __init__(self, link: Link, place: str, name: str, capacity_bytes: int) -> None:
        self._link, self._place, self._capacity_bytes = link, place, capacity_bytes
        self._asked_bytes = self._ahead_of(0)
        lease, fd = link.ask(protocol.LeaseRequest(place, self._asked_bytes, True), protocol.Lease)
        assert fd is not None
        self.space = Space(DriveFile(fd, name), 0)
        self._pending: Future[Answer[protocol.Lease]] | None = None
        self._is_rationed, self._retry_at = False, 0.0
        self._take(lease.nbytes)

    @property
    def expected_bytes(self) -> int:
        """The most that the daemon is likely to grant. Other jobs hold the rest."""
        return self.space.granted_bytes if self._is_rationed else self._capacity_bytes

    def may_have(self, nbytes: int, floor: int = 0) -> bool:
        """Whether `allocate` is worth trying. It never waits for the daemon."""
        self._take_grant(wait=False)
        end = self.space.end_of_next(nbytes, floor)
        if self.expected_bytes < end <= self._capacity_bytes and time.monotonic() > self._retry_at:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._ask(self._ahead_of(end))
        return end <= self.expected_bytes

    def allocate(self, nbytes: int, floor: int = 0) -> Extent:
        end = self.space.end_of_next(nbytes, floor)
        self._take_grant(wait=end > self.space.granted_bytes)
        short, wanted = end > self.space.granted_bytes, self._ahead_of(end)
        if short or ((end + wanted) // 2 > self._asked_bytes and not self._pending):
            self._ask(wanted)
            self._take_grant(wait=short)
        return self.space.allocate(nbytes, floor)

    def release_idle(self, *, at_once: bool) -> None:
        self.space.release_idle(at_once=at_once)
        enough = self._ahead_of(self.space.reserved_end)
        if self._ahead_of(enough) < self.space.granted_bytes:
            self.space.granted_bytes = enough
            self._ask(enough)

    def claim(self) -> protocol.LeaseRequest:
        """What the next daemon must be told, should this one end."""
        return protocol.LeaseRequest(self._place, self.space.granted_bytes)

    def _ahead_of(self, nbytes: int) -> int:
        """It grows with use, so that idle jobs hold little of the tier."""
        ahead = max(nbytes // 4, min(GIB, self._capacity_bytes // 64))
        return min(self._capacity_bytes, round_up(nbytes + ahead, BLOCK_BYTES))

    def _ask(self, nbytes: int) -> None:
        self._asked_bytes = nbytes
        self._pending = self._link.send(protocol.LeaseRequest(self._place, nbytes), protocol.Lease)

    def _take_grant(self, *, wait: bool) -> None:
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            granted = self._asked_bytes  # With no daemon to answer, the job trains on within the capacity.
            with contextlib.suppress(TimeoutError):
                if lease := reply_of(pending, _PATIENCE_SECONDS):
                    granted = lease.nbytes
            self._take(granted)

    def _take(self, granted_bytes: int) -> None:
        self._is_rationed = granted_bytes < self._asked_bytes
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self.space.granted_bytes = max(granted_bytes - granted_bytes % BLOCK_BYTES, self.space.reserved_end)


class DriveLease(Lease):
    def __init__(self, link: Link, drive: DriveStatus, tier: str) -> None:
        super().__init__(link, drive.path, f"the drive {drive.path}", drive.capacity_bytes)
        self.drive, self.tier = drive, tier
        self.failure: str | None = None
        disk = os.fstatvfs(self.space.file.fd)
        self.disk_bytes = disk.f_blocks * disk.f_frsize

    def link(self, *bounds: float) -> trace.Link:
        """`bounds` are the speeds of other links on the way."""
        meter, drive = self.space.file.meter, self.drive
        read = meter.reads.bytes_per_second or min([drive.read_bytes_per_second, *bounds])
        write = meter.writes.bytes_per_second or min([drive.write_bytes_per_second, *bounds])
        return trace.Link(self.tier, read, write, shared=True, capacity_bytes=self.expected_bytes)
