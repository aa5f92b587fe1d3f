"""The books: each job's limit, grants and use, and the status that they add up to."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tierd import __version__, machine
from tierd.config import Settings
from tierd.drive import disks
from tierd.errors import DaemonError, DriveError
from tierd.plan.trace import Link
from tierd.pool.drives import Drive
from tierd.protocol import HOST, DriveUse, Hello, Report
from tierd.status import DeviceStatus, DriveStatus, JobStatus, Status, Tiers, TierStatus

_DEFAULT_SHARE = 0.9
"""Of the free memory, for a job that sets no limit."""


@dataclass(eq=False)
class Account:
    """One job's page in the books."""

    status: JobStatus
    grants: dict[str, int] = field(default_factory=dict)
    drives: dict[str, DriveUse] = field(default_factory=dict)


class Pool:
    def __init__(self, settings: Settings, drives: Sequence[Drive]) -> None:
        memory = machine.memory()
        self.device_capacity_bytes = settings.device_memory.of(memory.total_bytes)
        self.host_capacity_bytes = settings.host_memory.of(memory.total_bytes)
        self.drives = {str(drive.path): drive for drive in drives}
        self.accounts: list[Account] = []

    def admit(self, hello: Hello, user: str, pid: int) -> Account:
        if hello.device != "cpu":
            raise DaemonError(f"This daemon manages no device {hello.device!r}, only 'cpu'.")
        if hello.memory is not None:
            limit = hello.memory.of(self.device_capacity_bytes)
        else:
            free_in_pool = self.device_capacity_bytes - sum(job.device_bytes for job in self.jobs())
            free_in_machine = int(_DEFAULT_SHARE * machine.memory().available_bytes)
            limit = max(0, min(free_in_pool, hello.device_bytes + free_in_machine))
        status = JobStatus(
            id=hello.id,
            name=hello.name,
            user=user,
            pid=pid,
            device=hello.device,
            state="running",
            memory_limit_bytes=limit,
            device_bytes=hello.device_bytes,
        )
        self.accounts.append(Account(status))
        return self.accounts[-1]

    def dismiss(self, account: Account) -> None:
        self.accounts.remove(account)

    def grant(self, account: Account, place: str, nbytes: int) -> int:
        """Set a job's grant in one place to `nbytes`, or to as much as no other job holds."""
        capacity = self.host_capacity_bytes if place == HOST else self._drive(place).capacity_bytes
        others = self._leased_bytes(place) - account.grants.get(place, 0)
        account.grants[place] = max(0, min(nbytes, capacity - others))
        return account.grants[place]

    def open_lease(self, place: str) -> int:
        """A new file for a lease. The caller passes it on and closes it."""
        try:
            return os.memfd_create("tierd") if place == HOST else disks.unnamed_file(self._drive(place).path)
        except OSError as error:
            raise DriveError(f"Cannot make a lease on {place}: {error.strerror}.") from None

    def note(self, account: Account, report: Report) -> None:
        """Take in a job's totals. Its first report only sets the base: it may have rejoined."""
        account.status = replace(account.status, **vars(report.figures))
        uses = {use.path: use for use in report.drives if use.path in self.drives}
        for path, before in account.drives.items():
            if path in uses:
                self.drives[path].unsaved_bytes += max(0, uses[path].written_bytes - before.written_bytes)
        account.drives = uses

    def links(self) -> tuple[Link, ...]:
        """The drives as one link, since a job spreads its tensors over all of them."""
        speeds = [drive.speed for drive in self.drives.values()]
        if not speeds:
            return ()
        read = sum(speed.read_bytes_per_second for speed in speeds)
        write = sum(speed.write_bytes_per_second for speed in speeds)
        return (Link("nvme:0", read, write, shared=True),)

    def jobs(self) -> tuple[JobStatus, ...]:
        return tuple(account.status for account in self.accounts)

    def drive_statuses(self) -> tuple[DriveStatus, ...]:
        return tuple(self._drive_status(path, drive) for path, drive in self.drives.items())

    def status(self, url: str) -> Status:
        jobs, drives, memory = self.jobs(), self.drive_statuses(), machine.memory()
        # Jobs in one process each report that whole process.
        used = sum({(job.pid or job.id): job.device_bytes for job in jobs}.values())
        tiers = Tiers(
            device=TierStatus(capacity_bytes=self.device_capacity_bytes, used_bytes=used),
            host=TierStatus(
                capacity_bytes=self.host_capacity_bytes, used_bytes=sum(job.host_bytes for job in jobs)
            ),
            nvme=TierStatus(
                capacity_bytes=sum(drive.capacity_bytes for drive in drives),
                used_bytes=sum(drive.used_bytes for drive in drives),
            ),
        )
        cpu = DeviceStatus(
            id="cpu",
            capacity_bytes=self.device_capacity_bytes,
            used_bytes=used,
            unmanaged_bytes=max(0, memory.total_bytes - memory.available_bytes - used),
        )
        return Status(
            version=__version__,
            pid=os.getpid(),
            url=url,
            tiers=tiers,
            devices=(cpu,),
            drives=drives,
            jobs=jobs,
        )

    def _drive(self, path: str) -> Drive:
        if path not in self.drives:
            raise DriveError(f"{path!r} is not one of this daemon's drives.")
        return self.drives[path]

    def _leased_bytes(self, place: str) -> int:
        return sum(account.grants.get(place, 0) for account in self.accounts)

    def _drive_status(self, path: str, drive: Drive) -> DriveStatus:
        uses = [account.drives[path] for account in self.accounts if path in account.drives]
        reason = next((u.buffered_reason for u in uses if u.buffered_reason), drive.speed.buffered_reason)
        return DriveStatus(
            path=path,
            capacity_bytes=drive.capacity_bytes,
            used_bytes=sum(use.used_bytes for use in uses),
            leased_bytes=self._leased_bytes(path),
            written_bytes=drive.written_bytes,
            read_bytes_per_second=drive.speed.read_bytes_per_second,
            write_bytes_per_second=drive.speed.write_bytes_per_second,
            io_path="buffered" if reason else "direct",
            io_path_reason=reason,
        )
