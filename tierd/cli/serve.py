"""`tierd serve`."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import typer

from tierd import config
from tierd.drive.disks import pick_drive
from tierd.errors import SettingError
from tierd.sizes import parse_limit


def serve(
    drive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR[:SIZE]", help="A folder for tensors; repeat for more. Default: a local disk."
        ),
    ] = None,
    no_drives: Annotated[bool, typer.Option("--no-drives", help="Use no drive at all.")] = False,
    host_memory: Annotated[
        str, typer.Option(metavar="SIZE", envvar="TIERD_HOST_MEMORY", help="The host tier's capacity.")
    ] = "75%",
    device_memory: Annotated[
        str,
        typer.Option(
            metavar="SIZE", envvar="TIERD_DEVICE_MEMORY", help="The pool's share of each GPU, and of RAM."
        ),
    ] = "100%",
    socket: Annotated[
        Path | None, typer.Option(envvar="TIERD_SOCKET", help="Where jobs connect. Default: this user's.")
    ] = None,
    bind: Annotated[
        str, typer.Option(metavar="ADDRESS", envvar="TIERD_BIND", help="The address for HTTP.")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, envvar="TIERD_PORT", help="The port for HTTP; 0 takes a free one."),
    ] = config.DEFAULT_PORT,
    transient: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the daemon until it is interrupted."""
    from tierd.serve.daemon import Daemon  # The other commands need not wait for FastAPI to load.

    drives = tuple(map(config.DriveSetting.parse, drive or ()))
    if drives and no_drives:
        raise SettingError("Pass --drive or --no-drives, not both.")
    if len({setting.path for setting in drives}) < len(drives):
        raise SettingError("The same folder is given as a drive twice.")
    settings = config.Settings(
        host_memory=parse_limit(host_memory, "--host-memory"),
        device_memory=parse_limit(device_memory, "--device-memory"),
        socket=socket or config.user_socket(),
        drives=drives if drives or no_drives else (config.DriveSetting(pick_drive()),),
        bind=bind,
        port=port,
        transient=transient,
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(Daemon(settings).run())
