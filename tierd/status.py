"""What the daemon reports, over HTTP and over its socket."""

from dataclasses import dataclass
from typing import Literal

IoPath = Literal["buffered", "staged", "direct", "gds"]
"""From the least direct to the most."""


@dataclass(frozen=True, kw_only=True)
class TierStatus:
    capacity_bytes: int
    used_bytes: int


@dataclass(frozen=True, kw_only=True)
class Tiers:
    device: TierStatus
    host: TierStatus
    nvme: TierStatus


@dataclass(frozen=True, kw_only=True)
class GdsStatus:
    """GPUDirect Storage between one GPU and one drive: its speeds, or why it does not work."""

    drive: str
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceStatus(TierStatus):
    id: str
    name: str
    unmanaged_bytes: int
    """In use by processes that are not jobs."""
    to_host_bytes_per_second: float | None = None
    from_host_bytes_per_second: float | None = None
    gds: tuple[GdsStatus, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DriveStatus(TierStatus):
    path: str
    leased_bytes: int
    written_bytes: int
    read_bytes_per_second: float
    write_bytes_per_second: float
    io_path: IoPath
    io_path_reason: str | None
    """Why the path is not a faster one."""


@dataclass(frozen=True, kw_only=True)
class JobFigures:
    """What a job counts for itself."""

    steps: int = 0
    planned: bool = False
    step_seconds: float | None = None
    predicted_step_seconds: float | None = None
    device_bytes: int = 0
    peak_bytes: int = 0
    overshoot_bytes: int = 0
    host_bytes: int = 0
    pageable_reason: str | None = None
    """Why some of its host memory is not pinned."""
    nvme_bytes: int = 0
    written_bytes: int = 0
    evicted_bytes: int = 0
    fetched_bytes: int = 0
    recomputed_bytes: int = 0
    stall_seconds: float = 0.0
    hook_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class JobStatus(JobFigures):
    id: str
    name: str
    user: str
    pid: int
    device: str
    state: Literal["running", "closed"]
    memory_limit_bytes: int


@dataclass(frozen=True, kw_only=True)
class Status:
    version: str
    pid: int
    url: str
    tiers: Tiers
    devices: tuple[DeviceStatus, ...]
    drives: tuple[DriveStatus, ...]
    jobs: tuple[JobStatus, ...]
