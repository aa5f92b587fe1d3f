"""`tierd trace`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from tierd import protocol
from tierd.cli.running import JobArgument, SocketOption, running_daemon, sendable
from tierd.errors import SettingError
from tierd.plan.tracefile import dump_trace
from tierd.text import printable


def trace(
    job: JobArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file; - is standard output.")] = Path(
        "-"
    ),
    socket: SocketOption = None,
) -> None:
    """Save the trace of a running job's step, for `tierd plan swap`."""
    with contextlib.closing(running_daemon(socket)) as connection:
        request = protocol.TraceRequest(sendable(job))
        data = dump_trace(connection.ask(request, protocol.Traced)[0].trace)
    try:
        sys.stdout.buffer.write(data) if str(output) == "-" else output.write_bytes(data)
    except OSError as error:
        raise SettingError(f"Cannot write {printable(str(output))}: {error.strerror}.") from None
