"""The books: each job's limit, grants and use, and the status that they add up to."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from tierd import __version__, libc, machine
from tierd.config import Settings
from tierd.drive import disks
from tierd.errors import DriveError, SettingError
from tierd.plan.trace import Trace
from tierd.pool.devices import CPU, Devices
from tierd.pool.drives import Drive
from tierd.protocol import HOST, DriveUse, Hello, Report, Welcome
from tierd.status import DriveStatus, IoPath, JobStatus, Status, Tiers, TierStatus

_DEFAULT_SHARE = 0.9
"""Of the free memory, for a job that sets no limit."""


@dataclass(eq=False)
class Account:
    """One job's page in the books."""

    status: JobStatus
    grants: dict[str, int] = field(default_factory=dict)
    drives: dict[str, DriveUse] = field(default_factory=dict)
    trace: Trace | None = None


class Pool:
    def __init__(self, settings: Settings, drives: Sequence[Drive]) -> None:
        self.devices = Devices(settings.device_memory)
        self.host_capacity_bytes = settings.host_memory.of(machine.memory().total_bytes)
        self.drives = {str(drive.path): drive for drive in drives}
        self.accounts: list[Account] = []

    def admit(self, hello: Hello, user: str, pid: int) -> tuple[Account, Welcome]:
        status = JobStatus(
            id=hello.id,
            name=hello.name,
            user=user,
            pid=pid,
            device=hello.device,
            state="running",
            memory_limit_bytes=0,
            device_bytes=hello.device_bytes,
        )
        others = self.jobs()
        self.devices.meet(hello, [*others, status])
        device = next(found for found in self.devices.statuses(others) if found.id == hello.device)
        if hello.memory is not None:
            limit = hello.memory.of(device.capacity_bytes)
        else:
            free_bytes = int(_DEFAULT_SHARE * self.devices.free_bytes(device.id, [*others, status]))
            limit = max(0, min(device.capacity_bytes - device.used_bytes, hello.device_bytes + free_bytes))
        self.accounts.append(account := Account(replace(status, memory_limit_bytes=limit)))
        return account, Welcome(account.status, device, self.host_capacity_bytes, self.drive_statuses())

    def dismiss(self, account: Account) -> None:
        self.accounts.remove(account)

    def find(self, job: str) -> Account:
        """By its id, or else by its name."""
        found = [a for a in self.accounts if a.status.id == job]
        found = found or [a for a in self.accounts if a.status.name == job]
        if not found:
            raise SettingError(f"No job has the id or name {job!r}. `tierd status` lists the jobs.")
        if len(found) > 1:
            ids = ", ".join(repr(account.status.id) for account in found)
            raise SettingError(f"{len(found)} jobs are named {job!r}. Give one of their ids: {ids}.")
        return found[0]

    def grant(self, account: Account, place: str, nbytes: int) -> int:
        """Set a job's grant in one place to `nbytes`, or to as much as no other job holds."""
        capacity = self.host_capacity_bytes if place == HOST else self._drive(place).capacity_bytes
        others = self._leased_bytes(place) - account.grants.get(place, 0)
        account.grants[place] = max(0, min(nbytes, capacity - others))
        return account.grants[place]

    def open_lease(self, place: str) -> int:
        """A new file for a lease. The caller passes it on and closes it."""
        try:
            return libc.memfd("tierd") if place == HOST else disks.unnamed_file(self._drive(place).path)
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

    def jobs(self) -> tuple[JobStatus, ...]:
        return tuple(account.status for account in self.accounts)

    def drive_statuses(self) -> tuple[DriveStatus, ...]:
        return tuple(self._drive_status(path, drive) for path, drive in self.drives.items())

    def status(self, url: str) -> Status:
        jobs, drives = self.jobs(), self.drive_statuses()
        devices = self.devices.statuses(jobs)
        # On a machine with GPUs, RAM is a device only while a job computes in it.
        counted = [
            d for d in devices if d.id != CPU or len(devices) == 1 or any(j.device == CPU for j in jobs)
        ]
        tiers = Tiers(
            device=TierStatus(
                capacity_bytes=sum(device.capacity_bytes for device in counted),
                used_bytes=sum(device.used_bytes for device in counted),
            ),
            host=TierStatus(
                capacity_bytes=self.host_capacity_bytes, used_bytes=sum(job.host_bytes for job in jobs)
            ),
            nvme=TierStatus(
                capacity_bytes=sum(drive.capacity_bytes for drive in drives),
                used_bytes=sum(drive.used_bytes for drive in drives),
            ),
        )
        return Status(
            version=__version__,
            pid=os.getpid(),
            url=url,
            tiers=tiers,
            devices=devices,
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
        reason = drive.speed.buffered_reason
        unused = DriveUse(path, 0, 0, "buffered" if reason else "direct", reason)
        slowest = min(uses, key=lambda use: get_args(IoPath).index(use.io_path), default=unused)
        return DriveStatus(
            path=path,
            capacity_bytes=drive.capacity_bytes,
            used_bytes=sum(use.used_bytes for use in uses),
            leased_bytes=self._leased_bytes(path),
            written_bytes=drive.written_bytes,
            read_bytes_per_second=drive.speed.read_bytes_per_second,
            write_bytes_per_second=drive.speed.write_bytes_per_second,
            io_path=slowest.io_path,
            io_path_reason=slowest.io_path_reason,
        )
