"""Reaching the daemon, for the commands that need one."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from tierd.connection import Connection, find_daemon
from tierd.errors import DaemonError
from tierd.status import Status

JobArgument = Annotated[str, typer.Argument(help="The job's id or name, as `tierd status` shows them.")]
SocketOption = Annotated[Path | None, typer.Option(help="The daemon's socket; also TIERD_SOCKET.")]


def running_daemon(socket: Path | None) -> Connection:
    connection = find_daemon(socket)
    if connection is None:
        raise DaemonError("No daemon is running. Start one with `tierd serve`, or pass --socket.")
    return connection


def current_status(socket: Path | None) -> Status:
    with contextlib.closing(running_daemon(socket)) as connection:
        return connection.status()


def sendable(argument: str) -> str:
    """An argument may hold bytes that are not UTF-8, which a message cannot carry."""
    return argument.encode(errors="replace").decode()
