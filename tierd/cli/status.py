"""`tierd status`."""

import contextlib
import dataclasses
import json
from typing import Annotated

import typer

from tierd import protocol
from tierd.cli.running import SocketOption, running_daemon
from tierd.sizes import format_size
from tierd.status import DriveStatus, Status
from tierd.text import columns, printable


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print what /v1/status returns.")] = False,
    socket: SocketOption = None,
) -> None:
    """Show the tiers, the drives and the jobs."""
    with contextlib.closing(running_daemon(socket)) as connection:
        found = connection.ask(protocol.StatusRequest(), protocol.StatusReply)[0].status
    print(json.dumps(dataclasses.asdict(found), indent=2) if as_json else _describe(found))


def speed(bytes_per_second: float | None) -> str:
    return f"{format_size(bytes_per_second)}/s" if bytes_per_second else "not measured"


def life(drive: DriveStatus) -> str:
    if drive.life_left_fraction is None:
        return "not rated"
    days = "" if drive.life_left_days is None else f", {drive.life_left_days:,.0f} days"
    return f"{drive.life_left_fraction:.1%}{days}"


def _describe(found: Status) -> str:
    tiers = [("tier", "used", "capacity")] + [
        (name, format_size(tier.used_bytes), format_size(tier.capacity_bytes))
        for name, tier in vars(found.tiers).items()
    ]
    gpus = [("gpu", "name", "used", "by others", "capacity", "to host", "from host")] + [
        (
            gpu.id,
            gpu.name,
            *map(format_size, (gpu.used_bytes, gpu.unmanaged_bytes, gpu.capacity_bytes)),
            *map(speed, (gpu.to_host_bytes_per_second, gpu.from_host_bytes_per_second)),
        )
        for gpu in found.devices
        if gpu.id != "cpu"
    ]
    drives = [("drive", "used", "capacity", "written", "a day", "life left", "reads", "writes", "path")] + [
        (
            drive.path,
            *map(format_size, (drive.used_bytes, drive.capacity_bytes)),
            *map(format_size, (drive.written_bytes, drive.written_bytes_per_day)),
            life(drive),
            *map(speed, (drive.read_bytes_per_second, drive.write_bytes_per_second)),
            f"{drive.io_path}: {drive.io_path_reason}" if drive.io_path_reason else drive.io_path,
        )
        for drive in found.drives
    ]
    heads = (
        "job",
        "name",
        "user",
        "pid",
        "state",
        "steps",
        "limit",
        "peak",
        "host",
        "nvme",
        "written",
        "stall",
    )
    jobs = [heads] + [
        (
            *map(str, (job.id, job.name, job.user, job.pid, job.state, job.steps)),
            *map(
                format_size,
                (job.memory_limit_bytes, job.peak_bytes, job.host_bytes, job.nvme_bytes, job.written_bytes),
            ),
            f"{job.stall_seconds:.1f} s",
        )
        for job in found.jobs
    ]
    notes = [f"{drive.path} is out of use: {drive.failure}." for drive in found.drives if drive.failure]
    notes += [
        f"Group {group.id} ({group.name}, {group.world_size} ranks) has here: {', '.join(group.jobs)}."
        for group in found.groups
    ]
    notes += [f"{job.id} waits for {job.waiting_for}." for job in found.jobs if job.waiting_for]
    return "\n\n".join(
        [
            f"tierd {found.version} at {found.url}",
            columns(tiers),
            *([columns(gpus)] if len(gpus) > 1 else ()),
            columns(drives) if found.drives else "No drives.",
            columns(jobs) if found.jobs else "No jobs.",
            *(["\n".join(map(printable, notes))] if notes else ()),
        ]
    )
