"""`tierd doctor`."""

import contextlib
import dataclasses
import json
import os
from typing import Annotated

import typer

from tierd import checkup, configure
from tierd.checkup import Finding, Level
from tierd.cli.settings import with_settings
from tierd.config import DriveSetting
from tierd.connection import find_daemon
from tierd.drive.disks import pick_drive
from tierd.errors import DaemonError, DriveError
from tierd.text import printable


@with_settings("drives", "socket")
def doctor(
    given: dict[str, configure.Given],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the drives, memory locking, the GPUs and GPUDirect Storage. It exits with 1 on an error."""
    findings, drives = _daemon(given)
    if "drives" in given:
        drives = [item.drive() for item in given["drives"].items()]
    elif drives is None:
        try:
            drives = [DriveSetting(pick_drive())]
        except DriveError as error:
            findings.append(Finding("drive", "", Level.ERROR, str(error), "Set TMPDIR to a local disk."))
    findings += checkup.everything(drives or [])
    is_well = all(finding.level is not Level.ERROR for finding in findings)
    if as_json:
        print(json.dumps({"ok": is_well, "findings": list(map(dataclasses.asdict, findings))}, indent=2))
    for finding in () if as_json else findings:
        subject = f"{finding.subject}: " if finding.subject else ""
        print(printable(f"{finding.level:<8} {finding.check:<18} {subject}{finding.message}"))
        if finding.remedy:
            print(printable(f"{'':<27} -> {finding.remedy}"))
    raise typer.Exit(0 if is_well else 1)


def _daemon(given: dict[str, configure.Given]) -> tuple[list[Finding], list[DriveSetting] | None]:
    """With its drives, if it runs."""
    remedy = "Run `tierd serve`. Otherwise a job starts a daemon of its own, unless it names a socket."
    try:
        if (connection := find_daemon(given["socket"].path() if "socket" in given else None)) is None:
            return [Finding("daemon", "", Level.NOTE, "None is running.", remedy)], None
        with contextlib.closing(connection):
            status = connection.status()
    except DaemonError as error:
        return [Finding("daemon", "", Level.WARNING, str(error), remedy)], None
    findings = [Finding("daemon", str(connection.path), Level.OK, f"tierd {status.version} at {status.url}")]
    findings += [
        Finding(
            "daemon", drive.path, Level.ERROR, f"Out of use: {drive.failure}.", "See `dmesg` for the cause."
        )
        for drive in status.drives
        if drive.failure
    ]
    usable = [DriveSetting.parse(drive.path) for drive in status.drives]
    return findings, [drive for drive in usable if os.access(drive.path, os.W_OK)]  # Jobs need no such right.
