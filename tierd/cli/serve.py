"""`tierd serve`."""

import asyncio
import grp
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tierd import config
from tierd.config import DriveSetting
from tierd.drive.disks import pick_drive
from tierd.errors import SettingError
from tierd.sizes import parse_limit, parse_size

_LEAST_TOKEN_LENGTH = 16


def _option(name: str, metavar: str, meaning: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, envvar=f"TIERD_{name.upper()}", help=meaning, **more)


def serve(
    drive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR[:SIZE]", help="A folder for tensors; repeat for more. Default: a local disk."
        ),
    ] = None,
    no_drives: Annotated[bool, typer.Option("--no-drives", help="Use no drive at all.")] = False,
    host_memory: Annotated[str, _option("host_memory", "SIZE", "The host tier's capacity.")] = "75%",
    device_memory: Annotated[
        str, _option("device_memory", "SIZE", "The pool's share of each GPU, and of RAM.")
    ] = "100%",
    reserve: Annotated[str | None, _option("reserve", "SIZE", "Free space to leave on each drive.")] = None,
    endurance: Annotated[
        list[str] | None,
        typer.Option(metavar="[DIR:]SIZE", help="The rated writes of one drive, or of each: 600TB."),
    ] = None,
    daily_writes: Annotated[
        str | None, _option("daily_writes", "SIZE", "A cap on each drive's writes in a day.")
    ] = None,
    user_device_memory: Annotated[
        str, _option("user_device_memory", "SIZE", "A cap for each user, on each device.")
    ] = "100%",
    user_host_memory: Annotated[str, _option("user_host_memory", "SIZE", "A cap for each user.")] = "100%",
    user_drive_space: Annotated[str, _option("user_drive_space", "SIZE", "A cap for each user.")] = "100%",
    user_daily_writes: Annotated[
        str | None, _option("user_daily_writes", "SIZE", "A cap for each user.")
    ] = None,
    max_jobs: Annotated[int, _option("max_jobs", "N", "More are refused.", min=1)] = config.DEFAULT_MAX_JOBS,
    socket: Annotated[
        Path | None,
        _option("socket", "PATH", "Where jobs connect. Default: this user's, or with --group the machine's."),
    ] = None,
    group: Annotated[str | None, _option("group", "NAME", "Whose members may use the socket too.")] = None,
    bind: Annotated[str, _option("bind", "ADDRESS", "The address for HTTP.")] = "127.0.0.1",
    port: Annotated[
        int, _option("port", "N", "The port for HTTP; 0 takes a free one.", min=0, max=65535)
    ] = config.DEFAULT_PORT,
    allow_host: Annotated[
        list[str] | None, _option("allow_host", "NAME", "Another name under which HTTP answers.")
    ] = None,
    token_file: Annotated[
        Path | None, _option("token_file", "FILE", "Holds the token with which HTTP may suspend and resume.")
    ] = None,
    transient: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the daemon until it is interrupted."""
    from tierd.serve.daemon import Daemon  # The other commands need not wait for FastAPI to load.

    settings = config.Settings(
        host_memory=parse_limit(host_memory, "--host-memory"),
        device_memory=parse_limit(device_memory, "--device-memory"),
        reserve=None if reserve is None else parse_limit(reserve, "--reserve"),
        daily_write_bytes=_positive(daily_writes, "--daily-writes"),
        user_caps=config.UserCaps(
            parse_limit(user_device_memory, "--user-device-memory"),
            parse_limit(user_host_memory, "--user-host-memory"),
            parse_limit(user_drive_space, "--user-drive-space"),
            _positive(user_daily_writes, "--user-daily-writes"),
        ),
        max_jobs=max_jobs,
        group_id=None if group is None else _group_id(group),
        socket=socket or (config.user_socket() if group is None else config.MACHINE_SOCKET),
        drives=_rated(_drives(drive or [], no_drives), endurance or []),
        bind=bind,
        port=port,
        allowed_hosts=tuple(allow_host or ()),
        token=None if token_file is None else _token(token_file),
        transient=transient,
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(Daemon(settings).run())


def _positive(value: str | None, flag: str) -> int | None:
    if value is None:
        return None
    if not (nbytes := parse_size(value, flag)):
        raise SettingError(f"{flag} must be above 0.")
    return nbytes


def _drives(values: list[str], no_drives: bool) -> list[DriveSetting]:
    drives = list(map(DriveSetting.parse, values))
    if drives and no_drives:
        raise SettingError("Pass --drive or --no-drives, not both.")
    if len({setting.path for setting in drives}) < len(drives):
        raise SettingError("The same folder is given as a drive twice.")
    return drives if drives or no_drives else [DriveSetting(pick_drive())]


def _rated(drives: list[DriveSetting], ratings: list[str]) -> tuple[DriveSetting, ...]:
    found: dict[Path | None, int | None] = {}
    for rating in ratings:
        folder, _, size = rating.rpartition(":")
        path = Path(folder).expanduser().resolve() if folder else None
        if path and path not in [drive.path for drive in drives]:
            raise SettingError(f"--endurance names {path}, which is not a --drive.")
        found[path] = _positive(size.removesuffix("W"), "--endurance")  # Data sheets write 600 TBW.
    return tuple(replace(drive, endurance_bytes=found.get(drive.path, found.get(None))) for drive in drives)


def _group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        if name.isascii() and name.isdigit() and int(name) < (1 << 32) - 1:  # A container may list no names.
            return int(name)
        raise SettingError(f"--group: there is no group {name!r}.") from None


def _token(path: Path) -> str:
    try:
        token = path.read_bytes().decode("utf-8-sig", errors="replace").strip()
        is_public = os.stat(path).st_mode & 0o004
    except OSError as error:
        raise SettingError(f"--token-file: cannot read {path}: {error.strerror}.") from None
    if len(token) < _LEAST_TOKEN_LENGTH or not all("!" <= char <= "~" for char in token):
        raise SettingError(
            f"--token-file: {path} must hold one word of at least {_LEAST_TOKEN_LENGTH} ASCII characters, "
            "as `openssl rand -hex 16` prints."
        )
    if is_public:
        logging.getLogger("tierd").warning("Every user can read %s, and so control every job.", path)
    return token
